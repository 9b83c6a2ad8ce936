"""The one loop that acts on the scheduling functions' decisions."""

import asyncio
import time
from collections.abc import Coroutine

import structlog

from outrider_protos.errors import OutriderError
from outrider_protos.runtime import wait_for_event
from outrider_proxy.catalog.catalog import Catalog
from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.cluster.orders import Orders
from outrider_proxy.cluster.reports import ReportHandler
from outrider_proxy.control.collector import size_collector_for
from outrider_proxy.control.off_loop import decide
from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.ha.role import PeerStatus
from outrider_proxy.routing.dispatcher import Dispatcher
from outrider_proxy.scheduling.actions import Action, Start, Stop, Wait
from outrider_proxy.scheduling.reconcile import reconcile
from outrider_proxy.scheduling.shared_hosts import is_waiting_for_an_owner
from outrider_proxy.scheduling.staleness import still_valid
from outrider_proxy.store.event_log import EventLog

_TICK_SECONDS = 1.0
_SILENCE_TICK_SECONDS = 0.25
# A tick that is this late means that the proxy stood still, and not its hosts.
_JUMP_SECONDS = 1.0
# After a start or a sleep, hosts get this long to come back with the replicas that they still run.
_REJOIN_SECONDS = 5.0
_LOOKUP_RETRY_SECONDS = 30.0

log = structlog.get_logger()


class Scheduler:
    def __init__(
        self,
        cluster: Cluster,
        reports: ReportHandler,
        orders: Orders,
        catalog: Catalog,
        dispatcher: Dispatcher,
        events: EventLog,
    ) -> None:
        # Why each model that lacks a replica does.
        self.waits: dict[str, Wait] = {}
        # How many rounds have ended whose `waits` hold.
        self.rounds = 0
        self._cluster = cluster
        self._reports = reports
        self._orders = orders
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._events = events
        self._woken = asyncio.Event()
        self._lookups: dict[object, asyncio.Task[None]] = {}
        self._unreadable: dict[str, str] = {}
        cluster.listeners.append(self._woken.set)
        dispatcher.on_starved = self._on_starved

    def fleet(self) -> Fleet:
        role, dispatcher = self._cluster.role, self._dispatcher
        return self._cluster.snapshot(
            role.all_demand(dispatcher.demand()), role.all_use(dispatcher.use())
        )

    def _on_starved(self) -> None:
        self._woken.set()
        self._cluster.role.hurry()

    async def watch_for_silence(self) -> None:
        while True:
            began = time.time()
            await asyncio.sleep(_SILENCE_TICK_SECONDS)
            # The wall clock, because the monotonic one stands still while this host is suspended.
            if abs(time.time() - began) > _JUMP_SECONDS:
                self._reports.awake_since = time.time()
            self._reports.notice_silence()

    async def run(self) -> None:
        try:
            while True:
                await wait_for_event(self._woken, _TICK_SECONDS)
                self._woken.clear()
                began = time.monotonic()
                try:
                    await self._round()
                except Exception:
                    # Replicas that are running must go on serving.
                    log.exception("a scheduling round failed")
                # However many changes come, requests keep most of the interpreter.
                await asyncio.sleep(2 * (time.monotonic() - began))
        finally:
            for task in self._lookups.values():
                task.cancel()

    async def _round(self) -> None:
        size_collector_for(len(self._cluster.hosts))
        self._look_up_sources()
        role = self._cluster.role
        if not role.is_leading:
            self._follow(next((each for each in role.peers.values() if each.leading), PeerStatus()))
            return
        missing = any(host.state == "lost" for host in self._cluster.hosts.values())
        if missing and time.time() - self._reports.awake_since < _REJOIN_SECONDS:
            return
        epoch, then = role.epoch, self.fleet()
        decided = await decide(reconcile, then, self._cluster.policy, time.time())
        if not role.is_leading or role.epoch != epoch:
            self._woken.set()
            return
        # Nothing below awaits, so this snapshot stays true.
        fleet = self.fleet()
        valid = still_valid(decided, then, fleet)
        if len(valid) < len(decided):
            self._woken.set()
        self._act(valid)
        waits = [Wait(name, why, hopeless=True) for name, why in self._unresolved(fleet).items()]
        self._note_waits(waits + _waits(valid), {each.model for each in _waits(decided)})

    def _act(self, actions: list[Action]) -> None:
        role = self._cluster.role
        for action in actions:
            match action:
                case Start() if role.may_unload or not action.replaces:
                    self._orders.start(action)
                case Stop() if role.may_unload:
                    self._orders.stop(action)
        self._dispatcher.refresh()

    def _follow(self, leader: PeerStatus) -> None:
        """Take over the leader's evacuations, and its reasons for models that wait."""
        for replica in filter(None, map(self._cluster.replicas.get, leader.evacuating)):
            self._cluster.put_replica(replica, wanted=False, evacuating=True)
        self._dispatcher.refresh()
        self.waits = leader.waits
        for wait in self.waits.values():
            if wait.hopeless:
                self._dispatcher.refuse(wait.model, wait.reason)
        self.rounds += 1

    def _note_waits(self, waits: list[Wait], waiting: set[str]) -> None:
        """A model that is `waiting`, but for a reason that went stale, keeps its earlier one."""
        stale, earlier = waiting - {each.model for each in waits}, self.waits
        self.waits = {name: wait for name, wait in earlier.items() if name in stale}
        for wait in waits:
            name = wait.model
            if wait.hopeless and self._is_looking(self._catalog.models[name]):
                wait = Wait(name, "hosts are looking for its file")
            self.waits[name] = wait
            if wait.hopeless:
                self._dispatcher.refuse(name, wait.reason)
                if self._cluster.sessions and not (name in earlier and earlier[name].hopeless):
                    message = f"{name} cannot be placed. {wait.reason}"
                    is_due = is_waiting_for_an_owner(self._catalog.models[name], self.fleet())
                    self._events.record("model_unplaced", message, model=name, trouble=not is_due)
        if not stale:
            self.rounds += 1

    def _is_looking(self, model: Model) -> bool:
        """Whether a host has yet to give its first answer about the model's path."""
        hosts = (self._cluster.hosts[name] for name in self._cluster.sessions)
        is_path = model.manifest is not None and model.manifest.is_path
        return is_path and any(model.settings.sources not in host.paths for host in hosts)

    def _unresolved(self, fleet: Fleet) -> dict[str, str]:
        nobody = None if self._cluster.sessions else "No host has joined. Start `outrider agent`."
        return {
            model.name: why
            for model in fleet.models.values()
            if model.manifest is None
            and (why := nobody or self._unreadable.get(model.settings.source))
        }

    def _look_up_sources(self) -> None:
        """Inspect what was added while no host was there, and ask new hosts about paths."""
        sessions, hosts = self._cluster.sessions, self._cluster.hosts.values()
        offered = sum(len(each.models) for host in hosts for each in host.reading.attached)
        for model in self._catalog.models.values():
            if model.base:
                continue
            source = model.settings.sources
            if model.manifest is None and sessions and self._cluster.role.is_leading:
                if (key := (model.name, source, len(sessions), offered)) not in self._lookups:
                    self._look_up(key, self._resolve(model))
            elif model.manifest and model.manifest.is_path:
                for session in sessions.values():
                    known = self._cluster.hosts[session.host].paths.get(source)
                    if known != "" and (session, source) not in self._lookups:
                        lookup = self._catalog.inspector.look_for_path(session, model)
                        self._look_up((session, source), lookup)

    def _look_up(self, key: object, lookup: Coroutine[None, None, None]) -> None:
        async def then_rest() -> None:
            await lookup
            self._woken.set()
            await asyncio.sleep(_LOOKUP_RETRY_SECONDS)

        self._lookups[key] = asyncio.create_task(then_rest())
        self._lookups[key].add_done_callback(lambda _: self._lookups.pop(key))

    async def _resolve(self, model: Model) -> None:
        try:
            await self._catalog.update(model.name)
            self._unreadable.pop(model.settings.source, None)
        except OutriderError as error:
            self._unreadable[model.settings.source] = str(error)


def _waits(actions: list[Action]) -> list[Wait]:
    return [each for each in actions if isinstance(each, Wait)]
