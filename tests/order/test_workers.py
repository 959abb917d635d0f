"""Streams under torch's DataLoader and torchdata's StatefulDataLoader."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.order.shards import numbers, saved, spoiling, stream, write_shards

pytestmark = [
    pytest.mark.usefixtures("small_parts"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'"),
]

COUNTS = [14, 1, 0, 6, 8]


def batches(loader):
    return [batch["cls"].tolist() for batch in loader]


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": 5, "remainder": "drop"}, {"shuffle": 5, "on_error": "skip"}],
    ids=["pad", "drop", "skip"],
)
def test_ranks_get_batches_of_equal_number_and_size(tmp_path, options):
    bad = {0, 1, 2, 3, 20} if "on_error" in options else set()
    paths = write_shards(tmp_path, COUNTS, edit=spoiling(bad))
    ranks = [stream(paths, rank=rank, world_size=2, **options) for rank in range(2)]
    first, second = (batches(DataLoader(rank, 4, num_workers=2)) for rank in ranks)
    assert list(map(len, first)) == list(map(len, second))
    seen = {number for batch in first + second for number in batch}
    assert len(seen) == 29 - len(bad) - ("remainder" in options)


def test_one_shard_feeds_every_worker(tmp_path):
    dataset = stream(write_shards(tmp_path, [12]), batch_size=1, rank=1, world_size=2)
    assert numbers(DataLoader(dataset, None, num_workers=3)) == [6, 8, 10, 7, 9, 11]


def test_persistent_workers_follow_the_epoch(tmp_path):
    dataset = stream(write_shards(tmp_path, COUNTS), shuffle=8).map(dict)
    persistent = DataLoader(dataset, None, num_workers=2, persistent_workers=True)
    orders = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        orders.append(numbers(persistent))
    dataset.set_epoch(1)
    assert orders[0] == orders[2] != orders[1] == numbers(DataLoader(dataset, None, num_workers=2))
    assert sorted(orders[1]) == list(range(29))


@pytest.mark.parametrize(
    ("options", "step", "workers", "stops"),
    [
        ({}, lambda ds: ds, 2, (1, 7)),
        ({"shuffle": 4}, lambda ds: ds.map(dict), 2, (0, 1, 4, 9)),
        ({"shuffle": 4, "rank": 1, "world_size": 2}, lambda ds: ds.with_format("torch"), 3, (1,)),
        ({"shuffle": 4}, lambda ds: ds, 0, (0, 5, 9)),
    ],
    ids=["plain", "shuffled-map", "ranked-torch", "no-workers"],
)
def test_stateful_loader_resumes_twice_in_a_row(tmp_path, options, step, workers, stops):
    paths = write_shards(tmp_path, COUNTS)

    def loader(state=None):
        dataset = step(stream(paths, **options))
        dataset.set_epoch(1)
        next(iter(dataset))  # A look at the data must leave no trace in the workers' states.
        loader = StatefulDataLoader(dataset, 3, num_workers=workers)
        loader.load_state_dict(state or {})
        return loader

    first, expected, states = loader(), [], []
    items = iter(first)
    states.append(first.state_dict())
    for batch in items:
        expected += batches([batch])
        states.append(first.state_dict())
    for stop in stops:
        second = loader(states[stop])
        assert batches(islice(second, 1)) == expected[stop : stop + 1]
        assert batches(loader(second.state_dict())) == expected[stop + 1 :]


@pytest.mark.parametrize("persistent", [False, True])
def test_the_epoch_after_a_resumed_one_is_whole(tmp_path, persistent):
    dataset = stream(write_shards(tmp_path, COUNTS), shuffle=4)
    first, second, third = (
        StatefulDataLoader(dataset, 3, num_workers=2, persistent_workers=persistent) for _ in "123"
    )
    head = batches(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert sorted(n for batch in head + batches(second) for n in batch) == list(range(29))
    dataset.set_epoch(1)
    head = batches(islice(second, 1))
    third.load_state_dict(second.state_dict())
    assert sorted(n for batch in head + batches(third) for n in batch) == list(range(29))


def test_a_state_saved_without_workers_is_refused_by_them(tmp_path):
    dataset = stream(write_shards(tmp_path, COUNTS))
    next(iter(dataset))
    dataset.load_state_dict(saved(dataset))
    with pytest.raises(ValueError, match="workers"):
        list(DataLoader(dataset, num_workers=2))
