"""The /admin/api routes that explain: why a model is where it is, and what a drain would cost."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from aiohttp import web

from outrider_proxy.admin.card_names import with_card_names
from outrider_proxy.catalog.catalog import Catalog
from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.cluster.replica_logs import ReplicaLogs
from outrider_proxy.control.operator_actions import OperatorActions
from outrider_proxy.control.scheduler import Scheduler
from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.http.middleware import json_response
from outrider_proxy.placement.past_tense import in_past_tense
from outrider_proxy.scheduling import drains
from outrider_proxy.scheduling.outlook import alternatives, outlook
from outrider_proxy.store.event_log import KEPT, EventLog
from outrider_proxy.timestamps import timestamp

# Each outlook costs several placements.
_MOST_OUTLOOKS = 16


@dataclass(frozen=True)
class ExplanationRoutes:
    catalog: Catalog
    cluster: Cluster
    scheduler: Scheduler
    operator: OperatorActions
    events: EventLog
    logs: ReplicaLogs

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/admin/api/models/{name:[^/]+}/placement", self._placement),
            web.get("/admin/api/hosts/{name}/drain", self._drain_preview),
        ]

    async def _placement(self, request: web.Request) -> web.Response:
        model = self.catalog.get(self.catalog.get(request.match_info["name"]).served_by)
        fleet, now = self.scheduler.fleet(), time.time()
        replicas, placed = fleet.replicas_by_model.get(model.name, []), self._placed_at(model)
        described = []
        for number, each in enumerate(replicas):
            reason = with_card_names(in_past_tense(each.spec.reason), fleet.hosts, each.host)
            is_weighed = number < _MOST_OUTLOOKS
            described.append(
                {
                    "id": each.id,
                    "placed_at": timestamp(placed[each.id]) if each.id in placed else None,
                    "reason": reason,
                    "outlook": self._outlook(model, each, fleet, now) if is_weighed else None,
                    "awaited_by": [
                        wait.model
                        for wait in self.scheduler.waits.values()
                        if each.id in wait.holders
                    ],
                }
            )
            await asyncio.sleep(0)
        own = (each for each in replicas if each.is_ready and not each.spec.attached)
        own = (each for each in own if each.spec.model_digest == model.digest)
        slowest = min(own, key=lambda each: each.status.tokens_per_second or 0, default=None)
        return json_response(
            {
                "replicas": described,
                "compared_with": slowest and slowest.id,
                "alternatives": alternatives(model, slowest, fleet, now) if slowest else [],
            }
        )

    def _placed_at(self, model: Model) -> dict[str, float]:
        """By replica id. Where its event has been dropped, its engine's start stands in."""
        started = {each.id: each.started for each in self.logs.about(model.name)}
        placings = (each for each in self.events.latest(KEPT) if each.kind == "replica_placed")
        return started | {str(each.evidence.get("replica")): each.time for each in placings}

    def _outlook(self, model: Model, replica: Replica, fleet: Fleet, now: float) -> object:
        found = outlook(model, replica, fleet, self.cluster.policy, now)
        return found and {
            "kind": found.kind,
            "text": with_card_names(found.text, fleet.hosts, replica.host),
            "not_before": found.not_before and timestamp(found.not_before),
        }

    async def _drain_preview(self, request: web.Request) -> web.Response:
        host = self.operator.host(request.match_info["name"]).name
        fleet, now = self.scheduler.fleet(), time.time()
        stranded = []
        for name, model in sorted(fleet.models.items()):
            # A model whose header makes no sense is served nowhere as it is.
            with contextlib.suppress(ValueError):
                stranded += [name] if drains.depends_on(model, host, fleet, now) else []
            await asyncio.sleep(0)
        return json_response({"only_host_of": stranded})
