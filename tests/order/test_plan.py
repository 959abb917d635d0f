"""The order as a function of counts, seed, epoch and rank."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from webdataset_builder._order.epoch import ROUND, Cut, Division, Order, sample_count
from webdataset_builder._order.random import permutation
from webdataset_builder._order.stretches import stretch
from webdataset_builder._order.windows import MOST_LANES, Buckets, Windows

all_counts = st.lists(st.integers(0, 40), min_size=1, max_size=24)


def share(counts, rank=0, world_size=1, remainder="pad", seed=None, epoch=0, cuts=()):
    order, cuts = Order(np.array(counts), seed, epoch), tuple(Cut(*cut) for cut in cuts)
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


def loader_batches(size, workers, unit, batch_size):
    """The sizes of the batches as a DataLoader hands them out, which asks its workers in turn."""
    bounds = [Cut(number, workers, unit).bounds(size) for number in range(workers)]
    assert [0, *(last for _, last in bounds)] == [*(first for first, _ in bounds), size]
    starts = [
        (row - a, min(batch_size, b - row)) for a, b in bounds for row in range(a, b, batch_size)
    ]
    return [rows for _, rows in sorted(starts, key=lambda start: start[0])]


@given(st.integers(0, 3000), st.integers(1, 20), st.integers(1, 70))
def test_with_a_batch_size_only_the_last_batch_is_short(size, workers, batch_size):
    assert loader_batches(size, workers, batch_size, batch_size) == loader_batches(
        size, 1, 1, batch_size
    )


@given(st.integers(0, 300) | st.integers(0, 400_000), st.integers(1, 16))
def test_round_shares_are_balanced_and_hold_whole_batches_of_the_usual_sizes(size, workers):
    mean = size // workers
    sizes = [len(range(*Cut(number, workers, ROUND).bounds(size))) for number in range(workers)]
    assert max(sizes) <= mean * 9 / 8 + 16 and (min(sizes) > 0 or size < workers)
    usual = {8: 8, 32: 400, 256: 4100, 96: 12_300, 20: 61_500}
    for batch_size in (each for each, least in usual.items() if mean >= least):
        expected = loader_batches(size, 1, 1, batch_size)
        assert loader_batches(size, workers, ROUND, batch_size) == expected


def test_round_shares_of_version_2():
    def starts(size, workers):
        return [Cut(number, workers, ROUND).bounds(size)[0] for number in range(1, workers)]

    assert starts(103, 2) == [32]
    assert starts(1000, 4) == [192, 448, 704]
    assert starts(100_000, 4) == [23_040, 49_920, 72_960]
    assert starts(10**7, 2) == [4_992_000]


@given(all_counts.filter(sum), st.integers(1, 60), st.integers(1, 9), st.integers(0, 8))
def test_buckets_are_whole_batches_that_do_not_overlap(counts, size, batch_size, head):
    buckets = Buckets(share(counts, seed=0), size, (0,), batch_size, head % batch_size)
    assert buckets.starts(buckets.count) == list(map(sample_count, buckets.lanes))
    sizes = []
    for window in range(buckets.count):
        taken = np.subtract(buckets.starts(window + 1), buckets.starts(window))
        measures = np.random.default_rng(window).random(taken.sum())
        batches = buckets.batches(window, measures, 0.5)
        assert min(taken) >= 0 and sorted(n for b in batches for n in b) == [*range(len(measures))]
        ranges = sorted((measures[batch].min(), measures[batch].max()) for batch in batches)
        assert sorted(np.ravel(ranges)) == list(np.ravel(ranges))
        sizes += map(len, batches)
    whole, tail = divmod(sum(counts) - buckets.head, batch_size)
    assert sizes == list(filter(None, [buckets.head, *[batch_size] * whole, tail]))


@given(all_counts.filter(sum), st.integers(1, 60))
def test_windows_hold_every_sample_once_and_keep_to_their_size(counts, size):
    spans = share(counts, seed=0)
    windows = Windows([spans], size, (0,))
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
    windows = Windows([spans], 10_000, (0,))
    last = windows.slots(windows.count - 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sample_count(spans) == pytest.approx(1e9 / world_size / 8, rel=0.01)
    assert len(last) > 9_000
    assert peak < 400 * len(counts)
