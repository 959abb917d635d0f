"""Indexes as bytes: DALI's text format, which users share, and the one we keep in the cache.

DALI's first line holds the version and the number of lines that follow, one for each sample. A
member is its suffix, the offset of its data, its size and, in v1.2, its name. Nothing is escaped.

    v1.2 1
    jpg 512 3 a.jpg cls 1536 1 a.cls
"""

import codecs
import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import ShardError
from .buffers import gather
from .header import MAX_SIZE
from .members import BLOCK, FILE, Members
from .samples import Samples

KEPT_INDEX_VERSION = 1
REINDEX = (
    "Delete the index, write it again with `webdataset-builder index`, or pass index_files=False "
    "to do without"
)

_WORDS_PER_MEMBER = {b"v1.1": 3, b"v1.2": 4}
_WHITESPACE = np.zeros(256, bool)
_WHITESPACE[list(b" \t\r\n")] = True


class Listing(NamedTuple):
    members: Members
    """With links resolved."""
    named: bool = True
    """False for DALI's v1.1, which has suffixes only: line numbers stand in for the keys."""
    compressed: bool = False
    """If so, the offsets are those of the decompressed tar, and only the count is of use."""


def is_dali_index(data: bytes) -> bool:
    return data.removeprefix(codecs.BOM_UTF8).startswith(b"v1.")


def read_dali_index(data: bytes) -> Listing:
    """Line one is `<version> <samples>`; each other holds `<suffix> <offset> <size> [<name>]`s."""
    first_line, _, body = data.removeprefix(codecs.BOM_UTF8).partition(b"\n")
    version, *stated = first_line.split() or [b""]
    if version not in _WORDS_PER_MEMBER:
        raise ShardError("its index is not in DALI's format v1.1 or v1.2", REINDEX)
    width = _WORDS_PER_MEMBER[version]
    text = np.frombuffer(b" " + body + b" ", np.uint8)
    edges = np.flatnonzero(np.diff(_WHITESPACE[text])) + 1
    start, length = edges[::2], edges[1::2] - edges[::2]
    line = np.flatnonzero(text == ord("\n")).searchsorted(start)
    words_per_line = np.bincount(line)
    malformed = ShardError("its index is malformed or cut short", REINDEX)
    if (words_per_line % width).any() or stated != [b"%d" % np.count_nonzero(words_per_line)]:
        raise malformed

    def column(number: int) -> pa.LargeBinaryArray:
        return gather(text, start[number::width], length[number::width])

    try:
        offset, size = (column(number).cast(pa.int64()).to_numpy() for number in (1, 2))
    except pa.ArrowInvalid:
        raise malformed from None
    is_possible = (offset >= BLOCK) & (size >= 0) & (np.maximum(offset, size) < MAX_SIZE)
    if (offset % BLOCK).any() or not is_possible.all():
        raise malformed
    if version == b"v1.2":
        names = column(3)
    else:
        keys = pa.array(line[::width]).cast(pa.large_string()).cast(pa.large_binary())
        names = pc.binary_join_element_wise(keys, column(0), pa.scalar(b".", pa.large_binary()))
    members = Members.of_files(names, offset, size)
    # The shard decides the order of the rows, however its index is arranged.
    if (np.diff(offset) < 0).any():
        members = members[offset.argsort(kind="stable")]
    return Listing(members, named=version == b"v1.2")


def write_dali_index(samples: Samples) -> bytes:
    return dali_first_line(len(samples)) + dali_lines(samples)


def dali_first_line(count: int) -> bytes:
    return b"v1.2 %d\n" % count


def dali_lines(samples: Samples) -> bytes:
    members = samples.members
    unwritable = pc.match_substring_regex(members.names, r"[\s\v]").to_numpy(zero_copy_only=False)
    for row in np.flatnonzero(unwritable | (members.kind != FILE))[:1]:
        cause = "DALI's index format cannot hold sparse members, broken links or names with spaces"
        remedy = "Leave this shard without a sidecar: its index is then kept in the cache"
        raise samples.blame(ShardError(cause, remedy), row)

    def text(values: object) -> pa.LargeBinaryArray:
        return pa.array(values).cast(pa.large_string()).cast(pa.large_binary())

    space, newline = text([" ", "\n"])
    suffixes = text(samples.fields).take(samples.field)
    words = suffixes, text(members.offset), text(members.size), members.names
    entries = pc.binary_join_element_wise(*words, space)
    lines = pc.binary_join(pa.LargeListArray.from_arrays(samples.bounds, entries), space)
    body = pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), newline)
    return b"%b%b" % (body[0].as_py(), b"\n" if len(samples) else b"")


def write_kept_index(listing: Listing) -> bytes:
    """An Arrow IPC stream of one batch, then its CRC-32. No option enters it.

    A link has the offset and size of its target. The index of a compressed shard only counts.
    """
    members = listing.members
    batch = pa.record_batch(
        {"name": members.names, "offset": members.offset, "size": members.size},
    ).append_column("kind", pa.array(members.kind))
    facts = {"version": str(KEPT_INDEX_VERSION), "compressed": str(int(listing.compressed))}
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema.with_metadata(facts)) as writer:
        writer.write_batch(batch)
    stream: bytes = sink.getvalue().to_pybytes()
    return stream + _crc(stream)


def read_kept_index(data: bytes) -> Listing | None:
    """None if the file is damaged."""
    stream, crc = data[:-4], data[-4:]
    if len(stream) <= len(crc) or crc != _crc(stream):  # Four 0xFF bytes are their own CRC-32.
        return None
    reader = pa.ipc.open_stream(stream)
    batch = reader.read_next_batch()
    offset, size, kind = (batch[name].to_numpy() for name in ("offset", "size", "kind"))
    members = Members(batch["name"], np.full(len(batch), -1), offset, size, kind)
    return Listing(members, compressed=reader.schema.metadata[b"compressed"] == b"1")


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
