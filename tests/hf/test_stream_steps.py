"""Each step of an `IterableDataset`, alone and combined, on rows with media, arrays and JSON."""

import io
import json
import pickle
from itertools import islice, permutations

import datasets
import numpy as np
import PIL.Image
import pytest
import torch.utils.data
from datasets.distributed import split_dataset_by_node

import webdataset_builder
from tests.hf.compare import assert_same, described
from tests.support import image_bytes, keys, npy_bytes, ours, stock, text_members, write_tar
from webdataset_builder._hf.features import media

COUNT = 12
MIXED = [7, "007", 0.1234567890123456, [1, "x"], {"k": 2**70}, None]


def jpeg(number):
    return image_bytes(number, format="JPEG")


def members(number):
    archive = io.BytesIO()
    np.savez(archive, w=np.full((2, 2), number, np.int16))
    return {
        f"{number}.cls": b"%d" % number,
        f"{number}.jpg": jpeg(number),
        f"{number}.npy": npy_bytes(np.full((2, 3), number, np.float32)),
        f"{number}.npz": archive.getvalue(),
        f"{number}.json": json.dumps({"any": MIXED[number % 6]}).encode(),
    }.items()


def assert_intact(rows):
    for row in rows:
        number = int(row["__key__"])
        expected = {
            "cls": number,
            "jpg": PIL.Image.open(io.BytesIO(jpeg(number))),
            "npy": np.full((2, 3), number, np.float32),
            "npz": {"w": np.full((2, 2), number, np.int16)},
            "json": {"any": MIXED[number % 6]},
        }
        assert_same({name: row[name] for name in expected}, expected)


def numbers(rows):
    return list(map(int, keys(rows)))


def unbatched(batches):
    return [
        dict(zip(batch, row, strict=True))
        for batch in batches
        for row in zip(*batch.values(), strict=True)
    ]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    return [
        write_tar(folder / f"{start}.tar", [m for n in range(start, start + 6) for m in members(n)])
        for start in range(0, COUNT, 6)
    ]


@pytest.fixture(scope="module")
def pickled_stream(shards):
    return pickle.dumps(ours(shards, streaming=True))


@pytest.fixture
def stream(pickled_stream):
    return pickle.loads(pickled_stream)


@pytest.fixture
def decodings(monkeypatch):
    """One entry for each image that is decoded."""
    seen, open_image = [], media.open_image
    monkeypatch.setattr(media, "open_image", lambda *a: seen.append(1) or open_image(*a))
    return seen


def checked(row):
    assert_intact([row])
    return {}


def checked_batch(batch):
    assert_intact(unbatched([batch]))
    return {}


def is_odd(number):
    return number % 2 == 1


def odd(order):
    return list(filter(is_odd, order))


# Each step, and what it does to the rows. After a shuffle, their order is not known.
STEPS = {
    "map": (lambda ds: ds.map(checked), list),
    "batched map": (lambda ds: ds.map(checked_batch, batched=True, batch_size=5), list),
    "typed map": (lambda ds: ds.map(checked, features=ds.features), list),
    "filter": (lambda ds: ds.filter(lambda row: checked(row) or is_odd(row["cls"])), odd),
    "filter on a column": (lambda ds: ds.filter(is_odd, input_columns="cls"), odd),
    "take": (lambda ds: ds.take(7), lambda order: order[:7]),
    "skip": (lambda ds: ds.skip(2), lambda order: order[2:]),
    "repeat": (lambda ds: ds.repeat(2), lambda order: order * 2),
    "shuffle": (lambda ds: ds.shuffle(seed=1, buffer_size=4), list),
    "select": (lambda ds: ds.select_columns(["__key__", "json", "npz", "npy", "jpg", "cls"]), list),
    "remove": (lambda ds: ds.remove_columns("__url__"), list),
    "rename": (lambda ds: ds.rename_column("jpg", "x").rename_columns({"x": "jpg"}), list),
    "cast": (lambda ds: ds.cast_column("jpg", datasets.Image(mode="RGB")), list),
    "decode": (lambda ds: ds.decode(num_threads=2), list),
    "concatenate": (lambda ds: datasets.concatenate_datasets([ds, ds]), lambda order: order * 2),
    "interleave": (
        lambda ds: datasets.interleave_datasets([ds, ds], stopping_strategy="all_exhausted"),
        lambda order: [number for number in order for _ in range(2)],
    ),
}
UNTYPED = ("map", "batched map")
NEEDS_TYPES = ("cast", "decode", "concatenate", "interleave")


def can_follow(first, second):
    drops_twice = (first, second) == ("select", "remove")
    return not drops_twice and not (first in UNTYPED and second in NEEDS_TYPES)


CHAINS = [(name,) for name in STEPS] + [p for p in permutations(STEPS, 2) if can_follow(*p)]


@pytest.mark.parametrize("chain", CHAINS, ids=", ".join)
def test_steps(stream, chain):
    dataset, order = stream, list(range(COUNT))
    for name in chain:
        step, reorder = STEPS[name]
        dataset, order = step(dataset), reorder(order)
        found = list(dataset)
        assert_intact(found)
        if name == "shuffle":
            assert sorted(numbers(found)) == sorted(order)
            order = numbers(found)
        assert numbers(found) == order


@pytest.mark.parametrize("name", STEPS)
def test_batches_after_a_step(stream, name):
    dataset = STEPS[name][0](stream)
    for batches in (list(dataset.iter(5)), list(dataset.batch(5))):
        assert len(batches[0]["cls"]) == 5
        assert_intact(unbatched(batches))
        assert keys(unbatched(batches)) == keys(dataset)


@pytest.mark.parametrize("name", [name for name in STEPS if name != "shuffle"])
def test_state_after_a_step(stream, name):
    dataset = STEPS[name][0](stream)
    expected = keys(dataset)
    for done in (1, 4, len(expected)):
        dataset = STEPS[name][0](stream)
        head = keys(islice(dataset, done))
        resumed = STEPS[name][0](stream)
        resumed.load_state_dict(json.loads(json.dumps(dataset.state_dict())))
        assert head + keys(resumed) == expected


def test_a_state_from_stock_is_refused(shards, stream):
    stream.load_state_dict(stock(shards[0], streaming=True, features=stream.features).state_dict())
    with pytest.raises(ValueError, match="saved by another builder"):
        next(iter(stream))


def test_shuffle_mixes_and_follows_the_epoch(stream):
    shuffled = stream.shuffle(seed=0, buffer_size=6)
    first = numbers(shuffled)
    assert first == numbers(shuffled) != sorted(first) == list(range(COUNT))
    shuffled.set_epoch(1)
    assert first != numbers(shuffled)


@pytest.mark.parametrize("world_size", [2, 3])
def test_nodes_share_the_rows(stream, decodings, world_size):
    shares = [list(split_dataset_by_node(stream, rank, world_size)) for rank in range(world_size)]
    rows = [row for share in shares for row in share]
    assert sorted(numbers(rows)) == list(range(COUNT))
    assert len(decodings) == COUNT
    assert_intact(rows)


@pytest.mark.parametrize(
    ("step", "count"),
    [
        (lambda ds: ds.skip(9), 3),
        (lambda ds: ds.take(2), 2),
        (lambda ds: ds.select_columns(["cls"]), 0),
        (lambda ds: ds.remove_columns("jpg"), 0),
        (lambda ds: ds.decode(False), 0),
        (lambda ds: ds.decode().take(1), 1),
        (lambda ds: ds.cast_column("jpg", datasets.Image(decode=False)), 0),
        (lambda ds: ds.filter(is_odd, input_columns=["cls"]), 6),
        (lambda ds: ds.rename_column("jpg", "image").skip(11), 1),
        (lambda ds: islice(ds.shuffle(seed=0), 1), 1),
        (lambda ds: islice(ds.filter(is_odd, input_columns="cls").shuffle(seed=0), 1), 1),
        (lambda ds: islice(ds.shuffle(seed=0).map(checked), 1), 1),
    ],
)
def test_only_what_is_handed_out_is_decoded(stream, decodings, step, count):
    assert list(step(stream))
    assert len(decodings) == count


def test_undecoded_media(stream):
    assert next(iter(stream.decode(False)))["jpg"] == {"bytes": jpeg(0), "path": "0.jpg"}
    assert_intact(stream.decode(False).decode())


def test_cast_column(stream):
    dataset = stream.cast_column("jpg", datasets.Image(mode="L"))
    dataset = dataset.cast_column("cls", datasets.Value("string"))
    row = next(iter(dataset.filter(lambda cls: cls == "3", input_columns="cls")))
    assert (row["cls"], row["jpg"].mode) == ("3", "L")


def test_filter_on_columns_passes_keywords(stream):
    def keep(array, record, *, least):
        return array[0, 0] >= least and record["any"] == "007"

    kept = stream.filter(keep, input_columns=["npy", "json"], fn_kwargs={"least": 2})
    assert numbers(kept) == [7]


def test_batch_by_column(stream):
    assert_intact(unbatched(stream.batch(by_column="__url__")))


def other_rows():
    for number in range(3):
        yield {"cls": 100 + number, "jpg": {"bytes": jpeg(number), "path": None}, "extra": "x"}


OTHER_FEATURES = datasets.Features(
    cls=datasets.Value("int64"), jpg=datasets.Image(), extra=datasets.Value("string")
)
OTHERS = {
    "tables": lambda: datasets.Dataset.from_list(
        list(other_rows()), OTHER_FEATURES
    ).to_iterable_dataset(),
    "generator": lambda: datasets.IterableDataset.from_generator(other_rows, OTHER_FEATURES),
    "filtered": lambda: OTHERS["generator"]().filter(bool),
}


@pytest.mark.parametrize("join", [datasets.interleave_datasets, datasets.concatenate_datasets])
@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("side", [1, -1], ids=["ours first", "ours last"])
def test_joined_with_another_dataset(stream, join, other, side):
    rows = list(join([stream, OTHERS[other]()][::side]))
    theirs = [row for row in rows if row["extra"]]
    assert [(row["cls"], row["jpg"].size) for row in theirs] == [
        (n, (12, 8)) for n in (100, 101, 102)
    ]
    assert len(rows) >= 5
    assert_intact(row for row in rows if not row["extra"])


def test_our_steps_work_beside_a_dataset_without_tables(stream):
    stepped = stream.filter(is_odd, input_columns="cls").remove_columns("__url__")
    rows = list(datasets.concatenate_datasets([stepped, OTHERS["generator"]()]))
    assert [row["cls"] for row in rows] == [*odd(range(COUNT)), 100, 101, 102]
    assert_intact(rows[:-3])


def test_interleaved_rows_come_before_an_error(tmp_path):
    members = [*text_members(50), ("bad.json", b"{")]
    stream = ours(write_tar(tmp_path / "a.tar", members), streaming=True, infer_samples=5)
    seen = []
    with pytest.raises(webdataset_builder.SampleError, match=r"bad\.json"):
        seen.extend(row["cls"] for row in datasets.interleave_datasets([stream, stream]))
    assert seen[:96] == sorted([*range(48)] * 2)


def test_joined_side_by_side(stream):
    extra = datasets.Dataset.from_dict({"n": range(COUNT)}).to_iterable_dataset()
    rows = list(datasets.concatenate_datasets([stream, extra], axis=1))
    assert [row["n"] for row in rows] == numbers(rows)
    assert_intact(rows)


def test_features_of_mapped_arrays_can_be_guessed(stream):
    mapped = stream.select_columns(["cls", "npy"]).map(dict)
    rows = list(datasets.concatenate_datasets([mapped, mapped]))
    assert np.array_equal(rows[13]["npy"], np.ones((2, 3)))


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:os.fork")
def test_dataloader_workers(stream, start):
    dataset = stream.filter(bool, input_columns="cls").remove_columns("json").with_format("torch")
    expected = {row["__key__"]: described(row) for row in dataset}
    webdataset_builder.unregister()
    workers = 2 if start == "fork" else 1
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=workers, multiprocessing_context=start
    )
    rows = list(loader)
    assert len(rows) == COUNT - 1
    assert {row["__key__"]: described(row) for row in rows} == expected
