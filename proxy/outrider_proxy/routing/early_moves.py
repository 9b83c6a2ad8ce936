"""Moves streams off an engine that has fallen silent, before it is known to have stalled."""

from collections.abc import Iterable

from outrider_proxy.routing.replica_load import ReplicaLoad, Slot, speed_of

# Leaving now gains about this much on waiting for the stall. A move that proves needless must not
# cost more, either to its own client or to those whose streams wait while its prompt is read.
_GAIN_SECONDS = 1.0


def move_cheap_streams(silent: ReplicaLoad, serving: Iterable[ReplicaLoad]) -> None:
    """Moves those that a sound replica has a free slot for, and would soon have read again."""
    sound = [each for each in serving if not (each.is_unhealthy or each.replica.status.silent)]
    room = {each: each.free_slots for each in sound}
    why = f"The replica on {silent.replica.host} fell silent."
    for slot in sorted(silent.held, key=_tokens):
        able = (each for each in sound if room[each] > 0 and _tokens(slot) <= _most_tokens(each))
        if (target := next(able, None)) and slot.leave("engine_silent", why):
            room[target] -= 1


def _tokens(slot: Slot) -> float:
    return slot.work.prompt.size * slot.load.stats.tokens_per_byte + slot.made


def _most_tokens(load: ReplicaLoad) -> float:
    return _GAIN_SECONDS * (load.replica.status.prompt_tokens_per_second or speed_of(load.replica))
