"""The fast paths: a column of members to a column of values, in a few Arrow calls.

Each returns None unless it is sure to give what the plain path would, with no widening.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from .._tar.buffers import ranges_of
from .arrays import read_npy
from .types import (
    BOOL,
    EXACT_IN_FLOAT,
    FLOAT,
    INT,
    JSON,
    LONG,
    NULL,
    STRING,
    Array,
    Declared,
    Type,
    arrow_type,
)

_LEAVES = (BOOL, INT, LONG, FLOAT, STRING)
_PARSED_ALIKE = (*_LEAVES, *(Declared(leaf.arrow) for leaf in _LEAVES))
# Joining adds a byte to each member, and a block's size has 32 bits.
LARGEST_JSON_BLOCK = 1 << 30


def text_column(members: pa.LargeBinaryArray, type_: Type) -> pa.Array | None:
    if type_ not in (STRING, Declared(pa.string())) or _any(pc.starts_with(members, "\ufeff")):
        return None
    return _as_text(members)


def label_column(members: pa.LargeBinaryArray, type_: Type) -> pa.Array | None:
    text = _as_text(members) if type_ in (INT, LONG, Declared(pa.int64())) else None
    if text is None:
        return None
    digits = pc.ascii_trim_whitespace(text)
    if not _all(pc.ascii_is_decimal(digits)):
        return None
    try:
        numbers = digits.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    return numbers if _is_exact(numbers, type_) else None


def npy_column(
    heads: pa.LargeBinaryArray, bodies: pa.LargeBinaryArray, type_: Type
) -> pa.Array | None:
    """Arrays that all have the same header, so that their bodies are the column's numbers."""
    numbers, starts, stops = ranges_of(bodies)
    if not isinstance(type_, Array) or len(heads.unique()) > 1 or np.ptp(stops - starts):
        return None
    try:
        first = read_npy(memoryview(heads[0].as_py() + bodies[0].as_py()))
    except ValueError:
        return None
    dtype = first.dtype
    # Whether 64-bit integers fit the type depends on their values.
    is_alike = dtype == type_.dtype and (dtype.kind == "f" or dtype.itemsize < 8)
    is_alike = is_alike and first.ndim == type_.ndim and first.flags.c_contiguous
    pairs = zip(type_.lengths[1:], first.shape[1:], strict=False)
    is_alike = is_alike and all(agreed in (0, length) for agreed, length in pairs)
    if not is_alike or not 0 < first.nbytes == stops[0] - starts[0]:
        return None
    array = pa.array(np.require(numbers[starts[0] :].view(dtype), requirements=["ALIGNED"]))
    for length in reversed(first.shape):
        offsets = np.arange(0, len(array) + 1, length, dtype=np.int32)
        array = pa.ListArray.from_arrays(offsets, array)
    return array


def json_column(members: pa.LargeBinaryArray, type_: Type) -> pa.Array | None:
    """Objects, parsed as one stream.

    JSON allows a line break in no string, and `}` before `{` nowhere, so no object can span two
    members. Each holds at least one, then, and exactly one if the counts agree.
    """
    parsed_as = _parser_type(type_) if isinstance(type_, dict) else None
    text = _as_text(members) if parsed_as else None
    if parsed_as is None or text is None:
        return None
    text = pc.ascii_trim(text, " \t\r\n")
    if not (_all(pc.starts_with(text, "{")) and _all(pc.ends_with(text, "}"))):
        return None
    lines = pc.binary_join_element_wise(text, "", "\n").cast(pa.large_binary())
    stream = ranges_of(lines)[0]
    if len(stream) > LARGEST_JSON_BLOCK:
        return None
    try:
        table = pa.json.read_json(
            pa.BufferReader(pa.py_buffer(stream)),
            pa.json.ReadOptions(use_threads=False, block_size=len(stream) + 1),
            pa.json.ParseOptions(pa.schema(parsed_as), unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    objects = table.to_struct_array().chunks[0]
    if len(objects) != len(members) or not _is_exact(objects, type_):
        return None
    return objects if parsed_as == arrow_type(type_) else _with_json_nulls(objects, type_)


def _parser_type(type_: Type, in_list: bool = False) -> pa.DataType | None:
    """JSON leaves are parsed as nulls: any other value there falls to the plain path."""
    if isinstance(type_, dict):
        fields = {key: _parser_type(item, in_list) for key, item in type_.items()}
        return pa.struct(fields) if fields and None not in fields.values() else None
    if isinstance(type_, list):
        item = _parser_type(type_[0], in_list=True)
        return None if item is None else pa.list_(item)
    if type_ in (NULL, JSON):
        # Arrow miscounts nulls in lists, so there the parser is told to expect something else.
        return pa.bool_() if in_list else pa.null()
    if type_ in _PARSED_ALIKE:
        return arrow_type(type_)
    return None


def _is_exact(array: pa.Array, type_: Type) -> bool:
    if isinstance(type_, dict):
        return all(_is_exact(array.field(key), item) for key, item in type_.items())
    if isinstance(type_, list):
        return _is_exact(array.values, type_[0])
    if type_ in (NULL, JSON):
        return bool(array.null_count == len(array))
    if type_ == INT or array.type == pa.float64():
        # Past 2**53 an integer may have been rounded; and Arrow knows more spellings of NaN.
        numbers = array.drop_null().to_numpy()
        return bool((np.abs(numbers, dtype=np.float64) < EXACT_IN_FLOAT).all())
    return True


def _with_json_nulls(array: pa.Array, type_: Type) -> pa.Array:
    if isinstance(type_, dict):
        children = [_with_json_nulls(array.field(key), item) for key, item in type_.items()]
        return pa.StructArray.from_arrays(children, list(type_), mask=array.is_null())
    if isinstance(type_, list):
        items = _with_json_nulls(array.values, type_[0])
        return pa.ListArray.from_arrays(array.offsets, items, mask=array.is_null())
    return pa.nulls(len(array), pa.json_()) if type_ in (NULL, JSON) else array


def _as_text(members: pa.LargeBinaryArray) -> pa.StringArray | None:
    try:
        return members.cast(pa.string())
    except pa.ArrowInvalid:
        return None


def _any(flags: pa.BooleanArray) -> bool:
    return bool(flags.true_count)


def _all(flags: pa.BooleanArray) -> bool:
    return not flags.false_count
