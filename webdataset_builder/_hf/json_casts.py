"""Casts that change the shape of JSON: to `Json`, and to the common features of a mixture.

A struct has None for each key that an object lacks, and cannot tell that from a null. So a cast to
`Json` goes back to the shards, and has the reader give the column as text.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.encode import encode
from .._columns.types import JSON
from .._tar.keys import KEY, URL
from . import internals
from .chain.inlet import ShardsIterable, nodes_below, over
from .chain.steps import Align, Rename, kind_of
from .features.base import LISTS, Json, Origin, holds_json, is_json_structure, map_leaves, padded
from .features.schemas import origin_of
from .rows.casts import cast_array
from .rows.decoding import ROWS_AT_ONCE
from .rows.values import python_values

# Mixtures


def with_common_json(dsets: list[Any]) -> list[Any]:
    """`datasets` would give all of them the JSON keys of the first, and refuse other types."""
    by_name: dict[str, list[Any]] = {}
    for dataset in dsets:
        for name, feature in dataset.features.items():
            by_name.setdefault(name, []).append(feature)
    common = {n: reduce(_joined, fs) for n, fs in by_name.items() if all(map(_may_widen, fs))}

    def widened(dataset: Any) -> Any:
        own = dataset.features
        changed = {name: common[name] for name in own if own[name] != common.get(name, own[name])}
        if changed and isinstance(dataset, datasets.Dataset):
            return _with_columns(dataset, changed, lambda name: dataset.data[name].chunks)
        return dataset.cast(datasets.Features(own | changed)) if changed else dataset

    return list(map(widened, dsets))


def _may_widen(feature: Any) -> bool:
    return isinstance(feature, (dict, *LISTS, datasets.Json))


def _joined(first: Any, second: Any) -> Any:
    """A feature that holds both. If there is none it is `first`, and `datasets` refuses the mix."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {key: _joined(first.get(key, item), item) for key, item in second.items()}
    if isinstance(first, datasets.List) and isinstance(second, datasets.List):
        return replace(first, feature=_joined(first.feature, second.feature))
    if datasets.Value("null") in (first, second):
        return second if first == datasets.Value("null") else first
    return Json() if first != second and is_json_structure({0: first, 1: second}) else first


# Streams


def reading_text(node: Any, names: Collection[str] | None) -> Any:
    """The chain, with these columns as JSON text in its tables. None stands for all that can be.

    A user's function still gets values with all keys, which know the ones that were absent.
    """
    if isinstance(node, ShardsIterable):
        return node.with_text(_structured(node.declared, names))
    if kind_of(node) == "FormattedExamplesIterable":
        if node.formatting and node.formatting.format_type:
            return node
        names = None  # The function above it may move a value to any column.
    if isinstance(node, Rename) and names is not None:
        names = [old for old, new in node.names.items() if new in names]
    twin = over(node, [reading_text(below, names) for below in nodes_below(node)])
    return twin.with_text(_structured(twin.common, names)) if isinstance(twin, Align) else twin


def _structured(features: Any, names: Collection[str] | None) -> list[str]:
    chosen = features if names is None else names
    return [name for name in features if name in chosen and is_json_structure(features[name])]


def cast_to_json(old: Any, new: Any) -> dict[str, Any]:
    """The columns of `new` in which `Json` takes the place of something else."""

    def places(feature: Any) -> Any:
        return map_leaves(feature, lambda leaf: isinstance(leaf, datasets.Json))

    holding = {name: feature for name, feature in (new or {}).items() if holds_json(feature)}
    return {n: f for n, f in holding.items() if places(f) != places((old or {}).get(n))}


# Caches


def as_written(cls: Any, arguments: dict[str, Any], features: Any) -> Any:
    """A builder's columns of JSON as text. They get a small cache of their own."""
    texts = dict.fromkeys(_structured(features, None), datasets.Json(decode=False))
    names = dict.fromkeys((KEY, URL), datasets.Value("string"))
    builder = cls(**arguments | {"features": datasets.Features(texts | names)})
    builder.download_and_prepare()
    return builder.as_dataset("all")


def with_json(dataset: Any, features: dict[str, Any]) -> Any:
    """A cached dataset after those casts to `Json` that start from a struct or a list."""
    changed = cast_to_json(dataset.features, features)
    changed = {name: changed[name] for name in _structured(dataset.features, changed)}
    return _with_columns(dataset, changed, lambda name: _texts(dataset, name))


def _texts(dataset: Any, name: str) -> Iterator[pa.Array]:
    """A column as JSON text. A value that is not in the shards loses the nulls in its lists."""
    table, feature, sources = dataset.data.table, dataset.features[name], None
    for start in range(0, len(table), ROWS_AT_ONCE):
        column = table[name].slice(start, ROWS_AT_ONCE).combine_chunks()
        values = python_values(column, feature)
        exact = list(map(_without_nulls_in_lists, values))
        if sources is None and _has_nulls(column):
            sources = list(_sources(table, origin_of(feature) or Origin()))
        for written, places in sources or ():
            some = places.slice(start, ROWS_AT_ONCE)
            rows = pc.indices_nonzero(some.is_valid()).to_pylist()
            for texts in written[some.drop_null().to_pylist()].values():
                for row, value in zip(rows, map(Json().decode_example, texts), strict=True):
                    if padded(value, feature) == values[row]:
                        exact[row] = value
        yield encode(exact, JSON)


def _has_nulls(array: pa.Array) -> bool:
    if not pa.types.is_nested(array.type):
        return False
    inner = array.drop_null().flatten()
    children = inner if pa.types.is_struct(array.type) else [inner]
    return any(child.null_count or _has_nulls(child) for child in children)


def _sources(table: pa.Table, origin: Origin) -> Iterator[tuple[Any, pa.ChunkedArray]]:
    """The JSON of each load that rows may have come from, and where it has each row."""

    def samples(table: pa.Table) -> pa.ChunkedArray:
        url, key = (table[name].cast(pa.large_string()) for name in (URL, KEY))
        return pc.binary_join_element_wise(url, key, pa.scalar("\0", pa.large_string()))

    for load in origin.written if {KEY, URL} <= {*table.column_names} else ():
        written = load()
        places = pc.index_in(samples(table), samples(written.data.table))
        yield written.remove_columns([KEY, URL]), places


def _without_nulls_in_lists(value: Any, is_listed: bool = False) -> Any:
    """Arrow gives each object in a list, such as a chat's turn, None for the others' keys."""
    if isinstance(value, dict):
        kept = (item for item in value.items() if item[1] is not None or not is_listed)
        return {key: _without_nulls_in_lists(item, is_listed) for key, item in kept}
    return [_without_nulls_in_lists(v, True) for v in value] if isinstance(value, list) else value


def _with_columns(dataset: Any, features: dict[str, Any], chunks_of: Callable[[str], Any]) -> Any:
    """`Dataset.cast` would write all other columns anew, and round the numbers in JSON."""
    if not features:
        return dataset

    def column(name: str) -> Any:
        if name not in features:
            return dataset.data.select([name])
        chunks = [cast_array(chunk, features[name]) for chunk in chunks_of(name)]
        type_ = internals.get_nested_type(features[name])
        return internals.InMemoryTable(pa.table({name: pa.chunked_array(chunks, type_)}))

    changed = copy.copy(dataset)
    changed._info = dataset.info.copy()
    changed.info.features = type(dataset.features)(dataset.features | features)
    data = internals.concat_tables(list(map(column, dataset.column_names)), axis=1)
    changed._data = internals.update_metadata_with_features(data, changed.features)
    changed._fingerprint = internals.Hasher.hash([dataset._fingerprint, repr(features)])
    return changed
