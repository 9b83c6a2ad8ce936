"""A network of one engine process and the agent, and nobody else.

llama.cpp's RPC speaks only TCP and obeys whoever connects, and any local user can connect to a
loopback port. So both of its ends run in network namespaces, where the agent holds sockets.
"""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from outrider_agent.engines.engine import Command
from outrider_agent.tether import tethered
from outrider_protos.errors import OutriderError

LOOPBACK = "127.0.0.1"
_SCRIPT = (sys.executable, "-I", "-S", str(Path(__file__).parent / "workers" / "namespace.py"))
_ANSWER_SECONDS, _POLL_SECONDS = 30, 0.05


class PrivateNetwork:
    def __init__(self, holder: socket.socket) -> None:
        self._holder = holder
        self._turn = asyncio.Lock()
        self._namespaces: list[int] = []

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls) -> AsyncIterator["PrivateNetwork"]:
        if sys.platform != "linux":
            raise _impossible("only Linux has network namespaces")
        ours, theirs = socket.socketpair()
        ours.settimeout(_ANSWER_SECONDS)
        network = cls(ours)
        # The holder ends when our end closes.
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(ours)
            with theirs:
                holder = await asyncio.create_subprocess_exec(
                    *_SCRIPT,
                    "hold",
                    stdin=theirs.fileno(),
                    stderr=asyncio.subprocess.PIPE,
                    start_new_session=True,
                )
            stack.push_async_callback(_end, holder)
            try:
                (await network._socket()).close()
                # Open descriptors, since a process id may come to mean another process.
                for kind in ("user", "net"):
                    network._namespaces.append(os.open(f"/proc/{holder.pid}/ns/{kind}", 0))
                    stack.callback(os.close, network._namespaces[-1])
            except OSError as error:
                ours.close()
                _, said = await holder.communicate()
                cause = said.decode(errors="replace").strip().removeprefix("error: ")
                raise _impossible(cause or str(error)) from None
            yield network

    def around(self, command: Command) -> Command:
        """The same command, run in this network."""
        paths = [f"/proc/{os.getpid()}/fd/{each}" for each in self._namespaces]
        # Tethered again inside, since a change of credentials may undo that.
        return replace(command, argv=[*_SCRIPT, "enter", *paths, *tethered(command.argv)])

    async def listen(self, port: int) -> socket.socket:
        listener = await self._socket()
        listener.bind((LOOPBACK, port))
        listener.listen()
        return listener

    async def connect(self, port: int) -> socket.socket:
        client = await self._socket()
        try:
            await asyncio.get_running_loop().sock_connect(client, (LOOPBACK, port))
        except BaseException:
            client.close()
            raise
        return client

    async def until_listening(self, port: int) -> None:
        while True:
            with contextlib.suppress(ConnectionRefusedError):
                return (await self.connect(port)).close()
            await asyncio.sleep(_POLL_SECONDS)

    async def _socket(self) -> socket.socket:
        def ask() -> socket.socket:
            self._holder.send(b".")
            _, received, _, _ = socket.recv_fds(self._holder, 1, 1, socket.MSG_CMSG_CLOEXEC)
            if not received:
                raise ConnectionError("the process that holds the network has ended")
            return socket.socket(fileno=received[0])

        async with self._turn:
            made = await asyncio.to_thread(ask)
        made.setblocking(False)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return made


async def _end(holder: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        holder.kill()
    await holder.wait()


def _impossible(cause: str) -> OutriderError:
    return OutriderError(
        f"This host cannot close an RPC server to its other users ({cause}), so it takes no part "
        "in the pool. Allow the agent user and network namespaces: see docs/hosts.md."
    )
