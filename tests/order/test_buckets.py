"""`bucket_by`: the rows of a batch are alike, and all else holds as without it."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

import webdataset_builder
from tests.order.shards import as_worker, numbers, saved, stream
from tests.support import image_bytes, npy_bytes, sound_bytes, write_tar

SIZES = [(8, 16), (10, 14), (12, 12), (14, 10), (16, 8)]


def write(folder, counts, fields):
    """`fields(n)` gives the members of a sample beside its `cls`."""
    firsts = np.cumsum([0, *counts])
    return [
        write_tar(
            folder / f"{number}.tar",
            {
                f"{n:05d}.{field}": data
                for n in range(firsts[number], firsts[number + 1])
                for field, data in {"cls": b"%d" % n, **fields(n)}.items()
            },
        )
        for number in range(len(counts))
    ]


def length(n):
    return 1 + n * 7919 % 101


def text(n):
    return {"txt": b"x" * length(n)}


def batches_of(rows, size):
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def overlap(batches):
    """Whether the lengths in any two batches of one window are interleaved."""
    ends = np.ravel(sorted((min(map(length, b)), max(map(length, b))) for b in batches))
    return sorted(ends) != list(ends)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("txt", text),
        ("json.seconds", lambda n: {"json": json.dumps({"seconds": length(n) / 8}).encode()}),
        ("json.ids", lambda n: {"json": json.dumps({"ids": [0] * length(n)}).encode()}),
        (
            "json.a",
            lambda n: {"json": json.dumps({"a": [length(n), "x" * length(n)][n % 2]}).encode()},
        ),
        ("npy", lambda n: {"npy": npy_bytes(np.zeros((length(n), 2)))}),
        ("flac", lambda n: {"flac": sound_bytes(frames=10 * length(n))}),
        ("png", lambda n: {"png": image_bytes(size=(length(n), 3))}),
    ],
)
def test_each_kind_of_value_has_a_measure(tmp_path, name, fields):
    paths = write(tmp_path, [20, 23], fields)
    for media in ["embed", "reference"][: 1 + (name == "png")]:
        dataset = stream(paths, shuffle=50, batch_size=4, bucket_by=name, media=media)
        rows = numbers(dataset.select_columns("cls"))
        assert sorted(rows) == list(range(43)) and not overlap(batches_of(rows, 4))
        assert (firsts := [length(n) for n in rows[:40:4]]) != sorted(firsts)


@pytest.mark.parametrize("seed", range(10))
def test_ranks_workers_and_resuming_hold(tmp_path, small_parts, seed):
    rng = random.Random(seed)
    counts = [rng.choice([0, 5, 17, 30]) for _ in range(rng.randint(0, 4))] + [21]
    paths, size, workers = write(tmp_path, counts, text), rng.randint(1, 5), rng.randint(1, 3)
    options = {"shuffle": rng.choice([6, 12, 200]), "batch_size": size, "bucket_by": "txt"}
    ranks = [stream(paths, rank=rank, world_size=2, **options) for rank in range(2)]
    shares = [[as_worker(rank, number, workers) for number in range(workers)] for rank in ranks]
    for rank, of_workers in zip(ranks, shares, strict=True):
        assert sum(map(len, of_workers)) == len(rank) == -(-sum(counts) // 2)
        assert not any(len(rows) % size for rows in of_workers[:-1])
    assert {n for of_workers in shares for rows in of_workers for n in rows} == {
        *range(sum(counts))
    }

    orders, stop = list(map(numbers, ranks)), rng.randint(1, len(ranks[0]))
    states = [(numbers(islice(rank, stop)), saved(rank))[1] for rank in ranks]
    for state in states:
        ranks[0].load_state_dict(state)
        assert numbers(ranks[0]) == orders[0][stop:]
    seen = Counter(n for order in orders for n in order[:stop])
    for is_last in False, True:
        dealt = [
            stream(paths, rank=rank, world_size=3, remainder="keep", resume=states, **options)
            for rank in range(3)
        ]
        seen.update(n for rank in dealt for n in numbers(islice(rank, None if is_last else 3)))
        states = list(map(saved, dealt))
    assert len(seen) == sum(counts) >= seen.total() - 1


def test_a_window_of_64_batches_needs_little_padding(tmp_path):
    seconds = np.random.default_rng(0).lognormal(1.6, 0.6, 2100).clip(0.5, 30)
    paths = write(tmp_path, [700] * 3, lambda n: {"json": b'{"s": %f}' % seconds[n]})
    rows = numbers(stream(paths, shuffle=64 * 16, batch_size=16, bucket_by="json.s"))
    padded = sum(seconds[batch].max() * len(batch) for batch in batches_of(rows, 16))
    assert 1 - seconds.sum() / padded < 0.05


def picture(n):
    return {"png": image_bytes(size=(round(20 * 2 ** (length(n) / 50 - 1)), 20))}


def sized(paths, **options):
    dataset = stream(paths, **{"shuffle": 12, "batch_size": 4, "bucket_by": "png", **options})
    return dataset.cast_column("png", webdataset_builder.Image(size=SIZES)).with_format("torch")


def test_a_window_of_64_batches_gives_most_images_their_nearest_size(tmp_path):
    paths = write(tmp_path, [256, 260], picture)
    unbucketed = sized(paths, bucket_by=None)
    nearest = {int(row["cls"]): row["png"].shape for row in unbucketed}
    batches = list(DataLoader(sized(paths, shuffle=64 * 8, batch_size=8), 8))
    is_nearest = [nearest[int(n)] == b["png"].shape[1:] for b in batches for n in b["cls"]]
    assert len(set(nearest.values())) == 5 and len(is_nearest) == 516
    assert np.mean(is_nearest) >= 0.95


@pytest.mark.parametrize("name", ["png", "cls"])
def test_an_endless_stream_has_one_size_in_each_batch_across_epochs(tmp_path, name):
    endless = sized(write(tmp_path, [14, 13], picture), repeat=True, bucket_by=name)

    def read(count):
        return [(int(row["cls"]), row["png"].shape) for row in islice(endless, count)]

    rows = read(4 * 27)
    assert all(len({shape for _, shape in batch}) == 1 for batch in batches_of(rows, 4))
    assert all(sorted(n for n, _ in epoch) == [*range(27)] for epoch in batches_of(rows, 27))
    for stop in 25, 27, 28, 54, 55:
        read(stop)
        endless.load_state_dict(saved(endless))
        assert read(30) == rows[stop : stop + 30]


def test_skipped_samples_leave_the_batches_whole(tmp_path):
    def flawed(n):
        data = picture(n)["png"]
        return {"png": data[:-40] if n % 4 == 1 else data, "txt": b"\xff" if n % 9 == 2 else b"x"}

    dataset = sized(write(tmp_path, [30, 32], flawed), on_error="skip")
    batches = list(DataLoader(dataset, 4))
    assert [len(batch["cls"]) for batch in batches] == [4] * 15 + [2] and len(dataset) == 62
    good = {n for n in range(62) if n % 4 != 1 and n % 9 != 2}
    assert {int(n) for batch in batches for n in batch["cls"]} == good


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"shuffle": 0}, "needs the options"),
        ({"batch_size": None}, "needs the options"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"bucket_by": "wav"}, r"names no column.*'json\.a'"),
        ({"bucket_by": "json.b"}, "leads to no number"),
        ({"bucket_by": "json"}, "leads to no number"),
    ],
)
def test_what_cannot_be_bucketed(tmp_path, options, reason):
    paths = write(tmp_path, [20], lambda n: {"json": b'{"a": %d}' % n})
    with pytest.raises(ValueError, match=reason):
        list(stream(paths, **{"shuffle": 50, "batch_size": 4, "bucket_by": "json.a"} | options))
