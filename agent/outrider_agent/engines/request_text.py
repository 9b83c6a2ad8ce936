"""The text of an engine's latest requests, kept only to mask it in the engine's last output."""

import math
import re
import time
from collections import deque
from dataclasses import dataclass, field

from outrider_agent.engines.masking import MASK
from outrider_protos.v1.relay_pb2 import Chunk

# Of requests that have ended.
_KEPT_BYTES = 2 << 20
# More than this is not searched, and then nothing counts as free of it.
_SEARCHED_BYTES = 16 << 20
# An engine may print a request for this long after it was cancelled.
_ECHO_SECONDS = 10
# From this length on, a word is also masked if it is only a part of one in a request.
_PART_LETTERS = 4
# Nearly every long request has some of these, and no message of a fault reads without them.
_FAULT_WORDS = re.compile(
    r"an?|at|by|for|from|in|is|not?|of|on|out|the|to|was|with|while|when|what|cannot|could|unable"
    r"|abort(ed)?|access|address|alloc(ate|ation)?|assert(ion)?|bad|buffer|call(ed)?|context|core"
    r"|device|driver|error|exception|fail(ed|ure)?|fatal|fault|hang|illegal|internal|invalid|kernel"
    r"|lost|memory|null|overflow|panic(ked)?|pointer|queue|range|reset|signal|size|stack|state"
    r"|tensor|thread|timeout|unexpected|unknown|unsupported|cuda|gpu|ggml|hip|rocm|vulkan"
    r"|cache|model|prompt|slot|stream|tokens?",
    re.IGNORECASE,
)
# An escape hides where a word begins, as in "one\ntwo", so it counts as a part of the word.
_WORD = re.compile(r"\\?[^\W_]+")
_ARGUMENTS = re.compile(rb'"arguments": ?"((?:[^"\\]|\\.)*)"')
_ESCAPE = re.compile(rb"\\(?:u....|.)")
_ONLY_WORDS = bytes(each if bytes([each]).isalnum() else 32 for each in range(256)).lower()


@dataclass(eq=False)
class Exchange:
    """One request's JSON, and its answer as far as it has come."""

    body: bytes | bytearray
    answer: list[bytes] = field(default_factory=list)

    def add(self, chunk: Chunk) -> None:
        """A part of the answer: text, reasoning or the arguments of a call."""
        text = chunk.text or chunk.reasoning
        self.answer.append(text.encode() if text else b"".join(_ARGUMENTS.findall(chunk.data)))

    @property
    def size(self) -> int:
        return len(self.body) + sum(map(len, self.answer)) + 64 * len(self.answer)


class Words:
    """The words of some requests."""

    def __init__(self, exchanges: list[Exchange]) -> None:
        texts = [_ESCAPE.sub(b" ", each.body) for each in exchanges]
        for answer in (b"".join(each.answer) for each in exchanges):
            texts += answer, _ESCAPE.sub(b" ", answer)
        words = _split(b" ".join(texts))
        self._words = set(words)
        self._in_order = b" ".join(words)
        self._joined = b" ".join(self._words)

    def spell(self, line: str) -> bool:
        """Whether a request has all the words of this line, in a row."""
        return b" ".join(_split(line.encode())) in self._in_order

    def mask(self, line: str) -> str:
        return _WORD.sub(lambda found: MASK if self._has(found[0]) else found[0], line)

    def fill(self, line: str) -> bool:
        """Whether they are nearly all that a line says, apart from the common words of faults."""
        words = [each for each in _WORD.findall(line) if not _FAULT_WORDS.fullmatch(each)]
        return bool(words) and 4 * sum(map(self._has, words)) >= 3 * len(words)

    def _has(self, word: str) -> bool:
        # The engine's own messages are ASCII, and have no escapes.
        if not (word.isascii() and word.isalnum()):
            return True
        if _FAULT_WORDS.fullmatch(word):
            return False
        wanted = word.lower().encode()
        return wanted in (self._joined if len(wanted) >= _PART_LETTERS else self._words)


def _split(text: bytes) -> list[bytes]:
    return text.translate(_ONLY_WORDS).split()


class RequestText:
    def __init__(self) -> None:
        self._open: set[Exchange] = set()
        # With their sizes, and when they ended.
        self._ended: deque[tuple[Exchange, int, float]] = deque()
        self._ended_bytes = 0
        self._forgotten_at = -math.inf

    def begin(self, body: bytes | bytearray) -> Exchange:
        self._open.add(exchange := Exchange(body))
        return exchange

    def end(self, exchange: Exchange) -> None:
        self._open.remove(exchange)
        self._ended.append((exchange, size := exchange.size, time.monotonic()))
        self._ended_bytes += size
        while self._ended_bytes > _KEPT_BYTES:
            _, size, self._forgotten_at = self._ended.popleft()
            self._ended_bytes -= size

    def forget(self) -> None:
        """Drops the ended requests once the output is over: a dead engine's log is kept long."""
        self._ended.clear()
        self._ended_bytes, self._forgotten_at = 0, time.monotonic()

    def words(self) -> tuple[Words, float]:
        """Their words, and the time after which the engine cannot have quoted any other request."""
        exchanges = [*self._open, *(each for each, _, _ in self._ended)]
        if sum(each.size for each in exchanges) > _SEARCHED_BYTES:
            return Words([]), math.inf
        return Words(exchanges), self._forgotten_at + _ECHO_SECONDS
