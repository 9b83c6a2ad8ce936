"""What a cache holds, and how much of that a request could reuse.

The agent has no tokenizer, so it compares the requests' JSON. The engine then compares tokens: a
wrong guess here costs time, and never changes an answer.
"""

from dataclasses import dataclass, field

# Fewer tokens than this are read again as fast as they are saved or restored.
LEAST_TOKENS = 32


@dataclass(frozen=True, slots=True)
class CachedPrompt:
    """A prompt and its answer, as an engine has computed them for one owner."""

    owner: str
    # The start of the request's JSON for it, to recognise it by.
    text: bytes
    prompt_tokens: int
    # With the answer's.
    tokens: int
    # The proxy's secret name for it, by which another host may ask for it.
    id: bytes = b""
    # The least that a text must share with it. Each request is compared with every idle slot.
    _least: bytes = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        tokens = min(LEAST_TOKENS, self.tokens // 2)
        size = len(self.text) * tokens // max(self.prompt_tokens, 1)
        object.__setattr__(self, "_least", self.text[:size])

    def is_continued_by(self, text: bytes) -> bool:
        return text.startswith(self.text)

    def shared_tokens(self, text: bytes) -> float:
        """An estimate of how many of its tokens a request with this text would reuse, if enough."""
        if not text.startswith(self._least):
            return 0
        if self.is_continued_by(text):
            return self.tokens
        view = memoryview(self.text)
        shared, differs = len(self._least), len(view)
        while differs - shared > 1:
            middle = (shared + differs) // 2
            if text.startswith(view[shared:middle], shared):
                shared = middle
            else:
                differs = middle
        return self.prompt_tokens * shared / len(view)
