"""`outrider up`: a proxy and an agent in one process, joined over loopback like any other."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from outrider_agent.app.daemon import run_agent
from outrider_agent.link.dial import ProxyAddress
from outrider_agent.models.sources.parsing import local_path
from outrider_cli.config.reloading import Reloader
from outrider_cli.config.setup import Setup
from outrider_cli.progress import LoadProgress
from outrider_cli.welcome import Welcome, local_address
from outrider_protos.errors import OutriderError
from outrider_protos.runtime import race
from outrider_proxy.app.daemon import running_proxy
from outrider_proxy.app.services import Services
from outrider_proxy.catalog.validation import parse_settings
from outrider_proxy.fleet.speculation import kind_of
from outrider_proxy.fleet.urls import without_secrets

_POLL_SECONDS = 0.1
_FILES = ("projector", "draft")


class OneHost:
    def __init__(
        self, setup: Setup, sources: Sequence[str], model_settings: Mapping[str, object]
    ) -> None:
        self._proxy = setup.proxy
        self._reloader = Reloader(setup)
        # By the name of the model.
        self._sources = {without_secrets(each): str(local_path(each) or each) for each in sources}
        self._model_settings = dict(model_settings)
        if projector := model_settings.get("projector"):
            self._model_settings["projector"] = str(local_path(str(projector)) or projector)
        if kind_of(draft := str(model_settings.get("draft") or "")) == "model":
            self._model_settings["draft"] = str(local_path(draft) or draft)
        self._lan = setup.given["lan"]

    async def run(self, stopping: asyncio.Event) -> None:
        async with running_proxy(self._proxy) as proxy:
            services, reloader = proxy.services, self._reloader
            await reloader.attach(services)
            welcome = await Welcome.prepare(self._proxy, proxy, lan=self._lan)
            await self._retire_earlier_sources(services)
            joined, drained = asyncio.Event(), asyncio.Event()

            async def serve() -> None:
                await proxy.serve(stopping)
                drained.set()
                await asyncio.Future()

            async def bring_up() -> None:
                try:
                    await joined.wait()
                    await self._load_sources(services)
                    names = [*self._sources, *services.catalog.models]
                    # A source's model may have been removed while it loaded.
                    first = next(filter(None, map(services.catalog.find, names)), None)
                    welcome.show_for_up(first, agent.attach)
                    await asyncio.Future()
                finally:  # before the agent's link closes
                    services.reports.is_closing = True

            here = ProxyAddress(local_address(self._proxy.agent_host), proxy.agent_port)
            reloader.named_files = self._local_files(services)
            agent, changes = reloader.agent_settings(), reloader.agent_changes
            token = services.credentials.join_token
            running = run_agent(agent, [here], token, drained, joined, changes)
            await race(running, bring_up(), serve(), reloader.run())

    def _local_files(self, services: Services) -> tuple[Path, ...]:
        """Return the files that the agent may open: those named now or to an earlier `up`."""
        models = services.catalog.models.values()
        earlier = [each for m in models for each in (m.up_source, m.up_projector, m.up_draft)]
        named = [*self._sources.values(), *map(self._model_settings.get, _FILES), *earlier]
        paths = (Path(each) for each in named if isinstance(each, str))
        return tuple(path for path in paths if path.is_absolute())

    async def _retire_earlier_sources(self, services: Services) -> None:
        """Stop keeping the models of an earlier `up` loaded. They stay listed."""
        for model in list(services.catalog.models.values()):
            is_earlier = model.up_source and self._sources and model.name not in self._sources
            if is_earlier and model.settings.replicas == 1:
                await services.catalog.change(model.name, {"replicas": 0})

    async def _load_sources(self, services: Services) -> None:
        catalog = services.catalog
        for name, source in self._sources.items():
            known = catalog.find(name)
            replicas = max(1, known.settings.replicas + known.suspended_replicas if known else 0)
            settings = {**self._model_settings, "source": source, "replicas": replicas}
            if known:
                await catalog.change(name, settings, up_source=source)
            else:
                await catalog.add(name, parse_settings(settings), up_source=source)
            try:
                await _until_ready(services, catalog.get(name).name)
            except OutriderError:
                # A new model that failed is removed, or every later start would try it again.
                if not known:
                    with contextlib.suppress(OutriderError):
                        await catalog.remove(name)
                raise


async def _until_ready(services: Services, name: str) -> None:
    """Wait until the model is ready, or it is clear that it must take turns with others."""
    began = services.scheduler.rounds
    with LoadProgress(name) as progress:
        while model := services.catalog.find(name):
            replicas = [
                each
                for each in services.cluster.replicas.values()
                if each.wanted and (each.spec.model, each.spec.model_digest) == (name, model.digest)
            ]
            wait = services.scheduler.waits.get(name) if services.scheduler.rounds > began else None
            if any(each.is_ready for each in replicas) or (wait and wait.for_rivals):
                return
            if replicas:
                progress.show(replicas[0].status)
            elif wait and wait.hopeless:
                raise OutriderError(f"{name} cannot be loaded. {wait.reason}")
            await asyncio.sleep(_POLL_SECONDS)
