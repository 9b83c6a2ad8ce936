"""The real engine on several real devices (tests/support/rpc), under a real proxy and agent."""

import asyncio
import os
from unittest import mock

import pytest

from bench import split_memory
from outrider_agent.engines import kinds
from outrider_proxy.estimate.overhead import MARGIN_MIB, RUNTIME_MIB
from outrider_proxy.estimate.workload import Workload
from outrider_proxy.fleet.models import Model, ModelSettings, RunConfig
from tests.support import generated, hollow, rpc
from tests.support.cluster import UNSTEADY_SPEED, until
from tests.support.gpu.hosts import at, events_of

pytestmark = pytest.mark.long

# Each test has cards of its own, under names of their own, so that none learns from another.
CARDS = {
    "first": (1540, 500),
    "second": (1540, 500),
    "layers": (1540, 500),
    "experts": (920, 500),
    "narrow": (2000,),
    "iq4": (2000,),
}
# 8 KiB of cache for each token.
DENSE = generated.dense(8, 256, 4, 4, 128, vocabulary=32_000)
MIXTURE = generated.mixture(8, 512, 4, 4, 256, experts=384)
NARROW_HEADS = generated.dense(4, 128, 4, 2, 256)
WIDE_HEADS = generated.dense(4, 128, 2, 1, 256)


@pytest.fixture(scope="module")
def fleet(shared_cluster, tmp_path_factory):
    cards = (rpc.card(*figures, name=f"NVIDIA {name}") for name, figures in CARDS.items())
    devices = rpc.RpcCards(tmp_path_factory.mktemp("rpc"), *cards)
    shared_cluster.start_proxy(*UNSTEADY_SPEED)
    environment = devices.environment | {"OUTRIDER_GPUS": None}
    shared_cluster.start_agent("rack", "--engine", devices.engine, environment=environment)
    return shared_cluster


@pytest.fixture
def add(fleet, request):
    """Adds a generated model on the named cards, for the length of the test."""
    name = request.node.originalname[5:45]
    path = fleet.models_dir / f"{name}.gguf"

    def add(model, *cards, **settings):
        on = [f"rack:{at(1 + list(CARDS).index(each))}" for each in cards]
        fleet.add_model(name, str(generated.write(model, path)), replicas=1, on=on, **settings)
        return name

    yield add
    fleet.admin("DELETE", "models", name)
    path.unlink()


def serving(fleet, name):
    until(lambda: fleet.replicas(name, "ready") or events_of(fleet, "replica_failed", name), 150)
    assert events_of(fleet, "replica_failed", name) == []
    (replica,) = fleet.ready(name)
    request = {"model": name, "prompt": "river" * 10 + ".", "temperature": 0, "max_tokens": 30}
    assert fleet.http("/v1/completions", request).json["choices"][0]["text"] == generated.alphabet(
        30
    )
    return replica


def assert_within_three_percent(replica):
    """Of the engine's log, and of what the RPC servers were really asked for."""
    planned = [each - RUNTIME_MIB - MARGIN_MIB for each in replica["planned_mib"]]
    assert planned == pytest.approx(replica["allocated_mib"], rel=0.03)
    assert planned == pytest.approx(replica["measured_mib"], rel=0.03)


def test_a_split_takes_what_was_planned_on_each_device(fleet, add):
    replica = serving(fleet, add(DENSE, "first", "second", context=32768, slots=5))
    assert (replica["offload"], len(replica["devices"])) == ("gpu", 2)
    assert_within_three_percent(replica)


def test_partial_offload_takes_what_was_planned(fleet, add):
    replica = serving(fleet, add(DENSE, "layers", context=32768, slots=5))
    assert 0 < replica["cpu_layers"] < 8
    assert "kernel" not in replica["where"]
    assert_within_three_percent(replica)


def test_experts_in_ram_leave_the_device_what_was_planned(fleet, add):
    replica = serving(fleet, add(MIXTURE, "experts", context=4096, slots=1))
    assert replica["cpu_expert_layers"] > 0
    assert "kernel" not in replica["where"]
    assert_within_three_percent(replica)


def test_layers_that_share_a_cache_on_another_device_are_budgeted(tmp_path):
    name, devices = "gemma4-e2b-q8_0", rpc.RpcCards(tmp_path, rpc.card(20_000), rpc.card(20_000))
    engine = asyncio.run(kinds.probe("xllamacpp", devices.python, devices.environment))
    model = Model(name, ModelSettings(name), header=hollow.header(name))
    workload = Workload(model, RunConfig(32768, 4, flash_attention=True))
    split, partial, _ = split_memory.layouts(workload)
    with mock.patch.dict(os.environ, devices.environment):
        path = hollow.write(name, tmp_path)
        assert split_memory.errors(engine, path, workload, split) == pytest.approx([0, 0], abs=0.03)
        # Left to itself, the engine would turn flash attention off here, and take more.
        assert 0 <= split_memory.errors(engine, path, workload, partial)[0] < 0.1


def test_without_a_flash_attention_kernel_attention_stays_on_the_gpu_and_is_budgeted(fleet, add):
    name = add(NARROW_HEADS, "narrow", context=16384, slots=1)
    replica = serving(fleet, name)
    assert (replica["offload"], replica["flash_attention"]) == ("gpu", False)

    # Another context, so that the plan cannot be the mere measurement.
    fleet.admin("PATCH", "models", name, body={"context": 32768})
    (longer,) = until(lambda: [r for r in fleet.replicas(name, "ready") if r["context"] == 32768])
    assert longer["planned_mib"][0] - MARGIN_MIB == pytest.approx(
        longer["measured_mib"][0], rel=0.03
    )


def test_a_quantised_cache_that_would_put_attention_on_the_cpu_is_refused(fleet, add):
    name = add(WIDE_HEADS, "iq4", context=512, slots=1, kv_type="iq4_nl", gpu_only=True)
    failure = until(lambda: events_of(fleet, "replica_failed", name))[0]
    assert "Attention would run on the CPU in 4 layers" in failure["message"]
    assert "--kv-type to f16" in failure["message"]
    assert fleet.replicas(name, "ready") == []


def test_another_operation_that_falls_to_the_cpu_is_not_shown_as_the_gpu(fleet, tmp_path):
    devices = rpc.RpcCards(tmp_path, rpc.card(2000))
    environment = devices.environment | {"OUTRIDER_GPUS": None, "RPC_MISSING_KERNEL": "GLU"}
    fleet.start_agent("old", "--engine", devices.engine, environment=environment)
    path = generated.write(WIDE_HEADS, fleet.models_dir / "wide.gguf")
    fleet.add_model("wide", str(path), replicas=1, on=["old"], context=512, slots=1)
    replica = serving(fleet, "wide")
    assert replica["offload"] == "partial"
    assert replica["where"].endswith("4 steps of each token on the CPU for lack of a kernel")
