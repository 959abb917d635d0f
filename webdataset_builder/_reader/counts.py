"""How many samples shards hold, and where a large one can be cut."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from tqdm.auto import tqdm

from .._errors import WebDatasetError
from .._order.plan import Span
from .._storage.storage import is_local
from .._threads import ordered_map, thread_count
from .index import Index
from .part import Shard, runs_of
from .reader import Reader
from .report import Report
from .sidecars import stated_total

PARALLEL_SCANS = 8
# Reading more indexes than this, only to tell the size of a split, would hold up every load.
MOST_REMOTE_INDEXES = 256
MOST_LOCAL_INDEX_BYTES = 64 << 20


def known_count(reader: Reader, shards: Sequence[Shard], required: Collection[str]) -> int | None:
    """The number of samples, if count files or indexes tell it without a scan."""
    uncounted = [shard for shard in shards if shard.count is None or required]
    if not _has_small_indexes(reader, uncounted):
        return None if required else stated_total(reader.storage, [shard.url for shard in shards])

    def count(shard: Shard) -> int | None:
        index = reader.indexes.from_sidecar(shard)
        if index is None and is_local(shard.url):
            index = reader.indexes.from_cache(reader.storage.source(shard.url))
        return len(index.complete(reader.selection, required)) if index else None

    total = sum(shard.count or 0 for shard in shards if not required)
    for number in ordered_map(count, uncounted, _threads(reader, shards)):
        if number is None:
            return None
        total += number
    return total


def counted(reader: Reader, shards: Sequence[Shard], required: Collection[str]) -> list[Shard]:
    """The shards with their counts. Those that have no index and no count are scanned."""

    def count(number: int) -> tuple[int, Shard]:
        shard = replace(shards[number], keeps_index=True)
        index = _index(reader, shard)
        samples = index.complete(reader.selection, required)
        if index.damage and not len(samples):  # No span will open this shard, and meet the damage.
            Report(reader.options).bad_shard(index.damage.in_shard(shard.url), 0)
        return number, replace(shard, count=len(samples))

    result = [replace(s, keeps_index=True) if is_local(s.url) else s for s in shards]
    # An index outranks a count file. So does a scan, where a wrong 0 would hide the whole shard.
    is_few = len(shards) <= MOST_REMOTE_INDEXES
    todo = [n for n, s in enumerate(shards) if not s.count or (s.sidecar and is_few) or required]
    # Ranks start at different shards, so those that share a cache share the scanning too.
    first = len(todo) * reader.options.rank // reader.options.world_size
    counts = ordered_map(count, todo[first:] + todo[:first], _threads(reader, shards))
    for number, shard in tqdm(counts, "Indexing shards", len(todo), leave=False, delay=1):
        result[number] = shard
    return result


def split_spans(
    reader: Reader,
    shards: Sequence[Shard],
    spans: Sequence[Span],
    required: Collection[str],
    size: int,
) -> tuple[list[Shard], list[tuple[Span, int | None]]]:
    """Spans of about `size` bytes, with their sizes, where a shard is local or has an index."""
    shards = list(shards)

    def split(span: Span) -> list[tuple[Span, int | None]]:
        shard = shards[span.shard]
        source = reader.storage.source(shard.url)
        if source.is_local and (source.stat().size or 0) <= size:
            return [(span, source.stat().size)]
        if not (source.is_local or shard.sidecar or shard.keeps_index):
            return [(span, None)]
        index = _index(reader, replace(shard, keeps_index=True))
        samples = index.complete(reader.selection, required)
        shards[span.shard] = replace(shard, keeps_index=True, count=len(samples))
        offsets = index.offsets(samples)[span.start : span.stop]
        if index.listing.compressed or not len(offsets):
            return [(span, source.stat().size)]
        extent = int(offsets[-1] - offsets[0]) + 1
        count = -(-extent // size)
        runs = runs_of((offsets - offsets[0]) * count // extent)
        return [
            (Span(span.shard, span.start + a, span.start + b), extent // count) for a, b in runs
        ]

    pieces = list(ordered_map(split, spans, _threads(reader, shards)))
    return shards, [piece for of_span in pieces for piece in of_span]


def _has_small_indexes(reader: Reader, shards: Sequence[Shard]) -> bool:
    requests = size = 0
    for shard in shards:
        if shard.sidecar and not is_local(shard.sidecar):
            requests += 1
        elif shard.sidecar or is_local(shard.url):
            path = shard.sidecar or reader.indexes.kept_path(reader.storage.source(shard.url))
            if not os.path.exists(path):
                return False
            size += os.path.getsize(path)
        else:
            return False
    return requests <= MOST_REMOTE_INDEXES and size <= MOST_LOCAL_INDEX_BYTES


def _index(reader: Reader, shard: Shard) -> Index:
    try:
        index = reader.indexes.get(shard, reader.storage.source(shard.url))
        assert index
        if index.damage and reader.options.on_error == "raise":
            raise index.damage
    except WebDatasetError as error:
        error.in_shard(error.shard or shard.url)
        raise
    return index


def _threads(reader: Reader, shards: Sequence[Shard]) -> int:
    local = all(is_local(shard.url) for shard in shards[:1])
    return thread_count(reader.options.num_threads) if local else PARALLEL_SCANS
