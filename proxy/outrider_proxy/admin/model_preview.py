"""The /admin/api routes that show a model's own settings, and what other ones would lead to."""

import time
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from msgspec import structs

from outrider_proxy.admin.gpu_memory import without_replicas
from outrider_proxy.catalog.catalog import Catalog
from outrider_proxy.catalog.validation import parse_settings
from outrider_proxy.control.scheduler import Scheduler
from outrider_proxy.errors import ApiError
from outrider_proxy.fleet.models import Model, ModelSettings, ModelSpec
from outrider_proxy.fleet.urls import without_secrets
from outrider_proxy.http.body import read_json
from outrider_proxy.http.middleware import json_response
from outrider_proxy.placement.plan import plan

_REMEMBERED_SECONDS = 120


@dataclass(frozen=True)
class PreviewRoutes:
    catalog: Catalog
    scheduler: Scheduler
    # The last source that was read, and when: a form asks again after each edit.
    _last: dict[str, tuple[float, ModelSpec]] = field(default_factory=dict)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/admin/api/preview", self._new),
            web.post("/admin/api/models/{name:[^/]+}/preview", self._changed),
            web.get("/admin/api/models/{name:[^/]+}/settings", self._settings),
        ]

    async def _settings(self, request: web.Request) -> web.Response:
        """The settings as they were given, and what a base or the registry puts under them."""
        spec = self.catalog.spec(request.match_info["name"])
        own, base = spec.settings, self.catalog.find(spec.settings.base or "")
        under = base.settings if base and own.inherit else spec.preset
        inherited = {k: getattr(under, k) for k in ("system", "defaults", "context") if under}
        return json_response({"settings": _public(own), "inherited": inherited})

    async def _new(self, request: web.Request) -> web.Response:
        given = await read_json(request, dict[str, Any])
        name = str(given.pop("name", ""))
        return await self._preview(ModelSpec(name, parse_settings(given)), given, None)

    async def _changed(self, request: web.Request) -> web.Response:
        changes = await read_json(request, dict[str, Any])
        known = self.catalog.get(request.match_info["name"])
        return await self._preview(self.catalog.with_changes(known.name, changes), changes, known)

    async def _preview(
        self, spec: ModelSpec, typed: dict[str, Any], known: Model | None
    ) -> web.Response:
        """Refuses what saving would refuse, and stores nothing."""
        catalog, settings = self.catalog, spec.settings
        catalog.refuse_mistyped_host(typed)
        if known is None or self.catalog.spec(known.name).settings.sources != settings.sources:
            unread = structs.replace(spec, manifest=None, header=None, preset=None, files_id="")
            catalog.tried(unread, typed, is_new=known is None)
            spec = await self._inspected(unread)
        model = catalog.tried(spec, typed, is_new=known is None)
        fleet = self.scheduler.fleet()
        running = fleet.replicas_by_model.get(model.name, ())
        is_replaced = known is not None and known.digest != model.digest
        has_plan = model.header and settings.base is None and not settings.is_attached
        try:
            found = has_plan and plan(model, without_replicas(fleet, model.name), time.time())
        except ValueError as error:
            raise ApiError(
                422, "bad_source", f"{error} Use another file.", param="source"
            ) from error
        files = model.manifest.files if model.manifest else ()
        return json_response(
            {
                "plan": found or None,
                "replaced": sum(each.wanted for each in running) if is_replaced else 0,
                "kept": model.settings.replicas,
                "most": model.settings.most_replicas,
                "file_bytes": sum(each.size for each in files),
                "warnings": catalog.warnings(spec),
            }
        )

    async def _inspected(self, spec: ModelSpec) -> ModelSpec:
        if spec.settings.base is not None or spec.settings.is_attached:
            return await self.catalog.inspected(spec)
        sources = spec.settings.sources
        when, found = self._last.get(sources, (0, spec))
        if found.header is None or time.monotonic() - when > _REMEMBERED_SECONDS:
            found = await self.catalog.inspected(spec)
            self._last.clear()
            self._last[sources] = time.monotonic(), found
        return structs.replace(found, name=spec.name, settings=spec.settings)


def _public(settings: ModelSettings) -> dict[str, object]:
    shown = structs.asdict(settings)
    for name in ("source", "projector", "draft"):
        if shown.get(name):
            shown[name] = without_secrets(shown[name])
    return shown | {"adapters": [without_secrets(each) for each in settings.adapters]}
