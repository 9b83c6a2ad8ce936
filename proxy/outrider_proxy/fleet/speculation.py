"""The kinds of speculation, and how far each guesses."""

from typing import Literal

DraftKind = Literal["", "ngram", "mtp", "model"]

# The most tokens that are guessed for one step of one request. With the token that is already
# known they fill a batch of 4, 8 or 16, since CPU kernels multiply four tokens at a time.
DRAFT_TOKENS: dict[str, int] = {"ngram": 15, "mtp": 3, "model": 7}

_WORDS: dict[str, DraftKind] = {"": "", "none": "", "ngram": "ngram", "mtp": "mtp"}


def kind_of(draft: str | None) -> DraftKind:
    """What a model's `draft` setting asks for."""
    return _WORDS.get((draft or "").strip().lower(), "model")
