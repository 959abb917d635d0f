"""The size of an image and the duration of a sound or a video, without decoding them.

Each is None where the header does not tell. Decoding such a file shows what is wrong with it.
"""

import io
from contextlib import suppress

import soundfile

from .image import upright_size
from .sound_headers import with_whole_length
from .video import stated_duration

# libsndfile reports this for a length that it does not know.
UNKNOWN_FRAMES = (1 << 63) - 1


def image_size(data: bytes) -> tuple[int, int] | None:
    """The width and height of the upright image."""
    try:
        return upright_size(data)
    except Exception:  # Pillow raises all manner of errors for corrupt input.
        return None


def sound_duration(data: bytes) -> float | None:
    """In seconds. For formats that libsndfile lacks, such as M4A, PyAV is needed."""
    with (
        suppress(soundfile.SoundFileError),
        soundfile.SoundFile(io.BytesIO(with_whole_length(data))) as file,
    ):
        return None if file.frames == UNKNOWN_FRAMES else float(file.frames / file.samplerate)
    return video_duration(data) if data.startswith(b"ftyp", 4) else None


def video_duration(data: bytes) -> float | None:
    """In seconds."""
    try:
        return stated_duration(data)
    except ImportError:
        raise
    except Exception:  # FFmpeg's errors have many classes.
        return None
