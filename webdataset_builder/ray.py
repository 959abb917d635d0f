"""WebDataset shards as a Ray Data source. Needs the `ray` extra."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from ._columns.types import STRING, arrow_type
from ._corpus import open_corpus
from ._errors import public_url
from ._index.shard import Shard
from ._options import Options
from ._order.epoch import Span
from ._reader.counts import split_spans
from ._reader.reader import Reader, whole_spans
from ._storage.access import Access
from ._tar.buffers import runs_of
from ._tar.keys import KEY, URL

__all__ = ["read_webdataset"]

TASK_BYTES = 128 << 20
# A task costs milliseconds to schedule, and a cut costs a scan of the shard's headers.
SMALLEST_TASK_BYTES = 1 << 20


def read_webdataset(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    split: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
    override_num_blocks: int | None = None,
    concurrency: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> "ray.data.Dataset":
    """Reads paths, globs, brace patterns or URLs into Arrow blocks, with media left encoded.

    One folder or Hub id is a dataset, with the card and the splits that `load_dataset` sees.
    `options` are those of `load_dataset("webdataset", ...)`, except the ones that order a stream.
    """
    Options(**options).refuse_order("Use Ray's random_shuffle and streaming_split")
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    patterns = [os.fspath(path) for path in listed]
    access = Access(token, storage_options or {})
    corpus = open_corpus(patterns, {"num_threads": 1, **options}, access)
    shards = corpus.shards_of(split)
    source = _Datasource(corpus.load.survey({"": shards}), shards, override_num_blocks)
    return ray.data.read_datasource(
        source,
        # Left to itself, Ray would cut the tasks' output into 200 blocks, at a cost for each.
        override_num_blocks=override_num_blocks or max(1, len(source.tasks)),
        concurrency=concurrency,
        ray_remote_args=ray_remote_args,
    )


class _Datasource(ray.data.Datasource):
    def __init__(self, reader: Reader, shards: list[Shard], task_count: int | None) -> None:
        super().__init__()
        self._projection_map: dict[str, str] | None = None
        if reader.plan.on_unknown_field == "keep":  # Ray's blocks have one schema.
            reader = replace(reader, plan=replace(reader.plan, on_unknown_field="raise"))
        self._reader = reader
        # Each remote size would cost a request, so there the first shard stands for all.
        first_size = reader.storage.source(shards[0].url).stat().size or TASK_BYTES
        sizes = [reader.storage.free_size(shard.url) or first_size for shard in shards]
        self._size = sum(sizes)
        cluster = ray.cluster_resources() if ray.is_initialized() else {}
        cores = int(cluster.get("CPU") or os.cpu_count() or 1)
        share = -(-self._size // (task_count or 2 * cores))
        self._task_bytes = share if task_count else min(TASK_BYTES, max(SMALLEST_TASK_BYTES, share))
        # A little slack keeps shards of about the size of a task whole.
        size = self._task_bytes * 5 // 4
        self._shards, sized = split_spans(reader, shards, whole_spans(shards), size)
        self._spans = [span for span, _ in sized]
        self._sizes = np.array([size or sizes[span.shard] for span, size in sized], np.int64)
        self.tasks = runs_of((self._sizes.cumsum() - self._sizes // 2) // self._task_bytes)

    def get_name(self) -> str:
        return "WebDataset"

    def estimate_inmemory_data_size(self) -> int:
        return self._size

    def supports_projection_pushdown(self) -> bool:
        return True

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list["ray.data.ReadTask"]:
        selected = self._projection_map
        plan = self._reader.plan
        names = [*plan.schema, KEY, URL] if selected is None else list(selected) or [KEY]
        reader = replace(self._reader, plan=plan if selected is None else plan.narrowed(names))
        arrow = pa.schema({name: arrow_type(plan.schema.get(name, STRING)) for name in names})
        # Keys to filter by and a side table can be large, so all tasks share one copy of them.
        shared = ray.put((reader, self._shards)) if plan.judge or plan.joins else None
        tasks = []
        for run in self.tasks:
            numbers = [span.shard for span in self._spans[run]]
            shards = [self._shards[number] for number in numbers]
            spans = [span._replace(shard=n) for n, span in enumerate(self._spans[run])]
            size = int(self._sizes[run].sum())
            files = list(dict.fromkeys(public_url(shard.url) for shard in shards))
            metadata = BlockMetadata(
                num_rows=None, size_bytes=size, input_files=files, exec_stats=None
            )
            inputs = (
                partial(_fetched, shared, numbers) if shared else partial(tuple, [reader, shards])
            )
            read = _task(inputs, spans, names)
            tasks.append(ray.data.ReadTask(read, metadata, schema=arrow))
        return tasks


def _fetched(shared: Any, numbers: list[int]) -> tuple[Reader, list[Shard]]:
    reader, shards = ray.get(shared)
    return reader, [shards[number] for number in numbers]


def _task(
    inputs: Callable[[], tuple[Any, ...]], spans: Sequence[Span], names: list[str]
) -> Callable[[], Iterator[pa.Table]]:
    def read() -> Iterator[pa.Table]:
        reader, shards = inputs()
        with closing(reader.report()) as report:
            for batch in reader.batches(shards, spans, report):
                yield batch.table.select(names)

    return read
