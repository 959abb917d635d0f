"""Exactly the samples of one span, held to the shard's count and to a saved position."""

import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from .._errors import DamagedShardError, ShardError, WebDatasetError
from .._order.plan import Span
from .._storage.source import Source
from .inflate import bounded_parts
from .part import Part, Position, Shard, stamp_of
from .shard_reader import ShardReader


@dataclass
class SpanReader:
    reader: ShardReader
    shard: Shard
    source: Source
    span: Span
    start: Position

    def parts(self, upcoming: Sequence[Shard]) -> Generator[Part, None, None]:
        """In parts of bounded size. Damage goes to the report."""
        reading, reached = self.reader.reading, self.start.sample
        try:
            for part in self._exact_parts(upcoming):
                yield from bounded_parts(part, reading.selection)
                reached = part.first + len(part)
        except DamagedShardError as error:
            self._check_resume()
            reading.report.bad_shard(error.in_shard(self.shard.url), reached)
        except WebDatasetError as error:
            error.in_shard(error.shard or self.shard.url)
            raise

    def _exact_parts(self, upcoming: Sequence[Shard]) -> Generator[Part, None, None]:
        """A span that ends its shard is read on, to prove the count."""
        span, start = self.span, self.start
        stop = sys.maxsize if span.stop is None else span.stop
        is_last = span.stop in (None, self.shard.count)
        reached, limit = start.sample, sys.maxsize if is_last else stop
        with closing(self.reader.parts(self.shard, self.source, start, limit, upcoming)) as parts:
            for part in parts:
                end = part.first + len(part)
                if end > stop and is_last:
                    raise self._miscounted("more")
                if end <= reached:
                    continue
                part = part.cut(reached - part.first, min(end, stop) - part.first)
                if reached == start.sample:
                    self._check_resume(part)
                reached = part.first + len(part)
                if reached == stop and not is_last:
                    yield part.last()
                    return
                yield part
        self._check_resume()
        if reached < (span.stop or 0):
            raise self._miscounted("fewer")

    def _check_resume(self, part: Part | None = None) -> None:
        start = self.start
        if start.stamp is None:
            return
        key = (part.position(0) or start).key if part else None
        has_other_key = None not in (key, start.key) and key != start.key
        if has_other_key or start.stamp != stamp_of(self.source):
            cause = "the shard has changed since the state was saved"
            remedy = "Restore the shard, or start the epoch anew"
            raise ShardError(cause, remedy).in_shard(self.source.url)

    def _miscounted(self, than: str) -> ShardError:
        cause = f"the shard holds {than} samples than the {self.shard.count} counted for it"
        return ShardError(cause, "Correct or delete its count file or index")
