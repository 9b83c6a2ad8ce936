"""Lists and starts the three kinds of engine: `probe` a build, then ask for its `command`."""

import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from outrider_agent.engines import binding_flags, bindings, llama_server, masking, visibility
from outrider_agent.engines.adapter import Capabilities
from outrider_agent.engines.engine import Command, Engine, EngineDevice, Launch
from outrider_agent.engines.listing import Listing
from outrider_protos.errors import OutriderError

_ARGV = {
    "xllamacpp": bindings.xllamacpp_argv,
    "llama-server": llama_server.argv,
    "llama-cpp-python": bindings.llama_cpp_python_argv,
}
KINDS: tuple[str, ...] = tuple(_ARGV)
_CAPABILITIES = {
    "llama-cpp-python": Capabilities(
        max_slots=1,
        reranks=False,
        reads_images=False,
        lacks_flags=binding_flags.LLAMA_CPP_PYTHON_LACKS,
    )
}
_MAX_VULKAN_DEVICES = 32
# Has glibc ask for transparent huge pages. An engine zeroes its whole cache as it starts, which
# takes over three times as long in small pages.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"


async def probe(kind: str, path: Path | None, environment: Mapping[str, str] = {}) -> Engine:
    """What a build is and which GPUs it drives. The default path is this Python, or PATH's."""
    if kind not in KINDS:
        raise OutriderError(f"There is no engine kind {kind!r}. Use one of {', '.join(KINDS)}.")
    environment = visibility.base_environment(environment)
    path = path or _default_path(kind, environment)
    found = await _list(kind, path, environment)
    devices = [_through_restrictions(device, environment) for device in found.devices]
    if visibility.VULKAN not in environment:
        devices = await _with_raw_vulkan_indices(kind, path, environment, devices)
    capabilities = _CAPABILITIES.get(kind, Capabilities())
    if kind == "llama-server":
        capabilities = Capabilities(lacks_flags=await llama_server.lacking_flags(path, environment))
    return Engine(kind, path, found.version, tuple(devices), found.gpu_error, capabilities)


def command(engine: Engine, launch: Launch) -> Command:
    """The process that serves `launch` on its Unix socket, seeing only its own GPUs."""
    if (most := engine.capabilities.max_slots) and launch.config.slots > most:
        raise OutriderError(
            f"The {engine.kind} engine has {most} slot, not {launch.config.slots}. "
            "Lower the model's --slots, or use another engine."
        )
    if lacking := [flag for flag in launch.flags if flag in engine.capabilities.lacks_flags]:
        raise OutriderError(
            f"The {engine.kind} engine cannot take {lacking[0]}. Drop it from the model's "
            "--engine-arg, or use another engine."
        )
    masked = replace(launch, arguments=masking.masked_arguments(launch.arguments))
    environment = visibility.pinned(visibility.base_environment(launch.environment), launch.devices)
    environment.setdefault("GLIBC_TUNABLES", _HUGE_PAGES)
    names = visibility.pinned_names(launch.devices)
    if launch.servers:
        # RDMA would bypass the tunnels.
        environment["GGML_RPC_NO_RDMA"] = "1"
    if launch.servers and names:
        # llama-server would put a projector on its first device, which is a remote one.
        environment["MTMD_BACKEND_DEVICE"] = names[0]
    return Command(
        # First, so that the complaint about a bad argument quotes it masked.
        shown_argv=_ARGV[engine.kind](engine.path, masked),
        secrets=masking.secrets_in(launch.arguments, launch.environment),
        argv=_ARGV[engine.kind](engine.path, launch),
        environment=environment,
        device_names=names,
    )


def _default_path(kind: str, environment: Mapping[str, str]) -> Path:
    if kind != "llama-server":
        return Path(sys.executable)
    if found := shutil.which(kind, path=environment.get("PATH")):
        return Path(found)
    raise OutriderError(
        "llama-server is not on PATH. Install llama.cpp, or give the binary's path."
    )


async def _list(kind: str, path: Path, environment: Mapping[str, str]) -> Listing:
    if kind == "llama-server":
        return await llama_server.list_devices(path, environment)
    return await bindings.list_devices(kind, path, environment)


def _through_restrictions(device: EngineDevice, environment: Mapping[str, str]) -> EngineDevice:
    selector = visibility.selector_of(device.backend, device.index, environment)
    if selector.isdigit():
        return replace(device, index=int(selector))
    return replace(device, uuid=selector)


async def _with_raw_vulkan_indices(
    kind: str, path: Path, environment: Mapping[str, str], devices: list[EngineDevice]
) -> list[EngineDevice]:
    """Finds the index that pins each Vulkan device.

    The listing skips software devices and second drivers, but the variable counts them. So this
    tries one raw index after another, until every listed device has been met.
    """
    unmet = [device for device in devices if device.backend == "vulkan"]
    met: dict[EngineDevice, EngineDevice] = {}
    for index in range(_MAX_VULKAN_DEVICES):
        if not unmet:
            break
        alone = visibility.pinned(environment, [replace(unmet[0], index=index)])
        seen = [d for d in (await _list(kind, path, alone)).devices if d.backend == "vulkan"]
        if not seen:
            break
        for device in unmet:
            if (device.description, device.pci) == (seen[0].description, seen[0].pci):
                met[device] = replace(device, index=index)
                unmet.remove(device)
                break
    # A device that no index selects cannot be pinned, so it is not offered.
    return [met.get(device, device) for device in devices if device not in unmet]
