"""A later `datasets` that renames private methods, or gives public ones new keywords."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

import webdataset_builder
from tests.hf.test_registry import snapshot
from tests.support import image_bytes, keys, ours, text_members, write_tar

SCRIPT = """
import json, sys, warnings
from itertools import islice
import datasets, webdataset_builder

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    webdataset_builder.register()
    load = lambda **options: datasets.load_dataset(sys.argv[1], split="train", **options)
    seen = lambda rows: [[row["json"], row["png"].width] for row in rows]
    cached, stream = load(), load(streaming=True).rename_column("__key__", "key")
    results = [seen(stream), seen(cached.map(dict))]
    results.append(seen(datasets.concatenate_datasets([cached.take(1), cached.skip(1)])))
    results.append(seen(datasets.interleave_datasets([stream.filter(bool), stream]))[::2])
    head = seen(islice(stream, 2))
    stream.load_state_dict(stream.state_dict())
    results.append(head + seen(stream))
    shares = [seen(load(streaming=True, rank=rank, world_size=2)) for rank in range(2)]
    results.append(shares[0] + shares[1])
    webdataset_builder.unregister()
print(json.dumps([results, [str(w.message) for w in caught if "webdataset" in str(w.message)]]))
"""
RENAMED = (
    "_prepare_ex_iterable_for_iteration|_head|_arrow_array|_iter_arrow|_visit|_ArrayXD|_tensorize|"
    "_starting_state_dict|_column_requires_decoding|_FEATURE_TYPES|_concatenate_map_style_datasets|"
    "FormattedExamplesIterable|_BaseExamplesIterable"
)


def test_renamed_internals_cost_one_warning(tmp_path):
    host = shutil.copytree(Path(datasets.__file__).parent, tmp_path / "host" / "datasets")
    for path in host.rglob("*.py"):
        changed, count = re.subn(rf"\b({RENAMED})\b", r"\1_renamed", path.read_text("utf-8"))
        if count:
            path.write_text(changed, "utf-8")
    values = [0.1234567890123456, "123", [2**70], {"k": None}]
    members = {}
    for n, value in enumerate(values):
        members |= {f"{n}.json": json.dumps(value).encode(), f"{n}.png": image_bytes(n)}
    write_tar(tmp_path / "data" / "a.tar", members)
    paths = [host.parent, Path(webdataset_builder.__file__).parents[1]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "USE_TORCH": "0"}
    command = [sys.executable, "-c", SCRIPT, tmp_path / "data"]
    results, warnings = json.loads(subprocess.check_output(command, env=environment))
    assert results == [[[value, 12] for value in values]] * 6
    assert len(warnings) == 1 and "more slowly" in warnings[0]


@pytest.fixture
def shard(tmp_path):
    return write_tar(tmp_path / "a.tar", [*text_members(3), ("000002.png", image_bytes())])


CALLS = {
    "filter": (bool, False, "cls"),
    "iter": (2,),
    "decode": (),
    "remove_columns": (["txt"],),
    "rename_columns": ({"txt": "text"},),
    "load_state_dict": ({"examples_iterable": None, "epoch": 0},),
    "map": (dict,),
    "cast_column": ("cls", datasets.Value("int8")),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_new_keyword_reaches_the_host(shard, monkeypatch, streaming, name):
    cls, seen = datasets.IterableDataset if streaming else datasets.Dataset, []
    if not hasattr(cls, name):
        pytest.skip("only streams have this method")
    original = getattr(cls, name)

    def method(self, *arguments, novelty=None, **keywords):
        seen.append(novelty)
        return original(self, *arguments, **keywords)

    monkeypatch.setattr(cls, name, method)
    dataset = ours(shard, streaming=streaming)
    arguments = (bool,) if name == "filter" and not streaming else CALLS[name]
    result = getattr(dataset, name)(*arguments, novelty="new")
    assert list(dataset if result is None else result)
    assert "new" in seen


def test_a_host_that_our_builder_cannot_serve_is_left_as_it_was(monkeypatch):
    monkeypatch.delattr(datasets.ArrowBasedBuilder, "_get_examples_iterable_for_split")
    monkeypatch.delattr(datasets.DatasetBuilder, "_get_examples_iterable_for_split")
    before = snapshot()
    with pytest.raises(RuntimeError, match="_get_examples_iterable_for_split"):
        webdataset_builder.register()
    assert snapshot() == before


@pytest.mark.filterwarnings("ignore:datasets .* has changed")
def test_references_are_refused_if_they_could_not_be_embedded(shard, monkeypatch):
    monkeypatch.delattr(datasets.table, "embed_array_storage")
    with pytest.raises(RuntimeError, match="media='embed'"):
        ours(shard, media="reference")
    assert len(keys(ours(shard))) == 3
