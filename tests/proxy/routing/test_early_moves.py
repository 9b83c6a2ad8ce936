"""Which requests leave an engine that has fallen silent."""

import asyncio
from types import SimpleNamespace as Stub

import pytest
from msgspec.structs import replace

from outrider_protos.v1 import relay_pb2 as pb
from outrider_proxy.routing.dispatcher import Dispatcher, QueueLimits
from outrider_proxy.routing.job import Job
from outrider_proxy.routing.router import Router
from tests.support.pool import Pool, cluster_of, where


def set_silent(cluster, *names):
    for name, each in cluster.replicas.items():
        cluster.replicas[name] = replace(each, status=replace(each.status, silent=name in names))


async def leavers(pool, texts, silent=("fast",)):
    left = []
    for text in texts:
        slot = (await pool.ask(text)).result()
        assert slot.replica.id == "fast"
        slot.leave = lambda code, why, text=text: left.append(text) or True
    set_silent(pool.cluster, *silent)
    await pool.let_pass(0)
    return left


async def test_a_stream_that_is_dear_to_read_again_stays(monkeypatch):
    pool = Pool(monkeypatch, slots=4, fast=1000, slow=10)
    assert await leavers(pool, ["essay " * 1400, "Hi"]) == ["Hi"]


async def test_no_more_streams_leave_than_there_are_free_slots(monkeypatch):
    pool = Pool(monkeypatch, slots=2, fast=1000, slow=10)
    set_silent(pool.cluster, "fast")
    await pool.let_pass(0)
    assert where(await pool.ask("Meanwhile")) == "slow"
    set_silent(pool.cluster)
    await pool.let_pass(0)
    assert await leavers(pool, ["Hello there, how are you?", "Hi"]) == ["Hi"]


async def test_no_stream_leaves_for_a_replica_that_is_silent_too(monkeypatch):
    pool = Pool(monkeypatch, fast=1000, slow=10)
    assert await leavers(pool, ["Hi"], silent=("fast", "slow")) == []


@pytest.mark.parametrize(("is_live", "visited"), [(True, ["fast", "slow"]), (False, ["fast"])])
async def test_only_a_stream_leaves_and_only_once(is_live, visited):
    asked = []

    async def fall_silent_and_then_answer(call, begin, body):
        asked.append(begin.replica)
        set_silent(cluster, begin.replica)
        dispatcher.refresh()
        asyncio.get_running_loop().call_soon(call.deliver, pb.Frame(end={"finish_reason": "stop"}))

    relay = Stub(send=fall_silent_and_then_answer, hang_up=lambda call: None)
    cluster = cluster_of({"fast": 1000, "slow": 10}, relay=relay)
    dispatcher = Dispatcher(cluster, QueueLimits())
    dispatcher.refresh()
    sink = Stub(is_live=is_live, begin=lambda host, is_retry: None)
    job = Job("m", pb.ENDPOINT_CHAT, {"messages": [{"role": "user", "content": "Hi"}]}, "id")
    assert (await Router(dispatcher, Stub()).run(job, sink)).finish_reason == "stop"
    assert asked == visited
