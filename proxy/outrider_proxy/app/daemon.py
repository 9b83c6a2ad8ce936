"""Runs a proxy."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

import structlog
from aiohttp import web

from outrider_protos.background import Loop, in_background
from outrider_protos.errors import OutriderError
from outrider_protos.link import address
from outrider_protos.runtime import claim_directory, race
from outrider_proxy.app import shared_store
from outrider_proxy.app.lifetime_events import recorded_run
from outrider_proxy.app.services import Services
from outrider_proxy.app.settings import ProxySettings
from outrider_proxy.app.web import web_application
from outrider_proxy.control.standbys import keep_standbys
from outrider_proxy.http.connection_limits import IDLE_SECONDS, ConnectionLimiter
from outrider_proxy.http.tls import open_tls
from outrider_proxy.link.service import LinkService
from outrider_proxy.store.event_log import EventLog
from outrider_proxy.store.journal import Journal
from outrider_proxy.store.opening import open_store
from outrider_proxy.store.state import State

# The kernel drops a client that has taken no byte for this long.
_DEAF_CLIENT_MS = 120_000
# The most that the kernel holds for one client. By default it would be megabytes, unseen by us.
_UNSENT_BYTES = 128 * 1024
_SHUTDOWN_SECONDS = 1.0

log = structlog.get_logger()


@dataclass(frozen=True)
class Proxy:
    services: Services
    # The ports as bound, which matters where the settings say 0.
    port: int
    agent_port: int

    async def serve(self, stopping: asyncio.Event) -> None:
        """Serve until `stopping` is set, and the requests in hand have finished."""
        services = self.services
        await race(
            stopping.wait(),
            shared_store.until_another_cluster(services.state, services.credentials),
        )
        log.info("finishing requests; another signal stops at once")
        await services.readiness.drain(services.settings.drain_seconds)


@contextlib.asynccontextmanager
async def running_proxy(settings: ProxySettings) -> AsyncIterator[Proxy]:
    async with contextlib.AsyncExitStack() as stack:
        # Ports first: they are the likeliest to be taken, and failing here leaves nothing behind.
        listener = stack.enter_context(_listen(settings.host, settings.port, "--port"))
        with _listen(settings.agent_host, settings.agent_port, "--agent-port") as trial:
            agent_port = trial.getsockname()[1]
        stack.enter_context(claim_directory(settings.data_dir, "proxy"))
        tls = open_tls(settings.tls, settings.data_dir)

        store = open_store(settings.data_dir, settings.redis)
        stack.push_async_callback(store.close)
        journal = Journal(store)
        state = State(journal, await store.load())
        events = EventLog(state.events)
        role = shared_store.role_on(store, state, events)
        port = listener.getsockname()[1]
        name = address(socket.gethostname(), port)
        services = Services(settings, state, events, role, name)
        stack.push_async_callback(journal.try_to_commit)
        credentials = services.credentials
        await credentials.establish()
        services.secret_files.write()
        stack.enter_context(recorded_run(events, name))

        link = LinkService(
            credentials,
            services.reports,
            services.logs.receive,
            services.files,
            services.file_users,
        ).server(address(settings.agent_host, agent_port))
        await link.start()
        stack.push_async_callback(link.stop, None)
        loops: list[Loop] = [
            *(journal.run, services.scheduler.run, services.scheduler.watch_for_silence),
            services.file_users.run,
            services.bench_copies.run,
            partial(keep_standbys, services.scheduler.fleet, services.cluster.sessions),
            *(services.history.run, services.webhook.run, services.usage.run),
            *([tls.follow_renewals] if tls else []),
            partial(role.run, services.own_status, services.cluster.changed),
        ]
        for loop in loops:
            await stack.enter_async_context(in_background(loop))

        app = web_application(services, agent_port)
        connections = ConnectionLimiter(settings.connections, tls)
        connections.install(app)
        runner = web.AppRunner(
            app,
            keepalive_timeout=IDLE_SECONDS,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            shutdown_timeout=_SHUTDOWN_SECONDS,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        assert runner.server
        stack.callback(listener.close)
        await stack.enter_async_context(
            in_background(partial(connections.run, listener, runner.server))
        )
        try:
            yield Proxy(services, port, agent_port)
        finally:
            services.reports.is_closing = True


def _listen(host: str, port: int, option: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise OutriderError(
                f"Port {port} on {host} is in use. Stop what listens there (another Outrider?), "
                f"or choose another with {option}."
            ) from error
        raise OutriderError(
            f"Cannot listen on {address(host, port)}: {error.strerror}. Check that the address is "
            f"one of this machine's, or choose another {option}."
        ) from error
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAF_CLIENT_MS)
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener
