"""Records the effects of verdicts as events, quarantines and measurements, on the leader only."""

from outrider_proxy.cluster import effects
from outrider_proxy.cluster.attached_recorder import AttachedRecorder
from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.cluster.measurement_recorder import MeasurementRecorder
from outrider_proxy.cluster.model_status import ModelStatusWriter
from outrider_proxy.cluster.pruning import Pruner
from outrider_proxy.cluster.quarantine_manager import QuarantineManager
from outrider_proxy.cluster.replacements import ReplacementRecorder
from outrider_proxy.cluster.span_recorder import SpanRecorder
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.store.event_log import EventLog
from outrider_proxy.store.state import State


class Recorder:
    def __init__(self, state: State, cluster: Cluster, events: EventLog) -> None:
        self.quarantines = QuarantineManager(state, cluster, events)
        self.measurements = MeasurementRecorder(state, events, self.quarantines, cluster.hosts)
        self._spans = SpanRecorder(cluster.hosts, events, self.quarantines, self.measurements)
        self._model_status = ModelStatusWriter(state, cluster, events)
        self._attached = AttachedRecorder(state, events, self.quarantines, self._model_status)
        self._pruner = Pruner(state, events)
        self._replacements = ReplacementRecorder(cluster, events)
        self._state = state
        self._cluster = cluster
        self._events = events
        cluster.listeners.append(self._prune)

    def record(self, host: Host, *found: effects.Effect) -> None:
        if self._cluster.role.is_leading:
            for effect in found:
                self._record(host, effect)
                self._replacements.follow(effect)

    def _record(self, host: Host, effect: effects.Effect) -> None:
        state, quarantines, measurements = self._state, self.quarantines, self.measurements
        match effect:
            case effects.HostEvent(kind, message, trouble, evidence):
                self._events.record(
                    kind, message, host=host.name, model=None, trouble=trouble, **evidence
                )
            case effects.HostReported(was_away):
                self._reported(host, was_away=was_away)
            case effects.HostDisconnected():
                when = self._events.clock() if host.leaving else None
                state.clean_shutdowns.note(host.name, when)
            case effects.AgentStarted():
                quarantines.reconsider(host)
            case effects.HostHung(replica):
                quarantines.impose([quarantines.policy(host).for_hung_host(replica)])
            case effects.CardLost(device, was_seen_well):
                policy = quarantines.policy(host)
                quarantines.impose([policy.for_lost_card(device, was_seen_well=was_seen_well)])
            case effects.FilesHashed(model, checksums):
                self._model_status.pin_checksums(model, checksums)
            case effects.AttachedJudged():
                self._attached.judged(host, effect)
            case effects.ReplicaFailed(replica, failure) if replica.spec.attached:
                self._attached.failed(host, replica, failure, self._cluster.policy)
            case effects.ReplicaFailed(replica, failure, is_news):
                measurements.failed(host, replica, failure)
                measurements.suspect_cards(host, replica, failure, is_news=is_news)
            case effects.PartFailed():
                self._spans.part_failed(effect)
            case effects.SpanFailed():
                self._spans.failed(effect)
            case effects.StallChanged(replica):
                measurements.stall_changed(host, replica)
            case effects.ReplicaReady(replica):
                measurements.ready(host, replica)
            case effects.SpeedJudged(replica, workload, None, is_first):
                measurements.healthy(host, replica, workload, is_new=is_first)
            case effects.SpeedJudged(replica, workload, slowdown) if slowdown:
                measurements.degraded(host, replica, workload, slowdown)
            case effects.ProbePassed(replica):
                quarantines.probe_passed(replica)
            case effects.ReplicasChanged(model_name):
                self._model_status.grow_context(model_name)

    def _reported(self, host: Host, *, was_away: bool) -> None:
        self._pruner.follow_cards(host)
        if host.reading.shared != (host.name in self._state.shared.rows):
            self._state.shared.note(host.name, host.reading.shared or None)
        if was_away:
            self._state.clean_shutdowns.note(host.name, None)
        if self._pruner.is_overdue:
            self._prune()

    def _prune(self) -> None:
        if self._cluster.role.is_leading:
            self._pruner.prune(self._cluster.hosts.keys() | self._state.enrolments.rows.keys())
