"""The order as a function of counts, seed, epoch and rank."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from webdataset_builder._order.epoch import Division, Order, sample_count
from webdataset_builder._order.random import permutation
from webdataset_builder._order.stretches import stretch
from webdataset_builder._order.windows import MOST_LANES, Windows

all_counts = st.lists(st.integers(0, 40), min_size=1, max_size=24)


def share(counts, rank=0, world_size=1, remainder="pad", seed=None, epoch=0, cuts=()):
    order = Order(np.array(counts), seed, epoch)
    return order.spans(stretch(*Division(rank, world_size, remainder, cuts).bounds(order.total)))


def samples(spans):
    return [(shard, number) for shard, start, stop, *_ in spans for number in range(start, stop)]


def test_permutations_of_version_1():
    assert permutation(10, 0, 0).tolist() == [5, 0, 7, 4, 8, 2, 1, 3, 6, 9]
    assert permutation(10, 2**70, 3, 1).tolist() == [7, 9, 8, 3, 5, 2, 1, 6, 0, 4]


@given(
    all_counts,
    st.integers(1, 50),
    st.sampled_from(["pad", "drop", "keep"]),
    st.none() | st.integers(0, 9),
)
def test_shares_are_even_stretches_of_one_sequence(counts, world_size, remainder, seed):
    whole, total = samples(share(counts, seed=seed)), sum(counts)
    assert sorted(whole) == samples((shard, 0, count) for shard, count in enumerate(counts))
    shares = [samples(share(counts, r, world_size, remainder, seed)) for r in range(world_size)]
    low, high = total // world_size, -(-total // world_size)
    assert set(map(len, shares)) == {"pad": {high}, "drop": {low}, "keep": {low, high}}[remainder]
    joined = [sample for one in shares for sample in one]
    assert joined == (whole * world_size)[: len(joined)]
    assert remainder != "keep" or joined == whole


@given(all_counts, st.integers(1, 9))
def test_workers_divide_a_share_by_its_size_alone(counts, workers):
    spans = share(counts, seed=0)
    parts = [samples(share(counts, seed=0, cuts=[(index, workers)])) for index in range(workers)]
    assert [sample for part in parts for sample in part] == samples(spans)
    sizes = [sample_count(share([sum(counts)], cuts=[(i, workers)])) for i in range(workers)]
    assert list(map(len, parts)) == sizes


@given(all_counts.filter(sum), st.integers(1, 60))
def test_windows_hold_every_sample_once_and_keep_to_their_size(counts, size):
    spans = share(counts, seed=0)
    windows = Windows(spans, size, (0,))
    assert sorted(sample for lane in windows.lanes for sample in samples(lane)) == sorted(
        samples(spans)
    )
    assert windows.starts(windows.count) == list(map(sample_count, windows.lanes))
    slots = [windows.slots(number) for number in range(windows.count)]
    assert sum(map(len, slots)) == sum(counts)
    for one in slots:
        assert sorted(one) == list(range(len(one)))
        assert len(one) < size + min(size, MOST_LANES)


@pytest.mark.parametrize("world_size", [16, 1024])
def test_planning_takes_no_memory_per_sample(world_size):
    counts = np.random.default_rng(0).integers(5_000, 15_001, 100_000)
    tracemalloc.start()
    spans = share(counts, world_size - 1, world_size, seed=0, epoch=3, cuts=[(7, 8)])
    windows = Windows(spans, 10_000, (0,))
    last = windows.slots(windows.count - 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sample_count(spans) == pytest.approx(1e9 / world_size / 8, rel=0.01)
    assert len(last) > 9_000
    assert peak < 400 * len(counts)
