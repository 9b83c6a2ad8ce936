"""Answers that go on after their real engine is killed, on each kind of engine."""

import json
import os
import signal

import pytest

from tests.support.cluster import UNSTEADY_SPEED, Cluster, user
from tests.support.programs import program, require_module

pytestmark = pytest.mark.long

STORY = user("Tell me a long story about a lighthouse.")
# ChatML, with every answer begun as reasoning. The model never ends it, so all of it is.
THINKING = """\
{%- for message in messages -%}
{{- '<|im_start|>' + message.role + '\\n' -}}
{%- if message.reasoning_content -%}
{{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' -}}
{%- endif -%}
{{- message.content + '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n<think>\\n' -}}{%- endif -%}"""
SAYING = "one two three four five six seven eight nine ten"
GREEDY = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}


def on(*kinds):
    """Each restart costs a load, so a case runs only where the engines differ in it."""
    return pytest.mark.parametrize("cluster", kinds, indirect=True, scope="module")


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory, smol_gguf):
    kind = request.param
    if kind == "llama-cpp-python":
        require_module("llama_cpp")
    engine = f"{kind}={program(kind)}" if kind == "llama-server" else kind
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_proxy(*UNSTEADY_SPEED, "--quarantine-seconds", 0.001)
        cluster.start_agent("attic", "--engine", engine)
        yield cluster


@pytest.fixture
def killed(cluster, smol_gguf):
    """Runs a stream whose model's only engine dies after the fourth chunk."""

    def run(create, model="plain", **asked):
        if not any(each["name"] == model for each in cluster.status()["models"]):
            template = THINKING if model == "thinker" else None
            cluster.load_model(model, smol_gguf, slots=1, context=128, chat_template=template)
        for _ in range(5):
            (replica,) = cluster.ready(model)
            stream, chunks = create(model=model, **GREEDY, **asked), []
            for chunk in stream:
                chunks.append(chunk)
                if len(chunks) == 4:
                    os.kill(replica["pid"], signal.SIGKILL)
            assert len({each.id for each in chunks}) == 1
            # On a busy machine, the engine may have finished before the signal came.
            if cluster.logged(stream.response).get("resumed_on"):
                return chunks
        pytest.fail("the engine was never killed in time")

    return run


def said(chunks, field):
    choices = [each.choices[0] for each in chunks if each.choices]
    return "".join(getattr(getattr(each, "delta", each), field, None) or "" for each in choices)


def assert_seamless(killed, create, field, model="plain", **asked):
    resumed = killed(create, model, max_tokens=24, **asked)
    whole = list(create(model=model, max_tokens=24, **GREEDY, **asked))
    # Rounding differs with the batch size, so the two may part some way after the seam.
    expected = said(whole, field).split()[:10]
    assert len(expected) == 10
    assert said(resumed, field).split()[:10] == expected
    assert resumed[-2].choices[0].finish_reason == "length"
    assert resumed[-1].usage.prompt_tokens == whole[-1].usage.prompt_tokens
    assert resumed[-1].usage.completion_tokens == 24
    return resumed


@on("xllamacpp")
def test_a_chat_goes_on_after_the_clients_own_beginning_and_within_its_limit(cluster, killed):
    begun = [*STORY, {"role": "assistant", "content": "Long ago,"}]
    assert_seamless(killed, cluster.client().chat.completions.create, "content", messages=begun)


@on("xllamacpp", "llama-server", "llama-cpp-python")
def test_reasoning_goes_on_as_reasoning(cluster, killed):
    create, endless = cluster.client().chat.completions.create, {"ignore_eos": True}
    resumed = assert_seamless(
        killed, create, "reasoning_content", "thinker", messages=STORY, extra_body=endless
    )
    assert said(resumed, "content") == ""


@on("xllamacpp")
def test_an_answer_under_a_schema_stays_valid(cluster, killed):
    schema = {"type": "object", "properties": {"say": {"const": SAYING}}, "required": ["say"]}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"name": "saying", "schema": schema}}
    create = cluster.client().chat.completions.create
    resumed = killed(create, messages=STORY, response_format=wanted, max_tokens=80)
    assert json.loads(said(resumed, "content")) == {"say": SAYING}
    assert resumed[-2].choices[0].finish_reason == "stop"


@on("xllamacpp", "llama-cpp-python")
def test_a_completion_of_token_ids_goes_on(cluster, killed):
    once_upon_a_time = [6403, 1980, 253, 655]
    assert_seamless(killed, cluster.client().completions.create, "text", prompt=once_upon_a_time)
