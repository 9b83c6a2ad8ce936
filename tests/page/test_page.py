"""The admin page over a real proxy with no hosts. Some tests show it a made-up status."""

import re
import shlex

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from outrider_proxy.store.state import Event
from tests.support import fleets
from tests.support.crowd import crowd, proxy, status_of

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    shared_cluster.start_proxy()
    return shared_cluster


def show(visit, cluster, status):
    visit.page.route("**/admin/api/status", lambda route: route.fulfill(json=status))
    return visit.sign_in(cluster)


def test_a_link_signs_in_once_and_leaves_no_secret_behind(visit, cluster):
    page, link = visit.page, cluster.run("page").stdout.strip()
    sent = []
    page.on("request", lambda each: sent.append(each.url + each.headers.get("referer", "")))
    page.goto(link)
    expect(visit.headline).to_have_text("Waiting for a host")
    assert page.url == f"{cluster.url}/admin"
    kept = page.evaluate("JSON.stringify(localStorage) + document.cookie")
    for secret in (link.partition("=")[2], cluster.admin_key):
        assert secret not in "".join(sent) + kept + cluster.proxy.stderr
    assert all(url.startswith(cluster.url) for url in sent)

    visit.expect_errors("status of 401")
    visit.press("Sign out")
    page.goto(link)
    expect(page.get_by_role("alert")).to_contain_text("has been used")
    page.get_by_label("Admin key").fill("wrong ключ")
    visit.press("Sign in")
    expect(page.get_by_role("alert")).to_contain_text("not this proxy's key")
    page.get_by_label("Admin key").fill(cluster.admin_key)
    visit.press("Sign in")
    expect(visit.headline).to_have_text("Waiting for a host")


def test_signing_out_in_one_tab_ends_the_session_for_the_other_and_for_a_copy(visit, cluster):
    visit.expect_errors("401")
    page = visit.sign_in(cluster)
    copy = {"Authorization": f"Bearer {page.evaluate('localStorage[`outrider.session`]')}"}
    other = page.context.new_page()
    other.goto(f"{cluster.url}/admin")
    expect(other.get_by_role("button", name="API keys")).to_be_visible()
    visit.press("Sign out")
    for tab in (page, other):
        expect(tab.get_by_label("Admin key")).to_be_visible()
    assert cluster.http("/admin/api/keys", {"name": "late"}, headers=copy).status == 401


def test_the_join_command_can_be_copied(visit, cluster):
    page = visit.sign_in(cluster)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    visit.press("Copy the join command")
    expect(page.get_by_text("Copied")).to_be_visible()
    copied = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert copied == [
        f"OUTRIDER_TOKEN={cluster.token}",
        "outrider",
        *cluster.agent_arguments("any")[:3],
    ]


def test_the_page_says_that_it_has_lost_the_proxy_and_comes_back_signed_in(visit, cluster):
    visit.expect_errors("net::ERR_")
    # The join command is asked for only once, unless that fails.
    visit.page.route("**/admin/api/join", lambda route: route.abort(), times=1)
    page = visit.sign_in(cluster)
    cluster.proxy.stop()
    expect(page.get_by_role("banner").get_by_role("alert")).to_contain_text("has lost the proxy.")
    expect(visit.headline).to_have_text("No word from the proxy")
    cluster.restart_proxy()
    expect(visit.headline).to_have_text("Waiting for a host")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_markup_in_a_host_stays_text_and_the_policy_would_stop_it_anyway(visit, cluster):
    host = fleets.host(MARKUP, fleets.gpu("3090", fault=f"`{MARKUP}`"), problems=(MARKUP,))
    page = show(visit, cluster, status_of(fleets.fleet(host), [Event(0, MARKUP, MARKUP)]))
    for part in (visit.host(MARKUP), page.locator("#verdict"), page.locator("#timeline")):
        expect(part).to_contain_text(MARKUP)
    expect(page.locator("img[onerror]")).to_have_count(0)

    visit.expect_errors("Trusted")
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("markup => document.body.innerHTML = markup", MARKUP)


def test_several_proxies_are_shown_and_so_is_a_redis_that_is_away(visit, cluster):
    status = status_of(fleets.fleet(fleets.host("attic", "3090")))
    status["proxies"] = [proxy("east"), proxy(MARKUP, leading=True)]
    status["store"] = {"kind": "redis", "problem": None}
    listed = (
        show(visit, cluster, status).get_by_role("list", name="Proxies").get_by_role("listitem")
    )
    expect(listed).to_have_text(["Proxy east this one", f"Proxy {MARKUP} schedules", "Redis"])
    status["store"]["problem"] = "Redis timed out."
    expect(listed.last).to_have_text("Redis is away")


def test_updates_keep_the_selection_and_the_scroll_position(visit, cluster):
    events = [Event(second, "host_joined", f"event {second}") for second in range(60)]
    fleet = fleets.fleet(fleets.host("attic", "3090"))
    status = status_of(fleet, events)
    page = show(visit, cluster, status)
    read = page.get_by_text("event 30", exact=True)
    read.scroll_into_view_if_needed()
    place = read.bounding_box()
    status |= status_of(fleet, [*events[1:], Event(60, "host_joined", "event 60")])
    expect(page.get_by_text("event 60")).to_be_attached()
    assert read.bounding_box() == pytest.approx(place, abs=1)

    read.select_text()
    status |= status_of(replace(fleet, hosts={"attic": fleets.host("attic", "4090")}), events[40:])
    expect(visit.host("attic")).to_contain_text("RTX 4090")
    assert page.evaluate("String(getSelection())") == "event 30"


def test_200_hosts_can_be_walked_by_keyboard_filtered_and_read_on_a_phone(visit, cluster):
    page = show(visit, cluster, status_of(crowd(200)))
    expect(page.locator(".tile")).to_have_count(200)
    expect(visit.host("node-042")).to_contain_text("frozen")
    page.get_by_label("Filter hosts").focus()
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".tile:focus")).to_have_attribute("aria-label", re.compile("^node-002"))

    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_label("Filter hosts").fill("LOST")
    expect(page.locator(".host h3")).to_have_text(["node-017", "node-090"])


def test_the_theme_follows_the_system_until_it_is_switched(visit, cluster):
    visit.page.emulate_media(color_scheme="dark")
    body = visit.sign_in(cluster).locator("body")
    expect(body).to_have_css("background-color", "rgb(13, 15, 19)")
    visit.press("Light or dark")
    visit.page.reload()
    expect(body).to_have_css("background-color", "rgb(245, 246, 248)")
