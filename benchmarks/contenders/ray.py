"""Ray Data, with its own WebDataset reader and with ours."""

import io
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import ray
import ray.data

from benchmarks.run import Run

CPUS = 2


@contextmanager
def session(run: Run, task: Callable[[Run], int]) -> Iterator[None]:
    """A local Ray whose workers have started and imported the reader."""
    if Path("/proc/net/route").read_text().splitlines()[1:]:  # loopback needs no entry there
        raise RuntimeError("Ray probes cloud metadata addresses: start it with loopback only")
    ray.init(
        address="local",
        num_cpus=CPUS,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=run.scratch,
    )
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        task(replace(run, shards=[_tiny_shard(run.scratch, n) for n in range(2 * CPUS)]))
        yield
    finally:
        ray.shutdown()


def _tiny_shard(folder: str, number: int) -> str:
    path = Path(folder, f"warm-up-{number}.tar")
    info = tarfile.TarInfo(f"{number}.txt")
    info.size = 1
    with tarfile.open(path, "w") as tar:
        tar.addfile(info, io.BytesIO(b"a"))
    return str(path)


# `count()` alone might be answered without reading, hence `materialize()`.
def own_reader(run: Run) -> int:
    return int(ray.data.read_webdataset(run.shards).materialize().count())


def our_reader(run: Run) -> int:
    from webdataset_builder.ray import read_webdataset

    return int(read_webdataset(run.shards).materialize().count())
