"""One column on its way into shards: the type of its values so far, its encoding, and its field.

The encoding follows from the type, which widens as values come. `settle` fixes it after the last
value, and `finished` encodes again the members that were made under an earlier one.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.codecs import (
    AS_CBOR,
    AS_JSON,
    AS_MSGPACK,
    AS_NPY,
    AS_TEXT,
    ENCODINGS,
    Codecs,
    Encoding,
)
from .._columns.encode import MISFITS, encode
from .._columns.types import (
    BOOL,
    BYTES,
    FLOAT,
    INT,
    JSON,
    LABEL,
    LONG,
    NULL,
    STRING,
    Array,
    Declared,
    Media,
    MediaFile,
    Spelled,
    Type,
    join,
    leaves,
    type_of,
    with_leaves,
)
from .._errors import SampleError, SchemaError
from .._media.files import is_misnamed
from .._options import LARGEST_MEMBER
from .._storage.compression import compression_of, decompress
from .._tar.buffers import Mask

BYTE_ORDER_MARK = "\ufeff"

# What a name means is decided by the reader, under its default options.
_READER = Codecs()
_BY_CODEC = {_READER.of(encoding.suffix): encoding for encoding in ENCODINGS}


def media_kind(name: str) -> str | None:
    """The kind of media that a name's suffix stands for."""
    type_ = _READER.of(name).type
    return type_.kind if isinstance(type_, Media) and not _READER.is_compressed(name) else None


class Column:
    def __init__(self, name: str) -> None:
        self.name, self.media_kind = name, media_kind(name)
        is_plain = not (_READER.is_compressed(name) or name.endswith("."))
        self._named = _BY_CODEC.get(_READER.of(name)) if is_plain else None
        """The encoding that the name stands for."""
        self.type: Type = NULL
        """The type of the values so far. NaNs do not count until `settle`."""
        self.has_nan = False
        """Whether a value is NaN. After `settle`, whether the NaNs are written."""
        self.has_own_format = not _READER.of(name).is_opaque or _READER.is_compressed(name)
        """Whether the reader decodes members of this name, as it does `txt` or `json.gz`."""
        self._content: Type | None = None
        """What the values decode to, as long as all are bytes in the format of the name."""
        self._may_be_encoded = self.has_own_format
        self._has_mark = self._has_spelled = self._fits_name = False
        self._suffixes: Counter[str] = Counter()

    def expected(self, declared: Type) -> Type:
        """A declared type, with an array for lists of numbers that are better stored as one."""
        element, ndim = declared, 0
        while isinstance(element, list):
            element, ndim = element[0], ndim + 1
        dtype = _numpy_dtype(element.arrow) if isinstance(element, Declared) else None
        if dtype is None or self._named in (AS_JSON, AS_MSGPACK, AS_CBOR):
            return declared
        # JSON would read these back as numbers of 64 bits.
        is_narrow = ndim > 0 and dtype.name not in ("bool", "int64", "float64")
        return Array(dtype, ndim) if is_narrow or self._named is AS_NPY else declared

    def declare(self, expected: Type) -> None:
        """Starts from a feature's type, which values do not tell if they are JSON or all None."""
        if isinstance(expected, Declared):
            self._widen(_SCALARS.get(expected.arrow, NULL))
        else:
            self._widen(_without_declared(expected))

    @property
    def encoding(self) -> Encoding:
        """Where no encoding holds the type, JSON is tried, to find the value to blame."""
        return self._choose() or AS_JSON

    @property
    def read_type(self) -> Type:
        """What the members read back as."""
        return self._content if self.type == BYTES and self._content is not None else self.type

    @property
    def field(self) -> str:
        if self.type == BYTES and self._content is not None:
            return self.name
        if isinstance(self.type, Media):
            # Decoders go by content, so files of several formats can share the commonest suffix.
            [(suffix, _)] = self._suffixes.most_common(1) or [(_USUAL[self.type.kind], 0)]
            fits = self.media_kind == self.type.kind and (self._fits_name or not self._suffixes)
            return self.name if fits else f"{self.name}.{suffix}"
        return self.name if self.encoding is self._named else f"{self.name}.{self.encoding.suffix}"

    def members(self, values: list[Any], keys: list[str]) -> pa.LargeBinaryArray:
        """The bytes of each value in the current `encoding`, and null for None."""
        is_mixed = self.media_kind and {bytes, MediaFile} <= set(map(type, values))
        found = type_of([v for v in values if type(v) is not bytes] if is_mixed else values)
        if found == STRING and BYTE_ORDER_MARK in [value[:1] for value in values if value]:
            self._has_mark = True  # Readers differ on whether a text member keeps it.
        if isinstance(found, Media):
            files = [value for value in values if type(value) is MediaFile]
            self._suffixes.update(file.suffix for file in files)
            self._fits_name |= any(not is_misnamed(f.data, f.kind, self.name) for f in files)
        if found == BYTES and self._may_be_encoded:
            self._content = self._decoded_type(values)
            self._may_be_encoded = self._content is not None
        self._widen(found, values)
        self._has_spelled |= any(isinstance(leaf, Declared) for leaf in leaves(self.type))
        if self._has_spelled:
            if JSON in leaves(self.type):  # There, the text of a date would read back as text.
                raise self._misfit("dates or decimals stand among values of mixed types", keys[0])
            values = _changed(values, Spelled, lambda value: value.text)
        return self._encoded(values, keys)

    def settle(self) -> None:
        """A NaN among numbers is a number. Among other values, it is how pandas spells None."""
        is_unset = self.type == NULL and not (self._named is AS_TEXT or self.media_kind)
        self.has_nan &= is_unset or self.type in (INT, LONG, FLOAT, JSON)
        if self.has_nan:
            self._widen(FLOAT)

    def finished(
        self, members: pa.LargeBinaryArray, encoding: Encoding, nans: Mask, keys: pa.Array
    ) -> pa.LargeBinaryArray:
        """What `members` gave in `encoding`, in the final encoding and with its NaNs put back."""
        # Where MessagePack mixes types, the reader stores JSON, which cannot hold bytes.
        may_misfit = self.encoding in (AS_MSGPACK, AS_CBOR) and JSON in leaves(self.type)
        if encoding is not self.encoding or may_misfit:
            decode = _READER.of(encoding.suffix).decode
            values = [data if data is None else decode(data) for data in members.to_pylist()]
            members = self._encoded(values, keys.cast(pa.string()).to_pylist(), may_misfit)
        if not (self.has_nan and nans.any()):
            return members
        return pc.if_else(nans, pa.scalar(self.encoding.encode(math.nan), members.type), members)

    def _decoded_type(self, values: list[bytes | None]) -> "Type | None":
        """`_content`, widened by these bytes. None if one is not in the format of the name."""
        codec = _READER.of(self.name)
        files = [value for value in values if value is not None]
        # Compressed files are inflated one at a time, since each may fill the memory.
        is_compressed = _READER.is_compressed(self.name)
        runs = ([_inflated(file)] for file in files) if is_compressed else [files]
        try:
            decoded = ([codec.decode(memoryview(file)) for file in run] for run in runs)
            found = reduce(join, map(type_of, decoded))
        except Exception:  # Decoders raise all manner of errors for other content.
            return None
        # Any text passes for a label, so the bytes of an `id` or `index` must spell a number.
        if found == LABEL and "cls" not in self.name.lower().rpartition(".")[2]:
            return None
        return join(self._content or NULL, found if codec.type == NULL else codec.type)

    def _widen(self, found: Type, values: list[Any] | None = None) -> None:
        before = self.type
        self.type = join(before, found)
        media = Media(self.media_kind or "")
        if (before, found) in ((BYTES, media), (media, BYTES)):
            self.type = media  # Bytes among the files of a column such as `jpg` are a corrupt file.
        elif before != JSON and (self.type == JSON or not self._choose()):
            # Arrays that fit no format of arrays are written as lists.
            found = found if values is None else type_of(_changed(values, np.ndarray, _listed))
            self.type = join(with_leaves(before, _as_lists), with_leaves(found, _as_lists))

    def _choose(self) -> Encoding | None:
        for encoding in filter(None, (self._named, *ENCODINGS)):
            if encoding.holds(self.type) and not (encoding is AS_TEXT and self._has_mark):
                return encoding
        return None

    def _encoded(
        self, values: list[Any], keys: list[str], checks_type: bool = False
    ) -> pa.LargeBinaryArray:
        as_bytes, members = self.encoding.encode, []
        for value, key in zip(values, keys, strict=True):
            try:
                members.append(None if value is None else as_bytes(value))
                if checks_type:
                    encode([value], with_leaves(self.type, _as_stored))
            except (*MISFITS, AttributeError) as error:
                raise self._misfit(str(error), key) from None
            if len(members[-1] or b"") > LARGEST_MEMBER:
                cause = f"the value of {self.name!r} has more than {LARGEST_MEMBER} bytes"
                raise SampleError(cause, "Cut it into several samples", key=key)
        return pa.array(members, pa.large_binary())

    def _misfit(self, reason: str, key: str) -> SchemaError:
        cause = f"no one format holds all values of the column {self.name!r}: {reason}"
        remedy = "Give its values one type, or give bytes, media and times columns of their own"
        return SchemaError(cause, remedy, key=key)


_USUAL = {"image": "jpg", "audio": "wav", "video": "mp4", "mesh": "glb"}
_SCALARS = {
    **dict.fromkeys((pa.string(), pa.large_string()), STRING),
    **dict.fromkeys((pa.binary(), pa.large_binary()), BYTES),
    **dict.fromkeys((pa.int8(), pa.int16(), pa.int32(), pa.int64()), INT),
    **dict.fromkeys((pa.float32(), pa.float64()), FLOAT),
    pa.bool_(): BOOL,
}


def _inflated(data: bytes) -> bytes:
    content = bytearray()
    for piece in decompress(iter([data]), compression_of(data) or ""):
        content += piece
        if len(content) > LARGEST_MEMBER:
            raise ValueError("it inflates past the limit")
    return bytes(content)


def _numpy_dtype(arrow: pa.DataType) -> np.dtype[Any] | None:
    is_number = pa.types.is_integer(arrow) or pa.types.is_floating(arrow) or arrow == pa.bool_()
    return np.dtype(arrow.to_pandas_dtype()) if is_number else None


def _without_declared(type_: Type) -> Type:
    """Leaves open what only values tell, such as whether lists of numbers come as arrays."""
    if isinstance(type_, dict):
        return {key: _without_declared(item) for key, item in type_.items()}
    if isinstance(type_, list):
        item = _without_declared(type_[0])
        return NULL if item == NULL else [item]
    is_foreign = isinstance(type_, Media) and type_.kind not in _USUAL
    return NULL if is_foreign or isinstance(type_, Declared) else type_


def _as_stored(type_: Type) -> Type:
    return {"bytes": BYTES, "path": STRING} if isinstance(type_, Media) else type_


def _changed(value: Any, cls: type, change: Callable[[Any], Any]) -> Any:
    """The value with `change` applied to each instance of `cls` in it."""
    if isinstance(value, dict):
        return {key: _changed(item, cls, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_changed(item, cls, change) for item in value]
    return change(value) if isinstance(value, cls) else value


def _listed(array: Any) -> Any:
    return array.tolist() if array.dtype.kind in "biuf" else array


def _as_lists(type_: Type) -> Type:
    if not isinstance(type_, Array) or type_.dtype.kind not in "biuf":
        return type_
    long = JSON if type_.dtype.kind == "u" else LONG
    element: Type = {"b": BOOL, "f": FLOAT}.get(type_.dtype.kind, long if type_.long else INT)
    return reduce(lambda item, _: [item], range(type_.ndim), element)
