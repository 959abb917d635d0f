"""The samples of one shard that count under a filter, a join or `missing="skip"`.

A pass from a shard's start decides as it goes, so its first row comes at once and nothing is
fetched twice. Counting, and entering a shard midway, need the verdict on all its samples first.
Wherever there is an index, that verdict is kept in the cache.
"""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._columns.chunk import Chunk
from .._columns.lookup import normal_keys
from .._errors import DamagedShardError, naming
from .._index.index import Index
from .._index.indexes import Indexes
from .._index.scan import scan_copy
from .._plan.plan import Plan
from .._storage.local import turn_at
from .._subset.judge import Judge, Verdict, keep_verdict, read_verdict
from .._subset.sides import Sides
from .._tar.samples import Samples
from .indexed import indexed_parts, with_bytes
from .inflate import bounded_parts
from .part import OpenShard, Part, Parts
from .report import Report

# The kept samples of up to this many parts are fetched together, so that requests overlap.
MOST_FETCHED_PARTS = 32
EVERYTHING = range(sys.maxsize)


@dataclass
class Chooser:
    judge: Judge
    opened: OpenShard
    indexes: Indexes
    _verdicts: dict[Index, Verdict] = field(default_factory=dict)

    def parts(self, index: Index, plan: Plan, wanted: range) -> Parts:
        """The parts with the `wanted` samples, whose numbers refer only to samples that count."""
        opened = self.opened
        if wanted.start or not self.judge.reads_members or self._known(index):
            self._verdict(index)
            with closing(indexed_parts(opened, index, plan.selection, wanted, self.kept)) as parts:
                for part in parts:
                    part.problems = self._verdict(index).kept_problems()
                    yield part
            return
        verdicts: list[Verdict] = []
        # Between members that lie this close, the bytes that are not wanted are fetched anyway.
        are_close = int(index.ends[-1]) <= (index.copy or opened.source).seek_cost * len(
            index.samples
        )
        if are_close or not (index.is_in_order and index.listing.named):
            yield from self.sifted(
                indexed_parts(opened, index, plan.unjudged, EVERYTHING), verdicts
            )
        else:
            tested = indexed_parts(opened, index, self.judge.tested, EVERYTHING)
            with closing(self.sifted(tested, verdicts)) as sifted:
                for group in _growing_groups(sifted):
                    yield from with_bytes(opened, index.latest, plan.selection, group)
        self._keep(index, Verdict.join(verdicts))

    def sifted(self, parts: Parts, verdicts: list[Verdict] | None = None) -> Parts:
        """The parts without the samples that fail. Those that pass are numbered without gaps."""
        first = None
        with closing(parts):
            for part in parts:
                first = part.first if first is None else first
                verdict = self._verdict_on(part)
                if verdicts is not None:
                    verdicts.append(verdict)
                count = int(verdict.kept.sum())
                # The next sample in the tar may be left out, so its key says nothing.
                after = part.following and part.following._replace(sample=first + count, key=None)
                if count:
                    chunk, problems = part.chunk.where(verdict.kept), verdict.kept_problems(first)
                    yield replace(
                        part, chunk=chunk, first=first, following=after, problems=problems
                    )
                first += count

    def kept(self, index: Index) -> Samples:
        verdict = self._verdict(index)  # Deciding may correct the index.
        return index.latest.samples.where(verdict.kept)

    def count_by_side(self, stated: int) -> int | None:
        """How many of the shard's `stated` samples count, if its own side file alone tells.

        The result is checked when the shard is read, as the number in a count file is.
        """
        path = self._path_for(stated)
        if not (verdict := read_verdict(path) if self._is_lasting else None):
            if not (samples := self.opened.sides.as_samples(stated)):
                return None
            verdict = self.judge.verdict(Chunk.without_bytes(samples), self.opened.sides)
            keep_verdict(path, verdict)
        return int(verdict.kept.sum())

    def _verdict(self, index: Index) -> Verdict:
        if index.latest not in self._verdicts:
            if self.judge.needs_only_names:
                verdict = self._decided(index)
            elif not (known := self._known(index)):
                with naming(self.opened.shard.url), turn_at(self._path(index)):
                    verdict = self._known(index) or self._keep(index, self._decided(index))
            else:
                verdict = known
            self._verdicts[index.latest] = verdict
        return self._verdicts[index.latest]

    def _verdict_on(self, part: Part) -> Verdict:
        inflated = bounded_parts(part, self.judge.tested)
        return Verdict.join(
            [self.judge.verdict(each.chunk, self.opened.sides) for each in inflated]
        )

    def _decided(self, index: Index) -> Verdict:
        opened, samples = self.opened, index.latest.samples
        if self.judge.reads_sides:
            opened.sides.require_match(samples)
        if not self.judge.reads_members:
            return self.judge.verdict(Chunk.without_bytes(samples), opened.sides)
        if not index.has_places:
            with scan_copy(opened.source, opened.naming) as index_of_copy:
                return self._decided(index_of_copy)
        quietly = replace(opened, report=Report(is_muted=True))
        verdicts: list[Verdict] = []
        try:
            with closing(indexed_parts(quietly, index, self.judge.tested, EVERYTHING)) as parts:
                verdicts.extend(map(self._verdict_on, parts))
        except DamagedShardError as error:
            if error is not index.latest.damage:  # That one is reported with the rows.
                raise
        return Verdict.join(verdicts)

    # Verdicts are held with their index, and kept in the cache

    def _known(self, index: Index) -> Verdict | None:
        path, held = self._path(index), index.latest.verdicts
        if path not in held and self._is_lasting and (verdict := read_verdict(path)):
            held[path] = verdict
        return held.get(path)

    def _keep(self, index: Index, verdict: Verdict) -> Verdict:
        index.latest.verdicts[self._path(index)] = verdict
        if self._is_lasting:
            keep_verdict(self._path(index), verdict)
        return verdict

    @property
    def _is_lasting(self) -> bool:
        """Whether another process could tell that a kept verdict still holds.

        It could not if a function of the user's reads the members, or if the shard has no tag: a
        tar whose values were edited usually has the size and the offsets that it had before.
        """
        return bool(self.opened.source.stat().tag) and not self.judge.calls_users_code

    def _path(self, index: Index) -> Path:
        digest, keys = index.latest.digest, index.latest.samples.keys
        # A cached verdict may have compared keys without normalising them, so a shard whose keys
        # need that gets another path.
        return self._path_for(digest if normal_keys(keys) is keys else [digest])

    def _path_for(self, samples: object) -> Path:
        digest = hashlib.sha256(repr((self._settings, samples)).encode()).hexdigest()
        return self.indexes.verdict_path(self.opened.source, digest)

    @property
    def _settings(self) -> list[object]:
        # Under "skip", a side tar lacks the rows of its bad samples.
        sides = self.judge.reads_sides and (*self.opened.sides.stamps(), self.judge.on_error)
        return [*self.judge.settings, sides]


def matched(parts: Parts, sides: Sides) -> Parts:
    """The parts of a whole shard, and then an error if its own side file is another's."""
    with closing(parts):
        unmatched = None
        for part in parts:
            unmatched = sides.unmatched(part.chunk.samples, unmatched)
            yield part
    for error in (unmatched or {}).values():
        raise error


def _growing_groups(parts: Iterator[Part]) -> Iterator[list[Part]]:
    """The first part comes alone, so that its rows come soon. Rows precede an error."""
    group: list[Part] = []
    size = 1
    try:
        for part in parts:
            group.append(part)
            if len(group) == size:
                yield group
                group, size = [], min(2 * size, MOST_FETCHED_PARTS)
    except DamagedShardError:
        yield group
        raise
    yield group
