"""NVIDIA DALI on the CPU. This module runs in DALI's own environment."""

import contextlib
import math
import runpy
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nvidia.dali import Pipeline, fn

from benchmarks.run import BATCH, SIDE, Run, count_indexed

THREADS = 2


def _read(run: Run, convert: Callable[[Any], Any]) -> int:
    # Even batches, because DALI fills a short last one with work that no other contender does.
    size = math.ceil(run.samples / math.ceil(run.samples / BATCH))
    pipeline = Pipeline(batch_size=size, num_threads=THREADS, device_id=None)
    with pipeline:
        first, *rest = fn.readers.webdataset(
            paths=run.shards, index_paths=run.indexes, ext=run.layout.fields, name="reader"
        )
        pipeline.set_outputs(convert(first), *rest)
    pipeline.build()
    # The reader never ends: it fills the last batch from the next epoch.
    samples: int = pipeline.epoch_size("reader")
    delivered = 0
    while delivered < samples:
        delivered += len(pipeline.run()[0])
    return samples


def raw_batches(run: Run) -> int:
    return _read(run, lambda members: members)


def torch_batches(run: Run) -> int:
    """Decoded images, left in DALI's own tensors since its environment has no torch."""
    return _read(run, fn.decoders.image)


def resized(run: Run) -> int:
    """The pixels stay channels last, which spares DALI a transposition."""

    def centre(members: Any) -> Any:
        return fn.resize_crop_mirror(
            fn.decoders.image(members), resize_shorter=SIDE, crop=(SIDE, SIDE)
        )

    def random(members: Any) -> Any:
        images = fn.resize(fn.decoders.image_random_crop(members), size=(SIDE, SIDE))
        return fn.flip(images, horizontal=fn.random.coin_flip())

    return _read(run, random if run.options["crop"] == "random" else centre)


def _wds2idx_calls(run: Run) -> list[list[str]]:
    command = str(Path(sysconfig.get_path("scripts"), "wds2idx"))
    return [[command, shard, f"{run.scratch}/{Path(shard).stem}.idx"] for shard in run.shards]


def index(run: Run) -> int:
    for sys.argv in _wds2idx_calls(run):
        with contextlib.suppress(SystemExit):
            runpy.run_path(sys.argv[0], run_name="__main__")
    return count_indexed(run.scratch)


def index_command(run: Run) -> int:
    for call in _wds2idx_calls(run):
        subprocess.run(call, check=True)
    return count_indexed(run.scratch)
