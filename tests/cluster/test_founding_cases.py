"""Founding cases from the fault to the recovery, with default settings and the fault left in place.

The proxy and the agents are real, and the cards and engines simulated. The cases that take hours
are in tests/proxy/simulated/test_founding_cases.py.
"""

import pytest

from tests.support.cluster import until
from tests.support.gpu.hosts import RTX_3060, add_hollow, ask, at, events_of
from tests.support.gpu.nvml import IDLE, Card
from tests.support.stand_in import StandInHost, words
from tests.support.streams import Stream


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    shared_cluster.start_proxy()
    return shared_cluster


def problems(fleet, host):
    found = fleet.status()["problems"]
    return [each["what"] for each in found if each["host"] == host and each["severity"] != "notice"]


def test_a_stream_outlives_two_cards_that_stay_frozen_and_they_stay_suspect(fleet):
    rig = StandInHost(fleet, "rig", cards=[RTX_3060] * 4, speed=50)
    add_hollow(fleet, "big", "qwen2-32b-q4_k_m", "rig", replicas=1, gpu_only=True)
    frozen = fleet.ready("big")[0]["devices"]
    assert len(frozen) == 2
    stream = Stream(fleet, "big", tokens=200)
    stream.until_word(5)

    rig.behave(**{card: {"frozen": True} for card in frozen})
    assert stream.finished() == words(200)
    until(lambda: events_of(fleet, "replica_frozen", "big"))
    until(lambda: len(fleet.replicas("big")) == 1)
    assert set(fleet.ready("big")[0]["devices"]).isdisjoint(frozen)
    states = {each["id"]: each["state"] for each in fleet.host("rig")["devices"]}
    assert states == {card: "suspect" if card in frozen else "healthy" for card in states}
    for card in frozen:
        told = f" at {card} of rig is suspect: the engine of big froze on it."
        assert any(each.endswith(told) for each in problems(fleet, "rig"))
    fleet.admin("DELETE", "models", "big")


def test_a_slice_without_sensors_that_is_slower_than_the_cpu_is_left_for_the_cpu(fleet):
    blind = Card("AMD Radeon Pro V710", 4096, readings=dict.fromkeys(IDLE))
    StandInHost(fleet, "vm", cards=[blind], **{at(1): {"speed": 5}, "cpu": {"speed": 60}})
    add_hollow(fleet, "tiny", "gemma3-270m-q8_0", "vm", replicas=1)
    until(lambda: events_of(fleet, "replica_moved", "tiny"))
    assert ask(fleet, "tiny") == words(5)
    assert fleet.ready("tiny")[0]["offload"] == "cpu"
    told = " ".join(problems(fleet, "vm"))
    for phrase in ("it makes 5 tokens/s where its class should make", "and the host's CPU"):
        assert phrase in told
