"""What the reader hands out: pieces of shards, tables made of them, and where a pass stands."""

from collections.abc import Generator
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from .._columns.table import Conversion
from .._errors import WebDatasetError
from .._storage.source import Source
from .._tar.spans import Ints
from .bundles import Bundle
from .part import Part, Position, stamp_of
from .report import Report

E = TypeVar("E", bound=WebDatasetError)


class Cursor(NamedTuple):
    """Where a pass over some spans stands. Without a position, at the start of the span."""

    span: int = 0
    position: Position | None = None


START = Cursor()


class Piece(NamedTuple):
    """A part, and where it comes from."""

    span: int
    source: Source
    part: Part
    bundle: Bundle | None = None
    """If the part holds several shards. `span` and `source` are then those of the first."""

    def urls(self) -> tuple[list[str], Ints]:
        """The shards, and which of them each sample is from."""
        if not self.bundle:
            return [self.source.url], np.zeros(len(self.part), np.int8)
        samples = self.part.first + np.arange(len(self.part))
        return [source.url for source in self.bundle.sources], self.bundle.shards_of(samples)

    def blame(self, error: E, sample: int) -> E:
        """The error, naming the sample's shard."""
        if not self.bundle:
            return error.in_shard(self.source.url)
        [shard] = self.bundle.shards_of(np.array([self.part.first + sample]))
        error.offset = error.offset and error.offset - int(self.bundle.starts[shard])
        return error.in_shard(self.bundle.sources[shard].url)

    def cursor(self, row: int) -> Cursor:
        if self.bundle:
            [shard] = self.bundle.shards_of(np.array([self.part.first + row])).tolist()
            sample = self.part.first + row - int(self.bundle.firsts[shard])
            if not sample:
                return Cursor(self.span + shard)
            joined, stamp = self.part.position(row), stamp_of(self.bundle.sources[shard])
            return Cursor(self.span + shard, Position(sample, None, joined and joined.key, stamp))
        position = self.part.position(row)
        if position is None:
            return Cursor(self.span + 1)
        return Cursor(self.span, position._replace(stamp=stamp_of(self.source)))


class Batch(NamedTuple):
    table: pa.Table
    piece: Piece
    rows: Ints
    """Which of the piece's samples the table holds."""
    reach: int
    """How many of the piece's samples are accounted for."""


def settle(piece: Piece, conversion: Conversion, report: Report) -> Generator[Batch, None, None]:
    """Applies `on_error` and `on_unknown_field` to a conversion."""
    options = report.options
    table, problems = conversion.table, sorted(conversion.problems.items())
    reach, fatal = len(table), None
    if problems and options.on_error == "raise":
        reach, fatal = problems[0]
    for name, (sample, error) in conversion.unknown.items():
        if sample < reach and options.on_unknown_field == "raise":
            reach, fatal = sample, error
        elif sample < reach:
            report.unknown_field(name, piece.blame(error, sample))
    rows, bad = np.arange(reach), [sample for sample, _ in problems if sample < reach]
    for sample in bad:
        report.bad_sample(piece.blame(conversion.problems[sample], sample))
    if bad:
        rows = np.delete(rows, bad)
    yield Batch(table.take(rows) if bad else table.slice(0, reach), piece, rows, reach)
    if fatal:
        raise piece.blame(fatal, reach)
