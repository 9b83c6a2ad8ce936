"""Keeps the agent connected to one proxy."""

import asyncio
import random
import time
from collections.abc import Callable
from functools import partial

import grpc
import structlog

from outrider_agent.link.control import Control
from outrider_agent.link.dial import (
    CONNECT_SECONDS,
    ProxyAddress,
    RefusedError,
    open_channel,
    pinned_certificate,
)
from outrider_agent.link.files import FileLink
from outrider_agent.link.identity import Identity
from outrider_agent.link.prompts import PromptLink
from outrider_agent.link.relay import Relay
from outrider_agent.link.reporter import Reporter
from outrider_agent.link.tunnels import TunnelLink
from outrider_protos import link
from outrider_protos.runtime import race
from outrider_protos.v1 import link_pb2
from outrider_protos.v1.link_pb2_grpc import LinkStub

_FIRST_RETRY_SECONDS = 0.1
# Shorter than a restarted proxy waits for its hosts before it replaces their replicas.
_LONGEST_RETRY_SECONDS = 3.0

log = structlog.get_logger()


class Connection:
    def __init__(
        self,
        proxy: ProxyAddress,
        identity: Identity,
        token: link.JoinToken | None,
        reporter: Reporter,
        on_joined: Callable[[], None],
    ) -> None:
        self._proxy = proxy
        self._identity = identity
        self._token = token
        self._reporter = reporter
        self._on_joined = on_joined
        self._has_joined = False
        self._last_failure = ""

    async def run(self) -> None:
        """Reconnect for ever. Only a refusal before the first success, likely a typo, ends it."""
        delay = _FIRST_RETRY_SECONDS
        while True:
            began = time.monotonic()
            try:
                await self._session()
                self._log_failure("the proxy closed the connection")
            except RefusedError as error:
                if not self._has_joined and not self._reporter.replicas.statuses():
                    raise
                self._log_failure(str(error))
            except grpc.aio.AioRpcError as error:
                self._log_failure(error.details() or error.code().name)
            except (OSError, asyncio.InvalidStateError) as error:
                self._log_failure(
                    f"{str(error) or 'no answer'}. Check that the proxy is running, with --lan "
                    "if it is on another host."
                )
            if time.monotonic() - began > _LONGEST_RETRY_SECONDS:
                delay = _FIRST_RETRY_SECONDS
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

    async def _session(self) -> None:
        certificate = await pinned_certificate(self._proxy, self._identity.fingerprint)
        metadata = ((link.HOST_KEY, self._identity.name), (link.SECRET_KEY, self._identity.secret))
        dial = partial(open_channel, self._proxy, certificate)
        files = FileLink(dial, metadata, self._reporter.library)
        prompts = PromptLink(dial, metadata, self._reporter.inventory.prompts)
        async with dial() as control_channel, dial() as relay_channel:
            await self._enrol(control_channel)
            tunnels = TunnelLink(control_channel, dial, metadata)
            control = Control(self._reporter, files, tunnels, prompts)
            relay = Relay(self._reporter.replicas)

            async def relay_once_welcome() -> None:
                await control.welcomed.wait()
                self._joined()
                with self._reporter.inventory.pool.connected_by(tunnels):
                    await relay.run(LinkStub(relay_channel).Relay(metadata=metadata))

            with files.serving(), prompts.serving():
                await race(
                    control.run(LinkStub(control_channel).Control(metadata=metadata)),
                    relay_once_welcome(),
                )

    async def _enrol(self, channel: grpc.aio.Channel) -> None:
        request = link_pb2.EnrolRequest(
            name=self._identity.name,
            host_secret=self._identity.secret,
            # The token is used once, or a removed host would be back at the next attempt.
            join_secret=self._token.secret if self._token and not self._has_joined else "",
        )
        try:
            await LinkStub(channel).Enrol(request, timeout=CONNECT_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED and self._has_joined:
                replicas = self._reporter.replicas
                replicas.apply(nothing := link_pb2.Orders(epoch=replicas.epoch))
                self._reporter.stager.apply(nothing)
                raise RefusedError(
                    "This host has been removed from the fleet. To join again, restart the agent "
                    "with the current token in OUTRIDER_TOKEN."
                ) from error
            if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.ALREADY_EXISTS):
                raise RefusedError(error.details()) from error
            raise

    def _joined(self) -> None:
        log.info("joined", proxy=str(self._proxy), host=self._identity.name)
        self._last_failure = ""
        if not self._has_joined:
            self._has_joined = True
            self._on_joined()

    def _log_failure(self, reason: str) -> None:
        if reason != self._last_failure:
            log.warning("no proxy; retrying", proxy=str(self._proxy), reason=reason)
        self._last_failure = reason
