"""A prompt's fingerprint, and which prompts a replica's engine still holds.

The proxy has no tokenizer and keeps no text, so a prompt is a chain of hashes of its beginnings.
"""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

# A message is cut into blocks, which grow with the prompt so that a long one has few.
_BLOCK_BYTES, _BLOCK_SHARE = 512, 16
# Later messages are taken in groups, which grow likewise.
_SINGLE_MESSAGES = 512
# What an image counts as: its bytes say nothing of its tokens.
_IMAGE_BYTES = 4096
# Beyond its slots, a replica keeps in RAM as many prompts as fit.
_BEYOND_SLOTS = 32
# Never none, or a replica would get no chance to show that it does keep them.
_LEAST_TRUST = 0.1
_LEARNING = 0.1

_encode = msgspec.json.Encoder().encode


@dataclass(slots=True)
class Prompt:
    size: int
    # The hash of each beginning, shortest first, and the size of each.
    marks: Sequence[int] = ()
    sizes: Sequence[int] = ()

    @classmethod
    def of(cls, body: Mapping[str, Any], owner: str = "") -> "Prompt":
        """A body's fingerprint. Two owners share no mark, or routing would betray a prompt."""
        mark, size, marks, sizes = hash(owner), 0, [], []
        for part in _parts(body):
            data, start = _encode(part), 0
            while block := data[start : start + max(_BLOCK_BYTES, size // _BLOCK_SHARE)]:
                mark, size, start = hash((mark, block)), size + len(block), start + len(block)
                marks.append(mark)
                sizes.append(size)
        return cls(size, marks, sizes)


def _parts(body: Mapping[str, Any]) -> list[object]:
    """A prompt's parts, in the order in which chat templates have them."""
    if "input_suffix" in body:
        return [body.get(n) for n in ("input_extra", "input_prefix", "prompt", "input_suffix")]
    messages = [
        _without_images(each) if isinstance(each.get("content"), list) else each
        for each in body.get("messages", ())
    ] or [body.get("prompt")]
    parts, done = [body["tools"]] if "tools" in body else [], _SINGLE_MESSAGES
    parts += messages[:done]
    while group := messages[done : done + done // _BLOCK_SHARE]:
        parts.append(group)
        done += len(group)
    return parts


def _without_images(message: dict[str, Any]) -> dict[str, Any]:
    content = [
        str(hash(part["image_url"]["url"])).ljust(_IMAGE_BYTES) if "image_url" in part else part
        for part in message["content"]
    ]
    return message | {"content": content}


@dataclass(eq=False, slots=True)
class Held:
    """A prompt and its answer, in an engine's cache."""

    prompt: Prompt
    prompt_tokens: int
    answer_tokens: int
    used_at: float


@dataclass(slots=True)
class Match:
    held: Held
    tokens: float
    # The new prompt begins with the whole of the held one: it is that conversation's next turn.
    is_sequel: bool
    is_in_slot: bool
    # If it is in no slot, the tokens of its beginning that one has anyway, as of a system prompt.
    common: float = 0


class PromptCache:
    """What one replica is believed to hold. Each answer's count of cached tokens corrects it."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        # The least recently used first.
        self._held: list[Held] = []
        self._latest_with: dict[int, Held] = {}
        # How much of a match turns out to be there, by whether it should still be in a slot.
        self._trust = {True: 1.0, False: 0.5}

    def match(self, prompt: Prompt) -> Match | None:
        known = self._latest_with
        if not (count := bisect.bisect(prompt.marks, False, key=lambda mark: mark not in known)):
            return None
        held, size = known[prompt.marks[count - 1]], prompt.sizes[count - 1]
        is_sequel = size == held.prompt.size < prompt.size
        tokens = held.prompt_tokens * size / held.prompt.size + is_sequel * held.answer_tokens
        in_slots = self._held[-self._slots :]
        match = Match(held, tokens, is_sequel, held in in_slots)
        if not match.is_in_slot:
            marks = prompt.marks[:count]
            if count := bisect.bisect(marks, False, key=lambda mark: known[mark] not in in_slots):
                match.common = held.prompt_tokens * prompt.sizes[count - 1] / held.prompt.size
        return match

    def likely_tokens(self, match: Match) -> float:
        own = match.tokens - match.common
        return match.common * self._trust[True] + own * self._trust[match.is_in_slot]

    def next_to_go(self) -> tuple[Held, float] | None:
        """What a new conversation would push out of a slot, and the share that would be lost."""
        if len(self._held) < self._slots:
            return None
        return self._held[-self._slots], max(0, self._trust[True] - self._trust[False])

    def add(self, held: Held, match: Match | None, cached_tokens: int | None) -> None:
        if match and match.tokens > match.common and cached_tokens is not None:
            found = max(0, cached_tokens - match.common) / (match.tokens - match.common)
            trust = self._trust[match.is_in_slot]
            trust += _LEARNING * (min(1, found) - trust)
            self._trust[match.is_in_slot] = max(_LEAST_TRUST, trust)
        self._latest_with.update(dict.fromkeys(held.prompt.marks, held))
        self._held.append(held)
        # A conversation's turn, or the same request again, takes the place of the earlier one.
        if match and match.held in self._held and match.held.prompt.marks[-1] in held.prompt.marks:
            self._held.remove(match.held)
        if len(self._held) > self._slots + _BEYOND_SLOTS:
            oldest = self._held.pop(0)
            for mark in oldest.prompt.marks:
                if self._latest_with.get(mark) is oldest:
                    del self._latest_with[mark]
