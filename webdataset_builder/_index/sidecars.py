"""Finds the indexes and count files beside shards, with one look at each folder."""

import json
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from .._errors import (
    AccessError,
    CountFileWarning,
    MissingShardError,
    RetriesSpentError,
    ShardError,
    TransferError,
    public_url,
)
from .._files.patterns import base_name, find_files, patterns_of
from .._options import is_path
from .._storage.storage import Storage, has_neighbours, path_of
from .._storage.volumes import uncut
from .._tar.index_formats import is_dali_index
from .._threads import PARALLEL_REQUESTS, ordered_map
from .shard import Shard

COUNT_FILES = ("_info.json", "sizes.json", "info.json")
LARGEST_COUNT_FILE = 64 << 20
# Each probe is a request, so a host that cannot list is not asked for timm's rarer `info.json`.
PROBED_COUNT_FILES = COUNT_FILES[:2]


def shards_of_splits(
    storage: Storage, splits: Mapping[str, Sequence[str]], index_files: Any
) -> dict[str, list[Shard]]:
    """`index_files` is a pattern or a list for all shards in order, or a dict of them by split."""
    if isinstance(index_files, Mapping):
        if unknown := set(map(str, index_files)) - set(map(str, splits)):
            raise ValueError(f"index_files names splits that data_files lacks: {sorted(unknown)}")
        return {
            split: find_sidecars(storage, urls, index_files.get(split))
            for split, urls in splits.items()
        }
    found = iter(find_sidecars(storage, list(chain(*splits.values())), index_files))
    return {split: list(islice(found, len(urls))) for split, urls in splits.items()}


def find_sidecars(storage: Storage, urls: Sequence[str], index_files: Any) -> list[Shard]:
    if index_files is False:
        return list(map(Shard, urls))
    if index_files is not None:
        return list(map(Shard, urls, _given(storage, urls, index_files)))
    folders: dict[str, list[str]] = {}
    for url in urls:
        folders.setdefault(posixpath.dirname(public_url(url)), []).append(url)
    threads = min(len(folders), PARALLEL_REQUESTS) or 1
    found = ordered_map(lambda folder: _look_in(storage, folder), folders.values(), threads)
    shards = {shard.url: shard for in_folder in found for shard in in_folder}
    return [shards[url] for url in urls]


def sidecar_name(shard_name: str) -> str:
    return f"{uncut(shard_name).removesuffix('.tar')}.idx"


def stated_total(storage: Storage, urls: Sequence[str]) -> int | None:
    """open_clip's `__len__` counts a whole folder, so it holds only if all of that is read."""
    folder = posixpath.dirname(urls[0]) if urls and path_of(urls[0]) else None
    text = _read_if_there(storage, f"{folder}/__len__").strip() if folder else b""
    if text and not text.isdigit():
        _warn_of_malformed(f"{folder}/__len__")
    if not (folder and text.isdigit()):
        return None
    tars = [f"{folder}/{name}" for name in storage.names_in(folder) or () if name.endswith(".tar")]
    return int(text[:20]) if sorted(tars) == sorted(urls) else None


def _given(storage: Storage, urls: Sequence[str], index_files: Any) -> list[str]:
    """A list is taken in order. What one pattern or folder holds goes by name, if it can."""
    found = find_files(patterns_of(index_files, ["*.idx"]), storage.access)
    by_name = {base_name(url).replace(".tar.idx", ".idx"): url for url in found}
    names = [sidecar_name(base_name(url)) for url in urls]
    is_unambiguous = len(by_name) == len(found) and len(set(names)) == len(set(urls))
    if is_path(index_files) and is_unambiguous and by_name.keys() >= set(names):
        return [by_name[name] for name in names]
    if len(found) != len(urls):
        raise ValueError(
            f"index_files must name one index for each of the {len(urls)} shards, in the same "
            f"order, but it names {len(found)}"
        )
    return found


def _look_in(storage: Storage, urls: list[str]) -> list[Shard]:
    if not has_neighbours(urls[0]):
        return list(map(Shard, urls))
    folder = posixpath.dirname(urls[0])
    names = storage.names_in(folder)
    base_names = [posixpath.basename(uncut(url)) for url in urls]

    def read(name: str) -> bytes:
        return _read_if_there(storage, posixpath.join(folder, name))

    if names is None:
        probes = [sidecar_name(base_names[0]), *PROBED_COUNT_FILES]
        contents = dict(zip(probes, ordered_map(read, probes, len(probes)), strict=True))
        names = set(map(sidecar_name, base_names)) if is_dali_index(contents[probes[0]]) else set()
        # Some hosts answer with a web page for any name.
        contents = {n: data for n, data in contents.items() if data.strip()[:1] not in b"<"}
    else:
        contents = {name: read(name) for name in COUNT_FILES if name in names}
    counts: dict[str, int] = {}
    for name in filter(contents.__contains__, reversed(COUNT_FILES)):
        if (found := read_count_file(name, contents[name])) is None:
            _warn_of_malformed(posixpath.join(folder, name))
        counts |= found or {}

    shards = []
    for url, name_of_shard in zip(urls, base_names, strict=True):
        shard = Shard(url, count=counts.get(base_name(url)))
        for name in (f"{name_of_shard}.idx", sidecar_name(name_of_shard)):
            if name in names and name_of_shard.endswith(".tar"):
                shard = replace(
                    shard, sidecar=posixpath.join(folder, name), is_sidecar_optional=True
                )
        shards.append(shard)
    return shards


def _warn_of_malformed(url: str) -> None:
    error = ShardError("this count file is malformed, and is not used", "Correct or delete it")
    warnings.warn(CountFileWarning(error.in_shard(url)), stacklevel=2)


def _read_if_there(storage: Storage, url: str) -> bytes:
    """Reads a count file whole, and only the first piece of anything else, such as an index."""
    data = bytearray()
    try:
        with closing(storage.uncached(url).open()) as pieces:
            for piece in pieces:
                data += piece
                is_json = bytes(data[:64]).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"")
                if len(data) > (LARGEST_COUNT_FILE if is_json else 8):
                    break
    except (MissingShardError, AccessError):
        return b""
    except RetriesSpentError:
        raise
    except TransferError:
        pass  # Some hosts refuse an unknown name with a status other than 404.
    return bytes(data)


def read_count_file(name: str, data: bytes) -> dict[str, int] | None:
    """Counts by the shard's base name, or None if the file is malformed.

    Other tools write an `info.json` too, so one that lists no shards is merely empty.
    """
    try:
        content = json.loads(data)
        if name == "sizes.json":
            pairs = list(content.items())
        elif b'"shard_lengths"' not in data:
            return {}
        else:
            pairs = [
                pair
                for split in content["splits"].values()
                for pair in zip(split["filenames"], split["shard_lengths"], strict=True)
            ]
        counts = {posixpath.basename(shard): int(count) for shard, count in pairs}
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    return counts if all(count >= 0 for count in counts.values()) else None
