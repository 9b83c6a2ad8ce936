"""Serves the admin page: the files in `static`, which hold no data and so need no key."""

import hashlib
from functools import cache
from pathlib import Path

from aiohttp import web

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # Otherwise a browser looks up the host of each link in a model's answer.
    "X-DNS-Prefetch-Control": "off",
    # After an upgrade, a browser must not mix old modules with new ones.
    "Cache-Control": "no-cache",
}


def static_routes() -> list[web.RouteDef]:
    return [
        web.get("/admin", _file),
        web.get("/admin/", _without_slash),
        web.get("/admin/static/{name:.+}", _file),
    ]


async def _without_slash(request: web.Request) -> web.Response:
    """Redirect to /admin. The page's links are relative, so it works under a path prefix."""
    return web.Response(status=308, headers={"Location": "../admin"})


async def _file(request: web.Request) -> web.Response:
    name = request.match_info.get("name", "index.html")
    if name not in _files():
        raise web.HTTPNotFound
    body, tag = _files()[name]
    headers = _HEADERS | {"ETag": tag}
    if request.headers.get("If-None-Match") == tag:
        return web.Response(status=304, headers=headers)
    kind = _TYPES.get(Path(name).suffix, "text/plain")
    return web.Response(body=body, content_type=kind, charset="utf-8", headers=headers)


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Each file with its ETag. A request picks from these, and never names a path on disk."""
    paths = (path for path in _STATIC.rglob("*") if path.is_file())
    bodies = {path.relative_to(_STATIC).as_posix(): path.read_bytes() for path in paths}
    return {
        name: (body, f'"{hashlib.sha256(body).hexdigest()[:16]}"') for name, body in bodies.items()
    }
