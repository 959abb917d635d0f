"""Images: Pillow's pixels, turned upright."""

import io
import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
import simplejpeg
from numpy.typing import NDArray

ORIENTATION = PIL.ExifTags.Base.Orientation
# The orientations that swap the axes, and those under which an upright axis is stored backwards.
SIDEWAYS, RIGHT_TO_LEFT, BOTTOM_TO_TOP = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)
JPEG_MAGIC, PNG_MAGIC = b"\xff\xd8", b"\x89PNG\r\n\x1a\n"
# JPEG's markers. APP1 holds EXIF and XMP.
APP1, START_OF_SCAN = 0xE1, 0xDA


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
    """`np.asarray(open_image(data, mode))`, by a shorter way for plain colour JPEGs."""
    pixels = plain_jpeg_pixels(data, mode)
    return np.asarray(open_image(data, mode)) if pixels is None else pixels


def plain_jpeg_pixels(data: bytes, mode: str | None) -> NDArray[np.uint8] | None:
    """None for any image but a flawless colour JPEG that is upright and wanted as RGB."""
    if mode in (None, "RGB") and _is_plain_jpeg(data):
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if colours == "YCbCr" and height * width <= (PIL.Image.MAX_IMAGE_PIXELS or np.inf):
                pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(data, "RGB")
                return pixels
        except (ValueError, KeyError):
            pass  # Whether a flawed JPEG can be read is for Pillow to say.
    return None


def jpeg_size(data: bytes) -> tuple[int, int] | None:
    """The height and width that a colour or grey JPEG is stored in."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    return (height, width) if colours in ("YCbCr", "Gray") else None


def upright_size(data: bytes) -> tuple[int, int]:
    """`open_image(data, None).size`, from the header."""
    if _is_plain_jpeg(data) and (size := jpeg_size(data)):
        return size[::-1]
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


class ShrinkableJpeg:
    """A JPEG that is not decoded yet. Raises if its header or its EXIF block is flawed."""

    def __init__(self, data: bytes, mode: str | None) -> None:
        image = _opened(data)
        self._data, self._size = data, image.size
        self._orientation = image.getexif().get(ORIENTATION)
        self._is_grey = (mode or image.mode) == "L"
        self.upright_size = image.size[::-1] if self._orientation in SIDEWAYS else image.size

    def shrunk(self, factor: int) -> tuple[NDArray[np.uint8], float, float]:
        """The upright pixels at 1/`factor` of the size, and the padding at the left and the top.

        The decoder rounds the size up by padding the right and the bottom, which turning may move.
        """
        width, height = (math.ceil(side / factor) for side in self._size)
        colours = "GRAY" if self._is_grey else "RGB"
        pixels = simplejpeg.decode_jpeg(self._data, colours, min_height=height, min_width=width)
        if pixels.shape[:2] != (height, width):
            raise ValueError(f"the decoder does not shrink this image by {factor}")
        pixels = pixels[..., 0] if self._is_grey else pixels
        pixels = pixels.swapaxes(0, 1) if self._orientation in SIDEWAYS else pixels
        left = top = 0.0
        if self._orientation in RIGHT_TO_LEFT:
            pixels, left = pixels[:, ::-1], -self.upright_size[0] % factor / factor
        if self._orientation in BOTTOM_TO_TOP:
            pixels, top = pixels[::-1], -self.upright_size[1] % factor / factor
        return pixels, left, top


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
    for start, end in _jpeg_segments(data):
        if data[start + 1] == APP1 and data.startswith(b"Exif", start + 4):
            return start, end, data[start + 4 : end]
    start = len(PNG_MAGIC) if data.startswith(PNG_MAGIC) else len(data)
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if data.startswith(b"eXIf", start + 4):
            return start, end, data[start + 8 : end - 4]
        start = end
    return None


def _is_plain_jpeg(data: bytes) -> bool:
    """A JPEG with no orientation in the segments before its pixels."""
    for start, end in _jpeg_segments(data):
        if data[start + 1] == START_OF_SCAN:
            return True
        if data[start + 1] == APP1 and any(
            data.find(tag, start, end) >= 0 for tag in (b"\x01\x12", b"\x12\x01", b"Orientation")
        ):
            return False
    return False


def _jpeg_segments(data: bytes) -> Iterator[tuple[int, int]]:
    """Where each segment starts and ends, as far as one follows directly on another."""
    start = len(JPEG_MAGIC) if data.startswith(JPEG_MAGIC) else len(data)
    while start + 4 <= len(data) and data[start] == 0xFF:
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        yield start, end
        start = end
