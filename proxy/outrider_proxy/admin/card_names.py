"""Cards by the names that people know them by, where a sentence has only their addresses."""

import re
from collections.abc import Mapping, Sequence

from msgspec import structs

from outrider_proxy.fleet.hosts import Host
from outrider_proxy.store.state import Event

_ID = r"[\w:.-]*\w"
# As `Layout.describe` and `Quarantine.describe` write them: with the host before, after, or not.
_CARDS = re.compile(
    r"(?P<before>(?P<is_host>\b(?:on|from) )?(?P<host>[^\s(]+) \()?"
    rf"GPUs? (?P<ids>{_ID}(?: \+ {_ID})*)"
    rf"(?=(?:, with [\w ]+ on the CPU)? of (?P<of>{_ID})|)"
)


def with_card_names(text: str, hosts: Mapping[str, Host], host: str | None) -> str:
    """Turn "GPU 0000:01:00.0" into "RTX 3090 at 0000:01:00.0". `host` is the text's subject."""

    def named(found: re.Match[str]) -> str:
        # A host that the text names may be gone, and the subject may have a card at that address.
        is_named = found["is_host"] or found["host"] in hosts
        owner = hosts.get(found["of"] or (found["host"] if is_named else host or ""))
        cards = [owner and owner.device(each) for each in found["ids"].split(" + ")]
        names = [f"{_short(each.name)} at {each.id}" for each in cards if each and each.name]
        return (found["before"] or "") + " + ".join(names) if len(names) == len(cards) else found[0]

    return _CARDS.sub(named, text) if "GPU" in text else text


def events_with_card_names(events: Sequence[Event], hosts: Mapping[str, Host]) -> list[Event]:
    """The events, oldest first. Those from before a host's card was replaced keep addresses."""
    known, named = dict(hosts), []
    for each in reversed(events):
        if each.kind == "device_replaced":
            known.pop(each.host or "", None)
        named.append(structs.replace(each, message=with_card_names(each.message, known, each.host)))
    return named[::-1]


def _short(name: str) -> str:
    return re.sub(r"^(NVIDIA |AMD )?(GeForce )?", "", name)
