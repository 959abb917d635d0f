"""Reads a shard in one pass, with no index and no seeking."""

from collections.abc import Generator

import numpy as np

from .._columns.table import Chunk
from .._errors import DamagedShardError, damaged
from .._tar.links import is_link
from .._tar.members import NO_MEMBERS, Members
from .._tar.samples import MAX_FIELDS, Samples, group
from .._tar.scanner import Scanner
from .._tar.spans import Ints
from .part import Part, part_end, part_numbers, position_of, runs_of
from .reading import Reading
from .tar_stream import TarStream, Window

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
    url: str,
    stream: TarStream,
    first: int,
    reading: Reading,
) -> Generator[Part, None, None]:
    """`first` numbers the sample at the stream's position. Damage is raised after whole samples."""
    selection, required, part_size, report = reading
    options = selection.options
    window, scanner, recent = Window(stream), Scanner(stream.position), RecentKeys()
    members = NO_MEMBERS
    at: Ints = np.empty(0, np.int64)
    while True:
        opening = int(members.offset[0]) if len(members) else scanner.position
        slack = max(SLACK, len(window.data) // 8, scanner.needed)
        window.fill(max(part_end(opening, part_size), scanner.position) + slack)
        fresh = scanner.feed(window.rest(scanner.position))
        if window.has_ended:
            window.finish(scanner)
        report.odd_gaps(url, scanner.odd_gaps)
        scanner.odd_gaps.clear()

        seen = Members.join([members, fresh])
        at = np.append(at, fresh.offset - window.base)
        samples, left_out = group(seen, options.key_rule, options.case_sensitive)
        members, at = samples.members, at[seen.offset.searchsorted(samples.members.offset)]
        needed = selection.needs_bytes(samples)
        if is_link(members)[needed].any():
            raise NeedsRandomAccess
        report.left_out(url, left_out)
        if len(samples) and len(members) - samples.bounds[-2] > 2 * MAX_FIELDS:
            cause = f"one sample has more than {2 * MAX_FIELDS} members"
            scanner.damage = samples.blame(damaged(cause), len(members) - 1)

        numbers = part_numbers(members.offset[samples.bounds[:-1]], part_size)
        if scanner.damage:
            whole = max(0, len(samples) - 1)
        elif window.has_ended or not len(samples):
            whole = len(samples)
        else:
            whole = int(numbers.searchsorted(numbers[-1]))
        if whole:
            recent.check(samples[:whole])
        for start, stop in runs_of(numbers[:whole]):
            kept = samples[start:stop]
            rows = slice(*samples.bounds[[start, stop]])
            complete = selection.complete(kept, required)
            places, kept = at[rows][complete[kept.owner]], kept.where(complete)
            following = None
            if stop < len(samples):
                following = position_of(samples, stop, first + len(kept), not stream.is_compressed)
                if required:  # That sample may be left out in its turn.
                    following = following._replace(key=None)
            chunk = Chunk(kept, window.data, places, kept.members.size)
            if len(kept):
                yield Part(chunk, first, following, not stream.is_compressed)
            first += len(kept)
        if scanner.damage:
            raise scanner.damage
        if window.has_ended:
            return

        rest = slice(int(samples.bounds[whole]), None)
        members, at, needed = members[rest], at[rest], needed[rest]
        wanted = int(members.size[needed].sum())
        if whole or scanner.position - window.base > 2 * (wanted + part_size):
            at = _shrink(window, members, at, np.flatnonzero(needed), scanner.position)


def _shrink(window: Window, members: Members, at: Ints, needed: Ints, position: int) -> Ints:
    """Keeps only the needed members and the unread bytes. Gives the members' new places."""
    places = np.zeros_like(at)
    # The last member may still be arriving.
    is_open = len(needed) and members.end[needed[-1]] == position
    whole = needed[:-1] if is_open else needed
    resume = int(members.offset[needed[-1]]) if is_open else position
    places[whole] = window.keep(at[whole], members.size[whole], resume)
    if is_open:
        places[needed[-1]] = resume - window.base
    return places
