"""Decisions that the fleet has overtaken while they were made."""

import pytest
from msgspec.structs import replace

from outrider_proxy.fleet.policy import Policy
from outrider_proxy.fleet.snapshot import Demand, KeepAlive, Use
from outrider_proxy.scheduling.actions import Start, Stop, Wait
from outrider_proxy.scheduling.reconcile import reconcile
from outrider_proxy.scheduling.staleness import still_valid
from tests.support.fleets import NOW, fleet, gpu, host, load, model, quarantine

LATER = NOW + 100_000
KEPT = model(name="m", context=4096, slots=1, replicas=1)


def surviving(then, now):
    """The kinds of action that were decided, and those that still hold."""
    decided = reconcile(then, Policy(), LATER)
    return [type(each) for each in decided], [type(e) for e in still_valid(decided, then, now)]


def with_host(world, changed):
    return replace(world, hosts=world.hosts | {changed.name: changed})


def under_quarantine(world):
    banned = fleet(quarantines=[quarantine("attic", "gpu0", until=LATER + 60)])
    return replace(world, measurements=banned.measurements)


@pytest.mark.parametrize(
    "change",
    [
        lambda world: replace(world, models={}),
        lambda world: replace(world, models={"m": model(name="m", context=8192, replicas=1)}),
        lambda world: replace(world, hosts={}),
        lambda world: with_host(world, host("attic", "3090", state="draining")),
        lambda world: with_host(world, host("attic", gpu("3090", fault="lost"))),
        lambda world: load(world, KEPT),
        under_quarantine,
    ],
)
def test_a_start_is_dropped_when_its_model_or_its_place_has_changed(change):
    then = fleet(host("attic", "3090"), models={"m": KEPT})
    assert surviving(then, change(then)) == ([Start], [])


def test_a_start_outlasts_new_readings_and_trouble_elsewhere():
    then = fleet(host("attic", "3090"), host("cellar"), models={"m": KEPT})
    now = with_host(then, host("attic", gpu("3090", free_mib=23_000)))
    assert surviving(then, with_host(now, host("cellar", state="lost"))) == ([Start], [Start])


@pytest.mark.parametrize("use", [Use(1), Use(0, LATER), Use(keep_alive=KeepAlive(LATER, 1e9))])
def test_an_idle_replica_that_is_wanted_meanwhile_is_not_stopped(use):
    then = load(fleet(host("attic", "3090")), model(name="m", context=4096, slots=1))
    assert surviving(then, then) == ([Stop], [Stop])
    assert surviving(then, replace(then, use={"r0": use})) == ([Stop], [])


def test_a_surplus_replica_stays_if_the_other_has_gone():
    then = load(load(fleet(host("attic", "3090"), host("cellar", "3090")), KEPT), KEPT)
    (stop,) = reconcile(then, Policy(), LATER)
    now = replace(then, replicas={stop.replica: then.replicas[stop.replica]})
    assert surviving(then, now) == ([Stop], [])


def test_nothing_is_evicted_for_a_model_that_was_removed():
    settings = {"context": 4096, "slots": 1, "gpu_only": True}
    holder = model("qwen2-32b-q4_k_m", "holder", idle_seconds=1e9, **settings)
    now = load(fleet(host("attic", "3090")), holder)
    models = now.models | {"m": model("qwen2-32b-q4_k_m", "m", **settings)}
    then = replace(now, models=models, demand={"m": Demand(1, NOW, NOW)})
    assert surviving(then, now) == ([Stop, Wait], [])


def test_a_model_is_not_called_hopeless_once_a_host_has_joined():
    then = fleet(host("attic", ram=1000), models={"m": KEPT})
    assert surviving(then, replace(then)) == ([Wait], [Wait])
    assert surviving(then, with_host(then, host("cellar", "3090"))) == ([Wait], [])
