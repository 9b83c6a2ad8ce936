"""How fast saved state moves, which decides whether moving it beats reading the prompt again."""

import time

# A smaller transfer measures only the delay before it.
_LEAST_BYTES = 4 * 1024 * 1024
# A slow result stops the transfers that could correct it, so it expires.
_VALID_SECONDS = 600


class Rate:
    def __init__(self, assumed_bytes_per_second: float) -> None:
        self._assumed = self._measured = assumed_bytes_per_second
        self._valid_until = 0.0

    def seconds_for(self, size: float) -> float:
        return size / (self._measured if time.monotonic() < self._valid_until else self._assumed)

    def note(self, size: int, seconds: float) -> None:
        if size >= _LEAST_BYTES and seconds > 0:
            self._measured = size / seconds
            self._valid_until = time.monotonic() + _VALID_SECONDS
