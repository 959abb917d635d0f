"""Makes Arrow arrays of Python values, which is the plain path, and of other arrays' rows."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from .._tar.buffers import Ints, runs_of
from .types import JSON, LABEL, NULL, Array, Declared, Digits, Leaf, Type, arrow_type

# What `encode` raises for a value that its type cannot hold after all.
MISFITS = (ValueError, TypeError, OverflowError, pa.ArrowException)


def encode(values: list[Any], type_: Type) -> pa.Array:
    if type_ in (NULL, JSON):
        texts = [None if value is None else json_text(value) for value in values]
        return pa.array(texts, pa.string()).cast(pa.json_())
    if isinstance(type_, Declared):
        return _declared(values, type_)
    if isinstance(type_, Leaf):
        return pa.array(_spelled(values) if type_ == LABEL else values, type_.arrow)

    present = [value for value in values if value is not None]
    if not present:
        return pa.nulls(len(values), arrow_type(type_))
    if isinstance(type_, dict):
        children = [encode([value.get(key) for value in present], type_[key]) for key in type_]
        array = pa.Array.from_buffers(arrow_type(type_), len(present), [None], children=children)
    elif isinstance(type_, Array):
        array = _arrays(present, type_.dtype)
    elif all(_is_array_for(type_, value) for value in present):
        array = _arrays(present, np.result_type(*{value.dtype for value in present}))
        array = array.cast(arrow_type(type_))
    else:
        assert isinstance(type_, list)
        items = encode(list(chain.from_iterable(map(_as_list, present))), type_[0])
        array = _lists(list(map(len, present)), items)
    return spread(array, np.flatnonzero([value is not None for value in values]), len(values))


def spread(array: pa.Array, rows: Any, length: int) -> pa.Array:
    """`length` values: those of `array` in `rows`, which ascend, and nulls between them."""
    if len(array) == length:
        return array
    taken = np.full(length, -1)
    taken[rows] = np.arange(len(array))
    return array.take(pa.array(taken, mask=taken < 0))


def json_text(value: Any) -> str:
    """Python writes floats so that they read back as they were, and integers of any size."""
    return json.dumps(value, separators=(",", ":"), default=_array_as_list)


def _array_as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON cannot hold {type(value).__name__}")
    return value.tolist()


def _as_list(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _is_array_for(type_: Type, value: Any) -> bool:
    """Whether a declared type is nested lists that match an array's dimensions."""
    ndim = 0
    while isinstance(type_, list):
        type_, ndim = type_[0], ndim + 1
    return isinstance(type_, Declared) and isinstance(value, np.ndarray) and value.ndim == ndim


def _arrays(arrays: list[Any], dtype: np.dtype[Any]) -> pa.Array:
    nested = pa.array(np.concatenate(arrays, axis=None, dtype=dtype, casting="unsafe"))
    shapes = np.array([array.shape for array in arrays], np.int64)
    for axis in reversed(range(shapes.shape[1])):
        nested = _lists(shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1)), nested)
    return nested


def _lists(lengths: Any, items: pa.Array) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(np.append(0, np.cumsum(lengths)), pa.int32()), items)


def _spelled(values: list[Any]) -> list[Any]:
    return [value.text if isinstance(value, Digits) else value for value in values]


def _declared(values: list[Any], type_: Declared) -> pa.Array:
    values = list(map(_as_list, values))
    if pa.types.is_string(type_.arrow) or pa.types.is_large_string(type_.arrow):
        values = [str(v) if isinstance(v, int | float) else v for v in _spelled(values)]
    if type_.class_names:
        numbers = {name: number for number, name in enumerate(type_.class_names)}
        values = [numbers.get(value, value) for value in values]
        if any(isinstance(v, int) and not -1 <= v < len(type_.class_names) for v in values):
            raise ValueError("there is no class of that number")
    if len(set(map(type, values)) - {type(None)}) > 1:
        return pa.concat_arrays([pa.array([value]).cast(type_.arrow) for value in values])
    array = pa.array(values)
    converted = array.cast(type_.arrow)
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    if type_.arrow == pa.bool_() and is_number and converted.cast(array.type) != array:
        raise ValueError("only 0 and 1 are truth values")
    return converted


# Rows in another order, without the copy of all chunks that Arrow's `take` begins with

# Rows of this size are sliced, since `take` would move the numbers of an array one by one.
SMALLEST_SLICED_ROW = 16 << 10
LARGEST_JOINED = 1 << 30


def take_each(table: pa.Table, groups: Iterable[Ints]) -> Iterator[pa.Table]:
    """`table.take(rows)` for each group of rows. No result keeps `table` alive."""
    if table.nbytes < min(SMALLEST_SLICED_ROW * len(table), LARGEST_JOINED):
        yield from map(table.combine_chunks().take, groups)
        return
    rows = table.to_batches(max_chunksize=1)
    for group in groups:
        yield pa.Table.from_batches([pa.concat_batches([rows[row] for row in group.tolist()])])


def take_scattered(column: pa.ChunkedArray, rows: Ints) -> pa.Array:
    """`column.take(rows)` as one array, for a few rows of a large column."""
    if not len(rows):
        return pa.nulls(0, column.type)
    chunks, order = column.chunks, rows.argsort()
    starts, ascending = np.cumsum([0, *map(len, chunks)]), rows[order]
    homes = starts.searchsorted(ascending, "right") - 1
    pieces = [
        chunks[homes[run.start]].take(ascending[run] - starts[homes[run.start]])
        for run in runs_of(homes)
    ]
    return pa.concat_arrays(pieces).take(order.argsort())
