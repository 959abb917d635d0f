"""Finds strings among millions of others, in eight bytes for each and with no Python objects.

Arrow's `index_in` would build its hash table anew for every batch.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from .._tar.buffers import Ints, ranges_of
from .._tar.members import names_text
from .encode import take_scattered

Hashes: TypeAlias = npt.NDArray[np.uint64]
Spelling: TypeAlias = Callable[[pa.LargeBinaryArray], pa.LargeBinaryArray]

# So many strings are hashed at a time, which keeps the work in the processor's cache.
STEP = 1 << 16
_FIRST_BYTES = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_SPELLED_ONE_WAY = b"0123456789abcdefghijklmnopqrstuvwxyz-_./"


class Lookup:
    """A sorted array of entries. Each is a string's hash, with its row in the lowest bits."""

    def __init__(self, strings: pa.ChunkedArray, loosely: Spelling | None = None) -> None:
        """None of the strings may be null. Those that `loosely` spells alike share a hash."""
        self.strings, self._loosely = strings, loosely or _unchanged
        self._row_bits = np.uint64((1 << len(strings).bit_length()) - 1)
        self._entries = entries = _hashes(strings, self._loosely)
        for start in range(0, len(entries), STEP):
            some = entries[start : start + STEP]
            some &= ~self._row_bits
            some |= np.arange(start, start + len(some), dtype=np.uint64)
        entries.sort()

    def rows_of(self, strings: pa.LargeBinaryArray, other_than: Ints | None = None) -> Ints:
        """The first row that holds each string, or -1. `other_than` passes over a row for each."""
        return self._search(strings, _unchanged, other_than)

    def rows_near(self, strings: pa.LargeBinaryArray) -> Ints:
        """The first row that holds each string in any spelling, or -1."""
        return self._search(strings, self._loosely, None)

    def take(self, rows: Ints) -> pa.LargeBinaryArray:
        return take_scattered(self.strings, rows).cast(pa.large_binary())

    def repeated(self) -> Iterator[pa.LargeBinaryArray]:
        """Each string that an earlier row holds too, some at a time."""
        for start in range(0, len(self._entries), STEP):
            hashes = self._entries[start : start + STEP + 1] & ~self._row_bits
            rows = self._rows_at(start + 1 + np.flatnonzero(hashes[1:] == hashes[:-1]))
            if len(rows) and len(rows := rows[self.rows_of(self.take(rows)) != rows]):
                yield self.take(rows)

    def _search(
        self, strings: pa.LargeBinaryArray, spelled: Spelling, other_than: Ints | None
    ) -> Ints:
        rows, asked = np.full(len(strings), -1), np.arange(len(strings))
        hashes = _hash_words(self._loosely(strings)) & ~self._row_bits
        places, strings = self._entries.searchsorted(hashes), spelled(strings)
        # Different strings can share a hash, so those that are not found try the next entry.
        while len(asked := asked[places[asked] < len(self._entries)]):
            asked = asked[self._entries[places[asked]] & ~self._row_bits == hashes[asked]]
            candidates = self._rows_at(places[asked])
            is_equal = pc.equal(spelled(self.take(candidates)), strings.take(asked))
            is_found = is_equal.fill_null(False).to_numpy(zero_copy_only=False)
            if other_than is not None:
                is_found &= candidates != other_than[asked]
            rows[asked[is_found]] = candidates[is_found]
            asked = asked[~is_found]
            places[asked] += 1
        return rows

    def _rows_at(self, places: Ints) -> Ints:
        return (self._entries[places] & self._row_bits).astype(np.int64)


def set_digest(strings: pa.Array) -> str:
    """The same for the same set of strings, in any order. Saved states hold it."""
    hashes = _hashes(pa.chunked_array([strings]), _unchanged)
    hashes.sort()
    is_new = np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)]
    return hashlib.sha256(hashes[is_new].astype("<u8", copy=False).data).hexdigest()


def as_bytes(values: pa.Array) -> pa.Array | None:
    """Strings as their bytes, without a copy, and integers as their digits. None for others."""
    if pa.types.is_integer(values.type):
        values = values.cast(pa.large_string())
    if values.type in (pa.string(), pa.binary()):
        return values.cast(pa.binary())
    is_text = values.type in (pa.large_string(), pa.large_binary())
    return values.cast(pa.large_binary()) if is_text else None


def normal_keys(keys: pa.Array) -> pa.Array:
    """Keys without a leading "./", and in one Unicode form. `keys` itself if all are so already.

    `tar -C folder .` writes that prefix, and macOS spells an accent as a letter of its own.
    """
    unchecked = keys.view(pa.string() if keys.type == pa.binary() else pa.large_string())
    if not pc.string_is_ascii(unchecked).false_count and not pc.starts_with(keys, "./").true_count:
        return keys
    text = pc.replace_substring_regex(names_text(keys), r"^(\./)+", "")
    return pc.utf8_normalize(text, "NFD").cast(keys.type)


def loose_keys(keys: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    """Without the differences that arise by mistake: case, backslashes, spaces at the ends.

    The keys must be normal ones.
    """
    data, starts, _ = ranges_of(keys)
    if not len(keys) or not bytes(data[starts[0] :]).translate(None, _SPELLED_ONE_WAY):
        return keys
    text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(names_text(keys))), "\\", "/")
    return normal_keys(text.cast(pa.large_binary()))


def _unchanged(strings: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    return strings


def _hashes(strings: pa.ChunkedArray, spelled: Spelling) -> Hashes:
    hashes, filled = np.empty(len(strings), np.uint64), 0
    for chunk in strings.chunks:
        for start in range(0, len(chunk), STEP):
            some = _hash_words(spelled(chunk[start : start + STEP].cast(pa.large_binary())))
            hashes[filled : filled + len(some)] = some
            filled += len(some)
    return hashes


def _hash_words(strings: pa.LargeBinaryArray) -> Hashes:
    """Mixes in the next eight bytes of all strings at once, until the longest has ended."""
    if not len(strings):
        return np.empty(0, np.uint64)
    data, starts, ends = ranges_of(strings)
    padded = np.concatenate([data[starts[0] :], np.zeros(8, np.uint8)])
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=1)
    at, left, rows = starts - starts[0], ends - starts, np.arange(len(strings))
    hashes = _mixed(left.astype(np.uint64) + np.uint64(1 << 32))
    while len(rows):
        hashes[rows] = _mixed(hashes[rows] ^ (words[at] & _FIRST_BYTES[np.minimum(left, 8)]))
        goes_on = left > 8
        at, left, rows = at[goes_on] + 8, left[goes_on] - 8, rows[goes_on]
    return hashes


def _mixed(numbers: Hashes) -> Hashes:
    for _ in range(2):
        numbers *= np.uint64(0x9E3779B97F4A7C15)
        numbers ^= numbers >> np.uint64(32)
    return numbers
