"""A tar's headers. `read_member` reads one member, in any dialect, and defines what a tar holds.

A member is a header block and its data, after any number of extended headers (PAX records, GNU
long names) that override the header's fields. Field names are those of POSIX.
"""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import HeaderChecksumError, damaged
from .buffers import Bytes, Ints, Mask, Ranges, gather
from .members import (
    BLOCK,
    DIRECTORY,
    FILE,
    HARD_LINK,
    SPARSE,
    SPECIAL,
    SYMBOLIC_LINK,
    Member,
    Members,
    name_text,
    padded,
)

NAME, SIZE, CHKSUM = slice(0, 100), slice(124, 136), slice(148, 156)
TYPEFLAG, LINKNAME, MAGIC, PREFIX = 156, slice(157, 257), slice(257, 263), slice(345, 500)
POSIX_MAGIC = b"ustar\0"

# All that may come between one member's data and the next one's.
MAX_HEADER_BYTES = 1 << 20
MAX_SIZE = 1 << 56

_KINDS = {
    **dict.fromkeys(b"0\x007", FILE),
    **dict.fromkeys(b"5D", DIRECTORY),
    ord("1"): HARD_LINK,
    ord("2"): SYMBOLIC_LINK,
    ord("S"): SPARSE,
}
_WITHOUT_DATA = b"123456"
_EXTENDED = b"xXgLK"
_RECORD = re.compile(rb"(\d{1,7}) ([^=]+)=")


class Incomplete(NamedTuple):
    """The buffer ends inside a member's headers."""

    needed: int


def read_member(buffer: memoryview, start: int) -> Member | Incomplete:
    """The member whose headers open `buffer`, which lies at offset `start` of the tar."""
    overrides: dict[bytes, bytes] = {}
    at = 0
    while True:
        if len(buffer) < at + BLOCK:
            return Incomplete(at + BLOCK)
        header = bytes(buffer[at : at + BLOCK])
        size = checked_size(header)
        if size is None:
            cause = "a header's checksum is wrong"
            raise damaged(cause, offset=start + at, kind=HeaderChecksumError)
        at += BLOCK
        if header[TYPEFLAG] not in _EXTENDED:
            break
        _check_header_bytes(at + size, start)
        if len(buffer) < at + size:
            return Incomplete(at + padded(size) + BLOCK)
        overrides |= _overrides(header[TYPEFLAG], bytes(buffer[at : at + size]), start + at)
        at += padded(size)
        if header[TYPEFLAG] == ord("g"):
            # A global header belongs to no member, and may be all that an archive holds.
            return Member(b"", start, start + at, 0, DIRECTORY)

    kind = _KINDS.get(header[TYPEFLAG], SPECIAL)
    map_continues = kind == SPARSE and header[482]
    while map_continues:
        _check_header_bytes(at + BLOCK, start)
        if len(buffer) < at + BLOCK:
            return Incomplete(MAX_HEADER_BYTES)
        map_continues = buffer[at + 504]
        at += BLOCK
    if any(keyword.startswith(b"GNU.sparse.") for keyword in overrides):
        kind = SPARSE
    name = overrides.get(b"GNU.sparse.name") or overrides.get(b"path") or header_name(header)
    if stated := overrides.get(b"size"):
        size = int(stated) if stated.isdigit() and len(stated) < 20 else MAX_SIZE
    if size >= MAX_SIZE:
        raise damaged("a header states an impossible size", member=name_text(name), offset=start)
    link = b""
    if kind in (HARD_LINK, SYMBOLIC_LINK):
        link = overrides.get(b"linkpath") or _string(header[LINKNAME])
    size = 0 if header[TYPEFLAG] in _WITHOUT_DATA else size
    return Member(name, start, start + at, size, kind, link)


def checked_size(header: bytes) -> int | None:
    """The size that a block states, or None if the block is not a valid header."""
    if len(header) != BLOCK:
        return None
    stated = _number(header[CHKSUM])
    summed = header[: CHKSUM.start] + b" " * 8 + header[CHKSUM.stop :]
    # Some old writers summed signed bytes.
    if stated == sum(summed) or stated == np.frombuffer(summed, np.int8).sum():
        return _number(header[SIZE])
    return None


def header_name(header: bytes) -> bytes:
    prefix = _string(header[PREFIX]) if header[MAGIC] == POSIX_MAGIC else b""
    return prefix + b"/" + _string(header[NAME]) if prefix else _string(header[NAME])


def pax_records(data: bytes, offset: int) -> dict[bytes, bytes]:
    """Records of the form `<length> <keyword>=<value>\\n`, the length counting all of it."""
    records = {}
    at, stop = 0, len(data.rstrip(b"\0"))
    while at < stop:
        record = _RECORD.match(data, at)
        end = at + int(record[1]) if record else 0
        if not record or not record.end() < end <= stop or data[end - 1] != ord("\n"):
            raise damaged("a PAX record is malformed", offset=offset + at)
        records[record[2]] = data[record.end() : end - 1]
        at = end
    return records


def _overrides(typeflag: int, data: bytes, offset: int) -> dict[bytes, bytes]:
    if typeflag in b"LK":
        return {b"path" if typeflag == ord("L") else b"linkpath": data.rstrip(b"\0")}
    return pax_records(data, offset)


def _check_header_bytes(count: int, start: int) -> None:
    if count > MAX_HEADER_BYTES:
        cause = f"a member's extended headers pass the limit of {MAX_HEADER_BYTES} bytes"
        raise damaged(cause, offset=start)


def _string(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:  # GNU's base-256
        return int.from_bytes(field[1:])
    digits = field.strip(b" \0")
    return None if digits.strip(b"01234567") else int(digits or b"0", 8)


# The fast parser reads every ordinary member of a buffer at once, as array operations. It finds the
# blocks that look like headers and verifies each as `read_member` would. Look-alikes inside a
# member's data are found too: the scanner keeps only those that the chain of sizes reaches.
# Whatever is unusual is simply not found, and so falls to `read_member`.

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
