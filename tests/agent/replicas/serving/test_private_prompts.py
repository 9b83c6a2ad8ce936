"""No owner reuses another's cached prompt, and each keeps its own. On real engines of each kind."""

import asyncio
import json
import signal

import pytest

from outrider_agent.engines import kinds
from outrider_agent.engines.adapter import EngineError
from outrider_agent.engines.llama_cpp import tuning
from outrider_protos.v1 import relay_pb2 as pb
from tests.support.bare_engine import CONTEXT, running, wait_until
from tests.support.cluster import user
from tests.support.served_engine import build, served
from tests.support.windowed_model import windowed_model

pytestmark = pytest.mark.engine

SECRET = "The door code is 7294"
GUESSES = [f"The door code is {code}" for code in (1111, 7111, 7211, 7291)]
LONG = list(range(600, 700))


@pytest.fixture(scope="module", params=kinds.KINDS)
def engine(request, babbler_gguf):
    with running(build(request.param), babbler_gguf) as engine:
        yield engine


@pytest.fixture
async def one_slot(engine):
    async with served(engine) as replica:
        yield replica


async def test_a_guess_reuses_nothing_of_a_secret_and_its_owner_reuses_all(one_slot):
    tokens = (await one_slot.generate("ann", messages=user(SECRET))).end.prompt_tokens
    for index, guess in enumerate(GUESSES):
        assert await one_slot.cached(f"guesser {index}", guess) == 0
        assert await one_slot.cached("ann", SECRET) == tokens - 1


async def test_a_completion_is_as_private_and_a_restored_one_goes_on_the_same(one_slot):
    first = await one_slot.generate("ann", prompt=LONG, max_tokens=8)
    other = await one_slot.generate("bob", prompt=LONG)
    await one_slot.generate("bob", prompt=LONG[::-1])
    again = await one_slot.generate("ann", prompt=LONG, max_tokens=8)
    assert (other.end.cached_tokens, again.end.cached_tokens) == (0, len(LONG) - 1)
    assert again.text == first.text


async def test_one_owner_keeps_more_conversations_than_slots_and_none_is_on_disk(one_slot, engine):
    prompts = [[start, *LONG] for start in (1, 22, 333)]
    for expected in (0, len(LONG)):
        for prompt in prompts:
            assert (await one_slot.generate(prompt=prompt)).end.cached_tokens == expected
    saved = [each.memory.path.resolve() for each in one_slot.slots.saved.of("ann")]
    assert [str(each).startswith("/memfd:") for each in saved] == [True, True]
    assert {each.name for each in engine.directory.iterdir()} == {"log", "e.sock"}


async def test_requests_that_name_no_owner_reuse_nothing(one_slot):
    await one_slot.cached("ann", SECRET)
    assert [await one_slot.cached("", SECRET) for _ in range(2)] == [0, 0]


async def test_a_refused_request_does_not_make_the_slot_its_own(one_slot):
    await one_slot.cached("ann", SECRET)
    with pytest.raises(EngineError, match="maximum context length") as refusal:
        await one_slot.generate("bob", prompt=[600] * CONTEXT)
    assert "--context" not in str(refusal.value)
    assert await one_slot.cached("bob", SECRET) == 0


async def test_a_stream_that_was_left_stays_its_owners_to_resume(one_slot):
    async def leave(chunk):
        raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        await one_slot.generate("ann", leave, prompt=LONG, max_tokens=100, ignore_eos=True)
    assert (await one_slot.generate("bob", prompt=LONG)).end.cached_tokens == 0
    assert (await one_slot.generate("ann", prompt=[*LONG, 5])).end.cached_tokens >= len(LONG)


async def test_a_request_cancelled_unanswered_keeps_others_from_trusting_its_slot(one_slot, engine):
    engine.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(one_slot.cached("ann", SECRET), 0.05)
    finally:
        engine.process.send_signal(signal.SIGCONT)
    assert [await one_slot.cached("bob", SECRET) for _ in range(2)] == [0, 0]


async def test_a_saved_prompt_is_not_spent_on_a_slot_that_another_may_still_enter(babbler_gguf):
    with running(build("xllamacpp"), babbler_gguf, slots=2) as engine:
        async with served(engine, slots=2) as replica:
            # Bob's prompt is saved to make room, and the older slot has nothing worth saving.
            for owner, prompt in (("bob", LONG), ("dee", LONG[:3]), ("cy", LONG)):
                await replica.generate(owner, prompt=prompt)
            engine.process.send_signal(signal.SIGSTOP)
            try:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(replica.cached("ann", SECRET), 0.05)
            finally:
                engine.process.send_signal(signal.SIGCONT)
            assert (await replica.generate("bob", prompt=LONG)).end.cached_tokens == len(LONG) - 1


async def test_a_probe_costs_no_conversation_and_hands_it_to_nobody(one_slot):
    await one_slot.generate("ann", prompt=LONG)
    await one_slot.server.progress.probe()
    assert (await one_slot.generate("bob", prompt=LONG)).end.cached_tokens == 0
    assert (await one_slot.generate("ann", prompt=LONG)).end.cached_tokens == len(LONG) - 1


async def test_saved_prompts_stay_within_their_limit_and_the_oldest_go(smol_gguf):
    """A prompt of 34 tokens takes three quarters of a MiB."""
    with running(build("xllamacpp"), smol_gguf) as engine:
        async with served(engine, arguments=["cache_ram_mib=1"]) as replica:
            for owner in ("ann", "bob", "cy"):
                await replica.generate(owner, prompt=LONG[:32])
            assert [len(replica.slots.saved.of(each)) for each in ("ann", "bob")] == [0, 1]
            ends = [(await replica.generate(each, prompt=LONG[:32])).end for each in ("bob", "ann")]
    assert [each.cached_tokens for each in ends] == [31, 0]


async def test_owners_at_once_each_find_their_own_slot(babbler_gguf):
    with running(build("xllamacpp"), babbler_gguf, slots=3) as engine:
        async with served(engine, slots=3, arguments=["cache_ram_mib=0"]) as replica:
            for owners, expected in (("abc", 0), ("cab", len(LONG) - 1)):
                answers = await asyncio.gather(*(replica.generate(o, prompt=LONG) for o in owners))
                assert [each.end.cached_tokens for each in answers] == [expected] * 3


@pytest.mark.parametrize("kind", ["xllamacpp", "llama-server"])
async def test_a_restored_prompt_never_meets_another_owners_checkpoints(kind, tmp_path):
    """Going back in a prompt makes a model with a sliding window load a checkpoint."""
    own, other = [*range(10, 410)] * 2, [*range(400, 300, -1)]
    branch = {"prompt": [*own[:120], 7, 8, 9], "max_tokens": 4, "logprobs": 1}

    async def odds(owner):
        body = {"temperature": 0} | branch
        _, reply = await replica.call(pb.ENDPOINT_COMPLETION, body, owner=owner, whole=True)
        return [each["logprob"] for each in json.loads(reply)["choices"][0]["logprobs"]["content"]]

    with running(build(kind), windowed_model(tmp_path), context=1024) as engine:
        async with served(engine) as replica:
            expected = await odds("")
            await replica.generate("ann", prompt=own)
            assert (await replica.generate("bob", prompt=other)).end.cached_tokens == 0
            assert "created context checkpoint" in engine.output
            assert await odds("ann") == pytest.approx(expected, abs=0.003)


async def test_an_embedding_builds_on_its_owners_last_one_only(babbler_gguf):
    """This build reuses the slot for a model that pools its last token, and logs what it kept."""

    async def reuses(owner):
        before = len(engine.output)
        await replica.call(pb.ENDPOINT_EMBEDDING, {"input": SECRET}, owner=owner, whole=True)
        await asyncio.to_thread(wait_until, lambda: "stop processing" in engine.output[before:])
        return "need to evaluate at least 1 token" in engine.output[before:]

    with running(build("llama-server"), babbler_gguf, pooling="last") as engine:
        async with served(engine, pooling="last") as replica:
            found = [await reuses(owner) for owner in ("ann", "ann", "bob", "", "")]
    assert found == [False, True, False, False, False]


@pytest.mark.parametrize("arguments", [["--cache-ram", "2048"], ["cache_ram_mib=2048"]])
def test_the_operators_size_for_the_engines_cache_is_taken_for_the_agents(arguments):
    assert tuning.prompt_cache_mib(["--threads", "2", *arguments]) == 2048
