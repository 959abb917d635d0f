"""Shorter ways to a JPEG's pixels: the kernel in `kernel.c`, and simplejpeg where that is missing.

Both take only flawless files of the usual kinds. What any other file holds is for Pillow to say.
"""

import io
import math
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.ExifTags
import PIL.Image
import simplejpeg
from numpy.typing import NDArray

from .resize import Box, Draw, Geometry, Resize

try:
    from . import kernel
except ImportError:  # The package was installed without it, or the processor is too old for it.
    kernel = None  # type: ignore[assignment]

# The kernel's outcomes.
DECLINED, DONE, TOO_ROUGH = range(3)

MAGIC = b"\xff\xd8"
# APP1 holds EXIF and XMP. The frames are the baseline, the extended and the progressive one.
APP1, QUANTIZATION, START_OF_FRAME, START_OF_SCAN = 0xE1, 0xDB, (0xC0, 0xC1, 0xC2), 0xDA
BYTE_ORDERS = {b"Exif\0\0II*\0": "<", b"Exif\0\0MM\0*": ">"}
ORIENTATION = PIL.ExifTags.Base.Orientation
# The orientations that swap the axes, and those under which an upright axis is stored backwards.
SIDEWAYS, RIGHT_TO_LEFT, BOTTOM_TO_TOP = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)

SHRINK_FACTORS = 8, 4, 2
# The decoder's filter is coarser than ours, so it leaves ours at least this ratio to do.
LEAST_RATIO_LEFT = 1.5
# In a smaller result, the partly filled blocks at a JPEG's edge would weigh too much.
LEAST_SIDE_FOR_SHRINKING = 32
# These keep the mean error under 1 on noise, stripes, blocks, small print and photographs.
MOST_DETAIL, MOST_ROUGHNESS, MOST_SATURATED_STEP = 24, 4.5, 2
SATURATED_WITHIN = 8
ROUGHNESS_STRIDE = 13

Pixels = NDArray[np.uint8]
"""Height, width and, unless they are grey, red, green and blue. They may be read-only."""


class Jpeg(NamedTuple):
    """A grey or colour JPEG whose header was read, and that is wanted as "L" or "RGB"."""

    data: memoryview
    stored_size: tuple[int, int]
    stored_mode: str
    mode: str
    orientation: Any

    @staticmethod
    def of(data: bytes, mode: str | None) -> "Jpeg | None":
        if mode not in (None, "RGB", "L"):  # Averaging does not commute with other conversions.
            return None
        view = memoryview(data).cast("B")  # An Arrow buffer's bytes are signed.
        try:
            bits, height, width, components, orientation = _header(view)
        except Exception:  # Pillow raises all manner of errors as it reads EXIF.
            return None
        stored_mode = {1: "L", 3: "RGB"}.get(components)
        is_allowed = 0 < width * height <= (PIL.Image.MAX_IMAGE_PIXELS or math.inf)
        if not (bits == 8 and stored_mode and is_allowed):
            return None
        return Jpeg(view, (width, height), stored_mode, mode or stored_mode, orientation)

    @property
    def size(self) -> tuple[int, int]:
        """The upright width and height."""
        return self.stored_size[::-1] if self.orientation in SIDEWAYS else self.stored_size

    def pixels(self, factor: int = 1) -> Pixels | None:
        """The upright pixels at 1/`factor` of the size, which is rounded up."""
        if factor == 1 and (self.stored_mode, self.mode) == ("RGB", "L"):
            return None  # The decoder's grey is close to Pillow's, but not equal.
        width, height = (math.ceil(side / factor) for side in self.stored_size)
        colours = "GRAY" if self.mode == "L" else "RGB"
        least = {"min_height": height, "min_width": width} if factor > 1 else {}
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(self.data, colours, **least)
        except (ValueError, KeyError):
            return None
        if pixels.shape[:2] != (height, width):
            return None
        pixels = pixels[..., 0] if self.mode == "L" else pixels
        pixels = pixels.swapaxes(0, 1) if self.orientation in SIDEWAYS else pixels
        pixels = pixels[:, ::-1] if self.orientation in RIGHT_TO_LEFT else pixels
        return pixels[::-1] if self.orientation in BOTTOM_TO_TOP else pixels

    def shrunk(self, geometry: Geometry, resample: str) -> tuple[Pixels, Box] | None:
        """As few pixels as give the same result to the eye, and where the box lies in them."""
        expected = 0.0
        for factor, most_roughness in self.shrinkings(geometry, resample):
            expected *= 2  # That is how noise grows as the factor halves. Photographs grow less.
            if expected > most_roughness:
                continue
            if (pixels := self.pixels(factor)) is None:
                return None
            # The decoder pads the stored right and bottom, which turning may have moved.
            left, top, width, height = geometry.box
            left += -self.size[0] % factor if self.orientation in RIGHT_TO_LEFT else 0
            top += -self.size[1] % factor if self.orientation in BOTTOM_TO_TOP else 0
            box = Box(left / factor, top / factor, width / factor, height / factor)
            if factor == 1 or (expected := _roughness(pixels, box)) <= most_roughness:
                return pixels, box
        return None

    def shrinkings(self, geometry: Geometry, resample: str) -> Iterator[tuple[int, float]]:
        """The factors by which the decoder may shrink, down to 1, and the roughness each bears.

        What shrinking changes in the result grows with the roughness, and falls with the square of
        the ratio that is left.
        """
        box, (width, height) = geometry.box, geometry.size
        ratio = min(box.height / height, box.width / width)
        factors = [factor for factor in SHRINK_FACTORS if ratio / factor >= LEAST_RATIO_LEFT]
        # The sharper filters keep more of the detail that the decoder gets wrong.
        most = MOST_ROUGHNESS if resample == "bilinear" else MOST_ROUGHNESS / 2
        is_large = factors and min(width, height) >= LEAST_SIDE_FOR_SHRINKING
        if is_large and self._detail() <= MOST_DETAIL:
            yield from ((factor, most * (ratio / factor) ** 2) for factor in factors)
        yield 1, math.inf

    def _detail(self) -> float:
        """How strong the fine detail is, of which a shrunk image may show no trace.

        In steps of the quantizer, it about doubles with every two bits that a pixel takes.
        """
        step = math.inf
        for marker, start, _ in segments(self.data):
            if marker == QUANTIZATION and self.data[start + 4] == 0:  # The first table, in bytes.
                step = sum(self.data[start + 5 : start + 69]) / 64
            elif marker == START_OF_SCAN:
                break
        bits = 8 * (len(self.data) - start) / math.prod(self.stored_size)
        return step * (math.exp2(min(bits, 24) / 2) - 1)


class Job(NamedTuple):
    """An image for the kernel to make."""

    jpeg: Jpeg
    geometry: Geometry

    @staticmethod
    def of(data: bytes, mode: str | None, resize: Resize | None, draw: Draw) -> "Job | None":
        can_resize = resize is None or resize.resample == "bilinear"
        if not (has_kernel() and can_resize and (jpeg := Jpeg.of(data, mode))):
            return None
        size = jpeg.size
        if resize:
            return Job(jpeg, resize.choose(*size, draw))
        return Job(jpeg, Geometry(size, Box(0, 0, *size), size, is_mirrored=False))

    @property
    def shape(self) -> tuple[int, ...]:
        width, height = self.geometry.size
        return (height, width) if self.jpeg.mode == "L" else (height, width, 3)

    def pixels(self) -> Pixels | None:
        pixels = np.empty(self.shape, np.uint8)
        return pixels if all(run_jobs([self], [pixels])) else None

    def fits(self, target: NDArray[Any]) -> bool:
        return target.dtype == np.uint8 and np.atleast_3d(target).shape == (*self.shape, 1)[:3]

    def as_stored(self, target: Pixels) -> tuple[Pixels, tuple[float, float, float, float]]:
        """A view of the target and the box's corners, both turned as the file stores its pixels."""
        (width, height), orientation = self.geometry.original_size, self.jpeg.orientation
        left, top, right, bottom = self.geometry.corners
        target = np.atleast_3d(target[:, ::-1] if self.geometry.is_mirrored else target)
        if orientation in RIGHT_TO_LEFT:
            target, left, right = target[:, ::-1], width - right, width - left
        if orientation in BOTTOM_TO_TOP:
            target, top, bottom = target[::-1], height - bottom, height - top
        if orientation in SIDEWAYS:
            return target.swapaxes(0, 1), (top, left, bottom, right)
        return target, (left, top, right, bottom)


def has_kernel() -> bool:
    return kernel is not None


def run_jobs(jobs: Sequence[Job], targets: Sequence[Pixels]) -> list[bool]:
    """Writes each image to its target, and tells which it has written.

    One call of the kernel takes them all. Those that prove too rough get another, and shrink less.
    """
    calls = [(job.jpeg.data, *job.as_stored(t)) for job, t in zip(jobs, targets, strict=True)]
    shrinkings = [job.jpeg.shrinkings(job.geometry, "bilinear") for job in jobs]
    outcomes = dict.fromkeys(range(len(jobs)), TOO_ROUGH)
    while left := [n for n, outcome in outcomes.items() if outcome == TOO_ROUGH]:
        tried = kernel.decode([(*calls[n], *next(shrinkings[n])) for n in left])
        outcomes.update(zip(left, tried, strict=True))
    return [outcome == DONE for outcome in outcomes.values()]


def _roughness(pixels: Pixels, box: Box) -> float:
    """The root mean square step between neighbours, along some of the box's rows or columns.

    It is infinite where saturated colours have many steps. Their overshoot should be clipped before
    it is averaged, but a shrinking decoder averages first, which no later filter makes up for.
    """
    inside = np.atleast_3d(pixels)[int(box.top) : int(box.top + box.height)]
    inside = inside[:, int(box.left) : int(box.left + box.width)]
    roughness = 0.0
    for lines in inside[::ROUGHNESS_STRIDE], inside[:, ::ROUGHNESS_STRIDE].swapaxes(0, 1):
        levels = lines.transpose(2, 0, 1).astype(np.float32, order="C")
        steps = np.abs(np.diff(levels))
        is_saturated = np.minimum(levels, 255 - levels).min(axis=0) < SATURATED_WITHIN
        if (steps * is_saturated[:, 1:]).mean() > MOST_SATURATED_STEP:
            return math.inf
        roughness = max(roughness, math.sqrt(np.square(steps).mean()))
    return roughness


# The header


def segments(data: bytes | memoryview) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, start and end, as far as one follows directly on another."""
    start = len(MAGIC) if data[:2] == MAGIC else len(data)
    while start + 4 <= len(data) and data[start] == 0xFF:
        end = start + 2 + (data[start + 2] << 8 | data[start + 3])
        yield data[start + 1], start, end
        start = end


def _header(data: memoryview) -> tuple[Any, ...]:
    """The bits of a sample, the height, the width, the number of components and the orientation."""
    frame, is_upright = None, True
    for marker, start, end in segments(data):
        if marker in START_OF_FRAME:
            frame = struct.unpack_from(">BHHB", data, start + 4)
        elif marker == APP1:
            is_upright = is_upright and _is_surely_upright(data[start + 4 : end])
        elif marker == START_OF_SCAN and frame:
            if is_upright:  # Pillow takes long to read EXIF, and holds the GIL meanwhile.
                return *frame, 1
            return *frame, PIL.Image.open(io.BytesIO(data)).getexif().get(ORIENTATION)
    raise ValueError("not a usual JPEG")


def _is_surely_upright(app1: memoryview) -> bool:
    if bytes(app1[:4]) != b"Exif":
        return not re.search(rb'Orientation(?!="1|>1)', app1)
    try:
        order, tiff = BYTE_ORDERS[bytes(app1[:10])], app1[6:]
        (table,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, table)
        (entries,) = struct.unpack_from(f"{12 * count}s", tiff, table + 2)
    except (KeyError, struct.error):
        return False
    # An entry is a tag, a type, a count and a value. Type 3 has 16 bits.
    unpacked = struct.iter_unpack(f"{order}HHIH2x", entries)
    return all(entry == (ORIENTATION, 3, 1, 1) for entry in unpacked if entry[0] == ORIENTATION)
