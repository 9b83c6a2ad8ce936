"""One connected agent."""

import asyncio
import itertools
from collections.abc import Callable
from importlib.metadata import version

from outrider_protos.convert import to_message, to_struct
from outrider_protos.errors import OutriderError
from outrider_protos.link import PROTOCOL
from outrider_protos.outbox import Outbox
from outrider_protos.v1 import disk_pb2, model_pb2, pool_pb2, replica_pb2
from outrider_protos.v1 import link_pb2 as pb
from outrider_proxy.fleet.available import Available, Recipe
from outrider_proxy.fleet.disk import Disk
from outrider_proxy.fleet.header import ModelHeader
from outrider_proxy.fleet.models import Manifest, ModelSettings
from outrider_proxy.fleet.replicas import ReplicaSpec
from outrider_proxy.link import old_agents
from outrider_proxy.link.calls import RelayLink
from outrider_proxy.link.pulls import Pulls

_INSPECT_SECONDS, _SURVEY_SECONDS = 90, 15
# An agent waits 4 s for the answer about a copy.
_PRUNE_SECONDS, _COPY_SECONDS = 120, 3
_FIRST_WITH_DISK = 2

_Reply = pb.InspectReply | pb.SurveyReply | disk_pb2.DiskReply | disk_pb2.CopyReply | None


class HostGoneError(OutriderError):
    """A host did not answer. That says nothing about what it was asked."""


class NotInOllamaError(OutriderError):
    """No Ollama store on a host has the source."""


class Session:
    def __init__(self, host: str, hello: pb.Hello) -> None:
        self.host = host
        self.hello = hello
        self.outbox = Outbox[pb.ProxyMessage]()
        # Whether the secret that it connected with is still the host's.
        self.is_enrolled: Callable[[], bool] = lambda: True
        self.pulls = Pulls(self.outbox)
        self.relay: RelayLink | None = None
        # From its latest report, if it is a pool host.
        self.pool: pool_pb2.Pool | None = None
        # The models whose files it should have ready. They go out with the next orders.
        self.stage: tuple[Manifest, ...] = ()
        self._ordered: tuple[int, set[str], tuple[Manifest, ...]] | None = None
        self._questions: dict[int, asyncio.Future[_Reply]] = {}
        self._is_welcome = False
        self._numbers = itertools.count(1)

    def welcome(self) -> None:
        if not self._is_welcome:
            self._is_welcome = True
            welcome = pb.Welcome(protocol=PROTOCOL, version=version("outrider"))
            self.outbox.put(pb.ProxyMessage(welcome=welcome))

    def order(self, epoch: int, specs: list[ReplicaSpec]) -> None:
        """Send the host's whole desired set, unless it is the one that was sent last."""
        ordered = (epoch, {spec.id for spec in specs}, self.stage)
        if ordered != self._ordered:
            self._ordered = ordered
            replicas = [to_message(spec, replica_pb2.ReplicaSpec) for spec in specs]
            stage = [to_message(manifest, model_pb2.Manifest) for manifest in self.stage]
            orders = pb.Orders(epoch=epoch, replicas=replicas, stage=stage)
            self.outbox.put(pb.ProxyMessage(orders=orders))

    async def inspect(self, settings: ModelSettings) -> tuple[Manifest, ModelHeader, Recipe]:
        if settings.adapters and not old_agents.inspects_components(self.hello.protocol):
            raise OutriderError("Its agent is too old for --adapter. Upgrade Outrider there.")
        if settings.draft_source and not old_agents.inspects_components(self.hello.protocol):
            raise OutriderError("Its agent is too old for --draft. Upgrade Outrider there.")
        asked = pb.InspectRequest(
            id=next(self._numbers), source=settings.source, projector=settings.projector or ""
        )
        asked.adapter.extend(settings.adapters)
        asked.draft = settings.draft_source or ""
        reply = await self._ask(asked.id, pb.ProxyMessage(inspect_request=asked), _INSPECT_SECONDS)
        if not isinstance(reply, pb.InspectReply):
            raise HostGoneError(f"Host {self.host} did not answer. Check it, and try again.")
        if not reply.HasField("inspection"):
            raise (NotInOllamaError if reply.is_not_in_ollama else OutriderError)(reply.error)
        found = reply.inspection
        manifest, header = to_struct(found.manifest, Manifest), to_struct(found.header, ModelHeader)
        return manifest, header, to_struct(found.recipe, Recipe)

    async def survey(self) -> Available:
        asked = pb.SurveyRequest(id=next(self._numbers))
        reply = await self._ask(asked.id, pb.ProxyMessage(survey_request=asked), _SURVEY_SECONDS)
        if not isinstance(reply, pb.SurveyReply):
            return Available(problems=("It did not answer. Check its disks.",))
        return to_struct(reply.available, Available)

    async def disk(self, *, prune: bool = False, last_copies: bool = False) -> Disk:
        if self.hello.protocol < _FIRST_WITH_DISK:
            return Disk(problem="Its agent cannot list or delete files. Upgrade Outrider there.")
        asked = disk_pb2.DiskRequest(id=next(self._numbers), prune=prune, last_copies=last_copies)
        seconds = _PRUNE_SECONDS if prune else _SURVEY_SECONDS
        reply = await self._ask(asked.id, pb.ProxyMessage(disk_request=asked), seconds)
        if not isinstance(reply, disk_pb2.DiskReply):
            return Disk(problem="It did not answer. Check it and its disks, and try again.")
        return to_struct(reply.disk, Disk)

    async def keeps(self, file: disk_pb2.CopyQuery) -> bool:
        """Whether the host says, now, that it has this file and means to keep it."""
        if self.hello.protocol < _FIRST_WITH_DISK:
            return False
        asked = disk_pb2.CopyRequest(id=next(self._numbers), file=file)
        reply = await self._ask(asked.id, pb.ProxyMessage(copy_request=asked), _COPY_SECONDS)
        return isinstance(reply, disk_pb2.CopyReply) and reply.is_kept

    async def _ask(self, number: int, question: pb.ProxyMessage, seconds: float) -> _Reply:
        answer = self._questions[number] = asyncio.get_running_loop().create_future()
        self.outbox.put(question)
        try:
            await asyncio.wait([answer], timeout=seconds)
        finally:
            del self._questions[number]
        return answer.result() if answer.done() else None

    def answer(self, number: int, reply: _Reply) -> None:
        question = self._questions.get(number)
        if question and not question.done():
            question.set_result(reply)

    def close(self) -> None:
        self.outbox.close()
        self.pulls.close()
        if self.relay:
            self.relay.close()
        for number in self._questions:
            self.answer(number, None)
