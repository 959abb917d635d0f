"""Sound, through libsndfile: all of it or an error, whatever length its header states."""

import io
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, Literal, NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

FRAMES_AT_ONCE = 1 << 22
# An encoder's padding can leave this much of an MP3 unread: two frames of the largest size.
MP3_PADDING = 2 * 1441
_MP3_GOES_ON = re.compile(rb"(TAG.{125})?(\xff[\xe0-\xff]|ID3)", re.DOTALL)
_FLAC_STREAM_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_OGG_STREAM_START = b"OggS\0\2"


class Sound(NamedTuple):
    array: NDArray[np.float32]
    """The channels, averaged."""
    sampling_rate: int


class DoubtfulSoundError(ValueError):
    """libsndfile fails, or may not have given all. A user meets this only without torchcodec."""

    def __str__(self) -> str:
        return f"{self.args[0]}; install torchcodec, which may read it"


class _Decoder(soundfile.SoundFile):
    def __init__(self, data: bytes) -> None:
        self.source = io.BytesIO(data)
        super().__init__(self.source)

    def seekable(self) -> bool:
        """Otherwise `read` seeks after each call, which fails where the length is unknown."""
        return False

    @property
    def is_lossless(self) -> bool:
        return bool(self.subtype.startswith(("PCM", "FLOAT")))

    def read_all(self, expected: int = 0) -> NDArray[np.float32]:
        """In blocks, so that memory follows the sound that is there and not a header's claim.

        Asking for one frame more than is `expected` finds the end in a single call.
        """
        blocks: list[NDArray[np.float32]] = []
        left, size = self.frames, min(expected + 1 if expected else self.frames, FRAMES_AT_ONCE)
        while True:
            block = self.read(size, "float32")
            blocks.append(block.mean(axis=1) if block.ndim > 1 else block)
            left -= len(block)
            if len(block) < size or not left:
                break
            size = min(left, FRAMES_AT_ONCE)
        is_snug = len(blocks) == 1 and len(block) >= size - 1
        return blocks[0] if is_snug else np.concatenate(blocks)


def read_sound(file: IO[bytes], sampling_rate: int | None) -> Sound:
    try:
        array, rate = _read(file.read(), lambda _: True)
    except soundfile.LibsndfileError as error:
        raise DoubtfulSoundError(f"libsndfile fails on it ({error.error_string})") from error
    if sampling_rate not in (None, rate):
        array = soxr.resample(array, rate, sampling_rate)
    return Sound(array, sampling_rate or rate)


def read_lossless_sound(data: bytes, sampling_rate: int | None) -> Sound | None:
    """None unless libsndfile reads it as any other decoder would: lossless, and not resampled."""

    def is_exact(decoder: _Decoder) -> bool:
        # In VOC, libsndfile takes the headers of later blocks for samples.
        is_lossless = decoder.is_lossless and decoder.format != "VOC"
        return is_lossless and sampling_rate in (None, decoder.samplerate)

    try:
        return _read(data, is_exact)
    except (soundfile.SoundFileError, DoubtfulSoundError):
        return None


def write_sound(array: Any, sampling_rate: int, dtype: str = "float32") -> bytes:
    """A WAV that keeps every sample of that type as it is. Channels come first."""
    subtypes = {"int16": "PCM_16", "int32": "PCM_32", "float32": "FLOAT", "float64": "DOUBLE"}
    if dtype not in subtypes:
        raise ValueError(f"a sound must be of {' or '.join(subtypes)}, not of {dtype}")
    file = io.BytesIO()
    soundfile.write(file, np.asarray(array, dtype).T, sampling_rate, subtypes[dtype], format="WAV")
    return file.getvalue()


def _read(data: bytes, accepts: Callable[[_Decoder], bool]) -> Sound:
    mended = mend(data)
    with _Decoder(mended.data) as decoder:
        if not accepts(decoder):
            raise DoubtfulSoundError("libsndfile may not read it exactly")
        if decoder.format == "OGG" and data.count(_OGG_STREAM_START) > 1:
            raise DoubtfulSoundError("it has several streams, and libsndfile reads one")
        try:
            array = decoder.read_all(mended.flac_frames)
        except soundfile.LibsndfileError:
            if not mended.flac_frames or len(_FLAC_STREAM_START.findall(data)) > 1:
                raise
            with _Decoder(data) as as_stated:  # What follows the stated frames may be a tag.
                array = as_stated.read_all()
        unread = decoder.source.read()
        # FFmpeg reads a file that is cut between two frames, and so must we: many writers state
        # a few bytes too many.
        is_cut_in_a_frame = mended.is_cut and decoder.is_lossless and unread
        if is_cut_in_a_frame or len(array) < mended.flac_frames:
            raise DoubtfulSoundError("it is shorter than its header states")
        if decoder.format == "MP3" and _MP3_GOES_ON.match(unread):
            if not mp3_states_length(data):
                with _Decoder(padded_mp3(data)) as padded:
                    array, unread = padded.read_all(), data[padded.source.tell() :]
            if len(unread) > MP3_PADDING:
                raise DoubtfulSoundError("it goes on past the length that its header states")
        if not len(array) and not mended.is_confirmed:
            raise DoubtfulSoundError("libsndfile finds no sound in it")
        return Sound(array, decoder.samplerate)


# What a writer states when it cannot know. sox's 0x7F000008, for AIFF, is the least of these.
SMALLEST_PLACEHOLDER = 0x7F000000
LONGEST_ID3_TAG = (1 << 28) - 1
# A FLAC file states its number of frames in the last 36 of these bits.
_FLAC_COUNT, _FLAC_COUNT_MASK = slice(21, 26), (1 << 36) - 1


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


def mp3_states_length(data: bytes) -> bool:
    """Encoders that can seek put it in the first frame, under one of two tags."""
    start = _id3_tag_length(data)
    return any(tag in data[start : start + 64] for tag in (b"Xing", b"Info"))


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
    elif stated > container.preamble:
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


def _id3_tag_length(data: bytes) -> int:
    if not data.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(data[6:10])))


def _replaced(data: bytes, at: int, new: bytes) -> bytes:
    return b"".join([data[:at], new, memoryview(data)[at + len(new) :]])
