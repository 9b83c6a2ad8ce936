"""The admin page over a real proxy and real agents, with simulated cards."""

import itertools
import json
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.demo.fleet import SimulatedFleet
from tests.support.cluster import until
from tests.support.gpu.hosts import RTX_3090, clear
from tests.support.stand_in import words

pytestmark = pytest.mark.long

MARKUP = "<img src=x onerror=alert(1)>"
SHAPE = "llama3-8b-q4_k_m"
HOSTS = {"attic": [RTX_3090], "garage": [replace(RTX_3090, name=f"{RTX_3090.name} {MARKUP}")]}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    shared_cluster.start_proxy()
    return SimulatedFleet(shared_cluster, HOSTS, "--probe-seconds", 0.3, "--frozen-seconds", 1)


@pytest.fixture
def cluster(shared_cluster, fleet):
    yield shared_cluster
    clear(shared_cluster)


@pytest.fixture
def visit(cluster, visit):
    """The tab closes before the models are removed, or an open drawer would ask for its own."""
    return visit


def load(cluster, fleet, name):
    cluster.load_model(name, fleet.file(SHAPE), slots=1)
    place = fleet.place_of(name)
    return place, next(host for host in HOSTS if host != place.host)


def say(visit, **directions):
    visit.dialog.get_by_label("Message").fill(json.dumps(directions))
    visit.page.keyboard.press("Enter")


def test_a_model_is_added_after_a_preview_then_unloaded_and_removed(visit, cluster, fleet):
    page = visit.sign_in(cluster)
    visit.press("Choose a model")
    page.get_by_label("Source").fill(fleet.file(SHAPE))
    page.get_by_label("Name").fill("team/first")
    page.get_by_label("Only on hosts").fill("attic")
    visit.press("Preview plan")
    expect(visit.dialog.get_by_role("heading", name="attic, RTX 3090")).to_be_visible()
    expect(visit.dialog).to_contain_text("Not garagethe model is pinned to attic")
    assert cluster.status()["models"] == []

    visit.press("Add")
    expect(visit.model("team/first")).to_contain_text("readyattic")
    expect(visit.host("attic").locator(".legend")).to_contain_text("team/first")
    expect(visit.host("attic")).to_contain_text("% of baseline")
    expect(visit.headline).to_have_text("All is well")

    visit.press("team/first")
    expect(visit.dialog.locator(".reasons")).to_contain_text("It is pinned to attic.")
    expect(visit.dialog.locator(".reasons")).not_to_contain_text("best place")
    page.keyboard.press("Escape")

    visit.press("Unload team/first")
    expect(visit.model("team/first")).to_contain_text("Not loaded")
    visit.press("Load team/first")
    until(lambda: cluster.model("team/first")["settings"]["replicas"] == 1)
    visit.press("team/first")
    visit.press("Remove")
    assert cluster.model("team/first")
    visit.confirm()
    expect(page.get_by_role("list", name="First steps")).to_be_visible()
    expect(page.locator("main:focus, main :focus")).to_have_count(1)


def test_a_freeze_and_the_move_appear_without_a_reload_and_the_chat_goes_on(visit, cluster, fleet):
    place, other = load(cluster, fleet, "coder")
    page = visit.sign_in(cluster)
    page.on("framenavigated", lambda _: visit.errors.append("the page was loaded again"))
    fleet.hosts[other].behave(hold=False)
    visit.press("Chat")
    say(visit, tokens=20, hold_at=5)
    answer = visit.dialog.locator(".turn.assistant p")
    expect(answer).to_have_text(words(5))

    fleet.freeze(place)
    fleet.hosts[place.host].behave(hold=False)
    expect(answer).to_have_text(words(20))
    fleet.mend(place)
    page.keyboard.press("Escape")
    page.get_by_label("Faults and moves").check()
    expect(page.locator("#timeline")).to_contain_text(
        re.compile("replica replaced.*replica frozen")
    )
    expect(page.locator("#verdict")).to_contain_text(f"coder is served by {other}")
    expect(visit.model("coder")).to_contain_text(f"ready{other}")
    expect(visit.host(place.host).get_by_role("img", name="failed")).to_be_visible()
    expect(visit.host(other).get_by_role("img", name="moved here")).to_be_visible()
    expect(page.locator("#timeline")).not_to_contain_text(re.compile(r"GPU \d{4}:"))
    page.set_viewport_size({"width": 1300, "height": 900})
    caption = visit.host(other).locator("figcaption span:visible")
    boxes = [each.bounding_box() for each in caption.all()]
    assert min(b["x"] - a["x"] - a["width"] for a, b in itertools.pairwise(boxes)) > 6
    expect(page.locator("#requests")).to_contain_text(f"{place.host} → {other}resumed")
    expect(page.locator("#requests")).to_contain_text("(admin)")
    assert "hold_at" not in json.dumps(cluster.admin("GET", "requests"))

    visit.press("Details")
    visit.dialog.locator("summary", has_text="failed").click()
    expect(visit.dialog.locator("details[open]")).to_contain_text("--n-gpu-layers")
    expect(visit.dialog.locator("details[open] pre")).to_contain_text("model buffer size")


def test_after_a_quarantine_is_lifted_the_drawer_tells_why_the_model_stays(
    slow_visit, cluster, fleet
):
    visit, (place, other) = slow_visit, load(cluster, fleet, "settler")
    visit.page.set_viewport_size({"width": 320, "height": 640})
    visit.sign_in(cluster)
    fleet.overheat(place, tokens_per_second=50)
    until(lambda: [each["host"] for each in cluster.replicas("settler")] == [other])
    fleet.mend(place)
    visit.press_twice("Lift quarantine")
    expect(visit.headline).to_have_text("All is well")
    assert len(visit.posted) == 1

    visit.press("settler")
    stays, placed = (visit.dialog.locator(".reasons dd").nth(each) for each in (0, 1))
    expect(stays).to_contain_text(re.compile(rf"{place.host} .* and a move needs 1\.3"))
    expect(placed).to_contain_text(
        f"It was started to replace the degraded replica on {place.host}"
    )
    expect(visit.dialog.locator(".rejected dt")).to_have_text([place.host])
    assert visit.too_wide() == []


def test_a_slow_card_is_explained_tested_again_and_accepted(visit, cluster, fleet):
    place, other = load(cluster, fleet, "warm")
    page = visit.sign_in(cluster)
    fleet.overheat(place, tokens_per_second=50)
    expect(visit.host(place.host).get_by_role("img", name="moved away")).to_be_visible()
    expect(visit.model("warm")).to_contain_text(f"ready{other}")
    expect(page).to_have_title("1 problem · Outrider")
    (problem,) = cluster.status()["problems"]
    assert "throttled (thermal) at 93 °C" in problem["what"]
    assert f"warm is served by {other}" in problem["done"]
    printed = cluster.run("status").stdout
    assert printed.startswith("1 problem")
    for sentence in (problem["what"], problem["done"], problem["todo"]):
        assert sentence in printed
        expect(page.locator("#verdict")).to_contain_text(sentence.replace("`", ""))

    again = cluster.status()["quarantines"][0]["count"] + 1
    visit.press("Lift quarantine")
    until(lambda: [each for each in cluster.status()["quarantines"] if each["count"] == again])
    expect(page).to_have_title(re.compile("problem"))
    page.get_by_role("button", name="Accept this speed").first.click()
    expect(visit.headline).to_have_text("All is well")
    fleet.mend(place)


def test_a_host_is_drained_by_keyboard_and_updates_leave_the_focus_alone(visit, cluster, fleet):
    place, other = load(cluster, fleet, "mover")
    page = visit.sign_in(cluster)
    page.get_by_role("button", name=f"Drain {place.host}").focus()
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_contain_text(f"{place.host} is drained.")
    expect(visit.model("mover")).to_contain_text(f"ready{other}")
    expect(page.get_by_role("button", name=f"Undrain {place.host}")).to_be_focused()

    visit.press("mover")
    expect(visit.dialog).to_contain_text(f"{place.host}it is draining")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="mover", exact=True)).to_be_focused()
    visit.press(f"Undrain {place.host}")
    until(lambda: cluster.host(place.host)["state"] == "healthy")


def test_markup_in_a_model_a_gpu_an_answer_or_an_error_stays_text(visit, cluster, fleet):
    cluster.load_model(MARKUP, fleet.file(SHAPE), on=["garage"])
    page = visit.sign_in(cluster)
    expect(visit.model(MARKUP)).to_contain_text(f"RTX 3090 {MARKUP}")
    expect(visit.host("garage").get_by_role("heading", level=4)).to_contain_text(MARKUP)
    visit.press(MARKUP)
    visit.press("Try it")
    choice = {"index": 0, "delta": {"content": MARKUP}, "finish_reason": "stop"}
    say(visit, raw=[f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n"])
    expect(visit.dialog.locator(".turn.assistant p")).to_have_text(MARKUP)
    expect(page.locator("img[onerror]")).to_have_count(0)
    page.keyboard.press("Escape")

    visit.expect_errors("status of 422")
    visit.press("Add model")
    page.get_by_label("Source").fill(f"{cluster.models_dir}/{MARKUP}.gguf")
    page.get_by_label("Name").fill("absent")
    visit.press("Add")
    expect(visit.dialog.get_by_role("alert")).to_contain_text(MARKUP)
    expect(page.get_by_label("Source")).to_have_value(re.compile("gguf$"))
    expect(page.locator("img[onerror]")).to_have_count(0)
