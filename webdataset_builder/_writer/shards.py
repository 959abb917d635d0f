"""Samples to tars of even size, each with its index.

Members are written as they come, with their names and bytes, so this serves samples that were
copied from other tars as well as those that were made from values.
"""

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._errors import ShardError
from .._tar.buffers import runs_of
from .._tar.index_formats import dali_first_line, dali_lines
from .._tar.members import padded
from .._tar.packing import Contents, end_of_archive, pack, packed_sizes
from .._tar.samples import Samples
from .folder import Draft
from .spill import shuffled

WRITE_BUFFER = 1 << 20


class Split(NamedTuple):
    """The samples of a split, ready to be written."""

    samples: int
    size: int
    """The sum of `size_in_tar` over them."""
    contents: Iterable[Contents]


def size_in_tar(samples: Samples) -> int:
    return int(packed_sizes(samples.members).sum())


def check_split_names(names: Iterable[str]) -> None:
    for name in names:
        if not re.fullmatch(r"\w+(\.\w+)*", name) or name.lower() == "all":
            raise ValueError(
                f"{name!r} cannot name a split. Use letters, digits and '_', and not 'all'."
            )


def write_splits(
    splits: Mapping[str, Split], draft: Draft, shard_size: int, seed: int | None
) -> None:
    """Each split becomes `<split>-000000.tar` and so on. A seed shuffles its samples."""
    counts: dict[str, int] = {}
    for name, split in splits.items():
        if seed is not None:
            split = split._replace(contents=shuffled(split.contents, seed, draft.scratch))
        counts |= _write_shards(split, shard_size, draft.folder, name)
    # This is open_clip's count file, which the reader knows too.
    (draft.folder / "sizes.json").write_text(json.dumps(counts, indent=2) + "\n")


def _write_shards(split: Split, shard_size: int, folder: Path, name: str) -> dict[str, int]:
    """Writes `<name>-000000.tar` and so on, and returns the samples in each, by file name.

    The split is divided evenly among the fewest shards whose mean size is within `shard_size`.
    """
    counts = {}
    dealt = _dealt(split.contents, _Dealer(split.size, shard_size))
    for number, pairs in groupby(dealt, itemgetter(0)):
        path = folder / f"{name}-{number:06d}.tar"
        counts[path.name] = _write_shard(path, map(itemgetter(1), pairs))
    return counts


def _dealt(contents: Iterable[Contents], dealer: "_Dealer") -> Iterator[tuple[int, Contents]]:
    """Runs of samples, each with the number of its shard."""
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
