"""A folder of loose files: its splits, and the rows that `imagefolder` and its kin make of it."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._corpus import warn_of_strays
from .._errors import MissingShardError, SampleError
from .._hf.exports import folder_features, listed_rows
from .._hf.load import splits_by_name
from .._hf.write import TypedRows
from .._storage.storage import Storage
from .._tar.keys import KEY, split_name
from .._writer.column import media_kind

Splits = Mapping[str, Sequence[str]]
Row = dict[str, Any]

# By the conventions of the Hub, these describe the other files.
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# In the last part of a name, readers end the key at a dot, and pass over leading underscores.
_NOT_IN_KEY = re.compile(r"(\.|(?<![^/])__+)(?!.*/)")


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
    """The files of the commonest kind of media, with what class folders or metadata say of them.

    `datasets` would drop the other files. Here `1.txt` beside `1.jpg` becomes a column of its row.
    """

    def __init__(self, folder: str, files: Sequence[str], splits: Splits, storage: Storage) -> None:
        self._folder, self._storage = folder, storage
        homes = {file: split for split in splits for file in splits[split]}
        kinds = {file: media_kind(_suffix(file)) for file in homes}
        self._kind = _commonest(filter(None, kinds.values()))
        self._media = {file: homes[file] for file in homes if kinds[file] == self._kind}
        """Each with its split."""
        self._others: dict[str, list[str]] = {}
        """The files of other kinds, by their path without the suffix."""
        for file in (file for file in homes if file not in self._media):
            self._others.setdefault(_stem(file), []).append(file)
        self.metadata = [file for file in files if posixpath.basename(file) in _METADATA]
        self._classes = {} if self.metadata else _classes(self._media)
        self.used = set(self.metadata)
        """The files that rows have been made of."""

    @property
    def has_classes_or_metadata(self) -> bool:
        """Folders are no classes where files such as `7.left.jpg` and `7.json` are one sample."""
        unpaired = self._others.keys() - set(map(_stem, self._media))
        keys = {_key(self._others[stem][0]) for stem in unpaired}
        has_classes = self._classes and keys.isdisjoint(map(_key, self._media))
        return bool(has_classes or (self._media and self.metadata))

    def splits(self) -> dict[str, TypedRows]:
        labels = {name: n for n, name in enumerate(sorted(set(self._classes.values())))}
        features = folder_features(self._kind, list(labels))
        rows: dict[str, list[tuple[str, Row]]] = {split: [] for split in self._media.values()}
        if self.metadata:
            files = [*self._media, *self.metadata]
            features, listed = listed_rows(self._kind, files, self._storage.access)
            for file, row in listed:
                rows[self._media.get(file) or next(iter(rows))].append((file, row))
        # A split that no metadata mention, such as a test set, still has its files.
        unlisted = {split for split in rows if not rows[split]}
        for file, split in self._media.items():
            if split in unlisted:
                label = {"label": labels.get(self._classes.get(file, ""))} if labels else {}
                rows[split].append((file, {self._kind: file, **label}))
        # Under their commonest suffix, the media keep their names as members.
        names = {self._kind: _commonest(map(_suffix, self._media))}
        features = {names.get(name, name): feature for name, feature in features.items()}
        return {split: TypedRows(self._keyed(rows[split], names), features) for split in rows}

    def read(self, url: str) -> bytes:
        self.used.add(url)
        try:
            return self._storage.source(url).read(0, None).tobytes()
        except MissingShardError:
            cause = f"the metadata name the file {url!r}, which does not exist"
            raise SampleError(cause, "Correct or remove its row") from None

    def _keyed(self, rows: Iterable[tuple[str, Row]], names: dict[str, str]) -> Iterator[Row]:
        """Each row with its key, its columns under these `names`, and the files beside its own."""
        keys: Counter[str] = Counter()
        for file, row in rows:
            row = {names.get(name, name): value for name, value in row.items()}
            for other in self._others.get(_stem(file), ()):
                if _suffix(other) and _suffix(other) not in row:
                    row[_suffix(other)] = self.read(other)
            key = _NOT_IN_KEY.sub("_", _stem(file)[len(self._folder) + 1 :]) or "no_file"
            keys[key] += 1
            yield {KEY: key if keys[key] == 1 else f"{key}~{keys[key]}", **row}


def _classes(splits: Mapping[str, str]) -> dict[str, str]:
    """The class of each file, where files at one depth lie in folders of several names.

    This is the rule of `imagefolder`, applied to each split, so that `train` and `test` are no
    classes and a flat test set does not cost the other splits their labels.
    """
    depths: dict[str, set[int]] = {}
    folders: dict[str, set[str]] = {}
    for file, split in splits.items():
        depths.setdefault(split, set()).add(file.count("/"))
        folders.setdefault(split, set()).add(file.split("/")[-2])
    of_classes = [
        depths[split] for split in depths if len(depths[split]) == 1 < len(folders[split])
    ]
    return {file: file.split("/")[-2] for file in splits if depths[splits[file]] in of_classes}


def _commonest(texts: Iterable[str]) -> str:
    return next((text for text, _ in Counter(texts).most_common(1)), "")


def _stem(url: str) -> str:
    return posixpath.splitext(url)[0]


def _suffix(url: str) -> str:
    return posixpath.splitext(url)[1][1:]


def _key(url: str) -> str:
    return (split_name(url, "first_dot") or (url, ""))[0]
