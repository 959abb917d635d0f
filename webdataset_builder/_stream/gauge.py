"""What `bucket_by` sorts rows by. Media are measured by their headers, and never decoded."""

import json
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .._columns.selection import array_at, paths_in, splits_of, value_at
from .._columns.types import Media
from .._index.references import embedded
from .._media import files
from .._plan.plan import Plan
from .._tar.buffers import Ints

Floats: TypeAlias = NDArray[np.float64]


class Gauge:
    def __init__(self, plan: Plan) -> None:
        """Raises unless `bucket_by` names a column, or a value inside one."""
        self._name, schema = plan.order.bucket_by or "", plan.schema
        self._column, self._path = next(
            (split for split in splits_of(self._name) if split[0] in schema), ("", ())
        )
        offered = [path for name, type_ in schema.items() for path in paths_in(name, type_)]
        if not self._column:
            raise ValueError(
                f"bucket_by={self._name!r} names no column, nor a value in one. Choose among "
                f"{offered[:50]}, or add it to `columns`."
            )
        self._type = schema[self._column]
        pictures = ((name, schema[name]) for name in (self._column, *schema))
        self._picture = next(
            ((n, t.kind) for n, t in pictures if isinstance(t, Media) and t.kind != "audio"), None
        )

    def measures(self, table: pa.Table) -> Floats:
        """NaN where a row has none."""
        array = table[self._column].combine_chunks()
        if isinstance(self._type, Media):
            values = [data and files.measure(self._type.kind, data) for data in _bytes(array)]
            return np.array([value or None for value in values], np.float64)
        found = array_at(array, self._type, self._path)
        array, path = (found[0], ()) if found else (array, self._path)
        if not path and (pa.types.is_list(array.type) or pa.types.is_large_list(array.type)):
            return np.array(pc.list_value_length(array).to_pylist(), np.float64)
        values = array.to_pylist()
        if array.type == pa.json_():
            values = [text and json.loads(text) for text in values]
        return np.array([_size(value_at(value, path)) for value in values], np.float64)

    def known(self, measures: Floats) -> Floats:
        """The measures of a window, in which a row without one counts as 0."""
        is_sample = len(measures) > 16 and not isinstance(self._type, Media)
        if is_sample and np.isnan(measures).all():
            raise ValueError(
                f"bucket_by={self._name!r} leads to no number, text, list or media in any of "
                f"{len(measures)} rows. Name a value that they have."
            )
        return np.nan_to_num(measures)

    def aspect(self, table: pa.Table, batch: Ints) -> float:
        """The aspect of the picture in the middle of a batch, or of the next readable one."""
        if self._picture:
            name, kind = self._picture
            for row in np.roll(batch, -(len(batch) // 2)):
                (data,) = _bytes(table[name].slice(row, 1).combine_chunks())
                if aspect := data and files.aspect(kind, data):
                    return aspect
        return 1.0


def _bytes(media: pa.StructArray) -> list[bytes | None]:
    data: list[bytes | None] = pc.struct_field(embedded(media), "bytes").to_pylist()
    return data


def _size(value: Any) -> Any:
    if isinstance(value, str | bytes | list):
        return len(value)
    return value if isinstance(value, Real) else None
