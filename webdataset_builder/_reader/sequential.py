"""Reads a shard in one pass, with no index and no seeking."""

from collections.abc import Generator
from contextlib import closing

import numpy as np

from .._columns.chunk import Chunk
from .._columns.selection import Selection
from .._errors import DamagedShardError, damaged
from .._index.shard import Position
from .._storage.tar_stream import TarBuffer
from .._tar.buffers import Ints, runs_of
from .._tar.members import NO_MEMBERS, Members, is_link
from .._tar.samples import Samples, group
from .._tar.scanner import Scanner
from .lookahead import Lookahead
from .part import OpenShard, Part, position_of

# How far to read past the end of a part, in the hope of seeing the next sample begin.
SLACK = 1 << 16
REMEMBERED_KEYS = 100_000


class NeedsRandomAccess(Exception):
    """A link names a member that has gone by, or is yet to come."""


class RecentKeys:
    """Notices a sample whose members lie apart: a key that returns with only new fields."""

    def __init__(self) -> None:
        self._bits: dict[str, int] = {}
        self._newer: dict[bytes, int] = {}
        self._older: dict[bytes, int] = {}

    def check(self, samples: Samples) -> None:
        keys, field_sets = samples.keys.to_pylist(), samples.field_sets(self._bits)
        fresh = dict(zip(keys, field_sets, strict=True))
        is_new = all(seen.keys().isdisjoint(fresh.keys()) for seen in (self._newer, self._older))
        if len(fresh) < len(keys) or not is_new:
            for sample, (key, fields) in enumerate(zip(keys, field_sets, strict=True)):
                if not self._newer.get(key, self._older.get(key, fields)) & fields:
                    error = DamagedShardError(
                        "the key returns after other keys: the shard is not sorted by sample",
                        "Sort it with `webdataset-builder convert`. A local, uncompressed shard, "
                        "or one with a v1.2 index, is regrouped as it is read",
                    )
                    raise samples.blame(error, int(samples.bounds[sample]))
                self._newer[key] = fields
        self._newer |= fresh
        if len(self._newer) > REMEMBERED_KEYS:
            self._older, self._newer = self._newer, {}


def sequential_parts(
    opened: OpenShard, selection: Selection, start: Position, lookahead: Lookahead
) -> Generator[Part, None, None]:
    """Reads from the offset of `start`, if any. Damage is raised after the samples before it."""
    source, grid, report, offset = opened.source, opened.grid, opened.report, start.offset or 0
    first, most_members = (start.sample or 0) if offset else 0, 2 * opened.naming.most_fields
    with closing(lookahead.stream(opened, offset)) as stream:
        buffer, scanner, recent = TarBuffer(stream), Scanner(offset), RecentKeys()
        members = NO_MEMBERS
        at: Ints = np.empty(0, np.int64)
        while not (scanner.damage or buffer.has_ended):
            opening = int(members.offset[0]) if len(members) else scanner.position
            slack = max(SLACK, len(buffer.data) // 8, scanner.needed)
            buffer.fill(max(grid.end(opening), scanner.position) + slack)
            fresh = scanner.feed(buffer.rest(scanner.position))
            if buffer.has_ended:
                buffer.finish(scanner)
            report.odd_gaps(source.url, scanner.odd_gaps)
            scanner.odd_gaps.clear()

            seen = Members.join([members, fresh])
            at = np.append(at, fresh.offset - buffer.base)
            samples, left_out = group(seen, opened.naming)
            members, at = samples.members, at[seen.offset.searchsorted(samples.members.offset)]
            needed = selection.needs_bytes(samples)
            if is_link(members)[needed].any():
                raise NeedsRandomAccess
            report.left_out(source.url, left_out)
            if len(samples) and len(members) - samples.bounds[-2] > most_members:
                cause = f"one sample has more than {most_members} members"
                scanner.damage = samples.blame(damaged(cause), len(members) - 1)

            numbers = grid.numbers(members.offset[samples.bounds[:-1]])
            if scanner.damage:
                whole = max(0, len(samples) - 1)
            elif buffer.has_ended or not len(samples):
                whole = len(samples)
            else:
                whole = int(numbers.searchsorted(numbers[-1]))
            if whole:
                recent.check(samples[:whole])
            parts = []
            for run in runs_of(numbers[:whole]):
                chunk, after = Chunk(samples, buffer.data, at, members.size)[run], None
                if run.stop < len(samples):
                    after = position_of(samples, run.stop, first + run.stop)
                parts.append(opened.part(chunk, first + run.start, after, not stream.is_compressed))
            first += whole

            rest = slice(int(samples.bounds[whole]), None)
            members, at, needed = members[rest], at[rest], needed[rest]
            wanted = int(members.size[needed].sum())
            is_over = scanner.damage or buffer.has_ended
            if not is_over and (whole or scanner.position - buffer.base > 2 * (wanted + grid.size)):
                at = _shrink(buffer, members, at, np.flatnonzero(needed), scanner.position)
            yield from parts
    if scanner.damage:
        raise scanner.damage


def _shrink(buffer: TarBuffer, members: Members, at: Ints, needed: Ints, position: int) -> Ints:
    """Keeps only the needed members and the unread bytes. Gives the members' new places."""
    places = np.zeros_like(at)
    # The last member may still be arriving.
    is_open = len(needed) and members.end[needed[-1]] == position
    whole = needed[:-1] if is_open else needed
    resume = int(members.offset[needed[-1]]) if is_open else position
    places[whole] = buffer.keep(at[whole], members.size[whole], resume)
    if is_open:
        places[needed[-1]] = resume - buffer.base
    return places
