"""Finds strings among millions of others, with no Python object for each.

Arrow's `index_in` would build its hash table anew for every batch.
"""

import hashlib
from itertools import count

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from .._tar.buffers import Ints, ranges_of

# So many strings are hashed at a time, which keeps the work in the processor's cache.
STEP = 1 << 16
_FIRST_BYTES = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)


class Lookup:
    def __init__(self, strings: pa.LargeBinaryArray) -> None:
        """None of the strings may be null."""
        self._strings = strings
        for seed in count(1):
            self._seed, hashes = seed, _hashes(strings, seed)
            self._order = hashes.argsort()
            self._hashes = hashes[self._order]
            twins = np.flatnonzero(self._hashes[1:] == self._hashes[:-1])
            self.repeated = strings.take(self._order[twins])
            """The strings that come more than once."""
            # Otherwise two different strings share a hash, which another seed will part.
            if self.repeated.equals(strings.take(self._order[twins + 1])):
                break

    def rows_of(self, strings: pa.LargeBinaryArray) -> Ints:
        """Where each string stands among the known ones, or -1."""
        if not len(self._hashes):
            return np.full(len(strings), -1)
        places = self._hashes.searchsorted(_hashes(strings, self._seed))
        rows = self._order[np.minimum(places, len(self._order) - 1)]
        is_there = pc.equal(self._strings.take(rows), strings).fill_null(False)
        return np.where(is_there.to_numpy(zero_copy_only=False), rows, -1)

    def digest(self) -> str:
        """The same for the same set of strings, in any order. Saved states hold it."""
        is_new = np.ones(len(self._hashes), bool)
        is_new[1:] = self._hashes[1:] != self._hashes[:-1]
        return hashlib.sha256(self._hashes[is_new].astype("<u8", copy=False).data).hexdigest()


def as_bytes(values: pa.Array) -> pa.LargeBinaryArray | None:
    """Strings as their bytes and integers as their digits. None for any other type."""
    if pa.types.is_integer(values.type):
        values = values.cast(pa.large_string())
    is_text = values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    return values.cast(pa.large_binary()) if is_text else None


def _hashes(strings: pa.LargeBinaryArray, seed: int) -> npt.NDArray[np.uint64]:
    hashes = np.empty(len(strings), np.uint64)
    for start in range(0, len(strings), STEP):
        hashes[start : start + STEP] = _hash_words(strings[start : start + STEP], seed)
    return hashes


def _hash_words(strings: pa.LargeBinaryArray, seed: int) -> npt.NDArray[np.uint64]:
    """Mixes in the next eight bytes of all strings at once, until the longest has ended."""
    data, starts, ends = ranges_of(strings)
    padded = np.concatenate([data[starts[0] :], np.zeros(8, np.uint8)])
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=1)
    at, left, rows = starts - starts[0], ends - starts, np.arange(len(strings))
    hashes = _mixed(left.astype(np.uint64) + np.uint64(seed << 32))
    while len(rows):
        hashes[rows] = _mixed(hashes[rows] ^ (words[at] & _FIRST_BYTES[np.minimum(left, 8)]))
        goes_on = left > 8
        at, left, rows = at[goes_on] + 8, left[goes_on] - 8, rows[goes_on]
    return hashes


def _mixed(numbers: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    for _ in range(2):
        numbers *= np.uint64(0x9E3779B97F4A7C15)
        numbers ^= numbers >> np.uint64(32)
    return numbers
