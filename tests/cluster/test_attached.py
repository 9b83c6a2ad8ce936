"""Attached servers behind real daemons. The servers are stand-ins for vLLM."""

import json

import pytest

from tests.support.cluster import UNSTEADY_SPEED, Cluster, events_in, until, user
from tests.support.vllm_stand_in import COUNTING, StandInServer

KEY = "secret-of-the-server"


@pytest.fixture(scope="module")
def servers():
    with (
        StandInServer() as first,
        StandInServer() as second,
        StandInServer() as embedder,
        StandInServer() as other_embedder,
    ):
        first.key = KEY
        for weights, each in enumerate((embedder, other_embedder)):
            each.models, each.weights = ["vectors"], weights
        yield first, second, embedder, other_embedder


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, servers):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        (cluster.directory / "key").write_text(KEY)
        cluster.start_proxy(*UNSTEADY_SPEED)
        options = [part for each in servers for part in ("--attach", each.url)]
        key_file = f"{servers[0].url}={cluster.directory / 'key'}"
        cluster.start_agent("box", *options, "--attach-key-file", key_file)
        cluster.add_model("m", "attached:counter")
        cluster.ready("m", 2)
        yield cluster


def problems(cluster):
    return " ".join(each["what"] for each in cluster.status()["problems"])


def test_an_aborted_stream_is_continued_to_one_whole_answer(cluster, servers):
    servers[0].aborts_at = servers[1].aborts_at = 30
    asked = {"model": "m", "messages": user("Count"), "max_tokens": 30, "stream": True}
    reply = cluster.http("/v1/chat/completions", asked)
    deltas = [each["choices"][0]["delta"] for each in events_in(reply.body)[:-1]]
    assert "".join(each.get("content") or "" for each in deltas) == "".join((COUNTING * 2)[:30])
    assert cluster.logged(reply)["resumed_on"] == ["box"]


def test_requests_avoid_the_server_that_others_keep_busy(cluster, servers):
    busy, free = servers[:2]
    busy.other_requests = 40
    until(lambda: 40 in [each["other_requests"] for each in cluster.replicas("m")])
    for _ in range(4):
        assert cluster.http(
            "/v1/completions", {"model": "m", "prompt": "Who", "max_tokens": 9}
        ).json
    assert [sum(r.get("prompt") == "Who" for r in each.requests) for each in (busy, free)] == [0, 4]
    busy.other_requests = 0


def test_a_prompt_of_token_ids_reaches_the_server(cluster):
    reply = cluster.http("/v1/completions", {"model": "m", "prompt": [7, 8], "max_tokens": 1})
    assert reply.json["choices"][0]["text"] == " one"


def test_only_the_server_with_the_first_weights_gives_embeddings(cluster):
    cluster.add_model("e", "attached:vectors")
    until(lambda: "has other weights" in problems(cluster))
    replies = [cluster.http("/api/embed", {"model": "e", "input": "Tea"}).json for _ in range(3)]
    assert replies[0]["embeddings"] == replies[1]["embeddings"] == replies[2]["embeddings"]
    assert len(cluster.ready("e")) == 1
    assert cluster.http("/v1/completions", {"model": "e", "prompt": "Hi"}).status == 400


def test_a_server_that_changes_its_models_or_wants_a_key_is_left_until_it_is_mended(
    cluster, servers
):
    first, second = servers[:2]
    first.key, second.models = "another", ["renamed"]
    until(lambda: "m cannot be loaded" in (said := problems(cluster)) and "the key" in said)
    refused = cluster.http("/v1/completions", {"model": "m", "prompt": "Hi"})
    assert (refused.status, "No attached server has counter" in refused.error["message"]) == (
        503,
        True,
    )
    assert "It no longer has counter" in problems(cluster)
    metrics = cluster.http("/metrics", headers={"Authorization": f"Bearer {cluster.admin_key}"})
    assert f'outrider_attached_up{{host="box",url="{first.url}"}} 0.0' in metrics.body.decode()
    first.key, second.models = KEY, ["counter"]
    cluster.ready("m", 2)
    shown = json.dumps(cluster.status()) + "".join(each.stderr for each in cluster.daemons)
    assert KEY not in shown


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"source": "attached:conter"}, "They have counter"),
        ({"source": "attached:counter", "attached": ["http://127.0.0.1:1"]}, "names a URL"),
        ({"source": "attached:vectors", "pooling": "cls"}, "its own pooling"),
        ({"source": "attached:counter", "kv_type": "q8_0"}, "takes no `kv_type`"),
    ],
)
def test_a_mistaken_model_is_refused(cluster, settings, message):
    key = {"Authorization": f"Bearer {cluster.admin_key}"}
    refused = cluster.http("/admin/api/models", {"name": "x"} | settings, headers=key)
    assert message in refused.error["message"]


def test_a_keys_holder_is_not_told_a_servers_address_or_key_file(cluster, servers):
    """It comes last, since the first key closes the proxy."""
    key = cluster.admin("POST", "keys", body={"name": "guest"})["key"]
    servers[0].key, servers[1].models = "another", ["renamed"]
    until(lambda: "m cannot be loaded" in (said := problems(cluster)) and "the key" in said)

    def told(key):
        asked, headers = {"model": "m", "prompt": "Hi"}, {"Authorization": f"Bearer {key}"}
        return cluster.http("/v1/completions", asked, headers=headers).error["message"]

    secrets = (servers[0].url, str(cluster.directory / "key"), "renamed")
    until(lambda: all(each in told(cluster.admin_key) for each in secrets))
    to_guest = told(key)
    assert "outrider status" in to_guest
    assert not any(each in to_guest for each in secrets)
