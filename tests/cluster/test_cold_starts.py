"""What a start proves before its first request, and after it. Cards and engines are simulated."""

import os

import pytest

from tests.support.cluster import until
from tests.support.gpu.hosts import RTX_3090, add_hollow, ask, clear, events_of
from tests.support.stand_in import StandInHost, words
from tests.support.streams import Stream

SHAPE = "llama2-7b-q4_0"
SOUND = {"speed": 500, "garbage": False, "silent_cpu": False, "hold": True}


@pytest.fixture(scope="module")
def attic(shared_cluster):
    shared_cluster.start_proxy()
    return StandInHost(shared_cluster, "attic", cards=[RTX_3090])


@pytest.fixture
def model(shared_cluster, attic, request):
    """The name of a model that has passed a whole load on the card, and is not loaded."""
    name, proofs = request.node.name[5:60], shared_cluster.directory / "attic" / "proofs.json"
    attic.behave(**SOUND)
    add_hollow(shared_cluster, name, SHAPE, "attic", gpu_only=True)
    assert ask(shared_cluster, name) == words(5)
    until(lambda: shared_cluster.ready(name)[0]["tokens_per_second"] and proofs.exists())
    unload(shared_cluster, name)
    yield name
    clear(shared_cluster)


def unload(cluster, model):
    cluster.admin("POST", "models", model, "unload")
    until(lambda: not cluster.replicas(model))


def held_answer(cluster, model):
    """An answer that has begun, and keeps probes away until the engine is told not to hold it."""
    stream = Stream(cluster, model, tokens=5, hold_at=2)
    stream.until_word(1)
    return stream


def serves_before_probes(cluster, attic, model):
    attic.behave(hold=True)
    stream = held_answer(cluster, model)
    (replica,) = cluster.ready(model)
    attic.behave(hold=False)
    assert stream.finished() == words(5)
    # No speed is shown that this engine has not been seen to make.
    assert replica["probes_postponed"] == (replica["tokens_per_second"] is None)
    assert replica["measured_mib"][0] > 3000
    return replica["probes_postponed"]


def test_a_proved_place_answers_before_its_probes_even_after_a_restart(
    shared_cluster, attic, model
):
    attic.agent.stop()
    attic.agent.start()
    attic.agent.until(lambda: attic.agent.log("joined"))
    assert serves_before_probes(shared_cluster, attic, model)
    until(lambda: shared_cluster.ready(model)[0]["tokens_per_second"] == 500)
    assert not shared_cluster.ready(model)[0]["probes_postponed"]


def test_a_changed_engine_or_setting_is_probed_before_it_answers(shared_cluster, attic, model):
    os.utime(attic.arguments[1].partition("=")[2])
    assert not serves_before_probes(shared_cluster, attic, model)
    unload(shared_cluster, model)
    shared_cluster.admin("PATCH", "models", model, body={"context": 2048})
    assert not serves_before_probes(shared_cluster, attic, model)


@pytest.mark.parametrize(("fault", "cause"), [("silent_cpu", "misplaced"), ("garbage", "garbage")])
def test_a_proved_card_that_has_gone_wrong_gets_no_request(
    shared_cluster, attic, model, fault, cause
):
    attic.behave(**{fault: True})
    before = attic.records("request")
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
    assert shared_cluster.http("/v1/chat/completions", body).status == 503
    assert events_of(shared_cluster, "replica_failed", model)[-1]["evidence"]["cause"] == cause
    assert attic.records("request") == before


def test_postponed_probes_that_find_garbage_end_the_replica_and_its_proof(
    shared_cluster, attic, model
):
    stream = held_answer(shared_cluster, model)
    assert shared_cluster.ready(model)[0]["probes_postponed"]
    attic.behave(garbage=True, hold=False)
    stream.finished()
    (failed,) = until(lambda: events_of(shared_cluster, "replica_failed", model))
    assert failed["evidence"]["cause"] == "garbage"
    attic.behave(garbage=False)
    clear(shared_cluster)
    add_hollow(shared_cluster, model, SHAPE, "attic", gpu_only=True)
    assert not serves_before_probes(shared_cluster, attic, model)


def test_postponed_probes_that_find_it_slow_have_it_degraded(shared_cluster, attic, model):
    stream = held_answer(shared_cluster, model)
    assert shared_cluster.ready(model)[0]["probes_postponed"]
    attic.behave(speed=200, hold=False)
    stream.finished()
    verdict, *_ = until(lambda: events_of(shared_cluster, "replica_degraded", model))
    assert "200 tokens/s against its usual 500" in verdict["message"]
