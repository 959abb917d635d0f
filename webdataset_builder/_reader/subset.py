"""The samples of one shard that a filter or a join keeps.

A pass from a shard's start decides as it goes, so its first row comes at once and nothing is
fetched twice. Counting, and entering a shard midway, need the verdict on all its samples first.
Wherever there is an index, that verdict is kept in the cache.
"""

import hashlib
import sys
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from .._columns.chunk import Chunk
from .._columns.selection import Selection
from .._columns.side import STATUS, Side
from .._errors import DamagedShardError, naming
from .._index.copies import plain_copy
from .._index.index import Index
from .._index.indexes import Indexes
from .._index.verdicts import Verdict, keep_verdict, read_verdict
from .._storage.atomic import turn_at
from .._storage.source import Source
from .._tar.samples import Samples
from .indexed import IndexedReader
from .judge import Judge
from .part import Grid, Part
from .report import Report

# The kept samples of up to this many parts are fetched together, so that requests overlap.
MOST_FETCHED_PARTS = 32
EVERYTHING = range(sys.maxsize)


@dataclass
class Subset:
    judge: Judge
    source: Source
    indexes: Indexes
    grid: Grid
    load_side: Callable[[Collection[str]], Side | None]
    side_identity: Callable[[], object]

    def kept(self, index: Index, source: Source | None = None) -> Samples:
        """The samples that pass. `source` may be a copy of the shard to read in its place."""
        verdict = self.verdict(index, source or self.source)
        return (index.corrected or index).samples.where(verdict.kept)

    def verdict(self, index: Index, source: Source) -> Verdict:
        if verdict := self._known(index):
            return verdict
        path = self._path(index)
        with naming(self.source.url), turn_at(path):
            return self._known(index) or self._keep(index, self._decided(index, source))

    def count_by_side(self, stated: int) -> int | None:
        """How many of the shard's `stated` samples pass, if its side file alone tells.

        The result is checked when the shard is read, as the number in a count file is.
        """
        if not self.judge.reads_side_alone:
            return None
        path = self._path_for(stated)
        if not (verdict := read_verdict(path)):
            side = self.load_side([*self.judge.joined.values(), STATUS])
            if not (samples := side and side.as_samples(stated)):
                return None
            verdict = self.judge.verdict_on(_without_bytes(samples), side)
            keep_verdict(path, verdict)
        return int(verdict.kept.sum())

    def indexed_parts(
        self, reader: IndexedReader, source: Source, index: Index, wanted: range
    ) -> Generator[Part, None, None]:
        if wanted.start or not self.judge.reads_members or self._known(index):
            self.verdict(index, source)
            reader = replace(reader, kept=lambda each: self.kept(each, source))
            with closing(reader.parts(source, index, wanted)) as parts:
                for part in parts:
                    part.problems = self.verdict(index, source).kept_problems()
                    yield part
            return
        # Between members that lie this close, the bytes that are not wanted are fetched anyway.
        are_close = int(index.ends[-1]) <= source.seek_cost * len(index.samples)
        is_one_step = are_close or not (index.is_in_order and index.listing.named)
        first_step = replace(reader, selection=self.unsifted if is_one_step else self.judge.tested)
        verdicts: list[Verdict] = []
        with closing(first_step.parts(source, index, EVERYTHING)) as parts:
            sifted = self.sifted(parts, verdicts)
            if is_one_step:
                yield from sifted
            else:
                for group in _growing_groups(sifted):
                    yield from reader.with_bytes(source, index, group)
        self._keep(index, Verdict.join(verdicts))

    @cached_property
    def unsifted(self) -> Selection:
        """Reads all samples, with the bytes both for their rows and for the verdict on them."""
        return replace(self.judge.selection, required=(), tested=self.judge.tested)

    def sifted(
        self, parts: Iterable[Part], verdicts: list[Verdict] | None = None
    ) -> Iterator[Part]:
        """The parts without the samples that fail. Those that pass are numbered without gaps."""
        first = None
        for part in parts:
            first = part.first if first is None else first
            verdict = self.judge.verdict(part, self._side)
            if verdicts is not None:
                verdicts.append(verdict)
            chunk, count = part.chunk, int(verdict.kept.sum())
            rows = verdict.kept[chunk.samples.owner]
            samples = chunk.samples.where(verdict.kept)
            # The next sample in the tar may be left out, so its key says nothing.
            following = part.following and part.following._replace(sample=first + count, key=None)
            if count:
                yield replace(
                    part,
                    chunk=Chunk(samples, chunk.data, chunk.at[rows], chunk.size[rows]),
                    first=first,
                    following=following,
                    problems=verdict.kept_problems(first),
                )
            first += count

    @cached_property
    def _side(self) -> Side | None:
        return self.load_side(self.judge.joined.values()) if self.judge.reads_side else None

    def _decided(self, index: Index, source: Source) -> Verdict:
        samples = (index.corrected or index).samples
        if self._side:
            self._side.require_match(samples)
        if not self.judge.reads_members:
            return self.judge.verdict_on(_without_bytes(samples), self._side)
        if index.listing.compressed:
            with plain_copy(source, index.options) as (copy, index_of_copy):
                return self._decided(index_of_copy, copy)
        report = Report(index.options)
        report.is_muted = True
        reader = IndexedReader(self.judge.tested, self.grid, report, self.grid.size)
        verdicts: list[Verdict] = []
        try:
            with closing(reader.parts(source, index, EVERYTHING)) as parts:
                verdicts.extend(self.judge.verdict(part, self._side) for part in parts)
        except DamagedShardError as error:
            if error is not (index.corrected or index).damage:  # That is reported with the rows.
                raise
        return Verdict.join(verdicts)

    def _known(self, index: Index) -> Verdict | None:
        path, held = self._path(index), (index.corrected or index).verdicts
        if path not in held and self._is_lasting and (verdict := read_verdict(path)):
            held[path] = verdict
        return held.get(path)

    def _keep(self, index: Index, verdict: Verdict) -> Verdict:
        path = self._path(index)
        (index.corrected or index).verdicts[path] = verdict
        if self._is_lasting:
            keep_verdict(path, verdict)
        return verdict

    @property
    def _is_lasting(self) -> bool:
        """Whether another process could tell that a kept verdict still holds.

        It could not if a function of the user's reads the members, or if the shard has no tag: a
        tar whose values were edited usually has the size and the offsets that it had before.
        """
        tested = self.judge.tested
        if self.judge.reads_members and not self.source.stat().tag:
            return False
        fields = [lift.field for lifts in tested.lifts.values() for lift in lifts]
        fields += [field for each in (tested.alternatives or {}).values() for field in each]
        return not any(codec.is_users for codec in map(tested.codec, fields))

    def _path(self, index: Index) -> Path:
        return self._path_for((index.corrected or index).digest)

    def _path_for(self, samples: object) -> Path:
        facts = repr((self._settings, samples))
        return self.indexes.verdict_path(self.source, hashlib.sha256(facts.encode()).hexdigest())

    @cached_property
    def _settings(self) -> object:
        judge, options = self.judge, self.judge.selection.options
        selection = judge.selection
        decoders = (options.decoders or {}).items()
        return [
            judge.filter and judge.filter.digest,
            [judge.tested.entries, judge.joined, judge.needs_row, judge.tested.size_limit],
            [(name, (selection.entries or {}).get(name)) for name in selection.required],
            [options.key_rule, options.case_sensitive, options.join_on],
            [(field, choice) for field, choice in decoders if not _is_function(choice)],
            # Under "skip", a side tar lacks the rows of its bad samples.
            judge.reads_side and (self.side_identity(), options.on_error),
        ]


def _without_bytes(samples: Samples) -> Chunk:
    return Chunk(samples, np.empty(0, np.uint8), samples.members.offset, samples.members.size)


def _is_function(choice: object) -> bool:
    return callable(choice) and not isinstance(choice, type)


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
