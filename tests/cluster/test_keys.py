"""The terms of API keys, rotating secrets and removing hosts, on two proxies with one Redis."""

import json
import signal

import pytest

from tests.support.cluster import Cluster, assert_clear_failure, is_running, until
from tests.support.redis_server import RedisServer
from tests.support.stand_in import StandInHost, script, words

CHAT = "/v1/chat/completions"
ROUTES = (
    *(CHAT, "/v1/completions", "/v1/embeddings", "/v1/rerank"),
    *("/v1/responses", "/v1/responses/input_tokens", "/v1/messages", "/v1/messages/count_tokens"),
    *("/api/chat", "/api/generate", "/api/embed", "/api/embeddings", "/api/show", "/api/pull"),
)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    with (
        RedisServer(directory) as redis,
        Cluster(directory / "one") as one,
        Cluster(directory / "two") as two,
    ):
        for cluster in (one, two):
            cluster.start_proxy("--redis", redis.url)
        yield one, two


@pytest.fixture(scope="module")
def hosts(pair, smol_gguf):
    one, two = pair
    join = ("--join", f"127.0.0.1:{one.agent_port},127.0.0.1:{two.agent_port}")
    hosts = {name: StandInHost(one, name, *join) for name in ("attic", "cellar")}
    one.load_model("open", smol_gguf, 2, slots=2, aliases=["default"])
    one.add_model("secret", smol_gguf, aliases=["hidden"])
    two.ready("open", 2)
    return hosts


def new_key(cluster, name, **terms):
    return bearer(cluster.admin("POST", "keys", body={"name": name, **terms})["key"])


def bearer(key):
    return {"Authorization": f"Bearer {key.strip()}"}


def chat(model="open", **directions):
    return {"model": model, "messages": script(**directions)}


def held_stream(cluster, key):
    """After its third word, of six."""
    stream = cluster.open(CHAT, chat(tokens=6, hold_at=3) | {"stream": True}, headers=key)
    assert any(b" w2" in line for line in stream)
    return stream


def usage(cluster, name):
    (used,) = [k["usage"] for k in cluster.admin("GET", "keys")["keys"] if k["name"] == name]
    return used["requests"], used["prompt_tokens"], used["completion_tokens"]


def test_a_model_that_a_key_may_not_use_does_not_exist_for_it(pair, hosts):
    one, _ = pair
    key = bearer(one.run("key", "add", "narrow", "--model", "default").stdout)

    def listed():
        return sorted(each["id"] for each in one.http("/v1/models", headers=key).json["data"])

    assert listed() == ["default", "open"]
    assert one.http(CHAT, chat(), headers=key).status == 200
    assert one.http("/v1/models/secret", headers=key).status == 404
    for name in ("secret", "hidden", "secrets", "SECRET"):
        asked = chat(name) | {"input": "Hi", "max_tokens": 1, "query": "Hi", "documents": []}
        for route in ROUTES:
            prompt = {} if route.startswith("/v1/responses") else {"prompt": "Hi"}
            refused = one.http(route, asked | prompt, headers=key)
            assert refused.status == 404
            assert "secret" not in refused.body.decode().replace(repr(name), "")
    other = new_key(one, "elsewhere", models=["secret"])
    for route in ("/api/tags", "/api/ps"):
        assert b'"open' in one.http(route, headers=key).body
        assert b'"open' not in one.http(route, headers=other).body
    one.run("key", "set", "narrow", "--all-models")
    assert listed() == ["default", "hidden", "open", "secret"]


@pytest.mark.parametrize(
    ("terms", "phrase"),
    [
        ({"models": ["opne"]}, "open"),
        ({"models": []}, "--model takes a list of 1 to"),
        ({"model": ["open"]}, "no field 'model'"),
        ({"priority": 11}, "up to 10"),
        ({"read_only": True, "max_concurrent": 1}, "calls no models"),
    ],
)
def test_wrong_terms_make_no_key(pair, hosts, terms, phrase):
    one, _ = pair
    refused = one.http("/admin/api/keys", {"name": "wrong", **terms}, headers=bearer(one.admin_key))
    assert phrase in refused.error["message"]
    assert "wrong" not in [each["name"] for each in one.admin("GET", "keys")["keys"]]


def test_a_key_at_its_limit_is_told_to_retry_and_an_abandoned_answer_counts(pair, hosts):
    one, _ = pair
    key, other = new_key(one, "single", max_concurrent=1), new_key(one, "other")
    with held_stream(one, key):
        refused = one.http(CHAT, chat(), headers=key)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert one.http("/v1/models", headers=key).status == 200
        assert one.http(CHAT, chat(), headers=other).status == 200
    until(lambda: usage(one, "single") == (1, 10, 3))
    assert one.http(CHAT, chat(), headers=key).status == 200


def test_use_is_summed_over_proxies_and_outlasts_a_restart(pair, hosts):
    one, two = pair
    key = new_key(one, "counted", priority=3)
    assert one.http(CHAT, chat(tokens=7), headers=key).status == 200
    until(lambda: two.http(CHAT, chat(tokens=1000), headers=key).status == 200)
    two.restart_proxy(signal.SIGINT)
    assert two.http(CHAT, chat(tokens=2), headers=key).status == 200
    until(lambda: usage(two, "counted") == (3, 30, 1009))
    (row,) = [line for line in two.run("key", "ls").stdout.splitlines() if "counted" in line]
    assert row.split()[-5:] == ["3", "-", "3", "30", "1,009"]


def test_quotas_hold_at_the_other_proxy_and_after_it_is_killed(pair, hosts):
    one, two = pair
    daily = bearer(one.run("key", "add", "daily", "--tokens-per-day", "0.02k").stdout)
    slow = new_key(one, "slow", requests_per_minute=1)
    for key in (slow, daily):
        assert one.http(CHAT, chat(tokens=10), headers=key).status == 200
    until(lambda: usage(two, "daily") == (1, 10, 10))

    def refusals():
        return [two.http(CHAT, chat(), headers=key).error["code"] for key in (slow, daily)]

    assert refusals() == ["rate_limit_exceeded", "insufficient_quota"]
    two.restart_proxy()
    assert refusals() == ["rate_limit_exceeded", "insufficient_quota"]
    two.run("key", "set", "daily", "--tokens-per-day", "0")
    assert two.http(CHAT, chat(), headers=daily).status == 200


def test_a_new_admin_key_reaches_every_proxy_and_its_file(pair):
    one, two = pair
    old, new = one.admin_key, one.run("rotate", "admin-key").stdout.strip()
    for cluster in pair:
        until(lambda c=cluster: (c.data_dir / "admin-key").read_text().strip() == new)
        assert cluster.http("/admin/api/status", headers=bearer(old)).status == 401
        cluster.admin_key = new
    assert two.events("secret_rotated")
    assert new not in one.proxy.stderr


def test_a_host_removed_at_one_proxy_loses_its_stream_at_the_other_and_stays_out(pair, hosts):
    one, two = pair
    engines = {each["host"]: each["pid"] for each in one.replicas("open")}
    with held_stream(one, new_key(one, "moved")) as stream:
        name = stream.headers["X-Outrider-Host"]
        (other,) = hosts.keys() - {name}
        hosts[other].behave(hold=False)
        two.admin("DELETE", "hosts", name)
        events = [json.loads(line[6:]) for line in stream if line.startswith(b"data: {")]
    said = "".join(each["choices"][0]["delta"].get("content", "") for each in events)
    assert words(3) + said == words(6)

    # It still has a good token on its command line.
    agent = hosts[name].agent
    until(lambda: agent.stderr.count("has been removed") == 2 and not is_running(engines[name]))
    token = two.admin("POST", "rotate", "join-token")["secret"]
    until(lambda: (one.data_dir / "join-token").read_text().strip() == token)
    for cluster in pair:
        assert [each["name"] for each in cluster.status()["hosts"]] == [other]
    assert one.events("host_lost") == []

    agent.stop()
    assert_clear_failure(one.run(*one.agent_arguments(name)), "join token is wrong")
    agent.start("--token", token)
    until(lambda: [each["state"] for each in one.status()["hosts"]] == ["healthy"] * 2)
    hosts[other].agent.stop()
    hosts[other].agent.start()
    hosts[other].agent.until(lambda: hosts[other].agent.log("joined"))
