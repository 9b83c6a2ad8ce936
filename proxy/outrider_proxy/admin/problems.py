"""Whether all is well. If not: what is wrong, what Outrider did, and what is left to do."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import structs

from outrider_proxy.admin import problems_attached
from outrider_proxy.admin.card_names import with_card_names
from outrider_proxy.admin.problem import Problem, Severity
from outrider_proxy.admin.problem_phrases import (
    MOST_NAMED,
    REMEDIES,
    happened,
    listed,
    remedy_for_slowness,
    sentence,
)
from outrider_proxy.catalog.validation import unknown_hosts
from outrider_proxy.fleet.attached import is_server
from outrider_proxy.fleet.hosts import Device, Host
from outrider_proxy.fleet.measurements import Quarantine
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.snapshot import Fleet, is_stuck
from outrider_proxy.health import states
from outrider_proxy.health.degradation import Fitness, fitness
from outrider_proxy.health.quarantine_policy import FORGIVEN_SECONDS
from outrider_proxy.placement.past_tense import in_past_tense
from outrider_proxy.scheduling.actions import Wait
from outrider_proxy.store.state import Event

_ORDER = ("critical", "warning", "notice")
_FAILURES = ("crashed", "frozen", "garbage", "unreliable")


def find_problems(
    fleet: Fleet,
    waits: Mapping[str, Wait],
    events: Sequence[Event],
    now: float,
    others: Sequence[Problem] = (),
) -> list[Problem]:
    """The fleet's problems and the `others`, the worst first."""
    found = [*others]
    for each in _ProblemFinder(fleet, events, now).all(waits):
        found.append(structs.replace(each, what=with_card_names(each.what, fleet.hosts, each.host)))
    return sorted(found, key=lambda each: _ORDER.index(each.severity))


class _ProblemFinder:
    def __init__(self, fleet: Fleet, events: Sequence[Event], now: float) -> None:
        self._moves = [each for each in events if each.kind == "replica_moved"]
        self._fleet = fleet
        self._now = now
        self._quarantines = {each.key: each for each in states.quarantines(fleet, now)}
        # The keys of the quarantines that another problem has reported.
        self._reported: set[str] = set()
        self._has_gpus = any(host.reading.devices for host in fleet.hosts.values())

    def all(self, waits: Mapping[str, Wait]) -> Iterator[Problem]:
        fleet = self._fleet
        yield from (self._wait(each) for each in waits.values() if each.model in fleet.models)
        yield from self._reconnecting()
        yield from self._silent("lost", "disconnected")
        yield from self._silent("frozen", "stopped reporting")
        for _, host in sorted(fleet.hosts.items()):
            yield from self._drain(host)
            if host.reading.withdrawn and not host.is_away:
                what, done = f"{host.name} is {host.condition}.", "Nothing new starts there."
                yield Problem(f"withdrawn {host.name}", "notice", what, done, None, host.name)
            elif not host.is_away and host.state != "frozen":
                yield from self._host(host)
        for key, quarantine in fleet.measurements.quarantines.items():
            if key in self._reported or quarantine.host not in fleet.hosts:
                continue
            if is_server(quarantine.build):
                host, served = (
                    fleet.hosts[quarantine.host],
                    self._where_served([quarantine.model or ""]),
                )
                yield from problems_attached.of_failure(host, quarantine, served, self._now)
            elif key in self._quarantines or quarantine.retest_at is not None:
                yield self._quarantine(quarantine)
            elif self._is_recent_failure(quarantine):
                yield self._past_failure(quarantine)

    def _wait(self, wait: Wait) -> Problem:
        name, key = wait.model, f"waiting {wait.model}"
        if not wait.hopeless:
            what = sentence(f"{name}: {wait.reason}")
            return Problem(key, "notice", what, None, None, model=name)
        is_served, model = bool(self._serving(name)), self._fleet.models.get(name)
        mistyped = unknown_hosts(model.settings.on if model else (), self._fleet.hosts)
        todo = "Add a host, free some memory, or change its settings with `outrider model set`."
        if mistyped:
            todo = f"{mistyped[0]} Change it with `outrider model set --on`."
        elif model and model.settings.is_attached:
            todo = "Mend the server, or give the model another with `outrider model set --source`."
        return Problem(
            key,
            "warning" if is_served else "critical",
            f"{name} {'lacks a replica' if is_served else 'cannot be loaded'}. {wait.reason}",
            self._where_served([name])
            if is_served
            else "Its requests get a 503 until a host can take it.",
            todo,
            model=name,
        )

    def _reconnecting(self) -> Iterator[Problem]:
        hosts = self._fleet.hosts.values()
        if names := sorted(each.name for each in hosts if each.condition == "reconnecting"):
            what = f"Waiting for hosts to reconnect: {listed(names)}."
            done = "The proxy has just started. Models that they still run are kept."
            yield Problem("reconnecting", "notice", what, done, None)

    def _silent(self, state: str, verb: str) -> Iterator[Problem]:
        """A problem for each silent host, or one for many, since that is likely the network."""
        hosts = self._fleet.hosts.values()
        names = sorted(each.name for each in hosts if each.condition == state)
        for group in [names] if len(names) > MOST_NAMED else [[name] for name in names]:
            models = [r.spec.model for name in group for r in self._replicas(name) if r.wanted]
            if host := (group[0] if len(group) == 1 else None):
                what, todo = f"{host} has {verb}.", "Check its power, its network and its agent."
                if state == "lost":
                    todo += f" If it is gone for good: `outrider host rm {shlex.quote(host)}`."
            else:
                what = f"{len(group)} hosts have {verb}: {listed(group)}."
                todo = "Check the network between them and the proxy."
            service = (
                self._where_served(models) or "Models start on other hosts as they are needed."
            )
            done = f"No requests go there. {service}"
            yield Problem(f"{state} {host or ''}", self._severity(models), what, done, todo, host)

    def _drain(self, host: Host) -> Iterator[Problem]:
        name = host.name
        if name in self._fleet.drains:
            left = listed(each.spec.model for each in self._replicas(name))
            yield Problem(
                f"draining {name}",
                "notice",
                f"{name} is being drained." if left else f"{name} is drained.",
                f"Nothing new starts there. Still on it: {left}."
                if left
                else "Nothing starts there, also after its agent restarts.",
                f"When it may take models again: `outrider undrain {shlex.quote(name)}`.",
                name,
            )

    def _host(self, host: Host) -> Iterator[Problem]:
        name, replicas = host.name, self._replicas(host.name)
        for index, text in enumerate(host.reading.problems):
            doctor = f"`outrider doctor` on {name} says more."
            yield Problem(f"host {name} {index}", "warning", f"{name}: {text}", None, doctor, name)
        for device in host.reading.devices:
            yield from self._card(host, device)
        yield from problems_attached.of_servers(host)
        for replica in replicas:
            if replica.wanted and replica.spec.attached:
                served = self._where_served([replica.spec.model])
                yield from problems_attached.of_replica(replica, served)
            elif replica.wanted and not replica.spec.part_of:
                yield from self._replica(host, replica)

    def _card(self, host: Host, device: Device) -> Iterator[Problem]:
        card, key = f"GPU {device.id} of {host.name}", f"card {host.name} {device.id}"
        if device.fault:
            on_it = (r for r in self._replicas(host.name) if device.id in r.spec.layout.devices)
            models = [each.spec.model for each in on_it]
            for suspect in (False, True):
                own = Quarantine(host.name, None, None, (device.id,), "", 0, 0, suspect=suspect)
                self._reported.add(own.key)
            done = f"It will be tested under load when it is back. {self._where_served(models)}"
            what = sentence(f"{card} is lost: {device.fault}")
            severity = self._severity(models)
            yield Problem(key, severity, what, done.strip(), REMEDIES["lost"], host.name)
        elif device.is_stale:
            yield Problem(
                key,
                "warning",
                f"The sensors of {card} do not answer.",
                "Its replicas are kept, and none is started on it.",
                "The driver may hang. Look for its errors in `dmesg`; a reboot may be needed.",
                host.name,
            )
        elif device.undriven:
            yield Problem(
                key,
                "notice" if device.integrated else "warning",
                sentence(f"{card} is idle: {device.undriven}"),
                "Models are placed without it.",
                f"`outrider doctor` on {host.name} shows which engine drives which card.",
                host.name,
            )

    def _replica(self, host: Host, replica: Replica) -> Iterator[Problem]:
        model, layout, key = replica.spec.model, replica.spec.layout, f"replica {replica.id}"
        if replica.status.stalled:
            what = f"{replica.describe()} has stopped making tokens."
            done = "It gets no new requests, and is replaced if it stays silent."
            if is_stuck(replica):
                what = f"The start of {replica.describe()} is stuck."
                done = "Nothing waits for it, and it is stopped if it stays silent."
            severity, done = self._severity([model]), f"{done} {self._where_served([model])}"
            yield Problem(key, severity, what, done, "Nothing yet.", host.name, model)
        elif replica.degraded or replica.starved:
            yield self._slow_replica(host, replica)
        elif layout.offload != "gpu" and self._has_gpus:
            beside_a_card = any(not each.integrated for each in host.reading.devices)
            known = self._fleet.models.get(model)
            is_pinned = known and known.settings.on
            why = "It was put where `--on` allows" if is_pinned else "That was the best place then"
            yield Problem(
                key,
                "warning" if layout.offload == "cpu" and beside_a_card else "notice",
                f"{model} runs on {host.name}, on {layout.describe()}.",
                sentence(f"{why}: {in_past_tense(replica.spec.reason)}"),
                "`outrider plan` with its source shows what would fit on GPUs.",
                host.name,
                model,
            )

    def _slow_replica(self, host: Host, replica: Replica) -> Problem:
        model, quarantines = replica.spec.model, self._fleet.measurements.quarantines.values()
        slow = [
            each
            for each in quarantines
            if each.kind == "slow"
            and (each.needs_trial or each.key in self._quarantines)
            and each.applies(host.name, model, replica.spec.layout)
        ]
        quarantine = max(slow, key=lambda each: each.until, default=None)
        self._reported.update([quarantine.key] if quarantine else [])
        done = "It serves only until a faster place is ready."
        if replica.starved:
            done = "It is not loaded again on that CPU, which could not help."
        return Problem(
            f"replica {replica.id}",
            "warning",
            sentence(f"{replica.describe()} is slow: {replica.degraded or replica.starved}"),
            f"{done} {self._where_served([model])}",
            remedy_for_slowness(quarantine, host.name, is_starved=bool(replica.starved)),
            host.name,
            model,
            quarantine.key if quarantine and quarantine.key in self._quarantines else None,
            quarantine.key if quarantine else None,
        )

    def _quarantine(self, quarantine: Quarantine) -> Problem:
        """The problem of a quarantine, a suspect card, or a lifted place that awaits its test."""
        host, since = quarantine.host, quarantine.since
        moves = (e for e in self._moves if e.evidence["origin"] == host and e.time >= since)
        models = [quarantine.model] if quarantine.model else [e.model for e in moves if e.model]
        models += [quarantine.witness.model] if quarantine.witness else []
        todo = REMEDIES.get(quarantine.kind, f"Read `outrider logs {shlex.quote(host)}`.")
        if quarantine.kind == "slow":
            todo = remedy_for_slowness(quarantine, host)
        if quarantine.banned:
            done = "That place is banned."
            todo += f" Then lift the ban: `outrider quarantine lift {quarantine.key}`."
        elif quarantine.holds(self._now):
            then = "tested under load" if quarantine.needs_trial else "tried again"
            done = f"That place is in quarantine, and will then be {then}."
        elif quarantine.suspect:
            done = "It is a last resort until a generation has passed on it, and will be tested."
        elif quarantine.retest_at is not None and quarantine.devices:
            done = "Its quarantine was lifted. It is tested as soon as a loaded model fits there."
        elif quarantine.retest_at is not None:
            done = "Its quarantine was lifted. The next replica that runs there is its test."
        else:
            done = "That place must pass a test under load before it serves."
        is_listed = quarantine.key in self._quarantines
        return Problem(
            f"quarantine {quarantine.key}",
            "warning" if is_listed or states.blames_cards(quarantine) else "notice",
            happened(quarantine),
            f"{done} {self._where_served(models)}".strip(),
            todo,
            quarantine.host,
            quarantine.model,
            quarantine.key if is_listed else None,
            quarantine.key if quarantine.kind == "slow" else None,
        )

    def _is_recent_failure(self, quarantine: Quarantine) -> bool:
        """Whether to report a past failure. One that made a card suspect is reported as that."""
        untested = self._fleet.awaiting_a_test.get(quarantine.host, ())
        if any(each.suspect and each.covers("", quarantine.devices or ()) for each in untested):
            return False
        is_recent = self._now - quarantine.since < FORGIVEN_SECONDS
        return quarantine.model in self._fleet.models and quarantine.kind in _FAILURES and is_recent

    def _past_failure(self, quarantine: Quarantine) -> Problem:
        """The problem of a failure that is over, for someone who looks a minute later."""
        models = [quarantine.model] if quarantine.model else []
        return Problem(
            f"failure {quarantine.key}",
            "notice" if self._severity(models) == "warning" else "critical",
            happened(quarantine),
            f"That engine was stopped. {self._where_served(models)}",
            f"Nothing, unless it recurs. `outrider logs {shlex.quote(quarantine.host)}` "
            "has its output.",
            quarantine.host,
            quarantine.model,
        )

    def _replicas(self, host: str) -> Sequence[Replica]:
        return self._fleet.replicas_by_host.get(host, ())

    def _serving(self, model: str) -> list[Replica]:
        replicas = self._fleet.replicas_by_model.get(model, ())
        return [r for r in replicas if fitness(self._fleet.hosts[r.host], r) != Fitness.UNFIT]

    def _severity(self, models: Iterable[str]) -> Severity:
        """Critical if one of these models should be served now, and is not."""
        fleet = self._fleet
        for name in models:
            is_kept = name in fleet.models and fleet.models[name].settings.replicas
            if (is_kept or name in fleet.demand) and not self._serving(name):
                return "critical"
        return "warning"

    def _where_served(self, models: Iterable[str]) -> str:
        """Sentences that say where these models run or start now."""
        sentences = []
        for name in [each for each in dict.fromkeys(models) if each in self._fleet.models][
            :MOST_NAMED
        ]:
            wanted = (each for each in self._fleet.replicas_by_model.get(name, ()) if each.wanted)
            starting = listed(r.host for r in wanted if not (r.is_ready or r.status.stalled))
            serving = listed(each.host for each in self._serving(name))
            parts = [f"is served by {serving}"] if serving else []
            parts += [f"is starting on {starting}"] if starting else []
            sentences.append(f"{name} {', and '.join(parts) or 'has no working replica'}.")
        return " ".join(sentences)
