"""Our nodes in a stream's chain. They leave media encoded, and keep no state of their own.

The steps of `datasets` work on decoded rows. They would decode what is then dropped, and fill a
later shuffle buffer with pixels.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Self

import datasets
import numpy as np
import pyarrow as pa

from ..._columns.encode import encode
from ..._columns.late import LATE, late_columns, merged, unpack, with_late
from ..._columns.types import JSON, holds
from ..._tar.buffers import Ints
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
    map_leaves,
    padded,
    recast,
    unpadded,
)
from ..features.media import OurMedia
from ..features.schemas import array_ndim, declared_schema
from ..rows.decoding import Decoder, Skipped
from ..rows.late import declared_rows, declared_table
from ..rows.values import (
    Row,
    differs_by_context,
    holds_media,
    one_array,
    python_values,
    without_context,
)
from .inlet import adopted, inlets_of, late_names, merger


class Link(internals.Node):
    """A node above one other, to which it leaves shuffling and sharding."""

    def __init__(self, ex_iterable: Any) -> None:
        super().__init__()
        self.ex_iterable = ex_iterable

    @property
    def num_shards(self) -> Any:
        return self.ex_iterable.num_shards

    def shuffle_data_sources(self, *arguments: Any, **keywords: Any) -> Self:
        return self._over(self.ex_iterable.shuffle_data_sources(*arguments, **keywords))

    def shard_data_sources(self, *arguments: Any, **keywords: Any) -> Self:
        return self._over(self.ex_iterable.shard_data_sources(*arguments, **keywords))

    def reshard_data_sources(self, *arguments: Any, **keywords: Any) -> Self:
        return self._over(self.ex_iterable.reshard_data_sources(*arguments, **keywords))

    def _over(self, ex_iterable: Any) -> Self:
        link = copy.copy(self)
        link.ex_iterable, link._state_dict = ex_iterable, None
        return link


class Step(Link):
    """Works on each table by itself, or on each row where the chain below has no tables."""

    def apply(self, table: pa.Table) -> tuple[pa.Table, Ints | None]:
        """The new table, and which rows of the old one it has. None stands for all."""
        raise NotImplementedError

    @property
    def iter_arrow(self) -> Any:
        return self.ex_iterable.iter_arrow and self._iter_arrow

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        return ((key, self.apply(table)[0]) for key, table in self.ex_iterable.iter_arrow())

    def _init_state_dict(self) -> Any:
        self._state_dict = self.ex_iterable._init_state_dict()
        return self._state_dict


class Rename(Step):
    """Keeps the columns in `names`, under their new names, and late fields that are not `old`."""

    def __init__(self, ex_iterable: Any, names: dict[str, str], old: Collection[str]) -> None:
        super().__init__(ex_iterable)
        self.names, self._removed = names, set(old).difference(names)

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        for key, row in self.ex_iterable:
            late = {LATE: self._late(row[LATE])} if LATE in row else {}
            yield key, {new: row.get(old) for old, new in self.names.items()} | late

    def apply(self, table: pa.Table) -> tuple[pa.Table, None]:
        kept = [name for name in self.names if name in table.column_names]
        renamed = table.select(kept).rename_columns([self.names[name] for name in kept])
        return with_late(renamed, self._late(late_columns(table))), None

    def _late(self, late: dict[str, Any]) -> dict[str, Any]:
        return {self.names.get(n, n): late[n] for n in late if n not in self._removed}


class WithoutLate(Step):
    """Leaves late values out with a warning, or stops at the first if the stream `is_stored`."""

    def __init__(self, ex_iterable: Any, features: datasets.Features, is_stored: bool) -> None:
        super().__init__(ex_iterable)
        self._features, self.is_stored = features, is_stored

    @property
    def is_typed(self) -> Any:
        return self.ex_iterable.is_typed

    @property
    def features(self) -> Any:
        return self.ex_iterable.features

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        return declared_rows(self.ex_iterable, self._features, late_names(self), self.is_stored)

    def apply(self, table: pa.Table) -> tuple[pa.Table, None]:
        return declared_table(table, self.is_stored), None


class ColumnFilter(Step):
    """Keeps the rows for whose values in the columns of `inputs` the function is true."""

    def __init__(
        self, ex_iterable: Any, function: Callable[..., Any], inputs: datasets.Features
    ) -> None:
        super().__init__(ex_iterable)
        self._function, self._inputs, self._schema = function, inputs, inputs.arrow_schema

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        for key, row in self.ex_iterable:
            if self._function(*(cast_value(row.get(n), f) for n, f in self._inputs.items())):
                yield key, row

    def apply(self, table: pa.Table) -> tuple[pa.Table, Ints]:
        given = cast_table(table, self._inputs, self._schema, for_rows=True)
        late, columns = late_columns(table), []
        for name, feature in self._inputs.items():
            columns.append(python_values(one_array(given[name]), feature))
            if name in late:
                parts = (data and unpack(data) for data in late[name].to_pylist())
                columns[-1] = list(map(merged, columns[-1], parts))
        mask = np.fromiter(map(bool, map(self._function, *columns)), bool, len(table))
        return table.filter(mask), np.flatnonzero(mask)


class Fold(Step):
    """Makes each table one row of lists. Stock's `batch` would lose its media's context."""

    def __init__(self, ex_iterable: Any, features: datasets.Features) -> None:
        super().__init__(ex_iterable)
        self._features, self._schema = features, features.arrow_schema

    def apply(self, table: pa.Table) -> tuple[pa.Table, Ints]:
        table = cast_table(declared_table(table), self._features, self._schema)
        offsets = pa.array([0, len(table)], pa.int32())
        columns = [pa.ListArray.from_arrays(offsets, one_array(c)) for c in table.columns]
        return pa.table(columns, table.column_names), np.array([len(table) - 1])


class Cast(Step):
    """Casts some columns of rows that `datasets` takes as cast already, or has no features for."""

    def __init__(self, ex_iterable: Any, columns: Any, features: Any, tokens: Tokens) -> None:
        super().__init__(ex_iterable)
        self._columns, self._features, self._tokens = datasets.Features(columns), features, tokens

    @property
    def is_typed(self) -> bool:
        return self._features is not None

    @property
    def features(self) -> Any:
        return self._features

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        return cast_rows(self.ex_iterable, adopted(self._columns, self), self._tokens)

    def apply(self, table: pa.Table) -> tuple[pa.Table, None]:
        cast = cast_table(table, self._columns, self._columns.arrow_schema)
        columns = {
            name: (cast if name in self._columns else table)[name] for name in table.column_names
        }
        return pa.table(columns), None


def with_casts(chain: Any, features: datasets.Features | None, tokens: Tokens) -> Any:
    """After a `filter` or a `map` with features, `datasets` changes features but not rows."""
    if not (features and chain.is_typed and chain.features) or chain.iter_arrow:
        return chain
    changed = {name: f for name, f in features.items() if f != chain.features.get(name, f)}
    return Cast(chain, changed, features, tokens) if changed else chain


class Align(Step):
    """Brings one of several datasets that are concatenated or interleaved to their common features.

    `datasets` does so only at the end of the chain, and judges all rows by the first dataset's.
    """

    def __init__(
        self, ex_iterable: Any, combined: Any, features: datasets.Features, tokens: Tokens
    ) -> None:
        super().__init__(ex_iterable)
        self.common, self._tokens = adopted(features, ex_iterable), tokens
        self._in_tables, self._schema = self.common, self.common.arrow_schema
        self._pads = not kind_of(combined).startswith("Horizontally")
        # `datasets` asks the first node for the features of all, and a shuffle may put any first.
        self._is_typed, self._typed_by = combined.is_typed, combined.features
        # If the first dataset's rows are decoded, `datasets` decodes those of no other.
        self._decodes = combined.is_typed and not all(n.is_typed for n in combined.ex_iterables)
        # A worker's share may lack the one dataset that has no tables. Stock would then interleave
        # whole tables in place of rows, and pass over our decoding.
        needs_rows = self._decodes or "Cycling" in kind_of(combined)
        self._hides_tables = needs_rows and not combined.iter_arrow

    @property
    def iter_arrow(self) -> Any:
        return None if self._hides_tables else super().iter_arrow

    @property
    def is_typed(self) -> Any:
        return self._is_typed

    @property
    def features(self) -> Any:
        return self._typed_by

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        rows: Iterator[tuple[Any, Row]] = iter(self.ex_iterable)
        blank = dict.fromkeys(self.common if self._decodes and self._pads else ())
        if self.ex_iterable.is_typed:
            return ((key, blank | row) for key, row in rows)
        if not any(inlets_of(self)):
            rows = self._with_json_parsed(rows)
        if not self._decodes:
            return rows
        names = *self.common, LATE
        texts = {n: f for n, f in self.common.items() if f != self._in_tables[n]}
        rows = (
            (key, blank | {n: padded(row[n], texts.get(n)) for n in names if n in row})
            for key, row in rows
        )
        rows = cast_rows(rows, self.common, self._tokens, is_finished)
        return merger(self.common, self).rows(rows)

    def _with_json_parsed(self, rows: Iterator[tuple[Any, Row]]) -> Iterator[tuple[Any, Row]]:
        """Another builder's rows may hold JSON as text, which stock's feature tells from a str."""
        stock = {
            name: map_leaves(feature, lambda f: datasets.Json() if _is_json(f) else None)
            for name, feature in self.common.items()
            if any(map(_is_json, leaves(feature)))
        }
        return cast_rows(rows, stock, None)

    def apply(self, table: pa.Table) -> tuple[pa.Table, None]:
        present = set(table.column_names)
        schema = pa.schema(field for field in self._schema if self._pads or field.name in present)
        return cast_table(table, self._in_tables, schema), None

    def with_text(self, names: list[str]) -> Self:
        """A copy whose tables have these columns as JSON text."""
        twin = copy.copy(self)
        twin._in_tables = datasets.Features(self._in_tables | dict.fromkeys(names, Json()))
        twin._schema = twin._in_tables.arrow_schema
        return twin


def aligned(chain: Any, features: datasets.Features, tokens: Tokens) -> Any:
    """A chain that ends by combining datasets, with an `Align` above each of them."""

    def align(node: Any) -> Any:
        if kind_of(node) == "RebatchedArrowExamplesIterable":  # Interleaving needs these on top.
            return recast(node, type(node), ex_iterable=align(node.ex_iterable))
        return node if isinstance(node, Align) else Align(node, chain, features, tokens)

    return recast(chain, type(chain), ex_iterables=list(map(align, chain.ex_iterables)))


def kind_of(node: Any) -> str:
    return type(node).__name__


def _is_json(feature: Any) -> bool:
    return isinstance(feature, datasets.Json) and feature.decode


Rows = Iterable[tuple[Any, Row]]
"""As the nodes of a stream hand them to each other: each with a key of no meaning."""


def cast_table(
    table: pa.Table, features: datasets.Features, schema: pa.Schema, for_rows: bool = False
) -> pa.Table:
    """`schema` is that of `features`, which is slow to compute. Contexts and late values stay.

    `for_rows`, JSON that is read as text stays so too, since `python_values` gives it its shape.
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
