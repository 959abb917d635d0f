"""The fast parser: every ordinary member of a buffer at once, as array operations.

It finds the blocks that look like headers and verifies each as the plain parser would. Look-alikes
inside a member's data are found too: the scanner keeps only those that the chain of sizes reaches.
Whatever is unusual is simply not found, and so falls to the plain parser.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .buffers import Bytes, Ints, Mask, Ranges, gather
from .header import CHKSUM, MAGIC, MAX_HEADER_BYTES, NAME, PREFIX, SIZE, TYPEFLAG
from .members import BLOCK, DIRECTORY, FILE, Members, padded

_HARMLESS_KEYWORDS = (b"mtime=", b"atime=", b"ctime=", b"uid=", b"gid=", b"uname=", b"gname=")


def find_members(buffer: Bytes, ranges: Ranges) -> Members:
    """Files and directories, each after at most one extended header, in these ranges of a tar."""
    blocks = buffer[: len(buffer) // BLOCK * BLOCK].reshape(-1, BLOCK)
    magic = np.ndarray(len(blocks), "<u4", buffer, MAGIC.start, (BLOCK,))
    found = np.flatnonzero(magic == int.from_bytes(b"usta", "little"))
    headers = blocks.take(found, axis=0)
    size, valid = _checked_sizes(headers)
    typeflag = np.ascontiguousarray(headers[:, TYPEFLAG])
    is_directory = (typeflag == ord("5")) & (size == 0)
    ordinary = valid & ((typeflag == ord("0")) | (typeflag == 0) | is_directory)

    start = found * BLOCK
    offset = start + BLOCK
    follows = np.flatnonzero(offset[:-1] + padded(size[:-1]) == start[1:])
    long_name = np.zeros((2, len(found)), np.int64)
    for flag, read in ((ord("x"), _pax_paths), (ord("L"), _gnu_paths)):
        extended = follows[typeflag[follows] == flag]
        extended = extended[valid[extended] & (size[extended] < MAX_HEADER_BYTES - BLOCK)]
        if len(extended):
            understood, long_name[:, extended + 1] = read(buffer, offset[extended], size[extended])
            ordinary[extended + 1] &= understood
            start[extended + 1] = offset[extended] - BLOCK

    shifts = ranges.shifts()
    stops = ranges.stops - shifts
    home = stops.searchsorted(start, "right")
    rows = np.flatnonzero(ordinary & (offset <= stops[home]))
    names = _names(headers, rows)
    name_start, name_size = long_name[:, rows]
    if name_size.any():
        names = pc.if_else(name_size > 0, gather(buffer, name_start, name_size), names)
    kind = np.where(is_directory[rows], DIRECTORY, FILE).astype(np.uint8)
    shift = shifts[home[rows]]
    return Members(names, start[rows] + shift, offset[rows] + shift, size[rows], kind)


def _checked_sizes(headers: Bytes) -> tuple[Ints, Mask]:
    size, size_is_octal = _octal(headers[:, SIZE])
    checksum = np.ascontiguousarray(headers[:, CHKSUM].T)
    stated, checksum_is_octal = _octal(checksum.T)
    # Half a block cannot overflow 16 bits, and narrow sums are the fast ones.
    halves = headers.reshape(-1, BLOCK // 2).sum(axis=1, dtype=np.uint16).astype(np.int64)
    summed = halves[::2] + halves[1::2] - checksum.sum(axis=0, dtype=np.uint16) + 8 * ord(" ")
    return size, size_is_octal & checksum_is_octal & (stated == summed)


def _octal(fields: Bytes) -> tuple[Ints, Mask]:
    """Fields of octal digits that end in one or two NULs or spaces."""
    digits = np.ascontiguousarray(fields.T) - np.uint8(ord("0"))
    ends = (digits[-2:] + np.uint8(ord("0"))) & ~np.uint8(ord(" ")) == 0
    valid = (digits[:-2].max(axis=0) < 8) & (ends[0] | (digits[-2] < 8)) & ends[1]
    number = np.zeros(len(fields), np.int64)
    for digit in digits[:-2]:
        number <<= 3
        number += digit
    return np.where(ends[0], number, (number << 3) + digits[-2]), valid


def _names(headers: Bytes, rows: Ints) -> pa.LargeBinaryArray:
    names = _strings(headers[rows, NAME])
    prefixed = headers[rows, PREFIX.start] != 0
    if prefixed.any():
        prefixed &= (headers[rows, MAGIC.stop - 2 : MAGIC.stop] == (ord("r"), 0)).all(axis=1)
        slash = pa.scalar(b"/", pa.large_binary())
        joined = pc.binary_join_element_wise(_strings(headers[rows, PREFIX]), names, slash)
        names = pc.if_else(prefixed, joined, names)
    return names


def _strings(fields: Bytes) -> pa.LargeBinaryArray:
    # Arrow ends each fixed-width string at its first NUL, as tar does.
    strings = pa.array(np.ascontiguousarray(fields).view(f"S{fields.shape[1]}").ravel())
    if isinstance(strings, pa.ChunkedArray):
        strings = strings.combine_chunks()
    return strings.cast(pa.large_binary())


def _gnu_paths(buffer: Bytes, offset: Ints, size: Ints) -> tuple[Mask, Ints]:
    understood = (size > 1) & (buffer[offset + size - 1] == 0) & (buffer[offset + size - 2] != 0)
    return understood, np.stack([offset, size - 1])


def _pax_paths(buffer: Bytes, offset: Ints, size: Ints) -> tuple[Mask, Ints]:
    """Walks all PAX headers in step, a record at a time, for where each one's path lies."""
    # Reading a little past a record is safe: the member's own header follows in the buffer.
    words = np.ndarray(len(buffer) - 7, "<u8", buffer, 0, (1,))
    understood = np.ones(len(offset), bool)
    path = np.zeros((2, len(offset)), np.int64)
    live, at, stop = np.arange(len(offset)), offset, offset + size
    for _ in range(len(_HARMLESS_KEYWORDS) + 1):
        first, second, third, fourth = words[at].view(np.uint8).reshape(-1, 8).T[:4]
        wide = third != ord(" ")
        digits = np.stack([first, second, np.where(wide, third, ord("0"))]) - np.uint8(ord("0"))
        length = np.array([100, 10, 1]) @ digits // np.where(wide, 1, 10)
        valid = (digits.max(axis=0) < 10) & (~wide | (fourth == ord(" "))) & (length > 10)
        end = at + length
        valid &= (end <= stop) & (buffer[np.minimum(end, stop) - 1] == ord("\n"))

        keyword = words[at + 3 + wide]
        is_path = _starts_with(keyword, b"path=")
        known = is_path.copy()
        for harmless in _HARMLESS_KEYWORDS:
            if known.all():
                break
            known |= _starts_with(keyword, harmless)
        valid &= known
        is_path &= valid
        value = (at + wide + len("10 path="))[is_path]
        path[:, live[is_path]] = value, end[is_path] - 1 - value

        understood[live[~valid]] = False
        more = valid & (end < stop)
        live, at, stop = live[more], end[more], stop[more]
        if not len(live):
            break
    understood[live] = False
    return understood, path


def _starts_with(words: Ints, prefix: bytes) -> Mask:
    bits = np.uint64((1 << 8 * len(prefix)) - 1)
    matches: Mask = words & bits == np.uint64(int.from_bytes(prefix, "little"))
    return matches
