"""Sets of an epoch's samples, as stretches of their places in its order."""

from typing import TypeAlias

import numpy as np

from .._tar.buffers import Ints

Stretches: TypeAlias = Ints
"""A row for each stretch: its first place, and the place after its last."""

NOTHING: Stretches = np.empty((0, 2), np.int64)


def stretch(first: int, last: int) -> Stretches:
    return np.array([[first, last]], np.int64) if first < last else NOTHING


def singles(places: Ints) -> Stretches:
    return np.stack([places, places + 1], axis=1)


def lengths(stretches: Stretches) -> Ints:
    return stretches[:, 1] - stretches[:, 0]


def length(stretches: Stretches) -> int:
    return int(lengths(stretches).sum())


def cut(stretches: Stretches, first: int, last: int) -> Stretches:
    """Samples `first` up to `last` of the stretches laid end to end."""
    sizes = lengths(stretches)
    before = sizes.cumsum() - sizes
    offsets = np.clip(np.stack([first - before, last - before], axis=1), 0, sizes[:, None])
    return _not_empty(stretches[:, :1] + offsets)


def places_of(stretches: Stretches, numbers: Ints) -> Ints:
    """The places of the samples with these numbers in the stretches laid end to end."""
    ends = lengths(stretches).cumsum()
    rows = ends.searchsorted(numbers, "right")
    places: Ints = stretches[rows, 1] - ends[rows] + numbers
    return places


def below(stretches: Stretches, place: int) -> Stretches:
    return _not_empty(np.minimum(stretches, place))


def joined(*sets: Stretches) -> Stretches:
    """The union of sets that do not overlap, in ascending order and in the fewest stretches."""
    stretches = np.concatenate([NOTHING, *sets])
    stretches = stretches[stretches[:, 0].argsort()]
    opens = np.append(True, stretches[1:, 0] != stretches[:-1, 1])[: len(stretches)]
    return np.stack([stretches[opens, 0], stretches[np.roll(opens, -1), 1]], axis=1)


def without(stretches: Stretches, inner: Stretches) -> Stretches:
    """Both sets must be as `joined` gives them, and `inner` must lie within the first."""
    return np.setxor1d(stretches.ravel(), inner.ravel()).reshape(-1, 2)


def portion(stretches: Stretches, first: int, last: int, shortest: int) -> Stretches:
    """As many samples as `cut` gives, drawn in proportion from short and from long stretches.

    A stretch is short if it has fewer than `shortest` samples.
    """
    is_short = lengths(stretches) < shortest
    short, total = stretches[is_short], length(stretches)
    start, stop = (length(short) * number // total for number in (first, last))
    return joined(cut(short, start, stop), cut(stretches[~is_short], first - start, last - stop))


def _not_empty(stretches: Stretches) -> Stretches:
    kept: Stretches = stretches[lengths(stretches) > 0]
    return kept
