"""`resume`, `repeat` and `len`, as users reach them."""

import json
import shutil
from collections import Counter
from collections.abc import Sized
from itertools import islice

import datasets
import pytest
from datasets.distributed import split_dataset_by_node
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.order.shards import numbers, saved, stream, write_counts, write_shards
from tests.servers import serve
from webdataset_builder import WebDatasetError

pytestmark = [
    pytest.mark.usefixtures("small_parts"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'"),
]

COUNTS = [14, 1, 0, 6, 8, 11]
ALL = list(range(40))


@pytest.fixture
def paths(tmp_path):
    return write_shards(tmp_path / "data", COUNTS)


def ranks(paths, world_size, epoch=0, step=lambda ds: ds, **options):
    options = {"world_size": world_size, "remainder": "keep", **options}
    streams = [step(stream(paths, rank=rank, **options)) for rank in range(world_size)]
    for dataset in streams:
        dataset.set_epoch(epoch)
    return streams


def stopped(streams, rows):
    seen = [number for dataset in streams for number in numbers(islice(dataset, rows))]
    return seen, list(map(saved, streams))


def rest(streams):
    return [number for dataset in streams for number in numbers(dataset)]


STEPS = {
    "map": lambda ds: ds.map(dict).with_format("torch"),
    "filter": lambda ds: ds.filter(lambda cls: cls % 4, input_columns="cls"),
    "row filter": lambda ds: ds.filter(lambda row: row["cls"] % 4).remove_columns("txt"),
}


@pytest.mark.parametrize("step", STEPS)
def test_another_number_of_ranks_finishes_the_epoch(paths, step):
    options = {"epoch": 2, "step": STEPS[step], "shuffle": 5}
    seen, states = stopped(ranks(paths, 3, **options), 4)
    later = ranks(paths, 2, resume=states[::-1], **options)
    assert step != "map" or list(map(len, later)) == [14, 14]
    assert sorted(seen + rest(later)) == [n for n in ALL if n % 4 or step == "map"]
    if step == "map":
        later[0].set_epoch(3)
        assert numbers(later[0]) == numbers(ranks(paths, 2, 3, shuffle=5)[0])


def test_batches_count_as_handed_out(paths):
    streams = ranks(paths, 2, step=lambda ds: ds.with_format("numpy"), shuffle=5)
    seen = [int(n) for ds in streams for n in next(ds.iter(7))["cls"]]
    later = ranks(paths, 1, shuffle=5, resume=list(map(saved, streams)))
    assert sorted(seen + rest(later)) == ALL


@pytest.mark.parametrize("options", [{}, {"shuffle": 4}], ids=["plain", "shuffled"])
def test_loaders_resume_with_other_workers_again_and_again(paths, options):
    seen, states = [], None
    for world_size, workers, steps in (1, 3, 1), (2, 2, 0), (2, 0, 2), (1, 2, 2):
        streams = ranks(paths, world_size, 1, resume=states, **options)
        loaders = [StatefulDataLoader(dataset, 3, num_workers=workers) for dataset in streams]
        for loader in loaders:
            seen += [int(n) for batch in islice(loader, steps) for n in batch["cls"]]
        states = list(map(saved, loaders))
    # The last state stands alone.
    loader = StatefulDataLoader(ranks(paths, 1, 1, **options)[0], 3, num_workers=2)
    loader.load_state_dict(states[0])
    assert sorted(seen + [int(n) for batch in loader for n in batch["cls"]]) == ALL


@pytest.mark.parametrize("shuffle", [0, 4])
def test_nodes_are_ranks_too(paths, shuffle):
    nodes = [split_dataset_by_node(stream(paths, shuffle=shuffle), rank, 2) for rank in range(2)]
    for node in nodes:
        node.set_epoch(1)
    seen, states = stopped(nodes, 7)
    assert sorted(seen + rest(ranks(paths, 3, 1, shuffle=shuffle, resume=states))) == ALL


@pytest.mark.parametrize(
    "step",
    [
        lambda ds: ds.skip(3).map(dict),
        lambda ds: ds.take(9),
        lambda ds: ds.repeat(2),
        lambda ds: split_dataset_by_node(ds, 0, 7),
    ],
)
def test_a_step_that_would_count_anew_is_refused(paths, step):
    _, states = stopped([step(stream(paths))], 2)
    with pytest.raises(ValueError, match="would count anew"):
        stream(paths, resume=states)


def test_states_that_do_not_make_one_run_are_refused(paths):
    _, states = stopped(ranks(paths, 3, shuffle=4), 2)
    _, [_, _, later] = stopped(ranks(paths, 3, 1, shuffle=4), 2)
    _, [other, _] = stopped(ranks(paths, 2, shuffle=4), 2)
    _, [_, further, _] = stopped(ranks(paths, 3, shuffle=4), 3)
    for given, options, reason in [
        (states[:2], {}, "no state for rank 2 of 3"),
        ([*states, further], {}, "rank 1 of 3 twice"),
        ([*states[:2], later], {}, r"resume\[2\] is of epoch 1"),
        ([*states, other], {}, "different runs"),
        (states, {"seed": 1}, "seed=0, not 1"),
        (states[0], {}, "must be a list"),
        ([{"model": 1}], {}, r"resume\[0\] is not"),
    ]:
        with pytest.raises(ValueError, match=reason):
            stream(paths, shuffle=4, resume=given, **options)
    with pytest.raises(ValueError, match="other shards"):
        stream(paths[1:], shuffle=4, resume=states)


@pytest.mark.parametrize("shuffle", [0, 4])
def test_a_state_travels_with_its_shards(paths, tmp_path, shuffle):
    dataset = stream(paths, shuffle=shuffle)
    head, [state] = stopped([dataset], 17)
    expected = numbers(dataset)[len(head) :]
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    with serve(moved) as server:
        for pattern in (f"{moved}/*.tar", server.url("{000..005}.tar")):
            dataset = stream(pattern, shuffle=shuffle)
            dataset.load_state_dict(state)
            assert numbers(dataset) == expected


@pytest.mark.parametrize("change", ["name", "size", "count"])
def test_a_refusal_names_the_shard_that_differs(tmp_path, change):
    counts = [2] * 50
    paths = write_shards(tmp_path, counts)
    write_counts(paths, counts)
    _, [state] = stopped([stream(paths, shuffle=4)], 1)
    if change == "name":
        paths[37] = shutil.move(paths[37], tmp_path / "037b.tar")
    elif change == "size":
        with open(paths[37], "ab") as file:
            file.write(bytes(10240))
    else:
        write_counts(paths, [*counts[:37], 3, *counts[38:]])
    dataset = stream(list(map(str, paths)), shuffle=4)
    dataset.load_state_dict(state)
    with pytest.raises(WebDatasetError, match=rf"037b?\.tar.*{change}.*this shard"):
        numbers(dataset)


def test_an_endless_stream_is_its_epochs_in_turn(paths):
    options = {"shuffle": 5, "rank": 1, "world_size": 2}
    endless, expected = stream(paths, repeat=True, **options), []
    for epoch in range(3):
        expected += numbers(ranks(paths, 2, epoch, shuffle=5)[1])
    assert numbers(islice(endless, 60)) == expected
    assert set(expected[:20]) != set(expected[20:40])
    for stop in (20, 33):
        endless = stream(paths, repeat=True, **options)
        _, [state] = stopped([endless], stop)
        endless.load_state_dict(state)
        assert numbers(islice(endless, 60 - stop)) == expected[stop:]
    assert numbers(islice(stream(paths, repeat=True), 85)) == (ALL * 3)[:85]


@pytest.mark.parametrize("stop", [1, 45])
def test_a_mixture_resumes_on_any_layout(paths, tmp_path, stop):
    small = write_shards(tmp_path / "small", [4, 3], edit=lambda ms: [("s" + n, d) for n, d in ms])

    def mixture(rank, world_size, resume=None):
        options = {"shuffle": 4, "repeat": True, "remainder": "keep", "resume": resume}
        sources = [stream(p, rank=rank, world_size=world_size, **options) for p in (paths, small)]
        return datasets.interleave_datasets(sources, probabilities=[0.7, 0.3], seed=0)

    def keys(dataset, count):
        return [row["__key__"] for row in islice(dataset, count)]

    first = [mixture(rank, 2) for rank in range(2)]
    expected = keys(first[0], stop + 30)
    seen = Counter(key for dataset in first for key in keys(dataset, stop))
    states = list(map(saved, first))
    again = mixture(0, 2)
    again.load_state_dict(states[0])
    assert keys(again, 30) == expected[stop:]
    other = mixture(0, 3)
    other.load_state_dict(states[0])
    with pytest.raises(ValueError, match="world_size=2, not 3"):
        keys(other, 1)

    later = keys(mixture(0, 1, states), 200)
    for is_small, size, epochs in (True, 7, 7), (False, 40, 3):
        own = Counter({key: n for key, n in seen.items() if key.startswith("s") == is_small})
        due = [key for key in later if key.startswith("s") == is_small]
        own.update(due[: size * epochs - own.total()])
        assert list(own.values()) == [epochs] * size


def test_len_lasts_as_long_as_it_is_exact(paths):
    counted = stream(paths, shuffle=4)
    for dataset in [
        counted,
        counted.map(dict).with_format("torch"),
        counted.cast_column("cls", datasets.Value("string")).rename_column("txt", "text"),
        counted.shard(3, 1).select_columns("cls"),
        counted.shuffle(seed=0),
        counted.skip(3).map(dict).take(100),
        datasets.concatenate_datasets([counted, counted]),
        split_dataset_by_node(counted, 1, 2),
        split_dataset_by_node(counted.map(dict), 2, 3),
        stream(paths, rank=2, world_size=3, on_error="skip"),
    ]:
        assert len(dataset) == sum(1 for _ in dataset)
    for dataset in [
        stream(paths),
        stream(paths, shuffle=4, repeat=True),
        stream(paths, shuffle=4, on_error="skip"),
        counted.filter(bool, input_columns="cls"),
        counted.filter(bool).map(dict),
        counted.map(dict, batched=True),
        counted.batch(4),
        datasets.interleave_datasets([counted, counted]),
    ]:
        assert not isinstance(dataset, Sized)


def test_shares_past_num_shards_are_empty(paths):
    _, states = stopped([stream(paths)], 10)
    resumed = stream(paths, resume=states)
    assert sorted(rest(resumed.shard(9, index) for index in range(9))) == ALL[10:]


def test_other_remote_shards_of_the_same_names_are_refused(tmp_path):
    write_shards(tmp_path / "one", [8])
    write_shards(tmp_path / "other", [8], padding=2000)
    with serve(tmp_path) as server:
        _, states = stopped([stream([server.url("one/000.tar")])], 3)
        assert numbers(stream([server.url("one/000.tar")], resume=states)) == ALL[3:8]
        with pytest.raises(WebDatasetError, match=r"other/000\.tar.*has changed since"):
            stream([server.url("other/000.tar")], resume=states)


def test_len_leaves_the_state_alone(paths):
    dataset = stream(paths, shuffle=4)
    _, [state] = stopped([dataset], 3)
    assert len(dataset) == 40
    assert json.dumps(saved(dataset)) == json.dumps(state)
