"""What an engine says: server-sent events in llama.cpp's dialect of OpenAI's."""

from typing import Annotated

from msgspec import Meta, Struct, field

_LONGEST_EVENT = 16 * 1024 * 1024
# Below zero is llama.cpp's "not yet".
_Count = Annotated[int, Meta(ge=-(2**31), lt=2**31)]


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct):
    index: int = 0
    id: str | None = None
    function: Function | None = None


class Delta(Struct, omit_defaults=True, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(Struct, gc=False):
    delta: Delta | None = None
    text: str | None = None
    logprobs: dict[str, object] | None = None
    finish_reason: str | None = None


class Timings(Struct, gc=False):
    cache_n: _Count = 0
    prompt_n: _Count = 0
    prompt_ms: float = 0
    predicted_n: _Count = 0
    predicted_ms: float = 0
    # Tokens that were guessed ahead, rightly or not.
    draft_n: _Count = 0

    @property
    def prompt_tokens(self) -> int:
        return max(self.cache_n, 0) + max(self.prompt_n, 0)


class Fault(Struct):
    code: int | str | None = None
    type: str = ""
    message: str = ""
    n_prompt_tokens: int | None = None
    n_ctx: int | None = None


class Details(Struct):
    stopping_word: str = ""


class Event(Struct, gc=False):
    choices: list[Choice] = []
    timings: Timings | None = None
    error: Fault | None = None
    prompt_progress: dict[str, object] | None = None
    details: Details | None = field(default=None, name="__verbose")


class NativeEvent(Event):
    """An event of llama.cpp's own /completion, which is given OpenAI's fields too."""

    content: str | None = None
    completion_probabilities: list[object] | None = None
    stop_type: str | None = None
    stopping_word: str = ""

    def __post_init__(self) -> None:
        if self.content is None:
            return
        odds = self.completion_probabilities
        choice = Choice(text=self.content, logprobs={"content": odds} if odds else None)
        self.choices = [choice]
        if self.stop_type:
            choice.finish_reason = "stop" if self.stop_type in ("eos", "word") else "length"
            self.details = Details(self.stopping_word)


class EventSplitter:
    """Cuts a byte stream into the data of its events, wherever the reads happen to end."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()

    def feed(self, received: bytes) -> list[bytes]:
        events, start = [], 0
        if not (self._line or self._data):
            # Nearly every read is whole events of one line each.
            while received.startswith(b"data: ", start):
                end = received.find(b"\n", start)
                if not received.startswith(b"\n\n", end):
                    break
                events.append(received[start + 6 : end].strip())
                start = end + 2
        return events + self._by_lines(received[start:]) if start < len(received) else events

    def _by_lines(self, received: bytes) -> list[bytes]:
        *lines, rest = received.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        events = []
        for line in lines:
            if line in (b"", b"\r"):
                if self._data:
                    events.append(bytes(self._data).strip())
                    self._data = bytearray()
            elif line.startswith(b"data:"):
                self._data += line[5:].removesuffix(b"\r") + b"\n"
        self._line += rest
        if len(self._line) + len(self._data) > _LONGEST_EVENT:
            raise ValueError(f"an event is longer than {_LONGEST_EVENT} bytes")
        return events
