"""The admin page's chat, as a test uses it."""

from playwright.sync_api import expect


class ChatBox:
    def __init__(self, visit, cluster):
        """Signs in and opens the chat."""
        self._visit = visit
        self.picker = visit.dialog.get_by_label("Model", exact=True)
        self.box = visit.dialog.get_by_label("Message", exact=True)
        self.log = visit.dialog.get_by_role("log")
        self.answers = self.log.locator(".assistant > .markdown")
        self.alert = visit.dialog.get_by_role("alert")
        visit.sign_in(cluster)
        visit.press("Chat")

    def say(self, text):
        """Waits for the last answer to end first."""
        expect(self.log).to_have_attribute("aria-busy", "false")
        self.box.fill(text)
        self.box.press("Enter")

    def attach(self, *paths):
        with self._visit.page.expect_file_chooser() as chooser:
            self._visit.press("Add image")
        chooser.value.set_files(paths)
