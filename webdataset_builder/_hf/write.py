"""`write`: datasets to rows for the writer, and the card with which the folder loads."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import datasets
import PIL.Image
import pyarrow as pa

from .._columns.types import JSON, MEDIA_STORAGE, Type
from .._index.references import SCHEME, Reference
from .._media.files import image_file
from .._options import Options, parse_size
from .._threads import PARALLEL_REQUESTS, ordered_map
from .._writer.card import card_text, split_infos
from .._writer.draft import drafted
from .._writer.folder import Split, Written, write_splits
from .._writer.values import ReadFile
from . import streaming
from .features.base import map_leaves, recast
from .features.media import Image
from .features.schemas import declared_schema, features_of
from .rows.values import Row, as_dicts, one_array, python_values

DATASETS = datasets.Dataset | datasets.IterableDataset
# A cached table is mapped, and only about this much of it becomes Python values at a time.
BYTES_AT_ONCE = 4 << 20
ROWS_AT_ONCE = 1000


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
    Media keep their bytes, and a value that would not read back is refused. `shuffle=True` writes
    each split in a random order that depends on `seed` alone.
    """
    size = parse_size(shard_size)
    Options(seed=seed).validate()
    if not isinstance(shuffle, bool):
        raise ValueError(f"shuffle must be True or False, not {shuffle!r}")
    by_split = _by_split(data)
    splits = {name: _split(rows) for name, rows in by_split.items()}
    with drafted(folder) as draft:
        written = write_splits(splits, draft, size, seed if shuffle else None)
        card = _card(written, [rows for rows in by_split.values() if isinstance(rows, DATASETS)])
        (draft.folder / "README.md").write_text(card, "utf-8")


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
    return {str(name): rows for name, rows in data.items()}


def _split(data: Any) -> Split:
    read_file = partial(_read_file, getattr(data, "_token_per_repo_id", None))
    if not isinstance(data, DATASETS):
        return Split(data, {}, read_file)
    if not data.features:
        return Split(data.with_format(None), {}, read_file)
    features = _decoding(data.features, media=False)
    if isinstance(data, datasets.Dataset):
        rows: Iterable[Row] = _cached_rows(data, features)
    elif isinstance(data, streaming.IterableDataset):
        rows = data.with_format(None).cast(map_leaves(features, _lossless))
    else:
        rows = data.with_format(None).cast(features)
    media = [name for name in features if getattr(features[name], "pa_type", 0) == MEDIA_STORAGE]
    return Split(_with_files(rows, media, read_file), declared_schema(features), read_file)


class _LosslessImage(Image):
    """For images that a `map` has decoded. `datasets` would compress a JPEG a second time."""

    def encode_example(self, value: Any) -> Any:
        if isinstance(value, PIL.Image.Image):
            return {"bytes": image_file(value), "path": None}
        return super().encode_example(value)


def _lossless(feature: Any) -> Any:
    return recast(feature, _LosslessImage) if isinstance(feature, datasets.Image) else feature


def _decoding(features: datasets.Features, media: bool) -> datasets.Features:
    """A copy in which JSON is decoded, and media are or are not."""

    def mark(feature: Any) -> None:
        if isinstance(feature, dict):
            for item in feature.values():
                mark(item)
        elif hasattr(feature, "feature"):
            mark(feature.feature)
        elif hasattr(feature, "decode"):
            feature.decode = media or isinstance(feature, datasets.Json)

    features = copy.deepcopy(features)
    mark(features)
    return features


def _cached_rows(data: datasets.Dataset, features: datasets.Features) -> Iterator[Row]:
    data = data.with_format("arrow")
    start, count = 0, 1
    while len(table := data[start : start + count]):
        columns = [python_values(one_array(table[name]), features[name]) for name in features]
        yield from as_dicts(list(features), columns, len(table))
        start += count
        count = min(2 * count, ROWS_AT_ONCE, count * BYTES_AT_ONCE // (table.nbytes + 1) + 1)


def _with_files(rows: Iterable[Row], media: list[str], read_file: ReadFile) -> Iterable[Row]:
    """Fetches the media that a row has only a URL or a reference for, many rows at a time."""

    def absent(row: Row) -> list[str]:
        stored = {name: row[name] for name in media if isinstance(row.get(name), dict)}
        return [n for n, v in stored.items() if not v.get("bytes") and "://" in str(v.get("path"))]

    def fetched(row: Row) -> Row:
        return row | {n: row[n] | {"bytes": read_file(row[n]["path"])} for n in absent(row)}

    if not media:
        return rows
    return ordered_map(fetched, rows, PARALLEL_REQUESTS // 2, lambda row: not absent(row))


def _read_file(tokens: dict[str, Any] | None, path: str) -> bytes:
    if path.startswith(SCHEME):
        return Reference.parse(path).read()
    stored = pa.array([{"bytes": None, "path": path}], MEDIA_STORAGE)
    data: bytes = datasets.Image().embed_storage(stored, tokens)[0]["bytes"].as_py()
    return data


def _card(written: Written, inputs: list[Any]) -> str:
    """With features on the card, `datasets` does not guess them from the first five samples."""
    known = {}
    for field, column in written.columns.items():
        found = [s.features[column.name] for s in inputs if column.name in (s.features or ())]
        if found and all(feature == found[0] for feature in found):
            known[field] = found[0]
    schema = {field: for_card(column.read_type) for field, column in written.columns.items()}
    features = _decoding(features_of(schema, known), media=True)
    splits = split_infos(written.counts, written.sizes)
    paths = {name: f"{name}-*.tar" for name in written.counts}
    return card_text(paths, dataset_info={"features": features._to_yaml_list(), "splits": splits})


def for_card(type_: Type) -> Type:
    """A card cannot describe an object that has no keys, or the key that marks a feature."""
    if isinstance(type_, dict):
        is_describable = type_ and "_type" not in type_
        return {key: for_card(item) for key, item in type_.items()} if is_describable else JSON
    return [for_card(type_[0])] if isinstance(type_, list) else type_
