"""The route behind `outrider bench`. The copies of a model last as long as its reply is open."""

from dataclasses import dataclass

from aiohttp import web

from outrider_proxy.admin.json_lines import JsonLines, json_line
from outrider_proxy.api.gateway import Gateway
from outrider_proxy.catalog.bench_copies import BenchCopies
from outrider_proxy.errors import ApiError, invalid
from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.urls import without_secrets
from outrider_proxy.http.streaming import EventStream
from outrider_proxy.placement.sizing import pooling_of

# The longest prompt of the benchmark, with its answer.
_LEAST_CONTEXT = 512


@dataclass(frozen=True)
class BenchRoutes:
    gateway: Gateway
    copies: BenchCopies

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/admin/api/models/{name:[^/]+}/bench", self._hold)]

    async def _hold(self, request: web.Request) -> web.StreamResponse:
        catalog, stream = self.gateway.catalog, EventStream(request, JsonLines())
        model = catalog.get(catalog.get(request.match_info["name"]).served_by)
        if model.settings.is_attached:
            raise invalid(f"{model.name} is on attached servers, which keep their own settings.")
        if pooling_of(model):
            raise invalid(f"{model.name} makes no tokens, so there is no speculation to measure.")

        async def work() -> None:
            loaded = await self.gateway.load(model)
            replica = self._replica(loaded)
            async with self.copies.of(loaded, replica) as copies:
                named = {
                    without_secrets(each.settings.draft or "none"): each.name for each in copies
                }
                held = {
                    "model": loaded.name,
                    "draft": without_secrets(loaded.settings.draft or "none"),
                    "host": replica.host,
                    "where": replica.where,
                    "tokens_per_second": replica.status.tokens_per_second,
                    "in_turn": any(each.bench and each.bench.borrows for each in copies),
                    "copies": named,
                }
                await stream.write(json_line(held))
                await self.copies.hold(loaded, copies)

        return await stream.carry(work(), self.gateway.keep_alive_seconds)

    def _replica(self, model: Model) -> Replica:
        """The replica whose place is measured: the quickest."""
        replicas = self.gateway.fleet().replicas_by_model.get(model.name, ())
        ready = [
            each for each in replicas if each.is_ready and each.wanted and not each.spec.attached
        ]
        if not ready:
            message = f"{model.name} has no ready engine of Outrider's. See `outrider status`."
            raise ApiError(409, "model_not_loaded", message)
        replica = max(ready, key=lambda each: each.status.tokens_per_second or 0)
        if replica.spec.config.context < _LEAST_CONTEXT:
            raise invalid(f"The benchmark needs a --context of at least {_LEAST_CONTEXT}.")
        return replica
