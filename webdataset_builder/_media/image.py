"""Images: Pillow's pixels, turned upright."""

import io
from contextlib import suppress

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
from numpy.typing import NDArray

from .jpeg import APP1, ORIENTATION, SIDEWAYS, Job, Jpeg, segments
from .resize import Draw

PNG_MAGIC = b"\x89PNG\r\n\x1a\n"


def open_image(data: bytes, mode: str | None) -> PIL.Image.Image:
    image = _opened(data)
    if image.format == "EPS":
        raise ValueError("PostScript is a program, and data is never executed")
    # One call decodes it all: each return from the decoder has to wait for the GIL.
    image.decodermaxblock = max(len(data), 1 << 16)  # type: ignore[attr-defined]
    image.load()
    # Pillow holds the 16 bits of a PGM in 32, and before 10.3 those of a PNG too.
    is_widened = image.mode == "I" and image.format in ("PPM", "PNG")
    image = _upright(image)
    if image.mode == "I;16B" or (is_widened and mode):  # No tensor takes big-endian values.
        image = PIL.Image.fromarray(np.asarray(image, np.uint16))
    # With this, `write` can store the file itself, if the pixels are still the same by then.
    image.original_file = data  # type: ignore[attr-defined]
    return in_mode(image, mode)


def in_mode(image: PIL.Image.Image, mode: str | None) -> PIL.Image.Image:
    if not mode or mode == image.mode:
        return image
    if image.mode.startswith("I;16") and not mode.startswith(("I", "F")):
        # Pillow would clip, which turns all but the darkest pixels white.
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert(mode)


def image_pixels(data: bytes, mode: str | None) -> NDArray[np.generic]:
    """`np.asarray(open_image(data, mode))`, by a shorter way for JPEGs."""
    if (job := Job.of(data, mode, None, Draw(""))) and (pixels := job.pixels()) is not None:
        return pixels
    if (jpeg := Jpeg.of(data, mode)) and (pixels := jpeg.pixels()) is not None:
        return np.ascontiguousarray(pixels)
    return np.asarray(open_image(data, mode))


def upright_size(data: bytes) -> tuple[int, int]:
    """`open_image(data, None).size`, from the header."""
    if jpeg := Jpeg.of(data, None):
        return jpeg.size
    image = _opened(data)
    if image.format == "TIFF":  # Its size is upright already from Pillow 11 on, but its tags never.
        tags = image.getexif()
        size = tags[PIL.ExifTags.Base.ImageWidth], tags[PIL.ExifTags.Base.ImageLength]
        return size[::-1] if tags.get(ORIENTATION) in SIDEWAYS else size
    if found := _find_exif(data):
        image.info["exif"] = found[2]
    with suppress(Exception):
        # A PNG's own method would decode the pixels, to find a block that follows them.
        if PIL.Image.Image.getexif(image).get(ORIENTATION) in SIDEWAYS:
            return image.size[::-1]
    return image.size


def _opened(data: bytes) -> PIL.Image.Image:
    try:
        return PIL.Image.open(io.BytesIO(data))
    except PIL.UnidentifiedImageError:
        found = _find_exif(data)
    if found is None:
        raise PIL.UnidentifiedImageError("Pillow does not know this kind of image")
    # Pillow looks at the EXIF block as it opens a file, and gives up at some flaws in it.
    start, end, exif = found
    image = PIL.Image.open(io.BytesIO(data[:start] + data[end:]))
    image.info["exif"] = exif
    return image


def _upright(image: PIL.Image.Image) -> PIL.Image.Image:
    """A flaw in the EXIF block costs the block, but not the pixels or a legible orientation."""
    orientation = None
    try:
        orientation = image.getexif().get(ORIENTATION)
        return image if orientation is None else PIL.ImageOps.exif_transpose(image)
    except Exception:  # Pillow raises all manner of errors as it reads the block or rewrites it.
        image = image.copy()
    for key in "exif", "Raw profile type exif":
        image.info.pop(key, None)
    if orientation is not None:
        image.getexif()[ORIENTATION] = orientation
    return PIL.ImageOps.exif_transpose(image)


def _find_exif(data: bytes) -> tuple[int, int, bytes] | None:
    """Where the EXIF segment of a JPEG or chunk of a PNG starts and ends, and its content."""
    for marker, start, end in segments(data):
        if marker == APP1 and data.startswith(b"Exif", start + 4):
            return start, end, data[start + 4 : end]
    start = len(PNG_MAGIC) if data.startswith(PNG_MAGIC) else len(data)
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if data.startswith(b"eXIf", start + 4):
            return start, end, data[start + 8 : end - 4]
        start = end
    return None
