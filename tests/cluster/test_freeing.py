"""However a request ends, its body is freed at once: a large fleet's proxy seldom collects."""

import http.client
import json

import pytest

from tests.support.cluster import OUTRIDER, until, user
from tests.support.stand_in import StandInHost, script, write_program

CHAT = "/v1/chat/completions"
ROUTES = [CHAT, "/api/chat", "/v1/messages"]


@pytest.fixture(scope="module")
def cluster(shared_cluster, smol_gguf):
    cluster = shared_cluster
    cluster.program = cluster.directory / "outrider"
    write_program(cluster.program, "tests.support.uncollected_proxy", str(jobs_file(cluster)))
    cluster.start_proxy("--queue-length", 1)
    cluster.program = OUTRIDER
    StandInHost(cluster, "attic")
    cluster.load_model("m", smol_gguf, slots=1)
    cluster.add_model("nowhere", smol_gguf, on=["cellar"])
    cluster.add_model("falls-back", smol_gguf, on=["cellar"], fallback="m")
    return cluster


def jobs_file(cluster):
    return cluster.directory / "jobs"


def jobs_in_memory(cluster):
    asked = jobs_file(cluster).with_suffix(".asked")
    asked.touch()
    until(lambda: not asked.exists())
    return int(jobs_file(cluster).read_text())


@pytest.fixture
def kept(cluster):
    """How many more jobs are in memory than before the test."""
    before = jobs_in_memory(cluster)
    return lambda: jobs_in_memory(cluster) - before


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "messages", "status"),
    [
        ("m", user("Hi"), 200),
        ("m", script(status=400), 400),
        ("nowhere", user("Hi"), 503),
        ("falls-back", user("Hi"), 200),
    ],
    ids=["answered", "refused by the engine", "without a place", "by a fallback"],
)
def test_after_its_reply(cluster, kept, route, stream, model, messages, status):
    asked = {"model": model, "messages": messages, "stream": stream, "max_tokens": 5}
    assert cluster.http(route, asked).status == status
    until(lambda: kept() <= 0)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_after_a_full_queue_and_clients_that_leave(cluster, kept, route, stream):
    asked = {"model": "m", "messages": script(hold_at=1), "stream": stream, "max_tokens": 5}
    running, queued = (http.client.HTTPConnection("127.0.0.1", cluster.port) for _ in range(2))
    running.request("POST", route, json.dumps(asked))
    until(lambda: cluster.ready("m")[0]["active"])
    queued.request("POST", route, json.dumps(asked))
    until(lambda: cluster.model("m")["queued"])
    assert cluster.http(route, asked).status == 429
    assert kept() >= 2
    queued.close()
    running.close()
    until(lambda: not cluster.ready("m")[0]["active"] and not cluster.model("m")["queued"])
    until(lambda: kept() <= 0)
