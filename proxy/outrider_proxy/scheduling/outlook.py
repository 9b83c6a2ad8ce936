"""What the scheduler will do with a replica, in words. It asks the functions that decide."""

import math
from typing import Literal

from msgspec import Struct

from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.policy import Policy
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.placement import reasons, sizing
from outrider_proxy.placement.layouts import Option
from outrider_proxy.scheduling import moves
from outrider_proxy.scheduling.replica_set import ReplicaSet


class Outlook(Struct, frozen=True):
    kind: Literal["stays", "moves", "leaves", "trial"]
    text: str
    # When the replica's cooldown ends, for a move that waits for that.
    not_before: float | None = None


class Alternative(Struct, frozen=True):
    host: str
    # None where the model cannot run.
    tokens_per_second: float | None
    reason: str


def outlook(
    model: Model, replica: Replica, fleet: Fleet, policy: Policy, now: float
) -> Outlook | None:
    """None for a replica that is only starting, or has failed."""
    if not replica.wanted:
        text = "It finishes the requests that it has, and then unloads."
        return None if replica.status.failure else Outlook("leaves", text)
    if replica.spec.attached:
        return Outlook("stays", "Outrider does not move what an attached server has loaded.")
    replicas = ReplicaSet.of(model, fleet)
    for each, why in replicas.displaced:
        if each.id == replica.id:
            starting = (r.host for r in replicas.members if not r.is_ready)
            then = next((f"Its successor is starting on {host}" for host in starting), None)
            then = then or "It stays until a successor is ready, or none is needed"
            return Outlook("leaves", f"It has to go, because {why}. {then}.")
    for current, new in replicas.moves:
        if current.id == replica.id:
            text = f"A replica on {new.host} is being tried, and takes over if it proves better."
            return Outlook("moves", text)
        if new.id == replica.id:
            text = f"It takes over from the replica on {current.host} only if it proves better."
            return Outlook("trial", text)
    if not replica.is_ready:
        return None
    return _move(model, replica, fleet, policy, now) or _stay(model, replica, fleet, now)


def alternatives(model: Model, replica: Replica, fleet: Fleet, now: float) -> list[Alternative]:
    """What each host that has no replica of the model offers against this one, the best first."""
    choice, seen = moves.best_other_place(model, replica, fleet, now)
    running = [each for each in fleet.replicas_by_model[model.name] if each.wanted]
    taken = {host for each in running for host in each.spec.layout.hosts(each.host)}
    found = []
    for each in reasons.rejections(choice.workload, seen, now, None):
        option, reason = each.option, each.reason
        if each.host in taken:
            continue
        if option:
            offer = moves.weigh(replica, sizing.Choice(choice.workload, option), seen, now)
            reason = f"it {offer.obstacle}" if offer.obstacle else f"it offers {offer.advantage}"
        speed = round(option.tokens_per_second, 1) if option else None
        found.append(Alternative(each.host, speed, reason))
    return sorted(found, key=lambda each: -(each.tokens_per_second or -math.inf))


def _move(
    model: Model, replica: Replica, fleet: Fleet, policy: Policy, now: float
) -> Outlook | None:
    if (proposal := moves.propose(model, replica, fleet, now)) and proposal.choice.option:
        where = _place(proposal.choice.option)
        gain = proposal.reason.removeprefix(f"moving from {replica.host}")
        gain = ", because this replica is slow" if replica.degraded else gain
        text = f"{where} will be tried{gain}. It takes over if it proves better."
    elif reason := moves.reason_to_restart(model, replica, fleet, now):
        text = f"While it is idle, {reason}."
    else:
        return None
    rested = moves.may_move_at(replica, fleet, policy)
    return Outlook("moves", text, rested if rested > now else None)


def _stay(model: Model, replica: Replica, fleet: Fleet, now: float) -> Outlook:
    choice, seen = moves.best_other_place(model, replica, fleet, now)
    option, layout = choice.option, replica.spec.layout
    is_here = option and (option.host, option.layout.devices) == (replica.host, layout.devices)
    if option is None:
        why = "no other place can take it now"
    elif is_here:
        why = "no other place is better"
    elif replica.degraded:
        why = f"{_place(option)} would not be enough faster, although this replica is slow"
    else:
        why = f"{_place(option)} {moves.weigh(replica, choice, seen, now).obstacle}"
    if pins := ", ".join(model.settings.on):
        is_only_pin = option is None or is_here
        return Outlook("stays", f"It is pinned to {pins}{'' if is_only_pin else f', and {why}'}.")
    return Outlook("stays", f"{why.capitalize() if option is None or is_here else why}.")


def _place(option: Option) -> str:
    return f"{option.host} ({option.layout.describe()})"
