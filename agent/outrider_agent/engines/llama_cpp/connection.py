"""HTTP to an engine's Unix socket, with one connection for each request.

The native server drops its connection after a stream, so none is kept. A general client would spend
a fifth of the agent's time on redirects, cookies and pools that an engine has no use for.
"""

import asyncio
import contextlib
import socket
from pathlib import Path

import httptools

from outrider_agent.engines.adapter import Body
from outrider_agent.engines.llama_cpp.paced_reading import next_period
from outrider_agent.engines.llama_cpp.poller import Poller

_HEAD = (
    b"%b %b HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)
_READ_BYTES = _LONGEST_HEAD = 64 * 1024
# A longer body is not copied to join its head.
_JOINED_BYTES = 64 * 1024
_CONNECT_SECONDS, _CONNECT_AGAIN_SECONDS = 30, 0.01
# A connection is ended once a whole such period has passed in silence. Behind a long prompt on a
# slow card, minutes of silence are normal.
_SILENT_SECONDS = 1800


class UnreachableError(ConnectionError):
    """The engine never had the request."""


class Connections:
    """The open connections to one engine."""

    def __init__(self, address: Path) -> None:
        self.address = str(address)
        self.loop = asyncio.get_running_loop()
        self.poller = Poller()
        self.open: set[Connection] = set()
        self.is_closed = False
        self._timer = self.loop.call_later(_SILENT_SECONDS, self._end_the_silent)

    def close(self) -> None:
        """Hangs up, with an error for whoever waits for a reply."""
        if self.is_closed:
            return
        self.is_closed = True
        self._timer.cancel()
        for each in self.open:
            each.fail(ConnectionAbortedError())
        self.poller.close()

    def _end_the_silent(self) -> None:
        for each in self.open:
            if each.is_silent:
                each.fail(TimeoutError())
            each.is_silent = True
        self._timer = self.loop.call_later(_SILENT_SECONDS, self._end_the_silent)


class _Reply:
    """Takes the parser's calls."""

    def __init__(self) -> None:
        self.has_head = self.has_length = self.is_complete = False
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append

    def on_header(self, name: bytes, _value: bytes) -> None:
        self.has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.has_head = True

    def on_message_complete(self) -> None:
        self.is_complete = True


class Connection:
    """One request and its reply. Whatever goes wrong raises an `OSError`.

    It is never more than two reads ahead of its caller, so a slow caller holds the engine back.
    """

    def __init__(self, engine: Connections) -> None:
        self.is_silent = False
        self._engine = engine
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._socket.setblocking(False)
        self._reply = _Reply()
        self._parser = httptools.HttpResponseParser(self._reply)
        self._head_bytes = 0
        self._error: OSError | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._watcher: asyncio.AbstractEventLoop | Poller = engine.loop
        self._is_watched = False
        engine.open.add(self)

    async def request(self, method: bytes, path: str, body: Body = b"") -> int:
        """Sends the request, and returns the reply's status."""
        await self._connect()
        head = _HEAD % (method, path.encode(), len(body))
        # An engine that refuses a request may hang up before its end, and has said why.
        with contextlib.suppress(ConnectionError):
            for part in (head + body,) if len(body) < _JOINED_BYTES else (head, body):
                await self._engine.loop.sock_sendall(self._socket, part)
        while not self._reply.has_head:
            await self._more()
        return self._parser.get_status_code()

    async def read(self) -> bytes:
        """What has come of the reply's body, or nothing at its end."""
        reply = self._reply
        while not (reply.pieces or reply.is_complete):
            await self._more()
        received = b"".join(reply.pieces)
        reply.pieces.clear()
        return received

    def share_wakings(self) -> None:
        """Lets the rest of the reply wait a few milliseconds for the engine's other streams."""
        if self._watcher is not self._engine.poller:
            self._unwatch()
            self._watcher = self._engine.poller

    async def rest(self, period: float) -> None:
        """Leaves the socket unread until the period's next multiple, or until a hang-up."""
        if not (self._reply.is_complete or self._error):
            self._unwatch()
            await next_period(self._socket.fileno(), period)
            self._receive()

    def fail(self, error: OSError) -> None:
        self._error = self._error or error
        self._unwatch()
        # This also ends a wait to send, and a rest.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._wake()

    def close(self) -> None:
        """Hangs up. Its caller must end with this."""
        self._unwatch()
        self._engine.open.discard(self)
        self._socket.close()

    async def _connect(self) -> None:
        for _ in range(int(_CONNECT_SECONDS / _CONNECT_AGAIN_SECONDS)):
            if self._engine.is_closed:
                break
            try:
                return self._socket.connect(self._engine.address)
            except BlockingIOError:
                # Its backlog is full, and no event says when there is room.
                await asyncio.sleep(_CONNECT_AGAIN_SECONDS)
            except OSError as error:
                raise UnreachableError from error
        raise UnreachableError

    def _more(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        if not self._is_watched:
            self._watcher.add_reader(self._socket.fileno(), self._receive)
            self._is_watched = True
        self._arrival = self._engine.loop.create_future()
        return self._arrival

    def _receive(self) -> None:
        try:
            self._parse(self._socket.recv(_READ_BYTES))
        except BlockingIOError:
            return
        except OSError as error:
            self.fail(error)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.fail(ConnectionError(f"the reply is not HTTP: {error}"))
        if not self._wake() or self._reply.is_complete:
            self._unwatch()

    def _parse(self, received: bytes) -> None:
        reply, self.is_silent = self._reply, False
        if received:
            self._parser.feed_data(received)
        elif reply.has_head and not (reply.has_length or self._error):
            reply.is_complete = True
        else:
            raise ConnectionResetError
        if not reply.has_head:
            self._head_bytes += len(received)
            if self._head_bytes > _LONGEST_HEAD:
                raise ConnectionError("the reply's headers have no end")

    def _wake(self) -> bool:
        """Whether its caller was waiting."""
        if self._arrival is None or self._arrival.done():
            return False
        self._arrival.set_result(None)
        return True

    def _unwatch(self) -> None:
        if self._is_watched:
            self._is_watched = False
            self._watcher.remove_reader(self._socket.fileno())
