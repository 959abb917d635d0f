"""Copies samples into clean tars: sorted by sample, evenly sized, uncompressed and indexed.

Members keep their names and bytes; a link becomes the file that it names.
"""

import io
import tarfile
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._columns.table import Conversion
from .._errors import SchemaError, ShardError, WebDatasetError
from .._reader.part import Shard
from .._reader.pieces import Piece
from .._reader.reader import Reader
from .._reader.scan import is_plain_local_tar, scan_plain
from .._reader.tar_stream import TarStream
from .._storage.compression import CUT_SHORT
from .._storage.local import LocalFile
from .._storage.source import SpanFile
from .._tar.members import BLOCK, padded
from .._tar.samples import Samples
from .index import write_index
from .problems import Findings, check, require_columns
from .terminal import progress

COPY_BUFFER = 1 << 20


class _Sample(NamedTuple):
    file: LocalFile
    key: bytes
    fields: set[str]
    members: list[tuple[bytes, int, int]]

    @property
    def size(self) -> int:
        return sum(BLOCK + padded(size) for _, _, size in self.members)


def repack(
    reader: Reader, shards: list[Shard], folder: Path, shard_size: int, are_unclosed: bool
) -> tuple[int, list[WebDatasetError]]:
    """The number of samples written, and what was left out. The folder's parent is scratch."""
    inputs: list[tuple[LocalFile, Samples]] = []
    skipped: list[WebDatasetError] = []
    columns: set[str] = set()
    for number, shard in enumerate(progress(shards, len(shards), "Reading")):
        copy = folder.parent / f"input-{number}.tar"
        file, damage = _as_plain_file(reader, shard, copy, are_unclosed)
        parts, findings = _sound_samples(reader, file)
        problems = findings.problems
        columns |= findings.columns
        if damage:  # It explains whatever is wrong with the tar inside.
            problems = [*(p for p in problems if not isinstance(p, ShardError)), damage]
        skipped += [problem.in_shard(shard.url) for problem in problems]
        if skipped and reader.options.on_error == "raise":
            raise skipped[0]
        inputs += [(file, samples) for samples in parts]
    require_columns(reader, columns)

    sizes = np.fromiter((sample.size for sample in _one_by_one(reader, inputs)), np.int64)
    if emptied := sum(len(samples) for _, samples in inputs) - len(sizes):
        warnings.warn(f"Left out {emptied} samples that have none of the columns", stacklevel=2)
    total = int(sizes.sum())
    count = -(-total // shard_size)
    dealt = groupby(_dealt(_one_by_one(reader, inputs), total, count), lambda pair: pair[0])
    for number, (_, pairs) in enumerate(progress(dealt, count, "Writing")):
        _write(reader, folder / f"shard-{number:06d}.tar", (sample for _, sample in pairs))
    return len(sizes), skipped


def _as_plain_file(
    reader: Reader, shard: Shard, copy: Path, is_unclosed: bool
) -> tuple[LocalFile, ShardError | None]:
    """A local, uncompressed tar can be regrouped. With it comes any damage to the compression."""
    source = reader.storage.source(shard.url)
    if is_plain_local_tar(source) and not (is_unclosed and _ends_after_a_member(shard.url)):
        return LocalFile(shard.url, use_mmap=False), None
    stream = TarStream(source, source.open(), 0, reader.options.key_rule)
    with closing(stream), copy.open("wb") as out:
        out.writelines(iter(stream.read, b""))
        out.flush()
        if is_unclosed and _ends_after_a_member(str(copy)):
            out.write(bytes(2 * BLOCK))
            if stream.damage and stream.damage.cause.endswith(CUT_SHORT):
                stream.damage = None  # Its compressor was not closed either.
    return LocalFile(str(copy), use_mmap=False), stream.damage


def _ends_after_a_member(path: str) -> bool:
    file = LocalFile(path)
    scanner = scan_plain(file).scanner
    return bool(scanner.damage) and scanner.position == file.stat().size != 0


def _sound_samples(reader: Reader, file: LocalFile) -> tuple[list[Samples], Findings]:
    parts = []

    def keep_sound(piece: Piece, conversion: Conversion, _: object) -> None:
        samples = piece.part.chunk.samples
        too_large = samples.members.offset[samples.members.size > reader.selection.size_limit]
        # Size and type stand in the way of a table, but not of a copy.
        for sample, problem in list(conversion.problems.items()):
            if isinstance(problem, SchemaError) or problem.offset in too_large.tolist():
                del conversion.problems[sample]
        parts.append(samples.where(~np.isin(np.arange(len(samples)), list(conversion.problems))))

    return parts, check(reader, Shard(file.url), keep_sound)


def _one_by_one(reader: Reader, inputs: list[tuple[LocalFile, Samples]]) -> Iterator[_Sample]:
    for file, samples in inputs:
        members = samples.members
        spans = members.names.to_pylist(), members.offset.tolist(), members.size.tolist()
        rows = list(zip(*spans, strict=True))
        fields = [samples.fields[code] for code in samples.field.tolist()]
        selected = set(filter(reader.selection.columns_of, samples.fields))
        for key, bounds in zip(samples.keys.to_pylist(), pairwise(samples.bounds), strict=True):
            if chosen := [row for row in range(*bounds) if fields[row] in selected]:
                yield _Sample(file, key, {fields[r] for r in chosen}, [rows[r] for r in chosen])


def _dealt(
    samples: Iterator[_Sample], total: int, count: int
) -> Iterator[tuple[tuple[int, int], _Sample]]:
    """Each sample with a name for its shard. Two that a reader would fuse are kept apart."""
    done = breaks = 0
    fields_by_key: dict[bytes, set[str]] = {}
    shard, previous = (0, 0), None
    for sample in samples:
        earlier = fields_by_key.get(sample.key, sample.fields)
        breaks += sample.key == previous or not earlier & sample.fields
        home = (done + sample.size // 2) * count // total, breaks
        if home != shard:
            shard, fields_by_key = home, {}
        fields_by_key[sample.key], previous = sample.fields, sample.key
        done += sample.size
        yield shard, sample


def _write(reader: Reader, path: Path, samples: Iterator[_Sample]) -> None:
    with tarfile.TarFile(path, "w", encoding="utf-8", copybufsize=COPY_BUFFER) as tar:
        for sample in samples:
            for name, offset, size in sample.members:
                header = tarfile.TarInfo(name.decode(errors="surrogateescape"))
                header.size = size
                tar.addfile(header, io.BufferedReader(SpanFile(sample.file.read, offset, size)))
    try:
        write_index(reader, str(path), path.with_suffix(".idx"))
    except ShardError as error:
        warnings.warn(f"{path.name} has no index: {error.cause}", stacklevel=2)
