"""The workloads: seeded shards shaped like the common public WebDatasets, written on first use."""

import io
import shutil
import sys
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import samples

CLASSES = 1000


class WrongScaleError(Exception):
    """The data folder holds shards that were written at another scale."""


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[np.random.Generator], Iterator[samples.Sample]]
    count: int  # samples at scale 1
    shards: int = 4
    # PAX with a fractional mtime puts an extended header before every member, which is what
    # Python's tarfile writes by default.
    tar_format: int = tarfile.USTAR_FORMAT
    gzip: bool = False
    indexed: bool = False
    class_sorted: bool = False  # adds a `cls` member that rises from the first sample to the last
    scales: bool = True

    def per_shard(self, scale: float) -> int:
        return max(1, int(self.count * (scale if self.scales else 1)) // self.shards)

    def paths(self, folder: Path) -> list[Path]:
        suffix = "tar.gz" if self.gzip else "tar"
        return [folder / f"{self.name}-{shard:06d}.{suffix}" for shard in range(self.shards)]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("text", samples.text, 100_000),
        Workload("images", samples.images, 20_000, tar_format=tarfile.PAX_FORMAT),
        Workload("photos", samples.photos, 4_800),
        Workload("large", samples.large, 600),
        Workload("real", samples.real, 4_800),
        Workload("real-large", samples.real_large, 1_200),
        Workload("arrays", samples.arrays, 4_000, tar_format=tarfile.GNU_FORMAT),
        Workload("audio", samples.audio, 4_000),
        Workload("speech", samples.speech, 4_000),
        Workload("videos", samples.videos, 128),
        Workload("text-gz", samples.text, 100_000, gzip=True),
        Workload("text-tiny", samples.text, 10_000, shards=1000, scales=False),
        Workload("text-10x", samples.text, 1_000_000),
        # Several seconds' worth at the server's rate, so that start-up does not decide the result.
        Workload("text-16", samples.text, 300_000, shards=16),
        Workload("images-16", samples.images, 20_000, shards=16, tar_format=tarfile.PAX_FORMAT),
        Workload("clips", samples.clips, 400, indexed=True),
        Workload("scored-clips", samples.scored_clips, 400, indexed=True),
        Workload("sorted", samples.captions, 32_000, shards=32, class_sorted=True, scales=False),
    )
}


def provide(workload: Workload, data: Path, scale: float) -> list[Path]:
    """The workload's shards under `data`, written first if they are not there."""
    folder = data / workload.name
    if not folder.exists():
        print(f"writing {folder}", file=sys.stderr)
        partial = folder.with_suffix(".partial")  # an interrupted run must not look complete
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        _write(workload, partial, workload.per_shard(scale))
        partial.rename(folder)
    paths = workload.paths(folder)
    # Keys number the samples, so the second shard's first key is the length of a shard.
    with tarfile.open(paths[1]) as tar:
        per_shard = int(next(iter(tar)).name.partition(".")[0])
    if per_shard != workload.per_shard(scale):
        raise WrongScaleError(f"{folder} was not written at scale {scale}: pass another --data")
    return paths


def provide_indexes(shards: list[Path]) -> list[Path]:
    """Indexes in a folder of their own, where only a contender that is told of them looks."""
    indexes = [shard.parents[1] / "indexes" / f"{shard.stem}.idx" for shard in shards]
    for shard, index in zip(shards, indexes, strict=True):
        if not index.exists() or index.stat().st_mtime < shard.stat().st_mtime:
            index.parent.mkdir(exist_ok=True)
            _write_index(shard, index)
    return indexes


def _write(workload: Workload, folder: Path, per_shard: int) -> None:
    source = workload.make(np.random.default_rng(0))
    total = per_shard * workload.shards
    for shard, path in enumerate(workload.paths(folder)):
        with tarfile.open(
            path, "w:gz" if workload.gzip else "w", format=workload.tar_format
        ) as tar:
            for row in range(per_shard):
                key, sample = shard * per_shard + row, next(source)
                if workload.class_sorted:
                    sample = {"cls": b"%d" % (key * CLASSES // total), **sample}
                for field, data in sample.items():
                    info = tarfile.TarInfo(f"{key:09d}.{field}")
                    info.size, info.mtime = len(data), 1_700_000_000.25 + row
                    tar.addfile(info, io.BytesIO(data))
        if workload.indexed:
            _write_index(path, path.with_suffix(".idx"))


def _write_index(shard: Path, index: Path) -> None:
    """DALI's index format, written here so that the data does not depend on a contender."""
    entries: dict[str, list[str]] = {}
    with tarfile.open(shard) as tar:
        for member in tar:
            key, _, field = member.name.partition(".")
            entry = f"{field} {member.offset_data} {member.size} {member.name}"
            entries.setdefault(key, []).append(entry)
    lines = [f"v1.2 {len(entries)}", *map(" ".join, entries.values())]
    index.write_text("\n".join(lines) + "\n")
