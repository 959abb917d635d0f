"""CPU time and peak memory at ten times the samples, shards and side rows. It needs Linux.

    python -m benchmarks.growth FOLDER

Each figure comes from a new process. Its memory is the peak resident size, less that at the start.
"""

import json
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import webdataset_builder
from benchmarks import samples


def write(folder: Path, count: int, shards: int) -> None:
    rows = cycle(list(islice(samples.text(np.random.default_rng(0)), 1000)))
    webdataset_builder.write(islice(rows, count), folder, shard_size=count * 3100 // shards)


def write_side(path: Path, count: int) -> int:
    """Gives the table's size in Arrow."""
    numbers = np.random.default_rng(0).permutation(count)
    keys = pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 9, "0")
    captions = pc.binary_join_element_wise("a new caption for the sample", keys, " ")
    table = pa.table({"key": keys, "caption": captions, "score": numbers % 100 / 100})
    pq.write_table(table, path)
    return int(table.nbytes)


def stream(folder: Path, options: dict[str, Any]) -> None:
    options = {"split": "train", "streaming": True, "index_files": False, **options}
    with tempfile.TemporaryDirectory() as cache:  # No run finds the indexes of an earlier one.
        for _ in webdataset_builder.load(f"{folder}/*.tar", cache_dir=cache, **options):
            pass


def kilobytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measured(job: Callable[..., None], *arguments: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:  # Imports are not part of the figures.
        write(Path(folder), 10, 1)
        stream(Path(folder), {})
    start, resident = time.process_time(), kilobytes("VmRSS")
    job(*arguments)
    megabytes = (kilobytes("VmHWM") - resident) * 1024 // 10**6
    return {"CPU s": round(time.process_time() - start, 2), "MB": megabytes}


def report(title: str, job: Callable[..., None], *arguments: Any) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(title, json.dumps(pool.apply(measured, (job, *arguments))), flush=True)


def main(root: Path) -> None:
    sizes = [(100_000, 4), (1_000_000, 40), (1_000_000, 4), (10_000, 1000), (100_000, 10_000)]
    for count, shards in sizes:
        folder, title = root / f"{count}-{shards}", f"{count:,} samples in {shards:,} shards:"
        if not folder.exists():
            report(f"{title} write", write, folder, count, shards)
        report(f"{title} stream", stream, folder, {})
        report(f"{title} shuffled stream", stream, folder, {"shuffle": 10_000})
    for count in (1_000_000, 10_000_000):
        size = write_side(side := root / "side.parquet", count)
        title = f"{count:,} side rows, {size // 10**6} MB in Arrow:"
        report(f"{title} joined stream", stream, root / "100000-4", {"join": side})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
