"""Sound, through libsndfile."""

import io
from typing import IO, Any, NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray


class Sound(NamedTuple):
    array: NDArray[np.float32]
    """The channels, averaged."""
    sampling_rate: int


def read_sound(file: IO[bytes], sampling_rate: int | None) -> Sound:
    with soundfile.SoundFile(file) as sound:
        return _read(sound, sampling_rate)


def read_lossless_sound(data: bytes, sampling_rate: int | None) -> Sound | None:
    """None unless libsndfile reads it as any other decoder would: lossless, and not resampled."""
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            is_exact = sound.subtype.startswith(("PCM", "FLOAT"))
            is_exact &= sampling_rate in (None, sound.samplerate)
            return _read(sound, None) if is_exact else None
    except (soundfile.SoundFileError, ValueError, MemoryError):
        return None


def write_sound(array: Any, sampling_rate: int) -> bytes:
    """A WAV of 32-bit floats, which keeps every sample as it is. Channels come first."""
    file = io.BytesIO()
    soundfile.write(file, np.asarray(array, np.float32).T, sampling_rate, "FLOAT", format="WAV")
    return file.getvalue()


def _read(sound: Any, sampling_rate: int | None) -> Sound:
    array = sound.read(dtype="float32")
    if array.ndim > 1:
        array = array.mean(axis=1)
    if sampling_rate not in (None, sound.samplerate):
        array = soxr.resample(array, sound.samplerate, sampling_rate)
    return Sound(array, sampling_rate or sound.samplerate)
