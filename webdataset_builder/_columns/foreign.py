"""Arrow arrays that others made, in terms of our own types."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .types import (
    BOOL,
    BYTES,
    EXACT_IN_FLOAT,
    FLOAT,
    INT,
    JSON,
    LONG,
    NULL,
    STRING,
    Array,
    Leaf,
    Type,
)

_LEAVES = {
    pa.null(): NULL,
    pa.bool_(): BOOL,
    pa.float64(): FLOAT,
    pa.large_string(): STRING,
    pa.large_binary(): BYTES,
}


def as_one_array(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    """With 64-bit offsets, since one array then holds a column of any size."""
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    chunks = [_storage(chunk).cast(_large(column.type)) for chunk in chunks]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks or [_empty(column.type)])


def type_of_array(array: pa.Array, original: pa.DataType) -> Type:
    """`array` is what `as_one_array` made of a column of the `original` type."""
    if isinstance(original, pa.JsonType):
        return JSON
    original = _unwrapped(original)
    if pa.types.is_struct(array.type):
        children = zip(array.flatten(), original, strict=True)
        return {field.name: type_of_array(child, field.type) for child, field in children}
    if pa.types.is_large_list(array.type):
        return [type_of_array(array.flatten(), original.value_type)]
    if array.type == pa.int64():
        least, most = (end or 0 for end in pc.min_max(array).as_py().values())
        return LONG if max(most, -least) > EXACT_IN_FLOAT else INT
    return _LEAVES.get(array.type) or Leaf(str(array.type), array.type)


def as_python(value: Any, type_: Type) -> Any:
    """What `to_pylist` gave, as the member's codec would have given it."""
    if value is None:
        return None
    if isinstance(type_, dict):
        return {key: as_python(value[key], item) for key, item in type_.items()}
    if isinstance(type_, list):
        return [as_python(item, type_[0]) for item in value]
    if isinstance(type_, Array):
        return np.array(value, type_.dtype)
    return json.loads(value) if type_ in (NULL, JSON) else value


def _empty(arrow: pa.DataType) -> pa.Array:
    return pa.nulls(0, _large(arrow))


def _storage(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _unwrapped(arrow: pa.DataType) -> pa.DataType:
    if isinstance(arrow, pa.BaseExtensionType):
        return arrow.storage_type
    if pa.types.is_map(arrow):  # `datasets` has no feature for a map.
        return pa.list_(pa.struct({"key": arrow.key_type, "value": arrow.item_type}))
    return arrow.value_type if pa.types.is_dictionary(arrow) else arrow


def _large(arrow: pa.DataType) -> pa.DataType:
    arrow = _unwrapped(arrow)
    if pa.types.is_struct(arrow):
        return pa.struct({field.name: _large(field.type) for field in arrow})
    if isinstance(arrow, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pa.large_list(_large(arrow.value_type))
    if arrow in (pa.string(), pa.string_view()):
        return pa.large_string()
    is_binary = arrow in (pa.binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(arrow)
    return pa.large_binary() if is_binary else arrow
