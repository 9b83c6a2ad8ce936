"""Tells a request that brings engines down from one that was merely there when they fell."""

import time
from collections import deque

from outrider_proxy.errors import ApiError

# What each kind of fall says against a request that was in the engine. The engine may have frozen
# before the request came; and a kill comes from outside, even if for lack of memory.
WEIGHTS = {"engine_lost": 1.0, "engine_frozen": 0.7, "engine_stalled": 0.7, "engine_killed": 0.5}
WEIGHTS["engine_silent"] = WEIGHTS["engine_stalled"]
STALLS = ("engine_frozen", "engine_stalled", "engine_silent")
# Two crashes, three freezes or four kills at one point of the answer. Progress halves the sum.
_LIMIT = 1.8
_MOST_FALLS = 6
_SAME_POINT_TOKENS = 1
_REMEMBERED, _REMEMBERED_SECONDS = 256, 300


class FailureScore:
    """How strongly the failures of engines point at one request."""

    def __init__(self) -> None:
        self.count = 0.0
        self._last_point = 0
        self._replicas: set[str] = set()

    def add(self, replica: str, code: str, point: int) -> None:
        """Counts an engine that ended or froze when the answer had `point` tokens."""
        # A retry can reach an engine that is still going down. That is the same fall.
        if replica not in self._replicas:
            self._replicas.add(replica)
            self.count, self._last_point = self._with_one(code, point), point

    @property
    def is_over_limit(self) -> bool:
        return self.count >= _LIMIT or len(self._replicas) >= _MOST_FALLS

    def can_afford(self, code: str, point: int) -> bool:
        return self._with_one(code, point) < _LIMIT and len(self._replicas) + 1 < _MOST_FALLS

    def _with_one(self, code: str, point: int) -> float:
        is_same_point = abs(point - self._last_point) <= _SAME_POINT_TOKENS
        return WEIGHTS[code] + (self.count if is_same_point else self.count / 2)


class PoisonRequests:
    """Requests that are refused for a while, since each retry would cost more engines."""

    def __init__(self) -> None:
        self._until: dict[int, float] = {}
        self._suspects = deque[int](maxlen=_REMEMBERED)

    def suspect(self, model: str, body: bytes) -> ApiError:
        """Notes a freeze under this request's grammar. The first may have been the hardware."""
        if hash((model, body)) in self._suspects:
            return self.convict(model, body)
        self._suspects.append(hash((model, body)))
        return ApiError(
            422,
            "request_breaks_engine",
            "The engine froze under this request's grammar or schema, so no other engine is given "
            "it. Make it less ambiguous, or if the engine was at fault, send it again.",
        )

    def convict(self, model: str, body: bytes) -> ApiError:
        self._until[hash((model, body))] = time.monotonic() + _REMEMBERED_SECONDS
        if len(self._until) > _REMEMBERED:
            del self._until[next(iter(self._until))]
        return _refusal()

    def check(self, model: str, body: bytes) -> None:
        if not self._until:
            return
        now = time.monotonic()
        self._until = {key: until for key, until in self._until.items() if until > now}
        if hash((model, body)) in self._until:
            raise _refusal()


def _refusal() -> ApiError:
    return ApiError(
        422,
        "request_breaks_engine",
        "One engine after another crashed or froze on this request, so it is refused for "
        f"{_REMEMBERED_SECONDS // 60} minutes. Change it, or try a newer engine.",
    )
