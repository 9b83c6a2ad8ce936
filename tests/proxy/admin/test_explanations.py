"""What is said about moves and drains is what the scheduler then does, on simulated hosts."""

import pytest
from msgspec.structs import replace

from outrider_proxy.admin.card_names import with_card_names
from outrider_proxy.admin.problems import find_problems
from outrider_proxy.admin.recent_requests import RecentRequests
from outrider_proxy.admin.status import describe_fleet
from outrider_proxy.fleet.policy import Policy
from outrider_proxy.placement.past_tense import in_past_tense
from outrider_proxy.scheduling.drains import depends_on
from outrider_proxy.scheduling.outlook import alternatives, outlook
from outrider_proxy.store.state import Event
from tests.support.fleets import NOW, fleet, host, load, model
from tests.support.simulator.scenes import LARGE, MINUTE, Scene, kept


def told(scene):
    now = scene.snapshot()
    (replica,) = now.replicas.values()
    found = outlook(now.models["m"], replica, now, Policy(), scene.now)
    return found, alternatives(now.models["m"], replica, now, scene.now)


@pytest.mark.parametrize(
    ("old", "new", "settings", "why"),
    [
        (["3090"], ["4090"], {}, "times the speed, and a move needs 1.3"),
        (["p40"], ["4080", "4080"], {}, "would need 2 GPUs in place of 1"),
        (["3090"], ["3060"], {}, "cannot hold it wholly on a fast GPU"),
        (["p40"], ["4090"], {"on": ("old",)}, "pinned to old"),
    ],
)
def test_a_model_that_is_said_to_stay_does(old, new, settings, why):
    scene = Scene([host("old", *old)], kept(LARGE, **settings))
    scene.join(host("new", *new))
    scene.run(10 * MINUTE)
    found, (other,) = told(scene)
    assert (found.kind, scene.loads()) == ("stays", ["old gpu0"])
    assert why in found.text
    assert why in other.reason


def test_a_move_that_is_announced_comes_and_no_sooner_than_was_said():
    scene = Scene([host("old", "p40")], kept(LARGE), settle=False, longest_step=5)
    scene.until_next("replica_ready")
    scene.join(host("new", "4090"))
    scene.run(5)
    found, _ = told(scene)
    assert found.kind == "moves"
    assert found.text.startswith("new (GPU gpu0) will be tried, for ")
    assert found.not_before <= scene.until_next("replica_placed").time < found.not_before + 10


def test_no_ratio_of_speeds_is_given_for_a_replica_whose_speed_is_unknown():
    now = load(fleet(host("old", "p40")), model(context=4096))
    now = replace(now, hosts={**now.hosts, "new": host("new", "4090")})
    (replica,) = now.replicas.values()
    found = outlook(now.models[replica.spec.model], replica, now, Policy(), NOW)
    assert "new (GPU gpu0) is not known to be faster" in found.text


def test_a_host_with_free_memory_and_a_busy_cpu_is_not_said_to_lack_room():
    now = load(fleet(host("old")), model(context=4096))
    hosts = {"old": now.hosts["old"], "new": host("new")}
    busy = {n: replace(h, reading=replace(h.reading, cpu_percent=100)) for n, h in hosts.items()}
    now = replace(now, hosts=busy)
    (replica,) = now.replicas.values()
    served = now.models[replica.spec.model]
    assert outlook(served, replica, now, Policy(), NOW).text == "No other place can take it now."
    (other,) = alternatives(served, replica, now, NOW)
    assert other.reason == "its CPU is too busy for a move to help"


def test_only_the_models_with_no_other_place_depend_on_a_host():
    hosts = fleet(host("big", "3090"), host("small", "3060", ram=4000), host("off", state="lost"))
    models = [
        model(name="anywhere", context=4096),
        model(LARGE, "large", context=4096),
        model(name="pinned", context=4096, on=("big",)),
        model(name="homeless", context=4096, on=("off",)),
    ]
    found = [each.name for each in models if depends_on(each, "big", hosts, NOW)]
    assert found == ["large", "pinned"]


def test_a_model_that_only_the_last_of_many_hosts_could_take_depends_on_none():
    small = [host(f"small-{number}", "3060", ram=4000) for number in range(5)]
    hosts = fleet(host("big", "3090"), *small, host("spare", "3090"))
    assert not depends_on(model(LARGE, "large", context=4096), "big", hosts, NOW)


@pytest.mark.parametrize("state", ["draining", "frozen", "lost", "offline"])
def test_a_drain_is_listed_in_every_state_of_its_host(state):
    found = find_problems(fleet(host("attic", state=state), drains={"attic": NOW}), {}, (), NOW)
    assert found[-1].what == "attic is drained."


def test_a_pinned_model_is_not_said_to_be_in_the_best_place():
    hosts = fleet(host("attic", "3090"), host("shed"))
    (problem,) = find_problems(load(hosts, model(on=("shed",))), {}, (), NOW)
    assert problem.done.startswith("It was put where `--on` allows")


def test_a_host_that_is_awaited_is_no_fault_and_nobody_is_told_to_remove_it():
    awaited = replace(host("attic", state="lost"), is_awaited=True)
    (problem,) = find_problems(fleet(awaited), {}, (), NOW)
    assert (problem.severity, problem.todo) == ("notice", None)


def test_cards_with_one_address_get_the_names_of_their_own_hosts():
    hosts = fleet(host("a", "3090", "3060"), host("b", "p40")).hosts
    text = "m on a (GPUs gpu0 + gpu1, and GPU gpu0 of b) is slow. GPU gpu7 is hot."
    assert with_card_names(text, hosts, "a") == (
        "m on a (RTX 3090 at gpu0 + RTX 3060 at gpu1, and Tesla P40 at gpu0 of b) is slow. "
        "GPU gpu7 is hot."
    )


def test_events_name_a_card_unless_it_was_replaced_or_its_host_is_gone():
    events = [
        Event(1, "device_lost", "GPU gpu0 of a is lost", "a"),
        Event(2, "device_replaced", "GPU gpu0 of a was replaced", "a"),
        Event(3, "replica_moved", "m on a (GPU gpu0) is from b (GPU gpu0): GPU gpu0 of b", "a"),
    ]
    status = describe_fleet(fleet(host("a", "3090")), {}, events, RecentRequests(list), NOW)
    assert [each["message"] for each in status["events"]] == [
        events[0].message,
        events[1].message,
        "m on a (RTX 3090 at gpu0) is from b (GPU gpu0): GPU gpu0 of b",
    ]


def test_a_reason_goes_into_the_past_tense_but_for_names_and_commands():
    reason = "moving from runs for speed; takes 1 MiB; it spans hosts; see `x is y`"
    past = "it was started to move from runs for speed; took 1 MiB; it spanned hosts; see `x is y`"
    assert in_past_tense(reason) == past
