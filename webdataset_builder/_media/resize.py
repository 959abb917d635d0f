"""Which box of an image is kept, and whether it is mirrored. No pixels are touched here."""

import math
import numbers
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

CROPS = ("center", "random", None)
RANDOM_SCALE = 0.08, 1.0
WIDEST_ASPECT = 4 / 3
RANDOM_TRIES = 10
LONGEST_SIDE = 1 << 14


class Box(NamedTuple):
    """In pixels and fractions of them, from the top left corner of the upright image."""

    left: float
    top: float
    width: float
    height: float


@dataclass(frozen=True)
class Resize:
    """The keywords of `Image`, checked and with their defaults filled in."""

    size: tuple[int, int]
    """Height and width."""
    crop: str | None
    scale: float | tuple[float, float]
    flip: bool

    @staticmethod
    def of(size: Any, crop: Any, scale: Any, flip: Any) -> "Resize":
        sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2 or not all(map(_is_side, sides)):
            raise ValueError(
                f"size must be a whole number from 1 to {LONGEST_SIDE}, or (height, width), "
                f"not {size!r}"
            )
        if crop not in CROPS:
            raise ValueError(f"crop must be 'center', 'random' or None, not {crop!r}")
        if not isinstance(flip, bool):
            raise ValueError(f"flip must be True or False, not {flip!r}")
        return Resize((int(sides[0]), int(sides[1])), crop, _checked_scale(scale, crop), flip)

    def choose(self, width: int, height: int, seed: str) -> tuple[Box, bool]:
        """The box of an image of this size, and whether to mirror it."""
        generator = random.Random(seed)
        is_mirrored = generator.random() < 0.5 and self.flip  # Always drawn: `flip` moves no box.
        if isinstance(self.scale, tuple):
            return _random_box(width, height, self.scale, generator), is_mirrored
        if self.crop is None:
            return Box(0, 0, width, height), is_mirrored
        across, down = _largest(width, height, self.size[1] / self.size[0])
        across, down = across * math.sqrt(self.scale), down * math.sqrt(self.scale)
        return Box((width - across) / 2, (height - down) / 2, across, down), is_mirrored


def _random_box(
    width: int, height: int, scale: tuple[float, float], generator: random.Random
) -> Box:
    """Areas and aspects are distributed as in the usual recipe for training on ImageNet."""
    for _ in range(RANDOM_TRIES):
        area = width * height * generator.uniform(*scale)
        aspect = WIDEST_ASPECT ** generator.uniform(-1, 1)
        across, down = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if across <= width and down <= height:
            break
    else:
        aspect = min(max(width / height, 1 / WIDEST_ASPECT), WIDEST_ASPECT)
        across, down = _largest(width, height, aspect)
        share = math.sqrt(min(1, area / (across * down)))
        across, down = across * share, down * share
    left, top = generator.uniform(0, width - across), generator.uniform(0, height - down)
    return Box(left, top, across, down)


def _largest(width: int, height: int, aspect: float) -> tuple[float, float]:
    return min(width, height * aspect), min(height, width / aspect)


def _checked_scale(scale: Any, crop: str | None) -> float | tuple[float, float]:
    if scale is None:
        return RANDOM_SCALE if crop == "random" else 1.0
    if crop == "random":
        is_pair = isinstance(scale, tuple | list) and len(scale) == 2
        if is_pair and all(map(_is_share, scale)) and scale[0] <= scale[1]:
            return float(scale[0]), float(scale[1])
        wanted = "a range (least, most) with 0 < least <= most <= 1"
    elif _is_share(scale) and (crop or scale == 1):
        return float(scale)
    else:
        wanted = "a number above 0 and at most 1" if crop else "left out, as the whole is kept"
    raise ValueError(f"With crop={crop!r}, scale must be {wanted}, not {scale!r}")


def _is_side(value: Any) -> bool:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_whole and 1 <= value <= LONGEST_SIDE


def _is_share(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) <= 1
