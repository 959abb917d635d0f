"""A stream's tables and values under the features that it has now, as after `cast_column`."""

from typing import Any

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa

from . import host
from .schemas import LISTS, array_ndim


def cast_table(table: pa.Table, features: datasets.Features, schema: pa.Schema) -> pa.Table:
    """`schema` is that of `features`, which is slow to compute."""
    if table.schema == schema:
        return table
    columns = []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(len(table), field.type))
        elif table[field.name].type == field.type:
            columns.append(table[field.name])
        else:
            columns.append(host.cast_array_to_feature(table[field.name], features[field.name]))
    return pa.Table.from_arrays(columns, schema=schema)


def cast_value(value: Any, feature: Any) -> Any:
    """`datasets` encodes and decodes every value anew, which blurs a JPEG and splits an array."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: cast_value(value.get(key), feature[key]) for key in feature}
    if isinstance(value, list) and isinstance(feature, LISTS):
        if value and isinstance(value[0], np.ndarray) and not array_ndim(feature):
            return [cast_value(item, feature.feature) for item in value]
    elif isinstance(value, PIL.Image.Image) and isinstance(feature, datasets.Image):
        if feature.decode:
            return value if feature.mode in (None, value.mode) else value.convert(feature.mode)
    elif isinstance(value, np.ndarray) and value.ndim == array_ndim(feature) > 0:
        element = feature
        while isinstance(element, LISTS):
            element = element.feature
        if element.dtype == value.dtype.name:
            return value
    encoded = host.encode_nested_example(feature, host.cast_to_python_objects(value), level=1)
    return (
        host.decode_nested_example(feature, encoded) if host.require_decoding(feature) else encoded
    )
