"""Protobuf messages to and from msgspec structs whose fields have the same names.

An absent field takes the struct's default. An enum value is its name in lower case, without the
enum's prefix: REPLICA_STATE_READY is "ready".
"""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message

S = TypeVar("S", bound=msgspec.Struct)
M = TypeVar("M", bound=Message)


def to_struct(message: Message, kind: type[S]) -> S:
    return msgspec.convert(_plain(message), kind)


def to_message(struct: msgspec.Struct, kind: type[M]) -> M:
    return kind(**_arguments(msgspec.to_builtins(struct), kind.DESCRIPTOR))


def _plain(message: Message) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for field, value in message.ListFields():
        name, make_plain = _reader(field)
        if make_plain is None or (value := make_plain(value)) is not None:
            plain[name] = value
    return plain


@functools.cache
def _reader(field: Any) -> tuple[str, Callable[[Any], object] | None]:
    """Asking a descriptor costs more than reading the value, and a report has hundreds."""
    if field.enum_type is not None:
        # A value from a newer peer is left out, like any other field that we do not know.
        return field.name, _enum_names(field.enum_type).get
    if field.message_type is None:
        return field.name, list if field.is_repeated else None
    if field.message_type.GetOptions().map_entry:
        return field.name, lambda pairs: {key: pairs[key] for key in pairs}
    return field.name, (lambda items: list(map(_plain, items))) if field.is_repeated else _plain


def _arguments(plain: dict[str, Any], descriptor: Any) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, value in plain.items():
        field = descriptor.fields_by_name[name]
        nested = field.message_type
        if value is None:
            continue
        if field.enum_type is not None:
            arguments[name] = _enum_prefix(field.enum_type) + value.upper()
        elif nested is None or nested.GetOptions().map_entry:
            arguments[name] = value
        elif field.is_repeated:
            arguments[name] = [_arguments(item, nested) for item in value]
        else:
            arguments[name] = _arguments(value, nested)
    return arguments


def _enum_prefix(enum: Any) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", enum.name).upper() + "_"


def _enum_names(enum: Any) -> dict[int, str]:
    prefix = _enum_prefix(enum)
    return {value.number: value.name.removeprefix(prefix).lower() for value in enum.values}
