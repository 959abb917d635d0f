"""Tasks on `datasets`. Ours and stock run the same lines; only the builder behind them differs."""

import importlib
import statistics
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import datasets
import PIL.Image
from torch.utils.data import DataLoader

from benchmarks import crops, decoders
from benchmarks.run import (
    BATCH,
    CLIP_BATCH,
    LOADER_BATCH,
    LOADER_WORKERS,
    SHUFFLE_BUFFER,
    SPEECH_RATE,
    Run,
    count,
    count_batched,
    count_clips,
    count_decoded,
    count_resized,
    count_speech,
    is_even,
    is_similar,
    number,
    numbers,
)

# `datasets` and its dependencies import these on first use, which would put them on the clock.
for module in (
    "av",
    "datasets.packaged_modules.webdataset.webdataset",
    "fsspec.implementations.http",
    "jax.numpy",
    "scipy.io",
    "soundfile",
    "torchcodec.decoders",
):
    importlib.import_module(module)
PIL.Image.init()

datasets.config.USE_PARQUET_EXPORT = False  # it would ask the Hub's dataset viewer
datasets.disable_progress_bars()


def load_dataset(data_files: list[str], **options: Any) -> Any:
    return datasets.load_dataset("webdataset", data_files=data_files, **options)


class Pipelines:
    def __init__(self, load: Callable[..., Any]) -> None:
        self._load = load

    def _cached(self, run: Run) -> Any:
        return self._load(run.shards, split="train", **run.options)

    def _stream(self, run: Run) -> Any:
        return self._load(run.shards, split="train", streaming=True, **run.options)

    def build(self, run: Run) -> int:
        return len(self._cached(run))

    def cached_rows(self, run: Run) -> int:
        return count_decoded(run, self._cached(run))

    def cached_shuffled(self, run: Run) -> int:
        return count_decoded(run, self._cached(run).shuffle(seed=0))

    def rows(self, run: Run) -> int:
        return count_decoded(run, self._stream(run))

    def rows_in_workers(self, run: Run) -> int:
        """The rows are counted where they are decoded, so the workers send nothing back."""
        count_batch = partial(count_decoded, run)
        stream = self._stream(run)
        return sum(DataLoader(stream, BATCH, num_workers=LOADER_WORKERS, collate_fn=count_batch))

    def resized(self, run: Run) -> int:
        stream = self._load(run.shards, split="train", streaming=True)
        stream = stream.map(lambda row: {"jpg": crops.pixels(run, row["jpg"])})
        return count_resized(DataLoader(stream, BATCH))

    def resized_in_workers(self, run: Run) -> int:
        stream = self._load(run.shards, split="train", streaming=True).decode(False)
        stream = stream.map(lambda row: {"jpg": crops.pixels(run, row["jpg"]["bytes"])})
        return count_resized(DataLoader(stream, BATCH, num_workers=LOADER_WORKERS))

    def speech(self, run: Run) -> int:
        stream = self._stream(run).cast_column("flac", datasets.Audio(SPEECH_RATE))
        stream = stream.map(
            lambda row: {"flac": decoders.padded(row["flac"].get_all_samples().data)}
        )
        return count_speech(DataLoader(stream, LOADER_BATCH))

    def speech_in_workers(self, run: Run) -> int:
        stream = self._stream(run).decode(False)
        stream = stream.map(lambda row: {"flac": decoders.speech(row["flac"]["bytes"])})
        return count_speech(DataLoader(stream, LOADER_BATCH, num_workers=LOADER_WORKERS))

    def clips_in_workers(self, run: Run) -> int:
        stream = self._stream(run).decode(False)
        stream = stream.map(lambda row: {"mp4": decoders.clip(row["mp4"]["bytes"])})
        return count_clips(DataLoader(stream, CLIP_BATCH, num_workers=LOADER_WORKERS))

    def first_row(self, run: Run) -> int:
        return count_decoded(run, islice(self._stream(run), 1))

    def undecoded(self, run: Run) -> int:
        return count(self._stream(run).decode(False))

    def torch_batches(self, run: Run) -> int:
        return count_batched(self._stream(run).with_format("torch").iter(BATCH))

    def numpy_batches(self, run: Run) -> int:
        return count_batched(self._stream(run).with_format("numpy").iter(BATCH))

    def jax_batches(self, run: Run) -> int:
        return count_batched(self._stream(run).with_format("jax").iter(BATCH))

    def raw_batches(self, run: Run) -> int:
        return count_batched(self._stream(run).with_format("arrow").iter(BATCH))

    def shuffle_map(self, run: Run) -> int:
        shuffled = self._stream(run).shuffle(seed=0, buffer_size=SHUFFLE_BUFFER)
        return count_decoded(run, shuffled.map(number))

    def filtered(self, run: Run) -> int:
        return count_decoded(run, self._stream(run).filter(is_even))

    def similar(self, run: Run) -> int:
        return count_decoded(run, self._stream(run).filter(is_similar))

    def similar_undecoded(self, run: Run) -> int:
        return count(self._stream(run).decode(False).filter(is_similar))

    def batched_map(self, run: Run) -> int:
        return count_decoded(run, self._stream(run).map(numbers, batched=True, batch_size=BATCH))

    def select(self, run: Run) -> int:
        return count(self._stream(run).select_columns([run.layout.small]))

    def skip(self, run: Run) -> int:
        return count_decoded(run, self._stream(run).skip(run.samples // 2))

    def interleaved(self, run: Run) -> int:
        halves = [self._stream(run).take(run.samples // 2) for _ in range(2)]
        return count_decoded(run, datasets.interleave_datasets(halves))

    def loader(self, run: Run) -> int:
        stream = self._stream(run).select_columns(["__key__", *run.layout.collated])
        stream = stream.with_format("torch")
        return count_batched(DataLoader(stream, LOADER_BATCH, num_workers=LOADER_WORKERS))

    def labels(self, run: Run) -> int:
        return _score_labels(run, self._stream(run))

    def labels_after_shuffle(self, run: Run) -> int:
        """`labels`, with the `shuffle` option's window given to `.shuffle()` instead."""
        stream = self._load(run.shards, split="train", streaming=True)
        return _score_labels(run, stream.shuffle(seed=0, buffer_size=run.options["shuffle"]))


def _score_labels(run: Run, stream: Any) -> int:
    labels = [row["cls"] for row in stream]
    starts = range(0, max(1, len(labels) - BATCH + 1), BATCH)  # a short last batch would score low
    run.score = statistics.mean(len(set(labels[start : start + BATCH])) for start in starts)
    return len(labels)
