"""Starts and stops replicas, so that this host runs those that the latest orders name."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import structlog

from outrider_agent.inventory import Inventory
from outrider_agent.models.storage.library import ModelLibrary
from outrider_agent.replicas.attached import AttachedReplica
from outrider_agent.replicas.device_activity import DeviceActivity
from outrider_agent.replicas.failure import ReplicaError
from outrider_agent.replicas.loading import EngineLauncher
from outrider_agent.replicas.parts.part import Part
from outrider_agent.replicas.replica import Replica
from outrider_agent.replicas.serving.gate import RequestGate
from outrider_agent.replicas.tenant import Tenant
from outrider_protos.v1.link_pb2 import Orders
from outrider_protos.v1.replica_pb2 import FAILURE_KIND_OUT_OF_MEMORY, ReplicaSpec, ReplicaStatus

# systemd kills a service 90 s after asking it to stop.
_DRAIN_SECONDS = 80
_LAST_REPORT_SECONDS = 0.1

log = structlog.get_logger()


class Supervisor:
    def __init__(self, inventory: Inventory, library: ModelLibrary, scratch: Path) -> None:
        self.epoch = 0
        # Why the host is withdrawn for its owner's sake. Empty while it is not.
        self.withdrawn = ""
        # Tells whether an engine's failure was caused by a program of the host's owner.
        self.is_caused_by_owner: Callable[[], Awaitable[bool]] = lambda: asyncio.sleep(0, False)
        self._inventory = inventory
        self._library = library
        self._activity = DeviceActivity()
        self._launcher = EngineLauncher(inventory, self._activity, scratch)
        self.engine_logs = self._launcher.logs
        self._is_draining = False
        self._replicas: dict[str, Replica | AttachedReplica] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._watchers: set[asyncio.Event] = set()

    @property
    def leaving(self) -> bool:
        return self._is_draining or bool(self.withdrawn)

    def apply(self, orders: Orders) -> None:
        if orders.epoch < self.epoch:
            log.warning("ignored orders from an earlier epoch", epoch=orders.epoch)
            return
        self.epoch = orders.epoch
        self._inventory.pool.keys = dict(orders.part_keys)
        wanted = {spec.id: spec for spec in orders.replicas}
        for replica in self._replicas.values():
            if replica.spec.id not in wanted:
                replica.unwanted.set()
        for spec in wanted.values():
            if spec.id not in self._replicas:
                replica = self._replicas[spec.id] = self._new_replica(spec)
                task = asyncio.create_task(self._run(replica))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def withdraw(self, reason: str) -> None:
        """Stop every replica within seconds and start none, until the reason is empty."""
        self.withdrawn = reason
        for replica in self._own() if reason else ():
            replica.withdrawn.set()
        self._changed()

    def tenants(self) -> list[dict[str, Tenant]]:
        """For each engine that runs or may still hold memory, its part in each of its GPUs."""
        found = (replica.tenants() for replica in self._own())
        return [each for each in found if each is not None]

    def server(self, replica_id: str) -> RequestGate | AttachedReplica | None:
        replica = self._replicas.get(replica_id)
        return replica.server if replica and not self.leaving else None

    def wedges(self) -> dict[str, str]:
        """Why a GPU is unusable, for each that a failed engine still holds."""
        return {
            share.device: replica.wedge
            for replica in self._own()
            if replica.wedge
            for share in replica.spec.layout.shares
        }

    def notices(self) -> list[str]:
        """What is wrong with the files of replicas that still serve."""
        return sorted({notice for each in self._own() for notice in each.notices()})

    def specs(self) -> list[ReplicaSpec]:
        return [replica.spec for replica in self._replicas.values()]

    def statuses(self) -> list[ReplicaStatus]:
        return [replica.status() for replica in self._replicas.values()]

    @contextlib.contextmanager
    def watch(self) -> Iterator[asyncio.Event]:
        """An event that is set whenever a replica changes its state."""
        changed = asyncio.Event()
        self._watchers.add(changed)
        try:
            yield changed
        finally:
            self._watchers.discard(changed)

    def leave(self) -> None:
        """Take no more requests, and report that the host is shutting down."""
        self._is_draining = True
        self._changed()

    async def drain(self) -> None:
        """Leave, and wait for the requests under way to finish or to be moved."""
        self.leave()
        log.info("draining; another signal stops at once")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                # Time for the report to go out, so that the proxy sends no more requests.
                await asyncio.sleep(_LAST_REPORT_SECONDS)
                for replica in list(self._replicas.values()):
                    await replica.until_idle()
                await asyncio.sleep(_LAST_REPORT_SECONDS)

    async def stop_all(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _own(self) -> list[Replica]:
        return [each for each in self._replicas.values() if isinstance(each, Replica)]

    def _new_replica(self, spec: ReplicaSpec) -> Replica | AttachedReplica:
        if spec.HasField("attached"):
            return AttachedReplica(spec, self._inventory, self._activity, self._changed)
        replica = (Part if spec.HasField("part_of") else Replica)(
            spec,
            self._inventory,
            self._library,
            self._launcher,
            self._activity,
            is_caused_by_owner=self.is_caused_by_owner,
            on_change=self._changed,
        )
        replica.refusal = self._lack_of_ram(spec)
        if self.withdrawn:
            replica.withdrawn.set()
        return replica

    def _lack_of_ram(self, spec: ReplicaSpec) -> ReplicaError | None:
        """The proxy plans within --max-ram-mib. This holds if it has not heard of a lower one."""
        cap = self._inventory.settings.max_ram_mib
        wanted = (each for each in self._own() if not each.unwanted.is_set())
        live = (each.spec for each in wanted if not each.status().HasField("failure"))
        needed = sum(each.layout.ram_mib for each in (spec, *live))
        if cap is None or needed <= cap:
            return None
        return ReplicaError(
            FAILURE_KIND_OUT_OF_MEMORY,
            f"This host's replicas would take {needed:,} MiB of RAM, and its --max-ram-mib is "
            f"{cap:,}. Raise that, or unload a model.",
        )

    async def _run(self, replica: Replica | AttachedReplica) -> None:
        try:
            await replica.run()
        finally:
            del self._replicas[replica.spec.id]
            self._changed()

    def _changed(self) -> None:
        for watcher in self._watchers:
            watcher.set()
