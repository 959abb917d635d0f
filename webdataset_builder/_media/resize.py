"""Which box of an image is kept, at which size, and whether it is mirrored. No pixels are read."""

import hashlib
import math
import numbers
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

CROPS = ("center", "random", None)
FILTERS = ("bilinear", "bicubic", "lanczos", "nearest")
RANDOM_SCALE = 0.08, 1.0
RANDOM_RATIO = 3 / 4, 4 / 3
RANDOM_TRIES = 10
LONGEST_SIDE = 1 << 14
# One for the flip, two for each try at a box's shape, and two for its place.
_NUMBERS = struct.Struct(f"<{1 + 2 * RANDOM_TRIES + 2}I")

Range = tuple[float, float]


class Draw(NamedTuple):
    """Decides the random choices for a value. Values with equal draws get equal choices."""

    seed: str
    aspect: float | None = None
    """The width over the height by which a size is chosen, where a whole batch takes one size."""

    def numbers(self) -> Iterator[float]:
        """Uniform from 0 to 1. Hashing the seed is far quicker than seeding Python's generator."""
        digest = hashlib.shake_128(self.seed.encode(errors="replace")).digest(_NUMBERS.size)
        return (number / 2**32 for number in _NUMBERS.unpack(digest))

    def start(self, crop: str | None) -> float:
        """How much of the time that a sound or a clip has to spare lies before its stretch."""
        if crop == "random":
            return next(Draw(f"{self.seed} start").numbers())
        return 0 if crop == "start" else 0.5


class Box(NamedTuple):
    """In pixels and fractions of them, from the top left corner of the upright image."""

    left: float
    top: float
    width: float
    height: float


class Geometry(NamedTuple):
    """What is done to one image. Its sizes are in Pillow's order: width, height."""

    original_size: tuple[int, int]
    box: Box
    size: tuple[int, int]
    is_mirrored: bool

    @property
    def corners(self) -> tuple[float, float, float, float]:
        (left, top, across, down), (width, height) = self.box, self.original_size
        return left, top, min(left + across, width), min(top + down, height)


@dataclass(frozen=True)
class Resize:
    """The keywords of `Image`, checked and with their defaults filled in."""

    size: list[tuple[int, int]]
    """Heights and widths to choose from."""
    crop: str | None
    scale: float | Range
    ratio: Range | None
    flip: bool
    resample: str

    @staticmethod
    def of(
        size: Any, crop: Any, scale: Any, ratio: Any, flip: Any, resample: Any = None
    ) -> "Resize | None":
        if size is None:
            if (crop, scale, ratio, flip, resample) != ("center", None, None, False, None):
                raise ValueError("crop, scale, ratio, flip and resample need a size, such as 224")
            return None
        if crop not in CROPS:
            raise ValueError(f"crop must be 'center', 'random' or None, not {crop!r}")
        if not isinstance(flip, bool):
            raise ValueError(f"flip must be True or False, not {flip!r}")
        if resample not in (None, *FILTERS):
            raise ValueError(f"resample must be one of {', '.join(FILTERS)}, not {resample!r}")
        scale, ratio = _checked_scale(scale, crop), _checked_ratio(ratio, crop)
        return Resize(_checked_sizes(size), crop, scale, ratio, flip, resample or "bilinear")

    @property
    def is_random(self) -> bool:
        return self.crop == "random" or self.flip

    def choose(self, width: int, height: int, draw: Draw) -> Geometry:
        aspect = draw.aspect or width / height
        down, across = min(self.size, key=lambda size: abs(math.log(size[1] / size[0] / aspect)))
        uniform = draw.numbers()
        is_mirrored = next(uniform) < 0.5 and self.flip  # Always drawn: `flip` moves no box.
        box = self._box(width, height, across / down, uniform)
        return Geometry((width, height), box, (across, down), is_mirrored)

    def _box(self, width: int, height: int, aspect: float, uniform: Iterator[float]) -> Box:
        if isinstance(self.scale, tuple):
            least, most = self.ratio or RANDOM_RATIO
            return _random_box(width, height, self.scale, (least * aspect, most * aspect), uniform)
        if self.crop is None:
            return Box(0, 0, width, height)
        across, down = (side * math.sqrt(self.scale) for side in _largest(width, height, aspect))
        return Box((width - across) / 2, (height - down) / 2, across, down)


def is_whole(value: Any, most: float) -> bool:
    return isinstance(value, numbers.Integral) and is_positive(value, most)


def is_positive(value: Any, most: float) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and 0 < value <= most


def _random_box(
    width: int, height: int, scale: Range, aspects: Range, uniform: Iterator[float]
) -> Box:
    """Areas and aspects are distributed as in the usual recipe for training on ImageNet."""
    for _ in range(RANDOM_TRIES):
        area = width * height * (scale[0] + next(uniform) * (scale[1] - scale[0]))
        aspect = aspects[0] * (aspects[1] / aspects[0]) ** next(uniform)
        across, down = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if across <= width and down <= height:
            break
    else:
        across, down = _largest(width, height, min(max(width / height, aspects[0]), aspects[1]))
        share = math.sqrt(min(1, area / (across * down)))
        across, down = across * share, down * share
    return Box(next(uniform) * (width - across), next(uniform) * (height - down), across, down)


def _largest(width: int, height: int, aspect: float) -> tuple[float, float]:
    return min(width, height * aspect), min(height, width / aspect)


def _checked_sizes(size: Any) -> list[tuple[int, int]]:
    sizes = size if isinstance(size, tuple | list) else (size, size)
    sizes = sizes if sizes and all(map(_is_pair, sizes)) else [sizes]
    if not all(_is_pair(s) and all(is_whole(side, LONGEST_SIDE) for side in s) for s in sizes):
        raise ValueError(
            f"size must be a whole number from 1 to {LONGEST_SIDE}, a pair (height, width) of "
            f"them, or a list of such pairs, not {size!r}"
        )
    return [(int(height), int(width)) for height, width in sizes]


def _checked_scale(scale: Any, crop: str | None) -> float | Range:
    if scale is None:
        return RANDOM_SCALE if crop == "random" else 1.0
    if crop == "random":
        return _checked_range("scale", scale, 1)
    if is_positive(scale, 1) and (crop or scale == 1):
        return float(scale)
    wanted = "a number above 0 and at most 1" if crop else "left out, as the whole is kept"
    raise ValueError(f"With crop={crop!r}, scale must be {wanted}, not {scale!r}")


def _checked_ratio(ratio: Any, crop: str | None) -> Range | None:
    if crop == "random":
        return RANDOM_RATIO if ratio is None else _checked_range("ratio", ratio, LONGEST_SIDE)
    if ratio is not None:
        raise ValueError(f"ratio needs crop='random', not crop={crop!r}")
    return None


def _checked_range(name: str, value: Any, most: int) -> Range:
    if _is_pair(value) and all(is_positive(end, most) for end in value) and value[0] <= value[1]:
        return float(value[0]), float(value[1])
    raise ValueError(
        f"With crop='random', {name} must be a range (least, most) with 0 < least <= most <= "
        f"{most}, not {value!r}"
    )


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2
