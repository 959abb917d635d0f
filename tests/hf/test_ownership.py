"""Which datasets are ours: they keep exact JSON and their policy, and others stay as they were."""

import json
import pickle

import datasets
import numpy as np
import PIL.Image
import pytest

import webdataset_builder
from tests.hf.compare import assert_same
from tests.support import image_bytes, ours, write_tar
from webdataset_builder import SampleError

VALUES = [0.1234567890123456, "123", 2**70, {"k": [1, "x"]}, "text", None]


@pytest.fixture
def shard(tmp_path):
    members = {}
    for n, value in enumerate(VALUES):
        members[f"{n}.json"] = json.dumps(value).encode()
        members[f"{n}.in.json"] = json.dumps([{"a": None}, {"a": value}]).encode()
        members[f"{n}.png"] = image_bytes(n) if n else b"junk"
    return write_tar(tmp_path / "a.tar", members)


def test_rows_make_an_equal_dataset(shard, streaming):
    dataset = ours(shard, streaming=streaming).remove_columns("png")
    rows, features = list(dataset), dataset.features
    assert_same([row["json"] for row in rows], VALUES)
    assert_same(list(datasets.Dataset.from_list(rows, features=features)), rows)
    assert_same(list(datasets.Dataset.from_generator(lambda: iter(rows), features)), rows)


def saved_and_loaded(dataset, folder):
    dataset.save_to_disk(folder / "saved")
    return datasets.load_from_disk(folder / "saved")


def beside_another(dataset, _):
    other = datasets.Dataset.from_dict({"n": range(len(VALUES))})
    return datasets.concatenate_datasets([other, dataset], axis=1)


@pytest.mark.parametrize(
    "steps", [[saved_and_loaded], [beside_another], [beside_another, saved_and_loaded]]
)
def test_a_dataset_without_key_and_url_stays_ours(shard, tmp_path, steps):
    dataset = ours(shard, on_error="skip").remove_columns(["__key__", "__url__"])
    for step in steps:
        dataset = step(dataset, tmp_path)
    for derived in (dataset, dataset.map(dict)):
        assert_same(derived["json"][:], VALUES)
        assert [image is None for image in derived["png"]] == [True] + [False] * 5


def test_a_parquet_dataset_with_key_and_url_stays_anothers(tmp_path):
    features = datasets.Features(j=datasets.Json(), png=datasets.Image())
    features |= dict.fromkeys(["__key__", "__url__"], datasets.Value("string"))
    rows = [{"j": 1, "png": {"bytes": b"junk", "path": None}, "__key__": "a", "__url__": "b"}]
    datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet(tmp_path / "a.parquet")

    def observed():
        dataset = datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"))
        with pytest.raises(OSError) as caught:
            dataset[0]
        mapped = dataset.select_columns(["j", "__key__", "__url__"])
        mapped = mapped.map(lambda _: {"j": "123"}, load_from_cache_file=False)
        needs_us = b"webdataset_builder" in pickle.dumps((dataset.info, mapped.info))
        return type(dataset), caught.type, mapped["j"][:], needs_us

    before = observed()
    webdataset_builder.register()
    assert observed() == before


def test_a_corrupt_image_raises_what_stock_raises_too(shard, streaming):
    with pytest.raises(PIL.UnidentifiedImageError) as caught:
        list(ours(shard, streaming=streaming))
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, SampleError) and isinstance(error, OSError)
    assert (error.member, str(error)) == ("0.png", str(caught.value))


class Thumbnail(webdataset_builder.Image):
    def decode_example(self, value, token_per_repo_id=None):
        return super().decode_example(value, token_per_repo_id).resize((2, 2))


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_a_subclass_of_our_image_decodes_under_a_format(shard, streaming, format):
    dataset = ours(shard, streaming=streaming).skip(1).select_columns(["png"])
    dataset = dataset.cast_column("png", Thumbnail()).with_format(format)
    assert sorted(np.shape(next(iter(dataset))["png"])) == [2, 2, 3]
    assert sorted(np.shape(next(dataset.iter(4))["png"])) == [2, 2, 3, 4]
