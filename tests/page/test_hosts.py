"""Drains, restarts and explanations, over real agents with simulated cards, on a slow link."""

import re
import signal

import pytest
from playwright.sync_api import expect

from tests.demo.fleet import SimulatedFleet
from tests.support.cluster import until
from tests.support.gpu.hosts import RTX_3090, clear

SHAPE = "llama3-8b-q4_k_m"
HOSTS = {"attic": [RTX_3090], "garage": [RTX_3090]}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    shared_cluster.start_proxy()
    return SimulatedFleet(shared_cluster, HOSTS, "--probe-seconds", 1)


@pytest.fixture
def cluster(shared_cluster, fleet):
    yield shared_cluster
    for name in HOSTS:
        shared_cluster.admin("POST", "hosts", name, "undrain")
    clear(shared_cluster)


def agent(cluster, name):
    return next(each for each in cluster.daemons if each.name == name)


def load(cluster, fleet, name, **settings):
    (replica,) = cluster.load_model(name, fleet.file(SHAPE), slots=1, **settings)
    return replica["host"], next(each for each in HOSTS if each != replica["host"])


def test_a_double_click_drains_once_and_the_drawer_tells_why_the_model_stays(
    slow_visit, cluster, fleet
):
    visit, (first, second) = slow_visit, load(cluster, fleet, "mover")
    visit.sign_in(cluster)
    visit.press_twice(f"Drain {first}")
    expect(visit.host(first).locator(".states")).to_have_text("drained")
    assert visit.posted == [f"hosts/{first}/drain"]

    visit.press(f"Undrain {first}")
    expect(visit.host(first).locator(".states")).to_have_text("healthy")
    visit.press("mover")
    stays = rf"{first}it would give [\d.]+ times the speed, and a move needs 1\.3"
    expect(visit.dialog).to_contain_text(re.compile(stays))
    expect(visit.dialog).to_contain_text("Why it stays")
    expect(visit.dialog).to_contain_text(f"because {first} was draining; it took")
    placed = [each for each in cluster.events("replica_placed") if each["host"] == second][-1]
    expect(visit.dialog.locator(".reasons time")).to_have_attribute("datetime", placed["time"])
    expect(visit.dialog.locator(".rejected dt")).to_have_text([first])


def test_draining_a_models_only_host_asks_first_and_no_second_press_answers(
    slow_visit, cluster, fleet
):
    visit = slow_visit
    load(cluster, fleet, "homebody", on=["attic"])
    page = visit.sign_in(cluster)
    visit.press_twice("Drain attic")
    expect(visit.question).to_contain_text("No other host can serve homebody.")
    expect(visit.button("Cancel")).to_be_focused()

    def cancel_by_keyboard():
        page.keyboard.press("Enter")
        return not visit.question.count()

    page.keyboard.press("Tab")
    page.keyboard.press("Shift+Tab")
    until(cancel_by_keyboard)
    expect(visit.button("Drain attic")).to_be_focused()
    visit.press("homebody")
    expect(visit.dialog).to_contain_text("Why it staysIt is pinned to attic.")
    page.keyboard.press("Escape")

    visit.press_twice("Unload homebody")
    expect(visit.model("homebody")).to_contain_text("Not loaded")
    assert visit.posted == ["models/homebody/unload"]
    visit.press("homebody")
    expect(visit.dialog).to_contain_text("If it were loaded now")
    expect(visit.dialog).to_contain_text("The size in the list of models is that of the download")
    page.keyboard.press("Escape")
    visit.press("Drain attic")
    visit.press_twice("Drain", visit.question)
    expect(visit.host("attic").locator(".states")).to_have_text("drained")
    assert visit.posted[1:] == ["hosts/attic/drain"]


def test_a_drain_shows_and_can_be_undone_on_a_frozen_host_and_on_a_stopped_one(visit, cluster):
    garage, states = agent(cluster, "garage"), visit.host("garage").locator(".states .state")
    cluster.admin("POST", "hosts", "garage", "drain")
    visit.sign_in(cluster)
    garage.process.send_signal(signal.SIGSTOP)
    try:
        expect(states).to_have_text(["frozen", "drained"])
        visit.press("Undrain garage")
        expect(states).to_have_text(["frozen"])
    finally:
        garage.process.send_signal(signal.SIGCONT)
    expect(states).to_have_text(["healthy"])

    # A proxy that is held up during the agent's Ctrl-C still learns that the stop was meant.
    cluster.proxy.process.send_signal(signal.SIGSTOP)
    try:
        garage.process.send_signal(signal.SIGINT)
        until(lambda: garage.log("stopping"))
    finally:
        cluster.proxy.process.send_signal(signal.SIGCONT)
    assert garage.process.wait(30) == 0
    expect(states).to_have_text(["offline"])
    expect(visit.host("garage").locator(".device .state")).to_have_text("offline")
    visit.press("Drain garage")
    expect(states).to_have_text(["offline", "drained"])
    garage.start()
    expect(states).to_have_text(["drained"])


def test_a_restart_of_the_proxy_is_no_fault_and_a_drain_that_it_missed_says_so(
    visit, cluster, fleet
):
    home, _ = load(cluster, fleet, "survivor")
    visit.expect_errors("net::ERR_")
    page = visit.sign_in(cluster)
    cluster.proxy.stop()
    visit.press("Drain attic")
    expect(visit.toast).to_contain_text("attic was not drained. The proxy does not answer.")

    held = agent(cluster, home).process
    held.send_signal(signal.SIGSTOP)
    try:
        cluster.restart_proxy()
        expect(visit.headline).to_have_text("Waiting for hosts to reconnect")
        expect(visit.host(home).locator(".states")).to_have_text("reconnecting")
        expect(visit.model("survivor")).not_to_contain_text("Not loaded")
        assert "host rm" not in page.locator("#verdict").inner_text()
    finally:
        held.send_signal(signal.SIGCONT)
    expect(visit.headline).to_have_text("All is well")
    expect(visit.toast).to_have_count(0)
    expect(page.locator("#timeline")).to_contain_text(re.compile("proxy started.*proxy stopped"))
    assert cluster.host("attic")["drain"] is None


def test_the_filtered_timeline_has_the_move_that_followed_a_frozen_host(visit, cluster, fleet):
    home, other = load(cluster, fleet, "refugee")
    page = visit.sign_in(cluster)
    page.get_by_label("Faults and moves").check()
    held = agent(cluster, home).process
    held.send_signal(signal.SIGSTOP)
    try:
        moved = rf"refugee on {other} .* replaces the replica that was lost on {home}.*host frozen"
        expect(page.locator("#timeline")).to_contain_text(re.compile(moved))
        expect(page.locator("#timeline")).not_to_contain_text("replica placed")
    finally:
        held.send_signal(signal.SIGCONT)
    until(lambda: cluster.host(home)["state"] == "healthy")


def test_engine_output_opens_at_its_end_and_wraps_on_a_phone(visit, cluster, fleet):
    home, _ = load(cluster, fleet, "talker")
    visit.page.set_viewport_size({"width": 320, "height": 640})
    lines = [f"line {number} {'x' * 150}" for number in range(99)]

    def longer(route):
        logs = route.fetch().json()
        route.fulfill(json={"replicas": [logs["replicas"][-1] | {"output": lines}]})

    visit.page.route("**/admin/api/logs/*", longer)
    visit.sign_in(cluster)
    visit.press(home)
    visit.dialog.locator("summary").click()
    output = visit.dialog.get_by_role("group", name="Output", exact=True)
    box, text = output.bounding_box(), output.locator("span").bounding_box()
    assert text["height"] > box["height"]
    assert text["y"] + text["height"] <= box["y"] + box["height"]
    assert visit.too_wide() == []
    visit.page.unroute_all(behavior="ignoreErrors")


def test_the_join_token_is_replaced_and_a_connected_host_removed_after_a_question(
    slow_visit, shared_cluster, fleet
):
    visit, cluster = slow_visit, shared_cluster
    cluster.start_agent("spare")
    page = visit.sign_in(cluster)
    visit.press("Add host")
    expect(visit.dialog).to_contain_text(cluster.token)
    visit.press_twice("Replace the token")
    visit.confirm()
    expect(visit.dialog).not_to_contain_text(cluster.token)
    page.keyboard.press("Escape")

    visit.press("spare")
    visit.press_twice("Remove")
    expect(visit.question).to_contain_text("It is connected, and will be cut off at once.")
    assert visit.posted == ["rotate/join-token"]
    # The dialog's poll for the host's log can cross with the removal.
    visit.expect_errors("status of 404")
    visit.confirm()
    expect(visit.host("spare")).to_have_count(0)
    expect(page.locator("#hosts")).to_be_focused()


def test_a_replaced_admin_key_is_explained_at_the_sign_in(visit, shared_cluster, fleet):
    visit.expect_errors("status of 401")
    page = visit.sign_in(shared_cluster)
    shared_cluster.admin_key = shared_cluster.admin("POST", "rotate", "admin-key")["secret"]
    expect(page.get_by_role("alert")).to_contain_text("the admin key was replaced")
