"""The official clients and LangChain, against real engines."""

import base64
import json
import math

import anthropic
import ollama
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.support import mutations
from tests.support.babbler import babbler
from tests.support.cluster import UNSTEADY_SPEED, user
from tests.support.dialects import ASK, WEATHER, claude, llama, node
from tests.support.properties import examples
from tests.support.schemas import AWKWARD

pytestmark = pytest.mark.long

QUESTION = "What is the capital of France?"
CAPITAL = user(QUESTION)
STRICT_TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('System goes first') }}"
    "{% endif %}<{{ m.role }}>{{ m.content }}{% endfor %}"
)


class Place(BaseModel):
    is_capital: bool


@pytest.fixture(scope="module")
def cluster(shared_cluster, smol_gguf, tmp_path_factory):
    """All but `smol` are the babbler."""
    shared_cluster.start_proxy(*UNSTEADY_SPEED)
    shared_cluster.start_agent("attic")
    shared_cluster.add_model("smol", smol_gguf, context=512, replicas=1)
    tiny = babbler(tmp_path_factory.mktemp("tiny"))
    shared_cluster.add_model("vectors", tiny, context=256, replicas=1, pooling="mean")
    shared_cluster.add_model("last", tiny, context=256, pooling="last")
    shared_cluster.load_model("tiny", tiny, defaults={"max_tokens": 4})
    return shared_cluster


@pytest.mark.parametrize("dialect", ASK)
def test_a_question_is_answered_streamed_and_not(cluster, dialect):
    pieces = []
    streamed = ASK[dialect](cluster, "smol", CAPITAL, limit=7, on_text=pieces.append)
    whole = ASK[dialect](cluster, "smol", CAPITAL, limit=7)
    assert "Paris" in whole.text
    assert "Paris" in streamed.text
    assert len(pieces) > 1
    counted = cluster.client().responses.input_tokens.count(model="smol", input=CAPITAL)
    assert whole.tokens == streamed.tokens == (counted.input_tokens, 7)


def test_a_forced_call_and_a_schema_are_obeyed_in_each_dialect(cluster):
    cities = [{"city": "Paris"}, {"city": "Rome"}]
    with claude(cluster).messages.stream(
        model="smol",
        max_tokens=60,
        messages=CAPITAL,
        tools=[{"name": "weather", "input_schema": WEATHER}],
        tool_choice={"type": "any"},
        extra_body={"temperature": 0},
    ) as stream:
        assert stream.get_final_message().content[0].input in cities
    request = {"model": "smol", "input": QUESTION, "temperature": 0, "max_output_tokens": 60}
    with cluster.client().responses.stream(
        tools=[{"type": "function", "name": "weather", "parameters": WEATHER, "strict": True}],
        tool_choice={"type": "function", "name": "weather"},
        **request,
    ) as stream:
        assert stream.get_final_response().output[0].parsed_arguments in cities
    parsed = cluster.client().responses.parse(text_format=Place, **request)
    assert isinstance(parsed.output_parsed, Place)
    formatted = llama(cluster).generate(
        "smol", QUESTION, format=WEATHER, options={"temperature": 0}
    )
    assert json.loads(formatted.response) in cities


def test_a_raw_prompt_skips_the_template(cluster):
    options = {"temperature": 0, "num_predict": 3}
    lines = list(
        llama(cluster).generate("smol", "1, 2, 3,", raw=True, stream=True, options=options)
    )
    assert "4" in "".join(each.response for each in lines)
    assert lines[-1].prompt_eval_count < 10


def test_logprobs_come_with_the_text_that_they_are_of(cluster):
    reply = llama(cluster).chat("tiny", CAPITAL, logprobs=True, top_logprobs=2)
    assert "".join(each.token for each in reply.logprobs) == reply.message.content != ""
    assert len(reply.logprobs[0].top_logprobs) == 2
    wanted = ["message.output_text.logprobs"]
    response = cluster.client().responses.create(model="tiny", input=QUESTION, include=wanted)
    (part,) = response.output[0].content
    assert "".join(each.token for each in part.logprobs) == part.text != ""


def test_the_node_client_is_served_streamed_and_not(cluster):
    chat = {"model": "smol", "messages": CAPITAL, "temperature": 0, "max_tokens": 7}
    response = {"model": "smol", "input": QUESTION, "temperature": 0, "max_output_tokens": 7}
    calls = [["chat", chat], ["chatStream", chat], ["response", response]]
    calls += [["responseStream", response], ["embedding", {"model": "vectors", "input": "ab"}]]
    *answers, embedded = [line["result"] for line in node(cluster, *calls) if "result" in line]
    texts = [each["choices"][0]["message"]["content"] for each in answers[:2]]
    texts += [each["output"][0]["content"][0]["text"] for each in answers[2:]]
    assert ["Paris" in text for text in texts] == [True] * 4
    assert math.hypot(*embedded["data"][0]["embedding"]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("dialect", ["chat", *ASK])
def test_langchain_is_served_streamed_and_not(cluster, dialect):
    from langchain_anthropic import ChatAnthropic
    from langchain_ollama import ChatOllama
    from langchain_openai import ChatOpenAI

    common = {"model": "smol", "temperature": 0, "base_url": cluster.url}
    if dialect == "ollama":
        model = ChatOllama(num_predict=7, validate_model_on_init=True, **common)
    elif dialect == "anthropic":
        model = ChatAnthropic(api_key="none", max_tokens=7, **common)
    else:
        common |= {"base_url": f"{cluster.url}/v1", "use_responses_api": dialect == "responses"}
        model = ChatOpenAI(api_key="none", max_tokens=7, stream_usage=True, **common)
    first, *rest = model.stream(QUESTION)
    for message in (model.invoke(QUESTION), sum(rest, first)):
        assert "Paris" in message.text
        assert message.usage_metadata["output_tokens"] == 7


def test_token_ids_are_refused_with_the_setting_that_stops_langchain_sending_them(cluster):
    from langchain_ollama import OllamaEmbeddings
    from langchain_openai import OpenAIEmbeddings

    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        cluster.client().embeddings.create(model="vectors", input=[[15339, 1917]])
    settings = {"model": "vectors", "base_url": f"{cluster.url}/v1", "api_key": "none"}
    vector = OpenAIEmbeddings(check_embedding_ctx_length=False, **settings).embed_query("ab")
    other = OllamaEmbeddings(model="vectors", base_url=cluster.url).embed_query("ab")
    assert vector == pytest.approx(other, abs=0.01)


def test_two_thousand_texts_with_a_bom_and_a_wrong_content_type_are_embedded(cluster):
    body = json.dumps({"model": "vectors", "input": ["a", "b"] * 1000}).encode("utf-8-sig")
    reply = cluster.http("/api/embed", body, headers={"Content-Type": "text/plain"})
    vectors = reply.json["embeddings"]
    assert len(vectors) == 2000
    assert vectors[-2] == pytest.approx(vectors[0], abs=0.01) != vectors[1]


def test_an_image_of_ten_megabytes_is_not_refused_for_its_size(cluster):
    image = base64.b64encode(bytes(10 * 2**20)).decode()
    reply = cluster.http("/api/generate", {"model": "tiny", "prompt": "a", "images": [image]})
    assert (reply.status, "tiny has no projector" in reply.error) == (400, True)


def test_a_later_system_message_is_user_text_only_for_a_template_that_refuses_it(cluster):
    def counted(model, *turns):
        messages = [{"role": role, "content": text} for role, text in turns]
        return claude(cluster).messages.count_tokens(model=model, messages=messages).input_tokens

    begun = [("system", "a"), ("user", "b"), ("assistant", "c")]
    with_system, folded = [*begun, ("system", "d"), ("user", "e")], [*begun, ("user", "d\n\ne")]
    assert counted("smol", *with_system) > counted("smol", *folded)

    source = cluster.model("tiny")["source"]
    cluster.add_model("strict", source, context=256, chat_template=STRICT_TEMPLATE)
    assert counted("strict", *with_system) == counted("strict", *folded)
    messages = [{"role": role, "content": text} for role, text in with_system]
    reply = cluster.client().chat.completions.create(
        model="strict", messages=messages, max_tokens=1
    )
    assert reply.usage.prompt_tokens == counted("strict", *folded)


def test_an_overflow_has_the_wording_on_which_anthropics_agents_compact(cluster):
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 512 max"
    ):
        claude(cluster).messages.create(model="smol", max_tokens=1, messages=user("one " * 600))


@pytest.mark.parametrize("model", ["vectors", "last"])
def test_a_long_text_is_cut_for_embedding_unless_the_client_forbids_it(cluster, model):
    client, long = llama(cluster), " one two" * 300
    cut = client.embed(model, long, options={"num_ctx": 100})
    assert cut.prompt_eval_count == 100
    (beginning,) = client.embed(model, " one two" * 50).embeddings
    assert cut.embeddings[0] == pytest.approx(beginning, abs=0.01)
    assert client.embed(model, long).prompt_eval_count in (255, 256)
    with pytest.raises(ollama.ResponseError, match="maximum context length"):
        client.embed(model, long, truncate=False)


@pytest.mark.parametrize("path", mutations.GENERATING | mutations.EMBEDDING)
def test_any_request_gets_a_result_or_a_clear_refusal_and_harms_no_replica(cluster, path):
    model = "tiny" if path in mutations.GENERATING else "vectors"
    valid = (mutations.GENERATING | mutations.EMBEDDING)[path] | {"model": model}
    before, statuses = cluster.ready(model)[0]["pid"], set()
    forms = [valid | {"stream": stream} for stream in (False, True)]
    assert [cluster.http(path, each).status for each in forms] == [200, 200]

    @examples(30)
    @given(st.one_of(*map(mutations.mutated, forms)))
    def ask(body):
        reply = cluster.http(path, body)
        statuses.add(reply.status)
        assert reply.status in (200, 400, 404), reply.body
        assert reply.status == 200 or reply.error

    ask()
    assert statuses >= {200, 400}
    errors = {each.get("error") for each in cluster.proxy.log("request")}
    assert not errors & {"internal_error", "agent_error", "engine_error", "engine_lost"}
    assert cluster.ready(model)[0]["pid"] == before


def test_llama_cpps_own_fields_are_obeyed_in_each_dialect(cluster):
    def said(path, **fields):
        body = {"model": "tiny", "messages": CAPITAL, "input": QUESTION, "stream": False}
        fields |= {"n_predict": fields.get("n_predict", 12), "seed": 1}
        reply = cluster.http(path, body | ({"options": fields} if "api" in path else fields)).json
        if "choices" in reply:
            return reply["choices"][0]["message"]["content"]
        if "message" in reply:
            return reply["message"]["content"]
        return reply.get("output", [reply])[0]["content"][0]["text"]

    stuck = {"temperature": 0, "logit_bias": {"600": 50}}
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"):
        word = said(path, **stuck, n_predict=1)
        assert said(path, **stuck) == word * 12
        assert said(path, **stuck, dry_multiplier=99, dry_penalty_last_n=-1) != word * 12
        assert said(path, json_schema={"const": 7}).strip() == "7"
        usual = said(path)
        assert said(path) == usual
        assert said(path, mirostat=2, mirostat_tau=0.1) != usual
        assert said(path, xtc_probability=1, xtc_threshold=0.001) != usual


def test_a_text_completion_keeps_to_the_rest_of_a_schema_that_was_relaxed(cluster):
    schema = {"oneOf": [{"const": 7}, {"enum": [7]}], "not": {"const": 8}, "format": "odd"}
    reply = cluster.http("/v1/completions", {"model": "tiny", "prompt": "a", "json_schema": schema})
    assert reply.json["choices"][0]["text"].strip() == "7"
    assert reply.headers["X-Outrider-Warning"].endswith("format: format, not")


def test_a_final_assistant_message_that_breaks_the_format_is_explained(cluster):
    messages = [*CAPITAL, {"role": "assistant", "content": "Well"}]
    reply = cluster.http("/api/chat", {"model": "tiny", "messages": messages, "format": WEATHER})
    assert (reply.status, "must begin as the format demands" in reply.error) == (400, True)


def test_a_tool_that_no_grammar_holds_is_served_and_one_that_cannot_be_is_named(cluster):
    def ask(schema):
        tool = {"type": "function", "function": {"name": "note", "parameters": schema}}
        body = {"model": "tiny", "messages": CAPITAL, "tools": [tool], "tool_choice": "required"}
        return cluster.http("/v1/chat/completions", body)

    served = ask(AWKWARD["many items"][0])
    assert served.status == 200
    assert served.headers["X-Outrider-Warning"] == "Not enforced in tools: note.maxItems"
    assert "the tool 'note'" in ask({"anyOf": [{"$ref": "#"}]}).error["message"]


def test_only_ollamas_dialect_drops_the_oldest_turns_of_a_chat_that_overflows(cluster):
    def chat(turns):
        turn = [*user("Of rivers?"), {"role": "assistant", "content": "They flow."}]
        return [{"role": "system", "content": "Be kind."}, *turn * turns, *user("And seas?")]

    def length(turns):
        counted = cluster.client().responses.input_tokens.count(model="tiny", input=chat(turns))
        return counted.input_tokens

    messages, options = chat(60), {"num_ctx": 8192, "num_predict": 100}
    body = {"model": "tiny", "messages": messages, "options": options}
    reply = cluster.http("/api/chat", body)
    kept = 60 - int(reply.headers["X-Outrider-Warning"].rpartition(" ")[2]) // 2
    last = json.loads(reply.body.splitlines()[-1])
    assert last["prompt_eval_count"] == length(kept) <= 512 - 100 < length(kept + 1)
    assert "Dropped the oldest messages" in last["warning"]

    too_long = user("word " * 600)
    for refused in (body | {"truncate": False}, body | {"messages": [*messages, *too_long]}):
        assert cluster.http("/api/chat", refused).json["code"] == "context_length_exceeded"
    tools = [{"function": {"name": "f", "description": "word " * 600}}]
    assert "tools (1) count too" in cluster.http("/api/chat", body | {"tools": tools}).error
    assert cluster.http("/v1/chat/completions", body).error["code"] == "context_length_exceeded"


def test_a_num_ctx_above_the_served_one_embeds_what_fits_and_cuts_nothing_shorter(cluster):
    cluster.add_model("short", cluster.model("vectors")["source"], context=64, pooling="mean")
    assert llama(cluster).embed("short", "ab", options={"num_ctx": 8192}).embeddings
    with pytest.raises(ollama.ResponseError, match="context length"):
        llama(cluster).embed("short", "ab " * 200, options={"num_ctx": 8192})
