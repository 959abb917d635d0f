"""`load`, which needs no registration, and how `datasets` divides a folder into splits."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import datasets
import yaml
from fsspec.utils import glob_translate

from .._files.patterns import expand, folder_of, home_of, is_literal, shards_in
from .._plan.draft import checked
from .._storage.access import CLOUDS, Access, protocol_of
from .._storage.remote.transport import retried
from .._storage.storage import Storage
from .._threads import PARALLEL_REQUESTS, ordered_map
from . import internals
from .config import access_with
from .registry import every_pattern_matching, registered
from .webdataset import WebDataset


def load(data_files: Any, **kwargs: Any) -> Any:
    """`datasets.load_dataset("webdataset", data_files=data_files, **kwargs)` on our builder.

    Brace patterns such as `train-{000..146}.tar` are expanded, and URLs are checked in parallel.
    One folder is loaded with its card and its splits, as by `load_dataset(folder)`.
    """
    if not data_files:
        raise ValueError(f"data_files must name at least one shard, not {data_files!r}")
    if isinstance(data_files, os.PathLike):
        data_files = [data_files]
    elif isinstance(data_files, Mapping):
        data_files = {s: list(p) if isinstance(p, tuple) else p for s, p in data_files.items()}
    kwargs = checked(kwargs)
    download_config = (kwargs.get("download_config") or datasets.DownloadConfig()).copy()
    download_config.storage_options.update(kwargs.get("storage_options") or {})
    if kwargs.get("token") is not None:
        download_config.token = kwargs["token"]
    # A stream sees only these two. It also writes the token into the dict, which is now a copy.
    kwargs |= {"token": download_config.token, "storage_options": download_config.storage_options}
    base_path = Path(kwargs.get("data_dir") or "").expanduser().resolve().as_posix()
    splits = internals.sanitize_patterns(data_files)
    listed = [os.fspath(pattern) for pattern in chain(*splits.values())]
    is_alone = len(listed) == 1 and not (isinstance(data_files, Mapping) or kwargs.get("data_dir"))
    with registered():
        if is_alone and folder_of(listed[0]) and (home := home_of(listed)):
            shards = shards_in(home.folder, access_with(kwargs["token"], kwargs["storage_options"]))
            if home.address:
                return datasets.load_dataset(**home.address, **kwargs)
            splits = splits_by_name(home.folder, shards)
        with every_pattern_matching():
            resolved = internals.DataFilesDict(
                (split, _resolve(patterns, base_path, download_config))
                for split, patterns in splits.items()
            )
        return datasets.load_dataset("webdataset", data_files=resolved, **kwargs)


def _resolve(patterns: list[Any], base_path: str, download_config: Any) -> Any:
    storage = Storage(access_with(download_config.token, download_config.storage_options))

    def note(url: str) -> tuple[str, ...]:
        """Proves that the file is there. The tag is needed to find a cache of version 0.1."""
        tag = storage.hub_digest(url) or storage.source(url).former_stat().tag
        return (tag,) if tag else ()

    def threads_for(url: str) -> int:
        """0 for what `datasets` resolves. On the Hub, one listing serves a whole folder."""
        threads = {"hf": 1} | dict.fromkeys(("http", "https", *CLOUDS), PARALLEL_REQUESTS)
        return threads.get(protocol_of(url), 0) if is_literal(url) and "::" not in url else 0

    files = internals.DataFilesList([], [])
    expanded = [_as_hub_url(url) for pattern in patterns for url in expand(pattern)]
    for threads, group in groupby(expanded, threads_for):
        urls = list(group)
        if threads:
            found = internals.DataFilesList(urls, list(ordered_map(note, urls, threads)))
        else:
            look_up = partial(
                internals.DataFilesList.from_patterns, urls, base_path, None, download_config
            )
            found = retried(look_up, urls[0], storage.access.patience)
        files = files + found
    return files


def _as_hub_url(url: str) -> str:
    """As `datasets` spells it, so that the Hub's cache and its listings serve it too."""
    path = r"/(datasets/[^/]+/[^/]+)/resolve/([^/]+)/([^?]+)"
    match = re.match(re.escape(datasets.config.HF_ENDPOINT) + path, url)
    return f"hf://{match[1]}@{match[2]}/{unquote(match[3])}" if match else url


# `datasets` does not check a card before it uses it, so a malformed one raises any of these.
_REFUSALS = (
    ValueError,
    TypeError,
    AttributeError,
    RuntimeError,
    yaml.YAMLError,
    datasets.exceptions.DataFilesNotFoundError,
)


class Layout(NamedTuple):
    files: dict[str, list[str]]
    """By split."""
    options: dict[str, Any]
    """The options that the card sets."""


def layout_of(address: dict[str, str], access: Access) -> Layout | None:
    """What `load_dataset(**address)` reads. None if it does not take the dataset for shards."""
    credentials = {"token": access.token, "storage_options": access.storage_options or None}
    with registered():
        try:
            builder = datasets.load_dataset_builder(**address, **credentials)
        except _REFUSALS as error:
            warnings.warn(_refusal(error, address, access), stacklevel=2)
            return None
    if not isinstance(builder, WebDataset):
        return None
    files = {str(split): list(urls) for split, urls in builder.config.data_files.items()}
    return Layout(files, builder.config.of_format())


def _refusal(error: Exception, address: dict[str, str], access: Access) -> str:
    with suppress(*_REFUSALS):
        if len(names := datasets.get_dataset_config_names(**address, token=access.token)) > 1:
            return (
                f"The card has the configs {names} and no default, so all shards are read. To "
                "read one config, name its shards with a pattern such as 'folder/*.tar'."
            )
    cause = " ".join(str(error).split())
    return f"All shards are read, though `load_dataset` refuses the dataset: {cause}"


def splits_by_name(folder: str, files: Sequence[str]) -> dict[str, list[str]]:
    """The splits that `load_dataset` would see in a folder that held these files alone."""

    def resolve(pattern: str) -> list[str]:
        matches = re.compile(glob_translate(pattern)).match
        return [file for file in files if matches(file[len(folder) + 1 :])]

    patterns = {"train": ["**"]}
    if find_patterns := internals.find("data_files:_get_data_files_patterns"):
        with suppress(FileNotFoundError):
            patterns = find_patterns(resolve)
    return {
        str(split): list(dict.fromkeys(file for each in listed for file in resolve(each)))
        for split, listed in patterns.items()
    }
