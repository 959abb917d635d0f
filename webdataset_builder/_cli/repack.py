"""Copies samples into clean tars: sorted by sample, evenly sized, uncompressed and indexed.

Members keep their names and bytes; a link becomes the file that it names.
"""

import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from .._columns.table import Conversion
from .._errors import CutCompressionError, SchemaError, ShardError, WebDatasetError
from .._progress import progress
from .._reader.part import Part
from .._reader.reader import Reader
from .._shards.scan import can_hop_through, scan_plain
from .._shards.shard import Shard
from .._shards.tar_stream import TarStream
from .._storage.local import LocalFile
from .._tar.members import BLOCK
from .._tar.packing import Contents
from .._tar.samples import Samples
from .._writer.draft import Draft
from .._writer.shards import size_in_tar, write_shards
from .problems import Findings, check, require_columns


def repack(
    reader: Reader, shards: list[Shard], draft: Draft, shard_size: int, are_unclosed: bool
) -> tuple[int, list[WebDatasetError]]:
    """The number of samples written, and what was left out."""
    inputs: list[tuple[LocalFile, Samples]] = []
    skipped: list[WebDatasetError] = []
    columns: set[str] = set()
    for number, shard in enumerate(progress(shards, len(shards), "Reading")):
        copy = draft.scratch / f"input-{number}.tar"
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

    chosen = [(file, _selected(reader, samples)) for file, samples in inputs]
    count = sum(len(samples) for _, samples in chosen)
    if emptied := sum(len(samples) for _, samples in inputs) - count:
        warnings.warn(f"Left out {emptied} samples that have none of the columns", stacklevel=2)
    total = sum(size_in_tar(samples) for _, samples in chosen)
    contents = (
        Contents(samples, file.read(0, None))
        for file, samples in progress(chosen, len(chosen), "Writing")
    )
    write_shards(contents, total, shard_size, draft.folder, "shard")
    return count, skipped


def _as_plain_file(
    reader: Reader, shard: Shard, copy: Path, is_unclosed: bool
) -> tuple[LocalFile, ShardError | None]:
    """A local, uncompressed tar can be regrouped. With it comes any damage to the compression."""
    source = reader.storage.source(shard.url)
    if can_hop_through(source) and not (is_unclosed and _ends_after_a_member(shard.url)):
        return LocalFile(shard.url), None
    stream = TarStream(source, source.open(), 0, reader.options.key_rule)
    with closing(stream), copy.open("wb") as out:
        out.writelines(iter(stream.read, b""))
        out.flush()
        if is_unclosed and _ends_after_a_member(str(copy)):
            out.write(bytes(2 * BLOCK))
            if isinstance(stream.damage, CutCompressionError):
                stream.damage = None  # Its compressor was not closed either.
    return LocalFile(str(copy)), stream.damage


def _ends_after_a_member(path: str) -> bool:
    file = LocalFile(path)
    scanner = scan_plain(file).scanner
    return bool(scanner.damage) and scanner.position == file.stat().size != 0


def _sound_samples(reader: Reader, file: LocalFile) -> tuple[list[Samples], Findings]:
    parts = []

    def keep_sound(part: Part, conversion: Conversion, _: object) -> None:
        samples = part.chunk.samples
        too_large = samples.members.offset[samples.members.size > reader.selection.size_limit]
        # Size and type stand in the way of a table, but not of a copy.
        for sample, problem in list(conversion.problems.items()):
            if isinstance(problem, SchemaError) or problem.offset in too_large.tolist():
                del conversion.problems[sample]
        parts.append(samples.where(~np.isin(np.arange(len(samples)), list(conversion.problems))))

    return parts, check(reader, Shard(file.url), keep_sound)


def _selected(reader: Reader, samples: Samples) -> Samples:
    """The members of the selected columns, in the samples that have any."""
    is_selected = [bool(reader.selection.columns_of(field)) for field in samples.fields]
    rows = np.flatnonzero(np.array(is_selected, bool)[samples.field])
    bounds = rows.searchsorted(samples.bounds)
    kept = replace(samples, members=samples.members[rows], field=samples.field[rows], bounds=bounds)
    return kept.where(np.diff(bounds) > 0)
