"""Keeps the live state up to date, as agents connect, report, fall silent and leave."""

from outrider_protos.errors import OutriderError
from outrider_protos.link import OLDEST_PROTOCOL
from outrider_proxy.cluster import effects, part_verdicts, replica_verdicts
from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.cluster.host_verdicts import HostMonitor
from outrider_proxy.cluster.orders import Orders
from outrider_proxy.cluster.recorder import Recorder
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.replicas import Replica, ReplicaStatus
from outrider_proxy.fleet.report import Report
from outrider_proxy.link.session import Session
from outrider_proxy.scheduling import moves
from outrider_proxy.store.event_log import EventLog
from outrider_proxy.store.state import State

# A session that has reported this lately is alive, and a second one under its name is refused.
_ALIVE_SECONDS = 5
# After the proxy's start, a host is shown as lost only when it has had this long to come back.
_RECONNECT_SECONDS = 15


class ReportHandler:
    def __init__(
        self, state: State, cluster: Cluster, events: EventLog, recorder: Recorder, orders: Orders
    ) -> None:
        self.sessions, self.role = cluster.sessions, cluster.role
        # Silence from before this time is the proxy's own: it was stopped, or its host slept.
        self.awake_since = events.clock()
        # The proxy itself is about to end, so a link that closes says nothing about its host.
        self.is_closing = False
        self._state = state
        self._cluster = cluster
        self._clock = events.clock
        self._record = recorder.record
        self._orders = orders
        self._monitor = HostMonitor()
        self._awaited_until: float | None = events.clock() + _RECONNECT_SECONDS
        state.journal.listeners.append(self.follow_store)

    def connect(self, session: Session) -> None:
        name, hello = session.host, session.hello
        if hello.protocol < OLDEST_PROTOCOL:
            raise OutriderError(
                f"This agent ({hello.version}) speaks protocol {hello.protocol}, and the proxy "
                f"needs at least {OLDEST_PROTOCOL}. Upgrade Outrider on this host."
            )
        if earlier := self.sessions.get(name):
            alive = self._clock() - self._cluster.hosts[name].reported_at < _ALIVE_SECONDS
            if alive and earlier.hello.instance != hello.instance:
                raise OutriderError(
                    f"Another agent is connected as {name}. If this host is a copy of that one, "
                    "give it another --name."
                )
            self.disconnect(earlier)
        self.sessions[name] = session
        self._cluster.hosts.setdefault(name, Host(name, "lost"))

    def disconnect(self, session: Session) -> None:
        session.close()
        name, cluster = session.host, self._cluster
        if self.sessions.get(name) is not session:
            return
        del self.sessions[name]
        # If the host comes back with its replicas, they are adopted.
        replicas = cluster.replicas_on(name)
        for replica in replicas:
            cluster.remove_replica(replica)
        host = cluster.hosts[name]
        if not host.is_away:
            state = "offline" if host.leaving else "lost"
            cluster.update_host(name, state=state, paths={}, leaving=False)
            self._record(host, effects.HostDisconnected())
            if not self.is_closing:
                self._record(host, self._monitor.left(host), effects.ReplicasLost(replicas))
        cluster.changed()

    def relay_opened(self, session: Session) -> None:
        self._cluster.changed()

    def report(self, session: Session, report: Report) -> None:
        name, hello, cluster = session.host, session.hello, self._cluster
        if self.sessions.get(name) is not session:
            return
        if report.leaving and self.is_closing:
            return  # The agent of `outrider up` ends with its proxy, and comes back with it.
        before = cluster.hosts[name]
        is_draining = report.leaving or name in self._state.drains.rows
        host = cluster.update_host(
            name,
            state="draining" if is_draining else "healthy",
            reading=report.host,
            version=hello.version,
            reported_at=self._clock(),
            files=report.files,
            leaving=report.leaving,
            is_awaited=False,
        )
        self.role.saw(report.epoch)
        joined = self._monitor.joined(host, hello.boot, hello.instance) if before.is_away else []
        of_host = self._monitor.compare(before, host)
        of_cards = self._monitor.compare_cards(before, host)
        self._record(host, effects.HostReported(before.is_away), *joined, *of_host, *of_cards)
        changed = self._update_replicas(host, report, adopt=before.is_away)
        changed |= before.reading.attached != host.reading.attached
        if changed or of_cards or (before.state, before.leaving) != (host.state, host.leaving):
            cluster.changed()
        self._orders.send(name)

    def notice_silence(self) -> None:
        """Mark each host as frozen that has not reported for too long."""
        cluster, now, changed = self._cluster, self._clock(), False
        for name, session in self.sessions.items():
            host = cluster.hosts[name]
            silence = now - max(host.reported_at, self.awake_since)
            if silence > cluster.policy.silent_seconds and host.state in ("healthy", "draining"):
                cluster.update_host(name, state="frozen")
                replicas = cluster.replicas_on(name)
                self._record(host, self._monitor.froze(host, session.hello.boot, replicas, silence))
                self._record(host, effects.ReplicasLost(replicas))
                changed = True
        if self._awaited_until is not None and now >= self._awaited_until:
            self._awaited_until = None
            for name in [each.name for each in cluster.hosts.values() if each.is_awaited]:
                cluster.update_host(name, is_awaited=False)
        if changed:
            cluster.changed()

    def follow_store(self) -> None:
        """Catch up with hosts that were enrolled or removed, and speeds that were accepted."""
        cluster, hosts = self._cluster, self._cluster.hosts
        for session in [each for each in self.sessions.values() if not each.is_enrolled()]:
            # The host is marked as away first, so that its going raises no alarm.
            hosts[session.host] = Host(session.host, "offline")
            self.disconnect(session)
        enrolled = self._state.enrolments.rows
        for name in enrolled.keys() - hosts.keys():
            hosts[name] = Host(name, "lost")
        for name in hosts.keys() - enrolled.keys() - self.sessions.keys():
            del hosts[name]
        for replica in [each for each in cluster.replicas.values() if each.degraded]:
            if replica_verdicts.is_speed_accepted(self._state, hosts[replica.host], replica):
                cluster.put_replica(replica, degraded="")
        cluster.changed()

    def _update_replicas(self, host: Host, report: Report, *, adopt: bool) -> bool:
        """Take in the host's replicas. Return whether any changed its state or its fitness."""
        cluster, is_leading = self._cluster, self.role.is_leading
        statuses = {each.id: each for each in report.replicas}
        for spec in report.specs:
            if spec.id not in cluster.with_parts and spec.id in statuses:
                # Later on, an unknown replica is one that was stopped before it first reported.
                wanted = (adopt or not is_leading) and statuses[spec.id].state != "stopping"
                cluster.put_replica(Replica(host.name, spec, ReplicaStatus(spec.id), wanted))
        changed = False
        for key in [each.id for each in cluster.replicas_on(host.name)]:
            # One part's failure changes the others, which may be on this host too.
            replica, status = cluster.with_parts[key], statuses.get(key)
            if status is None and not (replica.wanted and is_leading):
                cluster.remove_replica(replica)
                changed = True
            elif status is not None and status != replica.status:
                changed |= self._update_replica(host, replica, status, adopt=adopt)
        return changed if is_leading else self._forget_own_stops(host.name) or changed

    def _update_replica(
        self, host: Host, before: Replica, status: ReplicaStatus, *, adopt: bool
    ) -> bool:
        cluster, model, now = self._cluster, before.spec.model, self._clock()
        policy = cluster.policy
        replica, found = replica_verdicts.judge(
            self._state, cluster.hosts, before, status, policy, now
        )
        failed = next((each for each in found if isinstance(each, effects.ReplicaFailed)), None)
        verdict = failed and part_verdicts.attributed(cluster, failed, is_news=not adopt)
        self._record(
            host, *(each for each in found if each is not failed), *filter(None, [verdict])
        )
        cluster.put_replica(replica)
        if verdict and (replica.spec.part_of or replica.spec.layout.parts):
            # A replica is all its parts, so none outlives the one that failed.
            is_judged = replica.is_judged or part_verdicts.is_final(verdict)
            ending = {"wanted": False, "evacuating": True, "is_judged": is_judged}
            self._orders.send_all(cluster.update_all_parts(replica, **ending) - {host.name})
        # A move counts once it is ready. After a failed load, the next best place gets a turn.
        if replica.spec.replaces and replica.ready_at != before.ready_at and not adopt:
            cluster.moves[model] = moves.counted(cluster.moves.get(model), policy, now)
        if changed := _routing_state(replica) != _routing_state(before):
            self._record(host, effects.ReplicasChanged(model))
        return changed

    def _forget_own_stops(self, host: str) -> bool:
        """Take back stops that were ordered as the lease ran out, and that the host refused."""
        changed = False
        for replica in self._cluster.replicas_on(host):
            if replica.status.state == "ready" and not (replica.wanted or replica.evacuating):
                self._cluster.put_replica(replica, wanted=True)
                changed = True
        return changed


def _routing_state(replica: Replica) -> tuple[object, ...]:
    status = replica.status
    return status.state, status.silent, status.stalled, replica.wanted, bool(replica.degraded)
