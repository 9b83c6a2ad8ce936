"""Real engines that speculate: what they take, what a probe times, and their logprobs."""

import pytest
from msgspec import structs

from outrider_agent.engines.adapter import EngineError
from outrider_agent.engines.llama_cpp import probe
from outrider_agent.models.storage.local_files import read_local_header
from outrider_agent.replicas import verify
from outrider_agent.replicas.failure import ReplicaError
from outrider_agent.replicas.health.stream_speed import StreamSpeed
from outrider_protos.convert import to_struct
from outrider_protos.v1 import relay_pb2, replica_pb2
from outrider_protos.v1.model_pb2 import FILE_ROLE_DRAFT
from outrider_proxy.estimate.memory import estimate_memory
from outrider_proxy.fleet.header import ModelHeader
from outrider_proxy.fleet.models import RunConfig
from tests.support import drafting_models
from tests.support.bare_engine import BATCH, COMPLETION, running
from tests.support.cluster import events_in
from tests.support.served_engine import build, served

KINDS = ["xllamacpp", "llama-server"]
NGRAM = {"draft": "ngram", "draft_tokens": 16}
RECITAL = "The river runs past farms and small towns to the sea. " * 4 + "The river runs"


def header_of(path):
    return to_struct(read_local_header(path), ModelHeader)


@pytest.mark.engine
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("draft", ["mtp", "model"])
def test_the_estimate_covers_what_a_draft_adds_to_the_engines_buffers(kind, draft, tmp_path):
    path = drafting_models.write(tmp_path / "m.gguf", drafting_models.with_prediction_layer())
    small = drafting_models.write(tmp_path / "d.gguf")
    config = {"context": 4096, "slots": 2, "draft": draft, "draft_tokens": 3}
    with running(build(kind), path, own={"components": {FILE_ROLE_DRAFT: small}}, **config) as real:
        assert "speculative decoding context initialized" in real.output
        reply = real.post(COMPLETION, prompt="a", max_tokens=8, grammar="root ::= [a]{9}")
        assert reply["usage"]["completion_tokens"] == 8
        taken = real.log.buffers_mib["CPU"]

    def estimated(**changes):
        header = structs.replace(header_of(path), draft=header_of(small))
        each = estimate_memory(header, RunConfig(**config | changes, ubatch=BATCH))
        caches = sum(layer.kv for layer in each.layers)
        return (each.weights + caches + each.compute + each.all_components) / 2**20

    assert estimated() == pytest.approx(taken, rel=0.1)
    assert estimated(draft="") < 0.95 * taken


@pytest.mark.engine
@pytest.mark.parametrize("kind", KINDS)
def test_an_engine_that_drops_its_draft_does_not_pass_for_one_that_speculates(kind, tmp_path):
    path = drafting_models.write(tmp_path / "m.gguf")
    other = drafting_models.write(tmp_path / "d.gguf", add_bos_token=False)
    with running(
        build(kind), path, draft="model", own={"components": {FILE_ROLE_DRAFT: other}}
    ) as e:
        log = e.log
    with pytest.raises(ReplicaError, match="cannot speculate with this model"):
        verify.check_draft(replica_pb2.RunConfig(draft="model"), log)


@pytest.mark.engine
async def test_a_probe_times_only_steps_without_guesses(smol_gguf, monkeypatch):
    timed, time = [], probe._time

    async def noting(*arguments):
        timed.append(await time(*arguments))
        return timed[-1]

    monkeypatch.setattr(probe, "_time", noting)
    with running(build("xllamacpp"), smol_gguf, **NGRAM) as engine:
        async with served(engine, **NGRAM) as replica:
            run = await replica.server.engine.probe(RECITAL, 24, lambda: None)
    recital, *steps = timed
    assert "".join(run.pieces).startswith(" past farms")
    assert recital.draft_n > 0
    assert {(each.draft_n, each.predicted_n) for each in steps} == {(0, 2)}
    speeds = [1000 / each.predicted_ms for each in steps]
    assert min(speeds) <= run.tokens_per_second <= max(speeds)


@pytest.mark.engine
async def test_an_engine_that_speculates_unasked_sends_no_false_logprob(smol_gguf):
    sent, asked = [], {"prompt": RECITAL, "max_tokens": 24, "temperature": 0, "logprobs": 1}

    async def keep(chunk):
        sent.extend(event["choices"][0] for event in events_in(chunk.data))

    with running(build("xllamacpp"), smol_gguf, **NGRAM) as engine:
        async with served(engine) as replica:
            with pytest.raises(EngineError, match="no true logprobs"):
                await replica.generate(send=keep, **asked)
            with pytest.raises(EngineError, match="no true logprobs"):
                await replica.call(relay_pb2.ENDPOINT_COMPLETION, asked, whole=True)
    assert all(top for each in sent for top in each["logprobs"]["top_logprobs"])


@pytest.mark.engine
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_guessed_from_an_earlier_request(kind, smol_gguf):
    asked = {"prompt": "The first ten prime numbers, in order, are 2, 3, 5,", "max_tokens": 20}
    with running(build(kind), smol_gguf, **NGRAM) as engine:
        first, second = (engine.post(COMPLETION, **asked) for _ in range(2))
        recital = engine.post(COMPLETION, prompt=RECITAL, max_tokens=8)
    assert first["choices"] == second["choices"]
    assert [bool(r["timings"].get("draft_n")) for r in (second, recital)] == [False, True]


@pytest.mark.parametrize("speculates", [False, True])
def test_quick_edits_make_ordinary_answers_suspect_only_without_a_draft(speculates):
    speed = StreamSpeed(20, speculates=speculates)
    for tokens in (200, 200, 40, 40):
        speed.add(tokens, 2, sharing=1, depth=0)
    assert speed.is_suspect != speculates
    for _ in range(2):
        speed.add(4, 2, sharing=1, depth=0)
    assert speed.is_suspect
