"""The shuffled order: fixed for its version, well mixed, and held in about one window."""

import numpy as np
import pyarrow as pa
import pytest

from tests.order.shards import numbers, stream, write_shards
from tests.support import stock


def order(paths, epoch=0, **options):
    dataset = stream(paths, **options)
    dataset.set_epoch(epoch)
    return numbers(dataset)


@pytest.mark.parametrize(
    ("counts", "options", "expected"),
    [
        ([4, 3, 0, 5, 2], {}, [4, 0, 7, 1, 9, 5, 8, 12, 6, 10, 2, 13, 3, 11]),
        ([4, 3, 0, 5, 2], {"epoch": 1}, [0, 7, 4, 9, 8, 5, 1, 12, 11, 13, 2, 3, 6, 10]),
        ([4, 3, 0, 5, 2], {"seed": 7}, [7, 4, 0, 12, 5, 9, 1, 8, 13, 3, 11, 6, 10, 2]),
        ([4, 3, 0, 5, 2], {"rank": 2, "world_size": 3}, [8, 10, 11, 9, 0]),
        (
            [20],
            {"epoch": 2},
            [7, 6, 10, 16, 15, 8, 0, 3, 4, 17, 9, 1, 13, 14, 12, 18, 2, 11, 19, 5],
        ),
    ],
)
def test_orders_of_version_2(tmp_path, request, counts, options, expected):
    """Checkpoints rest on these. Neither the kind of shard nor the sizes of reads matter."""
    assert order(write_shards(tmp_path, counts), shuffle=6, **options) == expected
    request.getfixturevalue("small_parts")
    for kind in ("plain", "gzip", "unsorted"):
        paths = write_shards(tmp_path / kind, counts, kind)
        assert order(paths, shuffle=6, num_threads=3, **options) == expected


def test_the_epoch_reaches_the_shards_through_other_steps(tmp_path):
    paths = write_shards(tmp_path, [5] * 5)
    dataset = stream(paths, shuffle=6).map(dict).filter(bool).with_format("numpy")
    dataset.set_epoch(3)
    assert numbers(dataset) == order(paths, 3, shuffle=6) != order(paths, shuffle=6)


def test_ranks_without_shuffle_keep_their_order(tmp_path):
    paths = write_shards(tmp_path, [3] * 4)
    assert order(paths, 5, rank=1, world_size=2) == list(range(6, 12))


@pytest.mark.parametrize("size", [1, 2, 10**12, np.int64(7)])
def test_any_window_size(tmp_path, size):
    assert sorted(order(write_shards(tmp_path, [5, 9]), shuffle=size)) == list(range(14))


@pytest.mark.parametrize("counts", [[60] * 32, [1920]], ids=["a class a shard", "one shard"])
def test_class_sorted_shards_mix_better_than_in_stocks_buffer(tmp_path, counts):
    def classes_per_batch(dataset):
        labels = np.array(numbers(dataset)).reshape(-1, 32) // 60
        return np.mean([len(set(batch)) for batch in labels])

    paths = write_shards(tmp_path, counts)
    mixed = classes_per_batch(stream(paths, shuffle=100))
    assert mixed > 13
    assert mixed > classes_per_batch(stock(paths, streaming=True).shuffle(0, buffer_size=100))


def test_memory_stays_near_one_window(tmp_path, use_sizes):
    size, window = 10_000, 400
    use_sizes(first_part=5 * size, part=5 * size, smallest_part=5 * size, step=25 * size)
    dataset = stream(write_shards(tmp_path, [400] * 4, padding=size), shuffle=window)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in dataset]
    assert len(held) == 1600
    assert 0.8 * window * size < max(held) < 1.4 * window * size
