"""Periodic work that began at different moments wakes together."""

import asyncio

import pytest

from outrider_agent.ticks import until_tick


@pytest.mark.parametrize(
    ("now", "wakes"), [(7.0, 7.25), (7.1, 7.25), (7.2, 7.5), (7.2499, 7.5), (7.2501, 7.5)]
)
async def test_a_tick_is_a_multiple_of_its_period_and_never_at_once(now, wakes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "time", lambda: now)
        assert now + until_tick(0.25) == pytest.approx(wakes)
