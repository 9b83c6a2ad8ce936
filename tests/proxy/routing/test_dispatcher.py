"""Which replica a request goes to, and when it waits for a better one."""

import random
from types import SimpleNamespace as Stub

import pytest
from msgspec.structs import replace

from outrider_protos.v1 import relay_pb2 as pb
from outrider_proxy.fleet.replicas import ReplicaFailure
from outrider_proxy.fleet.snapshot import Use
from outrider_proxy.routing.prompt_cache import Held, Prompt, PromptCache
from outrider_proxy.routing.request_stats import RequestStats
from tests.support.pool import Pool, where

# About 2,000 tokens each.
ESSAY, LETTER = "essay " * 1400, "letter " * 1200


async def test_a_long_prompt_goes_to_the_fast_reader_and_a_long_answer_to_the_fast_writer(
    monkeypatch,
):
    pool = Pool(monkeypatch, slots=4, reader=(30, 3000), writer=(60, 300))
    assert where(await pool.ask("Hi", tokens=200)) == "writer"
    assert where(await pool.ask(ESSAY, tokens=200)) == "reader"


async def test_equal_replicas_share_the_load(monkeypatch):
    pool = Pool(monkeypatch, slots=4, left=100, right=100)
    places = [where(await pool.ask(f"Hi {number}")) for number in range(6)]
    assert places == ["left", "right"] * 3


async def test_of_two_busy_replicas_the_one_whose_answer_is_nearly_done_is_chosen(monkeypatch):
    pool = Pool(monkeypatch, slots=4, left=100, right=100)
    _, second = await pool.ask("one"), await pool.ask("two")
    second.result().made = 95
    assert where(await pool.ask("three")) == where(second) == "right"


async def test_a_request_waits_for_the_fast_replica_until_the_line_for_it_is_too_long(monkeypatch):
    pool = Pool(monkeypatch, fast=90, slow=20)
    requests = [await pool.ask(f"Hi {number}") for number in range(5)]
    assert list(map(where, requests)) == ["fast", None, None, None, "slow"]
    await pool.finish(requests[0])
    assert list(map(where, requests[1:4])) == ["fast", None, None]


async def test_nobody_waits_for_a_replica_that_is_only_a_little_faster(monkeypatch):
    pool = Pool(monkeypatch, fast=100, slow=70)
    assert [where(await pool.ask(text)) for text in "ab"] == ["fast", "slow"]


async def test_a_request_holds_out_no_longer_than_that_could_have_gained(monkeypatch):
    pool = Pool(monkeypatch, fast=100, slow=10)
    _, second = await pool.ask("never ends"), await pool.ask("takes 1 s or 10 s")
    await pool.let_pass(8.5)
    assert where(second) is None
    await pool.let_pass(1)
    assert where(second) == "slow"


async def test_nobody_is_refused_or_timed_out_while_a_slot_is_free(monkeypatch):
    pool = Pool(monkeypatch, length=1, fast=1000, slow=0.01, slower=0.009)
    requests = [await pool.ask(text) for text in "abc"]
    assert list(map(where, requests)) == ["fast", None, "slow"]
    await pool.let_pass(301)
    assert where(requests[1]) == "slower"


@pytest.mark.parametrize("trouble", ["stalled", "gone"])
async def test_a_request_stops_waiting_for_a_replica_in_trouble(monkeypatch, trouble):
    pool = Pool(monkeypatch, fast=100, slow=10)
    first, second = await pool.ask("a"), await pool.ask("b")
    fast = pool.cluster.replicas.pop("fast")
    if trouble == "stalled":
        pool.cluster.replicas["fast"] = replace(fast, status=replace(fast.status, stalled=True))
    await pool.let_pass(0)
    assert where(second) == "slow"
    await pool.finish(first)


@pytest.mark.parametrize(("failure", "moves"), [(None, ["moved"]), (ReplicaFailure("crashed"), [])])
async def test_a_request_waits_for_its_error_when_the_report_of_a_crash_comes_first(
    monkeypatch, failure, moves
):
    pool, left = Pool(monkeypatch, fast=100, slow=10), []
    (await pool.ask("a")).result().leave = lambda code, why: left.append(code)
    fast = pool.cluster.replicas["fast"]
    status = replace(fast.status, failure=failure)
    pool.cluster.replicas["fast"] = replace(fast, status=status, wanted=False, evacuating=True)
    await pool.let_pass(0)
    assert left == moves


async def test_a_stream_that_broke_off_takes_the_first_free_slot(monkeypatch):
    pool = Pool(monkeypatch, fast=100, slow=10)
    await pool.ask("a")
    assert where(await pool.ask("b", is_retry=True, may_hold_out=False)) == "slow"


async def test_a_replica_that_answers_busy_is_waited_for_too_and_no_longer(monkeypatch):
    pool = Pool(monkeypatch, fast=100, slow=10)
    since, request = pool.now, await pool.ask("a")
    pool.dispatcher.release(request.result(), rest=True)
    again = await pool.ask("a", since=since, is_retry=True)
    assert where(again) is None
    assert (await again).replica.id == "fast"
    await pool.let_pass(10)
    pool.dispatcher.release(again.result(), rest=True)
    assert where(await pool.ask("a", since=since, is_retry=True)) == "slow"


@pytest.mark.parametrize("outcome", ["cancelled", "read early"])
async def test_a_long_prompt_is_not_waited_for_once_it_is_out_of_the_way(monkeypatch, outcome):
    pool = Pool(monkeypatch, slots=4, fast=(100, 100), slow=(30, 30))
    await pool.ask("goes on and on")
    slot = (await pool.ask(ESSAY)).result()
    meanwhile = await pool.ask("Hi")
    assert where(meanwhile) == "slow"
    await pool.finish(meanwhile)
    if outcome == "cancelled":
        pool.dispatcher.release(slot)
    else:
        slot.made = 1
    assert where(await pool.ask("Ho")) == "fast"


async def test_the_requests_of_other_proxies_count_as_work_in_hand(monkeypatch):
    pool = Pool(monkeypatch, slots=2, left=100, right=100)
    pool.cluster.role.peers["other"] = Stub(use={"left": Use(in_flight=2)})
    assert [where(await pool.ask(text)) for text in "ab"] == ["right", "right"]


async def two_conversations(pool):
    essay, letter = await pool.ask(ESSAY, tokens=20), await pool.ask(LETTER, tokens=20)
    assert (where(essay), where(letter)) == ("left", "right")
    await pool.finish(essay)
    await pool.finish(letter)


async def test_a_conversation_stays_with_its_cache_beside_a_faster_replica(monkeypatch):
    pool = Pool(monkeypatch, slots=2, left=120, right=100)
    await two_conversations(pool)
    assert where(await pool.ask(LETTER, "Yes.", "Go on.")) == "right"


async def test_so_does_another_question_on_the_same_document(monkeypatch):
    pool = Pool(monkeypatch, slots=2, left=120, right=100)
    await two_conversations(pool)
    assert where(await pool.ask(LETTER + "Who wrote it?")) == "right"


@pytest.mark.parametrize(("tokens_left", "place"), [(20, None), (250, "left")])
async def test_a_conversation_waits_for_its_cache_unless_that_is_slower(
    monkeypatch, tokens_left, place
):
    pool = Pool(monkeypatch, left=100, right=100)
    await two_conversations(pool)
    assert where(await pool.ask(LETTER, "Yes.", "More.", tokens=tokens_left)) == "right"
    assert where(await pool.ask(LETTER, "Yes.", "Less.")) == place


def test_a_chat_that_has_left_its_slot_still_counts_on_the_system_prompt_in_another():
    def prompt(*said):
        return Prompt.of({"messages": [{"content": each} for each in (ESSAY, *said)]})

    home, elsewhere = PromptCache(slots=1), PromptCache(slots=1)
    for cache, question in ((home, "Mine."), (home, "Another."), (elsewhere, "A third.")):
        cache.add(Held(prompt(question), 2000, 50, 0), None, 0)
    sequel = prompt("Mine.", "Yes.", "Go on.")
    at_home, away = (each.likely_tokens(each.match(sequel)) for each in (home, elsewhere))
    assert 1900 < away < at_home < 2050


async def test_a_new_conversation_goes_where_it_pushes_none_out(monkeypatch):
    pool = Pool(monkeypatch, left=105, right=100)
    await pool.finish(await pool.ask(ESSAY))
    assert where(await pool.ask("Hi")) == "right"


async def test_a_replica_that_turns_out_to_keep_nothing_loses_its_pull(monkeypatch):
    pool = Pool(monkeypatch, slots=2, left=120, right=100)
    await two_conversations(pool)
    said, places = [LETTER], []
    for _ in range(30):
        said += ["Yes.", "Go on."]
        places.append(where(request := await pool.ask(*said)))
        await pool.finish(request, cached_tokens=0)
    assert (places[0], places[-1]) == ("right", "left")


@pytest.mark.parametrize(("seconds_per_token", "place"), [(0.01, "fast"), (0.02, "slow")])
async def test_how_well_a_replica_batches_is_learnt(monkeypatch, seconds_per_token, place):
    pool = Pool(monkeypatch, slots=2, fast=100)
    await pool.ask("goes on and on")
    for number in range(20):
        await pool.finish(await pool.ask(str(number)), seconds_per_token=seconds_per_token)
    pool.cluster.replicas |= Pool(monkeypatch, slots=2, slow=65).cluster.replicas
    await pool.let_pass(0)
    assert where(await pool.ask("Hi")) == place


def test_answers_that_were_cut_off_do_not_make_answers_seem_short():
    stats, chance, prompt = RequestStats(), random.Random(0), Prompt(300)
    estimates = []
    for _ in range(1000):
        tokens = min(100, 1 + int(chance.expovariate(1 / 400)))
        reason = "length" if tokens == 100 else "stop"
        end = pb.End(finish_reason=reason, prompt_tokens=100, completion_tokens=tokens)
        stats.learn(prompt, end, is_sequel=False)
        estimates.append(stats.answer_tokens)
    assert sorted(estimates)[500] == pytest.approx(400, rel=0.2)
    assert stats.tokens_per_byte == pytest.approx(1 / 3)


def test_an_image_counts_as_one_size_and_is_told_from_another():
    def prompt(data):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        parts = [image, {"type": "text", "text": ESSAY}]
        return Prompt.of({"messages": [{"role": "user", "content": parts}]})

    small, large = prompt("A"), prompt("B" * 1_000_000)
    assert small.size == large.size > len(ESSAY)
    assert small.marks != large.marks


def test_what_is_remembered_of_prompts_is_bounded():
    cache, prompts = PromptCache(slots=2), []
    for number in range(200):
        prompts.append(Prompt.of({"prompt": f"{number} {ESSAY}"}))
        cache.add(Held(prompts[-1], 2000, 10, 0), None, 0)
    assert sum(cache.match(each) is not None for each in prompts) == 34
    assert len(Prompt.of({"prompt": "x" * 50_000_000}).marks) < 200
    assert len(Prompt.of({"messages": [{"role": "user", "content": "a"}] * 100_000}).marks) < 800
