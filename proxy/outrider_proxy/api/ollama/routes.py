"""The /api routes."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from typing import TypeVar

from aiohttp import web
from msgspec import structs

from outrider_proxy.api import fallback
from outrider_proxy.api.gateway import Gateway
from outrider_proxy.api.ignored_fields import read_request
from outrider_proxy.api.ollama import models
from outrider_proxy.api.ollama.overflow import shortened
from outrider_proxy.api.ollama.replies import LineWriter, nanoseconds
from outrider_proxy.api.ollama.requests import (
    ChatRequest,
    EmbedRequest,
    GenerateRequest,
    LegacyEmbedRequest,
    Named,
    Request,
)
from outrider_proxy.api.openai.embeddings import Shape, embed
from outrider_proxy.api.openai.requests import Chat
from outrider_proxy.api.translation import answer
from outrider_proxy.fleet.models import Model
from outrider_proxy.http.body import read_json
from outrider_proxy.http.middleware import TRACE, Trace, json_response
from outrider_proxy.http.warnings import IGNORED, note, warn
from outrider_proxy.placement.sizing import pooling_of
from outrider_proxy.routing.offload import off_loop_if_large

R = TypeVar("R", bound=Request)

# The release whose API this follows. Clients turn features on by it.
_VERSION = "0.24.0"


class OllamaRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        # By base: the name under which it was last asked for, and so is listed as loaded.
        self._asked_as: dict[str, str] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._heartbeat),
            web.get("/api/version", self._version),
            web.get("/api/tags", self._tags),
            web.get("/api/ps", self._ps),
            web.post("/api/show", self._show),
            web.post("/api/chat", self._chat),
            web.post("/api/generate", self._generate),
            web.post("/api/embed", self._embed),
            web.post("/api/embeddings", self._legacy_embed),
        ]

    async def _heartbeat(self, request: web.Request) -> web.Response:
        return web.Response(text="Outrider is running")

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": _VERSION})

    async def _tags(self, request: web.Request) -> web.Response:
        return json_response({"models": models.tags(self._gateway.listed())})

    async def _ps(self, request: web.Request) -> web.Response:
        gateway = self._gateway
        loaded = models.loaded(gateway.fleet(), gateway.offered(), self._asked_as, time.time())
        return json_response({"models": loaded})

    async def _show(self, request: web.Request) -> web.Response:
        model = await self._named(request)
        model = structs.replace(model, header=await self._gateway.full_header(model))
        return json_response(models.show(model, self._gateway.context(model)))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, await _read(request, ChatRequest))

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, await _read(request, GenerateRequest))

    async def _answer(
        self, request: web.Request, asked: ChatRequest | GenerateRequest
    ) -> web.StreamResponse:
        gateway, chat = self._gateway, await off_loop_if_large(asked.translated)
        model = (gateway.generator if chat else gateway.model)(request, asked.model)
        writer = LineWriter(asked.model, request[TRACE], is_chat=isinstance(asked, ChatRequest))
        with self._keeping(model, asked):
            if chat is None and asked.idle_seconds == 0:
                return json_response(writer.without_answer("unload"))
            if asked.num_ctx:
                _warn_of_context(request[TRACE], asked.num_ctx, gateway.context(model))
            if chat is None:
                fallback.allow(model)
                await gateway.load(model)
                return json_response(writer.without_answer("load"))
            if isinstance(asked, GenerateRequest) and asked.system and not isinstance(chat, Chat):
                warn(request[TRACE], IGNORED, ["system"])
            shorten = partial(self._shortened, request, model, asked)
            return await answer(
                gateway, request, model, chat, writer, shorten, _advice(model, asked)
            )

    async def _shortened(
        self, request: web.Request, model: Model, asked: ChatRequest | GenerateRequest
    ) -> Chat | None:
        if not isinstance(asked, ChatRequest) or asked.truncate is False:
            return None
        messages = await off_loop_if_large(lambda: list(asked.history()))
        as_chat = partial(asked.chat, tools=asked.tools)
        return await shortened(self._gateway, request, model, messages, as_chat)

    async def _embed(self, request: web.Request) -> web.Response:
        asked, trace = await _read(request, EmbedRequest), request[TRACE]
        model = self._gateway.embedder(request, asked.model)
        with self._keeping(model, asked):
            room, loaded_at = await self._room(trace, model, asked), time.monotonic()
            shape = Shape(dimensions=asked.dimensions or None)
            cut_to = None if asked.truncate is False else room
            vectors = await embed(self._gateway, trace, model, asked.texts(), shape, cut_to=cut_to)
        return json_response(
            {
                "model": asked.model,
                "embeddings": vectors,
                "total_duration": nanoseconds(time.monotonic() - trace.began),
                "load_duration": nanoseconds(loaded_at - trace.began),
                "prompt_eval_count": trace.prompt_tokens,
            }
        )

    async def _legacy_embed(self, request: web.Request) -> web.Response:
        """Answers /api/embeddings, which cuts no text, and scales only some models' vectors."""
        asked = await _read(request, LegacyEmbedRequest)
        gateway, texts = self._gateway, [asked.prompt] if asked.prompt else []
        model = gateway.embedder(request, asked.model)
        with self._keeping(model, asked):
            await self._room(request[TRACE], model, asked)
            scaled = models.scales_its_vectors(gateway.catalog.get(model.name))
            vectors = await embed(gateway, request[TRACE], model, texts, Shape(), normalised=scaled)
        return json_response({"embedding": vectors[0] if vectors else []})

    async def _room(self, trace: Trace, model: Model, asked: Request) -> int | None:
        """Loads an embedding model, and gives the length to cut texts to, if they may be cut."""
        model = await self._gateway.load(model)
        assert model.header
        # As in Ollama, no text is longer than the model was trained for.
        trained, served = model.longest_context, self._gateway.context(model)
        wanted = min(asked.num_ctx or served or trained, trained)
        if served and wanted > served:
            # A text that is cut shorter than its client expects gets a wrong vector.
            _warn_of_context(trace, wanted, served)
            return None
        # With this pooling the engine keeps a place free, as if it were to generate.
        return wanted - (wanted == served and pooling_of(model) == "last")

    async def _named(self, request: web.Request) -> Model:
        asked = await read_json(request, Named)
        return self._gateway.model(request, asked.model or asked.name)

    @contextlib.contextmanager
    def _keeping(self, model: Model, asked: Request) -> Iterator[None]:
        """Obeys `keep_alive` afterwards, when the replica that it is about exists."""
        seconds, self._asked_as[model.served_by] = asked.idle_seconds, model.name
        try:
            yield
        finally:
            if seconds is not None:
                self._gateway.router.dispatcher.keep(model.served_by, seconds)


async def _read(request: web.Request, kind: type[R]) -> R:
    """Reads a request leniently, since Ollama takes 8192.0 for a whole number."""
    return await read_request(request, kind, strict=False)


def _advice(model: Model, asked: ChatRequest | GenerateRequest) -> str:
    """Open WebUI sends thousands of tokens of tools, which its users never see."""
    count = len(asked.tools or ()) if isinstance(asked, ChatRequest) else 0
    tools = f" The request's tools ({count}) count too." if count else ""
    return f"{tools} For more context, run `outrider model set {model.served_by} --context N`."


def _warn_of_context(trace: Trace, wanted: int | None, served: int | None) -> None:
    if wanted and served and wanted > served:
        note(trace, f"num_ctx is {wanted}, but the context that is served is {served}")
