"""Patterns to the URLs of files: lists, braces, globs and folders."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import bracex

from .._errors import MissingShardError, NotShardsError, public_url
from .._storage.access import CLOUDS, Access, protocol_of
from .._storage.storage import is_local, path_of
from .._storage.volumes import ARCHIVE, counters, uncut
from .finding import is_shard, is_sidecar

MOST_NAMES = 1_000_000

# In a chain of fsspec, these name a file inside the one that follows the `::`.
_WRAPPERS = ("zip", "tar", "gzip", "bz2", "xz", "zstd", "lz4", "libarchive", "dir")
_ENDS_A_PATTERN = re.compile(rf"{ARCHIVE}[^/]*$", re.IGNORECASE)
_HUB_ID = re.compile(r"(hf://datasets/)?((\w[\w.-]*)/[\w.-]+)(?:@([\w.-]+))?(?(1)/?)")
_LETTERS = re.compile(r"\{([a-z]{2,3})\.\.([a-z]{2,3})\}")


def expand(pattern: str | os.PathLike[str]) -> list[str]:
    """Lists joined by `::`, and braces, as webdataset writes them. Globs are left as they are."""
    pattern = os.fspath(pattern)
    if pattern.startswith("pipe:"):
        raise ValueError(
            "A 'pipe:' address is a shell command, and none is ever run. Write the URL that it "
            "fetches instead, such as 'https://host/{000..009}.tar' or 's3://bucket/*.tar'."
        )
    if not re.search("{|::", pattern) or os.path.exists(pattern):
        return [pattern]
    names: list[str] = []
    try:
        for each in _listed(pattern):
            # A backslash parts the folders of a Windows path, and escapes nothing.
            escaped = _LETTERS.sub(_as_list, each).replace("\\", "\\\\")
            names += bracex.expand(escaped, limit=max(1, MOST_NAMES - len(names)))
    except bracex.ExpansionLimitException:
        raise ValueError(
            f"{public_url(pattern)!r} stands for too many names: the limit is {MOST_NAMES:,}. "
            "Check its ranges, or write a glob such as '*.tar'."
        ) from None
    return names


def _listed(pattern: str) -> list[str]:
    first, *hops = pattern.split("::")
    listed = [first]
    for hop in hops:
        last = listed[-1].rpartition("::")[2]
        if _ENDS_A_PATTERN.search(public_url(last)) and protocol_of(last) not in _WRAPPERS:
            listed.append(hop)
        else:
            listed[-1] += f"::{hop}"
    return listed


def _as_list(letters: re.Match[str]) -> str:
    """`split` counts "aa", "ab" and so on, while `bracex` knows only single letters."""
    names = counters(letters[1], letters[2])
    return names[0] if len(names) == 1 else f"{{{','.join(names)}}}"


def is_literal(url: str) -> bool:
    """In an HTTP address, `?` opens the query and brackets enclose a host."""
    if protocol_of(url) in ("http", "https"):
        return "*" not in public_url(url)
    return not glob.has_magic(url)


def folder_of(pattern: str) -> str | None:
    """The folder that a pattern names, if it names one. A remote folder ends in a slash."""
    if is_local(pattern):
        return _absolute(pattern) if os.path.isdir(_absolute(pattern)) else None
    return pattern.rstrip("/") if pattern.endswith("/") else None


class Home(NamedTuple):
    """The folder or repository that holds a whole dataset."""

    folder: str
    address: dict[str, str]
    """The arguments by which `load_dataset` finds it. Empty where it cannot."""


def home_of(patterns: Sequence[str]) -> Home | None:
    if len(patterns) != 1:
        return None
    [pattern] = patterns
    folder = folder_of(pattern)
    if folder and path_of(folder):
        folder = with_slashes(os.path.realpath(folder))  # As `datasets` spells it.
        return Home(folder, {"path": folder})
    if match := _HUB_ID.fullmatch(pattern):
        protocol, name, owner, revision = match.groups()
        # A mistyped local path is not sent to the Hub.
        if protocol or not (os.path.exists(owner) or is_shard(name) or is_sidecar(name)):
            address = {"path": name, "revision": revision} if revision else {"path": name}
            return Home(f"hf://datasets/{'@'.join(address.values())}", address)
    return Home(folder, {}) if folder else None


def shards_in(folder: str, access: Access) -> list[str]:
    files = files_in(folder, access)
    if shards := list(filter(is_shard, files)):
        return shards
    if not files:
        raise FileNotFoundError(f"The folder {public_url(folder)!r} is empty. Check the path.")
    example = next((file for file in files if not file.endswith(".md")), files[0])
    raise NotShardsError(
        f"{public_url(folder)!r} holds no tar shards, but files such as "
        f"{posixpath.basename(example)!r}. Make shards of its loose files or its Parquet files "
        "with `webdataset-builder convert FOLDER -o OUT`."
    )


def files_in(folder: str, access: Access) -> list[str]:
    """As `datasets` does, this passes over hidden files, and folders such as `__MACOSX`."""
    files = sorted(_walk(folder)) if is_local(folder) else _matches(f"{folder}/**", access)
    return [url for url in files if not re.search(r"/\.|/__[^/]*/", url[len(folder) :])]


def _walk(root: str) -> Iterator[str]:
    """A link to a folder is followed, unless that would walk any folder a second time."""
    walked = [Path(root).resolve()]
    for folder, inner, names in os.walk(root, followlinks=True):
        for name in sorted(inner):
            if name.startswith("."):
                inner.remove(name)
            elif os.path.islink(link := os.path.join(folder, name)):
                target = Path(link).resolve()
                if any(target.is_relative_to(top) or top.is_relative_to(target) for top in walked):
                    inner.remove(name)
                else:
                    walked.append(target)
        yield from filter(os.path.isfile, (f"{with_slashes(folder)}/{name}" for name in names))


def find_files(patterns: Iterable[str | os.PathLike[str]], access: Access) -> list[str]:
    """For the front ends that have no `datasets` to resolve patterns. Folders give their shards."""
    urls = []
    for pattern in chain.from_iterable(map(expand, patterns)):
        if (folder := folder_of(pattern)) is None:
            matches, cause = _matches(pattern, access), "no such file was found"
        else:
            matches, cause = list(filter(is_shard, files_in(folder, access))), "it holds no shard"
        if not matches:
            raise MissingShardError(cause, "Check the path or pattern").in_shard(pattern)
        urls += matches
    return urls


def _matches(pattern: str, access: Access) -> list[str]:
    if is_local(pattern):
        if os.path.isfile(pattern := _absolute(pattern)):
            return [pattern]
        return sorted(map(with_slashes, filter(os.path.isfile, glob.glob(pattern, recursive=True))))
    if is_literal(pattern):
        return [pattern]
    fs, path = access.file_system(pattern)
    if is_in_cloud := protocol_of(pattern) in CLOUDS:
        fs.invalidate_cache()  # It would keep an earlier listing for ever.
    found = fs.glob(path, detail=True)
    names = sorted(name for name in found if found[name]["type"] == "file")
    bucket = "/".join(pattern.split("/")[:3])
    if is_in_cloud and is_literal(bucket):
        # fsspec would drop Azure's account, and respell the protocol that `storage_options` name.
        return [f"{bucket}/{name.partition('/')[2]}" for name in names]
    return list(map(fs.unstrip_protocol, names))


def _absolute(path: str) -> str:
    return with_slashes(os.path.abspath(os.path.expanduser(path.removeprefix("file://"))))


def with_slashes(path: str) -> str:
    """Below this module, a local path is a URL like any other, also on Windows."""
    return path.replace(os.sep, "/")


def patterns_of(given: Any, in_folder: Sequence[str]) -> list[Any]:
    """A folder stands for the first of the patterns `in_folder` that matches anything there."""
    if not isinstance(given, str | os.PathLike):
        return list(given)
    if not os.path.isdir(given):
        return [given]
    choices = [os.path.join(glob.escape(os.fspath(given)), each) for each in in_folder]
    return [next(filter(glob.glob, choices), choices[0])]


def base_name(url: str) -> str:
    name = posixpath.basename(uncut(public_url(url)))
    return unquote(name) if protocol_of(url) in ("http", "https") else name
