"""Exactly the samples of one span, held to the shard's count and to a saved position."""

import sys
from collections.abc import Generator, Sequence
from contextlib import closing

from .._errors import DamagedShardError, ShardError, WebDatasetError
from .._order.plan import Span
from .._storage.source import Source
from .inflate import bounded_parts
from .part import Part, Position, Shard, stamp_of
from .shard_reader import ShardReader


def span_parts(
    reader: ShardReader,
    shard: Shard,
    source: Source,
    span: Span,
    start: Position,
    upcoming: Sequence[Shard],
) -> Generator[Part, None, None]:
    """In parts of bounded size. Damage goes to the reader's report."""
    reached = start.sample
    try:
        for part in _exact_parts(reader, shard, source, span, start, upcoming):
            yield from bounded_parts(part, reader.selection)
            reached = part.first + len(part)
    except DamagedShardError as error:
        _check_resume(source, start)
        reader.report.bad_shard(error.in_shard(shard.url), reached)
    except WebDatasetError as error:
        error.in_shard(error.shard or shard.url)
        raise


def _exact_parts(
    reader: ShardReader,
    shard: Shard,
    source: Source,
    span: Span,
    start: Position,
    upcoming: Sequence[Shard],
) -> Generator[Part, None, None]:
    """A span that ends its shard is read on, to prove the count."""
    stop = sys.maxsize if span.stop is None else span.stop
    is_last = span.stop in (None, shard.count)
    reached = start.sample
    with closing(
        reader.parts(shard, source, start, sys.maxsize if is_last else stop, upcoming)
    ) as parts:
        for part in parts:
            end = part.first + len(part)
            if end > stop and is_last:
                raise _miscounted(shard, "more")
            if end <= reached:
                continue
            part = part.cut(reached - part.first, min(end, stop) - part.first)
            if reached == start.sample:
                _check_resume(source, start, part)
            reached = part.first + len(part)
            if reached == stop and not is_last:
                yield part.last()
                return
            yield part
    _check_resume(source, start)
    if reached < (span.stop or 0):
        raise _miscounted(shard, "fewer")


def _check_resume(source: Source, start: Position, part: Part | None = None) -> None:
    if start.stamp is None:
        return
    key = (part.position(0) or start).key if part else None
    if start.stamp != stamp_of(source) or (None not in (key, start.key) and key != start.key):
        cause = "the shard has changed since the state was saved"
        raise ShardError(cause, "Restore the shard, or start the epoch anew").in_shard(source.url)


def _miscounted(shard: Shard, than: str) -> ShardError:
    cause = f"the shard holds {than} samples than the {shard.count} that were counted for it"
    return ShardError(cause, "Correct or delete its count file or index")
