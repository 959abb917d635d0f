"""The types of columns, and the one rule that widens them.

Types form a lattice from NULL, which nothing is known of, up to JSON, which holds any value as
exact text. `join` gives the narrowest type that holds the values of two types unaltered. A list
type is written `[item]` and an object type `{key: type}`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

# An object whose keys keep growing past this number uses them as data, and stays JSON.
MOST_VARYING_KEYS = 256
# In one object, those of nested objects included. Each costs time in every table.
MOST_KEYS = 4096
# Arrow's file format stops at 64 levels.
DEEPEST_TYPE = 32
EXACT_IN_FLOAT = 2**53


@dataclass(frozen=True)
class Leaf:
    name: str
    arrow: pa.DataType


@dataclass(frozen=True)
class Undecoded(Leaf):
    """The members' own bytes, for a column whose suffix proved to be no guide to its content."""

    name: str = "bytes"
    arrow: pa.DataType = field(default_factory=pa.binary)
    reason: str = field(default="", compare=False)


@dataclass(frozen=True)
class Array:
    dtype: np.dtype[Any]
    ndim: int
    long: bool = False
    """Holds integers that a float would round."""
    lengths: tuple[int, ...] = ()
    """The length of each axis in which all arrays agree, and 0 for the others.

    An array of the shape (0, 4) is stored as an empty list, and gets its 4 back from here.
    """
    needs_lengths: bool = False
    """Holds such an array."""


@dataclass(frozen=True)
class Media:
    kind: str


@dataclass(frozen=True)
class Declared:
    """A type from the user's `features`. Values are converted to it, where that is safe."""

    arrow: pa.DataType
    class_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Parsed(Declared):
    """A card's timestamp, date or decimal, for members that spell it as text."""


Type: TypeAlias = "Leaf | Array | Media | Declared | list[Type] | dict[str, Type]"
Schema: TypeAlias = dict[str, Type]

NULL = Leaf("null", pa.json_())
BOOL = Leaf("bool", pa.bool_())
INT = Leaf("int", pa.int64())
LONG = Leaf("int beyond 2**53", pa.int64())
FLOAT = Leaf("float", pa.float64())
STRING = Leaf("string", pa.string())
LABEL = Leaf("word", pa.string())
BYTES = Leaf("bytes", pa.binary())
JSON = Leaf("JSON", pa.json_())

MEDIA_STORAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})

_WIDER = {(INT, LONG): LONG, (INT, FLOAT): FLOAT, (STRING, LABEL): LABEL}
# Among labels, JSON stands only for integers beyond 64 bits.
_WIDER |= {(number, LABEL): LABEL for number in (INT, LONG, JSON)}
# Only side tables have these, and they keep them as long as all their files agree.
_NARROW = dict.fromkeys((pa.float16(), pa.float32()), FLOAT)
_NARROW |= {
    pa.type_for_alias(f"{sign}int{bits}"): INT for sign in ("", "u") for bits in (8, 16, 32)
}
_SCALARS = {bool: BOOL, float: FLOAT, bytes: BYTES}


class Digits(int):
    """A label that is a number. It keeps its spelling, in case other labels are words."""

    text: str


class Word(str):
    """A label that is not a number."""


@dataclass(frozen=True)
class MediaFile:
    """A value of a `Media` type, on its way into a shard."""

    data: bytes
    kind: str
    suffix: str


@dataclass(frozen=True)
class Spelled:
    """A timestamp, date or decimal on its way into a shard, as text that a card will type."""

    text: str
    arrow: pa.DataType


def unlabelled(value: Any) -> Any:
    """A label as an ordinary value, for a column that holds more than labels."""
    if isinstance(value, Digits | Word):
        return int(value) if isinstance(value, Digits) else str(value)
    return value


def join(first: Type, second: Type) -> Type:
    if second in (first, NULL) or isinstance(first, Undecoded):
        return first
    if first == NULL or isinstance(second, Undecoded):
        return second
    for parsed, other in ((first, second), (second, first)):
        if isinstance(parsed, Parsed) and (other == STRING or arrow_type(other) == parsed.arrow):
            return parsed
    if isinstance(first, list) and isinstance(second, list):
        return list_of(join(first[0], second[0]))
    if isinstance(first, dict) and isinstance(second, dict):
        joined = join_schemas(first, second)
        are_data = _keys_are_data(len(joined), max(len(first), len(second)))
        return JSON if are_data else _object_of(joined)
    if isinstance(first, Array) and isinstance(second, Array):
        return _join_arrays(first, second)
    if isinstance(first, Leaf) and isinstance(second, Leaf):
        if first.arrow in _NARROW or second.arrow in _NARROW:
            return join(_NARROW.get(first.arrow, first), _NARROW.get(second.arrow, second))
        return _WIDER.get((first, second)) or _WIDER.get((second, first), JSON)
    return JSON


def join_schemas(first: Schema, second: Schema) -> Schema:
    return first | {name: join(first.get(name, NULL), type_) for name, type_ in second.items()}


def list_of(item: Type) -> Type:
    """`datasets` judges by one item whether a list of lists needs decoding, and can miss JSON."""
    return [JSON if isinstance(item, list) and JSON in leaves(item) else item]


def leaves(type_: Type) -> Iterator[Type]:
    if isinstance(type_, list | dict):
        for item in type_.values() if isinstance(type_, dict) else type_:
            yield from leaves(item)
    else:
        yield type_


def with_leaves(type_: Type, change: Callable[[Type], Type]) -> Type:
    if isinstance(type_, dict):
        return {key: with_leaves(item, change) for key, item in type_.items()}
    return [with_leaves(type_[0], change)] if isinstance(type_, list) else change(type_)


def is_media(type_: Type) -> bool:
    """Also true of a list of media."""
    return is_media(type_[0]) if isinstance(type_, list) else isinstance(type_, Media)


def type_of(values: list[Any], depth: int = 0) -> Type:
    """The join of the values' types."""
    classes = dict.fromkeys(map(type, values))
    types = (
        _type_of_class(cls, values if len(classes) == 1 else _only(cls, values), depth)
        for cls in classes
        if cls is not type(None)
    )
    return _join_all(types)


def accepts(fixed: Type, found: Type) -> bool:
    """Whether a column whose type cannot change is sure to hold such values, new keys aside."""
    if fixed in (NULL, JSON) or found == NULL:
        return True
    if isinstance(fixed, dict):
        return isinstance(found, dict) and all(
            accepts(fixed[key], found[key]) for key in fixed.keys() & found.keys()
        )
    if isinstance(fixed, list):
        if isinstance(found, Array) and found.ndim:
            found = [Array(found.dtype, found.ndim - 1)]
        return isinstance(found, list) and accepts(fixed[0], found[0])
    if isinstance(fixed, Declared):
        return isinstance(found, Leaf) or (isinstance(found, Array) and not found.ndim)
    joined = join(fixed, found)
    return joined != JSON and arrow_type(joined) == arrow_type(fixed)


def holds(fixed: Type, value: Any) -> bool:
    """`accepts` for one value, whose own type may have become JSON where its parts would fit."""
    if isinstance(fixed, dict) and isinstance(value, dict):
        return all(holds(fixed[key], value[key]) for key in fixed.keys() & value.keys())
    if isinstance(fixed, list) and isinstance(value, list):
        return all(holds(fixed[0], item) for item in value)
    return accepts(fixed, type_of([value]))


def unknown_keys(fixed: Type, found: Any, path: str) -> Iterator[str]:
    """The keys that `fixed` lacks, of a value or of a type."""
    if isinstance(fixed, list) and isinstance(found, list):
        for item in found:
            yield from unknown_keys(fixed[0], item, f"{path}[]")
    elif isinstance(fixed, dict) and isinstance(found, dict):
        for key in found:
            if key in fixed:
                yield from unknown_keys(fixed[key], found[key], f"{path}.{key}")
            else:
                yield f"{path}.{key}"


def arrow_type(type_: Type, null: pa.DataType = NULL.arrow) -> pa.DataType:
    if isinstance(type_, dict):
        return pa.struct({key: arrow_type(item, null) for key, item in type_.items()})
    if isinstance(type_, list):
        return pa.list_(arrow_type(type_[0], null))
    if type_ == NULL:
        return null
    if isinstance(type_, Array):
        element = pa.from_numpy_dtype(type_.dtype)
        return reduce(lambda inner, _: pa.list_(inner), range(type_.ndim), element)
    return MEDIA_STORAGE if isinstance(type_, Media) else type_.arrow


def has_drifted(written: Schema, widest: Schema) -> bool:
    """Whether tables written under one schema have to be written again under the other.

    NULL and JSON are stored alike, but count as different here. Otherwise a column that widens
    from NULL to INT to JSON would seem to stop drifting, after tables had been left unwritten.
    """
    old, new = (arrow_type(schema, null=pa.null()) for schema in (written, widest))
    return bool(old != new) or needed_lengths(written) != needed_lengths(widest)


def needed_lengths(schema: Schema) -> dict[str, tuple[int, ...]]:
    """Those after the first axis, for the columns whose empty arrays would lose them."""
    arrays = {name: type_ for name, type_ in schema.items() if isinstance(type_, Array)}
    return {name: type_.lengths[1:] for name, type_ in arrays.items() if type_.needs_lengths}


def open_types(schema: Schema) -> Schema:
    """The columns that are quicker to convert than to type value by value."""

    def is_open(type_: Type) -> bool:
        item = type_[0] if isinstance(type_, list) else type_
        return not isinstance(item, Media | Array) and item != BYTES

    return {name: type_ for name, type_ in schema.items() if is_open(type_)}


def describe(type_: Type) -> str:
    if isinstance(type_, dict):
        return "{" + ", ".join(f"{key!r}: {describe(item)}" for key, item in type_.items()) + "}"
    if isinstance(type_, list):
        return f"[{describe(type_[0])}]"
    if isinstance(type_, Array):
        return f"{type_.ndim}-d {type_.dtype} array"
    if isinstance(type_, Declared):
        return str(type_.arrow)
    return type_.kind if isinstance(type_, Media) else type_.name


def _join_all(types: Iterable[Type]) -> Type:
    joined: Type = NULL
    for type_ in types:
        joined = join(joined, type_)
    return joined


def _object_of(items: Schema) -> Type:
    return JSON if _leaf_count(items) > MOST_KEYS else items


def _leaf_count(type_: Type) -> int:
    if isinstance(type_, list | dict):
        return sum(map(_leaf_count, type_.values() if isinstance(type_, dict) else type_)) or 1
    return 1


def _only(cls: type, values: list[Any]) -> list[Any]:
    return [value for value in values if type(value) is cls]


def _type_of_class(cls: type, values: list[Any], depth: int) -> Type:
    if cls in (dict, list) and depth >= DEEPEST_TYPE:
        return JSON
    if cls is dict:
        keys = dict.fromkeys(chain.from_iterable(values))
        if _keys_are_data(len(keys), max(map(len, values))) or not _is_column_name("".join(keys)):
            return JSON
        return _object_of({key: type_of([v.get(key) for v in values], depth + 1) for key in keys})
    if cls is list:
        return list_of(type_of(list(chain.from_iterable(values)), depth + 1))
    if cls in (int, Digits):
        least, most = min(values), max(values)
        if least < -(2**63) or most >= 2**63:
            return JSON
        return LONG if max(most, -least) > EXACT_IN_FLOAT else INT
    if cls is str:
        return STRING if _is_utf8("".join(values)) else JSON
    if cls is Word:
        return LABEL
    if cls is MediaFile:
        return _join_all(map(Media, {value.kind for value in values}))
    if cls is Spelled:
        return _join_all(map(Declared, {value.arrow for value in values}))
    if cls is np.ndarray:
        return _type_of_arrays(values)
    if cls in _SCALARS:
        return _SCALARS[cls]
    arrow_types = dict.fromkeys(pa.scalar(value).type for value in values)
    return _join_all(Leaf(str(arrow), arrow) for arrow in arrow_types)


def _type_of_arrays(arrays: list[Any]) -> Type:
    joined: Type = NULL
    shapes: dict[tuple[Any, int], set[tuple[int, ...]]] = {}
    for array in arrays:
        shapes.setdefault((array.dtype, array.ndim), set()).add(array.shape)
    for (dtype, ndim), of_kind in shapes.items():
        long = False
        if dtype.kind in "iu" and dtype.itemsize == 8:
            flat = np.concatenate([array for array in arrays if array.dtype == dtype], axis=None)
            long = max(int(flat.max(initial=0)), -int(flat.min(initial=0))) > EXACT_IN_FLOAT
        lengths = _agreed(of_kind), any(0 in shape[:-1] for shape in of_kind)
        joined = join(joined, Array(dtype.newbyteorder("="), ndim, long, *lengths))
    return joined


def _agreed(shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    axes = zip(*filter(None, shapes), strict=True)
    return tuple(lengths[0] if len(set(lengths)) == 1 else 0 for lengths in axes)


def _join_arrays(first: Array, second: Array) -> Type:
    kinds, long = {first.dtype.kind, second.dtype.kind}, first.long or second.long
    if first.ndim != second.ndim or (first.dtype != second.dtype and not kinds <= set("iuf")):
        return JSON
    dtype = np.promote_types(first.dtype, second.dtype)
    if dtype.kind == "f" and long:
        return JSON
    # NumPy promotes uint64 and a signed integer to a float.
    dtype = np.dtype("i8") if kinds == set("iu") and dtype.kind == "f" else dtype
    lengths = _agreed([first.lengths, second.lengths])
    return Array(dtype, first.ndim, long, lengths, first.needs_lengths or second.needs_lengths)


def _keys_are_data(in_all: int, in_largest: int) -> bool:
    return in_all > MOST_KEYS or in_all > max(MOST_VARYING_KEYS, in_largest)


def _is_column_name(text: str) -> bool:
    return "\0" not in text and _is_utf8(text)


def _is_utf8(text: str) -> bool:
    """JSON can spell half a surrogate pair, which Arrow's strings cannot hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
