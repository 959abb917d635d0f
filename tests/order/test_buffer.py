"""The method `.shuffle(seed, buffer_size)`: it mixes as stock's does, and resumes exactly."""

import json
import random
from itertools import islice

import datasets
import numpy as np
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.order.shards import numbers, saved, stream, write_shards
from tests.servers import serve
from tests.support import stock

BEFORE = [
    lambda ds: ds,
    lambda ds: ds.map(dict),
    lambda ds: ds.filter(lambda row: row["cls"] % 3),
    lambda ds: ds.filter(lambda number: number % 3, input_columns="cls"),
    lambda ds: ds.map(dict, batched=True, batch_size=7),
    lambda ds: ds.with_format("arrow").map(lambda table: table, batched=True, batch_size=7),
    lambda ds: datasets.interleave_datasets([ds, ds.shuffle(5, buffer_size=3)], [0.6, 0.4], seed=0),
    lambda ds: datasets.concatenate_datasets([ds.take(7), ds.skip(9)]),
]


@pytest.mark.parametrize("seed", range(16))
def test_it_resumes_exactly(tmp_path, small_parts, seed):
    rng = random.Random(seed)
    counts = [rng.choice([0, 1, 8, 15]) for _ in range(rng.randint(0, 4))] + [rng.randint(20, 30)]
    side = tmp_path / "side.jsonl"
    side.write_text("".join(f'{{"__key__": "{n:06d}", "n": {n}}}\n' for n in range(sum(counts))))
    options = rng.choice([{}, {"join": str(side)}, {"filters": [("cls", ">", 3)]}])
    source = BEFORE[seed % 8](stream(write_shards(tmp_path, counts), **options))
    shuffled = source.shuffle(seed, buffer_size=rng.choice([1, 2, 5, 8, 12, 1000]))
    dataset = rng.choice(BEFORE[:2])(shuffled.with_format(None))
    dataset.set_epoch(rng.randrange(2))
    order = numbers(dataset)
    assert seed % 8 == 6 or sorted(order) == sorted(numbers(source.with_format(None)))
    rows, done = [], 0
    while done <= len(order):
        done += (count := rng.randint(1, 12))
        rows += numbers(islice(dataset, count))
        dataset.load_state_dict(saved(dataset))
    assert rows == order and not numbers(dataset)


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_it_resumes_in_workers(tmp_path):
    dataset = stream(write_shards(tmp_path, [30, 41, 25, 17])).shuffle(0, buffer_size=10)
    first, second = (
        StatefulDataLoader(dataset, 8, num_workers=2, collate_fn=numbers) for _ in "12"
    )
    batches = iter(first)
    head, state, rest = list(islice(batches, 7)), saved(first), list(batches)
    second.load_state_dict(state)
    assert list(second) == rest and sorted(np.concatenate(head + rest)) == list(range(113))


@pytest.mark.parametrize("counts", [[60] * 32, [1920]], ids=["a class a shard", "one shard"])
def test_it_mixes_as_well_as_stocks_buffer(tmp_path, counts):
    def classes_per_batch(dataset):
        orders = [numbers(dataset.shuffle(seed, buffer_size=100)) for seed in range(2)]
        return np.mean([len(set(batch)) for batch in np.reshape(orders, (-1, 32)) // 60])

    paths = write_shards(tmp_path, counts)
    stocks = classes_per_batch(stock(paths, streaming=True))
    assert classes_per_batch(stream(paths)) > 0.95 * stocks


def test_a_resume_reads_four_buffers_again_and_its_state_is_small(tmp_path, use_sizes):
    use_sizes(first_part=50_000, part=50_000, smallest_part=50_000)
    write_shards(tmp_path, [400], padding=5000)
    with serve(tmp_path) as server:
        dataset = stream(server.url("000.tar")).shuffle(0, buffer_size=20)
        rows = iter(dataset)
        head, state, rest = numbers(islice(rows, 380)), saved(dataset), numbers(rows)
        assert max(head[:10]) < 20 and len(json.dumps(state)) < 2000
        server.forget()
        dataset.load_state_dict(state)
        assert numbers(dataset) == rest
        assert server.bytes_sent / (tmp_path / "000.tar").stat().st_size * 400 < 20 + 4 * 20 + 10


def test_another_buffer_size_is_refused(tmp_path):
    source = stream(write_shards(tmp_path, [20]))
    next(iter(first := source.shuffle(0, buffer_size=4)))
    (second := source.shuffle(0, buffer_size=6)).load_state_dict(saved(first))
    with pytest.raises(ValueError, match="other steps"):
        numbers(second)
