"""Which engine drives which GPU: real builds where Mesa's software Vulkan device allows it."""

import shlex
import sys

import psutil
import pytest

from outrider_agent.engines.install import tiny_model
from tests.support.cluster import UNSTEADY_SPEED, until
from tests.support.gpu import amd
from tests.support.gpu.hosts import RTX_3090, add_hollow, at, events_of, hollow_file
from tests.support.gpu.nvml import FakeNvidia
from tests.support.programs import program
from tests.support.stand_in import ROOT

pytestmark = pytest.mark.long

ALL_GPUS = {"OUTRIDER_GPUS": None}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    shared_cluster.start_proxy(*UNSTEADY_SPEED)
    return shared_cluster


def script_engine(path, body):
    """The arguments that give an agent this shell script as its llama-server."""
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return "--engine", f"llama-server={path}"


def listing(**devices):
    lines = [f"  {name}: {card} (24200 MiB, 24200 MiB free)" for name, card in devices.items()]
    return "echo " + shlex.quote("\n".join(["Available devices:", *lines]))


def test_a_gpu_that_the_real_engine_cannot_drive_is_named_with_its_remedy(
    fleet, smol_gguf, tmp_path
):
    gpus = FakeNvidia(tmp_path, [RTX_3090])
    engine = ("--engine", f"llama-server={program('llama-server')}")
    # Without a driver to load, the build lists no GPU of this machine's own either.
    environment = gpus.environment | ALL_GPUS | {"VK_DRIVER_FILES": str(tmp_path / "none")}
    agent = fleet.start_agent("undriven", *engine, environment=environment)
    remedy = "`outrider engine install cuda`"
    (warning,) = [each["event"] for each in agent.log() if each["level"] == "warning"]
    assert all(each in warning for each in (RTX_3090.name, "will stay idle", remedy))
    (card,) = fleet.host("undriven")["devices"]
    assert (card["state"], card["undriven"] in warning) == ("unusable", True)

    (replica,) = fleet.load_model("on-cpu", smol_gguf, on=["undriven"])
    assert (replica["offload"], replica["devices"]) == ("cpu", [])
    assert replica["engine"] == "llama-server/cpu"
    shown = fleet.run("status", environment={"COLUMNS": "300"}).stdout
    assert f" at {at(1)} of undriven is idle: {card['undriven']}" in shown
    assert any(
        "on-cpu" in line and "ready  " in line and "the CPU" in line for line in shown.split("\n")
    )


@pytest.mark.timeout(600)
def test_the_real_engine_offloads_to_one_of_two_software_vulkan_devices(fleet, tmp_path):
    engine = ("--engine", f"llama-server={program('llama-server')}", "--engine-arg=--no-warmup")
    environment = ALL_GPUS | {
        "OUTRIDER_SYSTEM_ROOT": str(tmp_path),
        "GGML_VK_VISIBLE_DEVICES": "0,0",
    }
    fleet.start_agent("vulkan", *engine, environment=environment)
    devices = fleet.host("vulkan")["devices"]
    if not devices:
        pytest.skip("needs a Vulkan build of llama-server and mesa-vulkan-drivers")
    assert [each["state"] for each in devices] == ["healthy"] * 2

    # The software device takes over a second for each of SmolLM2's tokens.
    tiny_model.write(tmp_path / "tiny.gguf", width=128)
    settings = {"on": ["vulkan:1"], "context": tiny_model.CONTEXT, "slots": 1, "gpu_only": True}
    fleet.add_model("tiny", tmp_path / "tiny.gguf", replicas=1, flash_attention=False, **settings)
    # Until Mesa has cached them, its shaders take minutes to compile.
    until(
        lambda: fleet.replicas("tiny", "ready") or events_of(fleet, "replica_failed", "tiny"), 500
    )
    assert events_of(fleet, "replica_failed", "tiny") == []
    (replica,) = fleet.ready("tiny")
    assert (replica["engine"], replica["offload"]) == ("llama-server/vulkan", "gpu")
    assert replica["devices"] == [devices[1]["id"]]
    assert replica["device_layers"] == [tiny_model.BLOCKS + 1]
    assert psutil.Process(replica["pid"]).environ()["GGML_VK_VISIBLE_DEVICES"] == "0"
    completed = fleet.client().completions.create(
        model="tiny", prompt="a", temperature=0, max_tokens=len(tiny_model.ANSWER)
    )
    assert completed.choices[0].text == tiny_model.ANSWER


def test_each_vendors_card_is_used_and_no_split_joins_them(fleet, tmp_path):
    radeon = amd.Card("AMD Radeon RX 7900 XTX", 24560)
    sensors = [FakeNvidia(tmp_path, [RTX_3090]), amd.FakeAmd(tmp_path, [radeon])]
    fleet.start_agent(
        "mixed",
        *script_engine(tmp_path / "cuda", listing(CUDA0=RTX_3090.name)),
        *script_engine(tmp_path / "rocm", listing(ROCm0="Radeon RX 7900 XTX")),
        environment=sensors[0].environment | sensors[1].environment | ALL_GPUS,
    )
    ids = [each.cards[0].pci for each in sensors]
    devices = fleet.host("mixed")["devices"]
    assert [(each["id"], each["state"]) for each in devices] == [(id, "healthy") for id in ids]

    def placement(shape, on):
        body = {"source": hollow_file(fleet, shape), "context": 4096, "on": [on], "gpu_only": True}
        return fleet.admin("POST", "plan", body=body)["placement"]

    assert placement("qwen2-32b-q4_k_m", f"mixed:{ids[0]}")["engine"] == "llama-server/cuda"
    assert placement("qwen2-32b-q4_k_m", f"mixed:{ids[1]}")["engine"] == "llama-server/rocm"
    assert placement("qwen2-32b-q8_0", "mixed") is None


def test_twins_that_vulkan_counts_the_other_way_round_cost_one_failed_load(fleet, tmp_path):
    gpus = FakeNvidia(tmp_path, [RTX_3090, RTX_3090])
    (tmp_path / "behaviour.json").write_text("{}")
    stand_in = shlex.join([sys.executable, "-m", "tests.support.stand_in_server", str(tmp_path)])
    first, second = gpus.cards
    engine = script_engine(
        tmp_path / "vulkan",
        f"""case ${{GGML_VK_VISIBLE_DEVICES-all}} in
            all) {listing(Vulkan0=first.name, Vulkan1=second.name)}; exit;;
            0) uuid={second.uuid} address={second.pci};;
            1) uuid={first.uuid} address={first.pci};;
        esac
        case $1 in --list-devices|--version) {listing(Vulkan0=first.name)}; exit;; esac
        echo "using device Vulkan0 ({first.name}) ($address) - 24200 MiB free"
        export CUDA_VISIBLE_DEVICES=$uuid PYTHONPATH={shlex.quote(str(ROOT))}
        {stand_in} "$@" | sed -u s/CUDA/Vulkan/""",
    )
    fleet.start_agent("twins", *engine, environment=gpus.environment | ALL_GPUS)
    add_hollow(fleet, "p4", "llama2-7b-q4_0", "twins", replicas=1, gpu_only=True)
    (replica,) = fleet.ready("p4")
    (failure,) = events_of(fleet, "replica_failed", "p4")
    assert f" at {at(2)} in place of {at(1)}" in failure["message"]
    assert replica["devices"] == [at(2)]
    assert replica["measured_mib"][0] > 4000
