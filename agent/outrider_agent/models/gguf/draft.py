"""Whether a model can draft for another. These are the checks of llama.cpp's speculative.cpp."""

from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from outrider_agent.models.gguf.header import Metadata, read_header_and_metadata
from outrider_agent.models.gguf.stream import GgufStream
from outrider_protos.errors import OutriderError

# The sizes of a family pad their vocabularies differently, and may rename the first tokens.
_MOST_EXTRA_TOKENS, _FIRST_COMPARED = 128, 5
_LONGEST_TOKEN_BYTES = 4096


class Vocabulary(NamedTuple):
    metadata: Metadata
    tokens: Sequence[str | None]


def read_vocabulary(stream: BinaryIO, size: int, name: str) -> Vocabulary:
    """Reads the header twice, so `stream` must be seekable. Blocks."""
    _, metadata = read_header_and_metadata(stream, size, name)
    stream.seek(0)
    gguf = GgufStream(stream, size, name)
    gguf.skip(metadata.tokens_at)
    tokens = [gguf.optional_text(_LONGEST_TOKEN_BYTES) for _ in range(metadata.tokens)]
    return Vocabulary(metadata, tokens)


def check_draft(name: str, draft: Vocabulary, model: Vocabulary) -> None:
    if difference := _difference(draft, model):
        raise OutriderError(
            f"The draft {name} does not have the model's vocabulary: {difference}. Use a smaller "
            "model of the same family, or --draft ngram."
        )


def _difference(draft: Vocabulary, model: Vocabulary) -> str | None:
    if abs(len(draft.tokens) - len(model.tokens)) > _MOST_EXTRA_TOKENS:
        return f"it has {len(draft.tokens):,} tokens, and the model {len(model.tokens):,}"
    kind, wanted = (each.metadata.texts.get("tokenizer.ggml.model") for each in (draft, model))
    if kind != wanted:
        return f"its tokenizer is {kind!r}, and the model's {wanted!r}"
    for number, (its, ours) in enumerate(zip(draft.tokens, model.tokens, strict=False)):
        if its != ours and number >= _FIRST_COMPARED:
            return f"its token {number} is {its!r:.40}, and the model's {ours!r:.40}"
    for marker in ("bos", "eos"):
        added = {_added_token(each.metadata, marker) for each in (draft, model)}
        if len(added - {None}) > 1:
            return f"they do not add the same {marker.upper()} token to a prompt"
    return None


def _added_token(metadata: Metadata, marker: str) -> int | None:
    """The id of the token, or -1 if none is added. None if the file leaves that to the engine."""
    if (key := f"tokenizer.ggml.add_{marker}_token") not in metadata.numbers:
        return None
    is_added = metadata.integer(key, 0)
    return metadata.integer(f"tokenizer.ggml.{marker}_token_id", -1) if is_added else -1
