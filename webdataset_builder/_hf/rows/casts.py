"""Casts of a stream's tables and rows, which leave media encoded and arrays whole."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ..._columns.encode import encode
from ..._columns.late import late_columns, with_late
from ..._columns.types import JSON, holds
from .. import internals
from ..features.base import (
    LISTS,
    Json,
    JsonText,
    Padded,
    Tokens,
    holds_json,
    is_json_structure,
    leaves,
    unpadded,
)
from ..features.media import OurMedia
from ..features.schemas import array_ndim, declared_schema
from .decoding import Decoder, Skipped
from .values import (
    Row,
    differs_by_context,
    holds_media,
    python_values,
    without_context,
)

Rows = Iterable[tuple[Any, Row]]
"""As the nodes of a stream hand them to each other: each with a key of no meaning."""


def cast_table(
    table: pa.Table, features: datasets.Features, schema: pa.Schema, for_rows: bool = False
) -> pa.Table:
    """`schema` is that of `features`, which is slow to compute. Contexts and late values stay.

    With `for_rows`, JSON that was read as text stays text, since `python_values` shapes it.
    """
    if table.schema == schema:
        return table
    columns, present = [], set(table.column_names)
    for field in schema:
        column = table[field.name] if field.name in present else pa.nulls(len(table), field.type)
        is_text = for_rows and column.type == pa.json_() and is_json_structure(features[field.name])
        if not (
            column.type == field.type or is_text or differs_by_context(column.type, field.type)
        ):
            chunks = without_context(table.select([field.name])).column(0).chunks
            column = pa.chunked_array(
                [cast_array(c, features[field.name]) for c in chunks], field.type
            )
        columns.append(column)
    cast = pa.Table.from_arrays(columns, schema.names, metadata=schema.metadata)
    return with_late(cast, late_columns(table))


def cast_array(array: pa.Array, feature: Any, is_inner: bool = False) -> pa.Array:
    """Stock casts a stream's Python values, which allows more than Arrow's cast does."""
    type_, mask = internals.get_nested_type(feature), array.is_null()
    if array.type == type_:
        return array
    if type_ == pa.json_() and pa.types.is_nested(array.type):
        found = datasets.Features.from_arrow_schema(pa.schema({"value": array.type}))
        return encode(python_values(array, found["value"]), JSON)
    if type_ == pa.json_() and is_inner:  # Only a whole column of strings may be JSON already.
        return encode(array.to_pylist(), JSON)
    if array.type == pa.json_() and isinstance(feature, (dict, *LISTS)):
        values, declared = python_values(array, Json()), declared_schema({"": feature})[""]
        if not all(holds(declared, value) for value in values):
            raise TypeError(f"Some of this JSON cannot be cast to {feature}")
        array = encode(values, declared)
    elif isinstance(feature, dict) and feature and pa.types.is_struct(array.type):
        found = dict(zip(array.type.names, array.flatten(), strict=True))
        children = [
            cast_array(found.get(key, pa.nulls(len(array))), feature[key], True) for key in feature
        ]
        return pa.StructArray.from_arrays(children, list(feature), mask=mask)
    elif isinstance(feature, LISTS) and pa.types.is_list(array.type):
        array = pa.concat_arrays([array])  # Arrow takes a mask only with offsets that start at 0.
        array = pa.ListArray.from_arrays(
            array.offsets, cast_array(array.values, feature.feature, True), mask=mask
        )
    elif isinstance(feature, datasets.Value) and _is_python_cast(array.type, type_):
        return pa.array(
            [internals.encode_nested_example(feature, v) for v in array.to_pylist()], type_
        )
    return internals.cast_array_to_feature(array, feature)


def _is_python_cast(found: pa.DataType, wanted: pa.DataType) -> bool:
    """Whether `str`, `int` or `bool` converts these values, and Arrow would do it otherwise."""
    if pa.types.is_integer(wanted):
        return bool(pa.types.is_floating(found))
    is_text_or_flag = wanted in (pa.string(), pa.large_string(), pa.bool_())
    return is_text_or_flag and (
        found == pa.bool_() or pa.types.is_floating(found) or pa.types.is_nested(found)
    )


def cast_rows(
    rows: Rows, features: Any, tokens: Tokens, keeps: Callable[[Any, Any], bool] | None = None
) -> Iterator[tuple[Any, Row]]:
    """The rows with those of their columns cast that `features` has."""

    def cast(row: Row) -> Row:
        return row | {n: cast_value(row[n], f) for n, f in features.items() if n in row}

    return _decoded(((key, cast(row)) for key, row in rows), Decoder(features, tokens, None, keeps))


def converted_rows(rows: Rows, features: Any) -> Rows:
    """`datasets` casts nothing that a `map` with features makes, not even to a rate or a mode."""
    converting = {
        name: feature
        for name, feature in (features or {}).items()
        if any(isinstance(leaf, OurMedia) and leaf.converts for leaf in leaves(feature))
    }
    return _decoded(rows, Decoder(converting, keeps=is_finished)) if converting else rows


def is_finished(value: Any, feature: Any) -> bool:
    """Whether a user's function has made an array of a value, or a sound at the right rate."""
    if isinstance(value, dict) and "array" in value and isinstance(feature, datasets.Audio):
        only_resamples = not (getattr(feature, "keywords", None) or feature.num_channels)
        return only_resamples and feature.sampling_rate == value.get("sampling_rate")
    return hasattr(value, "shape") and not hasattr(value, "decoded_from")


def _decoded(rows: Rows, decoder: Decoder) -> Iterator[tuple[Any, Row]]:
    """One row at a time, since the state of the nodes below follows what is taken from them."""
    last, owed = None, 0
    for key, given in rows:
        for row in decoder.kept_rows([given]) if decoder.media else [given]:
            if not isinstance(row, Skipped):
                last = dict(row)
                yield from ((key, dict(last)) for _ in range(owed))
                yield key, row
                owed = 0
            elif last and row.is_like_last and row.refills:
                yield key, dict(last)
            else:
                owed += row.refills
    yield from ((0, dict(last)) for _ in range(owed) if last)


def cast_value(value: Any, feature: Any) -> Any:
    """Media to decode are left to a `Decoder`, and arrays stay whole.

    `datasets` encodes and decodes every value anew, which blurs a JPEG and splits an array.
    """
    if isinstance(feature, OurMedia) and value is not None:
        return value if feature.decode else dict(feature.encoded(value))
    if isinstance(value, dict) and isinstance(feature, dict):
        items = {key: cast_value(value.get(key), feature[key]) for key in feature}
        return Padded.of(items, value.written) if isinstance(value, Padded) else items
    if isinstance(value, list) and isinstance(feature, LISTS):
        if not array_ndim(feature) and _goes_item_by_item(value, feature):
            return [cast_value(item, feature.feature) for item in value]
    elif hasattr(value, "shape") and isinstance(feature, LISTS) and holds_media(feature):
        return cast_value(list(value), feature)
    elif isinstance(value, np.ndarray) and value.ndim == array_ndim(feature) > 0:
        element = next(leaves(feature))
        if element.dtype == value.dtype.name:
            return value
    plain = internals.cast_to_python_objects(unpadded(value) if holds_json(feature) else value)
    encoded = internals.encode_nested_example(feature, plain, level=1)
    if internals.require_decoding(feature) and not holds_media(feature):
        return internals.decode_nested_example(feature, encoded)
    return str(encoded) if isinstance(encoded, JsonText) else encoded


def _goes_item_by_item(items: list[Any], feature: Any) -> bool:
    """Whether a list holds arrays, media or JSON. Plain values are faster cast all at once."""
    holds_arrays = bool(items) and isinstance(items[0], np.ndarray | dict)
    return holds_arrays or internals.require_decoding(feature, ignore_decode_attribute=True)
