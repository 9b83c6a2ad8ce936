"""Enrolment, reconnection and restarts."""

import shutil
import signal
import socket
import sqlite3
import stat

import grpc
import pytest

from outrider_agent.link.dial import ProxyAddress, open_channel, pinned_certificate
from outrider_protos.link import HOST_KEY, SECRET_KEY, JoinToken
from outrider_protos.v1.link_pb2 import EnrolRequest
from outrider_protos.v1.link_pb2_grpc import LinkStub
from tests.support.cluster import assert_clear_failure, is_running, until, user
from tests.support.stand_in import StandInHost


@pytest.fixture(scope="module")
def joined(shared_cluster):
    shared_cluster.start_proxy()
    shared_cluster.start_agent("attic")
    return shared_cluster


def test_secrets_are_written_for_their_owner_alone(joined):
    files = [joined.data_dir / name for name in ("join-token", "admin-key", "state.db")]
    for file in [*files, joined.directory / "attic" / "agent-identity.json"]:
        assert stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        (lambda token: JoinToken("0" * 32, token.fingerprint).encode(), "join token is wrong"),
        (
            lambda token: JoinToken(token.secret, "0" * 64).encode(),
            "not the one that the join token names",
        ),
        (lambda token: token.encode()[:-4], "not a whole join token"),
    ],
    ids=["secret", "fingerprint", "cut short"],
)
def test_a_wrong_token_is_refused_with_the_remedy(joined, spoil, phrase):
    wrong = spoil(JoinToken.decode(joined.token))
    result = joined.run(*joined.agent_arguments("stranger"), "--token", wrong)
    assert_clear_failure(result, phrase, "`join-token`")
    assert [host["name"] for host in joined.status()["hosts"]] == ["attic"]


def test_the_client_port_is_not_mistaken_for_the_agent_port(joined):
    result = joined.run(*joined.agent_arguments("lost"), "--join", f"127.0.0.1:{joined.port}")
    assert_clear_failure(result, "agent port")


def test_the_token_cannot_take_over_a_name(joined):
    result = joined.run(*joined.agent_arguments("other"), "--name", "attic")
    assert_clear_failure(result, "Another host has joined as attic", "--name")


async def test_the_join_secret_opens_no_stream(joined):
    token, address = JoinToken.decode(joined.token), ProxyAddress("127.0.0.1", joined.agent_port)
    async with open_channel(
        address, await pinned_certificate(address, token.fingerprint)
    ) as channel:
        for call in (LinkStub(channel).Control, LinkStub(channel).Relay):
            stream = call(metadata=((HOST_KEY, "attic"), (SECRET_KEY, token.secret)))
            assert await stream.code() == grpc.StatusCode.UNAUTHENTICATED


async def test_a_name_that_enrolled_and_never_connected_can_be_freed(joined):
    token, address = JoinToken.decode(joined.token), ProxyAddress("127.0.0.1", joined.agent_port)
    certificate = await pinned_certificate(address, token.fingerprint)
    async with open_channel(address, certificate) as channel:
        for secret in ("a" * 32, "b" * 32):
            request = EnrolRequest(name="shy", join_secret=token.secret, host_secret=secret)
            await LinkStub(channel).Enrol(request)
            joined.admin("DELETE", "hosts", "shy")
    assert_clear_failure(joined.run("host", "rm", "shy"), "No host is named 'shy'")


def test_a_copy_of_a_running_agent_does_not_displace_it(joined):
    shutil.copytree(joined.directory / "attic", joined.directory / "copy")
    copy = joined.spawn("copy", *joined.agent_arguments("copy"), "--name", "attic")
    copy.until(lambda: "Another agent is connected as attic" in copy.stderr)
    copy.stop()
    assert joined.events("host_lost") == []


def test_a_data_directory_serves_one_agent(joined):
    assert_clear_failure(
        joined.run(*joined.agent_arguments("attic")), "Another Outrider agent", "--data-dir"
    )


@pytest.mark.parametrize("option", ["--port", "--agent-port"])
def test_a_port_in_use_is_named_with_its_option(cluster, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = cluster.run("proxy", "--port", 0, "--agent-port", 0, option, port)
    assert_clear_failure(result, f"Port {port}", "in use", option)


def test_an_enrolled_agent_needs_no_token_and_a_removed_host_frees_its_name(cluster):
    cluster.start_proxy()
    assert cluster.start_agent("attic").stop(signal.SIGTERM) == 0
    join = ("--join", f"127.0.0.1:{cluster.agent_port}", "--data-dir", cluster.directory / "attic")
    again = cluster.spawn("again", "agent", *join)
    again.until(lambda: again.log("joined"))
    again.stop()
    until(lambda: cluster.run("host", "rm", "attic").returncode == 0)
    assert_clear_failure(cluster.run("agent", *join), "does not know this host")


def test_replicas_outlive_a_killed_proxy_and_are_adopted(cluster, smol_gguf):
    cluster.start_proxy()
    hosts = [StandInHost(cluster, name) for name in ("attic", "garage")]
    (before,) = cluster.load_model("m", smol_gguf)
    cluster.restart_proxy()
    reply = cluster.client().chat.completions.create(model="m", messages=user("Hi"))
    assert reply.choices[0].finish_reason == "stop"
    until(lambda: all(each["state"] == "healthy" for each in cluster.status()["hosts"]))
    (after,) = cluster.replicas("m")
    assert (after["id"], after["pid"]) == (before["id"], before["pid"])
    assert sum(len(host.records("launch")) for host in hosts) == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_agent_leaves_no_engine(cluster, smol_gguf, how):
    cluster.start_proxy()
    host = StandInHost(cluster, "attic")
    (replica,) = cluster.load_model("m", smol_gguf)
    assert host.agent.stop(how) == 0
    assert not is_running(replica["pid"])
    assert "Traceback" not in host.agent.stderr
    until(lambda: cluster.host("attic")["state"] == "offline")
    assert cluster.events("host_lost") == []
    refused = cluster.http("/v1/completions", {"model": "m", "prompt": "Hi"})
    assert (refused.status, refused.error["code"]) == (503, "model_unavailable")
    assert "attic" in refused.error["message"]
    assert refused.headers["Retry-After"]


def test_a_store_of_a_newer_format_is_refused_untouched(cluster):
    cluster.start_proxy().stop()
    path = cluster.data_dir / "state.db"
    with sqlite3.connect(path) as database:
        database.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    result = cluster.run("proxy", "--port", 0, "--agent-port", 0, "--data-dir", cluster.data_dir)
    assert_clear_failure(result, "format 99", "Upgrade")
    assert path.read_bytes() == before
