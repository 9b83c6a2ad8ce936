"""A burst of reports, with the event loop's turns counted."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from outrider_proxy.link import report_queue


@pytest.fixture
async def burst(monkeypatch):
    """A hundred hosts report at once. The queue's clock moves only when a test moves it."""
    made, queue = SimpleNamespace(now=0, turn=0, read={}), report_queue.ReportQueue()
    monkeypatch.setattr(report_queue, "time", SimpleNamespace(monotonic=lambda: made.now))

    async def report(host):
        await queue.wait_for_turn()
        made.read[host] = made.turn

    made.tasks = [asyncio.create_task(report(host)) for host in range(100)]
    return made


async def take_turns(burst, count):
    for _ in range(count):
        await asyncio.sleep(0)
        burst.turn += 1


async def test_reports_are_read_in_order_and_few_in_each_turn(burst):
    await take_turns(burst, 40)
    assert list(burst.read) == list(range(100))
    assert max(Counter(burst.read.values()).values()) == 4


async def test_a_loop_with_slow_turns_leaves_no_host_waiting(burst):
    await take_turns(burst, 1)
    assert len(burst.read) < 20
    burst.now = 0.6
    await take_turns(burst, 3)
    assert len(burst.read) == 100


async def test_a_host_that_leaves_while_it_waits_holds_up_no_other(burst):
    await take_turns(burst, 1)
    for task in burst.tasks[50:60]:
        task.cancel()
    await take_turns(burst, 40)
    assert list(burst.read) == [*range(50), *range(60, 100)]
