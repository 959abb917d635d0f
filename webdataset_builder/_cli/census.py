"""Counts samples and fields from headers: all of them where that is cheap, else the first."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from .._columns.chunk import Chunk, Decoder
from .._errors import WebDatasetError
from .._index.index import Index
from .._index.scan import scan
from .._index.shard import Shard
from .._progress import progress
from .._reader.reader import Reader
from .._storage.local import local_copy
from .._storage.storage import threads_for
from .._storage.volumes import blame_shard
from .._subset.sides import Sides
from .._tar.buffers import Ints
from .._tar.samples import Samples, group
from .._threads import ordered_map

HEAD = 16 << 20


@dataclass
class Census:
    shards: int = 0
    size: int = 0
    samples: int = 0
    is_estimate: bool = False
    seen: int = 0
    """The samples that `present` and `sizes` are taken from."""
    present: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)
    problems: list[WebDatasetError] = field(default_factory=list)


def combined(censuses: Iterable[Census]) -> Census:
    total = Census()
    for census in censuses:
        for name, value in vars(census).items():
            setattr(total, name, getattr(total, name) + value)
    total.is_estimate = bool(total.is_estimate)
    return total


def take_census(reader: Reader, shards: list[Shard], must_be_exact: bool) -> Census:
    def look_at(shard: Shard) -> tuple[Shard, int, Index | None]:
        source = reader.storage.source(shard.url)
        index = scan(source, reader.plan.naming) if source.seeks_freely or must_be_exact else None
        return shard, source.stat().size or 0, index or reader.indexes.from_sidecar(shard)

    threads = threads_for(shards[0].url, reader.plan.num_threads)
    census, unknown = Census(len(shards)), []
    for shard, size, index in progress(
        ordered_map(look_at, shards, threads), len(shards), "Counting"
    ):
        census.size += size
        if index:
            census.samples += _tally(census, reader, shard, reader.kept(shard, index))
            census.problems += [blame_shard(index.damage, shard.url)] if index.damage else []
        elif shard.count is not None and not reader.plan.judge:
            census.samples += shard.count
        else:
            unknown.append((shard, size))
    if unknown or not census.seen:
        shard, size = unknown[0] if unknown else (shards[0], 0)
        samples, covered = _first_samples(reader, shard)
        count = _tally(census, reader, shard, samples)
        # A host that states no sizes leaves only the number of shards to go by.
        scale = sum(size for _, size in unknown) / (covered or size) if size else len(unknown)
        census.samples += round(count * scale)
        census.is_estimate = bool(unknown) and (len(unknown) > 1 or covered is not None)
    return census


def _tally(census: Census, reader: Reader, shard: Shard, samples: Samples) -> int:
    selection = reader.plan.selection
    census.seen += len(samples)
    # A join by a member's value cannot be followed from the headers alone.
    by_key = [
        (j, data) for j, data in zip(reader.plan.joins, shard.sides, strict=True) if not j.key
    ]
    sides = Sides([join for join, _ in by_key], [data for _, data in by_key])
    for found, columns, _ in sides.matches(Decoder(Chunk.without_bytes(samples), selection)):
        for (side, _, side_rows), (column, entry) in product(found, columns.items()):
            values = side.column(entry, side_rows)[0]
            census.present[column] += len(values) - values.null_count
            census.sizes[column] += values.nbytes
    # The members of each field, found with one sort, since there may be thousands of fields.
    order = samples.field.argsort(kind="stable")
    bounds = samples.field[order].searchsorted(np.arange(1, len(samples.fields)))
    rows: dict[str, list[Ints]] = {}
    for name, of_field in zip(samples.fields, np.split(order, bounds), strict=False):
        for column in selection.columns_of(name):
            rows.setdefault(column, []).append(of_field)
    for column, runs in rows.items():
        feeds = np.concatenate(runs)
        census.present[column] += len(np.unique(samples.owner[feeds]))
        census.sizes[column] += int(samples.members.size[feeds].sum())
    return len(samples)


def _first_samples(reader: Reader, shard: Shard) -> tuple[Samples, int | None]:
    """The samples that count in a shard's head, and the bytes they cover: None for the whole."""
    head = reader.storage.source(shard.url).read(0, HEAD).tobytes()
    with local_copy(shard.url, lambda: [head]) as copy:
        index = scan(copy, reader.plan.naming)
        members = index.listing.members
        if not index.damage or not len(members):
            return reader.kept(shard, index, copy), None
        if reader.plan.judge:  # A filter judges whole samples, so the one that is cut is left out.
            samples = reader.kept(shard, index, copy)
            end = int(index.samples.members.end.max(initial=1))
        else:
            samples, end = group(members, reader.plan.naming)[0], int(members.end[-1])
    return samples, HEAD if index.listing.compressed else end
