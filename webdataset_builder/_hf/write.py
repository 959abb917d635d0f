"""`write`, and the one driver that makes a folder of shards, which `convert` calls too."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np

from .._columns.types import MEDIA_STORAGE
from .._index.references import SCHEME, Reference
from .._options import Options, parse_size
from .._threads import PARALLEL_REQUESTS, ordered_map
from .._writer.folder import Split, check_split_names, drafted, write_splits
from .._writer.rows import Rows, encode_rows
from .._writer.values import ReadFile
from . import streaming
from .card import card_features, card_text
from .chain.parts import is_endless
from .features.base import Tokens, leaves, map_leaves, recast, source_of
from .features.media import Audio, Video, channels_of, file_at, original_of
from .features.schemas import adopt, declared_schema, has_keywords
from .rows.decoding import Decoder
from .rows.values import Row, as_dicts, one_array, python_values

DATASETS = datasets.Dataset | datasets.IterableDataset
# A cached table is mapped, and only about this much of it becomes Python values at a time.
BYTES_AT_ONCE = 4 << 20
ROWS_AT_ONCE = 1000


class Gathered(NamedTuple):
    """All that goes into a folder, once every sample has been seen."""

    splits: dict[str, Split]
    features: datasets.Features | None
    options: Options | None = None
    """Those that the shards are to be read with."""


@dataclass
class TypedRows:
    """Plain dicts, with the features that a dataset of them would have."""

    rows: Iterable[Row]
    features: Mapping[str, Any]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)


def write(
    data: Any,
    folder: str | os.PathLike[str],
    *,
    shard_size: int | str = "500MB",
    shuffle: bool = False,
    seed: int = 0,
) -> None:
    """Writes `data` as WebDataset shards, with indexes, counts and a card, into a new folder.

    `data` is a `Dataset`, an `IterableDataset`, an iterable of dicts, or a dict of these by split.
    Untouched media keep their bytes, and a value that would not read back is refused.
    `shuffle=True` writes each split in a random order that depends on `seed` alone.
    """
    size = parse_size(shard_size)
    Options(seed=seed).validate()
    if not isinstance(shuffle, bool):
        raise ValueError(f"shuffle must be True or False, not {shuffle!r}")
    write_folder(partial(gather_rows, _by_split(data)), folder, size, seed if shuffle else None)


def write_folder(
    gather: Callable[[Path], Gathered],
    folder: str | os.PathLike[str],
    shard_size: int,
    seed: int | None,
) -> dict[str, int]:
    """`gather` gets a folder for temporary files. Returns the number of samples in each split."""
    with drafted(folder) as draft:
        splits, features, options = gather(draft.scratch)
        write_splits(splits, draft, shard_size, seed)
        # `datasets` refuses a card with an empty split.
        amounts = {name: (s.samples, s.size) for name, s in splits.items() if s.samples}
        if not amounts:
            raise ValueError("No sample is left to write. Check the input, and any filter.")
        card = card_text({name: f"{name}-*.tar" for name in amounts}, options, features, amounts)
        (draft.folder / "README.md").write_text(card, "utf-8")
    return {name: split.samples for name, split in splits.items()}


def gather_rows(
    by_split: Mapping[str, Any], scratch: Path, read_file: ReadFile | None = None
) -> Gathered:
    """`read_file` reads the media that have only a path. By default, any path is read."""
    check_split_names(by_split)
    rows = {name: _rows(data, read_file) for name, data in by_split.items()}
    splits, columns = encode_rows(rows, scratch)
    if empty := [name for name, split in splits.items() if not split.samples]:
        raise ValueError(
            f"The split {empty[0]!r} has no rows, and `datasets` would not load it. Leave it out."
        )
    given = list(map(_features, by_split.values()))
    known = {}
    for field, column in columns.items():
        found = [each[column.name] for each in given if column.name in each]
        if found and all(feature == found[0] for feature in found):
            known[field] = found[0]
    schema = {field: column.read_type for field, column in columns.items()}
    return Gathered(splits, card_features(schema, known, is_exact=True))


def _by_split(data: Any) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        name = str(data.split or "") if isinstance(data, DATASETS) else ""
        data = {name if re.fullmatch(r"\w+", name) and name != "all" else "train": data}
    if not data:
        raise ValueError("There is no split to write.")
    for rows in data.values():
        if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
            raise TypeError(
                "data must be a Dataset, an IterableDataset, an iterable of dicts, or a dict of "
                f"these by split, but it is or holds a {type(rows).__name__}"
            )
        if isinstance(rows, datasets.IterableDataset) and is_endless(rows._ex_iterable):
            raise ValueError("The stream is endless, and would fill the disk. Write `.take(n)`.")
    return {str(name): rows for name, rows in data.items()}


# Rows


def _features(data: Any) -> dict[str, Any]:
    """Those that describe the rows. A clip of so many frames is an array, and no longer a video."""
    features = (data.features if isinstance(data, DATASETS | TypedRows) else None) or {}
    return {
        name: feature
        for name, feature in features.items()
        if not any(isinstance(leaf, Video) and has_keywords(leaf) for leaf in leaves(feature))
    }


def _rows(data: Any, read_file: ReadFile | None) -> Rows:
    tokens = getattr(data, "_token_per_repo_id", None)
    read_file = read_file or partial(_read_file, tokens)
    rows = data.with_format(None) if isinstance(data, DATASETS) else data
    if isinstance(data, DATASETS) and data.features:
        features = map_leaves(adopt(data.features), _for_writing)
        # What a function of the user's has decoded is not to be encoded again by `datasets`.
        is_decoded = isinstance(data, streaming.IterableDataset) and not data._has_tables
        if isinstance(data, datasets.Dataset):
            rows = _cached_rows(data, features)
        elif not is_decoded:
            rows = rows.cast(features)
        media = [n for n, f in features.items() if getattr(f, "pa_type", None) == MEDIA_STORAGE]
        rows = _with_files(rows, media, read_file) if media else rows
    return Rows(rows, declared_schema(_features(data)), read_file, _shown_sound)


def _for_writing(feature: Any) -> Any:
    """JSON is always decoded, and media only if the feature changes what their files hold."""
    if not hasattr(feature, "decode"):
        return feature
    converts = feature.decode and getattr(feature, "converts", False)
    return recast(feature, type(feature), decode=converts or isinstance(feature, datasets.Json))


def _cached_rows(data: datasets.Dataset, features: datasets.Features) -> Iterator[Row]:
    data, decoder = data.with_format("arrow"), Decoder(features)
    start, count = 0, 1
    while len(table := data[start : start + count]):
        columns = [python_values(one_array(table[name]), features[name]) for name in features]
        rows = as_dicts(list(features), columns, len(table))
        yield from decoder.rows(rows) if decoder.media else rows
        start += count
        count = min(2 * count, ROWS_AT_ONCE, count * BYTES_AT_ONCE // (table.nbytes + 1) + 1)


def _with_files(rows: Iterable[Row], media: list[str], read_file: ReadFile) -> Iterable[Row]:
    """Fetches the media that a row has only a URL or a reference for, many rows at a time."""

    def absent(row: Row) -> list[str]:
        stored = {name: row[name] for name in media if isinstance(row.get(name), dict)}
        paths = {n: v.get("path") for n, v in stored.items() if v.get("bytes", b"") is None}
        return [name for name, path in paths.items() if "://" in str(path)]

    def fetched(row: Row) -> Row:
        return row | {n: row[n] | {"bytes": read_file(row[n]["path"])} for n in absent(row)}

    return ordered_map(fetched, rows, PARALLEL_REQUESTS // 2, lambda row: not absent(row))


def _read_file(tokens: Tokens, path: str) -> bytes:
    return Reference.parse(path).read() if path.startswith(SCHEME) else file_at(path, tokens)


def _shown_sound(sound: Any) -> Any:
    """A decoded sound as its file if the samples are unchanged, and else as those samples."""
    source = source_of(sound)
    stored = source.value if source else getattr(sound, "_hf_encoded", None)
    if stored is None:
        return sound
    if source and not original_of(sound):
        return {"array": channels_of(sound), "sampling_rate": sound["sampling_rate"]}
    if source and not source.feature.converts:
        return stored
    shown, in_file = map(_samples, (sound, Audio().decode_example(stored)))
    return stored if all(np.array_equal(shown[key], in_file[key]) for key in shown) else shown


def _samples(sound: Any) -> Row:
    if isinstance(sound, dict):
        return {"array": channels_of(sound), "sampling_rate": sound["sampling_rate"]}
    samples = sound.get_all_samples()
    return {"array": samples.data.numpy(), "sampling_rate": samples.sample_rate}
