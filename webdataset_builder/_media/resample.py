"""Images decoded, cropped and resized in one go.

The plain way is Pillow's antialiased filter on the whole upright image. The shortcuts stay within a
mean of 1 in 255 of it: the bilinear filter in SIMD, and those of `jpeg.py`.
"""

import math
from typing import NamedTuple

import numpy as np
import PIL.Image

from .image import open_image
from .jpeg import Job, Jpeg, Pixels
from .resize import Box, Draw, Geometry, Resize

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheel for some platforms.
    simd = None

# The values of these modes are labels, which must not be averaged.
LABEL_MODES = ("P", "PA", "1")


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
    if (job := Job.of(data, mode, resize, draw)) and (pixels := job.pixels()) is not None:
        return Sized(pixels, job.geometry)
    if resize.resample != "nearest" and (jpeg := Jpeg.of(data, mode)):
        geometry = resize.choose(*jpeg.size, draw)
        if shrunk := jpeg.shrunk(geometry, resize.resample):
            pixels, box = shrunk
            within = geometry._replace(original_size=(pixels.shape[1], pixels.shape[0]), box=box)
            return Sized(_resampled(pixels, within, resize.resample), geometry)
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
