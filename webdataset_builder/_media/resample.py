"""Images decoded, cropped and resized in one go.

The plain way is Pillow's antialiased filter on the whole upright image. Two shortcuts stay within a
mean of 1 in 255 of it: the bilinear filter in SIMD, and a JPEG decoder that shrinks.
"""

import math
from typing import NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from .image import ShrinkableJpeg, jpeg_size, open_image, plain_jpeg_pixels
from .resize import Box, Draw, Geometry, Resize

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheel for some platforms.
    simd = None

# The values of these modes are labels, which must not be averaged.
LABEL_MODES = ("P", "PA", "1")
SHRINK_FACTORS = 8, 4, 2
# The decoder's filter is coarser than ours, so it leaves ours at least this ratio to do.
LEAST_RATIO_LEFT = 1.5
# In a smaller result, the partly filled blocks at a JPEG's edge would weigh too much.
LEAST_SIDE_FOR_SHRINKING = 32
MOST_ROUGHNESS = 4.5

Pixels = NDArray[np.uint8]
"""Height, width and, unless they are grey, red, green and blue. They may be read-only."""


class Sized(NamedTuple):
    pixels: Pixels | PIL.Image.Image
    geometry: Geometry

    def image(self) -> PIL.Image.Image:
        image, geometry = self
        image = _image_of(image) if isinstance(image, np.ndarray) else image
        image.info["box"], image.info["flipped"] = geometry.corners, geometry.is_mirrored
        image.info["original_size"] = geometry.original_size
        return image


def resized_file(data: bytes, mode: str | None, resize: Resize, draw: Draw) -> Sized:
    """`resized_image(open_image(data, mode), ...)`, by a shorter way for JPEGs."""
    if resize.resample != "nearest":
        if shrunk := _shrunk_jpeg(data, mode, resize, draw):
            return shrunk
        if (pixels := plain_jpeg_pixels(data, mode)) is not None:
            return resized_pixels(pixels, resize, draw)
    return resized_image(open_image(data, mode), resize, draw)


def resized_image(image: PIL.Image.Image, resize: Resize, draw: Draw) -> Sized:
    if image.mode in ("RGB", "L") and resize.resample == "bilinear":
        return resized_pixels(np.asarray(image), resize, draw)
    geometry = resize.choose(*image.size, draw)
    resample = "nearest" if image.mode in LABEL_MODES else resize.resample
    return Sized(_with_pillow(image, geometry, resample), geometry)


def resized_pixels(pixels: Pixels, resize: Resize, draw: Draw) -> Sized:
    geometry = resize.choose(pixels.shape[1], pixels.shape[0], draw)
    return Sized(_resampled(pixels, geometry, resize.resample), geometry)


def _shrunk_jpeg(data: bytes, mode: str | None, resize: Resize, draw: Draw) -> Sized | None:
    """None unless the decoder can shrink the image, and that makes no visible difference."""
    side = min(map(min, resize.size))
    # This spares most images that are too small the time that Pillow takes to open them.
    is_large = min(jpeg_size(data) or [0]) >= side * min(SHRINK_FACTORS) * LEAST_RATIO_LEFT
    # Averaging does not commute with the conversion to other modes.
    if not (is_large and side >= LEAST_SIDE_FOR_SHRINKING and mode in (None, "RGB", "L")):
        return None
    try:
        jpeg = ShrinkableJpeg(data, mode)
        geometry = resize.choose(*jpeg.upright_size, draw)
        box, (width, height) = geometry.box, geometry.size
        ratio = min(box.height / height, box.width / width)
        factor = next((f for f in SHRINK_FACTORS if ratio / f >= LEAST_RATIO_LEFT), None)
        if factor is None:
            return None
        pixels, left, top = jpeg.shrunk(factor)
    except Exception:  # A flaw raises all manner of errors, and the plain way deals with them.
        return None
    box = Box(
        left + box.left / factor, top + box.top / factor, box.width / factor, box.height / factor
    )
    # The sharper filters keep more of the detail that the decoder gets wrong.
    most = MOST_ROUGHNESS if resize.resample == "bilinear" else MOST_ROUGHNESS / 2
    if _roughness(pixels, box) > most * (ratio / factor) ** 2:
        return None
    shrunk = geometry._replace(original_size=(pixels.shape[1], pixels.shape[0]), box=box)
    return Sized(_resampled(pixels, shrunk, resize.resample), geometry)


def _roughness(pixels: Pixels, box: Box) -> float:
    """The root mean square step between neighbours, along some of the box's rows or columns.

    What shrinking in the decoder changes in the result grows with this, and falls with the square
    of the ratio that is left. `MOST_ROUGHNESS` was measured on noise, stripes, blocks and photos.
    """
    inside = pixels[int(box.top) : int(box.top + box.height)]
    inside = inside[:, int(box.left) : int(box.left + box.width)]
    along_rows = np.diff(inside[::13].astype(np.float32), axis=1)
    along_columns = np.diff(inside[:, ::13].astype(np.float32), axis=0)
    return math.sqrt(max(np.square(along_rows).mean(), np.square(along_columns).mean()))


def _resampled(pixels: Pixels, geometry: Geometry, resample: str) -> Pixels:
    # The sharper filters overshoot, and what is clipped depends on the order of their two passes.
    # The SIMD library's is not Pillow's, which shows on graphics.
    if resample != "bilinear" or not simd:
        return np.asarray(_with_pillow(_image_of(pixels), geometry, resample))
    # Only the box, and the margin that the filter reaches, are copied.
    box, (width, height) = geometry.box, geometry.size
    rows, top, down = _reached(box.top, box.height, height, pixels.shape[0])
    columns, left, across = _reached(box.left, box.width, width, pixels.shape[1])
    pixels = _with_simd(pixels[rows, columns], Box(left, top, across, down), width, height)
    if geometry.is_mirrored:  # Channel by channel is four times as fast as pixel by pixel.
        channels = np.atleast_3d(pixels[:, ::-1]).transpose(2, 0, 1)
        pixels = np.dstack(list(channels)).reshape(pixels.shape)
    return pixels


def _reached(start: float, length: float, wanted: int, limit: int) -> tuple[slice, float, float]:
    """Along one axis: the pixels that the filter reads, and the box's start and length in them."""
    margin = length / wanted + 1
    first, stop = max(0, int(start - margin)), min(limit, math.ceil(start + length + margin))
    start -= first
    return slice(first, stop), start, min(length, stop - first - start)


def _with_pillow(image: PIL.Image.Image, geometry: Geometry, resample: str) -> PIL.Image.Image:
    if image.mode == "I;16":  # Pillow before 11 filters no 16-bit pixels. Floats hold them exactly.
        floats = _with_pillow(
            PIL.Image.fromarray(np.asarray(image, np.float32)), geometry, resample
        )
        return PIL.Image.fromarray(np.asarray(floats).round().clip(0, 0xFFFF).astype(np.uint16))
    image = image.resize(geometry.size, PIL.Image.Resampling[resample.upper()], geometry.corners)
    return image.transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT) if geometry.is_mirrored else image


def _with_simd(pixels: Pixels, box: Box, width: int, height: int) -> Pixels:
    """The library could read a Pillow image in place, but only by trusting its private layout."""
    kind = simd.PixelType.U8x3 if pixels.ndim == 3 else simd.PixelType.U8
    source = simd.ImageData(pixels.shape[1], pixels.shape[0], kind, pixels.tobytes())
    result = simd.ImageData(width, height, kind)
    bilinear = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
    simd.Resizer().resize(source, result, simd.ResizeOptions(bilinear, crop_box=simd.CropBox(*box)))
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(height, width, *pixels.shape[2:])


def _image_of(pixels: Pixels) -> PIL.Image.Image:
    """`fromarray` would give a grey image that cannot be drawn on."""
    size = pixels.shape[1], pixels.shape[0]
    return PIL.Image.frombytes("RGB" if pixels.ndim == 3 else "L", size, pixels.tobytes())
