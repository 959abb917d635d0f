"""Images: Pillow's pixels, turned upright."""

import io

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
import simplejpeg
from numpy.typing import NDArray


def open_image(data: bytes, mode: str | None) -> PIL.Image.Image:
    image: PIL.Image.Image = PIL.Image.open(io.BytesIO(data))
    if image.format == "EPS":
        raise ValueError("PostScript is a program, and data is never executed")
    # One call decodes it all: each return from the decoder has to wait for the GIL.
    image.decodermaxblock = max(len(data), 1 << 16)  # type: ignore[attr-defined]
    image.load()
    if image.getexif().get(PIL.ExifTags.Base.Orientation) is not None:
        image = PIL.ImageOps.exif_transpose(image)
    return image.convert(mode) if mode and mode != image.mode else image


def image_pixels(data: bytes, mode: str | None) -> NDArray[np.generic]:
    """`np.asarray(open_image(data, mode))`, by a shorter way for plain colour JPEGs."""
    if mode in (None, "RGB") and _is_plain_jpeg(data):
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if colours == "YCbCr" and height * width <= (PIL.Image.MAX_IMAGE_PIXELS or np.inf):
                pixels: NDArray[np.generic] = simplejpeg.decode_jpeg(data, "RGB")
                return pixels
        except (ValueError, KeyError):
            pass  # Whether a flawed JPEG can be read is for Pillow to say.
    return np.asarray(open_image(data, mode))


def _is_plain_jpeg(data: bytes) -> bool:
    """A JPEG with no orientation in the segments before its pixels."""
    if not data.startswith(b"\xff\xd8"):
        return False
    at = 2
    while data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] != b"\xda":
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1 : at + 2] == b"\xe1" and any(
            data.find(tag, at, end) >= 0 for tag in (b"\x01\x12", b"\x12\x01", b"Orientation")
        ):
            return False
        at = end
    return data[at : at + 2] == b"\xff\xda"
