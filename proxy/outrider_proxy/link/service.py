"""The gRPC service that agents call."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

import grpc
import msgspec
import structlog

from outrider_protos import link
from outrider_protos.convert import to_struct
from outrider_protos.errors import OutriderError
from outrider_protos.runtime import race
from outrider_protos.v1 import disk_pb2, files_pb2, pool_pb2, relay_pb2, replica_pb2
from outrider_protos.v1 import link_pb2 as pb
from outrider_protos.v1.link_pb2_grpc import add_LinkServicer_to_server
from outrider_proxy.auth.credentials import Credentials
from outrider_proxy.fleet.report import Report
from outrider_proxy.ha.role import Role
from outrider_proxy.link import old_agents
from outrider_proxy.link.calls import RelayLink
from outrider_proxy.link.file_users import FileUsers
from outrider_proxy.link.files import FileError, FileExchange
from outrider_proxy.link.report_queue import ReportQueue
from outrider_proxy.link.session import Session
from outrider_proxy.link.spec_signatures import SpecSigner
from outrider_proxy.link.tunnels import Pieces, TunnelExchange

Context = grpc.aio.ServicerContext[Any, Any]
Code = grpc.StatusCode

_HELLO_SECONDS = 10
_SHORTEST_SECRET = 32
# How many agents are asked to pass on each message for the other proxies.
_CARRIERS = 8
_SERVER_OPTIONS = (
    # With SO_REUSEPORT, gRPC's default, a second proxy would share the port in silence.
    ("grpc.so_reuseport", 0),
    # An agent keeps two connections, and one for each file that it copies and each tunnel.
    ("grpc.max_allowed_incoming_connections", 4096),
    ("grpc.max_concurrent_streams", 4),
    ("grpc.server_handshake_timeout_ms", 10_000),
    # A connection counts as idle while it has no call.
    ("grpc.max_connection_idle_ms", 30_000),
    ("grpc.absolute_max_metadata_size", 16 * 1024),
)

log = structlog.get_logger()


class Hosts(Protocol):
    """Whoever keeps track of the agents."""

    sessions: dict[str, Session]
    role: Role

    def connect(self, session: Session) -> None: ...
    def report(self, session: Session, report: Report) -> None: ...
    def relay_opened(self, session: Session) -> None: ...
    def disconnect(self, session: Session) -> None: ...


class LinkService:
    def __init__(
        self,
        credentials: Credentials,
        hosts: Hosts,
        on_log: Callable[[str, replica_pb2.ReplicaLog], None],
        files: FileExchange,
        file_users: FileUsers,
    ) -> None:
        self._credentials = credentials
        self._hosts = hosts
        self._on_log = on_log
        self._files = files
        self._file_users = file_users
        self._tunnels = TunnelExchange(lambda: hosts.sessions)
        self._enrolling = asyncio.Lock()
        self._reports = ReportQueue()
        hosts.role.send_through_agents = self._send_through_agents

    def server(self, address: str) -> grpc.aio.Server:
        server = grpc.aio.server(options=[*link.GRPC_OPTIONS, *_SERVER_OPTIONS])
        add_LinkServicer_to_server(self, server)  # type: ignore[arg-type]
        identity = self._credentials.identity
        pair = (identity.private_key.encode(), identity.certificate.encode())
        server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        return server

    async def Enrol(self, request: pb.EnrolRequest, context: Context) -> pb.EnrolReply:  # noqa: N802
        credentials, name = self._credentials, request.name
        async with self._enrolling:
            if credentials.is_host_secret(name, request.host_secret):
                return pb.EnrolReply()
            if not credentials.is_join_secret(request.join_secret):
                log.warning("refused a host with a wrong join token", peer=context.peer())
                await context.abort(
                    Code.UNAUTHENTICATED,
                    "The proxy does not know this host, and the join token is wrong or missing. "
                    "Set OUTRIDER_TOKEN to what `join-token` holds in the proxy's data directory.",
                )
            if credentials.is_enrolled(name):
                await context.abort(
                    Code.ALREADY_EXISTS,
                    f"Another host has joined as {name}. Choose another --name, or if that host "
                    f"is gone, run `outrider host rm {name}` at the proxy.",
                )
            if len(request.host_secret) < _SHORTEST_SECRET:
                await context.abort(Code.INVALID_ARGUMENT, "The host's secret is too short.")
            try:
                await credentials.enrol(link.check_host_name(name), request.host_secret)
            except OutriderError as error:
                await context.abort(Code.FAILED_PRECONDITION, str(error))
        return pb.EnrolReply()

    async def Control(self, messages: AsyncIterator[pb.AgentMessage], context: Context) -> None:  # noqa: N802
        host = await self._authenticate(context)
        messages, metadata = aiter(messages), _metadata(context)
        signer = SpecSigner(self._credentials.identity.private_key, host)
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                session = Session(host, (await anext(messages)).hello)
            # Checked again, since the host may have been removed while it kept us waiting.
            await self._authenticate(context)
            session.is_enrolled = lambda: self._is_enrolled(metadata)
            self._hosts.connect(session)
        except (TimeoutError, StopAsyncIteration):
            await context.abort(Code.DEADLINE_EXCEEDED, "The agent did not say hello.")
        except OutriderError as error:
            await context.abort(Code.FAILED_PRECONDITION, str(error))

        async def read() -> None:
            async for message in messages:
                if message.HasField("report"):
                    await self._reports.wait_for_turn()
                    signer.drop_forged(message.report)
                    reading = message.report.host
                    session.pool = reading.pool if reading.HasField("pool") else None
                    old_agents.add_capabilities(session.hello.protocol, message.report)
                    self._hosts.report(session, to_struct(message.report, Report))
                    session.welcome()
                    if message.report.leaving and not session.outbox.is_full:
                        session.outbox.put(pb.ProxyMessage(leaving_noted=True))
                elif message.HasField("inspect_reply"):
                    session.answer(message.inspect_reply.id, message.inspect_reply)
                elif message.HasField("survey_reply"):
                    session.answer(message.survey_reply.id, message.survey_reply)
                elif message.HasField("pull_reply"):
                    session.pulls.answer(message.pull_reply)
                elif message.HasField("disk_reply"):
                    session.answer(message.disk_reply.id, message.disk_reply)
                elif message.HasField("copy_reply"):
                    session.answer(message.copy_reply.id, message.copy_reply)
                elif message.HasField("log"):
                    self._on_log(host, message.log)
                elif message.HasField("from_proxy"):
                    self._hosts.role.hear(message.from_proxy)

        async def write() -> None:
            async for batch in session.outbox.batches():
                for message in batch:
                    signer.sign(message.orders)
                    await context.write(message)

        try:
            await race(read(), write())
        except msgspec.ValidationError as error:
            await context.abort(Code.INVALID_ARGUMENT, f"The proxy cannot read a report: {error}")
        finally:
            self._hosts.disconnect(session)

    async def Relay(self, batches: AsyncIterator[relay_pb2.Frames], context: Context) -> None:  # noqa: N802
        host = await self._authenticate(context)
        session = self._hosts.sessions.get(host)
        if session is None or session.relay is not None:
            await context.abort(Code.FAILED_PRECONDITION, "Open one relay per control stream.")
        relay = session.relay = RelayLink(host, session.hello.protocol)

        async def read() -> None:
            async for batch in batches:
                relay.deliver(batch.frames)

        async def write() -> None:
            async for batch in relay.outbox.batches(relay.calls):
                await context.write(relay_pb2.Commands(commands=batch))

        try:
            self._hosts.relay_opened(session)
            await race(read(), write())
        finally:
            self._hosts.disconnect(session)

    async def FindFile(self, query: files_pb2.FileQuery, context: Context) -> files_pb2.FileHolders:  # noqa: N802
        async with self._transfer_call(context) as host:
            return files_pb2.FileHolders(hosts=self._files.find(host, query.id))

    async def FetchFile(self, request: files_pb2.FileRequest, context: Context) -> None:  # noqa: N802
        async with self._transfer_call(context) as host:
            await self._files.fetch(host, request, context.write)

    async def SendFile(  # noqa: N802
        self, pieces: AsyncIterator[files_pb2.FilePiece], context: Context
    ) -> files_pb2.SendReply:
        async with self._transfer_call(context) as host:
            await self._files.send(host, aiter(pieces))
        return files_pb2.SendReply()

    async def FindUsers(self, _: disk_pb2.UsersQuery, context: Context) -> disk_pb2.FileUsers:  # noqa: N802
        return self._file_users.for_host(await self._authenticate(context))

    async def FindKeepers(  # noqa: N802
        self, query: disk_pb2.CopyQuery, context: Context
    ) -> files_pb2.FileHolders:
        host = await self._authenticate(context)
        return files_pb2.FileHolders(hosts=await self._file_users.other_keepers(host, query))

    async def FindPeers(self, _: pool_pb2.PeersQuery, context: Context) -> pool_pb2.Peers:  # noqa: N802
        async with self._transfer_call(context) as host:
            signer = SpecSigner(self._credentials.identity.private_key, host)
            return self._tunnels.peers(host, signer)

    async def OpenTunnel(self, pieces: Pieces, context: Context) -> None:  # noqa: N802
        async with self._transfer_call(context) as host:
            await self._tunnels.open(host, aiter(pieces), context.write)

    async def AcceptTunnel(self, pieces: Pieces, context: Context) -> None:  # noqa: N802
        async with self._transfer_call(context) as host:
            await self._tunnels.accept(host, aiter(pieces), context.write)

    def _send_through_agents(self, message: bytes) -> None:
        """Send it through a few agents picked at random: not every agent reaches every proxy."""
        sessions = [each for each in self._hosts.sessions.values() if not each.outbox.is_full]
        for session in random.sample(sessions, min(len(sessions), _CARRIERS)):
            session.outbox.put(pb.ProxyMessage(for_proxies=message), len(message))

    @contextlib.asynccontextmanager
    async def _transfer_call(self, context: Context) -> AsyncIterator[str]:
        try:
            yield await self._authenticate(context)
        except FileError as error:
            await context.abort(error.code, str(error))

    async def _authenticate(self, context: Context) -> str:
        metadata = _metadata(context)
        if not self._is_enrolled(metadata):
            await context.abort(Code.UNAUTHENTICATED, "This host is not enrolled under that name.")
        return metadata[link.HOST_KEY]

    def _is_enrolled(self, metadata: dict[str, str]) -> bool:
        host, secret = metadata.get(link.HOST_KEY, ""), metadata.get(link.SECRET_KEY, "")
        return self._credentials.is_host_secret(host, secret)


def _metadata(context: Context) -> dict[str, str]:
    return {key: str(value) for key, value in context.invocation_metadata() or ()}
