"""Sound, through libsndfile: all of it or an error, whatever length its header states."""

import io
import re
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from .sound_headers import mend, mp3_states_length, padded_mp3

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
