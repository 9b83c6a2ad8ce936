"""What surrounds every HTTP request: its id, the access check, errors and the log line."""

import asyncio
import random
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from outrider_protos.runtime import REQUEST_ID
from outrider_proxy.errors import ApiError
from outrider_proxy.http.access import CLIENT, Access
from outrider_proxy.http.error_shapes import error_body
from outrider_proxy.store.base import ConflictError, StoreError

# nginx's status for a client that left.
CLIENT_LEFT = 499
_PLAIN_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")

log = structlog.get_logger()


@dataclass
class Trace:
    """What is known about one request. Never its text."""

    id: str
    # On the monotonic clock.
    began: float = field(default_factory=time.monotonic)
    # The name of the client's key.
    key: str | None = None
    model: str | None = None
    host: str | None = None
    # The host of each attempt after the first.
    resumed_on: tuple[str, ...] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    # From the request's arrival to an engine's first output, with any wait for a slot or a load.
    first_token_seconds: float | None = None
    # A stream that fails after its headers has an error, and the status 200.
    error: str | None = None
    # What was left out of a request that was served all the same.
    warning: str | None = None
    # These three are set when it ends. The route is the pattern that matched, if any did.
    route: str | None = None
    status: int = CLIENT_LEFT
    seconds: float = 0


TRACE = web.RequestKey("trace", Trace)
Listener = Callable[[Trace], None]


def install(app: web.Application, access: Access, listeners: Sequence[Listener]) -> None:
    """Install the middleware. The listeners hear of every ended request, and must be quick."""
    ended: list[web.Request] = []

    def report_ended() -> None:
        """Log and report all of one loop turn's requests, after their replies have gone out."""
        requests, ended[:] = ended[:], ()
        for request in requests:
            _log(request, request[TRACE])
        for listener in listeners:
            for request in requests:
                listener(request[TRACE])

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("X-Request-Id")
        trace = request[TRACE] = Trace(given if given and _PLAIN_ID.fullmatch(given) else new_id())
        # Each request has a task, and so a context, of its own.
        REQUEST_ID.set(trace.id)
        try:
            try:
                access.check(request)
                response = await handler(request)
            except Exception as error:
                response = _error_response(as_api_error(error, request), request)
            trace.status = response.status
            return response
        finally:
            resource = request.match_info.route.resource
            trace.route = resource.canonical if resource else None
            trace.key = request.get(CLIENT)
            trace.seconds = time.monotonic() - trace.began
            if not ended:
                asyncio.get_running_loop().call_soon(report_ended)
            ended.append(request)

    app.middlewares.append(middleware)
    app.on_response_prepare.append(_add_headers)


def new_id() -> str:
    """A request id that is unique, but no secret."""
    return random.randbytes(12).hex()


def json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


def as_api_error(error: Exception, request: web.Request) -> ApiError:
    if isinstance(error, ConnectionError):
        raise asyncio.CancelledError from error
    if isinstance(error, ApiError):
        known = error
    elif isinstance(error, ConflictError):
        known = ApiError(409, "store_conflict", str(error))
    elif isinstance(error, StoreError):
        known = ApiError(507, "store_failed", str(error))
    elif isinstance(error, web.HTTPException):
        asked = f"{request.method} {request.path[:200]}"
        message = f"{error.reason}: {asked}. Only OpenAI clients need a base URL that ends in /v1."
        known = ApiError(error.status, "unknown_route", message)
    else:
        log.error("request failed", exc_info=error)
        known = ApiError(500, "internal_error", "The proxy failed. Its log has the details.")
    request[TRACE].error = known.code
    return known


def _error_response(error: ApiError, request: web.Request) -> web.Response:
    response = json_response(error_body(error, request), error.status)
    if error.retry_after is not None:
        response.headers["Retry-After"] = str(error.retry_after)
    if not error.should_retry:
        response.headers["X-Should-Retry"] = "false"
    return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if trace := request.get(TRACE):
        response.headers["X-Request-Id"] = trace.id
        if trace.host:
            response.headers["X-Outrider-Host"] = trace.host
        if trace.warning:
            response.headers["X-Outrider-Warning"] = trace.warning


def _log(request: web.Request, trace: Trace) -> None:
    known = {
        key: round(value, 3) if isinstance(value, float) else value
        for key, value in vars(trace).items()
        if value is not None and key not in {"id", "began", "route"}
    }
    # Status pages and health checks poll.
    write = log.debug if request.method == "GET" and trace.status in (200, 304) else log.info
    write("request", path=request.raw_path.partition("?")[0][:200], request_id=trace.id, **known)
