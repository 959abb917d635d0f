"""A stream's tables and values under the features that it has now, as after `cast_column`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa

from ..._errors import WebDatasetError
from ..._media.image import in_mode
from .. import internals
from ..features.base import LISTS, JsonText
from ..features.media import Image, OurMedia, is_stored
from ..features.schemas import array_ndim
from .decoding import Tokens, name_sample
from .row_maker import Skipped
from .values import Row, differs_by_tags, without_context


def cast_table(table: pa.Table, features: datasets.Features, schema: pa.Schema) -> pa.Table:
    """`schema` is that of `features`, which is slow to compute. Media keep their tags."""
    if table.schema == schema:
        return table
    columns, present = [], set(table.column_names)
    for field in schema:
        column = table[field.name] if field.name in present else pa.nulls(len(table), field.type)
        if column.type != field.type and not differs_by_tags(column.type, field.type):
            chunks = without_context(table.select([field.name])).column(0).chunks
            column = pa.chunked_array([_cast(c, features[field.name]) for c in chunks], field.type)
        columns.append(column)
    return pa.Table.from_arrays(columns, schema.names, metadata=schema.metadata)


def _cast(array: pa.Array, feature: Any) -> pa.Array:
    """Stock casts a stream's Python values, which allows more than Arrow's cast does."""
    type_, mask = internals.get_nested_type(feature), array.is_null()
    if array.type == type_:
        return array
    if isinstance(feature, dict) and feature and pa.types.is_struct(array.type):
        found = dict(zip(array.type.names, array.flatten(), strict=True))
        children = [_cast(found.get(key, pa.nulls(len(array))), feature[key]) for key in feature]
        return pa.StructArray.from_arrays(children, list(feature), mask=mask)
    if isinstance(feature, LISTS) and pa.types.is_list(array.type):
        array = pa.concat_arrays([array])  # Arrow takes a mask only with offsets that start at 0.
        array = pa.ListArray.from_arrays(
            array.offsets, _cast(array.values, feature.feature), mask=mask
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
    rows: Iterable[tuple[Any, Row]],
    features: datasets.Features,
    tokens: Tokens,
    pads: bool = True,
    cast_one: Callable[[Any, Any, Tokens], Any] | None = None,
) -> Iterator[tuple[Any, Row]]:
    """Rows with their media decoded. One with a corrupt member is left out if its inlet skips."""
    last, cast_one = None, cast_one or cast_value
    for key, row in rows:
        names = features if pads else [name for name in features if name in row]
        try:
            cast = {name: cast_one(row.get(name), features[name], tokens) for name in names}
        except WebDatasetError as error:
            name_sample(error, row)
            raise
        corrupt = [row[n] for n in names if cast[n] is None and is_stored(row.get(n))]
        if not corrupt:
            last = dict(cast)
            yield key, cast
        elif last and Skipped.of(corrupt[0]).refills:
            yield key, dict(last)


def cast_value(value: Any, feature: Any, tokens: Tokens = None) -> Any:
    """`datasets` encodes and decodes every value anew, which blurs a JPEG and splits an array."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: cast_value(value.get(key), feature[key], tokens) for key in feature}
    if isinstance(feature, OurMedia) and is_stored(value):
        return feature.decode_example(value) if feature.decode else dict(value)
    if isinstance(value, list) and isinstance(feature, LISTS):
        if not array_ndim(feature) and _goes_item_by_item(value, feature):
            return [cast_value(item, feature.feature, tokens) for item in value]
    elif isinstance(value, PIL.Image.Image) and isinstance(feature, datasets.Image):
        if not feature.decode:
            return feature.encode_example(value)
        is_ours = isinstance(feature, Image)
        return feature.cast_image(value) if is_ours else in_mode(value, feature.mode)
    elif isinstance(value, np.ndarray) and value.ndim == array_ndim(feature) > 0:
        element = feature
        while isinstance(element, LISTS):
            element = element.feature
        if element.dtype == value.dtype.name:
            return value
    encoded = internals.encode_nested_example(
        feature, internals.cast_to_python_objects(value), level=1
    )
    if internals.require_decoding(feature):
        return internals.decode_nested_example(feature, encoded, tokens)
    return str(encoded) if isinstance(encoded, JsonText) else encoded


def _goes_item_by_item(items: list[Any], feature: Any) -> bool:
    """Whether a list holds arrays, media or JSON. Plain values are faster cast all at once."""
    holds_arrays = bool(items) and isinstance(items[0], np.ndarray | dict)
    return holds_arrays or internals.require_decoding(feature, ignore_decode_attribute=True)
