"""What every dialect needs of the proxy: models by their public names, and their engines."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from aiohttp import web

from outrider_protos.v1 import relay_pb2 as pb
from outrider_proxy.api.fan_out import Delivery
from outrider_proxy.api.key_limits import AllowedModels
from outrider_proxy.catalog.lookup import LONGEST_NAME, plain_name
from outrider_proxy.errors import ApiError, invalid
from outrider_proxy.fleet.header import ModelHeader
from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.offers import served_context
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.http.middleware import TRACE, Trace
from outrider_proxy.placement.sizing import choose_context, pooling_of
from outrider_proxy.routing.job import Job
from outrider_proxy.routing.router import Router

T = TypeVar("T")

LATEST = ":latest"


@dataclass(frozen=True)
class Gateway:
    catalog: AllowedModels
    router: Router
    fleet: Callable[[], Fleet]
    keep_alive_seconds: float
    # With the chat template, which a stored header may lack.
    full_header: Callable[[Model], Awaitable[ModelHeader | None]]

    def offered(self) -> dict[str, Model]:
        """The models, without the copies of `outrider bench`, which answer only to their names."""
        return {name: model for name, model in self.catalog.models.items() if not model.bench}

    def listed(self) -> dict[str, Model]:
        return {
            name: model
            for model in self.offered().values()
            for name in (model.name, *model.settings.aliases)
            if name == model.name or not name.endswith("*")
        }

    def distinct(self) -> dict[str, Model]:
        """The models, without the variants of one that is among them."""
        models = self.offered()
        return {name: model for name, model in models.items() if model.base not in models}

    def spelling(self, name: str) -> str | None:
        """The listed name that this one is, but for its case or for Ollama's default parts."""
        listed = self.listed()
        if name in listed:
            return name
        plain = {plain_name(each): each for each in listed}
        twin = name.removesuffix(LATEST) if name.endswith(LATEST) else name + LATEST
        return twin if twin in listed else plain.get(plain_name(name))

    def model(self, request: web.Request, name: str) -> Model:
        model = self.catalog.find(name) or self._by_another_spelling(name)
        request[TRACE].model = model.name
        return model

    def generator(self, request: web.Request, name: str) -> Model:
        model = self.model(request, name)
        if pooling_of(model):
            _refuse_reranker(model)
            raise invalid(f"{model.name} only makes embeddings. Call /v1/embeddings.", "model")
        return model

    def embedder(self, request: web.Request, name: str) -> Model:
        model = self.model(request, name)
        _refuse_reranker(model)
        if model.header and not pooling_of(model):
            raise invalid(
                f"{model.name} generates text. Use an embedding model, or add this source under "
                "another name with `outrider model add NAME SOURCE --pooling mean`.",
                "model",
            )
        return model

    def reranker(self, request: web.Request, name: str) -> Model:
        model = self.model(request, name)
        if model.header and pooling_of(model) != "rank":
            raise invalid(
                f"{model.name} cannot rerank. Use a model made for it, such as bge-reranker-v2-m3.",
                "model",
            )
        return model

    def context(self, model: Model) -> int | None:
        """The context that is served, or that a load would choose now."""
        if model.context is None and model.settings.is_attached:
            return served_context(model.settings, self.fleet().hosts)
        if model.context is None and model.header:
            fleet = self.fleet()
            if any(host.state == "healthy" for host in fleet.hosts.values()):
                with contextlib.suppress(ValueError):
                    return choose_context(
                        fleet.models.get(model.served_by, model), fleet, time.time()
                    )
        return model.context

    async def load(self, model: Model) -> Model:
        """Has a model loaded, and returns it anew, since the load may settle its context."""
        fleet, dispatcher = self.fleet(), self.router.dispatcher
        replicas = fleet.replicas_by_model.get(model.served_by, ())
        if not any(each.is_ready and fleet.is_busy(each) for each in replicas):
            dispatcher.release(await dispatcher.acquire(model.served_by))
        return self.catalog.get(model.name)

    async def ask(
        self,
        trace: Trace,
        model: Model,
        endpoint: pb.Endpoint.ValueType,
        body: Mapping[str, object],
        kind: type[T],
        *,
        raw_vectors: bool = False,
    ) -> T:
        """Runs a job whose answer is one JSON document."""
        delivery = Delivery(trace)
        job = Job(model.name, endpoint, body, trace.id, whole=True, raw_vectors=raw_vectors)
        await self.router.run(job, delivery)
        try:
            return msgspec.json.decode(delivery.kept, type=kind)
        except msgspec.DecodeError as error:
            raise ApiError(502, "engine_error", f"The engine sent nonsense: {error}") from error
        finally:
            delivery.discard()

    def _by_another_spelling(self, name: str) -> Model:
        if len(name) > LONGEST_NAME:
            # Every event of a reply repeats the name, so no pattern may match an endless one.
            return self.catalog.get(name)
        if spelt := self.spelling(name):
            return self.catalog.get(spelt)
        return self._by_pattern(name) or self.catalog.get(name)

    def _by_pattern(self, name: str) -> Model | None:
        """Finds a model by an alias that ends in *. The longest that fits the name wins."""
        matches = {
            alias: model
            for model in self.catalog.models.values()
            for alias in model.settings.aliases
            if alias.endswith("*") and name.startswith(alias[:-1])
        }
        return matches[max(matches, key=len)] if matches else None


def _refuse_reranker(model: Model) -> None:
    if pooling_of(model) == "rank":
        raise invalid(f"{model.name} only scores documents. Call /v1/rerank.", "model")
