"""Walks a tar's chain of headers, in buffers of any size that the caller supplies.

Feed it the bytes from `position` on, as often as it takes, then call `finish`. Damage stops the
walk and is left in `damage`, so that the members before it are not lost.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from .._errors import DamagedShardError, HeaderChecksumError, ShardError, UnclosedError, damaged
from .buffers import Bytes, Ranges
from .header import Incomplete, find_members, read_member
from .members import BLOCK, NO_MEMBERS, Member, Members, padded

# Below this, setting up array operations costs more than the plain parser's whole walk.
SMALLEST_BULK_FEED = 48 * BLOCK
RECORD = 20 * BLOCK
# More zeros than this at the end suggest a file that was allocated and never filled.
LONGEST_PADDING = (1 << 20) + 2 * BLOCK


class Scanner:
    def __init__(self, position: int = 0) -> None:
        self.position = position
        """The offset of the next header. It lies past the buffer if a member's data does."""
        self.needed = BLOCK
        """The least that the next buffer must hold for the walk to go on."""
        self.damage: ShardError | None = None
        self.odd_gaps: list[int] = []
        """Offsets of zero runs that do not look like the end of a tar."""
        self._zero_bytes = self._tar_start = 0
        self._last = NO_MEMBERS

    def feed(self, buffer: Bytes, ranges: Ranges | None = None, skips: bool = False) -> Members:
        """The members whose headers are whole in `buffer`, which starts at `position`.

        The buffer may join several `ranges` of whole blocks. The walk ends where it leaves them,
        unless it `skips` to the next range, which must then start at a header.
        """
        ranges = ranges or Ranges(*np.array([[self.position], [self.position + len(buffer)]]))
        starts, stops, shifts = (numbers.tolist() for numbers in (*ranges, ranges.shifts()))
        found = find_members(buffer, ranges) if len(buffer) >= SMALLEST_BULK_FEED else NO_MEMBERS
        ends = found.end
        run_ends = np.append(np.flatnonzero(ends[:-1] != found.start[1:]) + 1, len(found))
        runs: list[slice] = []
        singles: list[Member] = []
        self.needed = BLOCK
        while not self.damage and (n := bisect_left(stops, self.position + BLOCK)) < len(stops):
            if self.position < starts[n]:
                if not skips:
                    break
                self.position, self._zero_bytes = starts[n], 0
                continue
            rest = buffer[self.position - shifts[n] : stops[n] - shifts[n]]
            first = int(found.start.searchsorted(self.position))
            if not rest[0] and not rest[:BLOCK].any():
                self._pass_zeros(rest)
            elif self._zero_bytes == BLOCK:
                self.damage = damaged("a header is zeroed", offset=self.position - BLOCK)
            elif first < len(found) and found.start[first] == self.position:
                runs.append(slice(first, run_ends[run_ends.searchsorted(first, "right")]))
                self._advance(int(ends[runs[-1].stop - 1]))
            elif member := self._read_plainly(rest):
                singles.append(member)
                self._advance(member.offset + padded(member.size))
            else:
                break
        members = _in_order(found, runs, singles)
        if len(members):
            self._last = members[-1:]
        return members

    def walk(self, members_at: Callable[[int], Members]) -> Members:
        """Passes the members that another parser has found, one after another from `position`."""
        members = NO_MEMBERS if self._zero_bytes else members_at(self.position)
        if len(members):
            self._last, self.needed = members[-1:], BLOCK
            self.position = int(self._last.end[0])
        return members

    def finish(self, size: int, rest: Bytes) -> None:
        """Judges the end of a tar of `size` bytes, of which `rest` lies past `position`."""
        if self.damage:
            return
        last = self._last.name(0) if len(self._last) else None
        if self.position == 0 and len(rest) < BLOCK:
            self.damage = _not_a_tar(rest)
        elif self.position > size:
            self.damage = damaged("the shard is cut inside a member", member=last, offset=size)
        elif rest.any():
            self.damage = damaged("the shard is cut inside a header", offset=self.position)
        elif self._zero_bytes > LONGEST_PADDING:
            self.odd_gaps.append(self.position - self._zero_bytes)
        elif not self._zero_bytes:
            self.damage = UnclosedError(
                "there is no end-of-archive marker: the shard was cut, or its writer was never "
                "closed",
                "Fetch it again, or pass on_error='skip' to keep all but its last sample; if it "
                "was only left unclosed, `webdataset-builder convert --unclosed` keeps that too",
                member=last,
                offset=size,
            )

    def _advance(self, position: int) -> None:
        if self._zero_bytes:
            # Writers end a tar with two zero blocks, and most pad it to a whole record.
            if self._zero_bytes != 2 * BLOCK and (self.position - self._tar_start) % RECORD:
                self.odd_gaps.append(self.position - self._zero_bytes)
            self._tar_start = self.position
        self.position, self._zero_bytes = position, 0

    def _pass_zeros(self, rest: Bytes) -> None:
        blocks = rest[: min(len(rest), 1 << 16) // BLOCK * BLOCK].reshape(-1, BLOCK)
        used = np.append(blocks.any(axis=1), True)
        count = int(used.argmax()) * BLOCK
        self.position += count
        self._zero_bytes += count

    def _read_plainly(self, rest: Bytes) -> Member | None:
        try:
            member = read_member(rest.data, self.position)
        except ShardError as error:
            if error.offset == 0 and isinstance(error, HeaderChecksumError):
                self.damage = _not_a_tar(rest)
            elif self._zero_bytes:
                cause = "a stretch of zeros is followed by data that is no header"
                self.damage = damaged(cause, offset=self.position - self._zero_bytes)
            else:
                self.damage = error
            return None
        if isinstance(member, Incomplete):
            self.needed = member.needed
            return None
        return member


def _in_order(found: Members, runs: list[slice], singles: list[Member]) -> Members:
    if len(runs) == 1 and not singles:
        return found[runs[0]]
    if not runs:
        return Members.of(singles)
    rows = np.concatenate([np.arange(run.start, run.stop) for run in runs])
    members = Members.join([found[rows], Members.of(singles)])
    return members[members.start.argsort()]


def _not_a_tar(head: Bytes) -> ShardError:
    text = head[:BLOCK].tobytes().lstrip().lower()
    if not len(head):
        return damaged("the file is empty (0 bytes)", offset=0)
    if text.startswith(b"version https://git-lfs"):
        cause = "the file is a Git LFS pointer, not a tar"
        return DamagedShardError(cause, "Run `git lfs pull` to fetch the shard", offset=0)
    if text.startswith((b"<!doctype", b"<html", b"<?xml")):
        return damaged("the file is an HTML or XML page, not a tar: a download failed", offset=0)
    return damaged("the file is not a tar, or its first header is cut or damaged", offset=0)
