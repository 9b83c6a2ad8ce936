"""The /admin/api routes."""

import time
from dataclasses import dataclass
from typing import Any, cast

import msgspec
from aiohttp import web
from msgspec import structs

from outrider_proxy.admin.available_models import available_routes
from outrider_proxy.admin.model_preview import PreviewRoutes
from outrider_proxy.admin.proxies import ProxyStatus
from outrider_proxy.admin.recent_requests import RecentRequests
from outrider_proxy.admin.static_files import static_routes
from outrider_proxy.admin.status import describe_fleet, describe_model
from outrider_proxy.catalog.attached import refuse_plan
from outrider_proxy.catalog.catalog import Catalog
from outrider_proxy.catalog.config_files import Declarations
from outrider_proxy.catalog.validation import parse_settings
from outrider_proxy.control.off_loop import work_out
from outrider_proxy.control.operator_actions import OperatorActions
from outrider_proxy.control.scheduler import Scheduler
from outrider_proxy.errors import ApiError, invalid
from outrider_proxy.fleet.header import ModelHeader
from outrider_proxy.fleet.models import Model, ModelSpec
from outrider_proxy.http.body import read_json
from outrider_proxy.http.middleware import json_response
from outrider_proxy.placement.plan import plan
from outrider_proxy.store.event_log import EventLog

_EVENTS_SHOWN = 200


@dataclass(frozen=True)
class AdminRoutes:
    catalog: Catalog
    declarations: Declarations
    operator: OperatorActions
    scheduler: Scheduler
    events: EventLog
    recent_requests: RecentRequests
    proxies: ProxyStatus

    def routes(self) -> list[web.RouteDef]:
        return [
            *static_routes(),
            web.get("/admin/api/status", self._status),
            web.post("/admin/api/plan", self._plan),
            web.post("/admin/api/models", self._add_model),
            web.patch("/admin/api/models/{name:[^/]+}", self._change_model),
            web.delete("/admin/api/models/{name:[^/]+}", self._remove_model),
            web.post("/admin/api/models/{name:[^/]+}/update", self._update_model),
            web.post("/admin/api/models/{name:[^/]+}/release", self._release_model),
            *available_routes(self.catalog),
            *PreviewRoutes(self.catalog, self.scheduler).routes(),
            web.delete("/admin/api/hosts/{name}", self._remove_host),
            web.post("/admin/api/hosts/{name}/{verb:drain|undrain}", self._drain),
            web.delete("/admin/api/quarantines/{id}", self._lift),
            web.post("/admin/api/quarantines/{id}/accept", self._accept),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        scheduler, events = self.scheduler, self.events.latest(_EVENTS_SHOWN)
        fleet, recent_requests = scheduler.fleet(), self.recent_requests
        now, of_store = time.time(), list(self.proxies.store_problems())
        status = describe_fleet(
            fleet, scheduler.waits, events, recent_requests, now, of_store, self.catalog.models
        )
        for model in cast("list[dict[str, Any]]", status["models"]):
            model["declared_in"] = self.catalog.declared_in(model["name"])
        return json_response(status | self.proxies.describe())

    async def _plan(self, request: web.Request) -> web.Response:
        given = await read_json(request, dict[str, Any])
        header = given.pop("header", None)
        spec = ModelSpec("", parse_settings(given))
        if spec.settings.base is not None:
            raise invalid("A variant takes no memory of its own. Plan its base's source.", "source")
        refuse_plan(spec.settings)
        if header is None:
            spec = await self.catalog.resolved(spec)
        try:
            if header is not None:
                spec = structs.replace(spec, header=msgspec.convert(header, ModelHeader))
            self.catalog.check_typed(spec)
            model = Model.of(spec, None)
            for known in self.catalog.models.values():
                # What has been measured is kept under the id of its files.
                if known.settings.source == model.settings.source and _same_weights(known, model):
                    model = structs.replace(model, files_id=known.files_id)
            return json_response(await work_out(plan, model, self.scheduler.fleet(), time.time()))
        except ValueError as error:
            raise ApiError(422, "bad_source", f"{error} Use another file.") from error

    async def _add_model(self, request: web.Request) -> web.Response:
        given = await read_json(request, dict[str, Any])
        name = given.pop("name", None)
        if not isinstance(name, str):
            raise invalid("A model needs a `name`.", "name")
        self.catalog.refuse_mistyped_host(given)
        return self._model(await self.catalog.add(name, parse_settings(given)), 201)

    async def _change_model(self, request: web.Request) -> web.Response:
        changes = await read_json(request, dict[str, Any])
        self.catalog.refuse_mistyped_host(changes)
        return self._model(await self.catalog.change(request.match_info["name"], changes))

    async def _update_model(self, request: web.Request) -> web.Response:
        return self._model(await self.catalog.update(request.match_info["name"]))

    async def _release_model(self, request: web.Request) -> web.Response:
        await self.declarations.release(request.match_info["name"])
        return json_response({})

    async def _remove_model(self, request: web.Request) -> web.Response:
        await self.catalog.remove(request.match_info["name"])
        return json_response({})

    async def _remove_host(self, request: web.Request) -> web.Response:
        await self.operator.remove_host(request.match_info["name"])
        return json_response({})

    async def _drain(self, request: web.Request) -> web.Response:
        asked = request.match_info
        await self.operator.drain(asked["name"], draining=asked["verb"] == "drain")
        return json_response({})

    async def _lift(self, request: web.Request) -> web.Response:
        await self.operator.lift_quarantine(request.match_info["id"])
        return json_response({})

    async def _accept(self, request: web.Request) -> web.Response:
        await self.operator.accept_speed(request.match_info["id"])
        return json_response({})

    def _model(self, model: Model, status: int = 200) -> web.Response:
        fleet = self.scheduler.fleet()
        described = describe_model(fleet, model, {}, self.recent_requests)
        return json_response(described | {"warnings": self.catalog.warnings(model)}, status)


def _same_weights(one: Model, other: Model) -> bool:
    """Compare two headers but for their templates, which a stored one may lack."""
    first, second = (
        each.header and (each.header.values, each.header.tensors) for each in (one, other)
    )
    return first == second
