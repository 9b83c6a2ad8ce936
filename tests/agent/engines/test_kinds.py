"""Probing and pinning. The GPUs are simulated, by scripts that print a device list."""

import importlib.util
import json
import re
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

from outrider_agent.engines import kinds, listing
from outrider_agent.engines.adapter import Capabilities
from outrider_agent.engines.engine import Engine, EngineDevice, Launch
from outrider_protos.errors import OutriderError
from outrider_protos.v1.model_pb2 import FILE_ROLE_PROJECTOR
from outrider_protos.v1.replica_pb2 import DeviceShare, Layout, RunConfig

pytestmark = pytest.mark.engine

VARIABLES = [f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "ROCR", "HIP", "GGML_VK")]


@pytest.fixture(autouse=True)
def no_restrictions(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "llama-server"
        path.write_text(f"#!/bin/sh\necho 'Available devices:'\n{body}\n")
        path.chmod(0o755)
        return path

    return write


def lists(*names, description="Card"):
    return "; ".join(f"echo '  {name}: {description} (8192 MiB, 8000 MiB free)'" for name in names)


def device(prefix, index, uuid=None):
    return EngineDevice(f"{prefix}{index}", prefix.lower(), "", 1, 1, None, False, index, uuid)


def command(*devices, kind="llama-server", slots=1, **fields):
    launch = Launch(
        weights=Path("m.gguf"),
        socket=Path("e.sock"),
        chat_template=None,
        config=RunConfig(context=1024, slots=slots, kv_type="f16"),
        layout=Layout(shares=[DeviceShare(layers=5 + n) for n in range(len(devices))]),
        devices=devices,
        threads=1,
        batch=2048,
    )
    engine = Engine(
        kind, Path(kind), "1", devices, None, Capabilities(1 if "python" in kind else None)
    )
    return kinds.command(engine, replace(launch, **fields))


def flag(command, name):
    return command.argv[command.argv.index(name) + 1]


def visible(command):
    return [command.environment.get(name) for name in VARIABLES]


def test_a_split_sees_only_its_cards_and_names_them_from_zero(monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, "7")
    split = command(device("CUDA", 3, "GPU-abc"), device("CUDA", 1), slots=4)
    assert visible(split) == ["GPU-abc,1", "", None, ""]
    assert split.device_names == ("CUDA0", "CUDA1")
    names = ("--device", "--n-gpu-layers", "--tensor-split", "--ctx-size", "--ubatch-size")
    assert [flag(split, name) for name in names] == ["CUDA0,CUDA1", "11", "5,6", "4096", "512"]


def test_amd_cards_are_pinned_by_id_unless_they_have_none():
    cards = device("ROCm", 0, "GPU-00ab00ab00ab00ab"), device("ROCm", 2, "GPU-" + "0" * 16)
    assert visible(command(*cards)) == ["", "GPU-00ab00ab00ab00ab,2", "0,1", ""]


def test_vulkan_is_pinned_by_index_even_when_the_sensors_know_a_uuid():
    assert visible(command(device("Vulkan", 2, "GPU-abc"))) == ["", "", None, "2"]


def test_a_cpu_replica_sees_no_gpu_whatever_the_operator_sets():
    cpu = command(environment={"CUDA_VISIBLE_DEVICES": "0"})
    assert visible(cpu) == ["", "", None, ""]
    assert (flag(cpu, "--device"), flag(cpu, "--n-gpu-layers")) == ("none", "0")


def test_secrets_and_stray_settings_are_not_inherited(monkeypatch):
    hidden = {"OUTRIDER_JOIN", "HF_TOKEN", "LLAMA_ARG_CTX_SIZE", "LLAMA_API_KEY", "A_SECRET_KEY"}
    for name in (*hidden, "LD_LIBRARY_PATH"):
        monkeypatch.setenv(name, "x")
    environment = command(environment={"LLAMA_ARG_MLOCK": "1"}).environment
    assert not hidden & environment.keys()
    assert (environment["LD_LIBRARY_PATH"], environment["LLAMA_ARG_MLOCK"]) == ("x", "1")


def test_an_engine_asks_for_huge_pages_unless_the_operator_tunes_glibc(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    assert command().environment["GLIBC_TUNABLES"] == "glibc.malloc.hugetlb=1"
    assert command(environment={"GLIBC_TUNABLES": ""}).environment["GLIBC_TUNABLES"] == ""


def test_experts_stay_in_ram_for_the_leading_blocks():
    layout = Layout(shares=[DeviceShare(layers=9)], cpu_expert_layers=2)
    assert flag(command(device("CUDA", 0), layout=layout), "--n-cpu-moe") == "2"
    job = json.loads(command(device("CUDA", 0), kind="xllamacpp", layout=layout).argv[-1])
    tensors = [f"blk.{n}.ffn_up_exps.weight" for n in (0, 1, 2, 10)] + ["blk.0.ffn_up.weight"]
    assert [name for name in tensors if re.search(job["cpu_tensors"], name)] == tensors[:2]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"arguments": ("--mlock",)}, "name=value"),
        ({"slots": 2}, "--slots"),
        ({"components": {FILE_ROLE_PROJECTOR: Path("mmproj.gguf")}}, "images"),
    ],
)
def test_what_a_binding_cannot_run_is_refused_with_the_remedy(fields, message):
    with pytest.raises(OutriderError, match=message):
        command(kind="llama-cpp-python", **fields)


@pytest.mark.parametrize(
    ("prefix", "environment", "selectors"),
    [
        ("CUDA", {}, [0, 1]),
        ("CUDA", {"CUDA_VISIBLE_DEVICES": "3,GPU-abc"}, [3, "GPU-abc"]),
        ("ROCm", {"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "2,0"}, [6, 4]),
        ("ROCm", {"CUDA_VISIBLE_DEVICES": "1,2"}, [1, 2]),
        ("Vulkan", {"GGML_VK_VISIBLE_DEVICES": "2,1"}, [2, 1]),
    ],
)
async def test_a_probe_sees_through_the_operators_restriction(
    script, prefix, environment, selectors
):
    path = script(lists(f"{prefix}0", "BLAS", f"{prefix}1"))
    engine = await kinds.probe("llama-server", path, environment)
    assert [found.uuid or found.index for found in engine.devices] == selectors


async def test_vulkan_indices_count_the_devices_that_the_listing_skips(script):
    path = script(f"""case ${{GGML_VK_VISIBLE_DEVICES-unset}} in
        unset) {lists("Vulkan0", "Vulkan1")};;
        0) {lists("Vulkan0", description="llvmpipe (LLVM 15)")};;
        2) {lists("Vulkan0", description="Card (second driver)")};;
        1|3) {lists("Vulkan0")};;
    esac""")
    engine = await kinds.probe("llama-server", path)
    assert [(d.name, d.index) for d in engine.devices] == [("Vulkan0", 1), ("Vulkan1", 3)]


async def test_a_backend_that_failed_to_start_is_reported(script):
    line = "ggml_cuda_init: failed to initialize CUDA: CUDA driver version is insufficient"
    engine = await kinds.probe("llama-server", script(f"echo '{line}' >&2"))
    assert (engine.devices, engine.gpu_error) == ((), line)


async def test_a_build_that_hangs_is_given_up_on(script, monkeypatch):
    monkeypatch.setattr(listing, "DEADLINE_SECONDS", 0.05)
    with pytest.raises(OutriderError, match="did not list its devices"):
        await kinds.probe("llama-server", script("exec sleep 30"))


async def test_an_absent_or_broken_engine_is_refused_with_the_remedy(script, tmp_path):
    with pytest.raises(OutriderError, match="Use one of xllamacpp"):
        await kinds.probe("ollama", None)
    with pytest.raises(OutriderError, match="not on PATH"):
        await kinds.probe("llama-server", None, {"PATH": str(tmp_path)})
    with pytest.raises(OutriderError, match="Check the engine's path"):
        await kinds.probe("xllamacpp", tmp_path / "python")
    with pytest.raises(OutriderError, match=r"libcuda.*Repair"):
        await kinds.probe("llama-server", script("echo no libcuda; exit 127"))
    with pytest.raises(OutriderError, match=r"No module named 'xllamacpp'.*pip install"):
        await kinds.probe("xllamacpp", script(f'exec {sys.executable} -I -S "$@"'))


async def test_a_worker_needs_its_binding_but_not_outrider(script):
    packages = Path(importlib.util.find_spec("xllamacpp").origin).parents[1]
    (packages_only := script("").parent / "packages").mkdir()
    for entry in packages.glob("xllamacpp*"):
        (packages_only / entry.name).symlink_to(entry)
    python = script(f'PYTHONPATH={packages_only} exec {sys.executable} -S "$@"')
    assert (await kinds.probe("xllamacpp", python)).version == metadata.version("xllamacpp")
