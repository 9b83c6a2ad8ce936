"""The agent's end of one control stream: reports up, orders and questions down."""

import asyncio
import secrets
from collections.abc import Coroutine
from importlib.metadata import version

import grpc
import structlog

from outrider_agent.devices.host import boot_id
from outrider_agent.engines.dry_run import check_architecture
from outrider_agent.link.dial import RefusedError
from outrider_agent.link.files import FileLink
from outrider_agent.link.prompts import PromptLink
from outrider_agent.link.pulls import Pulls
from outrider_agent.link.reporter import Reporter
from outrider_agent.link.tunnels import TunnelLink
from outrider_agent.models.sources.ollama import NotInOllamaError
from outrider_agent.models.storage.components import ROLES
from outrider_agent.replicas.logs import Sent
from outrider_protos.errors import OutriderError
from outrider_protos.link import OLDEST_PROTOCOL, PROTOCOL
from outrider_protos.outbox import Outbox
from outrider_protos.runtime import race, wait_for_event
from outrider_protos.v1 import disk_pb2
from outrider_protos.v1 import link_pb2 as pb

_REPORT_SECONDS = 1.0
_LEAVING_SECONDS = 3.0
_INSTANCE = secrets.token_hex(8)
# Each open control stream, so that one proxy's message can be passed to the others.
_streams: set["Control"] = set()

log = structlog.get_logger()


async def until_leaving_is_noted() -> None:
    """Give each connected proxy time to learn that the host leaves, or it would count as lost."""
    waits = (wait_for_event(each.leaving_noted, _LEAVING_SECONDS) for each in _streams)
    await asyncio.gather(*waits)


class Control:
    def __init__(
        self, reporter: Reporter, files: FileLink, tunnels: TunnelLink, prompts: PromptLink
    ) -> None:
        self.welcomed = asyncio.Event()
        self.leaving_noted = asyncio.Event()
        self._reporter = reporter
        self._files = files
        self._tunnels = tunnels
        self._prompts = prompts
        self._pool = reporter.inventory.pool
        self._outbox = Outbox[pb.AgentMessage]()
        self._pulls = Pulls(reporter.library, self._outbox)
        self._answers: set[asyncio.Task[None]] = set()

    async def run(
        self, stream: "grpc.aio.StreamStreamCall[pb.AgentMessage, pb.ProxyMessage]"
    ) -> None:
        async def write() -> None:
            async for batch in self._outbox.batches():
                for message in batch:
                    await stream.write(message)

        async def read() -> None:
            async for message in stream:
                self._handle(message)

        hello = pb.Hello(
            protocol=PROTOCOL, version=version("outrider"), instance=_INSTANCE, boot=boot_id()
        )
        self._outbox.put(pb.AgentMessage(hello=hello))
        _streams.add(self)
        try:
            await race(read(), write(), self._report())
        finally:
            _streams.remove(self)
            # Nobody is left to answer.
            self.leaving_noted.set()
            self._pulls.cancel_all()
            for task in self._answers:
                task.cancel()

    async def _report(self) -> None:
        replicas = self._reporter.replicas
        introduced: set[str] = set()
        logs_sent: Sent = {}
        with replicas.watch() as changed:
            while True:
                await self._outbox.room()
                changed.clear()
                report = self._reporter.report()
                if not report.leaving:
                    self.leaving_noted.clear()
                report.specs.extend(spec for spec in replicas.specs() if spec.id not in introduced)
                introduced = {status.id for status in report.replicas}
                self._outbox.put(pb.AgentMessage(report=report), report.ByteSize())
                for lines in replicas.engine_logs.unsent(logs_sent):
                    self._outbox.put(pb.AgentMessage(log=lines), lines.ByteSize())
                await wait_for_event(changed, _REPORT_SECONDS)

    def _handle(self, message: pb.ProxyMessage) -> None:
        if message.HasField("orders"):
            self._reporter.replicas.apply(message.orders)
            if message.orders.epoch == self._reporter.replicas.epoch:
                self._reporter.stager.apply(message.orders)
        elif message.HasField("welcome"):
            _check_version(message.welcome)
            self.welcomed.set()
        elif message.leaving_noted:
            self.leaving_noted.set()
        elif message.send_request.HasField("prompt"):
            self._prompts.send(message.send_request)
        elif message.HasField("send_request"):
            self._files.send(message.send_request)
        elif message.HasField("tunnel_request") and self._pool.is_open:
            self._pool.listener.adopt(self._tunnels.accept(message.tunnel_request))
        elif message.HasField("inspect_request"):
            self._answer(self._inspect(message.inspect_request))
        elif message.HasField("survey_request"):
            self._answer(self._survey(message.survey_request))
        elif message.HasField("pull_request"):
            self._pulls.handle(message.pull_request)
        elif message.HasField("disk_request"):
            self._answer(self._disk(message.disk_request))
        elif message.HasField("copy_request"):
            self._answer(self._confirm_copy(message.copy_request))
        elif message.HasField("for_proxies"):
            self._pass_on(message.for_proxies)

    def _pass_on(self, message: bytes) -> None:
        """Forward to the other proxies. A slow one is skipped: the next message repeats it all."""
        for outbox in (each._outbox for each in _streams - {self}):
            if not outbox.is_full:
                outbox.put(pb.AgentMessage(from_proxy=message), len(message))

    def _answer(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._answers.add(task)
        task.add_done_callback(self._answers.discard)

    async def _survey(self, request: pb.SurveyRequest) -> None:
        reply = pb.SurveyReply(id=request.id)
        try:
            reply.available.CopyFrom(await self._reporter.library.survey())
        except Exception as error:
            log.exception("survey failed")
            reply.available.problems.append(f"The agent failed to look ({error!r}). See its log.")
        self._outbox.put(pb.AgentMessage(survey_reply=reply), reply.ByteSize())

    async def _disk(self, request: disk_pb2.DiskRequest) -> None:
        try:
            disk = await self._reporter.library.disk(request)
            specs = self._reporter.replicas.specs()
            in_use = {spec.model for spec in specs if spec.HasField("part_of")}
            disk.MergeFrom(await self._pool.cache.report(in_use, prune=request.prune))
        except OutriderError as error:
            disk = disk_pb2.Disk(problem=str(error))
        except Exception as error:
            log.exception("reading the store failed")
            disk = disk_pb2.Disk(problem=f"The agent failed to look ({error!r}). See its log.")
        reply = disk_pb2.DiskReply(id=request.id, disk=disk)
        self._outbox.put(pb.AgentMessage(disk_reply=reply), reply.ByteSize())

    async def _confirm_copy(self, request: disk_pb2.CopyRequest) -> None:
        is_kept = await self._reporter.library.keeps(request.file.id, request.file.size)
        reply = disk_pb2.CopyReply(id=request.id, is_kept=is_kept)
        self._outbox.put(pb.AgentMessage(copy_reply=reply))

    async def _inspect(self, request: pb.InspectRequest) -> None:
        reply = pb.InspectReply(id=request.id)
        try:
            library = self._reporter.library
            components = {role.name: getattr(request, role.name) for role in ROLES.values()}
            inspection = await library.inspect(request.source, **components)
            engines = [each.engine for each in self._reporter.inventory.builds.values()]
            await check_architecture(inspection.manifest.architecture, engines)
            reply.inspection.CopyFrom(inspection)
        except OutriderError as error:
            reply.error, reply.is_not_in_ollama = str(error), isinstance(error, NotInOllamaError)
        except Exception as error:
            log.exception("inspection failed")
            reply.error = f"The agent failed to read the source ({error!r}). See its log."
        self._outbox.put(pb.AgentMessage(inspect_reply=reply), reply.ByteSize())


def _check_version(proxy: pb.Welcome) -> None:
    if proxy.protocol < OLDEST_PROTOCOL:
        raise RefusedError(
            f"The proxy ({proxy.version}) speaks protocol {proxy.protocol}, and this agent needs "
            f"at least {OLDEST_PROTOCOL}. Upgrade Outrider on the proxy first."
        )
