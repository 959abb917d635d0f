"""Images decoded, cropped and resized in one go.

The plain way is Pillow's antialiased bilinear filter on the whole upright image. Two shortcuts stay
within a mean of 1 in 255 of it: the same filter in SIMD, and a JPEG decoder that shrinks.
"""

import math
from typing import NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from .image import ShrinkableJpeg, jpeg_size, open_image, plain_jpeg_pixels
from .resize import Box, Resize

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheel for some platforms.
    simd = None

# The modes whose channels are bytes that can be averaged.
RESIZABLE_MODES = ("RGB", "L", "RGBA", "LA", "CMYK", "YCbCr", "HSV", "LAB", "RGBX", "RGBa", "La")
SHRINK_FACTORS = 8, 4, 2
# The decoder's filter is coarser than ours, so it leaves ours at least this ratio to do.
LEAST_RATIO_LEFT = 1.5
# In a smaller result, the partly filled blocks at a JPEG's edge would weigh too much.
LEAST_SIDE_FOR_SHRINKING = 32
MOST_ROUGHNESS = 4.5


class Pixels(NamedTuple):
    array: NDArray[np.uint8]
    """Height, width and, unless there is only one, channels. It may be read-only."""
    mode: str

    def image(self) -> PIL.Image.Image:
        height, width = self.array.shape[:2]
        return PIL.Image.frombytes(self.mode, (width, height), self.array.tobytes())


def resized_file(data: bytes, mode: str | None, resize: Resize, seed: str) -> Pixels:
    """`resized_image(open_image(data, mode), ...)`, by a shorter way for JPEGs."""
    if (shrunk := _shrunk_jpeg(data, mode, resize, seed)) is not None:
        return shrunk
    if (array := plain_jpeg_pixels(data, mode)) is not None:
        height, width, _ = array.shape
        return _resampled(Pixels(array, "RGB"), resize, *resize.choose(width, height, seed))
    return resized_image(open_image(data, mode), resize, seed)


def resized_image(image: PIL.Image.Image, resize: Resize, seed: str) -> Pixels:
    image = _resizable(image)
    pixels = Pixels(np.asarray(image), image.mode)
    return _resampled(pixels, resize, *resize.choose(*image.size, seed))


def _resizable(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode in RESIZABLE_MODES:
        return image
    if image.mode in ("P", "PA"):
        return image.convert("RGBA" if image.has_transparency_data else "RGB")
    if image.mode.startswith("I;16"):  # Pillow would turn all but the darkest pixels white.
        return PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("L")


def _shrunk_jpeg(data: bytes, mode: str | None, resize: Resize, seed: str) -> Pixels | None:
    """None unless the decoder can shrink the image, and that makes no visible difference."""
    side = min(resize.size)
    # This spares most images that are too small the time that Pillow takes to open them.
    is_large = min(jpeg_size(data) or [0]) >= side * min(SHRINK_FACTORS) * LEAST_RATIO_LEFT
    # Averaging does not commute with the conversion to other modes.
    suits = is_large and side >= LEAST_SIDE_FOR_SHRINKING and mode in (None, "RGB", "L")
    if not suits:
        return None
    try:
        jpeg = ShrinkableJpeg(data, mode)
        box, is_mirrored = resize.choose(*jpeg.upright_size, seed)
        ratio = min(box.height / resize.size[0], box.width / resize.size[1])
        factor = next((f for f in SHRINK_FACTORS if ratio / f >= LEAST_RATIO_LEFT), None)
        if factor is None:
            return None
        array, left, top = jpeg.shrunk(factor)
    except Exception:  # A flaw raises all manner of errors, and the plain way deals with them.
        return None
    box = Box(
        left + box.left / factor, top + box.top / factor, box.width / factor, box.height / factor
    )
    if _roughness(array, box) > MOST_ROUGHNESS * (ratio / factor) ** 2:
        return None
    return _resampled(Pixels(array, jpeg.mode), resize, box, is_mirrored)


def _roughness(array: NDArray[np.uint8], box: Box) -> float:
    """The root mean square step between neighbours, along some of the box's rows or columns.

    What shrinking in the decoder changes in the result grows with this, and falls with the square
    of the ratio that is left. `MOST_ROUGHNESS` was measured on noise, stripes, blocks and photos.
    """
    inside = array[int(box.top) : int(box.top + box.height)]
    inside = inside[:, int(box.left) : int(box.left + box.width)]
    along_rows = np.diff(inside[::13].astype(np.float32), axis=1)
    along_columns = np.diff(inside[:, ::13].astype(np.float32), axis=0)
    return math.sqrt(max(np.square(along_rows).mean(), np.square(along_columns).mean()))


def _resampled(pixels: Pixels, resize: Resize, box: Box, is_mirrored: bool) -> Pixels:
    """Only the box and the margin that the filter reaches are copied."""
    height, width = resize.size
    rows, top, down = _reach(box.top, box.height, height, pixels.array.shape[0])
    columns, left, across = _reach(box.left, box.width, width, pixels.array.shape[1])
    reached = Pixels(pixels.array[rows, columns], pixels.mode)
    resample = _with_simd if simd and pixels.mode in ("RGB", "L") else _with_pillow
    array = resample(reached, Box(left, top, across, down), width, height)
    if is_mirrored:  # Channel by channel is four times as fast as pixel by pixel.
        array = np.dstack(list(np.atleast_3d(array[:, ::-1]).transpose(2, 0, 1))).reshape(
            array.shape
        )
    return Pixels(array, pixels.mode)


def _reach(start: float, length: float, wanted: int, limit: int) -> tuple[slice, float, float]:
    """Along one axis: the pixels that the filter reads, and the box's start and length in them."""
    margin = length / wanted + 1
    first, stop = max(0, int(start - margin)), min(limit, math.ceil(start + length + margin))
    start -= first
    return slice(first, stop), start, min(length, stop - first - start)


def _with_pillow(pixels: Pixels, box: Box, width: int, height: int) -> NDArray[np.uint8]:
    corners = box.left, box.top, box.left + box.width, box.top + box.height
    bilinear = PIL.Image.Resampling.BILINEAR
    return np.asarray(pixels.image().resize((width, height), bilinear, corners))


def _with_simd(pixels: Pixels, box: Box, width: int, height: int) -> NDArray[np.uint8]:
    """The library could read a Pillow image in place, but only by trusting its private layout."""
    array = pixels.array
    kind = simd.PixelType.U8x3 if array.ndim == 3 else simd.PixelType.U8
    source = simd.ImageData(array.shape[1], array.shape[0], kind, array.tobytes())
    result = simd.ImageData(width, height, kind)
    bilinear = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
    simd.Resizer().resize(source, result, simd.ResizeOptions(bilinear, crop_box=simd.CropBox(*box)))
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(height, width, *array.shape[2:])
