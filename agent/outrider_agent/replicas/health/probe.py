"""Small real requests of our own, the same every time, to time and check an engine by."""

import contextlib
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from outrider_agent.engines.adapter import PROBE_ENOUGH_TOKENS, EngineAdapter, EngineError
from outrider_protos.v1 import replica_pb2 as pb

_OPENING, _REST = "The river runs", " past farms and small towns to the sea. "
SENTENCE_TOKENS = 13
TOKENS = 24


@dataclass(frozen=True)
class Timing:
    # None for a model that embeds or reranks.
    tokens_per_second: float | None
    prompt_tokens_per_second: float | None
    output: pb.Output.ValueType = pb.OUTPUT_UNKNOWN
    prompt_tokens: int = 0
    # The most tokens that the engine guesses for one step. The speeds are without any.
    draft_tokens: int = 0

    @property
    def speed(self) -> float:
        return self.tokens_per_second or self.prompt_tokens_per_second or 0


async def probe(
    engine: EngineAdapter,
    sentences: int = 2,
    on_token: Callable[[], None] = lambda: None,
    tokens: int = TOKENS,
) -> Timing:
    """Has the engine go on with a sentence that its prompt has repeated."""
    run = await engine.probe((_OPENING + _REST) * sentences + _OPENING, tokens, on_token)
    if run.has_valid_numbers is None:
        output = classify(run.pieces)
    else:
        output = pb.OUTPUT_TEXT if run.has_valid_numbers else pb.OUTPUT_GARBAGE
    speeds = run.tokens_per_second, run.prompt_tokens_per_second
    return Timing(*speeds, output, run.prompt_tokens, run.draft_tokens)


async def warm_up(engine: EngineAdapter, words: int) -> None:
    """Has the engine read a prompt of this length. Its answer is not judged."""
    with contextlib.suppress(EngineError):
        await engine.probe(" the" * words, 1, lambda: None)


def classify(pieces: Sequence[str]) -> pb.Output.ValueType:
    """Tells text from garbage. A model need not be clever for it, nor speak English."""
    text = "".join(pieces)
    # On a slow device, the probe may end within the second word.
    is_cut_short = len(pieces) >= PROBE_ENOUGH_TOKENS and _REST.startswith(text)
    if is_cut_short or text.split()[:2] == _REST.split()[:2]:
        return pb.OUTPUT_RECITED
    scripts = {unicodedata.name(each, "?").split()[0] for each in text if each.isalpha()}
    scripts -= {"HIRAGANA", "KATAKANA"}
    is_stuck = len(set(pieces)) <= 1
    return pb.OUTPUT_GARBAGE if is_stuck or len(scripts) > 2 else pb.OUTPUT_TEXT
