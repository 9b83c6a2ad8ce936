"""What a model's requests are usually like, and so how much work the next one will be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outrider_protos.v1 import relay_pb2 as pb
from outrider_proxy.routing.caller import caller
from outrider_proxy.routing.last_turns import LastTurn
from outrider_proxy.routing.prompt_cache import Prompt

# Each request weighs this much less than the next, so about the last fifty count.
_DECAY = 0.98


@dataclass(slots=True)
class Work:
    """The work that a request asks of an engine."""

    prompt: Prompt
    # The most tokens that its answer can have.
    limit: float = 0
    # The dispatcher looks this up.
    last_turn: LastTurn | None = None


NO_WORK = Work(Prompt(0))


class RequestStats:
    def __init__(self) -> None:
        self.tokens_per_byte = 0.25
        # The expected tokens left in an answer that has no limit, from any point of it.
        self.answer_tokens = 256.0
        # The share of requests that are a conversation's next turn.
        self.sequel_share = 0.5
        self._bytes, self._prompt_tokens = 1024.0, 1024 * self.tokens_per_byte
        self._stops, self._generated = 1.0, self.answer_tokens

    def learn(self, prompt: Prompt, end: pb.End, *, is_sequel: bool) -> None:
        self._bytes = _DECAY * self._bytes + prompt.size
        self._prompt_tokens = _DECAY * self._prompt_tokens + end.prompt_tokens
        self.tokens_per_byte = self._prompt_tokens / self._bytes
        # An answer that was cut off adds its tokens but no stop: it would have been longer.
        self._stops = _DECAY * self._stops + (end.finish_reason != "length")
        self._generated = _DECAY * self._generated + end.completion_tokens
        self.answer_tokens = max(1, self._generated / max(self._stops, 0.1))
        self.sequel_share = _DECAY * self.sequel_share + (1 - _DECAY) * is_sequel


def work_of(endpoint: pb.Endpoint.ValueType, body: Mapping[str, Any], size: int) -> Work:
    """The work that a request body asks for. `size` is the length of the encoded body."""
    if endpoint in (pb.ENDPOINT_CHAT, pb.ENDPOINT_COMPLETION, pb.ENDPOINT_INFILL):
        return Work(Prompt.of(body, caller().owner), body.get("max_tokens", math.inf))
    if endpoint in (pb.ENDPOINT_EMBEDDING, pb.ENDPOINT_RERANK):
        return Work(Prompt(size))
    return NO_WORK
