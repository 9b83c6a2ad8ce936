"""Cards by the names that people know them by, where a sentence has only their addresses."""

import re
from collections.abc import Mapping

from outrider_proxy.fleet.hosts import Host

_ID = r"[\w:.-]*\w"
# As `Layout.describe` and `Quarantine.describe` write them: with the host before, after, or not.
_CARDS = re.compile(
    rf"(?P<before>(?P<host>[^\s(]+) \()?GPUs? (?P<ids>{_ID}(?: \+ {_ID})*)"
    rf"(?=(?:, with [\w ]+ on the CPU)? of (?P<of>{_ID})|)"
)


def with_card_names(text: str, hosts: Mapping[str, Host], host: str | None) -> str:
    """Turn "GPU 0000:01:00.0" into "RTX 3090 at 0000:01:00.0". `host` is the text's subject."""

    def named(found: re.Match[str]) -> str:
        owner = hosts.get(found["of"]) or hosts.get(found["host"]) or hosts.get(host or "")
        cards = [owner and owner.device(each) for each in found["ids"].split(" + ")]
        names = [f"{_short(each.name)} at {each.id}" for each in cards if each and each.name]
        return (found["before"] or "") + " + ".join(names) if len(names) == len(cards) else found[0]

    return _CARDS.sub(named, text)


def _short(name: str) -> str:
    return re.sub(r"^(NVIDIA |AMD )?(GeForce )?", "", name)
