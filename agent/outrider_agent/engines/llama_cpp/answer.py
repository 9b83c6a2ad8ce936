"""Turns an engine's events into the chunks that a client receives."""

import secrets
from dataclasses import dataclass

import msgspec

from outrider_agent.engines.adapter import EngineError, Step
from outrider_agent.engines.llama_cpp import speculation
from outrider_agent.engines.llama_cpp.events import Choice, Delta, Event, Timings, ToolCall
from outrider_protos.v1 import relay_pb2 as pb

# A user may ask for repetition, so this many equal tokens in a row only call for a probe.
_REPEATS = 64
_MERGED_TOKENS = 16
# The events of nearly all tokens, each with a gap for its start and one for its text.
_CONTENT, _REASONING, _TEXT = (
    b'%%b%b,"logprobs":null,"finish_reason":null}]}\n\n' % said
    for said in (b'"delta":{"content":%b}', b'"delta":{"reasoning_content":%b}', b'"text":%b')
)

_encode = msgspec.json.Encoder().encode


@dataclass
class _HeldCall:
    id: str = ""
    name: str = ""
    arguments: str = ""


class Answer:
    """One streamed generation. Tool calls are held until it ends: half a call helps nobody."""

    def __init__(self, begin: pb.Begin) -> None:
        self.timings = Timings()
        self.generated = 0
        # Set by the first event: the engine has taken the request into a slot.
        self.has_begun = False
        self._has_repeated = self._has_logprobs = False
        self._start = b'%b{"index":%d,' % (begin.event_prefix, begin.choice)
        self._is_chat = begin.endpoint == pb.ENDPOINT_CHAT
        self._is_merged = begin.merged
        self._calls: dict[int, _HeldCall] = {}
        self._finish_reason = ""
        self._stop_text = ""
        self._chunks: list[pb.Chunk] = []
        # Pieces of plain text, or of plain reasoning, that will travel in one chunk.
        self._run: list[str] = []
        self._run_is_reasoning = False
        self._run_tokens = self._sent_tokens = 0
        self._last_piece, self._repeats = "", 0

    def add(self, events: list[Event]) -> Step:
        """Takes in events, and returns what may be sent now."""
        for event in events:
            self.has_begun = True
            self.timings = event.timings or self.timings
            if not event.prompt_progress:
                self.generated = self.timings.predicted_n
            if event.details:
                self._stop_text = event.details.stopping_word
            if event.choices:
                self._add_choice(event.choices[0])
        if not (self._is_merged and self._sent_tokens):
            self._end_run()
        return self._take_step()

    def cut_short(self) -> None:
        """Ends it with the text so far. A call that was begun is left out."""
        self._finish_reason = "length"
        self._calls.clear()

    def last_step(self) -> Step:
        """What was held back until the end."""
        self._end_run()
        for index, call in enumerate(self._calls.values()) if self._finish_reason else ():
            self._add_event({"delta": {"tool_calls": [_tool_call(index, call)]}, "logprobs": None})
        return self._take_step()

    def end(self) -> pb.End:
        if not self._finish_reason:
            raise EngineError(502, "engine_lost", "The engine stopped before the answer was done.")
        called = self._calls and self._finish_reason == "stop"
        return pb.End(
            finish_reason="tool_calls" if called else self._finish_reason,
            prompt_tokens=self.timings.prompt_tokens,
            completion_tokens=max(self.timings.predicted_n, 0),
            cached_tokens=max(self.timings.cache_n, 0),
            prompt_seconds=self.timings.prompt_ms / 1000,
            seconds_per_token=self.timings.predicted_ms / 1000 / max(self.timings.predicted_n, 1),
            stop_text=self._stop_text,
        )

    def _take_step(self) -> Step:
        step = Step(self._chunks, self.timings.prompt_tokens, self.generated, self._has_repeated)
        self._chunks, self._has_repeated = [], False
        return step

    def _add_choice(self, choice: Choice) -> None:
        self._finish_reason = choice.finish_reason or self._finish_reason
        text, reasoning = choice.text or "", ""
        if delta := choice.delta:
            text, reasoning = delta.content or "", delta.reasoning_content or ""
            for part in delta.tool_calls or ():
                self._hold(part)
        if piece := text or reasoning:
            self._repeats = self._repeats + 1 if piece == self._last_piece else 0
            self._last_piece = piece
            self._has_repeated |= self._repeats == _REPEATS
        self._has_logprobs |= bool(choice.logprobs)
        if self._has_logprobs and self.timings.draft_n:
            # Speculation that Outrider did not set, as on an attached server.
            raise speculation.no_true_logprobs()
        if choice.logprobs or (text and reasoning):
            self._end_run()
            if self._is_chat:
                shown = Delta(content=text or None, reasoning_content=reasoning or None)
                self._add_event({"delta": shown, "logprobs": choice.logprobs}, text, reasoning)
            else:
                self._add_event({"text": text, "logprobs": _legacy_logprobs(choice.logprobs)}, text)
        elif piece:
            if self._run_is_reasoning != bool(reasoning):
                self._end_run()
                self._run_is_reasoning = bool(reasoning)
            self._run.append(piece)
            self._run_tokens = self.timings.predicted_n
            # By the count, so that a request which breaks engines is seen to get as far on each.
            if self._run_tokens // _MERGED_TOKENS > self._sent_tokens // _MERGED_TOKENS:
                self._end_run()

    def _hold(self, part: ToolCall) -> None:
        call = self._calls.setdefault(part.index, _HeldCall())
        call.id = call.id or part.id or ""
        if part.function:
            call.name = part.function.name or call.name
            call.arguments += part.function.arguments or ""

    def _end_run(self) -> None:
        if not self._run:
            return
        whole = "".join(self._run)
        form = _REASONING if self._run_is_reasoning else _CONTENT if self._is_chat else _TEXT
        if self._is_merged or len(self._run) == 1:
            data = form % (self._start, _encode(whole))
        else:
            data = b"".join([form % (self._start, _encode(piece)) for piece in self._run])
        text, reasoning = ("", whole) if self._run_is_reasoning else (whole, "")
        self._add_chunk(data, text, reasoning, self._run_tokens)
        self._run.clear()

    def _add_event(self, fields: dict[str, object], text: str = "", reasoning: str = "") -> None:
        data = b"%b%b]}\n\n" % (self._start, _encode(fields | {"finish_reason": None})[1:])
        self._add_chunk(data, text, reasoning, self.timings.predicted_n)

    def _add_chunk(self, data: bytes, text: str, reasoning: str, tokens: int) -> None:
        self._sent_tokens, prompt = max(tokens, 0), self.timings.prompt_tokens
        self._chunks.append(
            pb.Chunk(
                data=data,
                text=text,
                reasoning=reasoning,
                tokens=self._sent_tokens,
                prompt_tokens=prompt,
            )
        )


def _tool_call(index: int, call: _HeldCall) -> dict[str, object]:
    return {
        "index": index,
        "id": call.id or f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments or "{}"},
    }


class _Alternative(msgspec.Struct):
    token: str
    logprob: float | None
    top_logprobs: list["_Alternative"] = []


def _legacy_logprobs(logprobs: dict[str, object] | None) -> dict[str, object] | None:
    """Turns logprobs from a chat's form, which engines always give, into a completion's."""
    if not logprobs:
        return None
    try:
        tokens = msgspec.convert(logprobs.get("content") or [], list[_Alternative])
    except msgspec.ValidationError as error:
        raise EngineError(502, "engine_error", f"The engine sent nonsense: {error}") from error
    return {
        "tokens": [each.token for each in tokens],
        "token_logprobs": [each.logprob for each in tokens],
        "top_logprobs": [{top.token: top.logprob for top in each.top_logprobs} for each in tokens],
    }
