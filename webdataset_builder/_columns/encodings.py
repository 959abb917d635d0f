"""The way back from `codecs`: how a value becomes a member's bytes, and which way reads back.

Values are None, `bool`, `int`, `float`, `str`, `bytes`, arrays and `MediaFile`s, and lists and
dicts of these.
"""

import io
import json
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cbor2
import msgpack
import numpy as np
from numpy.typing import NDArray

from .arrays import TENBIN_MAGIC
from .types import BYTES, INT, LONG, STRING, Array, Declared, Media, MediaFile, Spelled, Type

MOST_TENBIN_AXES = 9


@dataclass(frozen=True)
class Encoding:
    suffix: str
    encode: Callable[[Any], bytes]
    holds: Callable[[Type], bool]
    """Whether values of a type read back as they were, both here and in `datasets` alone."""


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


def _is_binary(type_: Type) -> bool:
    return type_ == BYTES or isinstance(type_, Media)


def _raw(value: bytes | MediaFile) -> bytes:
    return value.data if isinstance(value, MediaFile) else value


def _npy(array: NDArray[Any]) -> bytes:
    return _npy_header(array.dtype.str, array.shape) + array.tobytes()


@lru_cache(maxsize=1024)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    file, header = io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def _npz(arrays: dict[str, NDArray[Any] | None]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if array is not None:
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(array))
    return file.getvalue()


def _is_dict_of_arrays(type_: Type) -> bool:
    items = type_.values() if isinstance(type_, dict) else ()
    return bool(items) and all(isinstance(item, Array) for item in items)


def _tenbin(arrays: list[NDArray[Any]]) -> bytes:
    chunks = []
    for array in arrays:
        code_and_label = array.dtype.str[1:].encode().ljust(16, b"\0")
        chunks += [code_and_label + np.array([array.ndim, *array.shape], "<i8").tobytes()]
        chunks += [array.tobytes()]
    return b"".join(
        TENBIN_MAGIC + len(chunk).to_bytes(8, "little") + chunk + bytes(-len(chunk) % 64)
        for chunk in chunks
    )


def _is_list_of_arrays(type_: Type) -> bool:
    item = type_[0] if isinstance(type_, list) else None
    if not isinstance(item, Array) or not 1 <= item.ndim <= MOST_TENBIN_AXES:
        return False
    # The readers in `datasets` and in webdataset misspell the code of uint32.
    return item.dtype.kind in "fiu" and item.dtype != np.uint32


def _as_list(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.tolist()
    what = getattr(value, "kind", None) or getattr(value, "dtype", type(value).__name__)
    what = "date or decimal" if isinstance(value, Spelled) else what
    raise TypeError(f"a value of type {what} cannot stand among the others")


def _as_struct(value: Any) -> Any:
    """Nested media take the form in which `datasets` stores them."""
    if isinstance(value, MediaFile):
        return {"bytes": value.data, "path": f"member.{value.suffix}"}
    return _as_list(value)


_JSON = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_as_list
)


def _json(value: Any) -> bytes:
    """Python's escape for half a surrogate pair, which UTF-8 cannot hold, is also JSON's."""
    return _JSON.encode(value).encode(errors="backslashreplace")


def _msgpack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_as_struct)
    return packed


def _cbor(value: Any) -> bytes:
    return cbor2.dumps(value, default=lambda encoder, item: encoder.encode(_as_struct(item)))


def _is_without_arrays(type_: Type) -> bool:
    return not any(isinstance(leaf, Array) for leaf in leaves(type_))


def _is_json(type_: Type) -> bool:
    return _is_without_arrays(type_) and not any(map(_is_binary, leaves(type_)))


AS_TEXT = Encoding("txt", str.encode, lambda type_: type_ == STRING or isinstance(type_, Declared))
AS_LABEL = Encoding("cls", b"%d".__mod__, lambda type_: type_ in (INT, LONG))
AS_BYTES = Encoding("bin", _raw, _is_binary)
AS_NPY = Encoding("npy", _npy, lambda type_: isinstance(type_, Array))
AS_NPZ = Encoding("npz", _npz, _is_dict_of_arrays)
AS_TENBIN = Encoding("ten", _tenbin, _is_list_of_arrays)
AS_JSON = Encoding("json", _json, _is_json)
AS_MSGPACK = Encoding("mp", _msgpack, _is_without_arrays)
AS_CBOR = Encoding("cbor", _cbor, _is_without_arrays)

# In order of preference. CBOR is thus only written where a column's name asks for it.
ENCODINGS = (AS_TEXT, AS_LABEL, AS_BYTES, AS_NPY, AS_NPZ, AS_TENBIN, AS_JSON, AS_MSGPACK, AS_CBOR)
