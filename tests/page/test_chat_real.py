"""The page's chat over a real engine, whose model never ends an answer by itself."""

import pytest
from playwright.sync_api import expect

from tests.support.babbler import babbler
from tests.support.cluster import UNSTEADY_SPEED
from tests.support.page_chat import ChatBox
from tests.support.page_forms import fill

pytestmark = pytest.mark.long


def test_a_full_context_is_said_and_can_be_cleared_or_made_larger(visit, shared_cluster, tmp_path):
    cluster = shared_cluster
    cluster.start_proxy(*UNSTEADY_SPEED)
    cluster.start_agent("attic")
    cluster.load_model("babbler", babbler(tmp_path), context=256, slots=1)
    visit.expect_errors("status of 400")
    chat = ChatBox(visit, cluster)
    chat.say("Talk")
    expect(chat.log).to_contain_text("cut off: the conversation filled the context of 256 tokens")
    chat.say("Go on")
    expect(chat.alert).to_contain_text("does not fit the context of babbler, 256 tokens")
    expect(chat.box).to_have_value("Go on")

    visit.press("Set a larger context")
    fill(visit, {"context": 512})
    for name in ("Preview change", "Save", "Try it"):
        visit.press(name)
    # Offered once the larger context has loaded.
    expect(visit.button("Answer again")).to_be_visible()
    expect(chat.alert).to_have_count(0)
    chat.box.press("Enter")
    expect(chat.log).to_contain_text("filled the context of 512 tokens")
    expect(chat.answers).to_have_count(2)
    visit.press("Clear the chat")
    expect(chat.log).to_be_empty()
    expect(chat.box).to_be_focused()

    chat.say("Talk")
    expect(chat.answers).to_have_count(1)
    cluster.admin("DELETE", "models", "babbler")
    expect(visit.dialog).to_contain_text("babbler has been removed. Add a model")
    expect(chat.picker).to_have_text("No model")
    expect(chat.answers).to_have_count(1)
