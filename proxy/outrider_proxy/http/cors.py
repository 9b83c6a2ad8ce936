"""Lets web pages of the origins that the operator named call the client routes, and no others."""

import re
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

# Set on a request from such a page.
ALLOWED_ORIGIN = web.RequestKey("allowed_origin", str)

_CLIENT_PATHS = ("/v1/", "/api/", "/infill", "/tokenize", "/detokenize", "/health")
_ORIGIN = re.compile(r"null|[a-z][a-z0-9+.-]*://[\w.:\[\]-]*", re.ASCII)
_HEADER_NAMES = re.compile(r"[\w, -]*", re.ASCII)
_EXPOSED = "Retry-After, X-Outrider-Host, X-Outrider-Warning, X-Request-Id, X-Should-Retry"


def install(app: web.Application, origins: Collection[str]) -> None:
    """Answer CORS before the access check, since a browser sends no key with its preflight."""

    def is_allowed(origin: str) -> bool:
        names = (origin, f"{origin.partition('://')[0]}://*", "*")
        return bool(_ORIGIN.fullmatch(origin)) and any(name in origins for name in names)

    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = request.headers.get("Origin", "")
        if request.path.startswith(_CLIENT_PATHS) and is_allowed(origin):
            request[ALLOWED_ORIGIN] = origin
            if request.method == "OPTIONS":
                return _preflight(request)
        return await handler(request)

    if origins:
        app.middlewares.insert(0, admit)
        app.on_response_prepare.append(_add_headers)


def _preflight(request: web.Request) -> web.Response:
    # Each SDK release has new headers, and a wildcard would not cover Authorization.
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "GET, HEAD, POST, DELETE",
        "Access-Control-Allow-Headers": asked if _HEADER_NAMES.fullmatch(asked) else "",
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": "3600",
    }
    return web.Response(status=204, headers=headers)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if request.path.startswith(_CLIENT_PATHS):
        response.headers.add("Vary", "Origin")
    if origin := request.get(ALLOWED_ORIGIN):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = _EXPOSED
