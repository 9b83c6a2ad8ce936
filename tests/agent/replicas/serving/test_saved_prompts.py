"""Prompts that outlive their slot or their engine, on real engines."""

import asyncio
import signal
import struct
from dataclasses import replace
from pathlib import Path

import pytest

from outrider_agent.engines import kinds
from outrider_agent.engines.engine import Engine
from outrider_agent.engines.llama_cpp.load_log import LoadLog
from outrider_agent.engines.llama_cpp.slots import table
from outrider_agent.prompts.carrying import Carrier
from outrider_agent.prompts.store import Limits, PromptStore
from outrider_agent.replicas.saving import fingerprint
from outrider_protos.v1 import relay_pb2 as pb
from outrider_protos.v1.files_pb2 import SendRequest
from outrider_protos.v1.model_pb2 import FILE_ROLE_DRAFT
from outrider_protos.v1.replica_pb2 import ReplicaSpec, RunConfig
from tests.support import drafting_models
from tests.support.bare_engine import running, text
from tests.support.cluster import events_in, user
from tests.support.served_engine import build, host_prompts, served

LONG = list(range(600, 700))


@pytest.fixture(scope="module")
def engine(babbler_gguf):
    with running(build("xllamacpp"), babbler_gguf) as engine:
        yield engine


@pytest.fixture
def prompts(tmp_path):
    return host_prompts(tmp_path)


async def saved_at_the_end(engine, prompts):
    async with served(engine, prompts=prompts) as replica:
        answer = await replica.generate(prompt=LONG, max_tokens=8)
        await replica.slots.save_all()
    return answer


@pytest.mark.engine
@pytest.mark.parametrize("kind", kinds.KINDS)
async def test_the_next_engine_goes_on_as_the_last_would_have(kind, babbler_gguf, prompts):
    with running(build(kind), babbler_gguf) as first:
        expected = await saved_at_the_end(first, prompts)
    with running(build(kind), babbler_gguf, context=512) as second:
        async with served(second, prompts=prompts, fingerprint=b"other weights") as replica:
            assert (await replica.generate(prompt=LONG)).end.cached_tokens == 0
        async with served(second, prompts=prompts) as replica:
            assert (await replica.generate("bob", prompt=LONG)).end.cached_tokens == 0
            again = await replica.generate(prompt=LONG, max_tokens=8)
    assert (again.end.cached_tokens, again.text) == (len(LONG) - 1, expected.text)


@pytest.mark.engine
async def test_a_prompt_that_the_engine_refuses_costs_only_the_reading(
    engine, babbler_gguf, prompts
):
    expected = await saved_at_the_end(engine, prompts)
    with running(build("xllamacpp"), babbler_gguf, slots=2) as other:
        async with served(other, prompts=prompts) as replica:
            again = await replica.generate(prompt=LONG, max_tokens=8)
            assert replica.slots.saved.of("ann") == []
    assert (again.end.cached_tokens, again.text) == (0, expected.text)


async def saved_to_the_disk(engine, directory):
    """The host's prompts, the answer, and the file on the disk."""
    limits = Limits(memory=1, passing=2**30, disk=2**30, floor=0, directory=directory)
    prompts = Carrier(PromptStore(lambda: limits), lambda: False)
    answer = await saved_at_the_end(engine, prompts)
    while prompts.store._spilling:
        await prompts.store._spilling
    (saved,) = prompts.store.of("ann", b"same")
    return prompts, answer, Path(f"/proc/self/fd/{saved.disk._file.fileno()}")


@pytest.mark.engine
async def test_the_tokens_that_an_engine_saves_in_clear_reach_no_disk(engine, tmp_path):
    prompts, _, file = await saved_to_the_disk(engine, tmp_path)
    (saved,) = prompts.store.of("ann", b"same")
    prompts.store.hold(saved)
    state, tokens = await prompts.store.read(saved), struct.pack("4i", *LONG[:4])
    assert tokens in state.read(0, saved.size)
    assert file.stat().st_size > saved.size
    named = [
        each for each in (*tmp_path.rglob("*"), *engine.directory.rglob("*")) if each.is_file()
    ]
    assert [each for each in (file, *named) if tokens in each.read_bytes()] == []


@pytest.mark.engine
@pytest.mark.parametrize("fault", [None, "zeroed", "cut short", "emptied"])
async def test_a_damaged_file_never_reaches_the_engine(engine, tmp_path, fault):
    """The engine would answer from zeroed state, and abort at a file that is cut short."""
    prompts, expected, file = await saved_to_the_disk(engine, tmp_path)
    good = file.read_bytes()
    zeroed = good[:-999] + bytes(999)
    file.write_bytes({"zeroed": zeroed, "cut short": good[:-99], "emptied": b""}.get(fault, good))
    async with served(engine, prompts=prompts) as replica:
        again = await replica.generate(prompt=LONG, max_tokens=8)
    assert (again.end.cached_tokens, again.text) == (0 if fault else len(LONG) - 1, expected.text)


@pytest.mark.engine
@pytest.mark.parametrize(
    "fault", [None, "another key", "other weights", "gone", "zeroed", "cut short"]
)
async def test_a_carried_prompt_is_used_only_if_whole_and_the_callers_own(engine, tmp_path, fault):
    holder, fetcher, asked = host_prompts(tmp_path), host_prompts(tmp_path), []

    async def link(request):
        asked.append(request.holder)
        async for piece in holder.pieces(SendRequest(prompt=request.prompt)):
            if piece.data and fault in ("zeroed", "cut short"):
                piece.data = piece.data[:-99] + (bytes(99) if fault == "zeroed" else b"")
            yield piece

    fetcher.links.append(link)
    body = {"prompt": LONG, "max_tokens": 8, "temperature": 0}
    async with served(engine, prompts=holder) as old:
        _, expected = await old.call(pb.ENDPOINT_COMPLETION, body, prompt_id=b"id")
        await old.slots.save_all()
    if fault == "gone":
        holder.store.drop(*holder.store.of("ann", b"same"))
    owner = "bob" if fault == "another key" else "ann"
    weights = b"other" if fault == "other weights" else b"same"
    last_turn = pb.LastTurn(host="attic", prompt_id=b"id", tokens=len(LONG) + 8)
    async with served(engine, prompts=fetcher, fingerprint=weights) as new:
        end, answer = await new.call(pb.ENDPOINT_COMPLETION, body, owner=owner, last_turn=last_turn)
    assert (asked, end.cached_tokens) == (["attic"], 0 if fault else len(LONG) - 1)
    assert text(events_in(answer)) == text(events_in(expected))


@pytest.mark.engine
@pytest.mark.parametrize("kind", ["xllamacpp", "llama-server"])
async def test_an_engine_with_a_draft_model_goes_on_from_a_saved_prompt(kind, babbler_gguf):
    """Not every engine saves the draft's cache with the model's."""
    config, own = {"draft": "model", "draft_tokens": 3}, {FILE_ROLE_DRAFT: babbler_gguf}
    with running(build(kind), babbler_gguf, own={"components": own}, **config) as engine:
        async with served(engine, **config) as replica:
            expected = await replica.generate(prompt=LONG, max_tokens=8)
            await replica.generate("bob", prompt=LONG[::-1])
            again = await replica.generate(prompt=LONG, max_tokens=8)
    assert (again.end.cached_tokens, again.text) == (len(LONG) - 1, expected.text)


@pytest.mark.engine
@pytest.mark.parametrize("kind", ["xllamacpp", "llama-server"])
async def test_a_recurrent_model_with_mtp_goes_on_from_a_saved_prompt(kind, tmp_path):
    path = drafting_models.write(tmp_path / "m.gguf", drafting_models.with_prediction_layer())
    config, prompt = {"draft": "mtp", "draft_tokens": 3}, [*range(100, 200)]
    with running(build(kind), path, **config) as engine:
        async with served(engine, **config) as replica:
            await replica.generate(prompt=prompt, max_tokens=1)
            await replica.generate("bob", prompt=prompt[::-1])
            end = (await replica.generate(prompt=[*prompt, 70, 71], max_tokens=8)).end
    assert (end.cached_tokens, end.completion_tokens) == (len(prompt), 8)


@pytest.mark.engine
async def test_a_frozen_engine_does_not_hold_up_its_end_or_write_a_file_later(
    engine, prompts, monkeypatch
):
    monkeypatch.setattr(table, "_LAST_SAVES_SECONDS", 0.05)
    try:
        async with served(engine, prompts=prompts) as replica:
            await replica.generate(prompt=LONG)
            engine.process.send_signal(signal.SIGSTOP)
            await replica.slots.save_all()
    finally:
        engine.process.send_signal(signal.SIGCONT)
    assert prompts.store.of("ann", b"same") == []
    await saved_at_the_end(engine, prompts)
    assert [each.name for each in engine.directory.iterdir() if each.is_file()] == ["log"]


@pytest.mark.engine
async def test_what_a_failed_engine_has_saved_is_dropped(engine, prompts):
    async with served(engine, prompts=prompts) as replica:
        for owner in ("ann", "bob"):
            await replica.generate(owner, prompt=LONG)
        assert len(replica.slots.saved.of("ann")) == 1
        replica.slots.saved.discard()
        assert (await replica.generate("ann", prompt=LONG)).end.cached_tokens == 0


@pytest.mark.engine
async def test_chats_with_one_system_prompt_share_it_and_keep_their_own_histories(engine):
    system = [{"role": "system", "content": "Be brief. " * 40}]
    chats = [system + user(f"{name}, " * 8) for name in ("One", "Two", "Three")]
    async with served(engine) as replica:
        first = [await replica.generate(messages=chat) for chat in chats]
        assert [each.end.cached_tokens > 120 for each in first] == [False, True, True]
        for chat, answer in zip(chats, first, strict=True):
            turn = [*chat, {"role": "assistant", "content": answer.text}, *user("Go on.")]
            end = (await replica.generate(messages=turn)).end
            assert end.cached_tokens >= answer.end.prompt_tokens


@pytest.mark.engine
async def test_a_prompt_is_taken_from_the_slot_of_a_replica_that_still_runs(
    engine, babbler_gguf, prompts
):
    body = {"prompt": LONG, "max_tokens": 1}
    with running(build("xllamacpp"), babbler_gguf) as other:
        async with served(engine, prompts=prompts) as old, served(other, prompts=prompts) as new:
            await old.call(pb.ENDPOINT_COMPLETION, body, prompt_id=b"id")
            last_turn = pb.LastTurn(prompt_id=b"id", tokens=len(LONG))
            (end, _), (stayed, _) = await asyncio.gather(
                new.call(pb.ENDPOINT_COMPLETION, body, last_turn=last_turn),
                old.call(pb.ENDPOINT_COMPLETION, body, owner="bob"),
            )
    assert (end.cached_tokens, stayed.cached_tokens) == (len(LONG) - 1, 0)


def test_a_fingerprint_follows_all_that_changes_an_engines_state_and_nothing_else():
    usual = Engine("xllamacpp", Path("python"), "1", (), None)

    def of(files=("a",), engine=usual, arguments=(), flags=(), id="1", logged="", **config):
        config = {"context": 1024, "slots": 2, "kv_type": "f16", "flash_attention": True} | config
        spec, log = ReplicaSpec(id=id, config=RunConfig(**config), engine_args=flags), LoadLog()
        log.feed("print_info: n_ctx_orig_yarn       = 4096")
        log.feed(logged)
        return fingerprint(spec, files, engine, arguments, log)

    different = [
        of(),
        of(files=("b",)),
        of(files=("a", "an adapter")),
        of(files=("",)),
        of(files=("",), id="2"),
        of(engine=replace(usual, version="2")),
        of(engine=replace(usual, kind="llama-server")),
        of(arguments=("rope_freq_base=5",)),
        of(flags=("--rope-scale 4",)),
        of(logged="Flash Attention was auto, set to disabled"),
        of(flash_attention=False),
        of(kv_type="q8_0"),
        of(slots=4),
        of(context=8192),
    ]
    assert len(set(different)) == len(different)
    tuned = ("cache_ram_mib=9", "cpuparams.n_threads=2", "--threads", "2")
    assert {of(id="2"), of(context=4096), of(ubatch=64), of(arguments=tuned)} == {of()}
