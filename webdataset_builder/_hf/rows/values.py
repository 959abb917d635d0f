"""Arrow columns to Python values, a column at a time: many times faster than `to_pylist`."""

import json
from collections.abc import Callable
from itertools import pairwise, repeat
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._columns.types import MEDIA_STORAGE
from ..._tar.buffers import Ints, ranges_of
from ..._tar.keys import KEY, URL
from ..features.base import LISTS, Context, Encoded, leaves, padded
from ..features.schemas import array_ndim

Row = dict[str, Any]

# Inside a stream, each media value carries its `Context`. Tables lose it before they reach a user.
CONTEXT = pa.struct(
    zip(
        Context._fields,
        [pa.string(), pa.string(), pa.string(), pa.bool_(), pa.bool_(), pa.float64()],
        strict=True,
    )
)
MEDIA_IN_CONTEXT = pa.struct([*MEDIA_STORAGE, ("context", CONTEXT)])


def python_values(array: pa.Array, feature: Any, in_place: bool = False) -> list[Any]:
    """JSON is parsed, an array is one ndarray, and media stay encoded.

    With `in_place`, arrays and media to decode may be Arrow's own memory, which is read-only.
    """
    if array.null_count == len(array):
        return [None] * len(array)
    if array.null_count:
        present = iter(python_values(array.drop_null(), feature))
        return [None if is_null else next(present) for is_null in array.is_null().to_pylist()]
    if array.type == pa.json_() and isinstance(feature, (dict, *LISTS)):
        return [padded(json.loads(text), feature) for text in array.storage.to_pylist()]
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if layout := array_layout(array, feature):
        numbers, shapes = layout
        bounds = pairwise(np.append(0, shapes.prod(axis=1).cumsum()).tolist())
        ranges = zip(bounds, shapes.tolist(), strict=True)
        views = [numbers[start:stop].reshape(shape) for (start, stop), shape in ranges]
        return views if in_place else [view.copy() for view in views]
    if isinstance(feature, dict):
        columns = [python_values(array.field(key), feature[key]) for key in feature]
        return as_dicts(list(feature), columns, len(array))
    if isinstance(feature, LISTS):
        return in_lists(python_values(array.flatten(), feature.feature), array)
    if isinstance(feature, datasets.Json):
        return _parsed(array.to_pylist(), feature)
    if array.type not in (MEDIA_STORAGE, MEDIA_IN_CONTEXT):
        return array.to_pylist()  # type: ignore[no-any-return]
    files = array.field("bytes")
    files = _in_place(files) if in_place and needs_decoding(feature) else files.to_pylist()
    values = as_dicts(["bytes", "path"], [files, array.field("path").to_pylist()], len(array))
    if array.type == MEDIA_STORAGE or not needs_decoding(feature):
        return values
    contexts = map(Context, *(field.to_pylist() for field in array.field("context").flatten()))
    return [Encoded.of(v, c) if c.pass_name else v for v, c in zip(values, contexts, strict=True)]


def _in_place(files: pa.BinaryArray) -> list[pa.Buffer | None]:
    """A scalar's `as_buffer` would give a copy."""
    data, starts, stops = ranges_of(files.cast(pa.large_binary()))
    places = zip(files.is_valid().to_pylist(), starts.tolist(), stops.tolist(), strict=True)
    return [pa.py_buffer(data[start:stop]) if valid else None for valid, start, stop in places]


def in_lists(items: list[Any], like: pa.ListArray) -> list[list[Any]]:
    return [items[start:stop] for start, stop in pairwise([0, *_lengths(like).cumsum().tolist()])]


def _parsed(texts: list[str], feature: Any) -> list[Any]:
    try:
        return list(map(json.loads, texts)) if feature.decode else texts
    except ValueError:
        return list(map(feature.decode_example, texts))


def with_context(
    table: pa.Table,
    samples: pa.Table,
    skips: bool,
    refills: bool,
    pass_name: str,
    aspects: pa.Array | None = None,
) -> pa.Table:
    """The table with a `Context` in each media value. `samples` has its rows' URLs and keys."""
    media = [
        n for n, field in enumerate(table.schema) if _innermost_type(field.type) == MEDIA_STORAGE
    ]
    if not media:
        return table
    names = (one_array(samples[name]).cast(pa.string()) for name in (URL, KEY))
    settings = (pa.repeat(value, len(table)) for value in (pass_name, skips, refills))
    aspects = pa.nulls(len(table), pa.float64()) if aspects is None else aspects
    of_rows = pa.StructArray.from_arrays([*names, *settings, aspects], fields=list(CONTEXT))

    def added(array: pa.Array, contexts: pa.Array) -> pa.Array:
        if array.type == MEDIA_STORAGE:
            return _struct([*array.flatten(), contexts], MEDIA_IN_CONTEXT, array)
        owners = np.arange(len(array)).repeat(_lengths(array))
        return _lists_of(added(array.flatten(), contexts.take(owners)), array)

    for number in media:
        column = added(one_array(table.column(number)), of_rows)
        table = table.set_column(number, table.field(number).name, column)
    return table


def without_context(table: pa.Table) -> pa.Table:
    return change_media(
        table, MEDIA_IN_CONTEXT, lambda media: _struct(media.flatten()[:2], MEDIA_STORAGE, media)
    )


def differs_by_context(found: pa.DataType, wanted: pa.DataType) -> bool:
    if pa.types.is_list(found) and pa.types.is_list(wanted):
        return differs_by_context(found.value_type, wanted.value_type)
    return bool(found == MEDIA_IN_CONTEXT and wanted == MEDIA_STORAGE)


def _innermost_type(type_: pa.DataType) -> pa.DataType:
    return _innermost_type(type_.value_type) if pa.types.is_list(type_) else type_


def _lengths(lists: pa.ListArray) -> Ints:
    lengths: Ints = pc.list_value_length(lists).fill_null(0).to_numpy()
    return lengths


def _lists_of(items: pa.Array, like: pa.ListArray) -> pa.ListArray:
    offsets = pa.array(np.append(0, _lengths(like).cumsum()), pa.int32())
    return pa.ListArray.from_arrays(offsets, items, mask=like.is_null())


def change_media(
    table: pa.Table, type_: pa.DataType, change: Callable[[pa.Array], pa.Array]
) -> pa.Table:
    """The table with `change` applied to the arrays of one type: columns, and items of lists."""

    def changed(array: pa.Array) -> pa.Array:
        return change(array) if array.type == type_ else _lists_of(changed(array.flatten()), array)

    for number, field in enumerate(table.schema):
        if _innermost_type(field.type) == type_:
            chunks = table.column(number).chunks or [pa.array([], field.type)]
            table = table.set_column(number, field.name, pa.chunked_array(map(changed, chunks)))
    return table


def _struct(children: list[pa.Array], type_: pa.DataType, like: pa.Array) -> pa.StructArray:
    mask = like.is_null() if like.null_count else None
    return pa.StructArray.from_arrays(children, fields=list(type_), mask=mask)


def as_dicts(keys: list[str], columns: list[list[Any]], count: int) -> list[dict[str, Any]]:
    rows = zip(*columns, strict=True) if columns else repeat((), count)
    return list(map(dict, map(zip, repeat(keys), rows)))


def needs_decoding(feature: Any) -> bool:
    is_media = hasattr(feature, "decode_example") and not isinstance(feature, (datasets.Json, dict))
    return is_media and getattr(feature, "decode", True)


def holds_media(feature: Any) -> bool:
    return any(map(needs_decoding, leaves(feature)))


def map_media(
    value: Any, feature: Any, change: Callable[..., Any], place: tuple[int, ...] = ()
) -> Any:
    """A copy of a nested value, with `change(media, its feature, its place)` for what is decoded.

    A place is a value's number in each of the lists around it.
    """
    if needs_decoding(feature):
        return None if value is None else change(value, feature, place)
    if isinstance(feature, dict) and isinstance(value, dict):
        return {k: map_media(item, feature.get(k), change, place) for k, item in value.items()}
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)
    if isinstance(feature, LISTS) and is_list:
        return [map_media(v, feature.feature, change, (*place, n)) for n, v in enumerate(value)]
    return value


def json_as_text(value: Any, feature: Any) -> Any:
    """The value with its JSON leaves encoded. Whatever has another shape stays as it is."""
    if isinstance(feature, datasets.Json):
        return feature.encode_example(value)
    if isinstance(feature, dict) and isinstance(value, dict):
        return {key: json_as_text(item, feature.get(key)) for key, item in value.items()}
    if isinstance(feature, LISTS) and isinstance(value, list):
        return [json_as_text(item, feature.feature) for item in value]
    return value


def array_layout(array: pa.Array, feature: Any) -> tuple[Any, Ints] | None:
    """All numbers and each row's shape, if the feature is an array and every row is one."""
    ndim = array_ndim(feature)
    if not ndim:
        return None
    shapes, [leaf] = np.zeros((len(array), ndim), np.int64), leaves(feature)
    shapes[:] = [n or 0 for n in getattr(leaf, "shape", getattr(leaf, "lengths", ()))] or 0
    counts = np.ones(len(array), np.int64)
    for axis in range(ndim):
        if array.null_count:
            return None
        lengths = pc.list_value_length(array).to_numpy()
        shapes[counts > 0, axis] = lengths[(counts.cumsum() - counts)[counts > 0]]
        if (lengths != shapes[:, axis].repeat(counts)).any():
            return None
        array, counts = array.flatten(), counts * shapes[:, axis]
    return None if array.null_count else (array.to_numpy(zero_copy_only=False), shapes)


def one_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def as_torch(value: Any) -> Any:
    """A value with its arrays as the tensors that they were saved as."""
    if isinstance(value, dict):
        return {key: as_torch(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_torch, value))
    if isinstance(value, np.ndarray):
        import torch

        return torch.from_numpy(value)
    return value
