"""Asks `datasets` how a folder or a repository divides into splits."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import datasets
import yaml
from fsspec.utils import glob_translate

from .._storage.access import Access
from . import internals
from .registry import registered
from .webdataset import WebDataset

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
