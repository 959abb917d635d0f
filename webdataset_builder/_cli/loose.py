"""A folder of loose files, as the tars that hold the same files: one for each split."""

import posixpath
import re
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from .._corpus import warn_of_strays
from .._progress import progress
from .._storage.source import changed
from .._storage.storage import Storage
from .._tar.members import BLOCK
from .._tar.packing import end_of_archive, header

# By the conventions of the Hub, these describe the other files.
_NO_SAMPLE = re.compile(r"README\.md|metadata\.(csv|jsonl|parquet)")


def is_description(url: str) -> bool:
    return _NO_SAMPLE.fullmatch(posixpath.basename(url)) is not None


def loose_splits(folder: str, files: Sequence[str]) -> dict[str, list[str]]:
    from .._hf.layout import splits_by_name

    if descriptions := [file[len(folder) + 1 :] for file in files if is_description(file)]:
        warnings.warn(f"Left out {descriptions[:5]}, which describe other files", stacklevel=2)
    files = [file for file in files if not is_description(file)]
    splits = splits_by_name(folder, files)
    kept = set().union(*splits.values())
    strays = {posixpath.dirname(file) for file in files if file not in kept}
    # One `eye test 1.jpg` among other photographs does not make a split.
    if not strays.isdisjoint(map(posixpath.dirname, kept)):
        return {"train": files}
    warn_of_strays(files, splits)
    return splits


def pack_files(folder: str, files: Sequence[str], storage: Storage, path: Path) -> None:
    """Members are named by their path within the folder."""
    with path.open("wb") as tar:
        for url in progress(files, len(files), "Gathering"):
            source = storage.source(url)
            size = source.stat().size or 0
            tar.write(header(url[len(folder) + 1 :].encode(errors="surrogateescape"), size))
            with closing(source.open()) as pieces:
                if sum(map(tar.write, pieces)) != size:
                    raise changed(url)
            tar.write(bytes(-size % BLOCK))
        tar.write(end_of_archive(tar.tell()))
