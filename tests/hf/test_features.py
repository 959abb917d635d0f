"""`features=` selects and types columns, and JSON stays exact."""

import json

import datasets
import numpy as np
import pytest
from datasets import Array2D, ClassLabel, Features, Json, LargeList, List, Value

import webdataset_builder
from tests.hf.compare import assert_same, listed
from tests.support import image_bytes, npy_bytes, ours, sound_bytes, stock, write_tar
from webdataset_builder import SchemaError

AWKWARD = [
    0.1234567890123456,
    1e-300,
    "123",
    "null",
    '{"a": 1}',
    2**70,
    [1, "x"],
    {"k": None},
    True,
]


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    members = {}
    for number in range(3):
        members |= {
            f"{number}.cls": b"%d" % number,
            f"{number}.txt": b"cat",
            f"{number}.json": json.dumps({"box": [number, 2], "name": "x"}).encode(),
            f"{number}.npy": npy_bytes(np.full((2, 3), number, np.float32)),
            f"{number}.png": image_bytes(number),
            f"{number}.flac": sound_bytes(number, 64),
        }
    return write_tar(tmp_path_factory.mktemp("features") / "a.tar", members)


@pytest.fixture
def awkward(tmp_path):
    members = {}
    for number, value in enumerate(AWKWARD):
        members[f"{number}.json"] = json.dumps(value).encode()
        members[f"{number}.in.json"] = json.dumps({"one": value, "many": [value, 1]}).encode()
    return write_tar(tmp_path / "a.tar", members)


def assert_exact(dataset):
    rows = list(dataset)
    assert_same([row["json"] for row in rows], AWKWARD)
    assert_same([row["in.json"] for row in rows], [{"one": v, "many": [v, 1]} for v in AWKWARD])


DECLARED = {
    "subset": {"txt": Value("string")},
    "keys first": {"__key__": Value("string"), "cls": Value("int8")},
    "only the key": {"__key__": Value("string")},
    "absent column": {"cls": Value("float32"), "nothing": Value("string")},
    "class numbers": {"cls": ClassLabel(names=["a", "b", "c"])},
    "class names": {"txt": ClassLabel(names=["dog", "cat"])},
    "large types": {"txt": Value("large_string"), "json": {"box": LargeList(Value("int32"))}},
    "array": {"npy": Array2D((2, 3), "float32")},
    "array of any length": {"npy": Array2D((None, 3), "float64")},
    "fixed lengths": {"npy": List(List(Value("float32"), length=3), length=2)},
    "fixed in JSON": {"json": {"box": List(Value("float32"), length=2), "name": Value("string")}},
    "whole JSON": {"json": Json()},
    "JSON as text": {"json": Json(decode=False)},
    "media": {"png": datasets.Image(mode="L"), "flac": datasets.Audio(sampling_rate=8000)},
    "undecoded": {"png": datasets.Image(decode=False), "flac": datasets.Audio(decode=False)},
    "media as bytes": {"png": Value("binary")},
}


@pytest.mark.parametrize("columns", DECLARED.values(), ids=DECLARED)
def test_declared_features_give_what_stock_caches(shard, streaming, columns):
    expected = list(stock(shard, features=Features(columns)))
    dataset = ours(shard, features=Features(columns), streaming=streaming)
    assert dataset.features == Features(columns)
    assert_same(listed(list(dataset)), listed(expected))


@pytest.mark.parametrize("name", ["array", "fixed lengths"])
def test_a_declared_array_streams_as_one_ndarray(shard, name):
    dataset = ours(shard, features=Features(DECLARED[name]), streaming=True)
    assert_same(list(dataset)[1]["npy"], np.ones((2, 3), np.float32))
    assert next(dataset.with_format("numpy").iter(3))["npy"].shape == (3, 2, 3)


@pytest.mark.parametrize(
    "columns",
    [
        {"npy": Array2D((3, 2), "float32")},
        {"json": {"box": List(Value("int64"), length=3)}},
        {"cls": ClassLabel(names=["only"])},
        {"txt": Value("int64")},
    ],
    ids=str,
)
def test_a_value_is_never_bent_to_fit(shard, streaming, columns):
    with pytest.raises(SchemaError, match="features") as caught:
        list(ours(shard, features=Features(columns), streaming=streaming))
    assert caught.value.shard == shard


@pytest.mark.parametrize("is_declared", [False, True])
def test_json_is_exact(awkward, streaming, is_declared):
    features = Features({"json": Json(), "in.json": {"one": Json(), "many": List(Json())}})
    for _ in range(2):  # The second load finds the cache.
        assert_exact(ours(awkward, streaming=streaming, features=features if is_declared else None))


def read_all(row):
    return {"size": len(dict(row))}


@pytest.mark.parametrize(
    "step",
    [
        lambda ds: ds.map(read_all),
        lambda ds: ds.map(read_all, writer_batch_size=2),
        lambda ds: ds.map(dict, batched=True),
        lambda ds: ds.map(dict, features=ds.features),
        lambda ds: ds.map(read_all, remove_columns=["__key__", "__url__"]),
        lambda ds: ds.filter(read_all).flatten_indices(),
        lambda ds: ds.cast_column("__key__", Value("large_string")),
        lambda ds: datasets.concatenate_datasets([ds.take(2), ds.skip(2)]),
        lambda ds: ds.to_iterable_dataset(),
    ],
)
def test_json_stays_exact_in_a_derived_dataset(awkward, step):
    for _ in range(2):  # The second time, from the cache of the step.
        assert_exact(step(ours(awkward)))


def test_a_map_may_reshape_a_column_that_holds_json(awkward):
    mapped = ours(awkward).map(lambda row: {"in.json": len(row["in.json"])})
    assert mapped.features["in.json"] == Value("int64")


@pytest.mark.parametrize("name", ["Image", "Audio", "Video"])
def test_our_features_equal_their_parents(name):
    mine, parent = getattr(webdataset_builder, name), getattr(datasets, name)
    assert mine() == parent() == mine() != parent(decode=False)
    assert Features(x=mine()).to_dict() == Features(x=parent()).to_dict()
    assert Features(x=mine())._to_yaml_list() == Features(x=parent())._to_yaml_list()
