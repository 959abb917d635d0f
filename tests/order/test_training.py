"""Epochs, states and shares as training loops meet them."""

import json
import random
from collections import Counter
from functools import partial
from itertools import islice

import datasets
import pytest
import torch.distributed.checkpoint as dcp
from accelerate.data_loader import prepare_data_loader
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import webdataset_builder
from tests.order.shards import as_worker, numbers, saved, spoiling, stream, write_shards
from tests.support import image_bytes, write_tar
from webdataset_builder import WebDatasetError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:'set_vital'")

ALL = list(range(43))


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), [14, 1, 0, 9, 8, 11])


def at(dataset, epoch):
    dataset.set_epoch(epoch)
    return dataset


def stopped(dataset, rows):
    return numbers(islice(dataset, rows)), saved(dataset)


def flat(batches):
    return [int(number) for batch in batches for number in batch["cls"]]


# States


@pytest.mark.parametrize("options", [{}, {"shuffle": 6}], ids=["plain", "shuffled"])
def test_a_state_brings_its_epoch_and_is_used_once(paths, options):
    dataset = stream(paths, **options)
    third, fourth = numbers(at(dataset, 3)), numbers(at(dataset, 4))
    _, state = stopped(at(dataset, 3), 10)
    for before, after in (None, None), (3, None), (None, 3), (0, None), (5, None):
        dataset = stream(paths, **options)
        before is None or dataset.set_epoch(before)
        dataset.load_state_dict(state)
        after is None or dataset.set_epoch(after)
        assert (dataset.epoch, numbers(dataset), numbers(dataset)) == (3, third[10:], third)
    dataset.load_state_dict(state)
    assert numbers(at(dataset, 4)) == fourth

    dealt = stream(paths, resume=[state], **options)
    assert dealt.epoch == 3 and sorted(numbers(dealt.map(dict))) == sorted(third[10:])
    assert sorted(numbers(dealt)) == sorted(third[10:])
    assert numbers(dealt) == third == numbers(dealt.map(dict))


def test_resume_is_used_once_by_workers_too(paths):
    head, state = stopped(at(stream(paths, shuffle=6), 2), 10)
    dataset = stream(paths, shuffle=6, resume=[state])
    loader = DataLoader(dataset, 4, num_workers=2, persistent_workers=True)
    assert len(loader) == 9 and sorted(head + flat(loader)) == ALL
    assert len(loader) == 11 and sorted(flat(loader)) == ALL == sorted(numbers(dataset))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loaders_state_brings_its_epoch_unless_a_later_one_was_set(paths, workers):
    def loader(state=None, epoch=None):
        made = StatefulDataLoader(stream(paths, shuffle=6), 4, num_workers=workers)
        made.load_state_dict(state or {})
        epoch is None or made.dataset.set_epoch(epoch)
        return made

    batches = iter(first := loader(epoch=1))
    seen, middle = flat(islice(batches, 4)), saved(first)
    seen += flat(batches)
    resumed = loader(middle, 0)  # Accelerate sets the epoch that it has counted itself.
    assert (flat(resumed), resumed.dataset.epoch, flat(resumed)) == (seen[16:], 1, seen)
    following = flat(loader(epoch=2))
    assert flat(loader(saved(first), 2)) == following == flat(loader(middle, 2))


def test_steps_inherit_the_epoch_and_a_loaded_state(paths):
    dataset = at(stream(paths, shuffle=6), 3)
    order = numbers(dataset)
    for derived in dataset.with_format("torch"), dataset.map(dict), dataset.remove_columns("txt"):
        assert (derived.epoch, numbers(derived)) == (3, order)
        derived.set_epoch(4)
    assert dataset.epoch == datasets.interleave_datasets([dataset, stream(paths)]).epoch == 3
    dataset.load_state_dict(stopped(dataset, 7)[1])
    assert numbers(dataset.with_format("numpy")) == order[7:]
    with pytest.raises(ValueError, match="load the state after the last step"):
        numbers(dataset.map(dict))
    with pytest.raises(ValueError, match="not the `state_dict"):
        dataset.load_state_dict({"_snapshot": {}})


def test_the_state_is_refused_while_workers_hold_it(paths):
    dataset = stream(paths)
    next(iter(DataLoader(dataset, 4, num_workers=2)))
    with pytest.raises(ValueError, match="StatefulDataLoader"):
        dataset.state_dict()
    start = saved(at(dataset, 1))
    (fresh := stream(paths)).load_state_dict(start)
    assert sorted(flat(DataLoader(fresh, 4, num_workers=2))) == ALL and fresh.epoch == 1


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_state_does_not_reach_workers_that_run_already(paths, kind):
    dataset = stream(paths)
    loader = kind(dataset, 4, num_workers=1, persistent_workers=True)
    assert flat(loader) == ALL
    dataset.load_state_dict(stopped(stream(paths), 5)[1])
    with pytest.raises(ValueError, match="persistent workers"):
        flat(loader)


def test_resume_looks_at_any_depth_and_takes_equal_states_as_one(paths):
    loader = StatefulDataLoader(stream(paths), 4, num_workers=2, snapshot_every_n_steps=2)
    batches = iter(loader)
    head, whole = flat(islice(batches, 2)), saved(loader)
    next(batches)
    with pytest.raises(ValueError, match="between two snapshots"):
        stream(paths, resume=[{"epoch": 0, "loaders": [{"train": saved(loader)}]}])
    assert sorted(head + numbers(stream(paths, resume=[{"loader": whole}, whole]))) == ALL


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_into_a_fresh_state(paths, tmp_path):
    def make():
        first = stream(paths, shuffle=6).map(dict, batched=True, batch_size=5)
        return datasets.interleave_datasets([first, stream(paths).shuffle(0, buffer_size=8)])

    dataset = at(make(), 2)
    expected = numbers(dataset)[17:]
    stopped(dataset, 17)
    dcp.save({"data": dataset}, checkpoint_id=tmp_path)
    dcp.load({"data": (fresh := make())}, checkpoint_id=tmp_path)
    assert numbers(fresh) == expected


@pytest.mark.parametrize("seed", range(12))
def test_any_ranks_state_resumes_each(tmp_path, small_parts, seed):
    rng = random.Random(seed)
    counts = [rng.choice([0, 3, 7, 20]) for _ in range(rng.randint(1, 6))] + [9]
    bad = rng.sample(range(sum(counts)), 3) if seed % 3 == 0 else ()
    paths = write_shards(tmp_path, counts, rng.choice(["plain", "gzip"]), edit=spoiling(bad))
    options = {"shuffle": rng.choice([0, 4, 15]), "remainder": rng.choice(["pad", "drop"])}
    options |= {"repeat": seed % 4 == 1, "on_error": "skip" if bad else "raise"}
    step = rng.choice([lambda ds: ds.map(dict), lambda ds: ds.shuffle(1, buffer_size=4)])
    ranks = [step(stream(paths, rank=rank, world_size=3, **options)) for rank in range(3)]
    orders = [numbers(islice(at(rank, 1), 40)) for rank in ranks]
    for stop in 1, rng.randrange(len(orders[0])), len(orders[0]):
        _, state = stopped(rng.choice(ranks), stop)
        for rank, order in zip(ranks, orders, strict=True):
            rank.load_state_dict(state)
            assert numbers(islice(rank, 40 - stop)) == order[stop:]


@pytest.mark.parametrize(
    ("options", "step"), [({"remainder": "keep"}, lambda ds: ds), ({}, lambda ds: ds.filter(bool))]
)
def test_ranks_that_are_not_in_step_need_their_own_states(paths, options, step):
    first, second = (step(stream(paths, rank=rank, world_size=2, **options)) for rank in range(2))
    second.load_state_dict(stopped(first, 3)[1])
    with pytest.raises(ValueError, match="rank=0, not 1"):
        numbers(second)


# Shares


@pytest.mark.parametrize("remainder", ["pad", "drop", "keep"])
def test_shares_are_the_same_however_they_are_made(paths, remainder):
    options = {"shuffle": 6, "remainder": remainder}
    whole = at(stream(paths, **options), 1).map(dict)
    for rank, world_size in (0, 2), (2, 3), (4, 5), (41, 4000):
        expected = numbers(at(stream(paths, rank=rank, world_size=world_size, **options), 1))
        for share in whole.shard(world_size, rank), split_dataset_by_node(whole, rank, world_size):
            assert (len(share), numbers(share)) == (len(expected), expected)


def test_accelerate_divides_among_any_number_of_processes_and_workers(tmp_path):
    dataset = stream(write_shards(tmp_path, [450, 450]), shuffle=6, batch_size=1)
    loader = prepare_data_loader(DataLoader(dataset), None, 300, 299, dispatch_batches=False)
    assert sorted(numbers(loader.dataset)) == sorted(numbers(dataset.shard(300, 299))) != []
    assert [len(as_worker(loader.dataset, number, 3)) for number in range(3)] == [1, 1, 1]
    share = dataset.shard(3, 0)
    assert [len(as_worker(share, number, 150)) for number in (0, 130, 149)] == [2, 2, 2]


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 4), (2, 4), (2, 11), (4, 8), (5, 3), (6, 7)])
def test_accelerate_cuts_only_padding_off_the_last_step(paths, ranks, batch_size):
    shares = [stream(paths, shuffle=6).shard(ranks, rank) for rank in range(ranks)]
    *steps, last = zip(*(share.iter(batch_size) for share in shares), strict=True)
    kept = shares[0].total_dataset_length % batch_size
    gathered = flat(batch for step in steps for batch in step) + flat(last)[:kept]
    assert sorted(set(gathered)) == ALL
    assert len(gathered) == 43 or kept == (ranks - 1) * len(last[0]["cls"])


def test_a_second_split_is_an_error(paths):
    splits = [lambda ds: ds.shard(2, 0), lambda ds: split_dataset_by_node(ds, 0, 2)]
    firsts = [stream(paths, world_size=2), *(split(stream(paths, shuffle=4)) for split in splits)]
    for first, named in zip(firsts, ["`rank` and", "the first `shard", "`split_da"], strict=True):
        for split in splits:
            with pytest.raises(ValueError, match=f"Remove {named}"):
                split(first.map(dict))
        assert len(first.shard(1, 0)) == 22


def test_the_files_of_a_stored_stream_get_no_padding(paths):
    stored = stream(paths, shuffle=6)._to_store()
    files = [stored.shard(2, job).shard(2, file) for job in range(2) for file in range(2)]
    assert sorted(number for file in files for number in numbers(file)) == ALL


@pytest.mark.parametrize(
    ("options", "batch_size", "step"),
    [
        ({"shuffle": 6}, 8, lambda ds: ds),
        ({"batch_size": 5}, 5, lambda ds: ds.map(dict).shuffle(0, buffer_size=4)),
        ({"batch_size": 3}, 3, lambda ds: datasets.concatenate_datasets([ds, ds.skip(5)])),
    ],
)
def test_a_loader_has_as_many_batches_as_its_len(paths, options, batch_size, step):
    loader = DataLoader(at(step(stream(paths, **options)), 1), batch_size, num_workers=3)
    sizes = [len(batch["cls"]) for batch in loader]
    whole, rest = divmod(len(loader.dataset), batch_size)
    assert sizes == [batch_size] * whole + [rest] * bool(rest) and len(sizes) == len(loader)


@pytest.mark.parametrize("step", [lambda ds: ds, lambda ds: ds.filter(bool).decode()])
def test_a_share_that_begins_with_a_corrupt_image_is_as_long_as_the_other(tmp_path, step):
    content = {f"{n:02d}.png": b"junk" if n in (0, 1) else image_bytes(n) for n in range(12)}
    path = write_tar(tmp_path / "a.tar", content)
    for rank in range(2):
        dataset = stream(path, rank=rank, world_size=2, on_error="skip")
        undecoded = dataset.decode(False).map(dict)
        for share in step(dataset), undecoded.cast_column("png", datasets.Image()):
            assert len(list(share)) == 6


# Parts that are held out

SOURCES = {
    "plain": ({}, lambda ds: ds),
    "counted": ({"shuffle": 6}, lambda ds: ds.map(dict)),
    "skipping": ({"shuffle": 6, "on_error": "skip"}, lambda ds: ds),
    "buffer": ({}, lambda ds: ds.shuffle(3, buffer_size=30).remove_columns("__key__")),
    "map, buffer": ({}, lambda ds: ds.map(dict).shuffle(3, buffer_size=8)),
    "filter": ({"shuffle": 6}, lambda ds: ds.filter(lambda row: row["cls"] % 9)),
    "batched map": ({}, lambda ds: ds.shuffle(1, buffer_size=4).map(dict, batched=True)),
    "twice": ({}, lambda ds: datasets.concatenate_datasets([ds, ds])),
    "mixture": (
        {"shuffle": 6},
        lambda ds: datasets.interleave_datasets([ds.take(21), ds.skip(21)], [0.5, 0.5], seed=1),
    ),
}


@pytest.mark.parametrize(("options", "step"), SOURCES.values(), ids=SOURCES)
def test_take_and_skip_keep_their_rows_on_any_layout(paths, options, step):
    dataset = step(stream(paths, remainder="keep", **options))
    order = numbers(dataset)
    parts = [dataset.take(11), dataset.skip(11), dataset.skip(4).take(20).skip(2)]
    for part, expected in zip(parts, [order[:11], order[11:], order[6:24]], strict=True):
        assert numbers(part) == expected
        for epoch, ranks, workers in (1, 1, 0), (0, 1, 2), (2, 2, 3):
            part.set_epoch(epoch)
            split = partial(part.shard, ranks), partial(split_dataset_by_node, part, world_size=2)
            for share in split if ranks > 1 else split[:1]:
                found = [
                    number
                    for dataset in map(share, range(ranks))
                    for worker in range(workers or 1)
                    for number in as_worker(dataset, worker, workers)
                ]
                assert sorted(found) == sorted(expected), (epoch, ranks, workers)


@pytest.mark.parametrize("source", ["counted", "buffer"])
def test_what_skip_leaves_is_shuffled_anew_and_resumes(paths, source):
    options, step = SOURCES[source]
    rest = step(stream(paths, **options)).skip(11)
    first, second = numbers(rest), numbers(at(rest, 1))
    assert first != second and sorted(first) == sorted(second)
    rest.load_state_dict(state := stopped(rest, 9)[1])
    assert numbers(rest) == second[9:]
    with pytest.raises(ValueError, match="would count anew"):
        stream(paths, resume=[state], **options)


@pytest.mark.parametrize("shuffle", [0, 6])
def test_padding_brings_back_no_row_that_a_rank_has_held_out(paths, shuffle):
    ranks = [stream(paths, rank=rank, world_size=4, shuffle=shuffle) for rank in range(4)]
    held = {number for rank in ranks for number in numbers(rank.take(5))}
    for epoch in range(3):
        rests = [numbers(at(rank.skip(5), epoch)) for rank in ranks]
        assert list(map(len, rests)) == [6] * 4
        assert set().union(*rests) == set(ALL) - held


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("step", [lambda ds: ds, lambda ds: ds.shuffle(1, buffer_size=3)])
@pytest.mark.parametrize("options", [{}, {"batch_size": 2}, {"shuffle": 3, "on_error": "skip"}])
def test_skip_drops_no_namesake_of_what_it_holds_out(tmp_path, use_sizes, options, step, count):
    use_sizes(first_part=2048)
    keys = "abcdefghaijb"
    members = [(f"{key}.cls", b"%d" % number) for number, key in enumerate(keys)]
    paths = [write_tar(tmp_path / "0.tar", members), write_tar(tmp_path / "1.tar", members[4:7])]
    source = step(stream(paths, **options))
    for rest in source.skip(count), source.filter(bool).skip(count):
        assert sorted(as_worker(rest, 0, 2) + as_worker(rest, 1, 2)) == sorted(numbers(rest))


def test_skip_finds_its_rows_among_bundled_shards(tmp_path):
    rest = stream(write_shards(tmp_path, [3] * 20)).skip(7)
    assert sorted(as_worker(rest, 0, 2) + as_worker(rest, 1, 2)) == list(range(7, 60))


def test_a_part_that_is_only_padding_is_an_error(paths):
    with pytest.raises(ValueError, match="mostly padding"):
        numbers(stream(paths, rank=2, world_size=3).skip(13))


def test_a_corrupt_frame_leaves_its_sample_out(tmp_path):
    frames = {f"{n}.{f}.png": image_bytes(n) for n in range(3) for f in "ab"} | {"1.b.png": b"junk"}
    options = {"columns": {"frames": "*.png"}, "on_error": "skip"}
    dataset = stream(write_tar(tmp_path / "a.tar", frames), **options)
    for rows in dataset, dataset.with_format("torch"):
        assert [(row["__key__"], len(row["frames"])) for row in rows] == [("0", 2), ("2", 2)]


def test_take_bounds_the_epochs_of_an_endless_stream(paths):
    bounded = stream(paths, shuffle=6, repeat=True).take(50)
    first, second = (
        [number for worker in range(2) for number in as_worker(at(bounded, epoch), worker, 2)]
        for epoch in range(2)
    )
    assert len(first) == len(second) == 50 and Counter(first) != Counter(second)


# Passes


def test_each_pass_has_its_own_crops(tmp_path):
    path = write_tar(tmp_path / "a.tar", {f"{n}.png": image_bytes(n, (40, 30)) for n in range(3)})
    feature = webdataset_builder.Image(size=8, crop="random")
    dataset = stream(path).cast_column("png", feature)

    def boxes(rows):
        return json.dumps(sorted((row["__key__"], row["png"].info["box"]) for row in rows))

    for repeated in dataset.repeat(3), dataset.map(dict).repeat(3):
        rows = list(repeated)
        passes = [boxes(rows[first : first + 3]) for first in (0, 3, 6)]
        assert len(set(passes)) == 3 and passes[0] == boxes(dataset)
        next(islice(repeated, 3, None))
        repeated.load_state_dict(saved(repeated))
        assert boxes(repeated) == boxes(rows[4:])
    for shuffled in dataset, dataset.take(3):
        seen = [boxes(shuffled.shuffle(seed=seed)) for seed in (0, 1, 0)]
        assert seen[0] == seen[2] != seen[1]


@pytest.mark.parametrize("options", [{}, {"shuffle": 4}], ids=["plain", "shuffled"])
def test_an_endless_stream_without_rows_is_an_error(paths, options):
    with pytest.raises(WebDatasetError, match=r"nothing to repeat.*filters"):
        list(stream(paths, repeat=True, filters=[("cls", "<", 0)], **options))
    sparse = stream(paths, repeat=True, filters=[("cls", "==", 14)])
    assert numbers(sparse.shard(6, 0)) == [] and numbers(islice(sparse, 2)) == [14, 14]
