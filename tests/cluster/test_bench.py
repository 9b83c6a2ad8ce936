"""`outrider bench` on real engines. The model is tiny, so its speeds mean nothing."""

import json
import signal

import pytest

from tests.support import drafting_models
from tests.support.cluster import UNSTEADY_SPEED, assert_clear_failure, until

pytestmark = [pytest.mark.long, pytest.mark.engine]


def serve(cluster, *agent_options, **settings):
    cluster.start_proxy(*UNSTEADY_SPEED)
    cluster.start_agent("host", *agent_options)
    # With equal logits the first token wins, and so it must be a word.
    tokens = ["word", *drafting_models.TOKENS[1:], "<unk>"]
    path = drafting_models.write(cluster.models_dir / "m.gguf", tokens=tokens, unknown_token_id=261)
    return cluster.load_model("m", path, context=2048, slots=1, **settings)[0]


def names(cluster):
    return [each["name"] for each in cluster.status()["models"]]


def test_it_compares_each_draft_beside_the_replica_and_leaves_the_model_as_it_was(cluster):
    small = drafting_models.write(cluster.models_dir / "d.gguf")
    replica = serve(cluster, draft=str(small))
    before = cluster.model("m")["settings"]
    done = cluster.run("bench", "m", "--json")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert [each["draft"] for each in results] == ["none", "ngram", str(small)]
    for each in results[1:]:
        low, high = (edits := each["tasks"]["edits"])["interval"]
        assert low <= edits["ratio"] <= high
        assert len(edits["runs"]) == 6
    until(lambda: names(cluster) == ["m"])
    assert cluster.model("m")["settings"] == before
    assert cluster.ready("m")[0]["id"] == replica["id"]
    assert_clear_failure(cluster.run("bench", "absent"), "There is no model 'absent'")


def test_without_room_the_replica_gives_way_and_returns_when_the_bench_is_killed(cluster):
    replica = serve(cluster, "--max-ram-mib", 700)
    before = cluster.model("m")["settings"]
    bench = cluster.spawn("bench", "bench", "m")
    bench.until(lambda: "Round 3" in bench.stderr)
    bench.process.send_signal(signal.SIGSTOP)
    assert cluster.replicas("m", "ready") == []
    assert_clear_failure(cluster.run("bench", "m"), "being measured already")
    bench.stop(signal.SIGKILL)
    until(lambda: names(cluster) == ["m"])
    assert cluster.ready("m")[0]["id"] != replica["id"]
    assert cluster.model("m")["settings"] == before


def test_clients_meet_no_copy_and_are_served_between_its_turns(cluster):
    serve(cluster, "--max-ram-mib", 700)
    key = {"Authorization": f"Bearer {cluster.admin_key}"}
    with cluster.open("/admin/api/models/m/bench", method="POST", headers=key) as held:
        turn = {"model": json.loads(held.readline())["copies"]["none"], "content": "a"}
        assert cluster.http("/tokenize", turn, headers=key).status == 200
        assert [each["id"] for each in cluster.http("/v1/models").json["data"]] == ["m"]
        assert cluster.http("/api/ps").json["models"] == []
        # A request that names no model still finds the only one.
        assert cluster.http("/tokenize", {"content": "a"}).status == 200
        assert cluster.http("/tokenize", turn, headers=key).status == 200


def test_removing_the_model_ends_the_bench_and_its_copies(cluster):
    serve(cluster)
    bench = cluster.spawn("bench", "bench", "m")
    bench.until(lambda: "Round 1" in bench.stderr)
    bench.process.send_signal(signal.SIGSTOP)
    assert cluster.run("model", "rm", "m").returncode == 0
    until(lambda: names(cluster) == [])
    bench.process.send_signal(signal.SIGCONT)
    assert bench.process.wait(30) == 1
    assert "Error: m was removed, so the benchmark has ended." in bench.stderr
