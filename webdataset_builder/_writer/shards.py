"""Samples to tars of even size, each with its index, and the file that counts them.

Members are written as they come, with their names and bytes, so this serves samples that were
copied from other tars as well as those that were made from values.
"""

import json
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from .._errors import ShardError
from .._tar.buffers import runs_of
from .._tar.index_formats import dali_first_line, dali_lines
from .._tar.members import padded
from .._tar.packing import Contents, end_of_archive, pack, packed_sizes
from .._tar.samples import Samples

WRITE_BUFFER = 1 << 20


def size_in_tar(samples: Samples) -> int:
    return int(packed_sizes(samples.members).sum())


def write_shards(
    contents: Iterable[Contents], total: int, shard_size: int, folder: Path, prefix: str
) -> dict[str, int]:
    """Writes `<prefix>-000000.tar` and so on, and returns the samples in each, by file name.

    `total` is the sum of `size_in_tar` over the contents. It is divided evenly among the fewest
    shards that keep their mean size within `shard_size`.
    """
    counts = {}
    for number, pairs in groupby(_dealt(contents, total, shard_size), itemgetter(0)):
        path = folder / f"{prefix}-{number:06d}.tar"
        counts[path.name] = _write_shard(path, map(itemgetter(1), pairs))
    return counts


def write_counts(folder: Path, counts: dict[str, int]) -> None:
    """In open_clip's format, which the reader takes counts from."""
    (folder / "sizes.json").write_text(json.dumps(counts, indent=2) + "\n")


def _dealt(
    contents: Iterable[Contents], total: int, shard_size: int
) -> Iterator[tuple[int, Contents]]:
    """Runs of samples, each with the number of its shard."""
    dealer = _Dealer(total, shard_size)
    for samples, data in chain.from_iterable(map(Contents.in_slices, contents)):
        numbers = dealer.shard_numbers(samples)
        for run in runs_of(np.array(numbers)):
            yield numbers[run.start], Contents(samples[run], data)


class _Dealer:
    """Begins a shard at each even share of the bytes, and wherever a reader would fuse samples.

    A reader takes two samples of a shard for one if they have the same key, and either are
    neighbours or have no field in common.
    """

    def __init__(self, total: int, shard_size: int) -> None:
        self._total, self._shares = total, -(-total // shard_size)
        self._done, self._share, self._number = 0, -1, -1
        self._bits: dict[str, int] = {}
        self._fields_by_key: dict[bytes, int] = {}
        self._previous_key = b""
        self._has_warned = False

    def shard_numbers(self, samples: Samples) -> list[int]:
        numbers = []
        sizes = np.add.reduceat(packed_sizes(samples.members), samples.bounds[:-1]).tolist()
        rows = zip(samples.keys.to_pylist(), samples.field_sets(self._bits), sizes, strict=True)
        for row, (key, fields, size) in enumerate(rows):
            share = (self._done + size // 2) * self._shares // self._total
            begins_shard = share != self._share
            if not begins_shard and key in self._fields_by_key:
                self._warn_of_repeat(samples.key(row))
                begins_shard = key == self._previous_key or not fields & self._fields_by_key[key]
            if begins_shard:
                self._share, self._number, self._fields_by_key = share, self._number + 1, {}
            self._fields_by_key[key], self._previous_key = fields, key
            self._done += size
            numbers.append(self._number)
        return numbers

    def _warn_of_repeat(self, key: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Several samples have the same key, such as {key!r}. All of them read back, but "
                "shards may be uneven, and extracting them keeps only one file of each name",
                stacklevel=2,
            )


def _write_shard(path: Path, contents: Iterable[Contents]) -> int:
    count = 0
    lines: list[bytes] = []
    problem: ShardError | None = None
    with path.open("xb", WRITE_BUFFER) as tar:
        for samples, data in contents:
            members = samples.members
            offset = tar.tell() + packed_sizes(members).cumsum() - padded(members.size)
            tar.writelines(pack(members, data))
            count += len(samples)
            try:
                lines.append(dali_lines(replace(samples, members=replace(members, offset=offset))))
            except ShardError as error:
                problem = error
        tar.write(end_of_archive(tar.tell()))
    if problem:
        warnings.warn(f"{path.name} has no index: {problem.cause}", stacklevel=2)
    else:
        with path.with_suffix(".idx").open("xb") as index:
            index.writelines([dali_first_line(count), *lines])
    return count
