"""A batch: the rows made of a part, and where reading stands after any number of them."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from .._columns.table import Conversion
from .._errors import WebDatasetError
from .._index.shard import Position
from .._tar.buffers import Ints
from .part import Part
from .report import Report

# The reader's batches resume at a `Position`, and those of a stream at a `Checkpoint`.
Resume = TypeVar("Resume")


class Batch(NamedTuple, Generic[Resume]):
    table: pa.Table
    """Never empty."""
    numbers: Ints
    """Each row's number in its shard, or in its shuffle window. Skipped samples leave gaps."""
    after: Callable[[int], Resume]
    """Where to resume once so many of the rows have been handed out."""


def settle(part: Part, conversion: Conversion, report: Report) -> Iterator[Batch[Position]]:
    """Applies `on_error` and `on_unknown_field`. The rows before a problem precede its error."""
    table, problems = conversion.table, sorted(conversion.problems.items())
    stop, fatal = len(table), None
    if problems and report.on_error == "raise":
        stop, fatal = problems[0]
    for name, (sample, error) in conversion.unknown.items():
        if sample < stop and report.on_unknown_field == "raise":
            stop, fatal = sample, error
        elif sample < stop:
            report.unknown_field(name, part.blame(error, sample))
    bad = [sample for sample, _ in problems if sample < stop]
    for sample in bad:
        report.bad_sample(part.blame(conversion.problems[sample], sample))
    good = np.delete(np.arange(stop), bad)

    def after(rows: int) -> Position:
        return part.position(int(good[rows]) if rows < len(good) else stop)

    kept = table.take(good) if bad else table.slice(0, stop)
    batches = [Batch(kept, part.first + good, after)] if len(good) else []
    return _handed_over(batches, fatal and part.blame(fatal, stop))


def _handed_over(
    batches: list[Batch[Position]], fatal: WebDatasetError | None
) -> Iterator[Batch[Position]]:
    """Lets go of each batch as it yields it, since a lane of a shuffle then waits for long."""
    while batches:
        yield batches.pop()
    if fatal:
        raise fatal
