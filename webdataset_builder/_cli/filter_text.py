"""The text of `--filter` to the lists that `filters` takes. Nothing in it is ever evaluated."""

import ast
import json
import re
from argparse import ArgumentTypeError
from contextlib import suppress
from itertools import chain, product
from typing import Any, TypeAlias

Condition: TypeAlias = tuple[str, str, Any]
Choices: TypeAlias = list[list[Condition]]
"""A sample passes if it meets all the conditions of any one list."""

_VALUE = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w.+/-]+"""
_LIST = rf"[\[(]\s*(?:(?:{_VALUE})\s*(?:,\s*(?:{_VALUE})\s*)*(?:,\s*)?)?[\])]"
_CONDITION = re.compile(
    rf"\s*(?P<name>[^\s=!<>()'\"]+)"
    rf"(?:\s*(?P<comparison>[=!<>]=|[=<>])\s*(?P<value>{_VALUE})"
    rf"|\s+(?P<in>in|not in)\s*(?P<list>{_LIST}))"
    r"(?:\s+(?P<link>and|or)\s|\s*\Z)"
)
_WORDS = {"True": True, "False": False, "None": None}


def parse_filter(text: str) -> Choices:
    """`and` binds tighter than `or`."""
    choices: Choices = [[]]
    at = 0
    while match := _CONDITION.match(text, at):
        if match["comparison"]:
            choices[-1].append((match["name"], match["comparison"], _value(match["value"])))
        else:
            values = list(map(_value, re.findall(_VALUE, match["list"])))
            choices[-1].append((match["name"], match["in"], values))
        if not match["link"]:
            return choices
        choices += [[]] if match["link"] == "or" else []
        at = match.end()
    raise ArgumentTypeError(
        "expected conditions such as 'json.score > 0.3' or 'cls in [1, 2]', joined by 'and' or "
        f"'or', not {text[at:]!r}"
    )


def all_of(filters: list[Choices]) -> Choices | list[Condition]:
    choices = [list(chain(*lists)) for lists in product(*filters)]
    return choices[0] if len(choices) == 1 else choices


def _value(text: str) -> Any:
    """A bare word that is no JSON, such as `en` or `000012`, is a string."""
    if text[0] in "'\"":
        try:
            return ast.literal_eval(text)
        except SyntaxError:
            raise ArgumentTypeError(f"{text} is not a valid string") from None
    with suppress(ValueError):
        return json.loads(re.sub(r"\A(-?)\.(?=\d)", r"\g<1>0.", text))
    return _WORDS.get(text, text)
