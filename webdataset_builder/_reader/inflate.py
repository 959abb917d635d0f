"""Decompresses members that are compressed by themselves, and cuts parts down to size."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._columns.selection import Selection
from .._columns.table import Chunk
from .._errors import OR_SKIP, SampleError, ShardError, WebDatasetError
from .._storage.compression import STEP, compression_of, decompress
from .._tar.members import FILE
from .part import Part, runs_of

# Well under the 2 GB that an Arrow column can hold. A larger sample makes a part by itself.
LARGEST_PART = 32 << 20


def bounded_parts(part: Part, selection: Selection) -> Iterator[Part]:
    samples = part.chunk.samples
    needed = selection.needs_bytes(samples)
    compressed = (
        np.array(list(map(selection.is_compressed, samples.fields)))[samples.field] & needed
    )
    if compressed.any():
        yield from _inflated(part, needed.tolist(), compressed.tolist(), selection.size_limit)
    elif part.chunk.size[needed].sum() <= LARGEST_PART:
        yield part
    else:
        sizes = np.add.reduceat(part.chunk.size * needed, samples.bounds[:-1])
        numbers = sizes.cumsum() // LARGEST_PART + np.append(0, sizes[:-1] > LARGEST_PART).cumsum()
        yield from (part.cut(start, stop) for start, stop in runs_of(numbers))


def _inflated(part: Part, needed: list[bool], compressed: list[bool], limit: int) -> Iterator[Part]:
    chunk = part.chunk
    bounds, data = chunk.samples.bounds.tolist(), chunk.data.data
    spans = list(zip(chunk.at.tolist(), chunk.size.tolist(), strict=True))
    contents: list[bytes | memoryview] = []
    problems: dict[int, WebDatasetError] = {}
    start = total = 0
    for sample in range(len(part)):
        for row in range(bounds[sample], bounds[sample + 1]):
            at, size = spans[row]
            content: bytes | memoryview = data[at : at + size] if needed[row] else b""
            if compressed[row] and size and chunk.samples.members.kind[row] == FILE:
                field = chunk.samples.fields[chunk.samples.field[row]]
                try:
                    content = _inflate(bytes(content), field, limit)
                except SampleError as error:
                    content, problems[len(contents)] = b"", error
            contents.append(content)
            total += len(content)
        if total > LARGEST_PART or sample == len(part) - 1:
            piece, sizes = part.cut(start, sample + 1), np.array(list(map(len, contents)))
            joined = np.frombuffer(b"".join(contents), np.uint8)
            inflated = Chunk(piece.chunk.samples, joined, sizes.cumsum() - sizes, sizes, problems)
            yield replace(piece, chunk=inflated)
            contents, problems, start, total = [], {}, sample + 1, 0


def _inflate(data: bytes, field: str, limit: int) -> bytes:
    compression, suffix = compression_of(data), field.rpartition(".")[2]
    remedy = f"Repair the member, keep it as it is with decoders={{{suffix!r}: 'bytes'}}, {OR_SKIP}"
    if compression in (None, "zip"):
        raise SampleError("the member is not compressed as its suffix says", remedy)

    def pieces() -> Iterator[bytes]:
        return decompress((data[at : at + STEP] for at in range(0, len(data), STEP)), compression)

    kept, size = [], 0
    try:
        # A large member is measured before it is held, so that refusing one takes little memory.
        for piece in pieces():
            size += len(piece)
            if size > limit:
                cause = f"the member inflates past max_member_size={limit}"
                raise SampleError(cause, f"Raise that limit if it is below 2 GB, {OR_SKIP}")
            if size <= LARGEST_PART:
                kept.append(piece)
    except ShardError as error:
        raise SampleError(error.cause, remedy) from None
    return b"".join(kept if size <= LARGEST_PART else pieces())
