"""HTTP to one attached server. Its key is sent to that URL alone, and is masked in every error."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import aiohttp
import msgspec

from outrider_agent.engines.adapter import EngineError, UnexplainedError
from outrider_agent.engines.llama_cpp.client import NoRouteError, read_all
from outrider_agent.engines.masking import mask
from outrider_agent.settings import Attach
from outrider_protos.v1.relay_pb2 import CAUSE_GRAMMAR, CAUSE_UNKNOWN

T = TypeVar("T")
Json = dict[str, Any]

QUICK = aiohttp.ClientTimeout(total=5)
# A load, or a long prompt behind other people's requests, may be silent for minutes.
_PATIENT = aiohttp.ClientTimeout(total=None, connect=5, sock_read=1800)
_LONGEST_MESSAGE, _LONGEST_KEY = 500, 8192
_TOO_LONG = re.compile(
    r"exceed\w* (the )?(available |maximum )?context|maximum (context|model) length"
    r"|context length is only|longer than the model's context|too large to process"
    r"|greater than max_model_len",
    re.I,
)
_ABOUT_GRAMMAR = re.compile(r"grammar|schema", re.I)


class UnsupportedError(EngineError):
    """This server cannot serve a request that another replica may."""

    def __init__(self, what: str, remedy: str = "Leave that out.") -> None:
        super().__init__(400, "unsupported", f"This model's attached server {what}. {remedy}")


class ServerError(EngineError):
    """The server cannot be used now. `cause_and_remedy` is for the operator alone."""

    def __init__(self, cause_and_remedy: str, code: str = "engine_unreachable") -> None:
        super().__init__(502, code, "The attached server failed. `outrider status` says how.")
        self.cause_and_remedy = cause_and_remedy


class UnloadedError(ServerError):
    """The server has unloaded the model, or loaded it otherwise, as it may."""

    def __init__(self) -> None:
        super().__init__("It has unloaded the model.")


class ServerClient:
    def __init__(self, attach: Attach) -> None:
        self.url = attach.url
        self._key_file = attach.key_file
        self._key = ""
        # llama-server drops a kept-alive connection after a stream, so none is reused.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True, limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding",),
        )

    async def close(self) -> None:
        await self._session.close()

    async def read_key(self) -> None:
        """Reads the key anew, so that a changed one needs no restart."""
        if (file := self._key_file) is None:
            return
        try:
            key = (await asyncio.to_thread(file.read_text, "utf-8-sig", "replace")).strip()
        except OSError as error:
            raise ServerError(f"Its key file {file} cannot be read: {error.strerror}.") from None
        if not (key.isascii() and key.isprintable() and 0 < len(key) <= _LONGEST_KEY):
            raise ServerError(f"Its key file {file} must hold the key alone, on one line.")
        self._key = key

    async def get(self, path: str, kind: type[T], query: Mapping[str, str] | None = None) -> T:
        async with self.open(path, None, QUICK, query) as reply:
            return msgspec.json.decode(await read_all(reply.content.readany), type=kind)

    async def text(self, path: str, query: Mapping[str, str] | None = None) -> bytes:
        async with self.open(path, None, QUICK, query) as reply:
            return await read_all(reply.content.readany)

    async def post(
        self, path: str, body: Json, kind: type[T], limit: aiohttp.ClientTimeout = _PATIENT
    ) -> T:
        async with self.open(path, body, limit) as reply:
            return msgspec.json.decode(await read_all(reply.content.readany), type=kind)

    @contextlib.asynccontextmanager
    async def open(
        self,
        path: str,
        body: Json | None,
        limit: aiohttp.ClientTimeout = _PATIENT,
        query: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A reply with status 200. Leaving the block hangs up, which stops the server's work."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        data = body and aiohttp.BytesPayload(
            msgspec.json.encode(body), content_type="application/json"
        )
        try:
            async with self._session.request(
                "POST" if body else "GET",
                self.url + path,
                params=query,
                data=data,
                headers=headers,
                timeout=limit,
                allow_redirects=False,
            ) as reply:
                await self._check(path, reply)
                yield reply
        except aiohttp.ClientSSLError as error:
            why = "Check that it speaks HTTPS, and name its authority in SSL_CERT_FILE."
            raise ServerError(f"TLS fails ({self.quoted(error.strerror)}). {why}") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise ServerError("It takes no connections. Start it, or correct the URL.") from None
        except TimeoutError:
            raise ServerError("It has stopped answering. Restart it.", "engine_frozen") from None
        except aiohttp.ClientError:
            raise ServerError("It broke off a reply. See its log.", "engine_lost") from None
        except (ValueError, RecursionError) as error:
            what = f"Its reply to {path} is not that of an inference server"
            message = f"{what} ({self.quoted(error)}). Correct the URL."
            raise ServerError(message, "engine_error") from None

    def failure(self, status: int, said: object) -> EngineError:
        """The error for what the server said, in a reply or in the middle of a stream."""
        while isinstance(said, dict):
            said = said.get("error") or said.get("message") or said.get("detail")
        message = self.quoted(said or "it gave no reason")
        if _TOO_LONG.search(message):
            # OpenAI's wording: coding agents match on it to know that they should compact.
            too_long = "This model's maximum context length is too small for your messages."
            advice = f"Shorten them. The server said: {message}"
            return EngineError(400, "context_length_exceeded", f"{too_long} {advice}")
        if status in (408, 429, 502, 503, 504):
            return ServerError(f"It is not ready (status {status}: {message}).", "engine_error")
        if status in (404, 405):
            return NoRouteError(400, "unsupported", f"The attached server lacks this: {message}")
        if status < 500 or status == 501:
            cause = CAUSE_GRAMMAR if _ABOUT_GRAMMAR.search(message) else CAUSE_UNKNOWN
            return EngineError(400, "invalid_request", f"The engine refused this: {message}", cause)
        return UnexplainedError(message)

    def quoted(self, said: object) -> str:
        """The server's own words as one short line, without its key."""
        text = mask(str(said), [self._key] if self._key else [])[:_LONGEST_MESSAGE]
        return "".join(each if each.isprintable() else " " for each in text).strip()

    async def _check(self, path: str, reply: aiohttp.ClientResponse) -> None:
        status, is_page = reply.status, reply.content_type == "text/html"
        if status == 401 or (status == 403 and (self._key or reply.content_length)):
            if self._key:
                raise ServerError(f"It refuses the key in {self._key_file}. Correct that file.")
            raise ServerError("It wants a key. Put that in a file, named by --attach-key-file.")
        if status == 403:
            raise ServerError("It refuses this name for it (status 403). Attach it by its address.")
        if 300 <= status < 400:
            raise ServerError(f"It redirects {path} (status {status}). Attach the final URL.")
        if is_page and status not in (404, 405):
            raise ServerError(
                f"It answers {path} with an HTML page (status {status}). Check that the URL is "
                "the API's own, and any web server in front of it.",
                "engine_error",
            )
        if status != 200:
            said = (
                "an HTML page"
                if is_page
                else (await read_all(reply.content.readany)).decode(errors="replace")
            )
            with contextlib.suppress(ValueError):
                said = msgspec.json.decode(said)
            raise self.failure(status, said)
