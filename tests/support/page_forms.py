"""Filling in the admin page's forms."""

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"


def field(visit, name):
    return visit.dialog.locator(f'[name="{name}"]')


def fill(visit, values):
    """Opens the group of each field first, as a user must."""
    for name, value in values.items():
        control = field(visit, name)
        tag = control.evaluate(
            "it => (it.closest('details')?.setAttribute('open', ''), it.tagName)"
        )
        if isinstance(value, bool):
            control.set_checked(value)
        elif tag == "SELECT":
            control.select_option(value)
        else:
            control.fill(str(value))


def expect_refusal(visit, name, words):
    """The error is beside the field, and the field has the focus."""
    expect(visit.dialog.locator(f'[id="field-{name}-note"] [role=alert]')).to_contain_text(words)
    expect(field(visit, name)).to_be_focused()


def sent(visit, method, path):
    """A list that gains each such request from now on."""
    found = []

    def note(request):
        if request.method == method and request.url.endswith(f"/admin/api/{path}"):
            found.append(request)

    visit.page.on("request", note)
    return found


def assert_fits(visit):
    """Nothing in the dialog reaches past the side of the screen."""
    width = visit.page.viewport_size["width"]
    assert visit.dialog.evaluate("it => it.getBoundingClientRect().right") <= width
    assert visit.dialog.locator(".body").evaluate("it => it.scrollWidth - it.clientWidth") == 0
