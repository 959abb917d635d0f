"""Array formats: npy, npz, tenbin and torch's. None of them may run code."""

import ast
import io
import math
import operator
import re
import struct
import zipfile
from collections.abc import Mapping, Sized
from functools import lru_cache
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

NPY_MAGIC = b"\x93NUMPY"
LONGEST_NPY_HEADER = 10_000
# A few bytes can stand for a huge value: an expanded tensor, lists that share their items, or an
# empty array, whose other axes cost offsets in Arrow. A value past both of these is refused.
SMALL_VALUE, MOST_GROWTH = 16 << 20, 16

ZIP_MAGIC = b"PK\x03\x04"
# Before version 1.6, torch wrote no zip but pickles, and this number in the first of them.
OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")

TENBIN_MAGIC = b"~TenBin~"
_TENBIN_DTYPES = {kind + size for kind in "fiu" for size in "1248"} - {"f1"}


def read_npy(data: memoryview) -> NDArray[Any]:
    array = _npy(data)
    return array if array.size else bounded(array, len(data))


def _npy(data: memoryview) -> NDArray[Any]:
    if data[:6] != NPY_MAGIC or len(data) < 12 or data[6] not in (1, 2, 3):
        raise ValueError("it is not a .npy file")
    start = 10 if data[6] == 1 else 12
    end = start + int.from_bytes(data[8:start], "little")
    if end > min(len(data), LONGEST_NPY_HEADER):
        raise ValueError(f"its header is cut short, or longer than {LONGEST_NPY_HEADER} bytes")
    dtype, shape, is_fortran = _npy_header(bytes(data[start:end]))
    if is_fortran:
        return _shaped(data[end:], dtype, shape[::-1]).T
    return _shaped(data[end:], dtype, shape)


@lru_cache(maxsize=1024)
def _npy_header(text: bytes) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    try:
        # Python 2 wrote lengths as `3L`.
        header = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text.decode().strip()))
        dtype = np.lib.format.descr_to_dtype(header["descr"])
        shape, is_fortran = tuple(header["shape"]), header["fortran_order"]
    except (SyntaxError, TypeError, LookupError, ValueError, RecursionError, MemoryError):
        raise ValueError("its header is malformed") from None
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which would need pickle")
    if not isinstance(is_fortran, bool) or any(type(length) is not int for length in shape):
        raise ValueError("its header is malformed")
    return dtype, shape, is_fortran


def read_npz(data: memoryview, limit: int) -> dict[str, NDArray[Any]]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        if (size := sum(entry.file_size for entry in entries)) > limit:
            raise ValueError(f"it inflates past max_member_size={limit}")
        if {entry.compress_type for entry in entries} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            # `zipfile` inflates the others without any bound.
            raise ValueError("it is compressed in a way that NumPy does not write")
        arrays = {}
        for entry in entries:
            with archive.open(entry) as file:
                content = memoryview(file.read(entry.file_size))
            arrays[entry.filename.removesuffix(".npy")] = _npy(content)
        return bounded(arrays, size)


def read_tenbin(data: memoryview) -> list[NDArray[Any]]:
    """Each array is two chunks: type code, label, rank and shape; then the numbers."""
    arrays, at = [], 0
    while at < len(data):
        header, at = _tenbin_chunk(data, at)
        numbers, at = _tenbin_chunk(data, at)
        code = bytes(header[:8]).rstrip(b"\0").decode("latin-1")
        rank = int.from_bytes(header[16:24], "little")
        if code not in _TENBIN_DTYPES or len(header) != 24 + 8 * rank:
            raise ValueError("an array's header is malformed")
        shape = struct.unpack(f"<{rank}q", header[24:])
        arrays.append(_shaped(numbers, np.dtype("<" + code), shape))
    return bounded(arrays, len(data))


def _tenbin_chunk(data: memoryview, at: int) -> tuple[memoryview, int]:
    size = int.from_bytes(data[at + 8 : at + 16], "little")
    if data[at : at + 8] != TENBIN_MAGIC or at + 16 + size > len(data):
        raise ValueError(f"it is not tenbin, or is cut short, at byte {at}")
    return data[at + 16 : at + 16 + size], at + 16 + -(-size // 64) * 64


def read_torch(data: memoryview) -> Any:
    # Most of what is not torch's is told here, without the seconds that importing it takes.
    if data[:4] != ZIP_MAGIC and OLD_TORCH_MAGIC not in bytes(data[:32]):
        raise ValueError("it was not written by torch.save")
    if data[:4] == ZIP_MAGIC:  # torch compresses nothing, but would inflate whatever it is given.
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _require_bounded(sum(entry.file_size for entry in archive.infolist()), len(data))
    import torch

    try:
        value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:
        # torch's own message advises turning the protection off.
        raise ValueError("it is damaged, or holds objects that would need pickle") from None
    return bounded(value, len(data))


def weight(value: Any, known: dict[int, int] | None = None) -> int:
    """About the bytes that a decoded value takes in Arrow. What it holds twice counts twice."""
    if hasattr(value, "shape") and hasattr(value, "nbytes"):
        return int(value.nbytes) + 4 * sum(accumulate(value.shape[:-1], operator.mul))
    if not isinstance(value, Mapping | list | tuple | set):
        return 8 + (len(value) if isinstance(value, Sized) else 0)
    known = {} if known is None else known
    if id(value) not in known:
        items = [*value, *value.values()] if isinstance(value, Mapping) else value
        known[id(value)] = 16 + sum(weight(item, known) for item in items)
    return known[id(value)]


def bounded(value: T, stored: int) -> T:
    """The value, unless it has outgrown the `stored` bytes that it was decoded from."""
    _require_bounded(weight(value), stored)
    return value


def _require_bounded(size: int, stored: int) -> None:
    if size > max(SMALL_VALUE, MOST_GROWTH * stored):
        raise ValueError(
            f"its {stored} bytes stand for a value past the limit of {SMALL_VALUE >> 20} MiB, or "
            f"{MOST_GROWTH} times its size"
        )


def _shaped(data: memoryview, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if min(shape, default=0) < 0 or not dtype.itemsize or dtype.shape:
        raise ValueError("its header is malformed")
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"it has {len(data)} bytes for {dtype} of shape {shape}")
    return np.frombuffer(data, dtype).reshape(shape)
