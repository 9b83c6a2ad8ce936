"""One proxy, two agents and real engines, through the official client."""

import base64
import json
import math
import struct
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import openai
import psutil
import pytest

from tests.support.babbler import babbler
from tests.support.cluster import UNSTEADY_SPEED, events_in, text_of, until, user

pytestmark = pytest.mark.long

CAPITAL = {"messages": user("What is the capital of France?"), "temperature": 0, "max_tokens": 16}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Rome"]}},
            "required": ["city"],
        },
    },
}


@pytest.fixture(scope="module")
def cluster(shared_cluster, smol_gguf):
    shared_cluster.start_proxy(*UNSTEADY_SPEED)
    shared_cluster.start_agent("attic")
    shared_cluster.start_agent("garage")
    shared_cluster.add_model("vectors", smol_gguf, on=["garage"], pooling="mean", context=128)
    shared_cluster.load_model("smol", smol_gguf, on=["attic"], slots=4, aliases=["gpt-4o"])
    return shared_cluster


@pytest.fixture(scope="module")
def client(cluster):
    return cluster.client()


def test_a_chat_is_answered_with_usage_and_the_public_name(client):
    raw = client.chat.completions.with_raw_response.create(model="gpt-4o", **CAPITAL)
    reply = raw.parse()
    assert "Paris" in reply.choices[0].message.content
    assert reply.model == "gpt-4o"
    assert reply.usage.prompt_tokens > 20
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert raw.headers["X-Outrider-Host"] == "attic"


def test_the_clients_stream_helper_assembles_the_answer(client):
    with client.chat.completions.stream(model="smol", stop=".", **CAPITAL) as stream:
        assert "Paris" in stream.get_final_completion().choices[0].message.content


def test_two_models_on_two_hosts_serve_at_once(cluster, client):
    endless = {"ignore_eos": True}
    with client.chat.completions.create(
        model="smol", messages=user("Go on."), stream=True, extra_body=endless
    ) as stream:
        embedded = client.embeddings.with_raw_response.create(model="vectors", input="hello")
        assert next(stream).choices[0].finish_reason is None
        assert stream.response.headers["X-Outrider-Host"] == "attic"
    assert embedded.headers["X-Outrider-Host"] == "garage"
    assert cluster.ready("smol")[0]["pid"] != cluster.ready("vectors")[0]["pid"]


def test_four_clients_are_batched_and_not_served_in_turn(cluster, client):
    """Served in turn, one would have all its tokens before the next had any."""
    until(lambda: cluster.ready("smol")[0]["active"] == 0)
    together, arrivals = Barrier(4), []

    def talk(name):
        together.wait()
        for _ in client.completions.create(
            model="smol", prompt=name, max_tokens=80, stream=True, extra_body={"ignore_eos": True}
        ):
            arrivals.append(name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(talk, "ABCD"))
    last_to_begin = max(arrivals.index(name) for name in "ABCD")
    first_to_end = min(len(arrivals) - arrivals[::-1].index(name) for name in "ABCD")
    assert last_to_begin < first_to_end


def test_choices_and_prompt_arrays_fan_out(client):
    prompts = ["The capital of France is", "The capital of Italy is"]
    reply = client.completions.create(
        model="smol", prompt=prompts, n=2, max_tokens=3, temperature=0
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert reply.choices[0].text == reply.choices[1].text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10, 12)


def test_more_choices_than_slots_stream_under_their_own_indices(client):
    stream = client.chat.completions.create(
        model="smol", messages=user("Hi"), n=6, max_tokens=2, stream=True
    )
    ended = [each.choices[0].index for each in stream if each.choices[0].finish_reason]
    assert sorted(ended) == list(range(6))


def test_a_json_schema_is_obeyed(client):
    schema = WEATHER["function"]["parameters"] | {"additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    reply = client.chat.completions.create(
        model="smol", response_format=shape, **CAPITAL | {"max_tokens": 60}
    )
    assert json.loads(reply.choices[0].message.content)["city"] in ("Paris", "Rome")


def test_stop_and_limits_end_an_answer(client):
    stopped = client.chat.completions.create(model="smol", stop=" Paris", **CAPITAL).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("The capital of France is", "stop")
    cut = client.chat.completions.create(model="smol", max_completion_tokens=2, **CAPITAL)
    assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (2, "length")


@pytest.mark.parametrize("tools", [openai.omit, [WEATHER]], ids=["plain", "with tools"])
def test_logprobs_come_back(client, tools):
    asked = {"model": "smol", "logprobs": True, "top_logprobs": 2, "tools": tools, **CAPITAL}
    (choice,) = client.chat.completions.create(**asked).choices
    assert "".join(each.token for each in choice.logprobs.content).startswith(
        choice.message.content
    )
    assert len(choice.logprobs.content[0].top_logprobs) == 2
    assert "Paris" in text_of(client.chat.completions.create(stream=True, **asked))


def test_text_completions_have_the_older_form_of_logprobs(client):
    (choice,) = client.completions.create(
        model="smol", prompt="One", max_tokens=3, logprobs=1, temperature=0
    ).choices
    assert "".join(choice.logprobs.tokens) == choice.text
    assert all(each <= 0 for each in choice.logprobs.token_logprobs)


@pytest.mark.parametrize("asked", [True, False])
def test_one_usage_chunk_comes_only_if_asked_for(cluster, asked):
    body = {"model": "smol", "stream": True, "stream_options": {"include_usage": asked}, **CAPITAL}
    *chunks, done = events_in(cluster.http("/v1/chat/completions", body).body)
    assert done == "[DONE]"
    assert [each for each in chunks if each.get("usage")] == chunks[-1:] * asked
    assert len({each["id"] for each in chunks}) == 1
    assert chunks[-1]["choices"] == [] if asked else chunks[-1]["choices"][0]["finish_reason"]


def test_the_loose_forms_that_clients_send_are_accepted(cluster):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Weather?", "name": None},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "a", "content": "Sunny"},
        {"role": "user", "content": [{"type": "text", "text": "Thanks", "cache_control": {}}]},
    ]
    nulls = dict.fromkeys(("temperature", "stop", "n", "tools", "tool_choice", "stream", "seed"))
    body = {"model": "smol", "messages": messages, "max_completion_tokens": 1, "novel": {"a": 1}}
    reply = cluster.http("/v1/chat/completions", body | nulls)
    assert reply.json["usage"]["completion_tokens"] == 1


def test_a_real_engine_stops_when_its_client_leaves(cluster, client):
    engine = psutil.Process(cluster.ready("smol")[0]["pid"])
    with client.completions.create(
        model="smol", prompt="A", stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
    until(lambda: cluster.ready("smol")[0]["active"] == 0)
    until(lambda: engine.cpu_percent(0.1) < 20)


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_the_error_that_agents_match_on(client, stream):
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model="smol", messages=user("word " * 600), stream=stream)
    assert refused.value.code == "context_length_exceeded"
    assert refused.match(r"maximum context length is 512 tokens.* 6\d\d tokens")


def test_base64_embeddings_are_little_endian_float32(cluster):
    def embed(**more):
        body = {"model": "vectors", "input": "hello", **more}
        return cluster.http("/v1/embeddings", body).json["data"][0]["embedding"]

    floats = embed()
    packed = base64.b64decode(embed(encoding_format="base64"))
    assert struct.unpack("<576f", packed) == pytest.approx(floats, abs=1e-3)
    assert math.hypot(*floats) == pytest.approx(1, abs=1e-4)
    assert math.hypot(*embed(dimensions=64)) == pytest.approx(1, abs=1e-4)


def test_many_embeddings_keep_their_order(client):
    texts = ["cat" if index % 7 else "tax law" for index in range(40)]
    reply = client.embeddings.create(model="vectors", input=texts)
    first = reply.data[0].embedding
    same = [math.dist(each.embedding, first) < 0.05 for each in reply.data]
    assert same == [text == "tax law" for text in texts]
    assert [each.index for each in reply.data] == list(range(40))


def test_an_embedding_does_not_depend_on_the_other_texts_in_its_batch(client):
    texts = ["cats", "The river runs to the sea, past towns and fields.", "one two three", "A b"]
    together = client.embeddings.create(model="vectors", input=texts).data
    for text, each in zip(texts, together, strict=True):
        (alone,) = client.embeddings.create(model="vectors", input=text).data
        assert math.dist(each.embedding, alone.embedding) < 0.02


def test_an_input_too_long_to_embed_is_an_overflow(client):
    with pytest.raises(openai.BadRequestError) as refused:
        client.embeddings.create(model="vectors", input="word " * 400)
    assert refused.value.code == "context_length_exceeded"


def test_a_model_is_refused_the_wrong_kind_of_work(client):
    with pytest.raises(openai.BadRequestError, match="--pooling mean"):
        client.embeddings.create(model="smol", input="hello")
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        client.chat.completions.create(model="vectors", **CAPITAL)


def test_logs_carry_the_request_id_end_to_end_and_no_prompt_or_secret(cluster, client):
    client.chat.completions.create(
        model="smol", messages=user("xyzzy"), max_tokens=1, extra_headers={"X-Request-Id": "r-42"}
    )
    proxy, attic, _ = cluster.daemons
    for daemon in (proxy, attic):
        until(lambda d=daemon: any(line.get("request_id") == "r-42" for line in d.log()))
        assert len(daemon.log()) == len(daemon.stderr.splitlines())
        for private in ("xyzzy", cluster.token, cluster.admin_key):
            assert private not in daemon.stderr + daemon.stdout


def test_status_shows_the_hosts_and_the_measured_speed(cluster):
    status = json.loads(cluster.run("status", "--json").stdout)
    attic = status["hosts"][0]
    assert (attic["name"], attic["state"], attic["devices"]) == ("attic", "healthy", [])
    assert attic["ram_free_mib"] > 0
    (replica,) = status["models"][0]["replicas"]
    assert (replica["host"], replica["devices"], replica["offload"]) == ("attic", [], "cpu")
    assert replica["tokens_per_second"] > 0
    assert attic["cpu_bandwidth_gbps"] > 0
    assert "the CPU" in cluster.run("status").stdout


def test_a_chat_template_replaces_the_models_own(cluster, client, tmp_path):
    (tmp_path / "bare.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    options = ("--context", 64, "--chat-template", tmp_path / "bare.jinja")
    assert (
        cluster.run(
            "model", "add", "untemplated", cluster.share(babbler(tmp_path)), *options
        ).returncode
        == 0
    )
    reply = client.chat.completions.create(
        model="untemplated", messages=user("Hello"), max_tokens=1
    )
    assert reply.usage.prompt_tokens == 1
