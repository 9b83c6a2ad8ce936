"""The last look at what goes to an engine, whichever dialect the client spoke.

Each dialect passes on only the fields that it knows. These are the ones whose contents an engine
interprets, and so could follow to a file or a URL, or fall over.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from outrider_proxy.errors import invalid

_SCHEMA_FIELDS = ("json_schema", "response_format", "tools")
# Engines parse grammars and the arguments of earlier tool calls by recursion.
_DEEPEST = 64
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_JSON_BRACKETS = re.compile(rf"{_STRING}|([\[{{])|([\]}}])", re.S)
_GRAMMAR_BRACKETS = re.compile(rf"{_STRING}|\[(?:[^\]\\]|\\.)*+\]?|#[^\r\n]*|(\()|(\))", re.S)
# Counting brackets is slow, and the event loop waits for it.
_MOST_PIECES = 200_000


def screen(body: Mapping[str, Any]) -> None:
    for field in _SCHEMA_FIELDS:
        if field in body and any(not each.startswith("#") for each in _references(body[field])):
            raise invalid(
                "A schema's `$ref` points outside it, and Outrider fetches nothing. Put the "
                "definition under `$defs`, and refer to it as `#/$defs/NAME`.",
                "tools" if field == "tools" else "response_format",
            )
    if grammar := body.get("grammar"):
        # Such a grammar can hold schemas that are not screened, and most builds ignore it.
        if grammar.startswith("%"):
            raise invalid("`grammar` takes GBNF only, and no %llguidance.", "grammar")
        _check_nesting([grammar], _GRAMMAR_BRACKETS, "grammar")
    if calls := [call for each in body.get("messages", ()) for call in each.get("tool_calls", ())]:
        arguments = [call["function"]["arguments"] for call in calls]
        _check_nesting(arguments, _JSON_BRACKETS, "messages")


def _references(schema: object) -> Iterator[str]:
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            if isinstance(reference := node.get("$ref"), str):
                yield reference
            pending += node.values()
        elif isinstance(node, list):
            pending += node


def _check_nesting(texts: list[str], brackets: re.Pattern[str], param: str) -> None:
    counted = itertools.count()
    for text in texts:
        if sum(map(text.count, "([{")) <= _DEEPEST:
            continue
        depth = 0
        for piece in brackets.finditer(text):
            depth = max(0, depth + bool(piece[1]) - bool(piece[2]))
            if depth > _DEEPEST or next(counted) > _MOST_PIECES:
                raise invalid(
                    f"`{param}` is nested more than {_DEEPEST} levels deep, or has more than "
                    f"{_MOST_PIECES:,} strings and brackets. Simplify it.",
                    param,
                )
