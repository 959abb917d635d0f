"""`register` and `unregister`, and what they leave alone."""

import copy
import json
import subprocess
import sys

import datasets
import datasets.io.parquet  # `register` imports it, which would add its classes to a snapshot.
import pytest

import webdataset_builder
from tests.support import image_bytes, keys, ours, text_members, write_tar
from webdataset_builder import WebDataset
from webdataset_builder._hf import internals


@pytest.fixture
def shard(tmp_path):
    return write_tar(tmp_path / "data" / "a.tar", text_members(4))


def is_routed_to_us(shard):
    return isinstance(datasets.load_dataset_builder("webdataset", data_files=shard), WebDataset)


def snapshot():
    """Every table of loaders, and every attribute of every class, in `datasets`."""
    tables = {
        name: copy.deepcopy(table)
        for name, table in vars(internals.packaged_modules).items()
        if name.isupper() and isinstance(table, dict | list)
    }
    classes = {
        cls: {name: value for name, value in vars(cls).items() if not name.startswith("__slot")}
        for name, module in list(sys.modules.items())
        if name.startswith("datasets.")
        for cls in vars(module).values()
        if isinstance(cls, type) and cls.__module__ == name
    }
    return tables, classes


@pytest.mark.parametrize("has_torchcodec", [True, False])
def test_unregister_restores_everything(shard, monkeypatch, has_torchcodec):
    monkeypatch.setattr(datasets.config, "TORCHCODEC_AVAILABLE", has_torchcodec)
    assert not is_routed_to_us(shard)
    before = snapshot()
    for _ in range(2):
        webdataset_builder.register()
    assert is_routed_to_us(shard)
    assert snapshot() != before
    for _ in range(2):
        webdataset_builder.unregister()
    assert snapshot() == before
    assert not is_routed_to_us(shard)


@pytest.mark.parametrize("is_registered", [False, True])
def test_load_leaves_the_route_as_it_was(shard, is_registered):
    if is_registered:
        webdataset_builder.register()
    ours(shard)
    assert is_routed_to_us(shard) == is_registered


def test_loaded_datasets_outlive_unregister(tmp_path, streaming):
    members = {"a.png": image_bytes(), "a.json": b"[0.1234567890123456, null, true]"}
    dataset = ours(write_tar(tmp_path / "a.tar", members), streaming=streaming)
    webdataset_builder.unregister()
    row = next(iter(dataset.map(lambda row: {"width": row["png"].width, "seen": len(row["json"])})))
    assert (row["width"], row["json"]) == (12, [0.1234567890123456, None, True])


def test_other_datasets_behave_as_before(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(json.dumps({"n": n, "x": [n / 3]}) for n in range(5)))
    features = datasets.Features(j=datasets.Json(), image=datasets.Image())

    def observed():
        stream = datasets.load_dataset("json", data_files=str(path), split="train", streaming=True)
        stream = stream.filter(bool, input_columns="n").rename_column("x", "y").remove_columns("n")
        table = datasets.Dataset.from_dict({"j": ["123"], "image": [image_bytes()]}, features)
        table = table.map(lambda row: {"j": row["j"] / 7})
        classes = [type(feature) for feature in table.features.values()]
        return list(stream.iter(3)), stream.state_dict(), table[:]["j"], classes

    before = observed()
    webdataset_builder.register()
    assert observed() == before


def test_an_unsupported_version_is_named(shard, monkeypatch):
    monkeypatch.setattr(datasets, "__version__", "6.0.0")
    with pytest.warns(UserWarning, match=r"6\.0\.0 is installed"):
        webdataset_builder.register()
    assert len(keys(datasets.load_dataset("webdataset", data_files=shard, split="train"))) == 4


def test_importing_changes_nothing():
    script = """
import sys, datasets
from datasets.packaged_modules import _PACKAGED_DATASETS_MODULES as modules
def state():
    return dict(modules), dict(vars(datasets.IterableDataset)), dict(vars(datasets.Features))
before = state()
from webdataset_builder import *
assert state() == before
register()
assert not {"torch", "jax", "ray", "torchcodec"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
