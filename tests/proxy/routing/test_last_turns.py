"""When a conversation leaves its cache, and what its next replica is told of that."""

import pytest
from msgspec.structs import replace

from tests.support.pool import Pool, where

SAID = ("Hi", "Hello.", "Go on.")


async def after_a_turn_on_left(monkeypatch, **speeds):
    pool = Pool(monkeypatch, slots=4, **speeds)
    first = await pool.ask(SAID[0])
    assert where(first) == "left"
    await pool.finish(first)
    return pool, first.result()


@pytest.mark.parametrize(("others", "place"), [(1, "left"), (3, "right")])
async def test_a_short_chat_leaves_its_cache_only_for_a_large_gain(monkeypatch, others, place):
    pool, _ = await after_a_turn_on_left(monkeypatch, left=100)
    for number in range(others):
        await pool.ask(f"Another {number}")
    pool.cluster.replicas |= Pool(monkeypatch, slots=4, right=100).cluster.replicas
    await pool.let_pass(0)
    assert where(await pool.ask(*SAID)) == place


async def test_the_next_replica_learns_where_a_conversation_was_and_no_other_does(monkeypatch):
    pool, first = await after_a_turn_on_left(monkeypatch, left=100, right=90)
    del pool.cluster.replicas["left"]
    await pool.let_pass(0)
    turn, other = (await pool.ask(*SAID)).result(), (await pool.ask("Ho", *SAID[1:])).result()
    assert (turn.last_turn.prompt_id, other.last_turn) == (first.prompt_id, None)
    assert turn.prompt_id != first.prompt_id


async def test_no_cache_is_asked_of_a_stalled_engine(monkeypatch):
    pool, _ = await after_a_turn_on_left(monkeypatch, left=100, right=90)
    left = pool.cluster.replicas["left"]
    pool.cluster.replicas["left"] = replace(left, status=replace(left.status, stalled=True))
    await pool.let_pass(0)
    turn = (await pool.ask(*SAID)).result()
    assert (turn.replica.id, turn.last_turn) == ("right", None)
