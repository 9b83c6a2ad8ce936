"""What an operator does to hosts and quarantines. It works on any proxy, leading or not."""

from dataclasses import dataclass

from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.cluster.recorder import Recorder
from outrider_proxy.cluster.reports import ReportHandler
from outrider_proxy.errors import ApiError
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.measurements import Quarantine
from outrider_proxy.store.event_log import EventLog
from outrider_proxy.store.state import State


@dataclass(frozen=True)
class OperatorActions:
    state: State
    cluster: Cluster
    events: EventLog
    recorder: Recorder
    reports: ReportHandler

    async def drain(self, name: str, *, draining: bool) -> None:
        self.host(name)
        if draining and name in self.state.drains.rows:
            return
        await self.state.drains.save(name, self.events.clock() if draining else None)
        host = self.host(name)
        if host.state in ("healthy", "draining") and not host.leaving:
            self.cluster.update_host(name, state="draining" if draining else "healthy")
        if draining:
            self.events.record("host_draining", f"{name} is being drained", host=name)
        else:
            is_back = self.host(name).state == "healthy"
            message = f"{name} {'takes models again' if is_back else 'is no longer drained'}"
            self.events.record("host_undrained", message, host=name)
        self.cluster.changed()

    async def remove_host(self, name: str) -> None:
        """Forget a host's secret, which frees its name. Every proxy then disconnects it."""
        state = self.state
        # A host that enrolled and never connected is not among the cluster's hosts.
        if name not in state.enrolments.rows:
            self.host(name)
        state.enrolments.revoke(name, None)
        for table in (state.drains, state.clean_shutdowns, state.shared):
            table.note(name, None)
        self.reports.follow_store()
        self.events.record("host_removed", f"{name} was removed", host=name)
        await state.journal.try_to_commit()

    async def lift_quarantine(self, key: str) -> None:
        await self.recorder.quarantines.lift(self._quarantine(key))
        self.cluster.changed()

    async def accept_speed(self, key: str) -> None:
        """Take the speed of a place that was found slow for its usual one."""
        quarantine, cluster = self._quarantine(key), self.cluster
        if quarantine.kind != "slow":
            raise ApiError(
                409,
                "quarantine_not_slow",
                f"{quarantine.describe()} was not found slow, so there is no speed to accept. "
                f"`outrider quarantine lift {key}` tests it again.",
            )
        await self.recorder.quarantines.accept(quarantine)
        self.recorder.measurements.lower_baselines(quarantine)
        for each in cluster.replicas_on(quarantine.host):
            if each.degraded and quarantine.applies(each.host, each.spec.model, each.spec.layout):
                self.recorder.measurements.accept_present_speed(cluster.hosts[each.host], each)
                cluster.put_replica(each, degraded="", starved="")
        cluster.changed()

    def host(self, name: str) -> Host:
        if name not in self.cluster.hosts:
            message = f"No host is named {name!r}. See `outrider status`."
            raise ApiError(404, "host_not_found", message)
        return self.cluster.hosts[name]

    def _quarantine(self, key: str) -> Quarantine:
        if key not in self.state.quarantines.rows:
            message = f"No quarantine has the id {key!r}. See `outrider quarantine ls`."
            raise ApiError(404, "quarantine_not_found", message)
        return self.state.quarantines.rows[key]
