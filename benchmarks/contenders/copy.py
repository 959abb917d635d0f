"""A plain copy of the shards: what it costs just to put their bytes where the cache goes."""

import shutil

from benchmarks.run import Run


def build(run: Run) -> int:
    for shard in run.shards:
        shutil.copy(shard, run.scratch)
    return run.samples
