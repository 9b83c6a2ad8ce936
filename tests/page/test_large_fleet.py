"""The page over a real proxy that shows it the made-up status of a large or troubled fleet."""

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from outrider_proxy.fleet.snapshot import Demand
from outrider_proxy.scheduling.actions import Wait
from tests.support import fleets
from tests.support.crowd import crowd, status_of

LONG = "a-team-with-a-long-name/" + "Very-Long-Model-Name-" * 4


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    shared_cluster.start_proxy()
    return shared_cluster


def show(visit, cluster, status):
    visit.page.route("**/admin/api/status", lambda route: route.fulfill(json=status))
    visit.page.route("**/admin/api/logs/*", lambda route: route.fulfill(json={"replicas": []}))
    return visit.sign_in(cluster)


@pytest.fixture(scope="module")
def large():
    fleet = crowd(50)
    names = [LONG, *(f"archive-{number:03}" for number in range(199 - len(fleet.models)))]
    idle = {name: fleets.model(name=name) for name in names}
    fleet = replace(fleet, models=idle | fleet.models, demand={LONG: Demand(waiting=3)})
    return status_of(fleet, waits={LONG: Wait(LONG, "it is waiting for the memory of coder")})


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_50_hosts_and_200_models_fit_320_px_with_those_in_use_first(visit, cluster, large, scheme):
    visit.page.set_viewport_size({"width": 320, "height": 640})
    visit.page.emulate_media(color_scheme=scheme)
    page = show(visit, cluster, large)
    expect(visit.model(LONG)).to_contain_text(
        "3 requests wait for a replica. It is waiting for the memory of coder."
    )
    expect(page.locator("#models")).not_to_contain_text("archive")
    # Its name sorts after those of eight healthy models.
    expect(visit.model("llama3-8b-code")).to_contain_text("frozen")
    visit.press("Show all 200")
    expect(page.locator("#models tbody tr")).to_have_count(200)
    assert visit.too_wide() == []
    page.get_by_label("Filter models").fill("ARCHIVE-18")
    expect(page.locator("#models tbody tr")).to_have_count(7)
    visit.press("node-042")
    expect(visit.dialog).to_contain_text("frozen")
    assert visit.too_wide() == []


def test_the_keyboard_crosses_50_hosts_in_one_stop_and_returns_from_a_drawer(visit, cluster, large):
    page = show(visit, cluster, large)
    tiles = page.get_by_role("toolbar", name="All hosts").get_by_role("button")
    page.get_by_label("Filter hosts").focus()
    for key in ("Tab", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(visit.dialog.get_by_role("heading", level=2)).to_contain_text("node-002")
    page.keyboard.press("Escape")
    expect(tiles.nth(1)).to_be_focused()
    page.keyboard.press("Tab")
    expect(visit.button("node-017")).to_be_focused()
    of_problem = page.get_by_role("group", name="node-042 has stopped reporting.")
    expect(of_problem.get_by_role("button")).to_have_text(["Details"])


def test_a_problem_names_its_card_and_the_focus_stays_near_when_it_is_lifted(visit, cluster):
    attic = fleets.host("attic", fleets.gpu("3090", id="0000:01:00.0"))
    status = status_of(
        fleets.fleet(attic, quarantines=[fleets.quarantine("attic", "0000:01:00.0")])
    )

    def lift(route):
        status.update(status_of(fleets.fleet(attic)))
        route.fulfill(json={})

    visit.page.route("**/admin/api/quarantines/*", lift)
    page = show(visit, cluster, status)
    expect(page.locator("#verdict")).to_contain_text("RTX 3090 at 0000:01:00.0 of attic failed")
    visit.button("Lift quarantine").focus()
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(visit.headline).to_have_text("All is well")
    expect(page.locator("#verdict")).to_be_focused()
    assert len(visit.posted) == 1


def test_the_drawer_tells_of_a_coming_move_and_of_who_waits_for_the_memory(visit, cluster):
    fleet = fleets.load(fleets.fleet(fleets.host("attic", "p40")), fleets.model(name="old"))
    move = {
        "kind": "moves",
        "text": "<b>shed</b> will be tried.",
        "not_before": "2030-01-01T12:00Z",
    }
    told = [{"id": each, "outlook": move, "awaited_by": ["coder"]} for each in fleet.replicas]
    placement = {"replicas": told, "compared_with": None, "alternatives": []}
    visit.page.route("**/models/old/placement", lambda route: route.fulfill(json=placement))
    visit.page.route("**/admin/api/models/old", lambda route: route.fulfill(json={}))
    show(visit, cluster, status_of(fleet))
    visit.press("old")
    reasons = visit.dialog.locator(".reasons")
    expect(reasons.locator("dt")).to_have_text(["A move is coming", "Waiting for its memory"])
    expect(reasons.locator("dd")).to_contain_text(
        ["<b>shed</b> will be tried. Not before", "coder"]
    )


def test_like_cards_are_counted_in_a_models_row(visit, cluster):
    fleet = fleets.fleet(fleets.host("attic", "3090", "3090"))
    model = fleets.model("llama-70b-q4_0", "large", context=2048, slots=1)
    show(visit, cluster, status_of(fleets.load(fleet, model)))
    expect(visit.model("large")).to_contain_text("attic2 \N{MULTIPLICATION SIGN} RTX 3090")
