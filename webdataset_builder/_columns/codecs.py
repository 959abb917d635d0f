"""What each suffix means: how a member's bytes become a value, and a value becomes them."""

import io
import json
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import cbor2
import msgpack
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._options import LARGEST_MEMBER
from . import arrays, bulk
from .types import (
    BYTES,
    INT,
    LONG,
    NULL,
    STRING,
    Array,
    Declared,
    Digits,
    Media,
    MediaFile,
    Spelled,
    Type,
    Word,
    leaves,
)

DEEPEST_VALUE = 256
# A sample of frames has thousands of fields, and every part asks about each.
REMEMBERED_FIELDS = 1 << 15

COMPRESSION_SUFFIXES = frozenset({"gz", "gzip", "bz2", "xz", "lz4", "zst", "zstd"})

_MEDIA_SUFFIXES = {
    "image": "apng avif blp bmp bufr bw cur dcx dds dib emf eps fit fits flc fli ftc ftu gbr gif "
    "grib icb icns ico iim im j2c j2k jfif jp2 jpc jpe jpeg jpf jpg jpx msp pbm pcd pcx pgm png "
    "pnm ppm ps psd pxr ras rgb rgba sgi tga tif tiff vda vst webp wmf xbm xpm",
    "audio": "aac aif aiff au avr caf flac htk ircam m4a mat4 mat5 mp3 mpc2k nist oga ogg opus paf "
    "pvf rf64 sd2 sds svx voc w64 wav wavex wve xi",
    "video": "avi m4v mkv mov mp4 mpeg mpg webm",
    "mesh": "glb ply stl",
}
# Dataset cards may call these media, but no media decoder reads them.
NOT_MEDIA_SUFFIXES = frozenset({"h5", "hdf", "raw"})
_SHARED_VALUE, _MAY_BE_SHARED = 29, re.compile(rb"[\xd8\0]\x1d")


@dataclass(frozen=True)
class Codec:
    decode: Callable[[memoryview], Any]
    """The plain path. It gives None, scalars, lists, dicts with string keys, and arrays."""
    type: Type = NULL
    """The type of every value, where the suffix alone decides it."""
    decode_column: Callable[[pa.LargeBinaryArray, Type], pa.Array | None] | None = None
    arrays_from: int | None = None
    """The depth of lists from which nested lists of numbers stand for an array."""
    decode_split: Callable[[Any, Any, Type], pa.Array | None] | None = None
    """As `decode_column`, from the members' heads and, apart from them, their bodies."""
    is_users: bool = False
    """Whether it calls a function of the user's."""

    @property
    def is_opaque(self) -> bool:
        return self.decode is bytes

    @property
    def has_objects(self) -> bool:
        """Whether a value can have keys, for a dotted path to follow."""
        return self.type == NULL and self.decode is not _label


def _text(data: memoryview) -> str:
    return str(data, "utf-8-sig")


def _label(data: memoryview) -> Digits | Word:
    text = _text(data).strip()
    if not text:
        raise ValueError("it is empty")
    if not re.fullmatch(r"[+-]?[0-9]{1,1000}", text):
        return Word(text)
    number = Digits(text)
    number.text = text
    return number


def _json(data: memoryview) -> Any:
    text = bytes(data)
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep() from None
    if len(text) > 2 * DEEPEST_VALUE and text.count(b"[") + text.count(b"{") > DEEPEST_VALUE:
        level = [value]
        for _ in range(DEEPEST_VALUE):
            nested = (
                v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)
            )
            level = list(chain.from_iterable(nested))
        if any(type(item) in (dict, list) for item in level):
            raise _too_deep()
    return value


def _cbor(data: memoryview) -> Any:
    # A few references to shared values can stand for billions of items, which cbor2 may hash.
    if _MAY_BE_SHARED.search(data) and _SHARED_VALUE in _cbor_tags(data):
        raise ValueError("shared values are not supported")
    value = cbor2.load(file := io.BytesIO(data))
    if file.tell() < len(data):
        raise ValueError("more data follows its value")
    return arrays.bounded(value, len(data))  # Strings can be shared too.


def _cbor_tags(data: memoryview) -> Iterator[int]:
    """Each item starts with its major type and a number, which for a string is its length."""
    at = 0
    while at < len(data):
        major, short = divmod(data[at], 32)
        width = 1 << short - 24 if 24 <= short < 28 else 0
        number = int.from_bytes(data[at + 1 : at + 1 + width]) if short >= 24 else short
        at += 1 + width + (number if major in (2, 3) else 0)
        if major == 6:
            yield number


def _plain(value: Any, depth: int = 0) -> Any:
    """A decoder's result, in the classes that types know."""
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if depth >= DEEPEST_VALUE:
        raise _too_deep()
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        is_brain_float = value.dtype == sys.modules["torch"].bfloat16
        value = (value.float() if is_brain_float else value).detach().numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "SU":
            return value.tolist()
        if value.dtype.kind not in "biufmM":
            raise ValueError(f"Arrow has no type for arrays of {value.dtype}")
        pa.from_numpy_dtype(value.dtype)
        return np.asarray(value)
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise ValueError("it has a map whose keys are not strings")
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    scalar = pa.scalar(value)
    if pa.types.is_nested(scalar.type):
        raise ValueError(f"there is no type for {type(value).__name__}")
    return scalar.as_py()


def _too_deep() -> ValueError:
    return ValueError(f"it is nested deeper than the limit of {DEEPEST_VALUE} levels")


def _structured(read: Callable[[memoryview], Any], arrays_from: int | None = None) -> Codec:
    return Codec(lambda data: _plain(read(data)), arrays_from=arrays_from)


RAW = Codec(bytes, BYTES)
TORCH = _structured(arrays.read_torch, 0)


def _known_codecs(max_member_size: int) -> dict[str, Codec]:
    groups = {
        "bytes": RAW,
        "txt text transcript": Codec(_text, STRING, bulk.text_column),
        "cls cls2 index inx id": Codec(_label, NULL, bulk.label_column),
        "json jsn": Codec(_json, NULL, bulk.json_column),
        "mp msg": _structured(msgpack.unpackb),
        "cbor": _structured(_cbor),
        "npy": replace(_structured(arrays.read_npy, 0), decode_split=bulk.npy_column),
        "npz": _structured(partial(arrays.read_npz, limit=max_member_size), 0),
        "ten tb": _structured(arrays.read_tenbin, 1),
        "pth pt": TORCH,
    }
    groups |= {suffixes: Codec(bytes, Media(kind)) for kind, suffixes in _MEDIA_SUFFIXES.items()}
    return {suffix: codec for suffixes, codec in groups.items() for suffix in suffixes.split()}


class Codecs:
    """The codec of each field, by its suffix and the `decoders` option."""

    def __init__(
        self, decoders: Mapping[str, Any] | None = None, size_limit: int = LARGEST_MEMBER
    ) -> None:
        self.size_limit, self._decoders = min(size_limit, LARGEST_MEMBER), decoders
        self._known = _known_codecs(self.size_limit)
        self._chosen = {
            field.lower().lstrip("."): _user_codec(field, choice, self._known)
            for field, choice in (decoders or {}).items()
        }
        self.of = lru_cache(REMEMBERED_FIELDS)(self._of)

    def __reduce__(self) -> tuple[Any, ...]:
        return Codecs, (self._decoders, self.size_limit)

    def _of(self, field: str) -> Codec:
        return self.chosen(field) or self._known.get(self._suffixes(field)[-1], RAW)

    def chosen(self, field: str) -> Codec | None:
        """The codec that `decoders` gives the field. The longest match wins."""
        return next((self._chosen[s] for s in self._suffixes(field) if s in self._chosen), None)

    def is_compressed(self, field: str) -> bool:
        suffix = field.rpartition(".")[2].lower()
        return suffix in COMPRESSION_SUFFIXES and suffix not in self._chosen

    def may_stay_bytes(self, field: str) -> bool:
        """`pt` is also Portuguese and any pickle, and stock gives its bytes without looking."""
        return self._suffixes(field)[-1] == "pt" and not self.chosen(field)

    def _suffixes(self, field: str) -> list[str]:
        """From the whole field down to its last suffix, with and then without any compression."""
        words = field.lower().split(".")
        stops = (None, -1) if self.is_compressed(field) and len(words) > 1 else (None,)
        return [".".join(words[i:stop]) for stop in stops for i in range(len(words[:stop]))]


def bytes_remedy(member: str) -> str:
    """For media that may be whole, but of a kind that our decoders do not know."""
    *_, before, last = f".{member}".lower().split(".")
    suffix = before if last in COMPRESSION_SUFFIXES else last
    return f"If it is whole, pass decoders={{{suffix!r}: 'bytes'}} and decode it yourself"


def _user_codec(field: str, choice: Any, known: dict[str, Codec]) -> Codec:
    """The codec for one entry of the `decoders` option."""
    if isinstance(choice, str) and choice.lower().lstrip(".") in known:
        return known[choice.lower().lstrip(".")]
    if choice is bytes:
        return RAW
    if callable(choice) and not (isinstance(choice, type) and issubclass(choice, np.generic)):
        return Codec(lambda data: _plain(choice(bytes(data))), is_users=True)
    try:
        dtype = np.dtype(choice) if isinstance(choice, str | np.dtype | type) else None
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind not in "biuf":
        raise ValueError(
            f"decoders[{field!r}] must be a known suffix such as 'txt', a NumPy dtype such as "
            f"'float32', 'bytes' or a function, not {choice!r}"
        )
    return _structured(lambda data: np.frombuffer(data, dtype), 0)


# The way back. Values are None, `bool`, `int`, `float`, `str`, `bytes`, arrays and `MediaFile`s,
# and lists and dicts of these.

MOST_TENBIN_AXES = 9


@dataclass(frozen=True)
class Encoding:
    suffix: str
    encode: Callable[[Any], bytes]
    holds: Callable[[Type], bool]
    """Whether values of a type read back as they were, both here and in `datasets` alone."""


def _is_binary(type_: Type) -> bool:
    return type_ == BYTES or isinstance(type_, Media)


def _raw_bytes(value: bytes | MediaFile) -> bytes:
    return value.data if isinstance(value, MediaFile) else value


def _npy_bytes(array: NDArray[Any]) -> bytes:
    return _npy_header(array.dtype.str, array.shape) + array.tobytes()


@lru_cache(maxsize=1024)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    file, header = io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def _npz_bytes(values: dict[str, NDArray[Any] | None]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in values.items():
            if array is not None:
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy_bytes(array))
    return file.getvalue()


def _is_dict_of_arrays(type_: Type) -> bool:
    items = type_.values() if isinstance(type_, dict) else ()
    return bool(items) and all(isinstance(item, Array) for item in items)


def _tenbin_bytes(values: list[NDArray[Any]]) -> bytes:
    chunks = []
    for array in values:
        code_and_label = array.dtype.str[1:].encode().ljust(16, b"\0")
        chunks += [code_and_label + np.array([array.ndim, *array.shape], "<i8").tobytes()]
        chunks += [array.tobytes()]
    return b"".join(
        arrays.TENBIN_MAGIC + len(chunk).to_bytes(8, "little") + chunk + bytes(-len(chunk) % 64)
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


def _json_bytes(value: Any) -> bytes:
    """Python's escape for half a surrogate pair, which UTF-8 cannot hold, is also JSON's."""
    return _JSON.encode(value).encode(errors="backslashreplace")


def _msgpack_bytes(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_as_struct)
    return packed


def _cbor_bytes(value: Any) -> bytes:
    return cbor2.dumps(value, default=lambda encoder, item: encoder.encode(_as_struct(item)))


def _is_without_arrays(type_: Type) -> bool:
    return not any(isinstance(leaf, Array) for leaf in leaves(type_))


def _is_json(type_: Type) -> bool:
    return _is_without_arrays(type_) and not any(map(_is_binary, leaves(type_)))


AS_TEXT = Encoding("txt", str.encode, lambda type_: type_ == STRING or isinstance(type_, Declared))
AS_LABEL = Encoding("cls", b"%d".__mod__, lambda type_: type_ in (INT, LONG))
AS_BYTES = Encoding("bin", _raw_bytes, _is_binary)
AS_NPY = Encoding("npy", _npy_bytes, lambda type_: isinstance(type_, Array))
AS_NPZ = Encoding("npz", _npz_bytes, _is_dict_of_arrays)
AS_TENBIN = Encoding("ten", _tenbin_bytes, _is_list_of_arrays)
AS_JSON = Encoding("json", _json_bytes, _is_json)
AS_MSGPACK = Encoding("mp", _msgpack_bytes, _is_without_arrays)
AS_CBOR = Encoding("cbor", _cbor_bytes, _is_without_arrays)

# In order of preference. CBOR is thus only written where a column's name asks for it.
ENCODINGS = (AS_TEXT, AS_LABEL, AS_BYTES, AS_NPY, AS_NPZ, AS_TENBIN, AS_JSON, AS_MSGPACK, AS_CBOR)
