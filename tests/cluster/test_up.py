"""`outrider up`, as a new user meets it."""

import json
import subprocess

import pytest

from tests.support.cluster import assert_clear_failure, until
from tests.support.hub import Hub
from tests.support.programs import program

pytestmark = pytest.mark.long

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def up(cluster, *arguments):
    daemon = cluster.start_proxy(*arguments, command="up")
    daemon.until(lambda: "host" in daemon.stdout)
    return daemon


def printed(daemon, start):
    return next(line.strip() for line in daemon.stdout.splitlines() if start in line)


def paste(cluster, line):
    environment = {k: v for k, v in cluster.environment.items() if k != "OUTRIDER_URL"}
    shell = ["sh", "-c", line]
    return subprocess.run(shell, env=environment, capture_output=True, text=True, check=True).stdout


def test_up_fetches_and_converts_a_repository_and_what_it_prints_works(cluster):
    program("curl")
    daemon = up(cluster, SMOL, "--context", 512)
    assert daemon.log("downloading")
    answer = json.loads(paste(cluster, printed(daemon, "curl ")))
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert answer["model"] == SMOL
    assert "ready" in paste(cluster, printed(daemon, " status"))
    code = {"Authorization": f"Bearer {printed(daemon, '/admin#code=').partition('=')[2]}"}
    assert cluster.http("/admin/api/sign-in/sessions", {}, headers=code).status == 201
    assert "--lan" in daemon.stdout
    assert "--join" not in daemon.stdout


def test_with_lan_it_prints_a_key_and_a_join_command_that_work(cluster, smol_gguf):
    program("curl")
    daemon = up(cluster, smol_gguf, "--lan", "--context", 512)
    assert cluster.http("/v1/models").status == 401
    # It prints this machine's network address. Test traffic stays on loopback.
    address = printed(daemon, "serving at").split("//")[1].partition(":")[0]
    curl = printed(daemon, "curl ").replace(address, "127.0.0.1")
    assert "Paris" in paste(cluster, curl)

    variable, _, *join = printed(daemon, "--join").replace(address, "127.0.0.1").split()
    assert cluster.token not in " ".join(join)
    cluster.spawn("garage", *join, "--name", "garage", environment=dict([variable.split("=")]))
    until(lambda: [each["state"] for each in cluster.status()["hosts"]] == ["healthy"] * 2)


def test_a_second_up_keeps_only_its_own_sources_loaded(cluster, smol_gguf):
    up(cluster, smol_gguf, "--context", 256).stop()
    other = cluster.share(smol_gguf)
    up(cluster, other, "--context", 256)
    assert cluster.replicas(str(smol_gguf)) == []
    earlier = {"model": str(smol_gguf), "prompt": "Hi", "max_tokens": 1}
    assert cluster.http("/v1/completions", earlier).status == 200


def test_up_fails_with_one_message_if_its_model_cannot_load(cluster, smol_gguf):
    ports = ("--port", 0, "--agent-port", 0)
    (cluster.models_dir / "notes.gguf").write_text("These are my notes, not a model at all.")
    assert_clear_failure(cluster.run("up", *ports, cluster.models_dir / "notes.gguf"), "not a GGUF")
    assert_clear_failure(
        cluster.run("up", *ports, smol_gguf, "--gpu-only"), "--gpu-only forbids the CPU"
    )


def test_up_goes_on_if_its_model_is_removed_while_it_downloads(cluster, smol_gguf):
    with Hub() as hub:
        url = hub.serve("smol.gguf", smol_gguf)
        hold = hub.hold(smol_gguf.stat().st_size // 2)
        daemon = cluster.start_proxy(url, command="up")
        until(hold.reached.is_set)
        cluster.admin("DELETE", "models", url)
        hold.release(cut=True)
    daemon.until(lambda: "/admin#code=" in daemon.stdout)
    assert cluster.status()["models"] == []
