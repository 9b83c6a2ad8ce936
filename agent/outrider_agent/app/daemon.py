"""Runs an agent."""

import asyncio
import contextlib
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import structlog

from outrider_agent.devices.monitor import DeviceMonitor
from outrider_agent.engines.attached.server import attached_servers
from outrider_agent.inventory import Inventory
from outrider_agent.link.connection import Connection
from outrider_agent.link.control import until_leaving_is_noted
from outrider_agent.link.dial import ProxyAddress
from outrider_agent.link.identity import IdentityFile
from outrider_agent.link.reporter import Reporter
from outrider_agent.models.storage.library import ModelLibrary
from outrider_agent.models.storage.staging import Stager
from outrider_agent.models.storage.staging_cache import StageLimits
from outrider_agent.replicas.supervisor import Supervisor
from outrider_agent.settings import AgentSettings
from outrider_agent.sharing.shared_host import SharedHost
from outrider_protos.background import Loop, keep_running
from outrider_protos.errors import OutriderError
from outrider_protos.link import JoinToken
from outrider_protos.runtime import claim_directory, race

# A Unix socket's path has about 100 bytes, and a replica's own part takes 30.
_LONGEST_SOCKET_DIR = 70

log = structlog.get_logger()


async def run_agent(
    settings: AgentSettings,
    proxies: Sequence[ProxyAddress],
    token: JoinToken | None,
    stopping: asyncio.Event,
    joined: asyncio.Event | None = None,
    changes: asyncio.Queue[AgentSettings] | None = None,
) -> None:
    """Run an agent until `stopping` is set or it is cancelled. Its engines end before it returns.

    Settings that arrive in `changes` hold for later loads. Running engines are left alone.
    """
    with claim_directory(settings.data_dir, "agent"), _scratch(settings.data_dir) as scratch:
        identities = IdentityFile(settings.data_dir)
        identity = identities.choose(settings.name, default_host_name(), token)
        monitor = DeviceMonitor()
        inventory = Inventory(settings, monitor)
        library = ModelLibrary(
            settings.data_dir / "models",
            settings.models_dirs,
            settings.model_files,
            *_limits(settings),
        )
        replicas = Supervisor(inventory, library, scratch)
        library.use.replicas = replicas.specs
        shared_host = SharedHost(inventory, replicas)
        replicas.is_caused_by_owner = shared_host.is_caused_by_owner
        reporter = Reporter(inventory, library, replicas, Stager(library))

        def on_joined() -> None:
            try:
                identities.confirm(identity, proxies)
            except OutriderError as error:  # its secret is saved already, so it can serve
                log.warning("this join is not remembered", reason=str(error))
            if joined:
                joined.set()

        async def serve() -> None:
            await inventory.discover()
            _log_devices(inventory)
            connections = [
                Connection(proxy, identity, token, reporter, on_joined) for proxy in proxies
            ]
            # The shared host starts first, so that a paused host never reports itself as present.
            await race(
                keep_running(shared_host.run, fatal=(OSError,)),
                *(keep_running(each.run, fatal=(OutriderError,)) for each in connections),
            )

        loops: list[Loop] = [monitor.run, reporter.stager.run]
        if changes:
            loops.append(partial(_apply_settings, changes, inventory, library))
        try:
            async with (
                attached_servers(settings.attach) as inventory.attached,
                inventory.pool.opened(identity.name),
            ):
                loops += (each.run for each in inventory.attached.values())
                await race(*map(keep_running, loops), _serve_until_left(serve, replicas, stopping))
        finally:
            await asyncio.shield(replicas.stop_all())


async def _serve_until_left(serve: Loop, replicas: Supervisor, stopping: asyncio.Event) -> None:
    """Drain when `stopping` is set. Also when cancelled, tell the proxies that the host leaves."""

    async def drain() -> None:
        await stopping.wait()
        await replicas.drain()
        await until_leaving_is_noted()

    links = asyncio.ensure_future(serve())
    try:
        await race(asyncio.shield(links), drain())
    except asyncio.CancelledError:
        if not stopping.is_set():
            log.info("stopping")
            replicas.leave()
            await until_leaving_is_noted()
        raise
    finally:
        links.cancel()
        await asyncio.gather(links, return_exceptions=True)


async def _apply_settings(
    changes: asyncio.Queue[AgentSettings], inventory: Inventory, library: ModelLibrary
) -> None:
    while True:
        settings = await changes.get()
        inventory.adopt(settings)
        library.allow(settings.models_dirs, settings.model_files)
        library.limit(*_limits(settings))


def _limits(settings: AgentSettings) -> tuple[StageLimits, int | None]:
    stage = StageLimits(int(settings.stage_gib * 2**30), int(settings.stage_floor_gib * 2**30))
    return stage, None if settings.store_gib is None else int(settings.store_gib * 2**30)


def _log_devices(inventory: Inventory) -> None:
    reading = inventory.reading()
    for problem in reading.problems:
        log.warning(problem)
    for device in reading.devices:
        if trouble := device.fault or device.undriven:
            log.warning(f"GPU {device.id} ({device.name}) will stay idle. {trouble}")
        else:
            builds = ", ".join(each.id for each in reading.builds if device.id in each.devices)
            log.info(f"GPU {device.id} ({device.name}, {device.total_mib:,} MiB) runs on {builds}")
    if not reading.devices:
        log.info(f"no GPU: models will run on the CPU, with {inventory.threads} threads")


def default_host_name() -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().split(".")[0]).strip("-_") or "host"


@contextlib.contextmanager
def _scratch(data_dir: Path) -> Iterator[Path]:
    directory = _make_scratch(data_dir)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _make_scratch(data_dir: Path) -> Path:
    """Make a private directory for engines' sockets, in the data directory if that is possible."""
    directory = data_dir.absolute() / "run"
    if len(bytes(directory)) <= _LONGEST_SOCKET_DIR:
        shutil.rmtree(directory, ignore_errors=True)
        with contextlib.suppress(OSError):  # a full disk need not stop the models that are on it
            directory.mkdir(mode=0o700, exist_ok=True)
            return directory
    try:
        return Path(tempfile.mkdtemp(prefix="outrider-", dir="/tmp"))
    except OSError as error:
        raise OutriderError(
            f"Cannot make a directory for the engines' sockets in /tmp: {error.strerror}. Free "
            "some space there or in the data directory."
        ) from error
