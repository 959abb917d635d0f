"""What a command's arguments, or Ray's paths, stand for: shards by split, and their reader.

One folder, or one repository of the Hub, is a dataset as `load_dataset` sees it. Any other list of
patterns is a single split, as in `data_files`. Only the first kind imports `datasets`.
"""

import os
import posixpath
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ._errors import NotShardsError, public_url
from ._files.patterns import files_in, find_files, folder_of, with_slashes
from ._index.shard import Shard
from ._options import Options
from ._plan.draft import Draft
from ._storage.access import Access
from ._storage.names import is_shard, is_sidecar
from ._storage.storage import path_of
from ._survey.load import Load

_HUB_ID = re.compile(r"(hf://datasets/)?((\w[\w.-]*)/[\w.-]+)(?:@([\w.-]+))?(?(1)/?)")


class Home(NamedTuple):
    """The folder or repository that holds a whole dataset."""

    folder: str
    address: dict[str, str]
    """The arguments by which `load_dataset` finds it. Empty where it cannot."""


class Corpus(NamedTuple):
    load: Load
    splits: dict[str, list[Shard]]
    home: Home | None

    @property
    def shards(self) -> list[Shard]:
        """Each shard once, though a card may list it in two splits."""
        if len(self.splits) == 1:
            return next(iter(self.splits.values()))
        return list({shard.url: shard for shard in chain(*self.splits.values())}.values())

    def shards_of(self, split: str | None) -> list[Shard]:
        names = list(self.splits)
        if split is None and len(names) > 1:
            raise ValueError(f"The dataset has the splits {names}. Choose one with `split`.")
        if split is not None and split not in self.splits:
            raise ValueError(f"There is no split {split!r}. The splits are {names}.")
        return self.shards if split is None else self.splits[split]


def open_corpus(
    patterns: Sequence[str],
    given: Mapping[str, Any],
    access: Access,
    needs_splits: bool = True,
) -> Corpus:
    """`given` options win over a card's. Without `needs_splits`, only a card divides a folder."""
    Options(**given).validate()
    subset = {name: given[name] for name in ("filters", "join", "join_on") if name in given}
    checked = Draft(Options(**subset)).options
    given = {**given, **{name: getattr(checked, name) for name in subset}}
    if not patterns:
        raise ValueError("Name at least one shard")
    card_options: dict[str, Any] = {}
    if (home := home_of(patterns)) is None:
        files = {"train": find_files(patterns, access)}
    else:
        home, files, card_options = _look_into(home, access, needs_splits)
    load = Load.of(Options(**{**card_options, **given}), access)
    return Corpus(load, load.shards(files), home)


def home_of(patterns: Sequence[str]) -> Home | None:
    return _home(patterns[0]) if len(patterns) == 1 else None


def warn_of_strays(files: Iterable[str], splits: Mapping[str, Sequence[str]]) -> None:
    if strays := sorted(set(files).difference(*splits.values())):
        warnings.warn(
            f"Left out what is in none of the splits {list(splits)}, as `load_dataset` does: "
            f"{public_url(strays[0])!r} and {len(strays) - 1} more. A pattern such as "
            "'folder/**/*.tar' names files whatever their split.",
            stacklevel=2,
        )


def _home(pattern: str) -> Home | None:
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


def _look_into(
    home: Home, access: Access, needs_splits: bool
) -> tuple[Home, dict[str, list[str]], dict[str, Any]]:
    """The files by split and the card's options. The address stays only if it loads just those."""
    folder = path_of(home.folder)
    shards = _shards_in(home.folder, access) if folder or not home.address else []
    if shards and not (needs_splits or (folder and os.path.exists(f"{folder}/README.md"))):
        return Home(home.folder, {}), {"train": shards}, {}

    from ._hf.layout import layout_of, splits_by_name

    if layout := layout_of(home.address, access) if home.address else None:
        files, options = layout
    else:
        shards = shards or _shards_in(home.folder, access)
        home, files, options = Home(home.folder, {}), splits_by_name(home.folder, shards), {}
    warn_of_strays(shards, files)
    return home, files, options


def _shards_in(folder: str, access: Access) -> list[str]:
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
