"""SIGHUP: read the file again, apply what can change, and name what cannot."""

import asyncio
import dataclasses
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import structlog

from outrider_agent.engines import visibility
from outrider_agent.settings import AgentSettings
from outrider_cli import daemon_options, logs
from outrider_cli.config import layering
from outrider_cli.config.document import ConfigError
from outrider_cli.config.setup import Setup
from outrider_protos.errors import OutriderError
from outrider_proxy.fleet.policy import Policy

if TYPE_CHECKING:
    from outrider_proxy.app.services import Services

# The options that a reload applies. Any other needs a restart.
LIVE = frozenset(
    {
        *("log_level", "queue_length", "queue_seconds", "drain_seconds", "webhook"),
        *("keyless", "keyless_manage", "allow_host"),
        *Policy.__struct_fields__,
        *("models_dir", "engine_arg", "engine_env", "threads", "reserve_mib"),
        *("max_gpus_per_replica", "probe_seconds", "frozen_seconds", "stuck_load_seconds"),
        *("store_gib", "stage_gib", "stage_floor_gib", "max_ram_mib", "pool_cache_gib"),
        *("prompt_cache_gib", "local_prompt_cache"),
    }
)

log = structlog.get_logger()


class Reloader:
    def __init__(self, setup: Setup) -> None:
        self.agent_changes: asyncio.Queue[AgentSettings] = asyncio.Queue()
        # For `up`: the files that its command line lets the agent open.
        self.named_files: tuple[Path, ...] = ()
        self._setup = setup
        self._in_force = dict(setup.given)
        self._services: Services | None = None
        self._asked = asyncio.Event()
        # With no file to read, closing the terminal ends the process as it does any other.
        self._listens = setup.file is not None or not sys.stderr.isatty()
        if self._listens:
            # This handler serves until `run`, or a reload during the start would be fatal.
            signal.signal(signal.SIGHUP, lambda *_: self._asked.set())

    async def attach(self, services: "Services") -> None:
        """Give a proxy that has just started its file's models."""
        self._services = services
        await self._declare(self._setup)

    def agent_settings(self) -> AgentSettings:
        return self._agent_settings(self._in_force, self._setup)

    async def run(self) -> None:
        if self._listens:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._asked.set)
        while await self._asked.wait():
            self._asked.clear()
            try:
                await self._reload()
            except (click.ClickException, OutriderError) as error:
                reason = error.format_message() if isinstance(error, click.UsageError) else error
                log.error("not reloaded; the old settings stay", reason=str(reason))
            except Exception:
                log.exception("not reloaded; the old settings stay")

    async def _reload(self) -> None:
        if not self._setup.file:
            log.warning("nothing to reload without --config")
            return
        new = await asyncio.to_thread(lambda: Setup(layering.parse_again(self._setup.context)))
        differing = sorted(name for name, old in self._in_force.items() if new.given[name] != old)
        changed = [name for name in differing if self._is_live(name, new.given[name])]
        given = self._in_force | {name: new.given[name] for name in changed}
        # The agent goes first: a new model may lie in a new directory.
        if new.has_agent:
            self.agent_changes.put_nowait(self._agent_settings(given, new))
        try:
            await self._declare(new)
        except Exception:
            if new.has_agent:
                self.agent_changes.put_nowait(self.agent_settings())
            raise
        if self._services:
            self._services.adopt(daemon_options.proxy_settings(given))
        logs.set_level(given["log_level"])
        earlier, self._setup, self._in_force = self._setup, new, given

        if waiting := [name for name in differing if name not in changed]:
            log.warning("these changes need a restart", keys=waiting)
        if overridden := _overridden_edits(earlier, new):
            log.warning("a flag or a variable overrides these changes", keys=overridden)
        log.info("reloaded", changed=changed)

    def _is_live(self, name: str, value: Any) -> bool:
        if name == "engine_env":
            # Engines list their GPUs once, at the start.
            return _gpu_visibility(value) == _gpu_visibility(self._in_force[name])
        return name in LIVE

    async def _declare(self, setup: Setup) -> None:
        if self._services and setup.file:
            try:
                await self._services.declarations.apply(setup.file.path, setup.models)
            except OutriderError as error:
                raise ConfigError(f"{setup.file.path}: {error}") from error

    def _agent_settings(self, given: dict[str, Any], setup: Setup) -> AgentSettings:
        """The agent's settings, with leave to open each file that the configuration names."""
        named = [(m.source, m.projector, m.draft, *m.adapters) for m in setup.models.values()]
        sources = [Path(each) for group in named for each in group if each]
        files = (*self.named_files, *(path for path in sources if path.is_absolute()))
        return dataclasses.replace(daemon_options.agent_settings(given), model_files=files)


def _gpu_visibility(variables: tuple[str, ...]) -> set[str]:
    names = (visibility.CUDA, visibility.ROCR, visibility.HIP, visibility.VULKAN)
    return {each for each in variables if each.partition("=")[0] in names}


def _overridden_edits(earlier: Setup, new: Setup) -> list[str]:
    assert earlier.file
    assert new.file
    before = {name: node.value for name, node in earlier.file.entries.items()}
    edited = (name for name, node in new.file.entries.items() if node.value != before.get(name))
    return [name for name in edited if new.origin(name) != "file"]
