"""Moving a replica: a replacement starts elsewhere, and takes over only if it proves better."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct, structs

from outrider_proxy.figures import figure
from outrider_proxy.fleet.hosts import HostReading
from outrider_proxy.fleet.measurements import Quarantine, speed_key
from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.policy import Policy
from outrider_proxy.fleet.replicas import Layout, Replica
from outrider_proxy.fleet.snapshot import Fleet, Moves, is_stuck
from outrider_proxy.health import diagnosis
from outrider_proxy.health.quarantine_policy import NO_TRIAL
from outrider_proxy.placement import last_resorts, sizing
from outrider_proxy.placement.layouts import Option
from outrider_proxy.placement.place import place

# It takes a larger expected gain to start a move than a measured one to finish it.
_EXPECTED_GAIN, _MEASURED_GAIN = 1.3, 1.15
# A restart cannot be taken back, and leaves the model without a replica for one load.
_RESTART_GAIN = 1.5
_DEGRADED_COOLDOWN_SECONDS = 5
_MOST_DOUBLINGS = 6
_NOT_ON_GPUS = "cannot hold it wholly on a fast GPU"
_SPAN_REST_SECONDS, _SPANS_REMEMBERED_SECONDS = 300, 24 * 3600


class Proposal(NamedTuple):
    choice: sizing.Choice
    reason: str
    # The id of the replica whose place it takes, if it proves better.
    replaces: str


class Offer(NamedTuple):
    """What another place has over a replica's own, or else why it is not worth a move."""

    advantage: str | None = None
    # Completes a sentence whose subject is the other place.
    obstacle: str | None = None
    is_too_slow: bool = False


class Outcome(Struct, frozen=True):
    replacement_wins: bool
    reason: str


def counted(earlier: Moves | None, policy: Policy, now: float) -> Moves:
    """A model's record of moves, with one more replacement that became ready now."""
    if earlier is None or now - earlier.last_at > 4 * _cooldown(earlier, policy.settle_seconds):
        return Moves(now)
    return Moves(now, earlier.in_a_row + 1)


def may_move(replica: Replica, fleet: Fleet, policy: Policy, now: float) -> bool:
    return not replica.status.postponed and now >= may_move_at(replica, fleet, policy)


def may_move_at(replica: Replica, fleet: Fleet, policy: Policy) -> float:
    """When a replica's cooldown is over. Each move in a row doubles it."""
    if replica.ready_at is None:
        return math.inf
    settled = -math.inf if replica.degraded else replica.ready_at + policy.settle_seconds
    moves = fleet.moves.get(replica.spec.model)
    first = min(_DEGRADED_COOLDOWN_SECONDS if replica.degraded else math.inf, policy.settle_seconds)
    return max(settled, moves.last_at + _cooldown(moves, first)) if moves else settled


def vacated(fleet: Fleet, replica: Replica) -> Fleet:
    """The snapshot in which a replica keeps its memory, but is no sibling to keep away from."""
    leaving = structs.replace(replica, wanted=False)
    return structs.replace(fleet, replicas={**fleet.replicas, replica.id: leaving})


def best_other_place(
    model: Model, replica: Replica, fleet: Fleet, now: float
) -> tuple[sizing.Choice, Fleet]:
    """Where a replacement would start, and the snapshot in which that was chosen."""
    fleet = _without_futile_places(replica, vacated(fleet, replica))
    return sizing.choose(model, model.context or replica.spec.config.context, fleet, now), fleet


def propose(model: Model, replica: Replica, fleet: Fleet, now: float) -> Proposal | None:
    if replica.degraded:
        fleet = _without_futile_places(replica, vacated(fleet, replica))
        return _propose_for_degraded(model, replica, fleet, now)
    choice, fleet = best_other_place(model, replica, fleet, now)
    advantage = weigh(replica, choice, fleet, now).advantage
    reason = f"moving from {replica.host}, for {advantage}"
    return Proposal(choice, reason, replica.id) if advantage else None


def reason_to_restart(model: Model, replica: Replica, fleet: Fleet, now: float) -> str | None:
    """Why an idle replica should stop and start again, in a place that needs its own memory.

    This is only for a move to or from a span, whose old and new places nearly always overlap.
    """
    layout = replica.spec.layout
    pools = layout.parts or (layout.offload != "gpu" and fleet.hosts[replica.host].reading.pool)
    if not pools or fleet.is_busy(replica) or fleet.demand or has_silent_card(replica, fleet):
        return None
    fleet = _without_futile_places(replica, vacated(fleet, replica))
    context = model.context or replica.spec.config.context
    choice = sizing.choose(model, context, fleet, now, {replica.id})
    option = choice.option
    if option is None or not (layout.parts or option.layout.parts):
        return None
    # A replica that works is not given up for a place that has yet to pass a test.
    quarantines = last_resorts.applying(fleet.measurements.quarantines, model.name, option)
    if any(each.needs_trial or each.kind in NO_TRIAL for each in quarantines):
        return None
    advantage = weigh(replica, choice, fleet, now, _RESTART_GAIN).advantage
    hosts = " and ".join(sorted(option.hosts))
    return advantage and f"it starts again on {hosts}, for {advantage}"


def has_silent_card(replica: Replica, fleet: Fleet) -> bool:
    return any(
        device.is_stale and device.id in part.layout.devices
        for part in replica.spec.layout.all_parts(replica.host)
        if part.host in fleet.hosts
        for device in fleet.hosts[part.host].reading.devices
    )


def weigh(
    replica: Replica,
    choice: sizing.Choice,
    fleet: Fleet,
    now: float,
    needed_gain: float = _EXPECTED_GAIN,
) -> Offer:
    """Whether the choice is expected to be worth a move."""
    model, option = choice.workload.model, choice.option
    if option is None or option.tight:
        return Offer(obstacle="may not have enough free memory")
    if option.suspect:
        return Offer(obstacle="has a suspect card, which must first pass a test")
    if option.fallback and _is_on_one_hosts_gpus(replica.host, replica.spec.layout):
        return Offer(obstacle=_NOT_ON_GPUS)
    if not _is_worth_a_try(option, replica, fleet, now):
        return Offer(obstacle="would span hosts, and the last span that was tried was no faster")
    speed = _usual_speed(model, replica, fleet)
    if replica.degraded:
        speed = replica.status.tokens_per_second
    elif speed and not option.measured and _are_like_spans(option.layout, replica.spec.layout):
        # An estimate is compared with an estimate, as all of a model's spans may fall short of it.
        speed = max(speed, _estimate_for_its_hosts(replica, choice, fleet, now))
    gain = option.tokens_per_second / speed if speed else 1
    # A place that is in quarantine for slowness can be worth a move only for its speed.
    quarantines = last_resorts.applying(fleet.measurements.quarantines, model.name, option)
    if gain < _EXPECTED_GAIN and any(each.holds(now) for each in quarantines):
        return Offer(obstacle="is in quarantine for slowness")
    # Slots that cost a span nothing are no reason to stay on a fallback, nor the other way round.
    is_like = len(option.layout.parts) == len(replica.spec.layout.parts)
    if is_like and choice.workload.config.slots < replica.spec.config.slots:
        needed_gain = math.inf
    offer = _offer(model, replica, option.host, option.layout, fleet, gain, needed_gain)
    if not speed and offer.is_too_slow:
        return Offer(obstacle="is not known to be faster, as this replica has no measured tokens/s")
    return offer


def compare(model: Model, current: Replica, replacement: Replica, fleet: Fleet) -> Outcome:
    """Whether a ready replacement beats the current replica, by what was measured."""
    new, old = _probed_speed(replacement), _probed_speed(current)
    if not current.degraded:
        old = _usual_speed(model, current, fleet) or old
    speeds = f"{figure(new)} tokens/s against {figure(old)}"
    gain = new / old if old else math.inf
    if current.degraded:
        return Outcome(gain >= _MEASURED_GAIN, speeds)
    if (replacement.degraded and gain < _MEASURED_GAIN) or new < (model.settings.min_speed or 0):
        return Outcome(False, speeds)
    others = {key: each for key, each in fleet.replicas.items() if key != replacement.id}
    place = (replacement.host, replacement.spec.layout, structs.replace(fleet, replicas=others))
    advantage = _offer(model, current, *place, gain, _MEASURED_GAIN).advantage
    return Outcome(bool(advantage), f"{advantage}; {speeds}" if advantage else speeds)


def best_first(
    model: Model, replicas: Sequence[Replica], works: Callable[[Replica], bool]
) -> list[Replica]:
    """Sort replicas in placement's order, so that those which are kept need not move."""
    keys = {each.id: (not works(each), *_sort_key(model, each)) for each in replicas}
    ranks, on_host = {}, Counter[str]()
    for replica in sorted(replicas, key=lambda each: keys[each.id]):
        *tier, slowness = keys[replica.id]
        ranks[replica.id] = (*tier, on_host[replica.host], slowness)
        on_host[replica.host] += 1
    return sorted(replicas, key=lambda each: ranks[each.id])


def _is_on_one_hosts_gpus(host: str, layout: Layout) -> bool:
    return layout.offload == "gpu" and len(layout.hosts(host)) == 1


def _sort_key(model: Model, replica: Replica) -> tuple[float, float]:
    layout = replica.spec.layout
    is_whole = _is_on_one_hosts_gpus(replica.host, layout) and not replica.degraded
    gpus = layout.gpus if model.settings.prefer == "fewest-gpus" else 1
    return gpus if is_whole else math.inf, -_probed_speed(replica)


def _propose_for_degraded(
    model: Model, replica: Replica, fleet: Fleet, now: float
) -> Proposal | None:
    """A move to a faster place; failing that, once, a new process in the same place."""
    first_slowdowns = {
        key
        for key, each in fleet.measurements.quarantines.items()
        if (each.kind, each.count, each.model) == ("slow", 1, model.name)
        and (each.speed_share or 1) < 1
        and each.applies(replica.host, model.name, replica.spec.layout)
    }
    for ignored in (set(), first_slowdowns) if first_slowdowns else (set(),):
        seen = last_resorts.without_quarantines(fleet, ignored)
        choice = sizing.choose(model, model.context or replica.spec.config.context, seen, now)
        option = choice.option
        if (
            option
            and _is_clearly_faster(option, replica)
            and _is_worth_a_try(option, replica, fleet, now)
        ):
            return Proposal(choice, f"replacing the degraded replica on {replica.host}", replica.id)
    return None


def _without_futile_places(replica: Replica, fleet: Fleet) -> Fleet:
    """The fleet, closed wherever a new process would meet what is known to slow this replica."""
    host, probe = fleet.hosts[replica.host], replica.status.probe
    is_starved = bool(diagnosis.starvation(host, replica))
    places: dict[tuple[str, tuple[str, ...] | None], str] = {}
    busy = "its CPU is too busy for a move to help"
    if probe and replica.degraded:
        places |= {(host.name, (each,)): "it is throttled" for each in diagnosis.throttled(probe)}
    if is_starved and (replica.degraded or not replica.spec.layout.shares):
        # Its host's GPUs would still help a replica that is on the CPU.
        places[host.name, None if replica.spec.layout.shares else ()] = busy
    if is_starved or not replica.degraded:
        # What a CPU made, or is expected to make, holds only while it is free.
        hosts = (h for h in fleet.hosts.values() if diagnosis.is_cpu_busy(h.reading.cpu_percent))
        places |= {(each.name, ()): busy for each in hosts}
    futile = {
        f"futile {name} {gpus}": Quarantine(name, None, None, gpus, why, 0, math.inf)
        for (name, gpus), why in places.items()
    }
    return last_resorts.with_quarantines(fleet, {**fleet.measurements.quarantines, **futile})


def _are_like_spans(layout: Layout, other: Layout) -> bool:
    return bool(layout.parts and other.parts) and layout.offload == other.offload


def _estimate_for_its_hosts(
    replica: Replica, choice: sizing.Choice, fleet: Fleet, now: float
) -> float:
    names = replica.spec.layout.hosts(replica.host)
    # The other hosts stay in the snapshot, without hardware: the files may come from them.
    hosts = {
        name: host if name in names else structs.replace(host, reading=HostReading())
        for name, host in fleet.hosts.items()
    }
    unmeasured = structs.replace(fleet.measurements, speeds={})
    among = structs.replace(fleet, hosts=hosts, measurements=unmeasured)
    option = place(choice.workload, among, now, {replica.id})
    return option.tokens_per_second if option else 0


def _is_worth_a_try(option: Option, replica: Replica, fleet: Fleet, now: float) -> bool:
    """Whether to try a span that is not measured. Each that has disappointed doubles the rest.

    Hosts combine in too many ways to try them all, as one can with single cards.
    """
    if option.measured or not option.layout.parts:
        return True
    files_id = fleet.models[replica.spec.model].files_id
    own = speed_key(files_id, replica.host, replica.spec.layout)
    enough = _MEASURED_GAIN * (replica.status.tokens_per_second or 0)
    tried = [
        speed.time
        for key, speed in fleet.measurements.speeds.items()
        if speed.network_seconds and key.startswith(f"{files_id} ") and key != own
        if speed.tokens_per_second < enough and now - speed.time < _SPANS_REMEMBERED_SECONDS
    ]
    return not tried or now - max(tried) >= _SPAN_REST_SECONDS * 2 ** min(
        len(tried), _MOST_DOUBLINGS
    )


def _is_clearly_faster(option: Option, replica: Replica) -> bool:
    status = replica.status
    if status.tokens_per_second:
        return option.tokens_per_second >= _EXPECTED_GAIN * status.tokens_per_second
    return option.prompt_tokens_per_second >= _EXPECTED_GAIN * _probed_speed(replica)


def _offer(
    model: Model,
    current: Replica,
    host: str,
    layout: Layout,
    fleet: Fleet,
    gain: float,
    needed_gain: float,
) -> Offer:
    """What another place has over the current's, in placement's own order of preference."""
    old = current.spec.layout
    before, after = len(old.hosts(current.host)), len(layout.hosts(host))
    if before > 1 or after > 1:
        # A span on GPUs competes with fallbacks by speed. Pooled RAM yields to all else.
        if _is_on_one_hosts_gpus(current.host, old) or (after > before and not layout.gpus):
            return Offer(obstacle=f"would need {after} hosts in place of {before}")
        is_enough = _is_on_one_hosts_gpus(host, layout) or not old.gpus
        if after < before and (is_enough or (gain >= 1 and layout.offload == old.offload)):
            return Offer(f"fewer hosts ({after} in place of {before})")
    elif (old.offload == "gpu") != (layout.offload == "gpu"):
        if layout.offload != "gpu":
            return Offer(obstacle=_NOT_ON_GPUS)
        return Offer("a place wholly on GPUs") if gain >= 1 else _too_slow(gain, 1)
    elif old.offload == "gpu" and model.settings.prefer == "fewest-gpus":
        if layout.gpus < old.gpus:
            return Offer(f"fewer GPUs ({layout.gpus} in place of {old.gpus})")
        if layout.gpus > old.gpus:
            return Offer(obstacle=f"would need {layout.gpus} GPUs in place of {old.gpus}")
    siblings = [
        each.host
        for each in fleet.replicas_by_model.get(model.name, ())
        if each.wanted and each.id != current.id and not is_stuck(each)
    ]
    if before == after == 1 and (relief := siblings.count(current.host) - siblings.count(host)):
        if relief < 0:
            return Offer(obstacle="has more of the model's replicas")
        return Offer("a host with fewer of its replicas")
    if gain >= needed_gain:
        return Offer(f"{gain:.1f} times the speed")
    if needed_gain == math.inf:
        return Offer(obstacle="has room only for fewer slots")
    return _too_slow(gain, needed_gain)


def _too_slow(gain: float, needed: float) -> Offer:
    # Never rounded up to the gain that it falls short of.
    shown = min(gain, needed - 0.01)
    obstacle = f"would give {shown:.2f} times the speed, and a move needs {needed:g}"
    return Offer(obstacle=obstacle, is_too_slow=True)


def _usual_speed(model: Model, replica: Replica, fleet: Fleet) -> float | None:
    """The speed on record for the replica's place. One probe is too noisy to move a model for."""
    key = speed_key(model.files_id, replica.host, replica.spec.layout)
    known = fleet.measurements.speeds.get(key)
    return known.tokens_per_second if known else replica.status.tokens_per_second


def _probed_speed(replica: Replica) -> float:
    probe = replica.status.probe
    return probe.speed if probe else 0


def _cooldown(moves: Moves, first: float) -> float:
    return first * float(2 ** min(moves.in_a_row - 1, _MOST_DOUBLINGS))
