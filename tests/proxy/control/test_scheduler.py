"""The scheduler's rounds, held in their thread while the event loop goes on."""

import asyncio
import gc
import itertools
import sys
import threading

import pytest

from outrider_protos.link import PROTOCOL
from outrider_protos.v1.link_pb2 import Hello
from outrider_proxy.app.services import Services
from outrider_proxy.app.settings import ProxySettings
from outrider_proxy.control import scheduler
from outrider_proxy.control.off_loop import work_out
from outrider_proxy.fleet.report import Report
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.ha.role import Role
from outrider_proxy.link.session import Session
from outrider_proxy.scheduling.reconcile import reconcile
from outrider_proxy.store.event_log import EventLog
from outrider_proxy.store.journal import Journal
from outrider_proxy.store.opening import open_store
from outrider_proxy.store.state import Enrolment, State
from tests.support.fleets import host, model


@pytest.fixture
async def services(tmp_path):
    """A proxy with two hosts, and a model that wants a replica."""
    store = open_store(tmp_path, None)
    state = State(Journal(store), await store.load())
    settings = ProxySettings(tmp_path, "127.0.0.1", 0, "127.0.0.1", 0)
    made = Services(settings, state, EventLog(state.events), Role(state), "proxy")
    for each in (host("fast", "4090"), host("slow", "3060")):
        state.enrolments.note(each.name, Enrolment("", 0))
        made.reports.connect(session := Session(each.name, Hello(protocol=PROTOCOL)))
        made.reports.report(session, Report(each.reading))
    state.model_specs.note("m", model(name="m", context=4096, slots=1, replicas=1))
    yield made
    await store.close()


async def placed_by_a_round(services, monkeypatch, meanwhile):
    loop, has_happened = asyncio.get_running_loop(), threading.Event()

    def held(*arguments):
        loop.call_soon_threadsafe(lambda: (meanwhile(), has_happened.set()))
        assert has_happened.wait(30), "the round stopped the event loop"
        return reconcile(*arguments)

    monkeypatch.setattr(scheduler, "reconcile", held)
    await services.scheduler._round()
    return [each.host for each in services.cluster.replicas.values()]


async def test_a_host_that_leaves_during_a_round_gets_nothing_and_the_next_round_mends_that(
    services, monkeypatch
):
    def leave():
        services.reports.disconnect(services.cluster.sessions["fast"])

    services.reports.awake_since = 0
    assert await placed_by_a_round(services, monkeypatch, leave) == []
    assert await placed_by_a_round(services, monkeypatch, lambda: None) == ["slow"]


async def test_what_was_decided_in_an_earlier_term_as_leader_is_dropped(services, monkeypatch):
    def lead_anew():
        services.cluster.role.epoch += 2

    assert await placed_by_a_round(services, monkeypatch, lead_anew) == []
    assert await placed_by_a_round(services, monkeypatch, lambda: None) == ["fast"]


async def test_the_switch_interval_comes_back_after_work_that_fails():
    usual = sys.getswitchinterval()
    assert await work_out(sys.getswitchinterval) < usual
    with pytest.raises(ZeroDivisionError):
        await work_out(divmod, 1, 0)
    assert sys.getswitchinterval() == usual


async def test_an_old_snapshots_hosts_are_freed_over_many_turns_of_the_loop():
    freed, counts = [], []

    class Noted:
        def __del__(self):
            freed.append(None)

    await work_out(id, Fleet({str(number): Noted() for number in range(1000)}))
    async with asyncio.timeout(30):
        while len(freed) < 1000:
            counts.append(len(freed))
            await asyncio.sleep(0)
    assert max(b - a for a, b in itertools.pairwise([0, *counts, 1000])) <= 100


def test_a_hosts_readings_give_the_collector_nothing_to_look_at():
    attic = host("attic", "3090")
    (card,) = attic.reading.devices
    assert not any(map(gc.is_tracked, (attic, attic.reading, card, card.sensors)))
