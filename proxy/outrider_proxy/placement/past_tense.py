"""A placement's reason as history. It is worded for a plan, and kept while its replica runs."""

import re

# The verbs of `reasons.py`, of the candidates' notes, and of the scheduler's causes.
_PAST = {
    "allows": "allowed",
    "are": "were",
    "cannot": "could not",
    "do": "did",
    "does": "did",
    "drives": "drove",
    "has": "had",
    "have": "had",
    "holds": "held",
    "is": "was",
    "may": "might",
    "needs": "needed",
    "offers": "offered",
    "runs": "ran",
    "serves": "served",
    "spans": "spanned",
    "takes": "took",
}
# The scheduler's purposes, with which a reason begins.
_PURPOSES = {"moving": "move", "replacing": "replace", "testing": "test"}
# Commands are left as they are, and so is a name that follows a preposition.
_VERBS = re.compile(rf"`[^`]*`|\b(?:on|of|to|from) \S+|(?<!\S)(?:{'|'.join(_PAST)})(?= )")


def in_past_tense(reason: str) -> str:
    past = _VERBS.sub(lambda found: _PAST.get(found[0], found[0]), reason)
    first, _, rest = past.partition(" ")
    return f"it was started to {_PURPOSES[first]} {rest}" if first in _PURPOSES else past
