"""NVIDIA DALI on the CPU. This module runs in DALI's own environment."""

import contextlib
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

from nvidia.dali import Pipeline, fn

from benchmarks.run import BATCH, Run, count_indexed

THREADS = 2


def _read(run: Run, *, decode: bool) -> int:
    pipeline = Pipeline(batch_size=BATCH, num_threads=THREADS, device_id=None)
    with pipeline:
        first, *rest = fn.readers.webdataset(paths=run.shards, ext=run.layout.fields, name="reader")
        pipeline.set_outputs(fn.decoders.image(first, device="cpu") if decode else first, *rest)
    pipeline.build()
    # The reader never ends: it fills the last batch from the next epoch.
    samples: int = pipeline.epoch_size("reader")
    delivered = 0
    while delivered < samples:
        delivered += len(pipeline.run()[0])
    return samples


def raw_batches(run: Run) -> int:
    return _read(run, decode=False)


def torch_batches(run: Run) -> int:
    """Decoded images, left in DALI's own tensors since its environment has no torch."""
    return _read(run, decode=True)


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
