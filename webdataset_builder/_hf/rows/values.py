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
from ..._tar.buffers import Ints
from ..._tar.keys import URL
from ..features.base import LISTS, leaves
from ..features.media import TaggedValue
from ..features.schemas import array_ndim

Row = dict[str, Any]
DecodeAll = Callable[[list[Any], Any], list[Any]]

# Inside a stream, each media value carries these facts about the stream that it came from.
# They become `TaggedValue.stream`, and are taken off before a table reaches a user.
STREAM_FACTS = pa.struct(
    {
        "skips": pa.bool_(),
        "refills": pa.bool_(),
        # The rest decides the random choices of `Image`.
        "pass": pa.string(),
        "shard": pa.string(),
        "first_frame": pa.string(),  # In a list, the path of its first item. Otherwise null.
    }
)
TAGGED_MEDIA = pa.struct([*MEDIA_STORAGE, ("stream", STREAM_FACTS)])


def python_values(
    array: pa.Array, feature: Any, decode_all: DecodeAll | None = None, *, in_place: bool = False
) -> list[Any]:
    """JSON is parsed and an array is one ndarray. Media stay encoded without `decode_all`.

    With `in_place`, a column of media may give Arrow's buffers instead of copies as `bytes`.
    """
    if array.null_count == len(array):
        return [None] * len(array)
    if array.null_count:
        present = iter(python_values(array.drop_null(), feature, decode_all))
        return [None if is_null else next(present) for is_null in array.is_null().to_pylist()]
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if layout := array_layout(array, feature):
        numbers, shapes = layout
        bounds = pairwise(np.append(0, shapes.prod(axis=1).cumsum()).tolist())
        ranges = zip(bounds, shapes.tolist(), strict=True)
        return [numbers[start:stop].reshape(shape).copy() for (start, stop), shape in ranges]
    if isinstance(feature, dict):
        columns = [python_values(array.field(key), feature[key], decode_all) for key in feature]
        return as_dicts(list(feature), columns, len(array))
    if isinstance(feature, LISTS):
        items = python_values(array.flatten(), feature.feature, decode_all)
        stops = pc.list_value_length(array).to_numpy().cumsum().tolist()
        return [items[start:stop] for start, stop in pairwise([0, *stops])]
    if isinstance(feature, datasets.Json):
        return _parsed(array.to_pylist(), feature)
    if array.type in (MEDIA_STORAGE, TAGGED_MEDIA):
        files = array.field("bytes")
        files = [file.as_buffer() for file in files] if in_place else files.to_pylist()
        values = as_dicts(["bytes", "path"], [files, array.field("path").to_pylist()], len(array))
        if array.type == TAGGED_MEDIA and needs_decoding(feature):
            values = list(map(_tagged_value, values, array.field("stream").to_pylist()))
    else:
        values = array.to_pylist()
    return decode_all(values, feature) if decode_all and needs_decoding(feature) else values


def _parsed(texts: list[str], feature: Any) -> list[Any]:
    try:
        return list(map(json.loads, texts)) if feature.decode else texts
    except ValueError:
        return list(map(feature.decode_example, texts))


def _tagged_value(value: Row, stream: dict[str, Any] | None) -> Row:
    if stream is None:
        return value
    with_tag = TaggedValue(value)
    with_tag.stream = stream
    return with_tag


def with_context(
    table: pa.Table, samples: pa.Table, skips: bool, refills: bool, pass_name: str
) -> pa.Table:
    """The table with `facts` and its row's URL in each media value, also in lists of media."""
    urls, facts = samples[URL], {"skips": skips, "refills": refills, "pass": pass_name}

    def tag(media: pa.StructArray, shards: pa.Array, first_frames: pa.Array) -> pa.StructArray:
        types = {field.name: field.type for field in STREAM_FACTS}
        found = {n: pa.repeat(pa.scalar(v, types[n]), len(media)) for n, v in facts.items()}
        found |= {"shard": shards.cast(pa.string()), "first_frame": first_frames}
        stream = pa.StructArray.from_arrays([found[n] for n in types], fields=list(STREAM_FACTS))
        return _struct([*media.flatten(), stream], TAGGED_MEDIA, media)

    for number, field in enumerate(table.schema):
        if field.type == MEDIA_STORAGE:
            nothing = pa.nulls(len(table), pa.string())
            column = tag(one_array(table.column(number)), one_array(urls), nothing)
        elif pa.types.is_list(field.type) and field.type.value_type == MEDIA_STORAGE:
            lists = one_array(table.column(number))
            media, lengths = lists.flatten(), _lengths(lists)
            rows = np.arange(len(lists)).repeat(lengths)
            first_frames = media.flatten()[1].take((lengths.cumsum() - lengths)[rows])
            column = _lists_of(tag(media, one_array(urls).take(rows), first_frames), lists)
        else:
            continue
        table = table.set_column(number, field.name, column)
    return table


def without_context(table: pa.Table) -> pa.Table:
    return change_media(
        table, TAGGED_MEDIA, lambda media: _struct(media.flatten()[:2], MEDIA_STORAGE, media)
    )


def differs_by_tags(found: pa.DataType, wanted: pa.DataType) -> bool:
    if pa.types.is_list(found) and pa.types.is_list(wanted):
        return differs_by_tags(found.value_type, wanted.value_type)
    return bool(found == TAGGED_MEDIA and wanted == MEDIA_STORAGE)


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
    is_media = hasattr(feature, "decode_example") and not isinstance(feature, datasets.Json | dict)
    return is_media and getattr(feature, "decode", True)


def holds_media(feature: Any) -> bool:
    return any(map(needs_decoding, leaves(feature)))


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
    shapes = np.zeros((len(array), ndim), np.int64)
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
