"""Two real proxies on one real Redis, with the stand-in engine."""

import contextlib
import http.client
import itertools
import json
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, assert_clear_failure, until
from tests.support.gpu.hosts import ask
from tests.support.redis_server import RedisServer
from tests.support.stand_in import StandInHost, script, words
from tests.support.streams import Stream

pytestmark = pytest.mark.long

CHAT = "/v1/chat/completions"


class Lab:
    """Each proxy has a Cluster of its own to be called through. The agents join both."""

    def __init__(self, stack, directory):
        self.redis = stack.enter_context(RedisServer(directory, users="ab"))
        self.proxies = [stack.enter_context(Cluster(directory / name)) for name in "ab"]
        for each in self.proxies:
            each.models_dir = self.proxies[0].models_dir
            each.start_proxy(
                "--redis", self.redis.url.replace("//", f"//{each.directory.name}:any@")
            )
        join = ("--join", ",".join(f"127.0.0.1:{each.agent_port}" for each in self.proxies))
        self.hosts = {
            name: StandInHost(self.proxies[0], name, *join) for name in ("attic", "cellar")
        }

    def roles(self):
        """The leader and the other, once both agree and have both hosts."""

        def settled():
            documents = [each.status() for each in self.proxies]
            leading = [each["proxies"][0]["leading"] for each in documents]
            is_whole = all(
                len(each["proxies"]) == 2
                and [host["state"] for host in each["hosts"]] == ["healthy"] * 2
                for each in documents
            )
            return is_whole and sum(leading) == 1 and self.proxies[:: 1 if leading[0] else -1]

        return until(settled)

    def launches(self):
        return sum(len(each.records("launch")) for each in self.hosts.values())


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Lab(stack, tmp_path_factory.mktemp("lab"))


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    leader, _ = shared_lab.roles()
    for model in leader.status()["models"]:
        leader.admin("DELETE", "models", model["name"])


@contextlib.contextmanager
def traffic(cluster, model, pause=0.1):
    """Requests from two clients, none of which may fail."""
    done, statuses = threading.Event(), []

    def send():
        while not done.is_set():
            try:
                statuses.append(cluster.http(CHAT, {"model": model, "messages": script()}).status)
            except OSError as error:
                statuses.append(error)
                return
            done.wait(pause)

    threads = [threading.Thread(target=send) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield statuses
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert set(statuses) == {200}


def test_either_proxy_serves_any_request_and_any_admin_call(lab, smol_gguf):
    leader, other = lab.roles()
    assert (leader.token, leader.admin_key) == (other.token, other.admin_key)
    other.add_model("cold", smol_gguf, context=512)
    assert ask(other, "cold") == ask(leader, "cold") == words(5)
    (replica,) = other.ready("cold")
    assert [each["id"] for each in leader.ready("cold")] == [replica["id"]]
    assert len([each for each in other.events("replica_ready") if each["model"] == "cold"]) == 1

    other.admin("PATCH", "models", "cold", body={"on": ["nowhere"], "idle_seconds": 0})
    until(lambda: not other.replicas("cold"))
    refused = other.http(CHAT, {"model": "cold", "messages": script()})
    assert (refused.status, refused.error["code"]) == (503, "model_unavailable")

    other.admin("POST", "keys", body={"name": "ann", "read_only": True})
    assert [each["name"] for each in leader.admin("GET", "keys")["keys"]] == ["ann"]
    leader.admin("DELETE", "keys", "ann")
    assert other.admin("GET", "keys")["keys"] == []


def test_two_proxies_never_give_one_alias_to_two_models(lab, smol_gguf):
    def claim(proxy, name, alias):
        key = {"Authorization": f"Bearer {proxy.admin_key}"}
        return proxy.http(f"/admin/api/models/{name}", {"aliases": [alias]}, "PATCH", key).status

    leader, _ = lab.roles()
    for name in "xy":
        leader.add_model(name, smol_gguf, context=512)
    with ThreadPoolExecutor() as pool:
        for alias in "abcdefgh":
            assert sorted(pool.map(claim, lab.proxies, "xy", alias * 2)) == [200, 409]


def test_a_proxy_with_a_queue_does_not_starve_the_other(lab, smol_gguf):
    leader, other = lab.roles()
    leader.load_model("one-slot", smol_gguf, slots=1)
    with traffic(leader, "one-slot", pause=0) as statuses:
        until(lambda: len(statuses) > 3)
        before = len(statuses)
        assert [ask(other, "one-slot") for _ in range(10)] == [words(5)] * 10
        assert len(statuses) - before < 100


def test_a_drain_through_the_other_proxy_moves_its_stream(lab, smol_gguf):
    leader, other = lab.roles()
    leader.load_model("drained", smol_gguf)
    stream = Stream(other, "drained", tokens=10, hold_at=5)
    first = stream.until_word(5)
    (second,) = lab.hosts.keys() - {first}
    lab.hosts[second].behave(hold=False)
    other.admin("POST", "hosts", first, "drain")
    assert stream.finished() == words(10)
    lab.hosts[second].behave(hold=True)
    leader.admin("POST", "hosts", first, "undrain")


def test_killing_the_leader_reloads_nothing_and_the_other_schedules(lab, smol_gguf):
    leader, other = lab.roles()
    before = leader.load_model("kept", smol_gguf, 2)
    launches = lab.launches()
    with traffic(other, "kept"):
        leader.proxy.stop(signal.SIGKILL)
        other.load_model("new", smol_gguf)
        leader.restart_proxy()
        assert lab.roles() == [other, leader]
    assert {each["pid"] for each in leader.ready("kept", 2)} == {each["pid"] for each in before}
    assert lab.launches() == launches + 1


def test_a_leader_that_was_paused_and_wakes_up_changes_nothing(lab, smol_gguf):
    leader, other = lab.roles()
    leader.load_model("first", smol_gguf)
    leader.proxy.process.send_signal(signal.SIGSTOP)
    try:
        other.admin("DELETE", "models", "first")
        (replica,) = other.load_model("second", smol_gguf)
        launches, logged = lab.launches(), len(leader.proxy.log())
    finally:
        leader.proxy.process.send_signal(signal.SIGCONT)
    assert lab.roles() == [other, leader]
    assert [each["pid"] for each in leader.ready("second")] == [replica["pid"]]
    assert ask(leader, "second") == words(5)
    assert lab.launches() == launches
    verdicts = {line.get("kind") or "" for line in leader.proxy.log()[logged:]}
    assert not [each for each in verdicts if each.startswith(("replica", "host", "proxy"))]


def test_without_redis_inference_goes_on_and_an_empty_one_is_refilled(lab, smol_gguf):
    leader, other = lab.roles()
    leader.load_model("kept", smol_gguf, 2)
    (idle,) = leader.load_model("idle", smol_gguf, idle_seconds=0)
    other.ready("idle")
    leader.add_model("cold", smol_gguf, context=512)
    monitor = leader.admin("POST", "keys", body={"name": "monitor", "read_only": True})["key"]
    monitor = {"Authorization": f"Bearer {monitor}"}
    until(lambda: other.http("/metrics", headers=monitor).status == 200)
    leader.admin("PATCH", "models", "idle", body={"replicas": 0, "idle_seconds": 4})
    assert ask(leader, "idle") == words(5)
    overdue = time.monotonic() + 5.5
    lab.redis.kill()
    with traffic(leader, "kept"), traffic(other, "kept"):
        assert_clear_failure(other.run("key", "add", "ann"), "Cannot use Redis", "Nothing can be")
        stream = Stream(other, "kept", tokens=10, hold_at=5)
        first = stream.until_word(5)
        (second,) = lab.hosts.keys() - {first}
        lab.hosts[second].behave(hold=False)
        (doomed,) = [each for each in other.replicas("kept") if each["host"] == first]
        os.kill(doomed["pid"], signal.SIGKILL)
        assert stream.finished() == words(10)
        lab.hosts[second].behave(hold=True)
        other.ready("kept", 2)
        until(lambda: time.monotonic() > overdue)
        assert [each["pid"] for each in leader.ready("idle")] == [idle["pid"]]
        assert leader.status()["store"]["problem"]
        # The agents carry a queue one way, and a revocation the other.
        assert ask(other, "cold") == words(5)
        assert "not stored yet" in leader.run("key", "rm", "monitor").stderr
        assert leader.http("/metrics", headers=monitor).status == 401
        until(lambda: other.http("/metrics", headers=monitor).status == 401)
        launches = lab.launches()
        lab.redis.start()
        until(lambda: all(each.status()["store"]["problem"] is None for each in lab.proxies))
        lab.roles()
    exported = json.loads(other.run("state", "export", "--redis", lab.redis.url).stdout)
    assert exported["records"]["models"].keys() == {"kept", "idle", "cold"}
    assert not exported["records"].keys() & {"keys", "read_only_keys"}
    assert lab.launches() == launches
    until(lambda: not leader.replicas("idle"))


def test_a_proxy_that_alone_is_cut_off_from_redis_is_heard_and_hears_of_revocations(lab, smol_gguf):
    leader, other = lab.roles()
    leader.add_model("cold", smol_gguf, context=512)
    monitor = leader.admin("POST", "keys", body={"name": "monitor", "read_only": True})["key"]
    monitor = {"Authorization": f"Bearer {monitor}"}
    until(lambda: other.http("/metrics", headers=monitor).status == 200)
    acl = ("ACL", "SETUSER", other.directory.name)
    lab.redis.client.execute_command(*acl, "-@all")
    try:
        until(lambda: other.status()["store"]["problem"])
        assert ask(other, "cold") == words(5)
        leader.admin("DELETE", "keys", "monitor")
        until(lambda: other.http("/metrics", headers=monitor).status == 401)
    finally:
        lab.redis.client.execute_command(*acl, "+@all")


def test_on_sigterm_a_proxy_fails_readyz_hands_over_and_finishes_its_stream(lab, smol_gguf):
    leader, other = lab.roles()
    leader.load_model("kept", smol_gguf)
    stream = Stream(leader, "kept", tokens=8, hold_at=4)
    host = lab.hosts[stream.until_word(4)]
    leader.proxy.process.send_signal(signal.SIGTERM)
    until(lambda: leader.http("/readyz").status == 503)
    assert leader.http("/healthz").status == 200
    until(lambda: other.status()["proxies"][0]["leading"])
    host.behave(hold=False)
    assert stream.finished() == words(8)
    assert leader.proxy.process.wait(30) == 0
    host.behave(hold=True)
    leader.restart_proxy()


def assert_acknowledged_changes_outlive_kill_9(cluster, acknowledged, *options):
    dice = random.Random(6)
    for _ in range(2):
        killer = threading.Timer(dice.uniform(0.05, 0.3), cluster.proxy.process.kill)
        with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
            for count in itertools.count():
                name = f"key{cluster.proxy.process.pid}-{count}"
                cluster.admin("POST", "keys", body={"name": name})
                acknowledged.add(name)
                if not count:
                    killer.start()
        killer.join()
        restart(cluster, *options)
        assert {each["name"] for each in cluster.admin("GET", "keys")["keys"]} >= acknowledged


def restart(cluster, *options):
    cluster.proxy.stop()
    cluster.proxy.start("--port", cluster.port, "--agent-port", cluster.agent_port, *options)
    cluster.proxy.until(lambda: cluster.proxy.log("listening"))


def test_changes_and_replicas_outlive_kill_9_on_both_stores_and_the_move_between_them(
    cluster, tmp_path, smol_gguf
):
    cluster.start_proxy()
    StandInHost(cluster, "attic")
    (replica,) = cluster.load_model("m", smol_gguf)
    assert_acknowledged_changes_outlive_kill_9(cluster, acknowledged := set())
    backup = tmp_path / "backup.json"
    assert cluster.run("state", "export", backup, "--data-dir", cluster.data_dir).returncode == 0
    assert backup.stat().st_mode & 0o077 == 0
    with RedisServer(tmp_path) as redis:
        on_redis = ("--redis", redis.url)
        assert "Models: 1, hosts: 1" in cluster.run("state", "import", backup, *on_redis).stdout
        restart(cluster, *on_redis)
        assert_acknowledged_changes_outlive_kill_9(cluster, acknowledged, *on_redis)
        assert [each["pid"] for each in cluster.ready("m")] == [replica["pid"]]
        key = {"Authorization": f"Bearer {cluster.admin_key}"}
        assert cluster.http(CHAT, {"model": "m", "messages": script()}, headers=key).status == 200
        again = cluster.run("state", "import", backup, *on_redis, "--replace")
        assert_clear_failure(again, "Proxies are running", "Stop them first")
        cluster.proxy.stop()


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ("link.PROTOCOL = 0", "Upgrade Outrider on this host"),
        (
            "link.PROTOCOL = link.OLDEST_PROTOCOL = link.PROTOCOL + 1",
            "Upgrade Outrider on the proxy",
        ),
        ("link.PROTOCOL += 1", '"event":"joined"'),
    ],
)
def test_other_versions_work_together_or_say_why_not(shared_lab, change, phrase):
    cluster, _ = shared_lab.roles()
    run = "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    prefix = (
        sys.executable,
        "-c",
        f"import runpy, sys; from outrider_protos import link; {change}; {run}",
    )
    name = f"other-{len(cluster.daemons)}"
    agent = cluster.spawn(name, *cluster.agent_arguments(name), prefix=prefix)
    until(lambda: phrase in agent.stderr)
    agent.stop()
    cluster.admin("DELETE", "hosts", name)
