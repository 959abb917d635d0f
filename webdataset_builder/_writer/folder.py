"""A folder of shards that appears whole or not at all, and never over other data.

It is written inside a hidden folder beside its final place, and renamed when it is complete. A run
holds a lock in its hidden folder, which the system releases however the run ends. So a hidden
folder whose lock is free was left by a killed run, and the next run clears it.
"""

import errno
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from .._errors import ShardError
from .._tar.buffers import runs_of
from .._tar.index_formats import dali_first_line, dali_lines
from .._tar.members import padded
from .._tar.packing import Contents, end_of_archive, pack, packed_sizes
from .._tar.samples import Samples
from .spill import shuffled

PREFIX = ".webdataset-builder-draft-"


class Draft(NamedTuple):
    folder: Path
    """Becomes the output."""
    scratch: Path
    """For temporary files, on the same disk."""


class OutputExistsError(ValueError, FileExistsError):
    """The place of the output is taken."""


@contextmanager
def drafted(output: str | os.PathLike[str]) -> Iterator[Draft]:
    if "://" in os.fspath(output):
        raise ValueError("Shards are written to a local folder. Name one, and upload it then.")
    output = Path(output).expanduser().resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(output.parent)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise _exists(output)
    if os.path.ismount(output):
        raise ValueError(f"{str(output)!r} is a mount point. Name a new folder inside it.")
    home = Path(tempfile.mkdtemp(prefix=PREFIX, dir=output.parent))
    try:
        with FileLock(home / "lock"):
            draft = Draft(home / "output", home / "scratch")
            for folder in draft:
                folder.mkdir()
            yield draft
            _publish(draft.folder, output)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cause = f"Cannot write {str(output)!r}, and nothing is left of it: {error.strerror}"
        raise OSError(
            error.errno, f"{cause}. Make room, or name a folder on another disk."
        ) from error
    finally:
        shutil.rmtree(home, ignore_errors=True)


def _clear_abandoned(parent: Path) -> None:
    for home in parent.glob(f"{PREFIX}*"):
        # A lock that is held raises `TimeoutError`, and another user's draft `PermissionError`.
        with suppress(OSError):
            # A run makes its scratch folder only once it holds its lock.
            if (home / "scratch").is_dir():
                with FileLock(home / "lock", timeout=0):
                    pass
                shutil.rmtree(home)


def _publish(folder: Path, output: Path) -> None:
    for path in (*folder.iterdir(), folder):
        _sync(path)
    try:
        # Neither call touches a folder that someone has filled in the meantime.
        with suppress(FileNotFoundError):
            output.rmdir()
        folder.rename(output)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise _exists(output) from None
        raise
    _sync(output.parent)


def _sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, would survive a power cut."""
    if not path.is_dir():
        with path.open("ab") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows, and some network file systems, cannot sync a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exists(output: Path) -> OutputExistsError:
    cause = f"{str(output)!r} exists, and is never overwritten"
    return OutputExistsError(f"{cause}. Name a new folder.")


# The shards are of even size, and each has its index. Members keep their names and bytes, whether
# they were copied from other tars or made from values.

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
