"""Copies samples into clean tars: sorted by sample, evenly sized, uncompressed and indexed.

Members keep their names and bytes; a link becomes the file that it names.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._columns.table import Conversion
from .._errors import CutCompressionError, SchemaError, ShardError, WebDatasetError
from .._index.scan import can_hop_through, list_members
from .._index.shard import Shard
from .._progress import progress
from .._reader.part import Part
from .._reader.reader import Reader
from .._storage.local import LocalFile
from .._storage.tar_stream import TarStream
from .._storage.volumes import blame_shard, volumes_of
from .._survey.grouping import GroupingCheck
from .._tar.members import BLOCK
from .._tar.packing import Contents
from .._tar.samples import Samples
from .._writer.draft import Draft
from .._writer.shards import size_in_tar, write_shards
from .._writer.shuffle import shuffled
from .problems import Findings, check, require_columns


class Input(NamedTuple):
    shard: Shard
    path: str
    """A local, uncompressed tar with the shard's members. Regrouping needs such a file."""
    damage: ShardError | None = None
    """What is wrong with the shard's compression, if anything."""


class Repacker:
    def __init__(self, reader: Reader, draft: Draft, shard_size: int, seed: int | None) -> None:
        """A seed shuffles the samples of each split."""
        self._reader, self._draft, self._shard_size, self._seed = reader, draft, shard_size, seed
        self._fields: set[str] = set()
        self.skipped: list[WebDatasetError] = []

    def write(self, inputs: Iterable[Input], prefix: str) -> int:
        """Writes one split, and returns the number of its samples."""
        sound = [
            (LocalFile(each.path), samples)
            for number, each in enumerate(inputs)
            for samples in self._read(each, judges_keys=not number)
        ]
        chosen = [(file, _selected(self._reader, samples)) for file, samples in sound]
        count = sum(len(samples) for _, samples in chosen)
        if emptied := sum(len(samples) for _, samples in sound) - count:
            warnings.warn(f"Left out {emptied} samples that have none of the columns", stacklevel=2)
        total = sum(size_in_tar(samples) for _, samples in chosen)
        contents: Iterable[Contents] = (
            Contents(samples, file.read(0, None))
            for file, samples in progress(chosen, len(chosen), "Writing")
            if len(samples)
        )
        if self._seed is not None:
            contents = shuffled(contents, self._seed, self._draft.scratch)
        write_shards(contents, total, self._shard_size, self._draft.folder, prefix)
        return count

    def check_columns(self) -> None:
        require_columns(self._reader, self._fields)

    def _read(self, given: Input, judges_keys: bool) -> list[Samples]:
        grouping = GroupingCheck(self._reader.plan, given.shard.url)
        shard = replace(given.shard, url=given.path, sidecar=None, count=None)
        sound, findings = _sound_samples(self._reader, shard, grouping if judges_keys else None)
        problems = findings.problems
        self._fields |= findings.fields
        if given.damage:  # Damaged compression explains whatever is wrong with the tar inside.
            problems = [*(p for p in problems if not isinstance(p, ShardError)), given.damage]
        self.skipped += [blame_shard(problem, given.shard.url) for problem in problems]
        if self.skipped and self._reader.plan.on_error == "raise":
            raise self.skipped[0]
        try:
            grouping.check()
        except SchemaError as error:  # Wrong grouping harms a copy only if that is shuffled.
            if self._seed is not None:
                raise
            warnings.warn(str(error), stacklevel=2)
        return sound


def plain_inputs(
    reader: Reader, shards: Sequence[Shard], scratch: Path, are_unclosed: bool
) -> Iterator[Input]:
    """Copies are named files beside the output, since all must last until the split is written."""
    for number, shard in enumerate(progress(shards, len(shards), "Reading")):
        yield _plain_input(reader, shard, scratch / f"input-{number}.tar", are_unclosed)


def _plain_input(reader: Reader, shard: Shard, copy: Path, is_unclosed: bool) -> Input:
    source = reader.storage.source(shard.url)
    is_plain = can_hop_through(source) and not volumes_of(shard.url)
    if is_plain and not (is_unclosed and _ends_after_a_member(shard.url)):
        return Input(shard, shard.url)
    copy.unlink(missing_ok=True)  # An earlier split's copy may still be mapped.
    stream = TarStream(source, source.open(), 0, reader.plan.naming.key_rule)
    with closing(stream), copy.open("wb") as out:
        out.writelines(iter(stream.read, b""))
        out.flush()
        if is_unclosed and _ends_after_a_member(str(copy)):
            out.write(bytes(2 * BLOCK))
            if isinstance(stream.damage, CutCompressionError):
                stream.damage = None  # Its compressor was not closed either.
    return Input(shard, str(copy), stream.damage)


def _ends_after_a_member(path: str) -> bool:
    file = LocalFile(path)
    scanner = list_members(file)[1]
    return bool(scanner.damage) and scanner.position == file.stat().size != 0


def _sound_samples(
    reader: Reader, shard: Shard, grouping: GroupingCheck | None
) -> tuple[list[Samples], Findings]:
    sound = []

    def keep_sound(part: Part, conversion: Conversion, _: object) -> None:
        samples = part.chunk.samples
        too_large = samples.members.offset[
            samples.members.size > reader.plan.selection.codecs.size_limit
        ]
        # A member that is too large for a table, or of another type, can still be copied.
        for sample, problem in list(conversion.problems.items()):
            is_judged = part.first + sample not in part.problems
            if is_judged and (isinstance(problem, SchemaError) or problem.offset in too_large):
                del conversion.problems[sample]
        sound.append(samples.where(~np.isin(np.arange(len(samples)), list(conversion.problems))))

    return sound, check(reader, shard, keep_sound, grouping)


def _selected(reader: Reader, samples: Samples) -> Samples:
    """The members of the selected columns, in the samples that have any."""
    is_selected = [bool(reader.plan.selection.columns_of(field)) for field in samples.fields]
    rows = np.flatnonzero(np.array(is_selected, bool)[samples.field])
    bounds = rows.searchsorted(samples.bounds)
    kept = replace(samples, members=samples.members[rows], field=samples.field[rows], bounds=bounds)
    return kept.where(np.diff(bounds) > 0)
