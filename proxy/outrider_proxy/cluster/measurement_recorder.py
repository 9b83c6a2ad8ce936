"""Records what replicas have shown: footprints, speeds, and the faults that lead to quarantines."""

from collections.abc import Mapping

from msgspec import structs, to_builtins

from outrider_proxy.cluster.quarantine_manager import QuarantineManager
from outrider_proxy.cluster.replica_verdicts import workload_of
from outrider_proxy.estimate import from_reports, network
from outrider_proxy.estimate.workload import Workload
from outrider_proxy.figures import figure
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.measurements import (
    Baseline,
    Place,
    Quarantine,
    Speed,
    Witness,
    speed_key,
    throughput_key,
)
from outrider_proxy.fleet.replicas import Layout, Replica, ReplicaFailure
from outrider_proxy.health import degradation, diagnosis
from outrider_proxy.store.event_log import EventLog
from outrider_proxy.store.state import State, UsualOutput

# An upgrade that leaves less than this share of the speed is worth a warning.
_COSTLY_UPGRADE = 0.8
# A later probe must be this much faster to correct the speed that was measured at the load.
_CORRECTION = 1.1
# Beside busy neighbours, only a speed below this share of the usual one replaces it.
_CLEARLY_SLOWER = 0.75
# Placement goes by a speed that was accepted, or measured under a handicap, for this long. A place
# that it keeps every model from would otherwise never be measured again.
_PROVISIONAL_SECONDS = 6 * 3600


class MeasurementRecorder:
    def __init__(
        self,
        state: State,
        events: EventLog,
        quarantines: QuarantineManager,
        hosts: Mapping[str, Host],
    ) -> None:
        self._hosts = hosts
        self._state = state
        self._events = events
        self._quarantines = quarantines

    def lower_baselines(self, quarantine: Quarantine) -> None:
        """Lower the baselines of a place that was found slow to what it makes now."""
        state, now = self._state, self._events.clock()
        model = state.models.get(quarantine.model or "")
        for key, usual in list(state.baselines.rows.items()):
            place = Place.of_baseline(key)
            is_meant = place.host == quarantine.host and (
                not model or model.files_id == place.files_id
            )
            if is_meant and quarantine.covers(place.build, place.devices):
                speed = usual.speed * (quarantine.speed_share or 1)
                state.baselines.note(key, Baseline(speed, now, usual.versions, accepted=True))
        if (witness := quarantine.witness) and witness.baseline_key and witness.speed:
            state.baselines.note(witness.baseline_key, Baseline(witness.speed, now, accepted=True))

    def accept_present_speed(self, host: Host, replica: Replica) -> None:
        workload, probe = workload_of(self._state, replica), replica.status.probe
        if workload and probe:
            files, now = workload.model.files_id, self._events.clock()
            baseline = Baseline(probe.speed, now, diagnosis.versions(host, replica), accepted=True)
            self._state.baselines.note(degradation.baseline_key(files, host, replica), baseline)
            self._note_speed(host, replica, workload, probe.speed)

    def ready(self, host: Host, replica: Replica) -> None:
        state, status = self._state, replica.status
        speed = status.tokens_per_second
        how_fast = f", at {figure(speed)} tokens/s" if speed else ""
        message = f"{replica.describe()} is ready{how_fast}"
        self._events.about(replica, "replica_ready", message, measured_mib=status.measured_mib)
        self._quarantines.loaded(replica)
        if (workload := workload_of(state, replica)) is None:
            return
        for footprint in from_reports.footprints(workload, host, replica, self._events.clock()):
            # Until it has read a long prompt, an engine may hold less than it will.
            if not (status.postponed and footprint.key in state.footprints.rows):
                state.footprints.note(footprint.key, footprint)
        self._note_output(replica, workload)

    def _note_output(self, replica: Replica, workload: Workload) -> None:
        state, status, files = self._state, replica.status, workload.model.files_id
        # Only the best outcome is certain to be the model's own, and not a fault's.
        is_best = status.probe and status.probe.output == "recited"
        if is_best and not replica.spec.engine_args and files not in state.outputs.rows:
            state.outputs.note(files, UsualOutput("recited"))

    def stall_changed(self, host: Host, replica: Replica) -> None:
        if not replica.status.stalled:
            self._events.about(replica, "replica_recovered", f"{replica.describe()} works again")
            return
        message = f"{replica.describe()} has been silent for longer than its work explains"
        if replica.ready_at is None:
            message = f"the start of {replica.describe()} is stuck"
        self._events.about(replica, "replica_stalled", message, trouble=not host.reading.shared)
        if replica.ready_at is None:
            reason = f"the start of {replica.spec.model} got stuck on it"
            self._suspect(host, replica, reason, is_certain=False)

    def degraded(
        self, host: Host, replica: Replica, workload: Workload, slowdown: degradation.Slowdown
    ) -> None:
        """Record a slowdown that is new, or that has outlasted the lifting of its quarantine."""
        if replica.degraded and not self._quarantines.is_lifted(replica):
            return
        self._events.about(
            replica,
            "replica_degraded",
            f"{replica.describe()} is degraded: {slowdown.verdict}",
            trouble=not host.reading.shared,
            tokens_per_second=round(slowdown.speed, 2),
            expected_tokens_per_second=round(slowdown.expected, 2),
            against=slowdown.against,
            versions=diagnosis.versions(host, replica),
            probe=to_builtins(replica.status.probe, str_keys=True),
        )
        if host.reading.shared:
            # No sensor can rule out its owner as the cause. The replica still loses its traffic.
            return
        found = from_reports.throughput(workload, replica, self._events.clock())
        known = self._known_speed(replica, workload)
        if known > slowdown.speed:
            slowdown = structs.replace(slowdown, share=slowdown.speed / known)
        is_measured = found is not None and slowdown.against != "baseline" and not known
        quarantines = self._quarantines.policy(host).for_slowdown(
            replica, slowdown, is_measured=is_measured
        )
        self._quarantines.impose(quarantines, self._witness(host, replica))
        if found and is_measured:
            # It was never fast, so this is all that is known of the card: for now.
            doubtful = structs.replace(
                found[1], until=max(quarantine.until for quarantine in quarantines)
            )
            self._state.throughputs.note(throughput_key(host.name, found[0]), doubtful)

    def healthy(self, host: Host, replica: Replica, workload: Workload, *, is_new: bool) -> None:
        """Record a speed that is as it should be."""
        if replica.degraded:
            message = f"{replica.describe()} is back at its usual speed"
            self._events.about(replica, "replica_recovered", message)
            self._quarantines.passed(replica, "is back at its usual speed", only_slow=True)
        elif is_new and replica.spec.trial:
            self._quarantines.passed(replica, "has passed its test under load")
        state, files, probe = self._state, workload.model.files_id, replica.status.probe
        key = degradation.baseline_key(files, host, replica)
        earlier = state.baselines.rows.get(key)
        if is_new and earlier and probe:
            self._check_upgrade(host, replica, degradation.solo_speed(probe), earlier)
        raised = degradation.raised_baseline(files, host, replica, earlier, self._events.clock())
        if raised:
            state.baselines.note(key, raised)
        if is_new:
            self._note_output(replica, workload)
            speed = degradation.solo_speed(probe) if probe else replica.status.tokens_per_second
            # A figure that was scaled up for busy neighbours errs high, so only a low one tells.
            if (
                earlier
                and probe
                and probe.neighbours
                and (speed or 0) > _CLEARLY_SLOWER * earlier.speed
            ):
                speed = earlier.speed
            self._note_speed(host, replica, workload, speed or 0)
        elif probe and probe.speed > _CORRECTION * self._known_speed(replica, workload):
            self._note_speed(host, replica, workload, probe.speed)

    def failed(self, host: Host, replica: Replica, failure: ReplicaFailure) -> None:
        self._events.about(
            replica,
            "replica_frozen" if failure.kind == "frozen" else "replica_failed",
            f"{replica.describe()} failed: {failure.message}",
            trouble=True,
            cause=failure.kind,
            under_requests=failure.under_requests,
        )
        self.blame(host, replica, failure)

    def blame(
        self, host: Host, replica: Replica, failure: ReplicaFailure, whole: Layout | None = None
    ) -> None:
        """Keep the model from what it failed on. For a remote part, `whole` is its replica's."""
        workload = workload_of(self._state, replica)
        if workload is None and failure.kind != "wedged":
            return
        now = self._events.clock()
        if (
            workload
            and failure.kind == "out_of_memory"
            and (footprint := from_reports.out_of_memory(workload, host, replica, now, whole))
        ):
            self._state.footprints.note(footprint.key, footprint)
        else:
            quarantines = self._quarantines.policy(host).for_failure(replica, failure)
            self._quarantines.impose(quarantines, self._witness(host, replica))

    def suspect_cards(
        self, host: Host, replica: Replica, failure: ReplicaFailure, *, is_news: bool
    ) -> None:
        if failure.kind == "wedged":
            self._quarantines.drop_suspicions(replica)
        elif failure.kind == "frozen" or (failure.engine_alive and failure.kind != "files"):
            verb = "froze" if failure.kind == "frozen" else "could no longer generate"
            reason = f"the engine of {replica.spec.model} {verb} on it"
            self._suspect(host, replica, reason, is_certain=is_news)

    def _witness(self, host: Host, replica: Replica) -> Witness | None:
        if (workload := workload_of(self._state, replica)) is None:
            return None
        files, probe = workload.model.files_id, replica.status.probe
        key = degradation.baseline_key(files, host, replica)
        return Witness(replica.spec.model, files, key, probe.speed if probe else 0)

    def _check_upgrade(self, host: Host, replica: Replica, speed: float, usual: Baseline) -> None:
        upgrades = diagnosis.upgrades(host, replica, usual)
        if upgrades and speed < _COSTLY_UPGRADE * usual.speed:
            message = (
                f"{replica.describe()} has gone from {figure(usual.speed)} to {figure(speed)} "
                f"tokens/s since {' and '.join(upgrades)}"
            )
            self._events.about(replica, "replica_slower", message, trouble=not host.reading.shared)

    def _known_speed(self, replica: Replica, workload: Workload) -> float:
        key = speed_key(workload.model.files_id, replica.host, replica.spec.layout)
        known = self._state.speeds.rows.get(key)
        return known.tokens_per_second if known else 0

    def _note_speed(self, host: Host, replica: Replica, workload: Workload, speed: float) -> None:
        """Store a speed of generation for placement to go by."""
        state, status, now = self._state, replica.status, self._events.clock()
        if not (speed and status.tokens_per_second):
            return
        files = workload.model.files_id
        usual = state.baselines.rows.get(degradation.baseline_key(files, host, replica))
        is_provisional = (
            (usual and usual.accepted)
            or (status.probe and diagnosis.throttled(status.probe))
            or diagnosis.starvation(host, replica)
        )
        until = now + _PROVISIONAL_SECONDS if is_provisional else None
        key = speed_key(files, replica.host, replica.spec.layout)
        waited = network.cost(workload, replica.spec.layout, host.name, self._hosts).token
        state.speeds.note(key, Speed(speed, status.prompt_tokens_per_second, now, until, waited))
        alone = structs.replace(replica, status=structs.replace(status, tokens_per_second=speed))
        if found := from_reports.throughput(workload, alone, now):
            part = throughput_key(replica.host, found[0])
            state.throughputs.note(part, structs.replace(found[1], until=until))

    def _suspect(self, host: Host, replica: Replica, reason: str, *, is_certain: bool) -> None:
        policy = self._quarantines.policy(host)
        suspicions = policy.for_frozen_cards(replica, reason, is_certain=is_certain)
        self._quarantines.impose(suspicions, self._witness(host, replica))
