"""What is printed. Names come from strangers' files, so nothing reaches the terminal unescaped."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple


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
