import pytest

from tests.cluster.conftest import shared_cluster  # noqa: F401
from tests.support.browser import Visit, chromium

# The page rests for 1 to 5 s between two polls, and every step of a test would wait that out.
HASTE = """{
  const later = setTimeout;
  window.setTimeout = (call, ms) => later(call, call.name === "poll" ? ms / 4 : ms);
}"""


@pytest.fixture(scope="module")
def profile():
    # Not for the session: Playwright's event loop would be in the way of asyncio tests.
    with chromium() as browser:
        size = {"width": 1440, "height": 900}
        context = browser.new_context(viewport=size, reduced_motion="reduce")
        context.add_init_script(HASTE)
        yield context


@pytest.fixture
def visit(profile):
    """A tab that is signed out. Its test fails on any console error that it has not expected."""
    with profile.new_page() as page:
        visit = Visit(page)
        yield visit
        page.evaluate("localStorage.clear()")
    assert visit.errors == []


@pytest.fixture
def slow_visit(visit):
    """A tab whose link has 200 ms of delay, once it has signed in."""
    visit.delay_ms = 200
    return visit
