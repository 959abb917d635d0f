"""A stream that is resumed at any step gives exactly the rest."""

import datasets
import pytest
from datasets.distributed import split_dataset_by_node

from tests.order.shards import (
    check_resumes,
    cut_short,
    numbers,
    spoiling,
    stream,
    write_counts,
    write_indexes,
    write_shards,
)
from tests.servers import serve
from tests.support import image_bytes, write_tar

pytestmark = pytest.mark.usefixtures("small_parts")

COUNTS = [6, 0, 1, 3]
ORDERS = {
    "plain": {},
    "ranked": {"rank": 1, "world_size": 2},
    "shuffled": {"shuffle": 5, "seed": 1},
}
each_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
plain_and_shuffled = pytest.mark.parametrize(
    "order", [ORDERS["plain"], ORDERS["shuffled"]], ids=["plain", "shuffled"]
)


def in_batches(dataset):
    return dataset.iter(4)


def doubled(batch):
    return {name: [value for value in values for _ in "ab"] for name, values in batch.items()}


def in_epoch(dataset, epoch):
    dataset.set_epoch(epoch)
    return dataset


STEPS = {
    "iter": (lambda ds: ds, in_batches),
    "torch": (lambda ds: ds.with_format("torch"), iter),
    "torch-iter": (lambda ds: ds.with_format("torch"), in_batches),
    "arrow": (lambda ds: ds.with_format("arrow"), iter),
    "arrow-iter": (lambda ds: ds.with_format("arrow"), in_batches),
    "map": (lambda ds: ds.map(lambda row: {"n": 1}), iter),
    "map-map-iter": (lambda ds: ds.map(dict).map(dict), in_batches),
    "batched-map": (lambda ds: ds.map(doubled, batched=True, batch_size=5), iter),
    "arrow-map": (
        lambda ds: ds.with_format("arrow").map(lambda table: table, batched=True, batch_size=4),
        iter,
    ),
    "filter": (lambda ds: ds.filter(lambda row: row["cls"] % 3), iter),
    "skip-take": (lambda ds: ds.skip(2).take(7), iter),
    "batch": (lambda ds: ds.batch(4), iter),
    "select": (lambda ds: ds.select_columns(["__key__"]), iter),
    "reshard": (lambda ds: ds.reshard(), iter),
    "shard": (lambda ds: ds.shard(2, 0), iter),
    "buffer": (lambda ds: ds.shuffle(1, buffer_size=4), iter),
    "map-buffer": (lambda ds: ds.map(dict).shuffle(1, buffer_size=3), in_batches),
    "by-node": (lambda ds: split_dataset_by_node(ds, 1, 3), iter),
    "interleave": (lambda ds: datasets.interleave_datasets([ds.take(5), ds.skip(5)]), iter),
    "concatenate": (lambda ds: datasets.concatenate_datasets([ds.take(3), ds.skip(8)]), iter),
}


@each_order
@pytest.mark.parametrize("kind", ["plain", "gzip", "unsorted"])
def test_rows(tmp_path, order, kind):
    paths = write_shards(tmp_path, COUNTS, kind)
    keys = check_resumes(lambda: stream(paths, **order))
    assert len(set(keys)) == (5 if "rank" in order else 10)


@plain_and_shuffled
@pytest.mark.parametrize(("step", "read"), STEPS.values(), ids=STEPS)
def test_after_other_steps(tmp_path, order, step, read):
    dataset = stream(write_shards(tmp_path, COUNTS), **order)
    assert len(check_resumes(lambda: step(dataset.with_format(None)), read)) > 1


@plain_and_shuffled
def test_later_epoch(tmp_path, order):
    paths = write_shards(tmp_path, COUNTS)

    def make():
        dataset = in_epoch(stream(paths, **order).map(dict), 2)
        iter(dataset)
        return dataset

    assert sorted(check_resumes(make)) == [f"{number:06d}" for number in range(10)]


def test_tables_are_cut_alike_when_samples_differ_in_size(tmp_path):
    def uneven(content):
        return [(n, data + b"." * 90 * (int(n[:6]) % 4) * ("txt" in n)) for n, data in content]

    dataset = stream(write_shards(tmp_path, [6, 4, 5, 3], edit=uneven), shuffle=7)
    step, read = STEPS["arrow-map"]
    assert len(check_resumes(lambda: step(dataset), read)) == 18


def test_one_shard_shuffled_and_ranked(tmp_path):
    paths = write_shards(tmp_path, [13])
    assert len(check_resumes(lambda: stream(paths, shuffle=4, rank=1, world_size=2))) == 7


@each_order
@pytest.mark.parametrize("sidecars", ["none", "counts", "indexes"])
def test_remote(tmp_path, order, sidecars):
    counts = [5, 1, 1, 2]
    paths = write_shards(tmp_path, counts)
    if sidecars == "counts":
        write_counts(paths, counts)
    elif sidecars == "indexes":
        write_indexes(paths)
    with serve(tmp_path) as server:
        keys = check_resumes(lambda: stream(server.url("{000..003}.tar"), **order))
    assert list(map(int, keys)) == numbers(stream(paths, **order))


@pytest.mark.parametrize("counted", [False, True], ids=["scanned", "counted"])
@pytest.mark.parametrize("rank", [{}, {"rank": 0, "world_size": 2}], ids=["alone", "ranked"])
@pytest.mark.parametrize("shuffle", [0, 5])
def test_with_bad_samples_and_damage(tmp_path, shuffle, rank, counted):
    counts = [6, 5, 2, 4]
    paths = write_shards(tmp_path, counts, edit=spoiling([1, 2, 3, 11, 16]))
    cut_short(paths[1], 4096 * 3 + 100)
    if counted:
        write_counts(paths, counts)
    keys = check_resumes(lambda: stream(paths, on_error="skip", shuffle=shuffle, **rank))
    assert set(map(int, keys)) <= {0, 4, 5, 6, 7, 12, 13, 14, 15}
    assert len(keys) == (7 if rank and not counted else 9)


@each_order
@pytest.mark.parametrize("kind", ["plain", "gzip"])
def test_with_incomplete_samples_skipped(tmp_path, order, kind):
    def holed(content):
        return [(name, data) for name, data in content if "cls" in name or int(name[:6]) % 3]

    paths = write_shards(tmp_path, COUNTS, kind, edit=holed)
    keys = check_resumes(lambda: stream(paths, missing="skip", **order))
    assert len(keys) == (3 if "rank" in order else 6)


@each_order
@pytest.mark.parametrize("read", [iter, in_batches])
def test_with_corrupt_images_skipped(tmp_path, order, read):
    corrupt = (0, 6, 7, 11)
    content = {f"{n:06d}.png": b"junk" if n in corrupt else image_bytes(n) for n in range(12)}
    path = write_tar(tmp_path / "a.tar", content)
    keys = check_resumes(lambda: stream(path, on_error="skip", **order), read)
    rows = len(keys) if read is iter else sum(map(len, keys))
    assert rows == (6 if "rank" in order else 8)
