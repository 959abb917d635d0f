"""Chooses the members that `convert` copies, in order of sample, from shards or loose files.

Members keep their bytes, and a link becomes the file that it names. They keep their names too,
except under `key_rule="stem"`, where they get names that every reader pairs.
"""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from .._columns.table import Conversion
from .._columns.types import Schema, join_schemas
from .._errors import CutCompressionError, SchemaError, UnclosedError, WebDatasetError
from .._index.index import Index
from .._index.scan import can_hop_through, list_members
from .._index.shard import Shard
from .._progress import progress
from .._reader.part import Part
from .._reader.reader import Reader
from .._storage.local import LocalFile, local_copy
from .._storage.source import Source, changed
from .._storage.storage import Storage, is_local
from .._storage.tar_stream import TarStream
from .._storage.volumes import volumes_of
from .._survey.grouping import GroupingCheck
from .._survey.load import Load
from .._tar.keys import with_folders_moved
from .._tar.members import BLOCK
from .._tar.packing import Contents, header
from .._tar.samples import Samples
from .._writer.folder import Split, size_in_tar
from .._writer.spill import spilled
from .verify import check, require_columns


class _OneFile(Storage):
    """Gives one open file for every URL, so that the reader can read a copy that has no name."""

    def __init__(self, storage: Storage, file: Source) -> None:
        super().__init__(replace(storage.access, shard_cache=None))
        self._file = file

    def source(self, url: str) -> Source:
        return self._file


class Repacker:
    def __init__(self, reader: Reader, scratch: Path, are_unclosed: bool) -> None:
        self._reader, self._scratch, self._are_unclosed = reader, scratch, are_unclosed
        self._fields: set[str] = set()
        self._emptied = 0
        self.schema: Schema = {}
        """Holds all the values so far."""
        self.skipped: list[WebDatasetError] = []

    def of_shards(self, shards: Sequence[Shard]) -> Split:
        # The key rule is checked on the first shard, unless a count file has confirmed it.
        splits = [
            self._of_shard(shard.url, judges_keys=shard is shards[0] and shard.count is None)
            for shard in progress(shards, len(shards), "Reading")
        ]
        contents = (split.contents for split in progress(splits, len(splits), "Writing"))
        samples, size = sum(split.samples for split in splits), sum(split.size for split in splits)
        return Split(samples, size, chain.from_iterable(contents))

    def of_files(self, urls: Mapping[str, str], folder: str, load: Load) -> Split:
        """Loose files, by the names that they get as members."""
        with local_copy(folder, lambda: _as_tar(urls, load.storage), self._scratch) as tar:
            if load.options.filters:  # This refuses the names that no sample has.
                load = copy.copy(load)
                load.reader = replace(load.reader, storage=_OneFile(load.storage, tar))
                load.survey({"": [Shard(folder)]})
            return self._spilled(tar, self._chosen(tar, None, judges_keys=True))

    def finish(self) -> None:
        require_columns(self._reader, self._fields)
        if self._emptied:
            message = f"Left out {self._emptied} samples that have none of the columns"
            warnings.warn(message, stacklevel=2)

    def _of_shard(self, url: str, judges_keys: bool) -> Split:
        source = self._reader.storage.source(url)
        if is_local(url) and not volumes_of(url) and can_hop_through(source):
            file = LocalFile(url, use_mmap=True)
            runs = self._chosen(file, None, judges_keys)
            return _split(runs, (Contents(run, file.read(0, None)) for run in runs))
        stream = TarStream(source, source.open(), 0, self._reader.plan.naming.key_rule)
        with closing(stream), local_copy(url, lambda: iter(stream.read, b""), self._scratch) as tar:
            return self._spilled(tar, self._chosen(tar, stream, judges_keys))

    def _spilled(self, tar: Source, runs: list[Samples]) -> Split:
        """Samples wait in a spill, since their copies would each keep a file open."""
        data = tar.read(0, None)
        return _split(runs, spilled((Contents(run, data) for run in runs), self._scratch))

    def _chosen(self, file: Source, stream: TarStream | None, judges_keys: bool) -> list[Samples]:
        """The selected members of the sound samples of a plain tar, which came from `stream`."""
        reader = replace(self._reader, storage=_OneFile(self._reader.storage, file))
        listing, scanner = list_members(file)
        is_unclosed = isinstance(scanner.damage, UnclosedError)
        if stream:
            stream.judge(scanner)
        # Whoever did not close the tar did not close its compressor either.
        is_excused = isinstance(scanner.damage, UnclosedError | CutCompressionError)
        if self._are_unclosed and is_unclosed and is_excused:
            scanner.damage = None
        shard = Shard(file.url, index=Index(listing, reader.plan.naming, scanner))
        runs: list[Samples] = []

        def keep_sound(part: Part, conversion: Conversion, schema: Schema) -> None:
            self.schema = join_schemas(self.schema, schema)
            sound = _sound(part, conversion, reader.plan.selection.codecs.size_limit)
            runs.append(_selected(reader, sound))
            self._emptied += len(sound) - len(runs[-1])

        grouping = GroupingCheck(reader.plan)
        findings = check(reader, shard, keep_sound, grouping if judges_keys else None)
        self._fields |= findings.fields
        self.skipped += findings.problems
        if self.skipped and reader.plan.on_error == "raise":
            raise self.skipped[0]
        grouping.check()
        return list(filter(len, runs))


def _split(runs: list[Samples], contents: Iterable[Contents]) -> Split:
    return Split(sum(map(len, runs)), sum(map(size_in_tar, runs)), contents)


def _sound(part: Part, conversion: Conversion, size_limit: int) -> Samples:
    """A member that is too large for a table, or of another type, can still be copied."""
    samples = part.chunk.samples
    too_large = samples.members.offset[samples.members.size > size_limit]
    for sample, problem in list(conversion.problems.items()):
        is_judged = part.first + sample not in part.problems
        if is_judged and (isinstance(problem, SchemaError) or problem.offset in too_large):
            del conversion.problems[sample]
    return samples.where(~np.isin(np.arange(len(samples)), list(conversion.problems)))


def _selected(reader: Reader, samples: Samples) -> Samples:
    """The members of the selected columns, in the samples that have any."""
    rows = np.flatnonzero(samples.of_fields(lambda f: bool(reader.plan.selection.columns_of(f))))
    members, bounds = samples.members[rows], rows.searchsorted(samples.bounds)
    if reader.plan.naming.key_rule == "stem":
        members = replace(members, names=with_folders_moved(members.names))
    kept = replace(samples, members=members, field=samples.field[rows], bounds=bounds)
    return kept.where(np.diff(bounds) > 0)


def _as_tar(urls: Mapping[str, str], storage: Storage) -> Iterator[bytes]:
    for name, url in progress(urls.items(), len(urls), "Gathering"):
        source = storage.source(url)
        size = left = source.stat().size or 0
        yield header(name.encode(errors="surrogateescape"), size)
        with closing(source.open()) as pieces:
            for piece in pieces:
                left -= len(piece)
                yield piece
        if left:
            raise changed(url)
        yield bytes(-size % BLOCK)
    yield bytes(2 * BLOCK)
