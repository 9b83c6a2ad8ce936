"""Holds each request to the terms of its API key, and counts what it used."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from outrider_proxy.auth.usage import DAY_SECONDS, UsageCounter
from outrider_proxy.catalog.lookup import ModelLookup
from outrider_proxy.errors import ApiError
from outrider_proxy.fleet.models import Model
from outrider_proxy.http.access import API_KEY, CLIENT, IS_ADMIN
from outrider_proxy.http.middleware import TRACE, Trace
from outrider_proxy.routing.caller import CALLER, Caller, caller
from outrider_proxy.store.state import ApiKey, Usage

# The codes with which a key's own limits refuse a request.
LIMIT_CODES = ("too_many_requests", "rate_limit_exceeded", "insufficient_quota")


class AllowedModels(ModelLookup):
    """All that clients see of the catalog. A model that a key may not use does not exist for it."""

    def __init__(self, catalog: ModelLookup) -> None:
        self._catalog = catalog

    @property
    def models(self) -> Mapping[str, Model]:
        allowed = caller().terms.models
        if allowed is None:
            return self._catalog.models
        return {model.name: model for model in map(self._catalog.find, allowed) if model}


class KeyLimits:
    def __init__(self, book: UsageCounter) -> None:
        self._book = book
        # The requests that are waiting or running, by key id.
        self._in_hand = defaultdict[str, set[Caller]](set)

    def admit(self, key: ApiKey, own: Caller) -> None:
        """Take a request in hand until `finish`, or refuse it. A refusal uses nothing up."""
        self._check_tokens(key)
        terms, in_hand = key.terms, self._in_hand[key.id]
        if terms.max_concurrent and len(in_hand) >= terms.max_concurrent:
            what = f"requests at once, which is {terms.max_concurrent}. Retry when one has ended"
            raise _over(key, "too_many_requests", what, "--max-concurrent", 1)
        if (rate := terms.requests_per_minute) and (wait := self._book.arrive(key.id, rate)):
            what = f"requests a minute, which is {rate:,}. Retry in {wait} s"
            raise _over(key, "rate_limit_exceeded", what, "--requests-per-minute", wait)
        in_hand.add(own)
        # Otherwise a key with one token left could have a whole queue of requests answered.
        own.before_work = partial(self._check_tokens, key)

    def finish(self, key_id: str, own: Caller, trace: Trace) -> None:
        """Count what the client was told, or what had been made of an answer that broke off."""
        self._in_hand[key_id].discard(own)
        if not self._in_hand[key_id]:
            del self._in_hand[key_id]
        if trace.prompt_tokens is None and (own.prompt_tokens or own.completion_tokens):
            trace.prompt_tokens, trace.completion_tokens = own.prompt_tokens, own.completion_tokens
        if trace.model:
            tokens = trace.prompt_tokens or 0, trace.completion_tokens or 0
            used = Usage(1, *tokens, self._book.clock())
            self._book.add(key_id, trace.model, used, has_quota=bool(own.terms.tokens_per_day))

    def _check_tokens(self, key: ApiKey) -> None:
        if not (limit := key.terms.tokens_per_day):
            return
        running = (e.prompt_tokens + e.completion_tokens for e in self._in_hand.get(key.id, ()))
        if self._book.tokens_today(key.id) + sum(running) >= limit:
            wait = math.ceil(DAY_SECONDS - self._book.clock() % DAY_SECONDS)
            hours, minutes = divmod(math.ceil(wait / 60), 60)
            what = (
                f"tokens a day, which is {limit:,}. Retry at 00:00 UTC, in {hours} h {minutes} min"
            )
            raise _over(key, "insufficient_quota", what, "--tokens-per-day", wait)


def install(app: web.Application, book: UsageCounter) -> None:
    """Adds the key's limits. They must come after the middleware that finds the key."""
    limits = KeyLimits(book)

    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        if key := request.get(API_KEY):
            own = Caller(key.terms, key.id, owner=f"key {key.id}")
        else:
            own = Caller(owner="admin" if IS_ADMIN in request else f"at {request.remote}")
        CALLER.set(own)
        # Ollama's clients describe each model with a POST.
        if CLIENT not in request or request.method != "POST" or request.path == "/api/show":
            return await handler(request)
        if key:
            limits.admit(key, own)
        try:
            return await handler(request)
        finally:
            limits.finish(own.key or request[CLIENT], own, request[TRACE])

    app.middlewares.append(admit)


def _over(key: ApiKey, code: str, what: str, option: str, wait: int) -> ApiError:
    message = (
        f"The key {key.name} is at its limit of {what}, or have the admin raise the limit with "
        f"`outrider key set {key.name} {option} N`."
    )
    # For a day's quota Anthropic's SDK would sleep for hours, and show nothing.
    return ApiError(429, code, message, retry_after=wait, should_retry=code != "insufficient_quota")
