"""What is printed. Names come from strangers' files, so nothing reaches the terminal unescaped."""

import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._errors import WebDatasetError


class Result(NamedTuple):
    facts: dict[str, Any]
    """For `--json`."""
    lines: list[str]
    is_clean: bool = True


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def complain(message: object) -> None:
    print(printable(str(message)), file=sys.stderr)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def size_text(size: float) -> str:
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_flags(message: str, arguments: Namespace) -> str:
    """Remedies name the options of `load_dataset`. Those that this command has are flags."""
    message = re.sub(r"decoders=\{'([^']+)': '(\w+)'\}", r"--decoder \1=\2", message)
    return re.sub(
        r"\b(on_error|key_rule|missing)='(\w+)'",
        lambda m: f"--{m[1].replace('_', '-')} {m[2]}" if m[1] in arguments else m[0],
        message,
    )


def problem_lines(problems: Iterable[WebDatasetError], arguments: Namespace) -> list[str]:
    return [in_flags(str(problem), arguments) for problem in problems]


def problem_facts(
    problems: Iterable[WebDatasetError], arguments: Namespace
) -> list[dict[str, Any]]:
    names = "shard", "key", "member", "offset", "cause"
    return [
        {name: getattr(problem, name) for name in names}
        | {"remedy": in_flags(problem.remedy, arguments)}
        for problem in problems
    ]
