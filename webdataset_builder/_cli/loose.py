"""A folder of loose files: its splits, and the rows that `imagefolder` and its kin make of it."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from .._corpus import warn_of_strays
from .._hf.exports import folder_features, listed_rows
from .._hf.layout import splits_by_name
from .._hf.write import TypedRows
from .._storage.storage import Storage
from .._tar.keys import KEY, split_name
from .._writer.column import media_kind

Splits = Mapping[str, Sequence[str]]
Row = dict[str, Any]

# By the conventions of the Hub, these describe the other files.
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def is_description(url: str) -> bool:
    return posixpath.basename(url) in ("README.md", *_METADATA)


def loose_splits(folder: str, files: Sequence[str]) -> Splits:
    splits = splits_by_name(folder, files)
    kept = set().union(*splits.values())
    strays = {posixpath.dirname(file) for file in files if file not in kept}
    # One `eye test 1.jpg` among other photographs does not make a split.
    if not strays.isdisjoint(map(posixpath.dirname, kept)):
        return {"train": files}
    warn_of_strays(files, splits)
    return splits


class MediaFolder:
    """Files of the commonest kind of media, with what class folders or metadata say of them.

    `datasets` would drop the other files. Here `1.txt` beside `1.jpg` becomes a column of its row.
    """

    def __init__(self, folder: str, files: Sequence[str], splits: Splits, storage: Storage) -> None:
        self._folder, self._storage = folder, storage
        kinds = {file: media_kind(_suffix(file)) for file in chain(*splits.values())}
        [(self._kind, _)] = Counter(filter(None, kinds.values())).most_common(1) or [("", 0)]
        self._media = {s: [f for f in each if kinds[f] == self._kind] for s, each in splits.items()}
        self._metadata = [file for file in files if posixpath.basename(file) in _METADATA]
        self._others: dict[str, list[str]] = {}
        """The files of other kinds, by their path without the suffix."""
        for file in (file for file, kind in kinds.items() if kind != self._kind):
            self._others.setdefault(posixpath.splitext(file)[0], []).append(file)
        self._classes = {} if self._metadata else _classes(self._media)
        self.used = set(self._metadata)
        """The files that rows have been made of."""

    @property
    def has_more_than_files(self) -> bool:
        """False also where files such as `7.left.jpg` and `7.json` are plainly one sample."""
        media = list(chain(*self._media.values()))
        unpaired = self._others.keys() - {posixpath.splitext(file)[0] for file in media}
        has_fields = not set(map(_key, media)).isdisjoint(
            _key(self._others[s][0]) for s in unpaired
        )
        return bool(media and self._metadata) or bool(self._classes and not has_fields)

    def splits(self) -> dict[str, TypedRows]:
        media = list(chain(*self._media.values()))
        names = sorted(set(self._classes.values()))
        # Under its commonest suffix, the column's members have the names that the files had.
        [(column, _)] = Counter(map(_suffix, media)).most_common(1)
        features = folder_features(self._kind, names)
        listed: list[tuple[str, Row]] = []
        if self._metadata:
            files = [*media, *self._metadata]
            features, listed = listed_rows(self._kind, files, self._storage.access)
        features = {column if name == self._kind else name: f for name, f in features.items()}
        numbers = {name: number for number, name in enumerate(names)}
        splits = {}
        for split, files in self._media.items():
            own = set(files) if len(self._media) > 1 else None
            rows = [(file, row) for file, row in listed if own is None or file in own]
            # A split that no metadata mention, such as a test set, still has its files.
            for file in () if rows else files:
                label = {"label": numbers.get(self._classes.get(file, ""))} if names else {}
                rows.append((file, {self._kind: file, **label}))
            if rows:
                splits[split] = TypedRows(self._keyed(rows, column), features)
        return splits

    def read(self, url: str) -> bytes:
        self.used.add(url)
        return self._storage.source(url).read(0, None).tobytes()

    def _keyed(self, rows: Iterable[tuple[str, Row]], column: str) -> Iterator[Row]:
        keys: Counter[str] = Counter()
        for file, row in rows:
            stem = posixpath.splitext(file)[0]
            row = {column if name == self._kind else name: value for name, value in row.items()}
            for other in self._others.get(stem, ()):
                if _suffix(other) and _suffix(other) not in row:
                    row[_suffix(other)] = self.read(other)
            # Readers end a key at a dot, and leave out a name that starts with two underscores.
            key = re.sub(r"\.(?!.*/)|(?<![^/])__+(?!.*/)", "_", stem[len(self._folder) + 1 :])
            keys[key] += 1
            yield {KEY: key if keys[key] == 1 else f"{key}~{keys[key]}", **row}


def _classes(media: Splits) -> dict[str, str]:
    """The class of each file, where files at one depth lie in folders of several names."""
    classes = {file: file.split("/")[-2] for file in chain(*media.values())}
    depths = {split: {file.count("/") for file in files} for split, files in media.items()}
    varied = [depths[s] for s, files in media.items() if len(set(map(classes.get, files))) > 1]
    labelled = [s for s in media if len(depths[s]) == 1 and depths[s] in varied]
    return {file: classes[file] for split in labelled for file in media[split]}


def _suffix(url: str) -> str:
    return posixpath.splitext(url)[1][1:]


def _key(url: str) -> str:
    return (split_name(url, "first_dot") or (url, ""))[0]
