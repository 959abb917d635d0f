"""Our features, from our column types or from those of a user, a card or saved data."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._columns.bulk import label_column
from ..._columns.codecs import NOT_MEDIA_SUFFIXES
from ..._columns.encode import MISFITS
from ..._columns.selection import Selection
from ..._columns.types import (
    BOOL,
    BYTES,
    FLOAT,
    INT,
    JSON,
    LABEL,
    MEDIA_STORAGE,
    NULL,
    STRING,
    Array,
    Declared,
    Leaf,
    Media,
    Parsed,
    Schema,
    Type,
    Undecoded,
    arrow_type,
    join_schemas,
    needed_lengths,
)
from ..._errors import SchemaError
from ..._plan.plan import Plan
from ..._tar.keys import KEY, URL
from .. import internals
from .base import LISTS, Json, LikeParent, Origin, Ours, Value, leaves, map_leaves, recast
from .media import MEDIA, Audio, OurMedia

_FAMILIES = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_timestamp,
    pa.types.is_duration,
    (pa.string(), pa.large_string()).__contains__,
    (pa.binary(), pa.large_binary()).__contains__,
)


def features_of(
    schema: Schema, card: Mapping[str, Any] | None = None, is_exact: bool = False
) -> datasets.Features:
    """A card's own feature, such as a ClassLabel, is kept where it stores the same values.

    A card that `is_exact` has seen every value, so its narrower types, such as int8, are kept too.
    """
    return datasets.Features(
        (name, _with_given(_feature(type_), type_, (card or {}).get(name), is_exact))
        for name, type_ in {**schema, KEY: STRING, URL: STRING}.items()
    )


def declared_schema(features: datasets.Features) -> Schema:
    return {name: _declared(features[name]) for name in features if name not in (KEY, URL)}


def with_array_marks(features: datasets.Features, selection: Selection) -> datasets.Features:
    """Marks the declared lists that hold arrays, so that a stream hands them out as such."""
    marked = copy.deepcopy(features)
    for name in selection.feeds or ():
        depth = selection.codecs.of(selection.feed(name).fields[0]).arrays_from
        if depth is not None:
            _mark_arrays(marked[name], depth + bool(selection.feed(name).pattern))
    return marked


def seeded(card: datasets.Features | None, schema: Schema, plan: Plan) -> Schema:
    """The inferred schema, widened by what a card knows. A card cannot narrow or retype it."""
    seeds: Schema = {}
    selection, codecs = plan.selection, plan.selection.codecs
    for name, feature in (card or {}).items():
        (field, *_), lifts, pattern = selection.feed(name)
        is_selected = selection.feeds is None or name in selection.feeds
        if name in (KEY, URL) or not is_selected or lifts or pattern:
            continue
        if name not in schema and plan.naming[:2] != ("first_dot", True):
            continue  # The card may name its fields by other rules.
        codec, on_card = codecs.of(field), _declared(feature)
        if codecs.chosen(field):
            seeds[name] = codec.type
        elif codecs.may_stay_bytes(field) and on_card == Declared(pa.binary()):
            seeds[name] = Undecoded()
        elif codec.type == BYTES and isinstance(on_card, Media):
            is_media = field.lower().rpartition(".")[2] not in NOT_MEDIA_SUFFIXES
            seeds[name] = on_card if is_media and on_card.kind in MEDIA else BYTES
            schema = {**schema, name: seeds[name]}
        elif codec.type == STRING:
            seeds[name] = _parsed(on_card) or STRING
        else:
            found = schema.get(name, NULL)
            seeds[name] = (
                _seed(on_card, found, codec.arrays_from) if codec.type == NULL else codec.type
            )
            if seeds[name] == STRING and codec.decode_column is label_column:
                seeds[name] = LABEL
    joined = join_schemas(seeds, schema)
    return joined if selection.feeds is None else {name: joined[name] for name in schema}


def with_stored_shapes(features: datasets.Features, schema: Schema) -> datasets.Features:
    """In a cache, only a feature with a shape can tell that an empty list was of (0, 4)."""
    shaped = {}
    for name, lengths in needed_lengths(schema).items():
        if all(lengths) and (cls := getattr(datasets, f"Array{1 + len(lengths)}D", None)):
            shaped[name] = cls((None, *lengths), next(leaves(features[name])).dtype)
    return datasets.Features(features | shaped)


def without_empty_objects(schema: Schema) -> Schema:
    """Parquet has no struct without fields, so `{}` is stored there as JSON."""

    def storable(type_: Type) -> Type:
        if isinstance(type_, dict):
            return {key: storable(item) for key, item in type_.items()} or JSON
        return [storable(type_[0])] if isinstance(type_, list) else type_

    return join_schemas(schema, {name: storable(type_) for name, type_ in schema.items()})


def conformed(table: pa.Table, features: datasets.Features, schema: pa.Schema) -> pa.Table:
    """The reader's table under the features' own schema, whose lists may have fixed lengths."""
    columns = []
    for name, feature in features.items():
        column = table[name]
        if column.type != schema.field(name).type:
            try:
                _check_shape(column, getattr(feature, "shape", ()))
                column = internals.cast_array_to_feature(column, feature)
            except MISFITS as error:
                raise SchemaError(
                    f"a value in the samples from this key on does not fit {name!r}: {error}",
                    "Give the column a wider type in `features`",
                    key=table[KEY][0].as_py(),
                ).in_shard(table[URL][0].as_py()) from None
        columns.append(column)
    return pa.Table.from_arrays(columns, schema=schema)


def array_ndim(feature: Any) -> int:
    """The number of axes, if the feature is one array. Otherwise 0."""
    if isinstance(feature, internals.ArrayXD):
        return len(feature.shape)
    depth = 0
    while isinstance(feature, LISTS):
        feature, depth = feature.feature, depth + 1
    return depth if getattr(feature, "ndim", 0) == depth else 0


def _with_given(found: Any, type_: Type, given: Any, is_exact: bool) -> Any:
    """The feature that was `found` for a type, with each part of `given` that holds its values."""
    if given is None:
        return found
    if isinstance(type_, dict) and isinstance(given, dict):
        return {k: _with_given(found[k], type_[k], given.get(k), is_exact) for k in type_}
    if isinstance(found, LISTS) and isinstance(given, LISTS):
        item = type_[0] if isinstance(type_, list) else type_
        feature = _with_given(found.feature, item, given.feature, is_exact)
        return replace(given if is_exact else found, feature=feature)
    stored, wanted = internals.get_nested_type(found), internals.get_nested_type(given)
    if is_exact and isinstance(given, internals.ArrayXD):
        return given if wanted.storage_dtype == stored else found
    if any(getattr(leaf, "ndim", 0) for leaf in leaves(found)):
        return found  # Only our own feature knows that these lists are an array.
    return given if stored == wanted or (is_exact and _are_akin(stored, wanted)) else found


def _are_akin(first: pa.DataType, second: pa.DataType) -> bool:
    """Whether two types differ at most in their width or their unit."""
    return first == second or any(test(first) and test(second) for test in _FAMILIES)


def _feature(type_: Type) -> Any:
    if isinstance(type_, dict):
        return {key: _feature(item) for key, item in type_.items()}
    if isinstance(type_, list):
        return datasets.List(_feature(type_[0]))
    if isinstance(type_, Media):
        return MEDIA[type_.kind]()
    if type_ in (NULL, JSON):
        return Json()
    element = Array(type_.dtype, 0) if isinstance(type_, Array) else type_
    plain = datasets.Features.from_arrow_schema(pa.schema({"value": arrow_type(element)}))
    feature = Value(plain["value"].dtype)
    if isinstance(type_, Array):
        feature.ndim, feature.lengths = type_.ndim, type_.lengths
    for _ in range(feature.ndim):
        feature = datasets.List(feature)
    return feature


def _declared(feature: Any) -> Type:
    if isinstance(feature, dict):
        return {key: _declared(item) for key, item in feature.items()}
    if isinstance(feature, LISTS):
        return [_declared(feature.feature)]
    if isinstance(feature, internals.ArrayXD):
        type_: Type = Declared(datasets.Value(feature.dtype).pa_type)
        for _ in feature.shape:
            type_ = [type_]
        return type_
    if isinstance(feature, datasets.Json):
        return JSON
    arrow = internals.get_nested_type(feature)
    if arrow == MEDIA_STORAGE:
        return Media(feature._type.lower())
    if pa.types.is_struct(arrow):
        return _declared(dict(datasets.Features.from_arrow_schema(pa.schema(arrow))))
    return Declared(arrow, tuple(getattr(feature, "names", ())))


def _seed(declared: Type, found: Type, arrays_from: int | None) -> Type:
    """A card does not tell arrays from lists and numbers. What was `found` does, or the codec."""
    if isinstance(declared, dict):
        seen = found if isinstance(found, dict) else {}
        return {k: _seed(item, seen.get(k, NULL), arrays_from) for k, item in declared.items()}
    element: Type = declared
    ndim = 0
    while isinstance(element, list):
        element, ndim = element[0], ndim + 1
    is_array = isinstance(found, Array) or (found == NULL and arrays_from == 0)
    if is_array and isinstance(element, Declared) and is_number(element.arrow):
        dtype = np.dtype(element.arrow.to_pandas_dtype())
        return Array(dtype, ndim) if ndim or found != NULL else NULL
    if is_array and ndim and _parsed(element):
        return NULL
    if isinstance(declared, list):
        seen_item = found[0] if isinstance(found, list) else NULL
        return [_seed(declared[0], seen_item, arrays_from and arrays_from - 1)]
    if found in (NULL, STRING) and (parsed := _parsed(declared)):
        return parsed
    if isinstance(declared, Media) and found == NULL:
        return {"bytes": BYTES, "path": STRING}
    if not isinstance(declared, Declared):
        return JSON if declared == JSON else NULL
    arrow = declared.arrow
    if pa.types.is_integer(arrow) or pa.types.is_floating(arrow):
        return INT if pa.types.is_integer(arrow) else FLOAT
    known: list[Leaf] = [BOOL, STRING, BYTES]
    return next((leaf for leaf in known if _are_akin(leaf.arrow, arrow)), NULL)


def _parsed(declared: Type) -> Parsed | None:
    """No suffix stands for these types, so `datasets` too takes a card's word for them."""
    tests = pa.types.is_timestamp, pa.types.is_date, pa.types.is_duration, pa.types.is_decimal
    if isinstance(declared, Declared) and any(test(declared.arrow) for test in tests):
        return Parsed(declared.arrow)
    return None


def _mark_arrays(feature: Any, depth: int) -> None:
    if isinstance(feature, dict):
        for item in feature.values():
            _mark_arrays(item, depth)
        return
    ndim = -depth
    while isinstance(feature, LISTS):
        feature, ndim = feature.feature, ndim + 1
    if isinstance(feature, Value) and is_number(feature.pa_type):
        feature.ndim = max(0, ndim)


def is_number(arrow: pa.DataType) -> bool:
    return bool(pa.types.is_integer(arrow) or pa.types.is_floating(arrow) or arrow == pa.bool_())


def _check_shape(column: pa.ChunkedArray, shape: tuple[int | None, ...]) -> None:
    """`datasets` would pour an array of another shape into the declared one."""
    for length in shape:
        if (
            length is not None
            and pc.any(pc.not_equal(pc.list_value_length(column), length)).as_py()
        ):
            raise ValueError(f"its shape is not {shape}")
        column = pc.list_flatten(column)


class ExportedJson(LikeParent, datasets.Json):
    """Reads exactly. It writes as its parent does, and is pickled as its parent."""

    decode_example = Json.decode_example

    def __deepcopy__(self, _: object) -> Any:
        return recast(self, ExportedJson)

    def __reduce__(self) -> tuple[Any, ...]:
        return datasets.Json, (self.decode, self.id)


class ExportedAudio(Audio):
    """Reads sound where stock's feature would ask for torchcodec."""


_OURS: list[type[Any]] = [Value, Json, *MEDIA.values()]


_SUBCLASSES = {cls.__bases__[-1]: cls for cls in _OURS}


_SUBCLASSES |= {ExportedJson: Json, ExportedAudio: Audio}


def adopt(features: Any, origin: Origin | None = None) -> Any:
    """A copy in our classes. Features that are ours keep their origin unless one is given."""

    def adopted(feature: Any) -> Any:
        cls = _SUBCLASSES.get(type(feature), type(feature) if isinstance(feature, Ours) else None)
        return recast(feature, cls, **({"origin": origin} if origin else {})) if cls else feature

    return map_leaves(features, adopted)


def origin_of(feature: Any) -> Origin | None:
    """None unless one of these features is ours."""
    ours = (f for f in leaves(feature) if isinstance(f, Ours) and type(f) is not ExportedAudio)
    return next((f.origin for f in ours), None)


def has_keywords(feature: Any) -> bool:
    return any(isinstance(leaf, OurMedia) and leaf.keywords for leaf in leaves(feature))


def columns_with_keywords(features: datasets.Features | None) -> dict[str, Any]:
    return {name: feature for name, feature in (features or {}).items() if has_keywords(feature)}


def with_keywords(features: datasets.Features, columns: dict[str, Any]) -> datasets.Features:
    """Features that were rebuilt from a schema, with the keywords that these columns had."""

    def plain(leaf: Any) -> Any:
        return recast(leaf, type(leaf), keywords=None) if isinstance(leaf, OurMedia) else leaf

    return datasets.Features(
        (name, columns[name] if name in columns and map_leaves(columns[name], plain) == f else f)
        for name, f in features.items()
    )


def as_export(features: datasets.Features) -> datasets.Features:
    """Features that read our Parquet exports, and are harmless on another builder's dataset."""
    classes: dict[type, type] = {datasets.Json: ExportedJson}
    if not datasets.config.TORCHCODEC_AVAILABLE:
        classes[datasets.Audio] = ExportedAudio
    return map_leaves(features, lambda f: recast(f, classes[type(f)]) if type(f) in classes else f)
