"""A table's rows as Python values or tensors. Media are decoded just ahead of the row in use."""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import datasets
import pyarrow as pa

from ..._errors import WebDatasetError
from ..features.media import OurMedia, TaggedValue
from .decoding import Demand, Tokens, decode_all, decode_in_order, name_sample, pace_for
from .tensors import Tensors
from .values import DecodeAll, Row, as_dicts, needs_decoding, one_array, python_values

ROWS_AT_ONCE = 1024
BYTES_AT_ONCE = 8 << 20


class Skipped(NamedTuple):
    """Stands for a row that is left out because its media are corrupt."""

    refills: bool
    """Whether another row is repeated in its place, so that ranks stay equal."""

    @staticmethod
    def of(value: Any) -> "Skipped":
        return Skipped(isinstance(value, TaggedValue) and value.stream["refills"])


class RowMaker:
    def __init__(
        self, features: datasets.Features | None, tensors: Tensors | None, tokens: Tokens
    ) -> None:
        self._features, self._tensors, self._tokens = features, tensors, tokens
        self._media = {name: f for name, f in (features or {}).items() if needs_decoding(f)}
        origins = (f.origin for f in self._media.values() if isinstance(f, OurMedia))
        self._origin = next(origins, OurMedia.origin)
        self._demands = {name: Demand() for name in self._media}

    def rows(self, table: pa.Table) -> Generator[Row | Skipped, None, None]:
        by_size = len(table) * BYTES_AT_ONCE // (table.nbytes + 1) if len(table) > 64 else 64
        count = max(1, min(ROWS_AT_ONCE, by_size))
        for start in range(0, len(table), count):
            rows = self._encoded(table.slice(start, count))
            if self._media:
                yield from self._decoded(rows)
            else:
                yield from map(self._tensors.value, rows) if self._tensors else rows

    def _encoded(self, table: pa.Table) -> list[Row]:
        types: dict[str, Any] = self._features or dict.fromkeys(table.column_names)
        decode: DecodeAll = partial(decode_all, tokens=self._tokens)
        decode = self._tensors.decode_all if self._tensors else decode
        columns = [
            python_values(one_array(table[name]), f, None if name in self._media else decode)
            for name, f in types.items()
        ]
        return as_dicts(list(types), columns, len(table))

    def _decoded(self, rows: list[Row]) -> Generator[Row | Skipped, None, None]:
        pace = pace_for([rows[0][name] for name in self._media], self._origin)
        with closing(decode_in_order(self._decode, rows, pace)) as decoded:
            for row in decoded:
                if isinstance(row, Skipped):
                    yield row
                    continue
                media = [(demand, row[name]) for name, demand in self._demands.items()]
                yield self._tensors.value(row) if self._tensors else row
                for demand, value in media:
                    demand.note(value)

    def _decode(self, encoded: Row) -> Row | Skipped:
        row = dict(encoded)  # A copy, so that its pixels go when its user lets go of it.
        for name, feature in self._media.items():
            if (value := row[name]) is None:
                continue
            try:
                if self._tensors:
                    value = self._tensors.decode(value, feature)
                else:
                    value = feature.decode_example(value, token_per_repo_id=self._tokens)
            except WebDatasetError as error:
                name_sample(error, row)
                raise
            if value is None and isinstance(feature, OurMedia) and feature.skips(row[name]):
                return Skipped.of(row[name])
            row[name] = self._demands[name].meet(value)
        return row
