"""The builder behind `load_dataset`: folders, splits, caches, Parquet and direct callers."""

import gzip
import io
import json
import subprocess
import sys

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from datasets.packaged_modules.webdataset import _tenbin

import webdataset_builder
from tests.hf.compare import assert_same
from tests.support import (
    image_bytes,
    keys,
    npy_bytes,
    ours,
    stock,
    tar_bytes,
    text_members,
    write_tar,
)
from webdataset_builder import WebDataset, WebDatasetConfig


@pytest.fixture
def folder(tmp_path):
    write_tar(tmp_path / "data" / "train-0.tar", text_members(4))
    write_tar(tmp_path / "data" / "train-1.tar", text_members(4, 4))
    write_tar(tmp_path / "data" / "test-0.tar", text_members(2, 8))
    webdataset_builder.register()
    return tmp_path / "data"


def labels(dataset):
    return [row["cls"] for row in dataset]


def json_shard(path, values):
    return write_tar(path, {f"{n}.json": json.dumps(v).encode() for n, v in enumerate(values)})


@pytest.mark.parametrize("by_name", [False, True])
def test_a_folder_with_splits_and_sidecars(folder, streaming, by_name):
    for number in range(2):
        (folder / f"train-{number}_stats.json").write_text('{"successes": 4}')
        (folder / f"train-{number}.parquet").write_bytes(b"PAR1")
    arguments = (
        {"path": "webdataset", "data_dir": str(folder)} if by_name else {"path": str(folder)}
    )
    splits = datasets.load_dataset(**arguments, streaming=streaming)
    assert {name: labels(split) for name, split in splits.items()} == {
        "train": list(range(8)),
        "test": [8, 9],
    }


@pytest.mark.parametrize("suffix", ["tgz", "tar.gz"])
def test_a_folder_of_compressed_shards(tmp_path, streaming, suffix):
    (tmp_path / f"a.{suffix}").write_bytes(gzip.compress(tar_bytes(text_members(3))))
    webdataset_builder.register()
    dataset = datasets.load_dataset(str(tmp_path), split="train", streaming=streaming)
    assert labels(dataset) == [0, 1, 2]


CARD = """---
configs:
- config_name: small
  default: true
  data_files: test-*.tar
- config_name: large
  data_files: train-*.tar
  {option}
dataset_info:
- config_name: small
  features:
  - {{name: cls, dtype: {{class_label: {{names: [a, b, c, d, e, f, g, h, i, j]}}}}}}
  - {{name: json, struct: [{{name: half, dtype: int64}}]}}
  splits:
  - {{name: train, num_examples: 1, num_bytes: 1}}
---
"""


def test_a_card_cannot_make_us_lose_data(folder, streaming):
    (folder / "README.md").write_text(CARD.format(option=""))
    dataset = datasets.load_dataset(str(folder), split="train", streaming=streaming)
    assert dataset.features["cls"].names[8] == "i"
    assert [row["json"] for row in dataset] == [{"half": h, "tags": ["a"]} for h in (4, 4.5)]
    assert next(iter(dataset))["txt"] == "sample 8"


def test_a_card_spares_a_stream_the_guess(tmp_path):
    def sample(key, label, record, array):
        archive = io.BytesIO()
        np.savez(archive, w=array, scalar=array.sum())
        fields = {"cls": label, "json": record, "npy": npy_bytes(array), "npz": archive.getvalue()}
        fields |= {"0d.npy": npy_bytes(array.sum()), "ten": bytes(_tenbin.encode_buffer([array]))}
        return {f"{key}.{field}": data for field, data in fields.items()}

    first = sample("a", b"007", b'{"x": 1, "any": 1, "none": null}', np.ones((2, 2), np.int8))
    late = sample("b", b"cat", b'{"x": 0.5, "any": "1", "new": [1]}', np.ones((1, 2), np.float16))
    shard = write_tar(tmp_path / "a.tar", {**first, **late, "b.png": image_bytes()})
    exact = ours(shard, streaming=True, infer_samples="all")
    card = {"dataset_info": {"features": exact.features._to_yaml_list()}}
    (tmp_path / "README.md").write_text(f"---\n{yaml.safe_dump(card, sort_keys=False)}---\n")
    webdataset_builder.register()
    guided = datasets.load_dataset(str(tmp_path), split="train", streaming=True, infer_samples=1)
    assert guided.features == exact.features
    assert_same(list(guided), list(exact))


def test_a_card_may_describe_the_format(folder, streaming):
    (folder / "README.md").write_text(CARD.format(option="decoders: {cls: txt}"))
    dataset = datasets.load_dataset(str(folder), "large", split="train", streaming=streaming)
    assert labels(dataset) == list("01234567")


@pytest.mark.parametrize("option", ["on_error: skip", "columns: [txt]", "world_size: 2"])
def test_a_card_may_not_steer_the_reading(folder, option):
    (folder / "README.md").write_text(CARD.format(option=option))
    with pytest.warns(UserWarning, match="in the dataset's card"):
        assert labels(datasets.load_dataset(str(folder), "large", split="train")) == list(range(8))


def test_load_dataset_builder(folder):
    builder = datasets.load_dataset_builder(str(folder), columns=["cls"])
    assert isinstance(builder, WebDataset) and isinstance(builder, datasets.GeneratorBasedBuilder)
    assert isinstance(builder.config, WebDatasetConfig) and builder.name == "webdataset"
    builder.download_and_prepare()
    assert builder.info.splits["train"].num_examples == 8
    assert builder.as_dataset("test").column_names == ["cls", "__key__", "__url__"]
    assert labels(builder.as_streaming_dataset("test")) == [8, 9]


@pytest.mark.parametrize(
    ("split", "expected"),
    [("train[2:5]", [2, 3, 4]), ("train[-25%:]+test", [6, 7, 8, 9]), ("all", list(range(10)))],
)
def test_split_slicing(folder, split, expected):
    assert labels(datasets.load_dataset(str(folder), split=split)) == expected


def test_a_split_may_be_empty(folder, streaming):
    write_tar(folder / "test-0.tar", {})
    splits = datasets.load_dataset(str(folder), streaming=streaming)
    assert (labels(splits["test"]), splits["test"].features) == ([], splits["train"].features)


@pytest.mark.filterwarnings("ignore:os.fork")
def test_num_proc(folder):
    parallel = datasets.load_dataset(str(folder), split="train", num_proc=2)
    assert parallel.to_list() == ours(str(folder / "train-*.tar")).to_list()


def test_a_cache_is_used_again(folder, monkeypatch):
    first = datasets.load_dataset(str(folder), split="train")
    monkeypatch.delattr(WebDataset, "_generate_tables")
    again = datasets.load_dataset(str(folder), split="train", num_threads=1, mmap=False)
    assert again.cache_files == first.cache_files


@pytest.mark.parametrize("by_name", [False, True])
def test_caches_never_mix_with_stock(tmp_path, by_name):
    shard = json_shard(tmp_path / "a.tar", [{"a": 1}] * 5 + [{"a": 1.75}])
    arguments = {"path": "webdataset", "data_files": shard} if by_name else {"path": str(tmp_path)}
    seen = []
    for switch in (webdataset_builder.unregister, webdataset_builder.register) * 2:
        switch()
        seen.append(datasets.load_dataset(**arguments, split="train")[5]["json"]["a"])
    assert seen == [1, 1.75, 1, 1.75]


def test_options_and_features_have_their_own_caches(folder):
    variants = [
        {},
        {"columns": ["cls", "txt"]},
        {"columns": ["txt", "cls"]},
        {"decoders": {"cls": "txt"}},
        {"decoders": {"cls": lambda data: len(data)}},
        {"on_error": "skip"},
        {"features": datasets.Features(cls=datasets.Value("int8"))},
    ]
    loaded = [datasets.load_dataset(str(folder), split="test", **v) for v in variants]
    assert len({dataset.cache_files[0]["filename"] for dataset in loaded}) == len(variants)


def test_a_changed_shard_is_read_again(folder):
    datasets.load_dataset(str(folder))
    write_tar(folder / "test-0.tar", text_members(3))
    assert labels(datasets.load_dataset(str(folder), split="test")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_error": "ignore"}, "on_error must be"),
        ({"columns": "txt"}, "columns must be"),
        ({"decoders": {"txt": "nonsense"}}, "decoders"),
        ({"infer_samples": 0}, "infer_samples must be"),
        ({"rank": 2, "world_size": 2}, "rank must be"),
        ({"colums": ["txt"]}, "colums"),
    ],
)
@pytest.mark.parametrize("by_name", [False, True])
def test_options_are_checked_up_front(folder, by_name, options, message):
    arguments = (
        {"path": "webdataset", "data_dir": str(folder)} if by_name else {"path": str(folder)}
    )
    with pytest.raises((ValueError, TypeError), match=message):
        datasets.load_dataset_builder(**arguments, **options)


@pytest.mark.parametrize("options", [{"shuffle": 4}, {"world_size": 2}])
def test_stream_options_are_refused_even_with_a_cache(folder, options):
    datasets.load_dataset(str(folder))
    with pytest.raises(ValueError, match="streaming=True"):
        datasets.load_dataset(str(folder), **options)


@pytest.mark.parametrize(
    "values",
    [
        [{"a": 1}, {"a": 2}],
        [{}, {}],
        [{"a": {}, "b": [{}]}] * 2,
        [{"a": 1}] * 3 + [{"a": "x"}, {"a": 0.5}],
    ],
    ids=["plain", "empty", "empty inside", "drift"],
)
def test_parquet_output(tmp_path, values):
    webdataset_builder.register()
    shard = json_shard(tmp_path / "a.tar", values)
    builder = datasets.load_dataset_builder("webdataset", data_files=shard, infer_samples=2)
    builder.download_and_prepare(str(tmp_path / "out"), file_format="parquet")
    [file] = (tmp_path / "out").glob("*.parquet")
    assert pq.read_metadata(file).num_rows == len(values)
    webdataset_builder.unregister()
    assert list(datasets.Dataset.from_parquet(str(file))["json"]) == values


def test_saved_data_opens_without_this_package(tmp_path):
    members = {"a.png": image_bytes(), "a.json": b'{"n": null, "mixed": [1, "x"]}', "a.wav": b"?"}
    dataset = ours(write_tar(tmp_path / "a.tar", members))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    script = """
import sys
sys.modules["webdataset_builder"] = None
import datasets
for dataset in datasets.load_from_disk("saved"), datasets.Dataset.from_parquet("a.parquet"):
    assert type(dataset.features["wav"]) is datasets.Audio
    row = dataset.remove_columns("wav")[0]
    assert (row["png"].size, row["json"]) == ((12, 8), {"n": None, "mixed": [1, "x"]})
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


@pytest.mark.parametrize("manager", [datasets.DownloadManager, datasets.StreamingDownloadManager])
def test_hooks_for_direct_callers(tmp_path, manager):
    weights = io.BytesIO()
    torch.save({"w": torch.ones(2, 2)}, weights)
    members = {"a.png": image_bytes(), "a.pth": weights.getvalue(), "a.json": b'{"n": 1}'}
    files = [write_tar(tmp_path / f"{number}.tar", members) for number in range(2)]
    builder = WebDataset(data_files={"train": files})
    [split] = builder._split_generators(manager())
    assert builder.info.features == stock(files, streaming=True).features
    assert list(builder._generate_shards(**split.gen_kwargs)) == files
    (first, example), (second, _) = builder._generate_examples(**split.gen_kwargs)
    assert (first, second) == (datasets.builder.Key(0, 0), datasets.builder.Key(1, 0))
    assert example["png"] == {"bytes": image_bytes(), "path": "a.png"}
    assert torch.equal(example["pth"]["w"], torch.ones(2, 2))
    assert (example["json"], keys([example])) == ({"n": 1}, ["a"])
    assert np.asarray(builder.info.features.decode_example(example)["png"]).shape == (8, 12, 3)
