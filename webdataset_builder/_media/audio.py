"""Sound, through libsndfile: all of it or an error, whatever length its header states."""

import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from .resize import Draw, is_positive
from .video import stated_duration

FRAMES_AT_ONCE = 1 << 22
LONGEST_DURATION = 3600
# libsndfile reports this for a length that it does not know.
UNKNOWN_FRAMES = (1 << 63) - 1
# The resampler's filter reaches fewer samples than this, at the lower of its two rates.
RESAMPLING_MARGIN = 256
# An encoder's padding can leave two frames of an MP3 unread: so many bytes, or samples.
MP3_PADDING = 2 * 1441
_MP3_GOES_ON = re.compile(rb"(TAG.{125})?(\xff[\xe0-\xff]|ID3)", re.DOTALL)
_FLAC_STREAM_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_OGG_STREAM_START = b"OggS\0\2"

Samples = NDArray[np.float32]


class Sound(NamedTuple):
    samples: Samples
    """Channels by samples."""
    sampling_rate: int

    def mono(self) -> Samples:
        """The channels, averaged."""
        mono: Samples = self.samples[0] if len(self.samples) == 1 else self.samples.mean(axis=0)
        return mono

    def converted(self, sampling_rate: int | None, num_channels: int | None = None) -> "Sound":
        samples, rate = self
        if num_channels not in (None, len(samples)):
            if 1 not in (num_channels, len(samples)):
                raise DoubtfulSoundError(f"libsndfile cannot mix it into {num_channels} channels")
            samples = np.tile(self.mono(), (num_channels, 1))
        if sampling_rate not in (None, rate):
            samples = soxr.resample(samples.T, rate, sampling_rate).T
        return Sound(samples, sampling_rate or rate)


class DoubtfulSoundError(ValueError):
    """libsndfile fails, or may not have given all. A user meets this only without torchcodec."""

    def __str__(self) -> str:
        return f"{self.args[0]}; install torchcodec, which may read it"


@dataclass(frozen=True)
class Stretch:
    """The keywords of `Audio`, checked."""

    duration: float
    crop: str

    @staticmethod
    def of(duration: Any, crop: Any) -> "Stretch | None":
        if (duration, crop) == (None, "center"):
            return None
        if not is_positive(duration, LONGEST_DURATION):
            raise ValueError(
                f"duration must be above 0 and at most {LONGEST_DURATION} seconds, not {duration!r}"
            )
        if crop not in ("center", "random", "start"):
            raise ValueError(f"crop must be 'center', 'random' or 'start', not {crop!r}")
        return Stretch(float(duration), crop)

    @property
    def is_random(self) -> bool:
        return self.crop == "random"


class Cutter(NamedTuple):
    """Gives a stretch of a sound as if all of it had been converted first."""

    stretch: Stretch
    draw: Draw
    sampling_rate: int | None
    num_channels: int | None

    def from_file(self, data: bytes) -> Sound:
        return self._by_seeking(data) or self.from_sound(read_sound(data))

    def from_sound(self, sound: Sound) -> Sound:
        samples, rate = sound
        return self._cut(lambda start, stop: samples[:, start:stop], samples.shape[1], rate)

    def _by_seeking(self, data: bytes) -> Sound | None:
        """None unless the sound is lossless, and has the length that its header states."""
        mended = mend(data)
        if not (mended.is_confirmed or mended.flac_frames):
            return None
        source = io.BytesIO(data if mended.flac_frames else mended.data)
        with suppress(soundfile.SoundFileError), soundfile.SoundFile(source) as file:

            def read(start: int, stop: int) -> Any:
                if start or file.tell():  # In FLAC, even a seek that goes nowhere decodes a block.
                    file.seek(start)
                samples = file.read(stop - start, "float32", always_2d=True)
                if len(samples) < stop - start:
                    raise soundfile.SoundFileError
                return samples.T

            if _is_lossless(file) and file.frames > self.stretch.duration * file.samplerate:
                read(file.frames - 1, file.frames)
                return self._cut(read, file.frames, file.samplerate)
        return None

    def _cut(self, read: Callable[[int, int], Samples], length: int, rate: int) -> Sound:
        new_rate = self.sampling_rate or rate
        count = round(self.stretch.duration * new_rate)
        spare = max(0, (length * new_rate + rate // 2) // rate - count)
        start = int(self.draw.start(self.stretch.crop) * spare)
        # Reading begins at one of the moments at which both rates have a sample.
        beats = math.gcd(rate, new_rate)
        margin = 0 if rate == new_rate else RESAMPLING_MARGIN / min(rate, new_rate)
        beat = max(0, start - math.ceil(margin * new_rate)) * beats // new_rate
        stop = min(length, math.ceil(((start + count) / new_rate + margin) * rate))
        sound = Sound(read(beat * rate // beats, stop), rate).converted(new_rate, self.num_channels)
        kept = sound.samples[:, start - beat * new_rate // beats :][:, :count]
        samples = np.zeros((len(kept), count), np.float32)
        samples[:, : kept.shape[1]] = kept
        return Sound(samples, new_rate)


class _Decoder(soundfile.SoundFile):
    def __init__(self, data: bytes) -> None:
        self.source = io.BytesIO(data)
        super().__init__(self.source)

    def seekable(self) -> bool:
        """Otherwise `read` seeks after each call, which fails where the length is unknown."""
        return False

    def read_all(self, expected: int = 0) -> Samples:
        """In blocks, so that memory follows the sound that is there and not a header's claim.

        Asking for one frame more than is `expected` finds the end in a single call.
        """
        blocks: list[Samples] = []
        left, size = self.frames, min(expected + 1 if expected else self.frames, FRAMES_AT_ONCE)
        while True:
            blocks.append(block := self.read(size, "float32", always_2d=True))
            left -= len(block)
            if len(block) < size or not left:
                break
            size = min(left, FRAMES_AT_ONCE)
        is_snug = len(blocks) == 1 and len(block) >= size - 1
        return blocks[0] if is_snug else np.concatenate(blocks)


def read_sound(data: bytes) -> Sound:
    try:
        return _read(data, lambda _: True)
    except soundfile.LibsndfileError as error:
        raise DoubtfulSoundError(f"libsndfile fails on it ({error.error_string})") from error


def read_lossless_sound(data: bytes, sampling_rate: int | None) -> Sound | None:
    """None unless libsndfile reads it as any other decoder would: lossless, and not resampled."""
    try:
        return _read(data, lambda f: _is_lossless(f) and sampling_rate in (None, f.samplerate))
    except (soundfile.SoundFileError, DoubtfulSoundError):
        return None


def sound_duration(data: bytes) -> float | None:
    """The seconds that its header states. For M4A, which libsndfile lacks, PyAV is needed."""
    if data.startswith(b"ftyp", 4):
        return stated_duration(data)
    with soundfile.SoundFile(io.BytesIO(with_whole_length(data))) as file:
        return None if file.frames == UNKNOWN_FRAMES else float(file.frames / file.samplerate)


def for_ffmpeg(data: bytes) -> bytes:
    """FFmpeg would give only a part of a sound that is longer, or an MP3 shorter, than stated."""
    if len(data) < (stated_mp3_size(data) or 0):
        with suppress(DoubtfulSoundError):
            read_sound(data)  # It raises if frames are missing, and not just a tag.
    return with_whole_length(data)


def write_sound(array: Any, sampling_rate: int, dtype: str = "float32") -> bytes:
    """A WAV that keeps every sample of that type as it is."""
    subtypes = {"int16": "PCM_16", "int32": "PCM_32", "float32": "FLOAT", "float64": "DOUBLE"}
    if dtype not in subtypes:
        raise ValueError(f"a sound must be of {' or '.join(subtypes)}, not of {dtype}")
    file, frames = io.BytesIO(), _by_frames(np.asarray(array, dtype))
    soundfile.write(file, frames, sampling_rate, subtypes[dtype], format="WAV")
    return file.getvalue()


def _by_frames(array: NDArray[Any]) -> NDArray[Any]:
    """torch puts channels first and soundfile puts them last, so the shorter axis is theirs."""
    if array.ndim != 2 or not array.size:
        return array.T
    channels, frames = sorted(array.shape)
    if channels > 1 and frames < max(4 * channels, 9):
        raise ValueError(f"the shape {array.shape} does not tell channels from frames")
    return array.T if len(array) == channels else array


def _is_lossless(file: soundfile.SoundFile) -> bool:
    # In VOC, libsndfile takes the headers of later blocks for samples.
    return bool(file.subtype.startswith(("PCM", "FLOAT")) and file.format != "VOC")


def _read(data: bytes, accepts: Callable[[_Decoder], bool]) -> Sound:
    mended = mend(data)
    with _Decoder(mended.data) as decoder:
        if not accepts(decoder):
            raise DoubtfulSoundError("libsndfile may not read it exactly")
        if decoder.format == "OGG" and data.count(_OGG_STREAM_START) > 1:
            raise DoubtfulSoundError("it has several streams, and libsndfile reads one")
        try:
            frames = decoder.read_all(mended.flac_frames)
        except soundfile.LibsndfileError:
            if not mended.flac_frames or len(_FLAC_STREAM_START.findall(data)) > 1:
                raise
            with _Decoder(data) as as_stated:  # What follows the stated frames may be a tag.
                frames = as_stated.read_all()
        unread = decoder.source.read()
        # FFmpeg reads a file that is cut between two frames, and so must we: many writers state
        # a few bytes too many.
        is_cut_in_a_frame = mended.is_cut and _is_lossless(decoder) and unread
        if is_cut_in_a_frame or len(frames) < mended.flac_frames:
            raise DoubtfulSoundError("it is shorter than its header states")
        if decoder.format == "MP3":
            frames = _whole_mp3(data, frames, decoder.frames, unread)
        if not len(frames) and not mended.is_confirmed:
            raise DoubtfulSoundError("libsndfile finds no sound in it")
        return Sound(frames.T, decoder.samplerate)


def _whole_mp3(data: bytes, frames: Samples, expected: int, unread: bytes) -> Samples:
    states_length = stated_mp3_size(data) is not None
    if states_length and len(frames) < expected - MP3_PADDING:
        raise ValueError(f"it has {len(frames)} of the {expected} samples that its header states")
    if _MP3_GOES_ON.match(unread):
        if not states_length:
            with _Decoder(padded_mp3(data)) as padded:
                frames, unread = padded.read_all(), data[padded.source.tell() :]
        if len(unread) > MP3_PADDING:
            raise DoubtfulSoundError("it goes on past the length that its header states")
    return frames


# The length that a header states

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
    """A copy whose header states the whole length, since decoders read no further than that.

    A recorder that was killed leaves a length of 0, or the last one that it noted. One that writes
    to a pipe leaves 0 or a huge number.
    """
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
