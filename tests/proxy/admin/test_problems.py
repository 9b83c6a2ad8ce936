"""The list that says whether all is well, and the memory that goes with it."""

import pytest
from msgspec.structs import replace

from outrider_proxy.admin.gpu_memory import other_mib, tenants, without_replicas
from outrider_proxy.admin.problems import find_problems
from outrider_proxy.admin.recent_requests import RecentRequests
from outrider_proxy.admin.status import describe_fleet
from outrider_proxy.scheduling.actions import Wait
from tests.support.fleets import NOW, choose, fleet, gpu, host, load, model, quarantine

CODER = model(name="coder", replicas=1, context=4096)


def problems(fleet, *waits, now=NOW):
    return find_problems(fleet, {each.model: each for each in waits}, (), now)


def changed(fleet, name, **fields):
    return replace(fleet, hosts={**fleet.hosts, name: replace(fleet.hosts[name], **fields)})


def test_a_healthy_fleet_has_no_problem_nor_has_a_host_that_was_shut_down():
    assert problems(load(fleet(host("attic", "3090"), host("shed", state="offline")), CODER)) == []


def test_a_frozen_host_is_critical_until_another_serves_its_model():
    hosts = fleet(host("attic", "4090"), host("garage", "3060"))
    frozen = changed(load(hosts, CODER), "attic", state="frozen")
    (alone,) = problems(frozen)
    (starting,) = problems(load(frozen, CODER, "loading"))
    (served,) = problems(load(frozen, CODER))
    assert [each.severity for each in (alone, starting, served)] == ["critical"] * 2 + ["warning"]
    assert alone.what == "attic has stopped reporting."
    assert alone.done.endswith("coder has no working replica.")
    assert starting.done.endswith("coder is starting on garage.")
    assert served.done.endswith("coder is served by garage.")
    assert alone.id == served.id


def test_a_lifted_quarantine_of_a_whole_host_promises_no_test_that_will_never_start():
    lifted = replace(quarantine("attic", until=NOW), kind="slow", needs_trial=True, retest_at=NOW)
    (problem,) = problems(fleet(host("attic", "3090"), quarantines=[lifted]))
    assert problem.done.endswith("The next replica that runs there is its test.")


def test_a_borrowed_host_that_its_owner_takes_or_turns_off_is_no_fault():
    taken, off = (
        host("a", state="draining", withdrawn="paused"),
        host("b", state="lost", shared=True),
    )
    found = [(each.severity, each.what) for each in problems(fleet(taken, off))]
    assert found == [("notice", "a is offline (paused).")]


def test_many_lost_hosts_are_one_problem():
    (problem,) = problems(fleet(*(host(f"n{i}", state="lost") for i in range(10, 60))))
    assert problem.what == "50 hosts have disconnected: n10, n11, n12 and 47 more."


def test_a_model_on_the_cpu_beside_an_idle_card_is_two_warnings():
    idle = gpu("3090", undriven="No engine drives it. Run `outrider engine install cuda`.")
    card, replica = problems(load(fleet(host("attic", idle)), CODER))
    assert card.what.startswith("RTX 3090 at gpu0 of attic is idle: No engine drives it.")
    assert (replica.severity, replica.what) == ("warning", "coder runs on attic, on the CPU.")


def test_a_model_on_the_cpu_is_no_problem_in_a_fleet_without_gpus():
    assert problems(load(fleet(host("laptop")), CODER)) == []


def test_a_slow_replica_and_its_quarantine_are_told_once():
    loaded = load(fleet(host("attic", "3090")), CODER)
    slow = replace(quarantine("attic", "gpu0"), kind="slow")
    sick = replace(
        loaded,
        replicas={"r0": replace(loaded.replicas["r0"], degraded="it makes 3 tokens/s")},
        measurements=replace(loaded.measurements, quarantines={slow.key: slow}),
    )
    (problem,) = problems(sick)
    assert problem.what == "coder on attic (RTX 3090 at gpu0) is slow: it makes 3 tokens/s."
    assert problem.quarantine == slow.key


def test_a_lost_card_and_its_quarantine_are_told_once():
    lost = replace(quarantine("attic", "gpu0"), kind="lost")
    (problem,) = problems(
        fleet(host("attic", gpu("3090", fault="It fell off")), quarantines=[lost])
    )
    assert problem.what == "RTX 3090 at gpu0 of attic is lost: It fell off."


@pytest.mark.parametrize(
    ("kind", "card", "whole"),
    [("wedged", "frozen", "degraded"), ("no_kernels", "unusable", "healthy")],
)
def test_a_host_is_degraded_by_a_sick_card_but_not_by_an_unusable_one(kind, card, whole):
    barred = fleet(
        host("attic", "3090", "3090"), quarantines=[replace(quarantine("attic", "gpu0"), kind=kind)]
    )
    (shown,) = describe_fleet(barred, {}, (), RecentRequests(dict), NOW)["hosts"]
    assert [each["state"] for each in (shown, *shown["devices"])] == [whole, card, "healthy"]


def test_a_host_is_degraded_while_an_engine_is_stalled_on_its_card():
    stalled = load(fleet(host("attic", "3090")), CODER, stalled=True)
    (shown,) = describe_fleet(stalled, {}, (), RecentRequests(dict), NOW)["hosts"]
    assert (shown["state"], shown["devices"][0]["state"]) == ("degraded", "frozen")


def test_a_ban_names_the_command_that_lifts_it():
    ban = replace(quarantine("attic", "gpu0", until=0), kind="no_kernels", banned=True)
    (problem,) = problems(fleet(host("attic", "3090"), quarantines=[ban]))
    assert f"`outrider quarantine lift {ban.key}`" in problem.todo


def test_a_failure_that_is_over_is_a_notice_for_ten_minutes():
    crash = replace(quarantine("attic", "gpu0", model="coder", until=NOW), kind="crashed")
    restarted = load(fleet(host("attic", "3090"), quarantines=[crash]), CODER)
    assert [each.severity for each in problems(restarted, now=NOW + 590)] == ["notice"]
    assert problems(restarted, now=NOW + 610) == []


def test_the_worst_comes_first():
    hosts = fleet(host("a", state="draining"), host("b", state="lost"), models={"coder": CODER})
    hosts = replace(hosts, drains={"a": NOW})
    found = problems(hosts, Wait("coder", "It fits nowhere.", hopeless=True))
    assert [each.severity for each in found] == ["critical", "warning", "notice"]


@pytest.mark.parametrize("state", ["loading", "ready"])
def test_a_cards_memory_is_divided_into_ours_and_other_programs(state):
    loaded = load(fleet(host("attic", gpu("3090", free_mib=20_000))), CODER, state)
    (card,) = loaded.hosts["attic"].reading.devices
    (ours,) = tenants(card, loaded.replicas.values())
    planned = loaded.replicas["r0"].spec.layout.shares[0].total_mib
    assert (ours.mib, ours.coming_mib) == ((planned, 0) if state == "ready" else (0, planned))
    assert other_mib(card, [ours]) == 24_576 - 20_000


def test_a_plan_for_a_loaded_model_does_not_find_its_own_memory_taken():
    large = model("qwen2-32b-q4_k_m", "large", context=4096, gpu_only=True)
    loaded = load(fleet(host("attic", "3090")), large)
    assert choose(large, loaded).option is None
    assert choose(large, without_replicas(loaded, "large")).option.host == "attic"
