"""The admin page in headless Chromium."""

import contextlib
import re

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program

_PATIENCE_MS = 60_000
# Otherwise a GPU is emulated, and more renderers are started than the one page needs.
_FRUGAL = ["--disable-gpu", "--disable-software-rasterizer", "--renderer-process-limit=1"]


@contextlib.contextmanager
def chromium():
    path = program("chromium")
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FRUGAL)


class Visit:
    def __init__(self, page):
        self.page = page
        self.errors = []
        self.dialog = page.get_by_role("dialog")
        self.headline = page.get_by_role("heading", level=1)
        self.question = page.get_by_role("alertdialog")
        self.toast = page.locator(".toast")
        self.delay_ms = 0
        # The admin routes that it has asked to change something, after signing in.
        self.posted = []
        self._expected = None
        page.set_default_timeout(_PATIENCE_MS)
        page.on("console", lambda said: said.type == "error" and self._note(said.text))
        page.on("request", self._note_change)
        page.on("pageerror", lambda error: self._note(str(error)))

    def sign_in(self, cluster):
        code = cluster.admin("POST", "sign-in", "codes")["code"]
        self.page.goto(f"{cluster.url}/admin#code={code}")
        expect(self.page.get_by_text("Live", exact=True)).to_be_attached()
        if self.delay_ms:
            self.delay(self.delay_ms)
        return self.page

    def delay(self, ms):
        """From now on, every reply takes this long."""
        link = self.page.context.new_cdp_session(self.page)
        link.send("Network.enable")
        unlimited = {"offline": False, "downloadThroughput": -1, "uploadThroughput": -1}
        link.send("Network.emulateNetworkConditions", {"latency": ms, **unlimited})

    def expect_errors(self, pattern):
        """Chromium logs every request that fails, even one that the page handles."""
        self._expected = pattern

    def press(self, name, within=None):
        """A press that is meant: the pointer comes from elsewhere."""
        self.page.mouse.move(0, 0)
        self.button(name, within).click()

    def press_twice(self, name, within=None, gap_ms=120):
        """Two clicks at one point, whatever is there by the second."""
        self.page.mouse.move(0, 0)
        button = self.button(name, within)
        button.hover()
        self.page.mouse.down()
        self.page.mouse.up()
        self.page.wait_for_timeout(gap_ms)
        self.page.mouse.down(click_count=2)
        self.page.mouse.up(click_count=2)

    def confirm(self):
        self.page.mouse.move(0, 0)
        self.question.locator(".danger").click()

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def model(self, name):
        title = self.page.get_by_role("button", name=name, exact=True)
        return self.page.locator("#models").get_by_role("row").filter(has=title)

    def host(self, name):
        return self.page.get_by_role("article", name=name, exact=True)

    def too_wide(self):
        """The page, and the parts of a dialog, that would scroll sideways."""
        return self.page.locator("html, dialog, dialog .body, dialog pre, nav").evaluate_all(
            "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.tagName)"
        )

    def _note_change(self, request):
        route = request.url.partition("/admin/api/")[2]
        if route and request.method != "GET" and not route.startswith("sign-in"):
            self.posted.append(route)

    def _note(self, text):
        if not (self._expected and re.search(self._expected, text)):
            self.errors.append(text)
