"""The page's keys and usage, over a real proxy and a stand-in server."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.support.cluster import UNSTEADY_SPEED, user
from tests.support.page_forms import MARKUP, assert_fits, expect_refusal, field, fill, sent
from tests.support.vllm_stand_in import StandInServer


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    with StandInServer() as server:
        shared_cluster.start_proxy(*UNSTEADY_SPEED)
        shared_cluster.start_agent("box", "--attach", server.url)
        for name in ("small", MARKUP):
            shared_cluster.add_model(name, "attached:counter")
        yield shared_cluster


def ask(cluster, secret, model):
    body = {"model": model, "messages": user("Count"), "max_tokens": 20}
    return cluster.http("/v1/chat/completions", body, headers={"Authorization": f"Bearer {secret}"})


def listed(cluster, name):
    return next((k for k in cluster.admin("GET", "keys")["keys"] if k["name"] == name), None)


def new_key(visit, cluster):
    visit.sign_in(cluster)
    visit.press("API keys")
    visit.press("New key")


def test_a_limited_key_is_made_once_shown_in_use_changed_and_revoked(slow_visit, cluster):
    visit = slow_visit
    new_key(visit, cluster)
    made = sent(visit, "POST", "keys")
    limits = {"tokens_per_day": "1.5k", "requests_per_minute": 30, "max_concurrent": 2}
    fill(visit, {"name": "ann", "priority": -1, **limits})
    visit.dialog.get_by_label("small").check()
    visit.press("30 days")
    visit.press_twice("Make key")
    secret = visit.dialog.locator(".copyable code").first.inner_text()
    visit.page.mouse.click(2, 2)
    expect(visit.dialog).to_contain_text(secret)
    assert len(made) == 1
    left = datetime.fromisoformat(listed(cluster, "ann")["expires"]) - datetime.now(UTC)
    assert round(left / timedelta(hours=1)) == 30 * 24
    assert ask(cluster, secret, MARKUP).status in (403, 404)
    used = ask(cluster, secret, "small").json["usage"]["total_tokens"]

    visit.press("Done")
    row = visit.dialog.get_by_role("listitem", name="ann")
    expect(row).to_contain_text("only small · priority -1 · 2 at once · 30 requests a minute")
    expect(row).to_contain_text(f"{used} of 1,500 tokens today")
    expect(visit.page.locator("#requests")).to_contain_text("annsmall")

    visit.press("Change ann")
    visit.dialog.get_by_label("small").uncheck()
    fill(visit, {"tokens_per_day": 5, "requests_per_minute": "", "max_concurrent": 0})
    fill(visit, {"manage": True})
    visit.press("Never")
    visit.press_twice("Save")
    expect(row).to_contain_text("used up for today")
    expect(row.locator("p.soft")).to_have_text("all models · manages models · priority -1")
    assert ask(cluster, secret, MARKUP).status == 429

    visit.press_twice("Revoke ann")
    expect(visit.question).to_be_visible()
    assert listed(cluster, "ann")
    visit.confirm()
    expect(row).to_have_count(0)
    assert ask(cluster, secret, "small").status == 401


def test_a_secret_is_shown_though_the_form_was_closed_before_the_reply(visit, cluster):
    new_key(visit, cluster)
    held = []
    visit.page.route("**/api/keys", lambda route: held.append(route), times=1)
    fill(visit, {"name": "prometheus", "read_only": True})
    with visit.page.expect_request("**/api/keys"):
        visit.press("Make key")
    visit.page.keyboard.press("Escape")
    expect(visit.dialog).to_have_count(0)
    held[0].continue_()
    expect(visit.dialog).to_contain_text("sk-otr-")
    assert listed(cluster, "prometheus")["read_only"]


def test_a_mistake_in_a_key_is_said_beside_its_field(visit, cluster):
    visit.expect_errors("status of 400")
    new_key(visit, cluster)
    visit.dialog.get_by_label("small").check()
    for name, wrong, right, words in [
        ("name", "two words", "bob", "Name a key with up to 64 letters"),
        ("tokens_per_day", "lots", "", "“Tokens a day” takes a whole number"),
        ("manage", True, False, "Untick this, or all of its models."),
    ]:
        fill(visit, {name: wrong})
        visit.press("Make key")
        expect_refusal(visit, name, words)
        fill(visit, {name: right})
    field(visit, "expires").press_sequentially("0630")
    visit.press("Make key")
    expect_refusal(visit, "expires", "Give both a date and a time.")
    assert not listed(cluster, "bob")


def test_a_key_is_limited_by_keyboard_among_200_models_on_a_phone(visit, cluster):
    status = cluster.status()
    status["models"] += [status["models"][-1] | {"name": f"m{n}-" + "x" * 60} for n in range(198)]
    visit.page.route("**/admin/api/status", lambda route: route.fulfill(json=status))
    visit.page.set_viewport_size({"width": 320, "height": 640})
    new_key(visit, cluster)
    expect(field(visit, "name")).to_be_focused()
    visit.page.keyboard.type("phone")
    for key in ("Tab", "Tab", "Tab", "ArrowDown", "Space", "Tab"):
        visit.page.keyboard.press(key)
    expect(field(visit, "tokens_per_day")).to_be_focused()
    assert_fits(visit)
    visit.page.keyboard.press("Enter")
    visit.press("Done")
    expect(visit.dialog.get_by_role("listitem", name="phone")).to_contain_text("only small")
    assert_fits(visit)


def test_usage_of_a_key_is_what_its_clients_were_told(visit, cluster):
    secret = cluster.admin("POST", "keys", body={"name": "counted"})["key"]
    used = ask(cluster, secret, MARKUP).json["usage"]
    visit.sign_in(cluster)
    visit.press("API keys")
    visit.press("Usage of counted")
    cells = [MARKUP, "1", str(used["prompt_tokens"]), str(used["completion_tokens"])]
    expect(visit.dialog.locator("tbody tr > *")).to_have_text(cells)
    expect(
        visit.dialog.get_by_role("radio", name=f": {used['total_tokens']} tokens")
    ).to_have_count(1)
    fill(visit, {"since": "7"})
    expect(visit.dialog.get_by_role("radio")).to_have_count(7)


def test_usage_is_stacked_by_day_or_week_and_walked_by_keyboard(visit, cluster):
    status = cluster.status() | {"time": "2030-06-30T12:00:00Z"}
    entries = [("2030-06-29", "ann", "a", 100), ("2030-06-29", "bob", "a", 300)]
    entries += [("2030-06-30", "ann", f"m{n}", 1) for n in range(200)]
    rows = [
        {"day": d, "key": k, "model": m, "requests": 1, "prompt_tokens": n, "completion_tokens": 0}
        for d, k, m, n in entries
    ]
    reply = {"since": "2030-06-01", "usage": rows}
    visit.page.route("**/admin/api/status", lambda route: route.fulfill(json=status))
    visit.page.route("**/admin/api/usage*", lambda route: route.fulfill(json=reply))
    visit.page.set_viewport_size({"width": 320, "height": 640})
    visit.sign_in(cluster)
    visit.press("Usage")
    visit.dialog.get_by_role("radio", name="Jun 30: 200 tokens").focus()
    visit.page.keyboard.press("ArrowLeft")
    expect(visit.dialog.locator("tbody tr")).to_have_text(["bob13000", "ann11000"])
    bars = visit.dialog.locator("label:has(:checked) i")
    assert sorted(bars.evaluate_all("all => all.map((it) => it.style.height)")) == ["25%", "75%"]

    old = rows[0] | {"day": "2029-07-01", "prompt_tokens": 12_345_678}
    reply |= {"since": None, "usage": [old | {"day": None, "model": None}, old, *rows]}
    fill(visit, {"since": "", "by": "model", "key": "ann"})
    expect(visit.dialog.get_by_role("radio", name="Jun 24 to Jun 30: 300 tokens")).to_be_attached()
    expect(visit.dialog.locator("tfoot")).to_have_text("Total20324,691,6560")
    totals = visit.dialog.get_by_role("group", name="Totals")
    assert totals.evaluate("it => it.scrollWidth - it.clientWidth") == 0
    assert_fits(visit)
