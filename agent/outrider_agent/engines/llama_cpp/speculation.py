"""Speculative decoding in llama.cpp's server: its settings, and the requests that it spoils.

Only ngram-simple looks at nothing but the request's own text. The other n-gram kinds keep tables
across requests, which would tell one key what another has asked.
"""

from typing import NamedTuple

import msgspec

from outrider_agent.engines.adapter import Body, EngineError
from outrider_agent.engines.engine import Launch
from outrider_agent.engines.visibility import pinned_names
from outrider_protos.v1.model_pb2 import FILE_ROLE_DRAFT

# The engine guesses nothing in an answer of at most this many tokens.
PLAIN_TOKENS = 2
# A build that cannot speculate lists this among the flags that it lacks.
OPTION = "--draft"
# A llama-server that has this flag has all the others.
NEWEST_FLAG = "--spec-ngram-simple-size-n"

_TYPES = {"ngram": "ngram-simple", "mtp": "draft-mtp", "model": "draft-simple"}
# The tokens that must repeat before the next ones are guessed.
_NGRAM_MATCH = 8
# A draft model stops guessing at a token of which it is less sure.
_LEAST_PROBABILITY = 0.75
_ALL_LAYERS = 999


class Setting(NamedTuple):
    flag: str
    # Below `speculative`, in xllamacpp's CommonParams.
    attribute: str
    value: object


def settings(launch: Launch) -> list[Setting]:
    kind, most, cache = launch.config.draft, launch.config.draft_tokens, launch.config.kv_type
    if not kind:
        return []
    chosen = [Setting("--spec-type", "types", _TYPES[kind])]
    if kind == "ngram":
        return [
            *chosen,
            Setting(NEWEST_FLAG, "ngram_simple.size_n", _NGRAM_MATCH),
            Setting("--spec-ngram-simple-size-m", "ngram_simple.size_m", most),
        ]
    chosen += [
        Setting("--spec-draft-n-max", "draft.n_max", most),
        Setting("--spec-draft-type-k", "draft.cache_type_k", cache),
        Setting("--spec-draft-type-v", "draft.cache_type_v", cache),
    ]
    if kind == "mtp":
        return chosen
    # It lies whole on the main part's first GPU, or else in RAM.
    device = next(iter(pinned_names(launch.devices)), "none")
    return [
        *chosen,
        Setting("--model-draft", "draft.mparams.path", str(launch.components[FILE_ROLE_DRAFT])),
        Setting("--spec-draft-p-min", "draft.p_min", _LEAST_PROBABILITY),
        Setting("--spec-draft-device", "draft.devices", device),
        Setting("--spec-draft-ngl", "draft.n_gpu_layers", _ALL_LAYERS if launch.devices else 0),
    ]


class _Asked(msgspec.Struct):
    logprobs: bool | int | None = None
    max_tokens: int | None = None


def refuse_logprobs(body: Body) -> None:
    """For an engine that speculates. It gives every accepted guess a logprob of 0."""
    asked = msgspec.json.decode(body, type=_Asked)
    if asked.logprobs and not 0 < (asked.max_tokens or 0) <= PLAIN_TOKENS:
        raise no_true_logprobs()


def no_true_logprobs() -> EngineError:
    return EngineError(
        400,
        "logprobs_not_supported",
        "This model's engine speculates, and has no true logprobs for the tokens that it guesses. "
        f"Leave logprobs out, ask for at most {PLAIN_TOKENS} tokens, or have the admin turn "
        "speculation off (--draft none).",
    )
