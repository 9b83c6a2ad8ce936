"""The /admin/api routes for API keys, and for replacing the cluster's secrets."""

import time
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from msgspec import Struct, structs

from outrider_proxy.admin.usage import usage_routes
from outrider_proxy.auth.credentials import Credentials
from outrider_proxy.auth.secret_files import SecretFiles
from outrider_proxy.auth.usage import UsageCounter
from outrider_proxy.catalog.catalog import Catalog
from outrider_proxy.catalog.field_errors import converted
from outrider_proxy.errors import invalid
from outrider_proxy.http.access import Access
from outrider_proxy.http.body import read_json
from outrider_proxy.http.middleware import json_response
from outrider_proxy.store.event_log import EventLog
from outrider_proxy.store.state import ApiKey, Terms, Usage
from outrider_proxy.timestamps import timestamp


class _NewKey(Struct):
    name: str
    read_only: bool = False


@dataclass(frozen=True)
class KeyRoutes:
    credentials: Credentials
    secret_files: SecretFiles
    access: Access
    usage: UsageCounter
    catalog: Catalog
    events: EventLog

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/admin/api/keys", self._list),
            web.post("/admin/api/keys", self._add),
            web.patch("/admin/api/keys/{name}", self._change),
            web.delete("/admin/api/keys/{name}", self._remove),
            web.post("/admin/api/rotate/{secret:join-token|admin-key}", self._rotate),
            *usage_routes(self.usage),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        used = self.usage.totals()
        keys = [
            _describe(key, used[key.id], self.usage.tokens_today(key.id))
            | {"resolved_models": self._resolved(key.terms)}
            for key in self.credentials.api_keys()
        ]
        return json_response({"keys": keys})

    async def _add(self, request: web.Request) -> web.Response:
        asked = await read_json(request, _NewKey)
        given = await read_json(request, dict[str, Any])
        changes = {k: v for k, v in given.items() if k not in _NewKey.__struct_fields__}
        name, terms = asked.name, self._terms(Terms(), changes, read_only=asked.read_only)
        was_open = self.access.is_open
        key = await self.credentials.add_api_key(name, read_only=asked.read_only, terms=terms)
        self.events.record("key_added", f"API key {name} was added", read_only=asked.read_only)
        closed = was_open and not self.access.is_open
        return json_response({"name": name, "key": key, "closed_the_proxy": closed}, 201)

    async def _change(self, request: web.Request) -> web.Response:
        changes = await read_json(request, dict[str, Any])
        key = self.credentials.named_key(request.match_info["name"])
        terms = self._terms(key.terms, changes, read_only=key.read_only)
        await self.credentials.set_terms(key.name, terms, changes)
        self.events.record("key_changed", f"API key {key.name} has new terms")
        return json_response(terms)

    async def _remove(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        read_only = self.credentials.named_key(name).read_only
        await self.credentials.remove_api_key(name)
        self.events.record("key_removed", f"API key {name} was removed", read_only=read_only)
        return json_response({})

    async def _rotate(self, request: web.Request) -> web.Response:
        secret, files = request.match_info["secret"], self.secret_files
        await self.credentials.rotate("join-token" if secret == "join-token" else "admin-key")
        files.follow()
        self.events.record("secret_rotated", f"the {secret.replace('-', ' ')} was replaced")
        return json_response({"secret": files.contents()[secret]})

    def _resolved(self, terms: Terms) -> dict[str, str | None]:
        """The model that each of a key's names or aliases stands for now, if any."""
        found = {name: self.catalog.find(name) for name in terms.models or ()}
        return {name: model.name if model else None for name, model in found.items()}

    def _terms(self, before: Terms, changes: dict[str, Any], *, read_only: bool) -> Terms:
        """Apply changes to a key's terms. A null lifts a limit; an unknown field is refused."""
        if unknown := [each[:80] for each in changes if each not in Terms.__struct_fields__]:
            known = ", ".join(Terms.__struct_fields__)
            raise invalid(f"A key has no field {unknown[0]!r}. Its terms are {known}.", unknown[0])
        given = {k: v for k, v in (structs.asdict(before) | changes).items() if v is not None}
        terms = converted(given, Terms)
        if read_only and terms != Terms():
            raise invalid(
                "A read-only key calls no models. Leave out its models, limits and expiry.",
                "read_only",
            )
        if terms.manage and terms.models:
            raise invalid(
                "A key that manages models could replace those that it may not use. Give it "
                "--manage or --model, not both: --no-manage and --all-models undo them.",
                "manage",
            )
        # A model that has been removed since stops no other change.
        for name in set(terms.models or ()) - set(before.models or ()):
            self.catalog.get(name)
        return terms


def _describe(key: ApiKey, usage: Usage, tokens_today: int) -> dict[str, object]:
    return {
        "name": key.name,
        "hint": key.hint,
        "created": timestamp(key.created),
        "read_only": key.read_only,
        **structs.asdict(key.terms),
        "expired": key.terms.end <= time.time(),
        "tokens_today": tokens_today,
        "usage": {
            "requests": usage.requests,
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "last_used": timestamp(usage.last_used) if usage.last_used else None,
        },
    }
