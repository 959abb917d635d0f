"""The plain parser: one member at a time, in every dialect. It defines what a tar holds.

A member is a header block and its data, after any number of extended headers (PAX records, GNU
long names) that override the header's fields. Field names are those of POSIX.
"""

import re
from typing import NamedTuple

import numpy as np

from .._errors import HeaderChecksumError, damaged
from .members import (
    BLOCK,
    DIRECTORY,
    FILE,
    HARD_LINK,
    SPARSE,
    SPECIAL,
    SYMBOLIC_LINK,
    Member,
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
