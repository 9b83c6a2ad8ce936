"""Cards that slow down, wedge, vanish or lie: simulated, under real proxies and agents."""

import json
import os
import signal
import sys
import threading

import pytest

from tests.support.cluster import is_running, until
from tests.support.gpu.hosts import RTX_3060, RTX_3090, add_hollow, ask, at, events_of
from tests.support.stand_in import ROOT, StandInHost, script, words
from tests.support.streams import Stream

pytestmark = pytest.mark.long

SMALL, LARGE = "llama2-7b-q4_0", "qwen2-32b-q4_k_m"
EAGER = ("--probe-seconds", 0.5, "--frozen-seconds", 1)


def only(fleet, model):
    """The model's replica, once it has just one and that one is ready."""
    return until(
        lambda: len(found := fleet.replicas(model)) == 1 and found[0]["state"] == "ready" and found
    )[0]


def card(fleet, host, bus):
    return next(each for each in fleet.host(host)["devices"] if each["id"] == at(bus))


def test_a_card_that_slows_under_load_is_explained_and_left_with_its_stream(cluster, webhook):
    url, posted = webhook
    cluster.start_proxy("--webhook", url)
    attic = StandInHost(cluster, "attic", cards=[RTX_3090, RTX_3060], speed=150)
    attic.gpus.set(0, throttle_mask=0x4, clock_mhz=1900)
    add_hollow(cluster, "m", SMALL, "attic", replicas=1)
    assert only(cluster, "m")["devices"] == [at(1)]
    stream = Stream(cluster, "m", tokens=10**6, asked={"max_tokens": 1500})
    stream.until_word(100)
    assert cluster.host("attic")["state"] == "healthy"

    attic.gpus.set(0, throttle_mask=0x44, clock_mhz=300, temperature_celsius=96)
    attic.behave(**{at(1): {"speed": 15}})
    (moved,) = until(lambda: cluster.events("replica_moved"))
    attic.behave(speed=1000)
    assert stream.finished() == words(1500)
    assert only(cluster, "m")["devices"] == [at(2)]
    (verdict,) = cluster.events("replica_degraded")
    for phrase in ("15 tokens/s against its usual 150", "thermal", "96 °C", "300 of 2,100 MHz"):
        assert phrase in verdict["message"]
    assert "power cap" not in verdict["message"]
    assert [card(cluster, "attic", bus)["state"] for bus in (1, 2)] == ["degraded", "healthy"]
    until(lambda: verdict in posted and moved in posted)


def test_an_idle_slow_process_is_replaced_in_place_and_the_last_replica_is_kept(cluster):
    cluster.start_proxy()
    attic = StandInHost(cluster, "attic", *EAGER, cards=[RTX_3090], speed=200)
    add_hollow(cluster, "m", SMALL, "attic", replicas=1, gpu_only=True)
    first = only(cluster, "m")
    attic.behave(**{str(first["pid"]): {"speed": 50}})
    until(lambda: cluster.events("replica_moved"))
    second = only(cluster, "m")
    assert (second["health"], second["tokens_per_second"]) == ("healthy", 200)
    assert cluster.status()["quarantines"] == []

    attic.behave(speed=50)
    until(lambda: len(cluster.events("replica_degraded")) == 2)
    assert ask(cluster, "m") == words(5)
    assert only(cluster, "m")["id"] == second["id"]
    (quarantine,) = json.loads(cluster.run("quarantine", "ls", "--json").stdout)
    assert "against its usual 200" in cluster.run("status").stdout
    assert cluster.run("quarantine", "accept", quarantine["id"]).returncode == 0
    accepted = only(cluster, "m")
    assert (accepted["health"], accepted["baseline_tokens_per_second"]) == ("healthy", 50)


def test_a_degraded_replica_is_seen_to_recover_under_constant_load(cluster):
    cluster.start_proxy()
    attic = StandInHost(cluster, "attic", *EAGER, cards=[RTX_3060], speed=200)
    add_hollow(cluster, "m", "gemma3-12b-q4_k_m", "attic", replicas=1, gpu_only=True)
    only(cluster, "m")
    attic.behave(speed=50)
    until(lambda: cluster.events("replica_degraded"))
    stream = Stream(cluster, "m", tokens=10**6)
    stream.until_word(1)
    attic.behave(speed=200)
    until(lambda: cluster.events("replica_recovered"))
    assert stream.error is None
    assert cluster.status()["quarantines"] == []


def test_a_split_that_wedges_its_cards_is_banned_and_the_third_card_serves(cluster):
    cluster.start_proxy("--quarantine-seconds", 0.1)
    prefix = (sys.executable, ROOT / "tests/support/impatient.py", cluster.directory)
    attic = StandInHost(cluster, "attic", *EAGER, cards=[RTX_3060] * 3, prefix=prefix)
    add_hollow(cluster, "big", LARGE, "attic", replicas=1, gpu_only=True)
    big = only(cluster, "big")
    (spare,) = {at(1), at(2), at(3)} - set(big["devices"])
    (cluster.directory / "unkillable").touch()
    try:
        attic.behave(**{str(big["pid"]): {"spin": True}})
        (ban,) = until(lambda: [each for each in cluster.status()["quarantines"] if each["banned"]])
        assert (ban["model"], ban["devices"]) == ("big", big["devices"])
        for each in cluster.host("attic")["devices"]:
            is_spare = each["id"] == spare
            assert each["state"] == ("healthy" if is_spare else "frozen")
            assert is_spare or ("reboot" in each["fault"] and each["free_mib"] < 4000)
        add_hollow(cluster, "small", SMALL, "attic")
        assert ask(cluster, "small") == words(5)
        assert only(cluster, "small")["devices"] == [spare]
        cluster.admin("DELETE", "models", "small")
    finally:
        (cluster.directory / "unkillable").unlink()
        os.kill(big["pid"], signal.SIGKILL)

    assert spare in only(cluster, "big")["devices"]
    cluster.restart_proxy()
    assert ban in until(lambda: cluster.status()["quarantines"])


@pytest.fixture(scope="module")
def attic(shared_cluster):
    shared_cluster.start_proxy("--quarantine-seconds", 1)
    stuck = ("--stuck-load-seconds", 5)
    cards, slower = [RTX_3090, RTX_3060], {at(2): {"speed": 150}}
    return StandInHost(shared_cluster, "attic", *EAGER, *stuck, cards=cards, **slower)


@pytest.fixture
def fleet(shared_cluster, attic):
    yield shared_cluster
    attic.behave(**{at(1): {}})
    for model in shared_cluster.status()["models"]:
        shared_cluster.admin("DELETE", "models", model["name"])
    for each in shared_cluster.status()["quarantines"]:
        shared_cluster.admin("DELETE", "quarantines", each["id"])


def test_an_idle_engine_that_answers_health_but_cannot_generate_is_found(fleet, attic):
    add_hollow(fleet, "h1", SMALL, "attic", replicas=1)
    first = only(fleet, "h1")
    attic.behave(**{str(first["pid"]): {"spin": True}})
    (verdict,) = until(lambda: events_of(fleet, "replica_frozen", "h1"))
    assert verdict["evidence"]["under_requests"] is False
    until(lambda: not is_running(first["pid"]))
    assert ask(fleet, "h1") == words(5)


def test_a_load_is_ended_for_lack_of_progress_and_not_for_its_length(fleet, attic):
    attic.behave(**{at(1): {"hold_load": True, "chatty_load": True}})
    add_hollow(fleet, "h2", SMALL, "attic:0", replicas=1)
    until(lambda: len(attic.records("chatter")) > 70)
    assert not events_of(fleet, "replica_frozen", "h2")
    attic.behave(**{at(1): {"frozen": "loading"}})
    (verdict, *_) = until(lambda: events_of(fleet, "replica_frozen", "h2"))
    assert "The load made no progress for 5 s" in verdict["message"]
    attic.behave(**{at(1): {}})
    assert only(fleet, "h2")["devices"] == [at(1)]
    assert events_of(fleet, "quarantine_ended", "h2")


def test_a_lost_card_stays_listed_and_returns_only_after_a_test_under_load(fleet, attic):
    add_hollow(fleet, "h4", SMALL, "attic", replicas=1)
    assert only(fleet, "h4")["devices"] == [at(1)]
    attic.gpus.lose(0)
    until(lambda: [each["devices"] for each in fleet.replicas("h4", "ready")] == [[at(2)]])
    attic.gpus.restore(0)
    until(lambda: fleet.events("device_back"))
    assert card(fleet, "attic", 1)["state"] == "lost"
    add_hollow(fleet, "tester", SMALL, "attic:0", replicas=1)
    only(fleet, "tester")
    assert card(fleet, "attic", 1)["state"] == "healthy"
    assert "passed its test under load" in fleet.events("quarantine_ended")[-1]["message"]


def test_a_proxy_that_slept_blames_no_host_and_an_agent_that_slept_probes(fleet, attic):
    add_hollow(fleet, "h7", SMALL, "attic", replicas=1)
    replica = only(fleet, "h7")
    before = len(fleet.events("host_frozen"))
    # One machine, suspended: the sleep here is the fault itself.
    sleepers = (fleet.proxy.process.pid, attic.agent.process.pid, replica["pid"])
    stream = Stream(fleet, "h7", tokens=1000)
    stream.until_word(1)
    for pid in sleepers:
        os.kill(pid, signal.SIGSTOP)
    threading.Event().wait(6)
    for pid in sleepers:
        os.kill(pid, signal.SIGCONT)
    assert stream.finished() == words(1000)
    assert only(fleet, "h7")["id"] == replica["id"]
    assert len(fleet.events("host_frozen")) == before
    assert not events_of(fleet, "replica_frozen", "h7")


def test_garbage_from_the_start_is_never_routed_to(fleet, attic):
    attic.behave(**{at(1): {"garbage": True}})
    add_hollow(fleet, "h10", SMALL, "attic")
    assert ask(fleet, "h10") == words(5)
    assert only(fleet, "h10")["devices"] == [at(2)]
    assert events_of(fleet, "replica_failed", "h10")[0]["evidence"]["cause"] == "garbage"


def test_garbage_under_a_models_own_flags_is_no_evidence_against_the_card(fleet, attic):
    attic.behave(**{at(1): {"garbage": True}})
    add_hollow(fleet, "tuned", SMALL, "attic", engine_args=["--rope-scale 64"])
    assert ask(fleet, "tuned") == words(5)
    failure = events_of(fleet, "replica_failed", "tuned")[0]
    assert "--engine-arg" in failure["message"]
    assert card(fleet, "attic", 1)["state"] == "healthy"


def test_only_the_probe_convicts_a_replica_of_garbage(fleet, attic):
    add_hollow(fleet, "late", SMALL, "attic", replicas=1)
    first = only(fleet, "late")
    asked = {"model": "late", "messages": script(tokens=200, same_word=True)}
    assert fleet.http("/v1/chat/completions", asked).status == 200
    assert ask(fleet, "late", tokens=600) == words(600)
    assert only(fleet, "late")["id"] == first["id"]
    attic.behave(**{str(first["pid"]): {"garbage": True}})
    (verdict,) = until(lambda: events_of(fleet, "replica_failed", "late"))
    assert verdict["evidence"]["cause"] == "garbage"
    assert ask(fleet, "late") == words(5)


def test_a_card_without_kernels_is_out_for_good_and_the_other_serves(fleet, attic):
    attic.behave(**{at(1): {"no_kernels": True}})
    for name in ("one", "two"):
        add_hollow(fleet, name, SMALL, "attic")
        assert ask(fleet, name) == words(5)
        assert only(fleet, name)["devices"] == [at(2)]
    (ban,) = fleet.status()["quarantines"]
    assert (ban["banned"], ban["model"], ban["devices"]) == (True, None, [at(1)])
    assert not events_of(fleet, "replica_failed", "two")
    assert card(fleet, "attic", 1)["state"] == "unusable"


def test_while_the_driver_hangs_replicas_are_kept_and_none_is_started(fleet, attic):
    add_hollow(fleet, "kept", SMALL, "attic", replicas=1)
    replica = only(fleet, "kept")
    attic.gpus.hang()
    try:
        until(lambda: all(each["state"] == "frozen" for each in fleet.host("attic")["devices"]))
        assert card(fleet, "attic", 1)["reading_age_seconds"] >= 10
        fleet.admin("PATCH", "models", "kept", body={"replicas": 0, "idle_seconds": 0})
        add_hollow(fleet, "new", SMALL, "attic", gpu_only=True)
        refused = fleet.http("/v1/chat/completions", {"model": "new", "messages": script()})
        assert refused.status == 503
        assert "its sensors last answered" in refused.error["message"]
        assert ask(fleet, "kept") == words(5)
        assert only(fleet, "kept")["id"] == replica["id"]
    finally:
        attic.gpus.hang(False)
    until(lambda: fleet.events("device_recovered"))
