"""A model's GGUF header without its vocabulary. `model.proto` describes the fields."""

from msgspec import Struct


class HeaderValue(Struct, frozen=True):
    key: str
    numbers: tuple[float, ...] = ()


class ModelHeader(Struct, frozen=True):
    architecture: str
    values: tuple[HeaderValue, ...] = ()
    tensors: dict[str, int] = {}
    vocabulary_size: int = 0
    parameter_count: int = 0
    quantization: str = ""
    projector: "ModelHeader | None" = None
    chat_template: str | None = None
    tool_use_template: str = ""
    fills_in: bool | None = None
    adapters: "tuple[ModelHeader, ...]" = ()
    draft: "ModelHeader | None" = None

    @property
    def components(self) -> "dict[str, ModelHeader]":
        """The headers of the files that go on the model's first GPU, by role."""
        by_role = {"projector": self.projector}
        return {role: header for role, header in by_role.items() if header}

    def numbers(self, key: str) -> tuple[float, ...]:
        return next((value.numbers for value in self.values if value.key == key), ())

    def integer(self, key: str, default: int = 0) -> int:
        numbers = self.numbers(key)
        return int(numbers[0]) if numbers else default
