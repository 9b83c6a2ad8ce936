"""Loading, eviction and turns, as pure decisions on a virtual clock."""

import itertools
from collections import Counter

import pytest
from msgspec.structs import replace

from outrider_proxy.fleet.policy import Policy
from outrider_proxy.fleet.replicas import Replica, ReplicaSpec, ReplicaStatus
from outrider_proxy.fleet.snapshot import Demand, Use
from outrider_proxy.placement.plan import plan
from outrider_proxy.scheduling.actions import Start, Stop, Wait
from outrider_proxy.scheduling.reconcile import reconcile
from tests.support.fleets import NOW, fleet, gpu, host, load, model, quarantine

POLICY = Policy()
TURN = POLICY.turn_seconds
LATER = NOW + 100


def small(name, **settings):
    """About 6 GiB: a 3090 holds four."""
    return model("llama3-8b-q4_k_m", name, **{"context": 4096, "slots": 1} | settings)


def large(name, **settings):
    """About 20 GiB: a 3090 holds one, and nothing beside it."""
    return model("qwen2-32b-q4_k_m", name, **{"context": 4096, "slots": 1} | settings)


def running(*models, hosts=None):
    """Each has one replica, ready since NOW: r0, r1 and so on."""
    world = fleet(*hosts or [host("attic", "3090")])
    for each in models:
        world = load(world, each)
    return world


def knowing(world, *models):
    return replace(world, models={**world.models, **{each.name: each for each in models}})


def asked(world, model, since=LATER):
    demand = {**world.demand, model.name: Demand(3, since, since)}
    return replace(knowing(world, model), demand=demand)


def used(world, **uses):
    return replace(world, use={**world.use, **uses})


def busy(world, now=LATER):
    return used(world, **dict.fromkeys(world.replicas, Use(1, now)))


def decided(kind, world, now=LATER):
    return [each for each in reconcile(world, POLICY, now) if isinstance(each, kind)]


def stopped(world, now=LATER):
    return {world.replicas[each.replica].spec.model for each in decided(Stop, world, now)}


def test_a_model_loads_on_its_first_request_and_later_ones_share_the_load():
    assert reconcile(knowing(running(), small("a")), POLICY, NOW) == []
    assert len(decided(Start, asked(running(), small("a")))) == 1
    model = small("a", max_replicas=2)
    loading = load(running(hosts=[host("attic", "3090", "3090")]), model, "loading")
    assert reconcile(asked(loading, model, since=NOW), POLICY, LATER) == []


def test_models_asked_for_in_one_round_are_not_promised_the_same_memory():
    world = asked(asked(running(), large("first"), LATER - 1), large("second"))
    assert [each.model for each in decided(Start, world)] == ["first"]
    (wait,) = decided(Wait, world)
    assert (wait.model, wait.for_rivals, wait.hopeless) == ("second", True, False)


def test_nothing_is_evicted_for_a_model_that_fits():
    world = asked(running(small("a"), small("b")), small("c"))
    assert [type(each) for each in reconcile(world, POLICY, LATER)] == [Start]


def test_the_least_recently_used_go_and_only_as_many_as_needed():
    world = running(*map(small, "abcd"))
    world = used(world, r0=Use(0, NOW + 30), r1=Use(0, NOW + 10), r2=Use(0, NOW + 40))
    assert stopped(asked(world, small("new"))) == {"d"}
    assert stopped(asked(world, model("gemma3-12b-q4_k_m", context=4096))) == {"d", "b"}


def test_an_older_replica_is_spared_when_its_memory_would_not_help():
    hosts = [host("attic", "3060", "3090")]
    world = running(small("old", on=("attic:0",)), large("recent"), hosts=hosts)
    world = used(world, r1=Use(0, NOW + 50))
    assert stopped(asked(world, large("new"))) == {"recent"}


def test_room_is_made_on_one_host_only():
    hosts = [host("attic", "3090"), host("garage", "3090")]
    world = used(running(large("a"), large("b"), hosts=hosts), r0=Use(0, NOW + 50))
    assert stopped(asked(world, large("new"))) == {"b"}


@pytest.mark.parametrize("state", ["ready", "stopping"])
def test_memory_on_its_way_back_is_waited_for_and_nobody_else_is_evicted(state):
    world = running(large("a"), large("b"), hosts=[host("attic", "3090", "3090")])
    leaving = replace(world.replicas["r1"], wanted=False, status=ReplicaStatus("r1", state))
    world = asked(replace(world, replicas={**world.replicas, "r1": leaving}), large("new"))
    assert reconcile(world, POLICY, LATER) == [Wait("new", "memory is being given back")]


def test_nobody_is_evicted_for_memory_that_another_program_holds():
    world = running(small("a"), hosts=[host("attic", gpu("3090", free_mib=12_000))])
    actions = reconcile(asked(world, large("new", gpu_only=True)), POLICY, LATER)
    assert [(type(each), each.hopeless) for each in actions] == [(Wait, True)]


def test_an_idle_replica_gives_way_before_a_suspect_card_is_used_but_a_busy_one_does_not():
    world = running(large("a"), hosts=[host("attic", "3090"), host("garage", "4090")])
    suspect = replace(quarantine("attic", "gpu0", until=NOW), suspect=True)
    known = replace(world.measurements, quarantines={suspect.key: suspect})
    world = asked(replace(world, measurements=known), large("new"))
    assert (stopped(world), decided(Start, world)) == ({"a"}, [])
    assert [each.host for each in decided(Start, busy(world))] == ["attic"]


def test_a_replacement_says_which_replica_it_replaces_and_why():
    world = running(small("a", replicas=1), hosts=[host("attic", "4090"), host("garage", "3090")])
    hosts = {**world.hosts, "attic": replace(world.hosts["attic"], state="draining")}
    (start,) = decided(Start, replace(world, hosts=hosts))
    assert start.reason.startswith("replacing the replica on attic, because attic was draining; ")


def test_a_pause_between_requests_is_not_idleness():
    world = asked(used(running(large("a")), r0=Use(0, LATER)), large("new"))
    assert stopped(world, LATER + POLICY.breath_seconds - 0.1) == set()
    assert stopped(world, LATER + POLICY.breath_seconds) == {"a"}


def test_a_replica_that_was_idle_when_the_request_came_gives_way_at_once():
    world = used(running(large("a")), r0=Use(0, LATER - 0.01))
    assert stopped(asked(world, large("new"), since=LATER)) == {"a"}
    assert stopped(asked(world, large("new"), since=LATER - 0.02)) == set()


def test_a_start_is_awaited_only_while_requests_have_no_other_replica():
    kept, wanted = small("kept", replicas=1), small("wanted", max_replicas=2)
    hosts = [host("attic", "3090", "3090")]
    starts = decided(Start, asked(knowing(running(hosts=hosts), kept), wanted))
    assert {each.model: each.is_awaited for each in starts} == {"kept": False, "wanted": True}
    queued = asked(busy(running(wanted, hosts=hosts)), wanted)
    (second,) = decided(Start, queued, LATER + POLICY.standing_queue_seconds)
    assert not second.is_awaited


def test_a_busy_replica_gives_way_once_both_have_had_a_turn():
    world = busy(running(large("a")))
    assert stopped(asked(world, large("new")), LATER + TURN - 1) == set()
    assert stopped(asked(world, large("new")), LATER + TURN) == {"a"}
    long_waiting = asked(world, large("new"), since=NOW - 500)
    assert stopped(long_waiting, NOW + TURN - 1) == set()
    assert stopped(long_waiting, NOW + TURN) == {"a"}


def test_an_idle_replica_goes_before_a_busy_one():
    world = running(large("busy"), large("idle"), hosts=[host("attic", "3090", "3090")])
    world = used(world, r0=Use(1, NOW), r1=Use(0, NOW + 50))
    assert stopped(asked(world, large("new"), since=NOW)) == {"idle"}


def test_a_higher_priority_takes_memory_at_once_and_a_lower_one_waits_its_turn():
    world = busy(running(large("a")))
    assert stopped(asked(world, large("urgent", priority=1))) == {"a"}
    assert stopped(asked(world, large("humble", priority=-1))) == set()


def test_a_kept_replica_gives_way_only_to_a_model_with_nowhere_else_to_go():
    world = running(large("kept", replicas=1))
    (start,) = reconcile(asked(world, large("new"), since=NOW), POLICY, LATER)
    assert start.layout.offload != "gpu"
    assert stopped(asked(world, large("new", gpu_only=True))) == set()
    assert stopped(asked(world, large("new", gpu_only=True), since=NOW)) == {"kept"}


def test_two_kept_models_that_do_not_fit_together_do_not_chase_each_other():
    world = knowing(running(large("a", replicas=1)), large("b", replicas=1, gpu_only=True))
    assert [type(each) for each in reconcile(world, POLICY, NOW + 10_000)] == [Wait]


def test_an_idle_replica_unloads_unless_it_is_kept_or_busy():
    world = running(small("idle"), small("kept", replicas=1), small("slow"))
    world = used(world, r0=Use(0, LATER), r2=Use(1, NOW))
    assert stopped(world, LATER + 899) == set()
    assert stopped(world, LATER + 900) == {"idle"}


def test_a_standing_queue_earns_replicas_on_other_gpus_up_to_the_limit():
    model = small("a", max_replicas=2)
    world = asked(busy(running(model, hosts=[host("attic", "3090", "3090", "3090")])), model)
    standing = LATER + POLICY.standing_queue_seconds
    assert decided(Start, world, standing - 0.1) == []
    (start,) = decided(Start, world, standing)
    assert start.layout.devices != world.replicas["r0"].spec.layout.devices
    assert decided(Start, load(world, model), standing) == []


def test_a_standing_queue_neither_doubles_up_on_a_gpu_nor_evicts_nor_takes_the_cpu():
    model = small("a", max_replicas=3)
    world = running(model, large("other"), hosts=[host("attic", "3090", "3090")])
    world = asked(used(world, r0=Use(1, LATER)), model, since=NOW)
    assert reconcile(world, POLICY, LATER) == []


def test_a_chosen_context_grows_when_a_model_loads_on_a_roomier_card():
    unsized = model("qwen2-32b-q4_k_m", "a", replicas=1)
    (cramped,) = decided(Start, knowing(running(), unsized))
    roomier = running(hosts=[host("garage", "a100")])
    (fresh,) = decided(Start, knowing(roomier, unsized))
    sized = replace(unsized, chosen_context=cramped.config.context)
    (moved,) = decided(Start, knowing(roomier, sized))
    assert moved.config.context == fresh.config.context > cramped.config.context


def test_an_outdated_replica_serves_until_its_successor_is_ready_if_both_fit():
    changed = small("a", replicas=1, context=2048)
    world = knowing(running(small("a", replicas=1)), changed)
    assert [type(each) for each in reconcile(world, POLICY, LATER)] == [Start]
    assert reconcile(load(world, changed, "loading"), POLICY, LATER) == []
    assert [each.replica for each in decided(Stop, load(world, changed))] == ["r0"]
    tight = knowing(running(large("a", replicas=1)), large("a", replicas=1, context=2048))
    assert [type(each) for each in reconcile(tight, POLICY, LATER)] == [Stop, Wait]


class Siege:
    """Models whose queues never empty, on one GPU that holds one of them. A step is a second."""

    def __init__(self, models, load_seconds, request_seconds):
        self.world = knowing(running(hosts=[host("attic", gpu("3090", free_mib=None))]), *models)
        self.longest_wait, self.wasted_loads = Counter(), Counter()
        self._load_seconds, self._request_seconds = load_seconds, request_seconds
        self._served_at = {each.name: NOW for each in models}
        self._replicas, self._due = {}, {}

    def run(self, seconds):
        for now in itertools.islice(itertools.count(NOW), seconds):
            for replica in list(self._replicas.values()):
                self._advance(replica, now)
            for name, at in self._served_at.items():
                self.longest_wait[name] = max(self.longest_wait[name], now - at)
            for action in reconcile(self._snapshot(now), POLICY, now):
                self._obey(action, now)
            assert len(self._replicas) <= 1
        return self

    def _snapshot(self, now):
        return replace(
            self.world,
            replicas=dict(self._replicas),
            demand={name: Demand(9, NOW, at) for name, at in self._served_at.items()},
            use={each.id: Use(1, now) for each in self._replicas.values() if each.ready_at},
        )

    def _advance(self, replica, now):
        if not replica.wanted and (not replica.ready_at or now >= self._due[replica.id]):
            self.wasted_loads[replica.spec.model] += not replica.ready_at
            del self._replicas[replica.id]
        elif now >= self._due[replica.id]:
            status = ReplicaStatus(replica.id, "ready")
            ready_at = replica.ready_at or now
            self._replicas[replica.id] = replace(replica, status=status, ready_at=ready_at)
            self._served_at[replica.spec.model] = now
            self._due[replica.id] = now + self._request_seconds

    def _obey(self, action, now):
        if isinstance(action, Stop):
            self._replicas[action.replica] = replace(self._replicas[action.replica], wanted=False)
        elif isinstance(action, Start):
            model, name = self.world.models[action.model], f"r{len(self._due)}"
            spec = ReplicaSpec(
                name, model.name, model.digest, model.manifest, action.config, action.layout
            )
            self._replicas[name] = Replica(action.host, spec, ReplicaStatus(name, "loading"))
            self._due[name] = now + self._load_seconds


@pytest.mark.parametrize("priorities", [(0, 0), (0, 0, 0), (1, 0), (2, 1, 0)])
@pytest.mark.parametrize(("load_seconds", "request_seconds"), [(3, 2), (45, 5), (5, 50)])
def test_no_model_starves_and_no_load_is_wasted(priorities, load_seconds, request_seconds):
    models = [large(f"m{i}", priority=each, gpu_only=True) for i, each in enumerate(priorities)]
    siege = Siege(models, load_seconds, request_seconds).run(400)
    one_turn = load_seconds + TURN + request_seconds + 2
    assert max(siege.longest_wait.values()) <= len(models) * one_turn
    assert siege.wasted_loads.total() == 0


def test_surplus_replicas_are_trimmed_so_that_the_rest_stay_spread_over_hosts():
    kept = small("a", replicas=2)
    world = load(running(kept, hosts=[host("attic", "3090", "3090")]), kept)
    world = load(replace(world, hosts={**world.hosts, "cellar": host("cellar", "3090")}), kept)
    assert [each.host for each in world.replicas.values()] == ["attic", "attic", "cellar"]
    (stop,) = decided(Stop, world)
    assert world.replicas[stop.replica].host == "attic"


def test_a_model_that_fits_nowhere_in_a_large_fleet_is_explained_on_a_few_healthy_hosts():
    hosts = [host(f"h{n}", "2060", state="healthy" if n >= 50 else "lost") for n in range(150)]
    unfit = large("a", replicas=1, gpu_only=True)
    (wait,) = decided(Wait, knowing(fleet(*hosts), unfit))
    assert wait.reason.startswith("h50: it needs")
    assert wait.reason.endswith("`outrider plan` shows more of the 150 hosts.")
    shown = plan(unfit, fleet(*hosts), NOW)
    assert (len(shown.rejected), shown.unexplained) == (100, 50)
