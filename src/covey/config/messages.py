"""pydantic's errors as sentences that name the key."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from covey.config.base import plain

_EXPECTED = {
    "int_type": "should be a whole number",
    "float_type": "should be a number",
    "bool_type": "should be true or false",
    "string_type": "should be text (in quotes, if it looks like a number)",
    "model_type": "should be a section of keys",
    "dict_type": "should be a section of keys",
    "too_short": "has too few items",
}
_MOST = 10


def explain(error: ValidationError, tree: Mapping[str, Any], prefix: str = "") -> str:
    """One line for each key of `tree` that is wrong."""
    found: dict[str, list[ErrorDetails]] = {}
    for detail in error.errors(include_url=False):
        found.setdefault(".".join(filter(None, [prefix, *_path(detail, tree)])), []).append(detail)
    lines = [_sentence(key, details) for key, details in list(found.items())[:_MOST]]
    if len(found) > _MOST:
        lines.append(f"There are {len(found) - _MOST} more errors.")
    return "\n".join(lines)


def _path(detail: ErrorDetails, node: Any) -> list[str]:
    """The steps that the user wrote: pydantic's also name the members of unions."""
    path = []
    for step in detail["loc"]:
        in_list = isinstance(node, list | tuple) and isinstance(step, int) and step < len(node)
        if in_list or (isinstance(node, Mapping) and step in node):
            path.append(str(step))
            node = node[step]
    if detail["type"] == "missing":
        path.append(str(detail["loc"][-1]))
    elif detail["type"] == "unknown_key":
        path.append(detail["ctx"]["key"])
    return path


def _sentence(key: str, details: list[ErrorDetails]) -> str:
    for detail in details:
        match detail["type"]:
            case "missing":
                return f"{key} is required, and was not given."
            case "unknown_key":
                return f"{key} is not a known key. {detail['ctx']['hint']}"
            case "invalid_key":
                return f"{key} is not a key. Decimals are written with a point, not a comma."
            case "value_error":
                return f"{key or 'config'}: {detail['ctx']['error']}"
    expected = dict.fromkeys(
        _EXPECTED.get(detail["type"]) or re.sub(r"^\w+ should", "should", detail["msg"])
        for detail in details
    )
    return f"{key} is {_shown(details[0]['input'])}, but it {', or '.join(expected)}."


def _shown(value: object) -> str:
    if value is None:
        return "empty"
    if isinstance(value, bool):
        return str(value).lower()
    return ("the text " if isinstance(value, str) else "") + reprlib.repr(plain(value))
