"""What happens to a client's request before any dialect reads it: keys, origins and encodings."""

import gzip
import json
import zlib

import anthropic
import ollama
import pytest

from outrider_proxy.http.body import LARGEST_BODY, zstd
from tests.support.cluster import Cluster, user
from tests.support.dialects import claude, llama

PAGE = {"Origin": "https://chat.example"}
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,x-stainless-lang,x-stainless-retry-count",
}
ALLOW = "Access-Control-Allow-Origin"
COMPRESS = {"gzip": gzip.compress, "zstd": zstd.compress, "deflate": zlib.compress}
ORIGINS = ("--allow-origin=https://Chat.example:443/", "--allow-origin=app://*")


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    shared_cluster.start_proxy(*ORIGINS)
    return shared_cluster


@pytest.fixture(scope="module")
def closed(tmp_path_factory):
    """A second proxy, which has a key."""
    with Cluster(tmp_path_factory.mktemp("closed")) as cluster:
        cluster.start_proxy(*ORIGINS)
        yield cluster, cluster.admin("POST", "keys", body={"name": "laptop"})["key"]


def test_anthropics_client_sends_its_key_as_x_api_key(closed):
    cluster, key = closed
    assert list(claude(cluster, key).models.list()) == []
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude(cluster, "wrong").messages.create(model="m", max_tokens=1, messages=user("Hi"))
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(ollama.ResponseError) as refusal:
        llama(cluster).list()
    assert refusal.value.error.startswith("The API key is wrong or missing")


@pytest.mark.parametrize(
    ("body", "status", "kind"),
    [
        (b"{", 400, "invalid_request_error"),
        (None, 405, "invalid_request_error"),
        ({"model": "none", "messages": user("Hi"), "input": "Hi"}, 404, "not_found_error"),
    ],
)
def test_an_error_has_the_shape_of_its_routes_dialect(cluster, body, status, kind):
    paths = ("/v1/responses", "/v1/messages", "/api/chat")
    responses, messages, chat = replies = [cluster.http(path, body) for path in paths]
    assert {each.status for each in replies} == {status}
    assert responses.error.keys() == {"message", "type", "param", "code"}
    assert (messages.json["type"], messages.error["type"]) == ("error", kind)
    assert isinstance(chat.error, str)


@pytest.mark.parametrize("encoding", COMPRESS)
def test_a_compressed_body_is_read_up_to_a_limit_on_its_decoded_size(cluster, encoding):
    def sent(body):
        return cluster.http("/api/show", body, headers={"Content-Encoding": encoding})

    named = json.dumps({"model": "unheard-of"}).encode()
    assert "no model 'unheard-of'" in sent(COMPRESS[encoding](named.ljust(LARGEST_BODY), 1)).error
    refusal = sent(COMPRESS[encoding](named.ljust(LARGEST_BODY + 1), 1))
    assert (refusal.status, refusal.json["code"]) == (413, "body_too_large")
    assert sent(named).status == sent(COMPRESS[encoding](named)[:12]).status == 400


def test_an_unknown_encoding_or_a_huge_body_gets_an_error_in_json(cluster):
    unknown = cluster.http("/v1/embeddings", b"{}", headers={"Content-Encoding": "br"})
    assert (unknown.status, unknown.error["code"]) == (415, "unsupported_encoding")
    huge = cluster.http("/v1/embeddings", bytes(LARGEST_BODY + 1))
    assert (huge.status, huge.error["code"]) == (413, "body_too_large")


def test_a_configured_origin_passes_its_preflight_and_may_read_errors(closed):
    cluster, _ = closed
    preflight = cluster.http("/v1/chat/completions", method="OPTIONS", headers=PAGE | PREFLIGHT)
    assert (preflight.status, preflight.headers[ALLOW]) == (204, PAGE["Origin"])
    assert "x-stainless-retry-count" in preflight.headers["Access-Control-Allow-Headers"]
    refusal = cluster.http("/v1/models", headers=PAGE)
    assert (refusal.status, refusal.headers[ALLOW]) == (401, PAGE["Origin"])


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/infill"),
        ("POST", "/tokenize"),
        ("POST", "/detokenize"),
        ("GET", "/health"),
        ("DELETE", "/v1/responses/resp_1"),
    ],
)
def test_a_configured_origin_may_call_every_kind_of_client_route(closed, method, path):
    cluster, _ = closed
    preflight = cluster.http(path, method="OPTIONS", headers=PAGE | PREFLIGHT)
    assert preflight.headers[ALLOW] == PAGE["Origin"]
    assert method in preflight.headers["Access-Control-Allow-Methods"]


@pytest.mark.parametrize(
    ("headers", "status", "allowed"),
    [
        (PAGE, 200, True),
        ({"Origin": "app://obsidian.md"}, 200, True),
        (PAGE | {"Host": "rebound.example"}, 403, True),
        ({"Origin": "https://chat.example.evil.example"}, 403, False),
        ({"Origin": "http://chat.example"}, 403, False),
        ({"Origin": "null"}, 403, False),
    ],
)
def test_an_open_proxy_admits_only_the_configured_origins(cluster, headers, status, allowed):
    reply = cluster.http("/api/tags", headers=headers)
    assert (reply.status, ALLOW in reply.headers) == (status, allowed)
    assert reply.headers["Vary"] == "Origin"


@pytest.mark.parametrize("method", ["OPTIONS", "GET"])
def test_no_origin_is_allowed_the_admin_routes(cluster, method):
    headers = PAGE | PREFLIGHT | {"Authorization": f"Bearer {cluster.admin_key}"}
    assert ALLOW not in cluster.http("/admin/api/status", method=method, headers=headers).headers


def test_an_origin_with_a_path_is_wrong_usage(cluster):
    result = cluster.run("proxy", "--port=0", "--allow-origin", "https://chat.example/app")
    assert (result.returncode, "with no path" in result.stderr) == (2, True)
