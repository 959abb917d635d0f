"""What a command's arguments, or Ray's paths, stand for: shards by split, and their reader.

One folder, or one repository of the Hub, is a dataset as `load_dataset` sees it. Any other list of
patterns is a single split, as in `data_files`. Only the first kind imports `datasets`.
"""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ._errors import public_url
from ._files.patterns import Home, find_files, home_of, shards_in
from ._index.shard import Shard
from ._options import Options
from ._plan.draft import checked
from ._storage.access import Access
from ._storage.storage import path_of
from ._survey.load import Load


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
    given = checked(given)
    if not patterns:
        raise ValueError("Name at least one shard")
    card_options: dict[str, Any] = {}
    if (home := home_of(patterns)) is None:
        files = {"train": find_files(patterns, access)}
    else:
        home, files, card_options = _look_into(home, access, needs_splits)
    load = Load.of(Options(**{**card_options, **given}), access)
    return Corpus(load, load.shards(files), home)


def warn_of_strays(files: Iterable[str], splits: Mapping[str, Sequence[str]]) -> None:
    if strays := sorted(set(files).difference(*splits.values())):
        warnings.warn(
            f"Left out what is in none of the splits {list(splits)}, as `load_dataset` does: "
            f"{public_url(strays[0])!r} and {len(strays) - 1} more. A pattern such as "
            "'folder/**/*.tar' names files whatever their split.",
            stacklevel=2,
        )


def _look_into(
    home: Home, access: Access, needs_splits: bool
) -> tuple[Home, dict[str, list[str]], dict[str, Any]]:
    """The files by split and the card's options. The address stays only if it loads just those."""
    folder = path_of(home.folder)
    shards = shards_in(home.folder, access) if folder or not home.address else []
    if shards and not (needs_splits or (folder and os.path.exists(f"{folder}/README.md"))):
        return Home(home.folder, {}), {"train": shards}, {}

    from ._hf.load import layout_of, splits_by_name

    if layout := layout_of(home.address, access) if home.address else None:
        files, options = layout
    else:
        shards = shards or shards_in(home.folder, access)
        home, files, options = Home(home.folder, {}), splits_by_name(home.folder, shards), {}
    warn_of_strays(shards, files)
    return home, files, options
