"""A user's value to the few classes that can be written, or a refusal that says why not.

Every value is copied, since a generator may go on to change what it has yielded.
"""

import datetime
import decimal
import os
import posixpath
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa

from .._columns.codecs import DEEPEST_VALUE
from .._columns.types import JSON, NULL, Array, Declared, Media, MediaFile, Spelled, Type
from .._index.references import SCHEME
from .._media.files import SIGNATURES, image_file, sound_file, suffix_of
from .column import media_kind

ReadFile = Callable[[str], bytes]

# What a small value is taken to weigh in memory.
OVERHEAD = 64
# For decimals whose column has no feature.
DECIMAL = pa.decimal128(38, 18)
_ATOMS = frozenset({type(None), bool, int, float})
_EXACT_COPIES: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
}


class Intake:
    def __init__(self, read_file: ReadFile, shown_sound: Callable[[Any], Any]) -> None:
        self._read_file, self._shown_sound = read_file, shown_sound
        self.size = 0
        """About how many bytes the values so far take."""

    def value(self, value: Any, expected: Type = NULL, depth: int = 0) -> Any:
        """Raises `ValueError` for what would not read back."""
        self.size += OVERHEAD
        if value is None:
            return None
        if expected is not NULL:
            if isinstance(expected, Media):
                return self._media(value, expected.kind)
            if isinstance(expected, Array) and not isinstance(value, np.ndarray):
                value = _as_array(value, expected)
        cls = type(value)
        if cls in _ATOMS:
            return value
        if cls is str or cls is bytes:
            self.size += len(value)
            return value
        if depth >= DEEPEST_VALUE:
            raise ValueError(f"it is nested deeper than the limit of {DEEPEST_VALUE} levels")
        if cls is list or isinstance(value, list | tuple):
            item = expected[0] if isinstance(expected, list) else JSON if expected is JSON else NULL
            if not isinstance(item, Media) and _ATOMS.issuperset(map(type, value)):
                self.size += OVERHEAD * len(value)
                return list(value)
            return [self.value(entry, item, depth + 1) for entry in value]
        if cls is dict or isinstance(value, Mapping):
            return self._object(value, expected, depth)
        return self._other(value, expected, depth)

    def file(self, data: bytes, kind: str, path: str | None = None) -> MediaFile:
        self.size += len(data)
        suffix = suffix_of(data, kind)
        if suffix is None and media_kind(path or "") == kind:
            suffix = (path or "").rpartition(".")[2].lower()
        return MediaFile(data, kind, suffix or next(iter(SIGNATURES[kind])))

    def _object(self, value: Mapping[Any, Any], expected: Type, depth: int) -> Any:
        if expected is NULL and (kind := _kind_of_media(value)):
            return self._media(value, kind)
        items = expected if isinstance(expected, dict) else None
        copy = {}
        for key, item in value.items():
            if type(key) is not str:
                if not isinstance(key, str):
                    raise ValueError("it has a dict whose keys are not strings")
                key = str.__str__(key)
            if type(item) not in _ATOMS:
                # Within JSON, a dict is never taken for media.
                item = self.value(item, items.get(key, NULL) if items else expected, depth + 1)
            copy[key] = item
        self.size += OVERHEAD * len(copy)
        return copy

    def _other(self, value: Any, expected: Type, depth: int) -> Any:
        if isinstance(value, PIL.Image.Image):
            return self._media(value, "image")
        if hasattr(value, "_hf_encoded"):  # A decoder of torchcodec, as `datasets` hands it out.
            return self._media(value, "audio" if hasattr(value, "get_all_samples") else "video")
        if isinstance(value, bytes | bytearray | memoryview):
            return self.value(memoryview(value).tobytes())
        for cls, exact_copy in _EXACT_COPIES.items():
            if isinstance(value, cls) and not isinstance(value, np.timedelta64):
                return self.value(exact_copy(value))
        if type(value).__name__ in ("NAType", "NaTType"):  # The missing values of pandas.
            return None
        is_naive = isinstance(value, datetime.datetime) and value.tzinfo is None
        if (is_naive and not depth) or isinstance(value, datetime.timedelta):
            value = _as_numpy_time(value, expected)
        elif isinstance(value, datetime.date | decimal.Decimal):
            return _spelled(value, expected)
        if hasattr(value, "__array__"):
            return self._array(value, depth)
        raise ValueError(f"no format reads back a value of type {type(value).__name__}")

    def _array(self, value: Any, depth: int) -> Any:
        if hasattr(value, "detach"):  # A tensor of torch.
            value = value.detach().cpu()
            value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()[()]
        array = np.asarray(value)
        is_number = array.dtype.kind in "biuf" and array.dtype.itemsize <= 8
        if array.dtype.kind in "OSUT" or np.ma.is_masked(value):
            return self.value(np.ma.asarray(value).tolist(), NULL, depth + 1)
        if is_number and not array.ndim and not isinstance(value, np.ndarray):
            return array.item()
        if not (is_number or _is_arrow_time(array.dtype)):
            raise ValueError(f"Arrow has no type for arrays of {array.dtype}")
        self.size += array.nbytes
        return array.astype(array.dtype.newbyteorder("<"), order="C")

    def _media(self, value: Any, kind: str) -> MediaFile:
        if kind not in SIGNATURES:
            raise ValueError(f"no suffix reads back as {kind}")
        value = (
            self._shown_sound(value) if kind == "audio" else getattr(value, "_hf_encoded", value)
        )
        if isinstance(value, PIL.Image.Image):
            return self.file(image_file(value), kind)
        if isinstance(value, bytes | bytearray):
            return self.file(bytes(value), kind)
        if isinstance(value, str | os.PathLike):
            value = {"path": os.fspath(value)}
        if isinstance(value, Mapping):
            data, path = value.get("bytes"), value.get("path")
            if data is not None:
                return self.file(bytes(data), kind, path)
            if value.get("array") is not None:
                return self.file(sound_file(value["array"], value["sampling_rate"]), kind)
            if path:
                return self.file(self._read_file(path), kind, path)
        raise ValueError(f"a value of type {type(value).__name__} is no {kind} with bytes or path")


def _kind_of_media(value: Mapping[Any, Any]) -> str | None:
    """Knows the dicts in which `datasets` hands out media, when no feature says what they are."""
    if "array" in value and value.keys() - {"path"} == {"array", "sampling_rate"}:
        return "audio" if hasattr(value["array"], "__array__") else None
    if "bytes" not in value or value.keys() != {"bytes", "path"}:
        return None
    data, path = value["bytes"], value["path"] if isinstance(value["path"], str) else ""
    if not isinstance(data, bytes):
        return media_kind(path) if data is None and path.startswith(SCHEME) else None
    # Sound is tried last, since it shares containers with video.
    by_content = (kind for kind in ("image", "video", "mesh", "audio") if suffix_of(data, kind))
    return media_kind(posixpath.basename(path)) or next(by_content, None)


def _as_array(value: Any, expected: Array) -> Any:
    """Lists of numbers as an array, unless they are ragged or hold a None."""
    with suppress(ValueError, OverflowError):
        found = np.array(value)
        if found.dtype.kind in "biuf" and (found.ndim == expected.ndim or not found.size):
            shape = found.shape + (0,) * (expected.ndim - found.ndim)
            return np.array(value, expected.dtype).reshape(shape)
    return value


def _as_numpy_time(value: Any, expected: Type) -> Any:
    """In the unit of its feature, if that does not round it."""
    if hasattr(value, "asm8"):  # The classes of pandas have nanoseconds.
        time = value.asm8
    elif isinstance(value, datetime.date):
        time = np.datetime64(value)
    else:
        time = np.timedelta64(value // datetime.timedelta(microseconds=1), "us")
    unit = getattr(expected.arrow, "unit", None) if isinstance(expected, Declared) else None
    in_unit = type(time)(time, unit) if unit else time
    return in_unit if in_unit == time else time


def _spelled(value: Any, expected: Type) -> Spelled:
    """Arrow raises where the type would round the value."""
    declared = expected.arrow if isinstance(expected, Declared) else None
    if isinstance(value, decimal.Decimal):
        if not value.is_finite():
            raise ValueError(f"Arrow has no decimal {value}")
        return Spelled(f"{value:f}", pa.scalar(value, declared or DECIMAL).type)
    if not isinstance(value, datetime.datetime):
        return Spelled(value.isoformat(), declared or pa.date32())
    unit = getattr(declared, "unit", "ns" if getattr(value, "unit", "") == "ns" else "us")
    arrow = pa.timestamp(unit, value.tzinfo and "UTC")
    return Spelled(pa.scalar(value, arrow).cast(pa.string()).as_py(), declared or arrow)


def _is_arrow_time(dtype: np.dtype[Any]) -> bool:
    with suppress(pa.ArrowException):
        return bool(pa.types.is_temporal(pa.from_numpy_dtype(dtype)))
    return False
