"""This package."""

import importlib
import os
import pkgutil
import re
import signal
import subprocess
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import DataLoader

import webdataset_builder
from benchmarks import samples
from benchmarks.contenders.pipelines import Pipelines, load_dataset
from benchmarks.run import (
    BATCH,
    CLIP_BATCH,
    CLIP_FRAMES,
    LEAST_SIMILARITY,
    LOADER_BATCH,
    LOADER_WORKERS,
    SHARD_SIZE,
    SIDE,
    SPEECH_RATE,
    SPEECH_SAMPLES,
    Run,
    count,
    count_clips,
    count_decoded,
    count_indexed,
    count_resized,
    count_speech,
    plain_dicts,
)
from webdataset_builder._cli.main import main

GIL_CHECKS_PER_SECOND = 500

# The package imports many of its modules on first use, which would put them on the clock.
for module in pkgutil.walk_packages(webdataset_builder.__path__, "webdataset_builder."):
    if module.name != "webdataset_builder.ray":
        importlib.import_module(module.name)
webdataset_builder.register()


def _load(data_files: list[str], **options: Any) -> Any:
    """`load_dataset` for files; for URLs `load`, which the manual recommends there."""
    load = webdataset_builder.load if "://" in data_files[0] else load_dataset
    return load(data_files, **options)


def _write(run: Run, data: Any) -> int:
    folder = f"{run.scratch}/written"
    webdataset_builder.write(data, folder, shard_size=SHARD_SIZE, **run.options)
    return count_indexed(folder)


def _similar(run: Run) -> Any:
    filters = [("json.similarity", ">", LEAST_SIMILARITY)]
    return _load(run.shards, split="train", streaming=True, filters=filters)


def _write_captions(run: Run) -> str:
    """A Parquet file for each shard, with its rows in another order, as img2dataset has them."""
    rng, size = np.random.default_rng(0), run.samples // len(run.shards)
    captions = pa.array([samples.caption(rng, 20) for _ in range(1000)])
    for number, shard in enumerate(run.shards):
        keys = [f"{key:09d}" for key in number * size + rng.permutation(size)]
        table = pa.table({"key": keys, "caption": captions.take(rng.integers(1000, size=size))})
        pq.write_table(table, f"{run.scratch}/{Path(shard).stem}.parquet")
    return f"{run.scratch}/*.parquet"


def _resizing(run: Run) -> Any:
    crop = run.options["crop"]
    image = webdataset_builder.Image(mode="RGB", size=SIDE, crop=crop, flip=crop == "random")
    stream = _load(run.shards, split="train", streaming=True)
    return stream.cast_column("jpg", image).with_format("torch")


def _speech(run: Run) -> Any:
    sound = webdataset_builder.Audio(SPEECH_RATE, duration=SPEECH_SAMPLES / SPEECH_RATE)
    stream = _load(run.shards, split="train", streaming=True)
    return stream.cast_column("flac", sound).with_format("torch")


def _clips(run: Run) -> Any:
    clip = webdataset_builder.Video(num_frames=CLIP_FRAMES, size=SIDE)
    stream = _load(run.shards, split="train", streaming=True)
    return stream.cast_column("mp4", clip).with_format("torch")


def _traced(task: Callable[[Run], int], run: Run) -> int:
    """The score is the time in which any thread holds the GIL, as a share of the CPU time."""
    command = [
        *(Path(sysconfig.get_path("scripts"), "py-spy"), "record", "--gil", "--nonblocking"),
        *("--pid", str(os.getpid()), "--rate", str(GIL_CHECKS_PER_SECOND)),
        *("--format", "raw", "--output", f"{run.scratch}/stacks"),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
        if "Sampling" not in spy.stdout.readline():
            raise PermissionError("py-spy cannot trace this process")
        run.start_clock()
        started = time.process_time()
        rows = task(run)
        seconds = time.process_time() - started
        spy.send_signal(signal.SIGINT)
        # An error is a stack that changed as it was read, so its thread held the GIL too.
        counts = re.search(r"Samples: (\d+) Errors: (\d+)", spy.stdout.read())
    run.score = sum(map(int, counts.groups())) / GIL_CHECKS_PER_SECOND / seconds
    return rows


class Ours(Pipelines):
    def resized(self, run: Run) -> int:
        return count_resized(_resizing(run).iter(BATCH))

    def resized_in_workers(self, run: Run) -> int:
        return count_resized(DataLoader(_resizing(run), BATCH, num_workers=LOADER_WORKERS))

    def resized_traced(self, run: Run) -> int:
        return _traced(self.resized, run)

    def torch_batches_traced(self, run: Run) -> int:
        return _traced(self.torch_batches, run)

    def speech(self, run: Run) -> int:
        return count_speech(_speech(run).iter(LOADER_BATCH))

    def speech_in_workers(self, run: Run) -> int:
        return count_speech(DataLoader(_speech(run), LOADER_BATCH, num_workers=LOADER_WORKERS))

    def clips(self, run: Run) -> int:
        return count_clips(_clips(run).iter(CLIP_BATCH))

    def clips_in_workers(self, run: Run) -> int:
        return count_clips(DataLoader(_clips(run), CLIP_BATCH, num_workers=LOADER_WORKERS))

    def similar(self, run: Run) -> int:
        return count_decoded(run, _similar(run))

    def similar_undecoded(self, run: Run) -> int:
        return count(_similar(run).decode(False))

    def joined(self, run: Run) -> int:
        files = _write_captions(run)
        run.start_clock()
        return count_decoded(run, _load(run.shards, split="train", streaming=True, join=files))

    def second_epoch(self, run: Run) -> int:
        """Local shards pass the shard cache by."""
        stream = _load(run.shards, split="train", streaming=True, shard_cache=run.scratch)
        count(stream := stream.decode(False))
        stream.set_epoch(1)
        run.start_clock()
        return count(stream)

    def index(self, run: Run) -> int:
        main(["index", *run.shards, "--output", run.scratch])
        return count_indexed(run.scratch)

    def index_command(self, run: Run) -> int:
        command = Path(sysconfig.get_path("scripts"), "webdataset-builder")
        subprocess.run([command, "index", *run.shards, "--output", run.scratch], check=True)
        return count_indexed(run.scratch)

    def write(self, run: Run) -> int:
        return _write(run, _load(run.shards, split="train", streaming=True))

    def write_dicts(self, run: Run) -> int:
        return _write(run, plain_dicts(run))

    def plan(self, run: Run) -> int:
        from benchmarks import planning

        run.start_clock()
        return planning.spans_of_a_rank()

    def replan(self, run: Run) -> int:
        from benchmarks import planning

        run.start_clock()
        run.score = planning.seconds_to_resume()
        return 1


TASKS = Ours(_load)
