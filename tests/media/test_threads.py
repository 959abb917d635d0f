"""Decoding ahead keeps the order, and holds a bounded number of decoded bytes."""

import numpy as np
import pytest

from webdataset_builder._media.threads import (
    AHEAD_DECODED_BYTES,
    RUN_DECODED_BYTES,
    Ahead,
    Pace,
    stacked,
)

HUGE = AHEAD_DECODED_BYTES


@pytest.mark.parametrize(
    ("sizes", "is_foreseen", "most"),
    [
        ([HUGE] * 50, False, HUGE),
        ([HUGE // 4] * 50, False, HUGE),
        ([1] * 100 + [HUGE] * 200, True, HUGE + RUN_DECODED_BYTES),
        # Nothing foretells the first huge items, but each run ends at the first one that it meets.
        ([1] * 100 + [HUGE] * 200, False, 9 * (HUGE + RUN_DECODED_BYTES)),
    ],
)
def test_decoded_bytes_bound_what_is_ahead(sizes, is_foreseen, most):
    made, taken = [], 0

    def decode(number):
        made.append(sizes[number])
        return number

    ahead = Ahead(lambda n: sizes[n] if is_foreseen else None, sizes.__getitem__)
    for expected, number in enumerate(ahead.map(decode, range(len(sizes)), Pace(8, 20))):
        assert number == expected
        assert sum(made) - taken <= most
        taken += sizes[number]
    assert len(made) == len(sizes)


def test_an_error_keeps_its_place():
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(Ahead(bool, bool).map(lambda n: n // (n != 30), range(99), Pace(3, 7)))
    assert found == list(range(30))


def test_arrays_that_differ_make_no_batch():
    def batch(arrays):
        return stacked(lambda a: a, arrays, Pace(3), lambda like: np.empty((4, *like.shape), int))

    arrays = [np.full(2, n) for n in range(4)]
    np.testing.assert_array_equal(batch(arrays), np.stack(arrays), strict=True)
    for odd in None, np.arange(3), np.ones(2):
        assert repr(batch([*arrays[:3], odd])) == repr([*arrays[:3], odd])
