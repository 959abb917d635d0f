"""Arrow columns to Python values, a column at a time: many times faster than `to_pylist`."""

import json
from collections.abc import Callable
from itertools import pairwise, repeat
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.types import MEDIA_STORAGE
from .._tar.buffers import Ints
from .schemas import LISTS, array_ndim

Row = dict[str, Any]
DecodeAll = Callable[[list[Any], Any], list[Any]]


def python_values(array: pa.Array, feature: Any, decode_all: DecodeAll | None = None) -> list[Any]:
    """JSON is parsed and an array is one ndarray. Media stay encoded without `decode_all`."""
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
        spans = zip(bounds, shapes.tolist(), strict=True)
        return [numbers[start:stop].reshape(shape).copy() for (start, stop), shape in spans]
    if isinstance(feature, dict):
        columns = [python_values(array.field(key), feature[key], decode_all) for key in feature]
        return as_dicts(list(feature), columns, len(array))
    if isinstance(feature, LISTS):
        items = python_values(array.flatten(), feature.feature, decode_all)
        stops = pc.list_value_length(array).to_numpy().cumsum().tolist()
        return [items[start:stop] for start, stop in pairwise([0, *stops])]
    if isinstance(feature, datasets.Json):
        texts: list[Any] = array.to_pylist()
        return list(map(json.loads, texts)) if feature.decode else texts
    if array.type == MEDIA_STORAGE:
        columns = [child.to_pylist() for child in array.flatten()]
        values = as_dicts(MEDIA_STORAGE.names, columns, len(array))
    else:
        values = array.to_pylist()
    return decode_all(values, feature) if decode_all and needs_decoding(feature) else values


def as_dicts(keys: list[str], columns: list[list[Any]], count: int) -> list[dict[str, Any]]:
    rows = zip(*columns, strict=True) if columns else repeat((), count)
    return list(map(dict, map(zip, repeat(keys), rows)))


def needs_decoding(feature: Any) -> bool:
    is_media = hasattr(feature, "decode_example") and not isinstance(feature, datasets.Json | dict)
    return is_media and getattr(feature, "decode", True)


def holds_media(feature: Any) -> bool:
    if isinstance(feature, dict):
        return any(map(holds_media, feature.values()))
    return holds_media(feature.feature) if isinstance(feature, LISTS) else needs_decoding(feature)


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
