"""Mends the length that a sound's header states, since decoders read no further than that.

A recorder that was killed leaves a length of 0, or the last one that it noted. One that writes to a
pipe leaves 0 or a huge number. Only a copy is mended, never the member.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

# What a writer states when it cannot know. sox's 0x7F000008, for AIFF, is the least of these.
SMALLEST_PLACEHOLDER = 0x7F000000
LONGEST_ID3_TAG = (1 << 28) - 1
# A FLAC file states its number of frames in the last 36 of these bits.
_FLAC_COUNT, _FLAC_COUNT_MASK = slice(21, 26), (1 << 36) - 1
_TRAILER = re.compile(rb"\0*+(\Z|[\r\n]+\Z|LIST|id3 |ID3|TAG|APETAGEX)")
# Encoders that can seek state an MP3's frames in its first one, and then, by a flag, its bytes.
_MP3_LENGTH = re.compile(rb"(?:Xing|Info)(?:\0\0\0[\3\7\x0b\x0f]....(....))?", re.DOTALL)


class Mended(NamedTuple):
    data: bytes
    is_cut: bool = False
    """The header states more bytes of sound than the file has."""
    is_confirmed: bool = False
    """The stated length is right, since the file's chunks add up."""
    flac_frames: int = 0
    """What a FLAC header stated before it was mended."""


class _Container(NamedTuple):
    """A format whose file is a row of chunks, each a tag, a size and a body."""

    first_chunk: int
    sound_tag: bytes
    byte_order: Literal["little", "big"]
    tag_width: int = 4
    size_width: int = 4
    alignment: int = 2
    overhead: int = 0
    """The bytes before a body that its size counts too."""
    preamble: int = 0
    """The bytes in the sound's chunk before the first sample."""


_WAV = _Container(12, b"data", "little")
_CONTAINERS = {
    b"RIFF": _WAV,
    b"RF64": _WAV,
    b"RIFX": _WAV._replace(byte_order="big"),
    b"FORM": _Container(12, b"SSND", "big", preamble=8),
    b"caff": _Container(8, b"data", "big", size_width=8, alignment=1, preamble=4),
    b"riff": _Container(40, b"data", "little", 16, 8, alignment=8, overhead=24),
}


def mend(data: bytes) -> Mended:
    if container := _CONTAINERS.get(data[:4]):
        return _mend_chunks(data, container)
    if data.startswith(b".snd"):  # In AU, the sound is all that follows the header.
        offset, stated = int.from_bytes(data[4:8]), int.from_bytes(data[8:12])
        is_cut = len(data) - offset < stated < SMALLEST_PLACEHOLDER
        return Mended(_replaced(data, 8, b"\xff" * 4), is_cut)
    start = _id3_tag_length(data)
    if data.startswith(b"fLaC", start):  # A count of 0 stands for "unknown".
        field = int.from_bytes(data[start : start + _FLAC_COUNT.stop][_FLAC_COUNT])
        unknown = (field & ~_FLAC_COUNT_MASK).to_bytes(5)
        mended = _replaced(data, start + _FLAC_COUNT.start, unknown)
        return Mended(mended, flac_frames=field & _FLAC_COUNT_MASK)
    return Mended(data)


def with_whole_length(data: bytes) -> bytes:
    """Mended for FFmpeg, which trusts a stated length only in formats made of chunks."""
    return mend(data).data if data[:4] in _CONTAINERS else data


def stated_mp3_size(data: bytes) -> int | None:
    """In bytes. It is 0 for an MP3 that states only its frames, and None if it states neither."""
    start = _id3_tag_length(data)
    match = _MP3_LENGTH.search(data, start, start + 64)
    if not match:
        return None
    return start + int.from_bytes(match[1]) if match[1] else 0


def padded_mp3(data: bytes) -> bytes:
    """An MP3 that states no length is taken to keep its first frame's bit rate, which can be 20
    times that of the rest. An empty tag at the end makes that estimate too long, not too short."""
    size = min(20 * len(data), LONGEST_ID3_TAG)
    return (
        data + b"ID3\3\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + bytes(size)
    )


def _mend_chunks(data: bytes, container: _Container) -> Mended:
    chunks = _chunks(data, container.first_chunk, container)
    body = next((body for tag, body, _ in chunks if tag == container.sound_tag), None)
    if body is None:
        return Mended(data)
    # RF64 keeps its sizes in a chunk of their own, which comes first.
    width = 8 if data[:4] == b"RF64" else container.size_width
    at = 28 if data[:4] == b"RF64" else body - width
    stated = int.from_bytes(data[at : at + width], container.byte_order) - container.overhead
    room = len(data) - body
    if stated > room:
        if stated + container.overhead < SMALLEST_PLACEHOLDER:
            return Mended(data, is_cut=True)
    elif stated >= container.preamble and _are_chunks(data, body + stated, container):
        # In Wave64, libsndfile would take the chunks after the sound for more of it.
        return Mended(data[: body + stated] if data[:4] == b"riff" else data, is_confirmed=True)
    elif stated > container.preamble and _is_trailer(data[body + stated :], container):
        return Mended(data)
    data = _replaced(data, at, (room + container.overhead).to_bytes(width, container.byte_order))
    return Mended(data)


def _chunks(data: bytes, start: int, container: _Container) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's tag, and where its body starts and ends."""
    while (body := start + container.tag_width + container.size_width) <= len(data):
        size = int.from_bytes(data[body - container.size_width : body], container.byte_order)
        end = body + max(0, size - container.overhead)
        tag = data[start : start + 4]
        if not (tag.isascii() and tag.decode().isprintable()):
            return
        yield tag, body, end
        start = end + -end % container.alignment


def _are_chunks(data: bytes, start: int, container: _Container) -> bool:
    """Whether whole chunks, if anything, lie between `start` and the end of the file."""
    chunks = _chunks(data, start + -start % container.alignment, container)
    return 0 <= len(data) - max((end for *_, end in chunks), default=start) < container.alignment


def _is_trailer(rest: bytes, container: _Container) -> bool:
    """Whether what follows the stated sound is padding, a tag or a chunk, and not more sound."""
    chunks = (next(_chunks(rest, start, container), None) for start in range(container.alignment))
    has_chunk = any(chunk and chunk[2] <= len(rest) for chunk in chunks)
    return has_chunk or bool(_TRAILER.match(rest))


def _id3_tag_length(data: bytes) -> int:
    if not data.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(data[6:10])))


def _replaced(data: bytes, at: int, new: bytes) -> bytes:
    return b"".join([data[:at], new, memoryview(data)[at + len(new) :]])
