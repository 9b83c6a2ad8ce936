"""Placement and verification on simulated NVIDIA cards, with the stand-in engine."""

import json
import math
import os
import re
import signal
from dataclasses import replace

import pytest

from outrider_proxy.estimate.memory import estimate_memory
from outrider_proxy.fleet.models import RunConfig
from tests.support import hollow
from tests.support.cluster import assert_clear_failure, is_running, until, user
from tests.support.gpu.hosts import (
    K80,
    RTX_2060,
    RTX_3090,
    add_hollow,
    ask,
    at,
    clear,
    events_of,
    hollow_file,
)
from tests.support.stand_in import StandInHost, words

SMALL, MEDIUM, LARGE = "llama2-7b-q4_0", "gemma3-12b-q4_k_m", "qwen2-32b-q4_k_m"
# The driver and the engine count the 3090 first, and the bus has it second.
WEAK, STRONG = at(1), at(2)


@pytest.fixture(scope="module")
def hosts(shared_cluster):
    shared_cluster.start_proxy()
    cards = [replace(RTX_3090, pci=STRONG), replace(RTX_2060, pci=WEAK)]
    return {
        "attic": StandInHost(shared_cluster, "attic", cards=cards),
        "cellar": StandInHost(shared_cluster, "cellar", cards=[K80, K80]),
    }


@pytest.fixture
def fleet(shared_cluster, hosts):
    yield shared_cluster
    for host in hosts.values():
        host.behave(hold_load=False, silent_cpu=False, no_kernels=False, runtime_mib=300)
        host.gpus.hide_processes(False)
        host.gpus.hide_process_memory(False)
        for card in host.gpus.cards:
            host.gpus.hold(card.pci, 0)
    clear(shared_cluster)


@pytest.fixture
def attic(hosts):
    return hosts["attic"]


@pytest.fixture
def cellar(hosts):
    return hosts["cellar"]


def load(fleet, name, shape, *on, **settings):
    add_hollow(fleet, name, shape, *on, replicas=1, **settings)
    return fleet.ready(name)[0]


def device(fleet, host, address):
    return next(each for each in fleet.host(host)["devices"] if each["id"] == address)


def flag(launch, name):
    return launch["arguments"][launch["arguments"].index(name) + 1]


def failure_of(fleet, name):
    return until(lambda: events_of(fleet, "replica_failed", name))[0]


def held_load(fleet, host, name, *on):
    """The pid of an engine that has taken its memory, and waits for `hold_load` to be lifted."""
    host.behave(hold_load=True)
    launches = len(host.records("launch"))
    add_hollow(fleet, name, SMALL, *on, replicas=1, gpu_only=True)
    until(lambda: len(host.records("launch")) > launches)
    return until(lambda: fleet.replicas(name)[0]["pid"])


def test_an_engine_sees_only_the_one_gpu_that_it_needs_and_by_its_uuid(fleet, attic):
    replica = load(fleet, "p1", SMALL, "attic", context=2048)
    assert (replica["devices"], replica["offload"]) == ([STRONG], "gpu")
    assert replica["engine"] == "llama-server/cuda"
    launch = attic.records("launch")[-1]
    assert launch["environment"]["CUDA_VISIBLE_DEVICES"] == attic.gpus.cards[0].uuid
    assert (flag(launch, "--device"), flag(launch, "--n-gpu-layers")) == ("CUDA0", "33")
    assert ask(fleet, "p1") == words(5)
    held = device(fleet, "attic", STRONG)["sensors"]["process_mib"]
    assert held == {str(replica["pid"]): replica["measured_mib"][0]}
    assert device(fleet, "attic", WEAK)["free_mib"] == RTX_2060.total_mib


def test_a_split_is_as_uneven_as_the_cards_and_is_measured_on_each(fleet, attic):
    replica = load(fleet, "split", LARGE, "attic", context=28_000)
    layers = dict(zip(replica["devices"], replica["device_layers"], strict=True))
    assert (sum(layers.values()), replica["offload"]) == (65, "gpu")
    assert layers[STRONG] > 3 * layers[WEAK] > 0
    launch = attic.records("launch")[-1]
    assert launch["gpus"] == replica["devices"]
    assert flag(launch, "--tensor-split") == ",".join(map(str, replica["device_layers"]))
    for measured, planned in zip(replica["measured_mib"], replica["planned_mib"], strict=True):
        # The stand-in makes none of the copies that a real split is planned with.
        assert planned - 1000 < measured <= planned


def test_memory_that_another_program_holds_is_not_planned_on(fleet, cellar):
    cellar.gpus.hold(0, 7000)
    until(lambda: device(fleet, "cellar", at(1))["free_mib"] == K80.total_mib - 7000)
    assert load(fleet, "p5", SMALL, "cellar")["devices"] == [at(2)]
    add_hollow(fleet, "p5-pinned", SMALL, "cellar:0", gpu_only=True)
    refused = fleet.http("/v1/chat/completions", {"model": "p5-pinned", "messages": user("Hi")})
    assert refused.status == 503
    assert f"{K80.total_mib - 7000:,}" in refused.error["message"]


def test_a_load_that_the_sensors_do_not_show_yet_keeps_its_memory(fleet, cellar):
    cellar.behave(hold_load=True)
    for name in ("first", "second"):
        add_hollow(fleet, name, SMALL, "cellar", replicas=1)
    cellar.behave(hold_load=False)
    assert {fleet.ready(name)[0]["devices"][0] for name in ("first", "second")} == {at(1), at(2)}
    assert events_of(fleet, "replica_failed", "second") == []


@pytest.mark.parametrize("per_process", [True, False])
def test_an_engine_that_claims_the_gpu_and_holds_1_mib_there_never_serves(
    fleet, attic, per_process
):
    name = f"h8-{per_process}"
    attic.gpus.hide_processes(not per_process)
    attic.behave(silent_cpu=True)
    add_hollow(fleet, name, SMALL, f"attic:{STRONG}", replicas=1, gpu_only=True)
    failure = failure_of(fleet, name)["message"]
    assert f" at {STRONG} holds 1 MiB" in failure
    refused = fleet.http("/v1/chat/completions", {"model": name, "messages": user("Hi")})
    assert refused.status == 503
    assert "holds 1 MiB" in refused.error["message"]
    assert events_of(fleet, "replica_ready", name) == []


def test_an_engine_that_also_fills_another_card_is_a_failed_load(fleet, attic):
    pid = held_load(fleet, attic, "p4", f"attic:{STRONG}")
    attic.gpus.claim(WEAK, pid, 900)
    attic.behave(hold_load=False)
    assert re.search(f"900 MiB on .+ at {WEAK}, unplanned", failure_of(fleet, "p4")["message"])
    assert not is_running(pid)


@pytest.mark.parametrize("hide", ["hide_processes", "hide_process_memory"])
def test_without_a_figure_per_process_the_change_in_free_memory_verifies(fleet, attic, hide):
    getattr(attic.gpus, hide)()
    attic.gpus.hold(STRONG, 1000)
    names = [f"{hide}-{each}" for each in "ab"]
    for name in names:
        add_hollow(fleet, name, SMALL, f"attic:{STRONG}", replicas=1)
    (first,), (second,) = (fleet.ready(name)[0]["measured_mib"] for name in names)
    card = device(fleet, "attic", STRONG)
    assert card["sensors"]["process_mib"] == {}
    assert first == second == (card["total_mib"] - card["free_mib"] - 1000) / 2


def test_a_neighbour_that_unloads_meanwhile_is_not_taken_for_a_load_that_missed(fleet, attic):
    attic.gpus.hide_processes()
    neighbour = load(fleet, "leaves", SMALL, f"attic:{STRONG}")
    held_load(fleet, attic, "arrives", f"attic:{STRONG}")
    fleet.admin("DELETE", "models", "leaves")
    until(lambda: not is_running(neighbour["pid"]))
    attic.behave(hold_load=False)
    assert fleet.ready("arrives")[0]["measured_mib"] == [None]
    assert events_of(fleet, "replica_failed", "arrives") == []


def test_a_crashed_engine_is_replaced_only_once_its_memory_is_back(fleet, attic):
    crashed = load(fleet, "crashed", LARGE, "attic", gpu_only=True)
    attic.gpus.linger(STRONG)
    try:
        os.kill(crashed["pid"], signal.SIGKILL)
        until(lambda: [each["state"] for each in fleet.replicas("crashed")] == ["stopping"])
        attic.gpus.hold(WEAK, 100)
        until(lambda: device(fleet, "attic", WEAK)["free_mib"] == RTX_2060.total_mib - 100)
        assert [each["state"] for each in fleet.replicas("crashed")] == ["stopping"]
    finally:
        attic.gpus.linger(STRONG, lingering=False)
    assert fleet.ready("crashed")[0]["devices"] == [STRONG]


def test_plan_says_the_same_live_as_from_a_saved_status_and_the_load_follows_it(fleet, tmp_path):
    source = hollow_file(fleet, "qwen3-30b-a3b-q4_k_m", "attic", "cellar")
    plan = ("plan", source, "--context", 4096, "--slots", 1)
    live = json.loads(fleet.run(*plan, "--json").stdout)
    assert (live["placement"]["host"], live["placement"]["devices"]) == ("attic", [STRONG])
    (rejected,) = live["rejected"]
    assert (rejected["host"], rejected["placement"]["devices"]) == ("cellar", [at(1), at(2)])

    saved = tmp_path / "fleet.json"
    saved.write_text(fleet.run("status", "--json").stdout)
    nowhere = {"OUTRIDER_URL": "http://127.0.0.1:0"}
    offline = json.loads(fleet.run(*plan, "--json", "--fleet", saved, environment=nowhere).stdout)
    for field in ("host", "devices", "device_layers", "engine", "tokens_per_second"):
        assert offline["placement"][field] == live["placement"][field]
        assert offline["rejected"][0]["placement"][field] == rejected["placement"][field]

    table = fleet.run(*plan, environment={"COLUMNS": "200"}).stdout
    (row,) = [line for line in table.splitlines() if "chosen" in line]
    assert RTX_3090.name in row
    assert "Tesla K80 + Tesla K80" in table

    replica = load(fleet, "planned", "qwen3-30b-a3b-q4_k_m", "attic", "cellar")
    assert replica["planned_mib"] == live["placement"]["device_mib"]


def test_gpus_restricts_an_agent(cluster):
    cluster.start_proxy()
    host = StandInHost(cluster, "attic", "--gpus", "02:00.0", cards=[RTX_3090, RTX_2060])
    assert [each["id"] for each in cluster.host("attic")["devices"]] == [at(2)]
    assert load(cluster, "small", SMALL, "attic", context=512)["devices"] == [at(2)]
    assert host.records("launch")[0]["gpus"] == [at(2)]
    wrong = cluster.run(
        *cluster.agent_arguments("typo"), "--gpus", "2", environment=host.gpus.system.environment
    )
    assert_clear_failure(wrong, "--gpus names '2'", f"1 or {at(2)}")


def bare_mib(shape, context):
    """What the model takes on one GPU, before the runtime's share."""
    estimate = estimate_memory(hollow.header(shape), RunConfig(context, 1, "f16", True))
    layers = sum(layer.weights + layer.kv for layer in estimate.layers)
    return math.ceil((layers + estimate.compute) / 2**20)


def test_a_near_thing_is_tried_and_what_the_load_teaches_outlasts_the_proxy(cluster):
    cluster.start_proxy()
    host = StandInHost(cluster, "cellar", cards=[K80, K80])
    source = hollow_file(cluster, MEDIUM, "cellar")
    # It leaves a runtime 400 MiB, where the estimate allows for 700.
    room = bare_mib(MEDIUM, 4096) + 400
    for card in (0, 1):
        host.gpus.hold(card, K80.total_mib - room)

    def until_idle():
        until(lambda: {each["free_mib"] for each in cluster.host("cellar")["devices"]} == {room})

    until_idle()
    assert len(load(cluster, "fits", MEDIUM, "cellar")["devices"]) == 1
    cluster.admin("DELETE", "models", "fits")
    until_idle()

    host.behave(runtime_mib=600)
    add_hollow(cluster, "misses", MEDIUM, "cellar", context=4352, idle_seconds=0)
    assert ask(cluster, "misses") == words(5)
    assert [len(each["gpus"]) for each in host.records("launch")] == [1, 1, 2]
    assert "out of memory" in failure_of(cluster, "misses")["message"]
    until_idle()

    cluster.restart_proxy()
    until(lambda: cluster.host("cellar")["state"] == "healthy")
    plan = json.loads(cluster.run("plan", source, "--context", 4352, "--slots", 1, "--json").stdout)
    assert (len(plan["placement"]["devices"]), plan["placement"]["measured"]) == (2, True)
    assert ask(cluster, "misses") == words(5)
    assert [len(each["gpus"]) for each in host.records("launch")] == [1, 1, 2, 2]
