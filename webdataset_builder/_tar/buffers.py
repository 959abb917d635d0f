"""Many ranges of one buffer as one Arrow array, without a Python loop."""

from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Bytes: TypeAlias = npt.NDArray[np.uint8]
Ints: TypeAlias = npt.NDArray[np.integer[Any]]
Mask: TypeAlias = npt.NDArray[np.bool_]


def gather(data: Bytes, starts: Ints, sizes: Ints) -> pa.LargeBinaryArray:
    """`[data[start : start + size], ...]`, in one copy that releases the GIL."""
    count = len(starts)
    if not count:
        return pa.array([], pa.large_binary())
    # The ranges are the odd entries of this array; `take` never looks at the others.
    offsets = np.empty(2 * count + 2, np.int64)
    offsets[1:-1:2] = starts
    offsets[2:-1:2] = starts + sizes
    if offsets[1:-1].min() < 0 or offsets[1:-1].max() > len(data):
        raise IndexError("a range lies outside the buffer")
    # `take` sizes its output from the outermost offsets, as if all entries were equally long.
    offsets[0], offsets[-1] = 0, min(len(data), int(sizes.sum()) * (2 * count + 1) // count + count)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    entries = pa.Array.from_buffers(pa.large_binary(), 2 * count + 1, buffers)
    return entries.take(np.arange(1, 2 * count, 2))


def ranges_of(array: pa.LargeBinaryArray) -> tuple[Bytes, Ints, Ints]:
    """The inverse of `gather`: an array's buffer, and where each value starts and ends in it."""
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return np.frombuffer(data or b"", np.uint8, bounds[-1]), bounds[:-1], bounds[1:]


def runs_of(numbers: Ints) -> list[slice]:
    """The stretches of equal neighbours."""
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1] - 1)).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(numbers)])]
