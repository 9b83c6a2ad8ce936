"""The /admin/api routes that the page needs beyond those of the commands."""

import math
import time
from dataclasses import dataclass

from aiohttp import web

from outrider_proxy.addresses import is_loopback
from outrider_proxy.admin.gpu_memory import without_replicas
from outrider_proxy.admin.join_command import join_command, reachable
from outrider_proxy.admin.recent_requests import RecentRequests
from outrider_proxy.admin.speed_history import SpeedHistory
from outrider_proxy.auth.credentials import Credentials
from outrider_proxy.auth.sessions import CODE_SECONDS, SESSION_SECONDS, SignIn
from outrider_proxy.catalog.attached import refuse_plan
from outrider_proxy.catalog.catalog import Catalog
from outrider_proxy.control.off_loop import work_out
from outrider_proxy.control.scheduler import Scheduler
from outrider_proxy.errors import ApiError, invalid
from outrider_proxy.http.access import SIGN_IN_CODES, SIGN_IN_SESSIONS
from outrider_proxy.http.middleware import json_response
from outrider_proxy.placement.plan import plan


@dataclass(frozen=True)
class PageRoutes:
    sign_in: SignIn
    credentials: Credentials
    catalog: Catalog
    scheduler: Scheduler
    history: SpeedHistory
    recent_requests: RecentRequests
    agent_host: str
    agent_port: int

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(SIGN_IN_CODES, self._new_code),
            web.post(SIGN_IN_SESSIONS, self._new_session),
            web.post("/admin/api/sign-out", self._sign_out),
            web.get("/admin/api/join", self._join),
            web.get("/admin/api/history", self._history),
            web.get("/admin/api/requests", self._requests),
            web.get("/admin/api/models/{name:[^/]+}/plan", self._plan),
            web.post("/admin/api/models/{name:[^/]+}/load", self._load),
            web.post("/admin/api/models/{name:[^/]+}/unload", self._unload),
        ]

    async def _new_code(self, request: web.Request) -> web.Response:
        code = self.sign_in.new_code()
        return json_response({"code": code, "expires_in_seconds": CODE_SECONDS}, 201)

    async def _new_session(self, request: web.Request) -> web.Response:
        token = self.sign_in.new_session()
        return json_response({"token": token, "expires_in_seconds": SESSION_SECONDS}, 201)

    async def _sign_out(self, request: web.Request) -> web.Response:
        token = request.headers.get("Authorization", "").partition(" ")[2].strip()
        if not self.sign_in.is_session(token):
            raise invalid(
                "Send the session to end as `Authorization: Bearer TOKEN`. To end all of them, run "
                "`outrider rotate admin-key`."
            )
        await self.sign_in.end_session(token)
        return json_response({})

    async def _join(self, request: web.Request) -> web.Response:
        token = self.credentials.join_token.encode()
        return json_response(
            {
                "command": join_command(self.agent_host, self.agent_port, token),
                "local_only": is_loopback(reachable(self.agent_host)),
            }
        )

    async def _history(self, request: web.Request) -> web.Response:
        try:
            since = float(request.query.get("since", 0))
        except ValueError:
            since = math.nan
        if not math.isfinite(since):
            raise invalid("`since` must be a number: the `now` of an earlier reply.", "since")
        return json_response(self.history.document(since))

    async def _requests(self, request: web.Request) -> web.Response:
        return json_response({"requests": self.recent_requests.latest()})

    async def _plan(self, request: web.Request) -> web.Response:
        model = self.catalog.get(self.catalog.get(request.match_info["name"]).served_by)
        refuse_plan(model.settings)
        if model.header is None:
            message = f"No host has read the source of {model.name} yet. See `outrider status`."
            raise ApiError(409, "not_inspected", message)
        fleet = without_replicas(self.scheduler.fleet(), model.name)
        return json_response(await work_out(plan, model, fleet, time.time()))

    async def _load(self, request: web.Request) -> web.Response:
        model = self.catalog.get(request.match_info["name"])
        if model.suspended_replicas:
            await self.catalog.resume(model.name)
        elif not model.settings.replicas:
            await self.catalog.change(model.served_by, {"replicas": 1})
        return json_response({})

    async def _unload(self, request: web.Request) -> web.Response:
        await self.catalog.unload(request.match_info["name"])
        return json_response({})
