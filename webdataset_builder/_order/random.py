"""Permutations that are the same on every machine and in every version of NumPy."""

import hashlib

import numpy as np

from .._tar.buffers import Ints


def permutation(count: int, *seeds: int) -> Ints:
    """`range(count)`, sorted by its draws."""
    return draws(0, count, *seeds).argsort()


def draws(start: int, stop: int, *seeds: int) -> Ints:
    """A SplitMix64 hash of each number in the range. No two tie: the mix is a bijection."""
    digest = hashlib.sha256(" ".join(str(seed) for seed in seeds).encode()).digest()
    state = np.arange(start, stop, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(int.from_bytes(digest[:8], "little"))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    return state
