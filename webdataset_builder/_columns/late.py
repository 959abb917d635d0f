"""Late values: the fields and JSON keys that a stream's schema lacks, since inference missed them.

They travel beside the schema's columns. A table has one more column for each name that has any,
and it holds each row's late value in MessagePack. Nothing of this is ever stored.
"""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa

from .arrays import read_npy
from .types import Type

LATE = "\0"
"""Starts the name of such a column. No field can have this character."""

_ARRAY, _INTEGER, _MEDIA, _SCALAR = range(4)


class LateMedia(NamedTuple):
    kind: str
    stored: dict[str, Any]


def unknown_part(type_: Type, value: Any) -> Any:
    """The keys of a value that its type lacks, each in its place. None if there are none."""
    if isinstance(type_, list) and isinstance(value, list):
        items = [unknown_part(type_[0], item) for item in value]
        return items if any(items) else None
    if isinstance(type_, dict) and isinstance(value, dict):
        known = {key: unknown_part(type_[key], value[key]) for key in value if key in type_}
        return {k: known.get(k, value[k]) for k in value if known.get(k, True)} or None
    return None


def merged(value: Any, late: Any) -> Any:
    """Undoes `unknown_part`. A value that has since been cast to another shape stays as it is."""
    if isinstance(value, dict) and isinstance(late, dict):
        return value | {key: merged(value.get(key), item) for key, item in late.items()}
    if isinstance(value, list) and isinstance(late, list):
        return list(map(merged, value, late))
    return late if value is None else value


def late_keys(value: Any, late: Any) -> Iterator[str]:
    """The keys that `merged` adds, at any depth."""
    if isinstance(value, dict) and isinstance(late, dict):
        for key, item in late.items():
            yield from late_keys(value[key], item) if key in value else [key]
    elif isinstance(value, list) and isinstance(late, list):
        for pair in zip(value, late, strict=False):
            yield from late_keys(*pair)


def late_columns(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    """By the name that the values have in a row."""
    return {name[1:]: table[name] for name in table.column_names if name.startswith(LATE)}


def with_late(table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    for name, column in columns.items():
        table = table.append_column(LATE + name, column)
    return table


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(
        value, default=_extended, strict_types=True, unicode_errors="surrogatepass"
    )
    return packed


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_restored, unicode_errors="surrogatepass")


def _extended(value: Any) -> msgpack.ExtType:
    if isinstance(value, np.ndarray):
        np.save(out := io.BytesIO(), value)
        return msgpack.ExtType(_ARRAY, out.getvalue())
    if isinstance(value, int):
        return msgpack.ExtType(_INTEGER, hex(value).encode())
    if isinstance(value, LateMedia):
        return msgpack.ExtType(_MEDIA, pack(list(value)))
    # Only side tables have other values, such as dates.
    batch, out = pa.record_batch({"": [value]}), io.BytesIO()
    with pa.ipc.new_stream(out, batch.schema) as writer:
        writer.write(batch)
    return msgpack.ExtType(_SCALAR, out.getvalue())


def _restored(code: int, data: bytes) -> Any:
    if code == _ARRAY:
        return read_npy(memoryview(data)).copy()
    if code == _INTEGER:
        return int(data, 16)
    if code == _MEDIA:
        return LateMedia(*unpack(data))
    return pa.ipc.open_stream(data).read_all()[0][0].as_py()
