"""Cuts parts down to size, by what their members decompress and decode to."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from .. import _sizes
from .._columns.arrays import weight
from .._columns.chunk import HEAD, Chunk
from .._columns.selection import Selection
from .._errors import OR_SKIP, SampleError, ShardError, WebDatasetError
from .._options import LARGEST_MEMBER
from .._storage.compression import STEP, compression_of, decompress
from .._tar.buffers import Ints, runs_of
from .._tar.members import FILE
from .._tar.samples import Samples
from .part import Part

# The compressed members of one sample may together inflate to this many times `max_member_size`.
MEMBERS_PER_SAMPLE = 4


class _Content(NamedTuple):
    size: int = 0
    pieces: Iterable[bytes | memoryview] = ()
    problem: WebDatasetError | None = None


def bounded_parts(part: Part, selection: Selection) -> Iterator[Part]:
    for each in _by_size(part, selection):
        rows = _growing_members(each.chunk, selection)
        yield from _by_weight(each, rows, selection) if len(rows) else [each]


def _growing_members(chunk: Chunk, selection: Selection) -> Ints:
    """Those whose size does not tell the memory that their values take."""
    samples, codec_of = chunk.samples, selection.codecs.of
    if not any(codec_of(field).arrays_from is not None for field in samples.fields):
        return np.empty(0, np.int64)
    is_read = selection.needs_bytes(samples) & (samples.members.kind == FILE) & (chunk.size > 0)
    is_npy = is_read & samples.of_fields(lambda field: bool(codec_of(field).decode_split))
    grows = is_read & samples.of_fields(lambda field: codec_of(field).arrays_from is not None)
    # An `.npy` file can grow only if it is empty, and then it ends with its header's line end.
    starts = chunk.at if chunk.heads is None else np.where(chunk.size > HEAD, chunk.at, chunk.heads)
    grows[is_npy] = chunk.data[(starts + chunk.size - 1)[is_npy]] == ord("\n")
    return np.flatnonzero(grows)


def _by_weight(part: Part, rows: Ints, selection: Selection) -> Iterator[Part]:
    """Decodes these members, and hands out each run of samples whose values fill a part."""
    chunk, limit = part.chunk, _sample_limit(selection)
    samples, owners = chunk.samples, chunk.samples.owner[rows]
    data, places = chunk.places(rows)
    start = size = 0
    for run in runs_of(owners):
        of_sample = 0
        for row, at in zip(rows[run].tolist(), places[run].tolist(), strict=True):
            # A member that cannot be decoded is reported when its column is made.
            with suppress(Exception):
                codec = selection.codecs.of(samples.fields[samples.field[row]])
                chunk.values[row] = codec.decode(data.data[at : at + chunk.size[row]])
                of_sample += weight(chunk.values[row])
            if of_sample > limit:
                cause = f"the sample's members together decode past the limit of {limit} bytes"
                error = SampleError(cause, f"Select fewer with `columns`, {OR_SKIP}")
                chunk.problems |= dict.fromkeys(rows[run].tolist(), error)
                break
        size, stop = size + of_sample, int(owners[run.start]) + 1
        if size > _sizes.LARGEST_PART and stop < len(part):
            yield part.cut(start, stop)
            start, size, chunk.values = stop, 0, {}
    yield part.cut(start, len(part))


def _sample_limit(selection: Selection) -> int:
    return min(MEMBERS_PER_SAMPLE * selection.codecs.size_limit, LARGEST_MEMBER)


def _by_size(part: Part, selection: Selection) -> Iterator[Part]:
    samples, largest = part.chunk.samples, _sizes.LARGEST_PART
    needed = selection.needs_bytes(samples)
    compressed = samples.of_fields(selection.codecs.is_compressed)
    compressed &= needed & (samples.members.kind == FILE) & (samples.members.size > 0)
    if compressed.any():
        yield from _inflated(part, needed.tolist(), compressed.tolist(), selection)
    elif part.chunk.size[needed].sum() <= largest:
        yield part
    else:
        sizes = np.add.reduceat(part.chunk.size * needed, samples.bounds[:-1])
        numbers = sizes.cumsum() // largest + np.append(0, sizes[:-1] > largest).cumsum()
        yield from (part.cut(run.start, run.stop) for run in runs_of(numbers))


def _inflated(
    part: Part, needed: list[bool], compressed: list[bool], selection: Selection
) -> Iterator[Part]:
    samples, wanted = part.chunk.samples, np.flatnonzero(needed)
    data, places = part.chunk.places(wanted)
    stored = [data.data[:0]] * len(needed)
    for row, at, size in np.stack([wanted, places, part.chunk.size[wanted]], 1).tolist():
        stored[row] = data.data[at : at + size]
    bounds, codes = samples.bounds.tolist(), samples.field.tolist()
    contents: list[_Content] = []
    start = size = 0
    for sample in range(len(part)):
        rows = range(bounds[sample], bounds[sample + 1])
        members = {
            row: (stored[row], samples.fields[codes[row]]) for row in rows if compressed[row]
        }
        inflated = _inflated_members(members, selection)
        contents += [inflated.pop(row, _Content(len(stored[row]), [stored[row]])) for row in rows]
        size += sum(content.size for content in contents[-len(rows) :])
        if size > _sizes.LARGEST_PART or sample == len(part) - 1:
            cut = part.cut(start, sample + 1)
            yield replace(cut, chunk=_joined(cut.chunk.samples, contents))
            start, size = sample + 1, 0


def _inflated_members(
    members: dict[int, tuple[memoryview, str]], selection: Selection
) -> dict[int, _Content]:
    """The compressed members of one sample, by row."""
    contents, size, limit = {}, 0, _sample_limit(selection)
    for row, (data, field) in members.items():
        room = _sizes.LARGEST_PART - size
        contents[row] = _measured(data, field, selection.codecs.size_limit, room)
        size += contents[row].size
        if size > limit:
            cause = f"the sample's members together inflate past the limit of {limit} bytes"
            remedy = f"Select fewer with `columns`, {_as_bytes(field)}, {OR_SKIP}"
            return {row: _Content(problem=SampleError(cause, remedy)) for row in members}
    return contents


def _measured(data: memoryview, field: str, limit: int, room: int) -> _Content:
    """Past `room` a member is only measured, and inflated again if its sample is not refused."""
    compression = compression_of(bytes(data[:16]))
    remedy = f"Repair the member, {_as_bytes(field)}, {OR_SKIP}"
    if compression is None or compression == "zip":
        cause = "the member is not compressed as its suffix says"
        return _Content(problem=SampleError(cause, remedy))

    def pieces() -> Iterator[bytes]:
        steps = (bytes(data[at : at + STEP]) for at in range(0, len(data), STEP))
        return decompress(steps, compression)

    kept, size = [], 0
    try:
        for piece in pieces():
            size += len(piece)
            if size > limit:
                cause = f"the member inflates past max_member_size={limit}"
                remedy = f"Raise that limit if it is below 2 GB, {OR_SKIP}"
                return _Content(problem=SampleError(cause, remedy))
            if size <= room:
                kept.append(piece)
    except ShardError as error:
        return _Content(problem=SampleError(error.cause, remedy))
    return _Content(size, kept if size <= room else pieces())


def _joined(samples: Samples, contents: list[_Content]) -> Chunk:
    """Empties `contents`, so that the bytes are not held twice."""
    sizes = np.array([content.size for content in contents])
    problems = {row: content.problem for row, content in enumerate(contents) if content.problem}
    data, filled = np.empty(sizes.sum(), np.uint8), 0
    for piece in chain.from_iterable(content.pieces for content in contents):
        data.data[filled : filled + len(piece)] = piece
        filled += len(piece)
    contents.clear()
    return Chunk(samples, data, sizes.cumsum() - sizes, sizes, problems)


def _as_bytes(field: str) -> str:
    return f"keep it compressed with decoders={{{field.rpartition('.')[2]!r}: 'bytes'}}"
