"""The way back: members to the bytes of a tar.

The bytes are those that `tarfile` writes in the PAX format for files of mode 644 with no owner and
no time, so equal members always give an equal tar. `tarfile` is the plain path. The fast one builds
the headers of short ASCII names all at once.
"""

import tarfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .buffers import Bytes, Ints, Mask, gather, ranges_of, runs_of
from .header import CHKSUM, NAME, SIZE
from .members import BLOCK, Members, padded
from .samples import Samples

# A header states a size in eleven octal digits.
LARGEST_STATED_SIZE = 8**11 - 1
# From this mean size on, a call for each member costs less than a second copy of the data.
SMALLEST_UNJOINED = 8 << 10
SLICE_SIZE = 4 << 20


class Contents(NamedTuple):
    """Samples with their bytes. Any number of them, one after another, make a tar."""

    samples: Samples
    data: Bytes
    """Each member lies here at its `offset`. It may be a whole tar, mapped."""

    def in_slices(self, size: int = SLICE_SIZE) -> Iterator["Contents"]:
        """Runs of samples that take about `size` bytes in a tar, to bound what is copied."""
        samples = self.samples
        ends = (BLOCK + padded(samples.members.size)).cumsum()[samples.bounds[1:] - 1]
        return (Contents(samples[run], self.data) for run in runs_of(ends // size))


def header(name: bytes, size: int) -> bytes:
    """All that comes before a member's data, extended headers included."""
    info = tarfile.TarInfo(name.decode(errors="surrogateescape"))
    info.size = size
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


_BLANK = np.frombuffer(header(b"", 0), np.uint8)
_BLANK_SUM = int(bytes(_BLANK[CHKSUM][:6]), 8)


def headers(members: Members) -> pa.LargeBinaryArray:
    """`header` of every member."""
    is_short = _fits_one_block(members)
    short = members[np.flatnonzero(is_short)]
    blocks = np.tile(_BLANK, (len(short), 1))
    letters, start, end = ranges_of(short.names)
    width = int((end - start).max(initial=0))
    blocks[:, :width][np.arange(width) < (end - start)[:, None]] = letters
    digits = _octal_digits(short.size, 11)
    blocks[:, SIZE.start : SIZE.start + 11] += digits
    sums = _BLANK_SUM + blocks[:, :width].sum(1, np.int64) + digits.sum(1, np.int64)
    blocks[:, CHKSUM.start : CHKSUM.start + 6] = _octal_digits(sums, 6) + ord("0")
    buffers = [None, pa.py_buffer(np.arange(len(short) + 1) * BLOCK), pa.py_buffer(blocks)]
    built = pa.Array.from_buffers(pa.large_binary(), len(short), buffers)
    if is_short.all():
        return built
    extended = pa.array(_extended_headers(members, ~is_short), pa.large_binary())
    rows = np.append(np.flatnonzero(is_short), np.flatnonzero(~is_short))
    return pa.concat_arrays([built, extended]).take(rows.argsort())


def packed_sizes(members: Members) -> Ints:
    """The bytes that each member takes in a tar, with its headers and its padding."""
    sizes = BLOCK + padded(members.size)
    is_extended = ~_fits_one_block(members)
    lengths = np.array(list(map(len, _extended_headers(members, is_extended))), np.int64)
    sizes[is_extended] += lengths - BLOCK
    return sizes


def pack(members: Members, data: Bytes) -> Iterator[memoryview]:
    """The members as they stand in a tar, in pieces to be written one after another."""
    blocks, start, end = ranges_of(headers(members))
    size, padding = members.size, padded(members.size) - members.size
    if size.sum() >= SMALLEST_UNJOINED * len(members):
        zeros = memoryview(bytes(BLOCK))
        for row in np.stack([start, end, members.offset, members.offset + size, padding], 1):
            header_start, header_end, data_start, data_end, filler = row.tolist()
            yield blocks.data[header_start:header_end]
            yield data.data[data_start:data_end]
            yield zeros[:filler]
        return
    bodies, body_start, _ = ranges_of(gather(data, members.offset, size))
    joined = np.concatenate([np.zeros(BLOCK, np.uint8), blocks, bodies])
    starts = np.stack([BLOCK + start, BLOCK + len(blocks) + body_start, np.zeros_like(start)], 1)
    sizes = np.stack([end - start, size, padding], 1)
    yield ranges_of(gather(joined, starts.ravel(), sizes.ravel()))[0].data


def end_of_archive(position: int) -> bytes:
    """Two blocks of zeros, and more up to a whole record, for a tar of `position` bytes so far."""
    return bytes(2 * BLOCK + -(position + 2 * BLOCK) % tarfile.RECORDSIZE)


def _fits_one_block(members: Members) -> Mask:
    letters, start, end = ranges_of(members.names)
    beyond_ascii = np.flatnonzero(letters > 127)
    is_ascii = beyond_ascii.searchsorted(start) == beyond_ascii.searchsorted(end)
    fits: Mask = is_ascii & (end - start <= NAME.stop) & (members.size <= LARGEST_STATED_SIZE)
    return fits


def _extended_headers(members: Members, chosen: Mask) -> list[bytes]:
    names = members.names.filter(chosen).to_pylist()
    return list(map(header, names, members.size[chosen].tolist()))


def _octal_digits(numbers: Ints, count: int) -> Bytes:
    digits: Bytes = (numbers[:, None] >> 3 * np.arange(count)[::-1] & 7).astype(np.uint8)
    return digits
