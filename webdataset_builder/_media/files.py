"""Media files: what their headers tell, and how pixels and sound become one without loss."""

import io
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import PIL.Image
import soundfile

from .audio import sound_duration, write_sound
from .image import open_image, upright_size
from .video import frame_size, stated_duration

T = TypeVar("T")

# What files start with, by kind and suffix. The first suffix of a kind stands for unknown formats.
SIGNATURES = {
    "image": {
        "png": rb"\x89PNG",
        "jpg": rb"\xff\xd8\xff",
        "webp": rb"RIFF....WEBP",
        "gif": rb"GIF8[79]a",
        "tiff": rb"II[*+]\0|MM\0[*+]",
        "bmp": rb"BM....\0\0\0\0",
        "avif": rb"....ftypavi[fs]",
        "jp2": rb"\0\0\0\x0cjP  ",
        "ppm": rb"P[1-6]\s",
    },
    "audio": {
        "wav": rb"(?:RIFF|RF64)....WAVE",
        "flac": rb"fLaC",
        "opus": rb"OggS.{24}OpusHead",
        "ogg": rb"OggS",
        "mp3": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
        "aiff": rb"FORM....AIF[FC]",
        "m4a": rb"....ftyp",
    },
    "video": {
        "mp4": rb"....ftyp(?!qt)",
        "mov": rb"....ftypqt",
        "webm": rb"\x1a\x45\xdf\xa3.{,40}webm",
        "mkv": rb"\x1a\x45\xdf\xa3",
        "avi": rb"RIFF....AVI ",
    },
    "mesh": {"glb": rb"glTF", "ply": rb"ply\s", "stl": rb"solid"},
}
_PATTERNS = {
    kind: re.compile(b"|".join(b"(?P<%b>%b)" % (s.encode(), p) for s, p in starts.items()), re.S)
    for kind, starts in SIGNATURES.items()
}
_IMAGE_FORMATS = {
    **dict.fromkeys(("1", "L", "LA", "P", "RGB", "RGBA", "I;16"), "PNG"),
    **dict.fromkeys(("I", "F", "CMYK", "LAB", "I;16B"), "TIFF"),
}


def suffix_of(data: bytes, kind: str) -> str | None:
    match = _PATTERNS[kind].match(data)
    return match.lastgroup if match else None


def is_misnamed(data: bytes, kind: str, name: str) -> bool:
    """Whether the name ends in the suffix of one known format, and the file is in another."""
    suffix = name.rpartition(".")[2].lower()
    own = SIGNATURES[kind].get({"jpeg": "jpg", "tif": "tiff"}.get(suffix, suffix))
    # An ID3 tag may stand before sound of any format.
    is_known = suffix_of(data, kind) and not data.startswith(b"ID3")
    return bool(own and is_known and not re.match(own, data, re.S))


def image_file(image: PIL.Image.Image) -> bytes:
    """The file that the image was opened from, if it still has those pixels; else PNG or TIFF."""
    with suppress(OSError, ValueError):
        name = getattr(image, "filename", None)
        original = Path(name).read_bytes() if name else getattr(image, "original_file", None)
        if original and _pixels(open_image(original, None)) == _pixels(image):
            return original
    if image.mode not in _IMAGE_FORMATS:
        raise ValueError(f"no lossless format holds an image of mode {image.mode!r}")
    file = io.BytesIO()
    # A copy has no TIFF tags, of which the orientation would turn the pixels when they are read.
    bare = image.copy()
    bare.info = {k: v for k, v in image.info.items() if k in ("transparency", "icc_profile")}
    bare.save(file, _IMAGE_FORMATS[image.mode])
    return file.getvalue()


def sound_file(array: Any, sampling_rate: int) -> bytes:
    """A WAV with samples of the array's own type."""
    array = np.asarray(array)
    try:
        return write_sound(array, sampling_rate, array.dtype.name)
    except soundfile.SoundFileError:
        cause = f"WAV cannot hold an array of the shape {array.shape} at {sampling_rate} Hz"
        raise ValueError(cause) from None


def _pixels(image: PIL.Image.Image) -> tuple[Any, ...]:
    colours = image.getpalette(), image.info.get("transparency")
    return image.mode, image.size, image.tobytes(), colours


def measure(kind: str, data: bytes) -> float | None:
    """An image's aspect, or the seconds of a sound or a video. None if its header does not tell."""
    if kind == "image":
        return aspect(kind, data)
    return _unless_corrupt(sound_duration if kind == "audio" else stated_duration, data)


def aspect(kind: str, data: bytes) -> float | None:
    """The width over the height of an upright image or video. None if it is corrupt."""
    size = _unless_corrupt(upright_size if kind == "image" else frame_size, data)
    return size[0] / size[1] if size and all(size) else None


def pixel_count(data: bytes) -> int:
    """Of an image. It is 0 for a corrupt one."""
    return math.prod(_unless_corrupt(upright_size, data) or [0])


def _unless_corrupt(read: Callable[[bytes], T], data: bytes) -> T | None:
    """What is wrong with a file is reported when it is decoded."""
    try:
        return read(data)
    except ImportError:
        raise
    except Exception:  # Pillow and FFmpeg raise all manner of errors for corrupt input.
        return None
