"""Says in plain words what a field takes, where msgspec has refused its value."""

import difflib
import re
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct, inspect

from outrider_proxy.errors import invalid

S = TypeVar("S", bound=Struct)

# The options that are not named as their fields are.
_OPTIONS = {
    "source": "SOURCE",
    "aliases": "--alias",
    "adapters": "--adapter",
    "engine_args": "--engine-arg",
    "models": "--model",
    "defaults": "--default",
}


def option_of(field: str) -> str:
    """How a command spells a field: --max-replicas, or --default top_p for defaults.top_p."""
    outer, _, inner = field.partition(".")
    return f"{_OPTIONS.get(outer, '--' + outer.replace('_', '-'))} {inner}".strip()


def converted(given: Mapping[str, object], kind: type[S]) -> S:
    """Convert JSON to a struct. A refusal has the field as its `param`."""
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        problem = str(error)
    place = re.search(r" - at (?:`key` in )?`\$\.([\w.]+)[^`]*`$", problem)
    path, shape = place[1].split(".") if place else [], inspect.type_info(kind)
    for name in path:
        shape = _fields(shape).get(name, shape)
    if named := re.match(
        r"Object (contains unknown|missing required) field `(.*?)`", problem, re.S
    ):
        name, fields = named[2][:80], _fields(shape)
        path.append(name)
        if name not in fields:
            near = difflib.get_close_matches(name, fields, n=1)
            remedy = f"Did you mean {near[0]}?" if near else f"There are {', '.join(fields)}."
            raise invalid(f"There is no setting {name!r}. {remedy}", ".".join(path))
        shape = fields[name]
    field = ".".join(path)
    raise invalid(f"{option_of(field)} takes {_describe(shape)}.", field)


def _fields(shape: inspect.Type) -> dict[str, inspect.Type]:
    fields = shape.fields if isinstance(shape, inspect.StructType) else ()
    return {each.name: each.type for each in fields}


def _describe(shape: inspect.Type) -> str:
    match shape:
        case inspect.UnionType():
            kinds = (each for each in shape.types if not isinstance(each, inspect.NoneType))
            return " or ".join(map(_describe, kinds))
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, shape.values))}"
        case inspect.IntType() | inspect.FloatType():
            bounds = {"from": shape.ge, "over": shape.gt, "up to": shape.le, "under": shape.lt}
            said = [f"{words} {end:,.16g}" for words, end in bounds.items() if end is not None]
            return " ".join(
                ["a whole" if isinstance(shape, inspect.IntType) else "a", "number", *said]
            )
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType(max_length=int(most)):
            return f"a text of {shape.min_length or 0} to {most:,} characters"
        case inspect.StrType():
            return "a text"
        case inspect.VarTupleType(max_length=most):
            size = f" of {shape.min_length or 0} to {most:,} items" if most else ""
            return f"a list{size}, each {_describe(shape.item_type)}"
        case inspect.DateTimeType():
            return "a time with its zone, as 2030-06-30T18:00:00Z"
        case inspect.DictType():
            return 'a JSON object of texts, numbers, true and false, as {"enable_thinking": false}'
    return "a JSON object"
