"""The page's chat over a real proxy and real agents, whose engines say what a test scripts."""

import json
import os
import re
import signal

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import pictures
from tests.support.babbler import babbler
from tests.support.cluster import UNSTEADY_SPEED, until
from tests.support.hub import Hub
from tests.support.model_files import MIB
from tests.support.page_chat import ChatBox
from tests.support.stand_in import StandInHost, projector, words

MARKUP = "<img src=x onerror=alert(1)>"
MARKDOWN = f"""# Steps

3. **Bold** &amp; `a < b`
4. See [the docs](https://example.invalid/docs) or main.py

| Card | GiB |
|---|--:|
| {"P40" * 40} | 24 |

```python
if a < b:
    print("{"long" * 40}")
```
"""


@pytest.fixture(scope="module")
def hub():
    with Hub() as running:
        yield running


@pytest.fixture(scope="module")
def hosts(shared_cluster, hub, smol_gguf):
    shared_cluster.environment |= {"HF_ENDPOINT": hub.url}
    shared_cluster.start_proxy(*UNSTEADY_SPEED)
    hosts = {name: StandInHost(shared_cluster, name) for name in ("attic", "garage")}
    shared_cluster.load_model("coder", smol_gguf, on=["attic"])
    return hosts


@pytest.fixture
def cluster(shared_cluster, hosts):
    yield shared_cluster
    for host in hosts.values():
        host.behave(hold=True, hold_load=False)
    for model in shared_cluster.status()["models"]:
        if model["name"] != "coder":
            shared_cluster.admin("DELETE", "models", model["name"])


def script(**directions):
    return json.dumps(directions)


def saying(*deltas):
    """A script for an answer that is made of these deltas."""
    choices = [{"delta": each, "finish_reason": None} for each in deltas]
    choices.append({"delta": {}, "finish_reason": "stop"})
    events = [json.dumps({"choices": [{"index": 0, **each}]}) for each in choices]
    return script(raw=[f"data: {each}\n\n" for each in (*events, "[DONE]")])


def last_messages(host):
    return host.records("request")[-1]["messages"]


def test_the_conversation_outlives_a_click_outside_and_a_reload_until_it_is_cleared(
    visit, cluster, hosts
):
    chat = ChatBox(visit, cluster)
    chat.say(script(tokens=8, hold_at=3))
    expect(chat.answers).to_have_text([words(3)])
    chat.box.fill("And then?")
    visit.page.mouse.click(5, 400)
    expect(visit.dialog).to_have_count(0)
    hosts["attic"].behave(hold=False)
    visit.press("Chat")
    expect(chat.log).to_contain_text("coder · attic · first token in")
    expect(chat.log).to_contain_text("8 tokens")

    visit.page.reload()
    visit.press("Chat")
    expect(chat.box).to_have_value("And then?")
    chat.box.press("Enter")
    expect(chat.answers).to_have_text([words(8), words(8)])
    said = [each["content"] for each in last_messages(hosts["attic"])]
    assert said[1:] == [words(8), "And then?"]

    visit.press("Clear")
    visit.page.reload()
    visit.press("Chat")
    expect(chat.log).to_be_empty()


def test_signing_out_leaves_no_conversation_in_the_browser(visit, cluster):
    visit.expect_errors("status of 401")
    chat = ChatBox(visit, cluster)
    chat.say("A secret")
    expect(chat.answers).to_have_count(1)
    stored = "JSON.stringify([localStorage, sessionStorage])"
    assert "A secret" in visit.page.evaluate(stored)
    visit.press("Close")
    visit.press("Sign out")
    expect(visit.page.get_by_label("Admin key")).to_be_visible()
    assert "A secret" not in visit.page.evaluate(stored)
    expect(ChatBox(visit, cluster).log).to_be_empty()


def test_markdown_and_reasoning_are_rendered_and_fit_a_phone(visit, cluster, hosts):
    visit.page.set_viewport_size({"width": 320, "height": 568})
    chat = ChatBox(visit, cluster)
    chat.say(saying({"reasoning_content": "I *wonder*."}, {"content": MARKDOWN}))
    answer = chat.answers
    expect(answer.get_by_role("heading", name="Steps")).to_be_visible()
    expect(answer.locator("ol")).to_have_attribute("start", "3")
    expect(answer.get_by_role("listitem").first).to_have_text("Bold & a < b")
    expect(answer.locator("strong")).to_have_text("Bold")
    expect(answer.get_by_role("link")).to_have_text(["the docs (example.invalid)"])
    expect(answer.get_by_role("cell", name="24")).to_have_css("text-align", "right")
    assert answer.locator(".copyable code").inner_text().startswith("if a < b:\n    print(")
    assert visit.too_wide() == []
    assert chat.log.evaluate("it => it.scrollWidth - it.clientWidth") == 0
    expect(visit.button("Send")).to_be_in_viewport(ratio=1)

    thought = chat.log.locator(".reasoning em")
    expect(thought).to_be_hidden()
    chat.log.get_by_text("Reasoning", exact=True).press("Enter")
    expect(thought).to_be_visible()
    chat.say("More")
    expect(chat.answers).to_have_count(2)
    assert "wonder" not in json.dumps(last_messages(hosts["attic"])[1])

    visit.press("Clear")
    chat.say(saying({"content": "<think>Well, "}, {"content": "*yes*</think>No."}))
    expect(chat.answers).to_have_text(["No."])
    expect(thought).to_have_text("yes")


def test_an_answer_can_neither_run_a_script_nor_make_the_browser_fetch(visit, cluster):
    chat = ChatBox(visit, cluster)
    asked = []
    visit.page.on("request", lambda request: asked.append(request.url))
    lines = [
        MARKUP,
        f'<link rel="stylesheet" href="{cluster.url}/bait">',
        f"![a cat]({cluster.url}/bait) ![near](/bait) ![inline](data:image/png;base64,AAAA)",
        "[run](javascript:alert(1)) [run](JaVa&#83;cript:alert(1)) [here](/bait) [app](ssh://a)",
        f"{'*' * 6000}deep{'*' * 6000}",
        f"{'>' * 3000} deeper",
    ]
    text = "\n\n".join(lines)
    chat.say(saying({"reasoning_content": text}, {"content": f"{text}\n\nThe end"}))
    expect(chat.answers).to_contain_text(MARKUP)
    expect(chat.answers).to_contain_text("deep")
    expect(chat.log.locator("img, link, script, iframe, [style]")).to_have_count(0)
    links = chat.log.locator("a").evaluate_all("all => all.map(it => [it.origin, it.rel])")
    assert {tuple(each) for each in links} == {(cluster.url, "noopener noreferrer")}
    expect(chat.answers.get_by_role("link", name="Image: a cat")).to_be_visible()
    assert not [url for url in asked if "bait" in url]
    headers = visit.page.request.get(f"{cluster.url}/admin").headers
    assert "img-src 'self';" in headers["content-security-policy"]
    assert headers["x-dns-prefetch-control"] == "off"


def test_a_link_shows_its_real_host_whatever_its_words_suggest(visit, cluster):
    chat = ChatBox(visit, cluster)
    lines = [
        "https://a.invalid/docs",
        "<https://a.invalid@b.invalid/>",
        "<https://xn--80a.invalid/>",
        "[turn\u202e](https://b.invalid)",
    ]
    chat.say(saying({"content": "\n\n".join(lines)}))
    links = chat.answers.get_by_role("link")
    expect(links.locator("small")).to_have_text(["(b.invalid)", "(xn--80a.invalid)", "(b.invalid)"])
    expect(links.first).to_have_text(lines[0])
    first, last = links.last.locator("small").evaluate("""(it) => [1, 9].map((at) => {
      const letter = new Range();
      const text = (it.normalize(), it.firstChild);
      letter.setStart(text, at);
      letter.setEnd(text, at + 1);
      return letter.getBoundingClientRect().x;
    })""")
    assert first < last


def test_images_go_only_to_a_model_that_sees(visit, cluster, hosts, smol_gguf, tmp_path):
    cluster.load_model("seer", smol_gguf, on=["garage"], projector=projector(cluster))
    photo, note = tmp_path / "photo.jpg", tmp_path / "note.png"
    Image.effect_noise((3200, 800), 60).save(photo, exif=pictures.oriented(6))
    note.write_text("Not an image")
    chat = ChatBox(visit, cluster)
    expect(visit.button("Add image")).to_have_count(0)
    chat.picker.select_option("seer")
    visit.dialog.locator("[type=file]").dispatch_event("cancel", {"bubbles": True})
    chat.attach(note, photo)
    expect(chat.alert).to_contain_text("note.png is not an image")
    expect(visit.button("Remove photo.jpg")).to_be_visible()

    chat.picker.select_option("coder")
    chat.say("What is it?")
    expect(chat.alert).to_contain_text("coder cannot see images")
    chat.picker.select_option("seer")
    chat.box.press("Enter")
    expect(chat.answers).to_have_count(1)
    expect(chat.log.get_by_role("img", name="photo.jpg")).to_have_attribute("width", "64")
    image, text = last_messages(hosts["garage"])[0]["content"]
    assert pictures.opened(image["image_url"]["url"]).size == (400, 1600)
    assert text["text"] == "What is it?"

    chat.picker.select_option("coder")
    expect(visit.dialog).to_contain_text("coder cannot see, so it is sent only the text.")
    chat.say("And you?")
    expect(chat.answers).to_have_count(2)
    assert last_messages(hosts["attic"])[0]["content"] == "What is it?"


def test_a_double_click_on_send_sends_once_and_only_stop_stops(slow_visit, cluster, hosts):
    visit, chat = slow_visit, ChatBox(slow_visit, cluster)
    asked = []
    visit.page.on("request", lambda each: "/v1/" in each.url and asked.append(each))
    chat.box.fill(script(tokens=6, hold_at=2))
    visit.press_twice("Send")
    expect(chat.answers).to_have_text([words(2)])
    chat.box.fill("Too early")
    chat.box.press("Enter")
    assert len(asked) == 1
    expect(chat.log).to_have_attribute("aria-busy", "true")

    visit.page.keyboard.press("Tab")
    expect(visit.button("Stop")).to_be_focused()
    visit.page.keyboard.press("Enter")
    expect(chat.log).to_contain_text("Stopped.")
    expect(chat.box).to_be_focused()
    until(lambda: hosts["attic"].records("abandoned"))
    hosts["attic"].behave(hold=False)
    visit.press_twice("Answer again")
    expect(chat.answers).to_have_text([words(6)])
    assert len(asked) == 2


def test_a_refused_message_goes_back_into_the_box_and_clear_clears_the_error(visit, cluster):
    visit.expect_errors("status of 400")
    chat = ChatBox(visit, cluster)
    chat.say(script(status=400))
    expect(chat.alert).to_contain_text("scripted")
    expect(chat.box).to_have_value(script(status=400))
    expect(chat.log).to_be_empty()
    visit.press("Clear")
    expect(chat.alert).to_have_count(0)


def test_an_answer_that_reaches_the_models_own_limit_says_so(visit, cluster):
    cluster.add_model("terse", "model:coder", defaults={"max_tokens": 3})
    chat = ChatBox(visit, cluster)
    chat.picker.select_option("terse")
    chat.say("Go on")
    expect(chat.log).to_contain_text("cut off at 3 tokens, the most that the settings of terse")
    expect(visit.button("Set a larger context")).to_have_count(0)


def test_a_larger_context_is_offered_only_once_and_counts_when_it_has_loaded(
    visit, cluster, hosts, smol_gguf
):
    visit.expect_errors("status of 400")
    cluster.load_model("small", smol_gguf, on=["garage"], context=256)
    chat = ChatBox(visit, cluster)
    chat.picker.select_option("small")
    chat.say("word " * 1100)
    expect(visit.button("Set a larger context")).to_be_visible()
    hosts["garage"].behave(hold_load=True)
    cluster.admin("PATCH", "models", "small", body={"context": 2048})
    expect(chat.alert).to_contain_text("Its new context of 2,048 tokens is not loaded yet.")
    expect(visit.button("Set a larger context")).to_have_count(0)
    hosts["garage"].behave(hold_load=False)
    expect(chat.alert).to_have_count(0)


def test_an_answer_that_moves_to_another_host_says_so(visit, cluster, hosts, smol_gguf):
    cluster.load_model("pair", smol_gguf, replicas=2)
    chat = ChatBox(visit, cluster)
    chat.picker.select_option("pair")
    chat.say(script(tokens=9, hold_at=4))
    expect(chat.answers).to_have_text([words(4)])
    (busy,) = until(lambda: [each for each in cluster.replicas("pair") if each["active"]])
    (other,) = set(hosts) - {busy["host"]}
    hosts[other].behave(hold=False)
    os.kill(busy["pid"], signal.SIGKILL)
    expect(chat.answers).to_have_text([words(9)])
    expect(chat.log).to_contain_text(f"The answer moved from {busy['host']} to {other}")


def test_the_download_and_the_load_are_shown_while_an_answer_waits(
    slow_visit, cluster, hosts, hub, tmp_path
):
    hub.publish("ann/big", {"big.gguf": babbler(tmp_path).read_bytes().ljust(32 * MIB, b"\0")})
    cluster.add_model("big", "ann/big", on=["garage"], context=512)
    hold = hub.hold(16 * MIB)
    hosts["garage"].behave(hold_load=True)
    chat = ChatBox(slow_visit, cluster)
    chat.picker.select_option("big")
    chat.say("Hello")
    expect(chat.log).to_contain_text("waits for the download on garage")
    expect(chat.log).to_contain_text(re.compile(r"[1-5]\d% of 32 MiB"))
    hold.release()
    expect(chat.log).to_contain_text("waits for the load on garage")
    hosts["garage"].behave(hold_load=False)
    expect(chat.answers).to_have_text([words(5)])
    expect(chat.log.get_by_role("progressbar")).to_have_count(0)


def test_the_picker_takes_another_model_when_its_own_is_removed(visit, cluster):
    cluster.add_model(MARKUP, "model:coder")
    chat = ChatBox(visit, cluster)
    chat.picker.select_option(MARKUP)
    chat.say("Hello")
    expect(chat.log).to_contain_text(f"{MARKUP} · attic")
    cluster.admin("DELETE", "models", MARKUP)
    expect(chat.picker).to_have_value("coder")
    expect(visit.dialog).to_contain_text(f"{MARKUP} has been removed. coder answers from here on.")
    chat.say("Still there?")
    expect(chat.answers).to_have_count(2)
    expect(visit.dialog).not_to_contain_text("has been removed")
