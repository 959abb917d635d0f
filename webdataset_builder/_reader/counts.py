"""How many samples shards hold, and where a large one can be cut."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from .._errors import MissingShardError, naming
from .._index.index import Index
from .._index.shard import Shard
from .._index.sidecars import stated_total
from .._order.epoch import Span
from .._progress import progress
from .._storage.storage import threads_for
from .._storage.volumes import blame_shard
from .._tar.buffers import runs_of
from .._tar.samples import Samples
from .._threads import ordered_map
from .reader import Reader

PARALLEL_SCANS = 8
# Reading more indexes than this, only to tell the size of a split, would hold up every load.
MOST_REMOTE_INDEXES = 256
MOST_LOCAL_INDEX_BYTES = 64 << 20


def known_count(reader: Reader, shards: Sequence[Shard]) -> int | None:
    """The number of samples, if count files or indexes tell it without a scan."""
    storage, judge = reader.storage, reader.plan.judge
    if judge and not judge.needs_only_names:
        return None
    uncounted = [shard for shard in shards if shard.count is None or judge]
    if not _have_small_indexes(reader, uncounted):
        return None if judge else stated_total(storage, [shard.url for shard in shards])

    def count(shard: Shard) -> int | None:
        index = reader.indexes.from_sidecar(shard)
        if index is None and storage.free_size(shard.url) is not None:
            index = reader.indexes.from_cache(storage.source(shard.url))
        return len(reader.kept(shard, index)) if index else None

    total = sum(shard.count or 0 for shard in shards if not judge)
    for number in ordered_map(count, uncounted, _threads(reader, shards)):
        if number is None:
            return None
        total += number
    return total


def counted(reader: Reader, shards: Sequence[Shard]) -> list[Shard]:
    """The shards with their counts. Those that have no index and no count are scanned."""

    def count(number: int) -> tuple[int, Shard]:
        shard = shards[number]
        if (by_side := _count_by_side(reader, shard)) is not None:
            return number, replace(shard, count=by_side)
        index, samples = _kept(reader, shard)
        if index.damage and not len(samples):  # No span will open this shard, and meet the damage.
            reader.report().bad_shard(blame_shard(index.damage, shard.url), 0)
        return number, replace(shard, keeps_index=True, count=len(samples))

    def needs_index(shard: Shard) -> bool:
        # An index is trusted over a count file. A count of 0 is checked by a scan, since a wrong
        # one would hide the whole shard.
        has_better = shard.sidecar and len(shards) <= MOST_REMOTE_INDEXES
        return bool(has_better or not shard.count or reader.plan.judge)

    result, order = list(shards), reader.plan.order
    due = [number for number, shard in enumerate(shards) if needs_index(shard)]
    # Ranks start at different shards, so those that share a cache share the scanning too.
    first = len(due) * order.rank // order.world_size
    counts = ordered_map(count, due[first:] + due[:first], _threads(reader, shards))
    for number, shard in progress(counts, len(due), "Indexing", delay=1):
        result[number] = shard
    return result


def split_spans(
    reader: Reader, shards: Sequence[Shard], spans: Sequence[Span], size: int
) -> tuple[list[Shard], list[tuple[Span, int | None]]]:
    """Spans of about `size` bytes, with their sizes. No shard is downloaded in order to cut it."""
    shards = list(shards)

    def split(span: Span) -> list[tuple[Span, int | None]]:
        shard = shards[span.shard]
        free_size = reader.storage.free_size(shard.url)
        stays_whole = not shard.has_index if free_size is None else free_size <= size
        if stays_whole:
            return [(span, free_size)]
        is_judged = reader.plan.judge and not reader.plan.judge.needs_only_names
        if is_judged and (whole := reader.storage.source(shard.url).stat().size or 0) <= size:
            return [(span, whole or None)]  # The filter runs when the span is read.
        index, samples = _kept(reader, shard)
        shards[span.shard] = replace(shard, keeps_index=True, count=len(samples))
        offsets = index.offsets(samples)[span.start : span.stop]
        if index.listing.compressed or not len(offsets):
            return [(span, reader.storage.source(shard.url).stat().size)]
        extent = int(offsets[-1] - offsets[0]) + 1
        count = -(-extent // size)
        runs = runs_of((offsets - offsets[0]) * count // extent)
        return [
            (Span(span.shard, span.start + run.start, span.start + run.stop), extent // count)
            for run in runs
        ]

    splits = list(ordered_map(split, spans, _threads(reader, shards)))
    return shards, [sized for of_span in splits for sized in of_span]


def _have_small_indexes(reader: Reader, shards: Sequence[Shard]) -> bool:
    storage, requests, size = reader.storage, 0, 0
    with suppress(MissingShardError):
        for shard in shards:
            if not shard.sidecar and storage.free_size(shard.url) is None:
                return False
            index = shard.sidecar or str(reader.indexes.kept_path(storage.source(shard.url)))
            free_size = storage.free_size(index)
            requests, size = requests + (free_size is None), size + (free_size or 0)
        return requests <= MOST_REMOTE_INDEXES and size <= MOST_LOCAL_INDEX_BYTES
    return False


def _count_by_side(reader: Reader, shard: Shard) -> int | None:
    """How many samples count, if a count file and a side file tell it without a download."""
    judge = reader.plan.judge
    if not (judge and judge.needs_only_side and shard.count) or shard.sidecar:
        return None
    source = reader.storage.source(shard.url)
    if source.seeks_freely or reader.indexes.from_cache(source):
        return None
    chooser = reader.chooser(shard, source)
    return chooser.count_by_side(shard.count) if chooser else None


def _kept(reader: Reader, shard: Shard) -> tuple[Index, Samples]:
    """The shard's index, and the samples that count."""
    source, judge = reader.storage.source(shard.url), reader.plan.judge
    with naming(shard.url), ExitStack() as stack:
        # The sidecar is read afresh: every rank must count alike, whatever it has read so far.
        copies = stack if judge and judge.reads_members else None
        index = reader.indexes.from_sidecar(shard) or reader.indexes.kept(source, copies)
        may_be_cut = reader.plan.on_error == "skip" and index.has_places
        if index.stored and may_be_cut and index.overruns(source):
            index = index.stored.correction(source)
        if index.damage and reader.plan.on_error == "raise":
            raise index.damage
        samples = reader.kept(shard, index, source)
    return index.latest, samples


def _threads(reader: Reader, shards: Sequence[Shard]) -> int:
    return threads_for(shards[0].url, reader.plan.num_threads, PARALLEL_SCANS) if shards else 1
