"""What a load starts and measures. The engine and the card are stand-ins."""

import asyncio
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from outrider_agent.engines.engine import Engine, EngineDevice
from outrider_agent.engines.llama_cpp.client import EngineClient
from outrider_agent.engines.llama_cpp.load_log import LoadLog
from outrider_agent.engines.process import EngineProcess
from outrider_agent.inventory import Build
from outrider_agent.models.storage.components import LocalFile, LocalModel
from outrider_agent.replicas.device_activity import DeviceActivity
from outrider_agent.replicas.failure import ReplicaError
from outrider_agent.replicas.loading import EngineLauncher
from outrider_agent.settings import AgentSettings
from outrider_protos.v1 import replica_pb2 as pb
from outrider_protos.v1.host_pb2 import Device
from outrider_protos.v1.model_pb2 import FILE_ROLE_PROJECTOR

MODEL = LocalModel((LocalFile(Path("m.gguf")), LocalFile(Path("p.gguf"), FILE_ROLE_PROJECTOR)))
ENGINE_MIB = 4000


@pytest.fixture
def started(monkeypatch):
    processes = []

    async def start(command):
        process = MagicMock(argv=command.argv, exited=asyncio.Event(), log=LoadLog())
        process.log.feed(f"load_tensors: CUDA0 model buffer size = {ENGINE_MIB} MiB")
        processes.append(process)
        return process

    monkeypatch.setattr(EngineProcess, "start", start)
    monkeypatch.setattr(EngineClient, "is_up", AsyncMock(return_value=True))
    return processes


@pytest.fixture
def launcher(started, tmp_path):
    """On a card whose driver tells its free memory, but not which process holds the rest."""

    async def fresh_devices():
        running = sum(not each.exited.is_set() for each in started)
        return {"gpu": Device(id="gpu", free_mib=10_000 - running * ENGINE_MIB)}

    card = EngineDevice("CUDA0", "cuda", "Card", 10_000, 10_000, None, False, 0)
    engine = Engine("llama-server", Path("llama-server"), "1", (card,), None)
    inventory = SimpleNamespace(
        builds={"cuda": Build("cuda", engine, "cuda", {"gpu": card})},
        monitor=MagicMock(fresh_devices=fresh_devices),
        settings=AgentSettings(tmp_path),
        threads=1,
        pool=None,
        prompts=MagicMock(),
    )
    return EngineLauncher(inventory, DeviceActivity(), tmp_path)


async def load(launcher, check, **config):
    share = pb.DeviceShare(device="gpu", layers=5, weights_mib=ENGINE_MIB, total_mib=ENGINE_MIB)
    spec = pb.ReplicaSpec(
        config=pb.RunConfig(context=512, slots=1, kv_type="f16", **config),
        layout=pb.Layout(build="cuda", shares=[share]),
    )
    with launcher.engine_for(spec) as engine:
        try:
            await engine.load(MODEL, check)
        finally:
            await engine.client.close()
    return engine


async def test_a_vision_model_that_ranks_loads_no_projector_so_that_its_slots_can_be_erased(
    launcher, started
):
    await load(launcher, AsyncMock())
    await load(launcher, AsyncMock(), pooling="rank")
    assert ["--mmproj" in each.argv for each in started] == [True, False]


async def test_a_failed_engine_that_exits_during_the_next_load_does_not_fail_it(launcher, started):
    with pytest.raises(ReplicaError):
        await load(launcher, AsyncMock(side_effect=ReplicaError(pb.FAILURE_KIND_GARBAGE, "")))
    engine = await load(launcher, AsyncMock(side_effect=lambda _: started[0].exited.set()))
    # Free memory has not moved, which says nothing of what the second engine took.
    assert engine.measured_mib == {}
