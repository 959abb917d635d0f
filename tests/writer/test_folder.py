"""The folder: splits, even shards, indexes, keys, the shuffle, and appearing whole."""

import json
import os
import resource
import subprocess
import sys
from functools import partial

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import keys, ours, text_members, write_tar
from tests.writer.folders import load, load_with_stock, members_in
from webdataset_builder import SampleError, write
from webdataset_builder._cli.main import main
from webdataset_builder._order.random import permutation
from webdataset_builder._tar.keys import _KEY_FAULTS, _first_fault, key_fault, split_name
from webdataset_builder._writer import rows as writer_rows
from webdataset_builder._writer import spill


def numbered(count):
    return [{"txt": f"sample {n}", "cls": n} for n in range(count)]


def test_splits_load_alike_with_and_without_this_package(tmp_path):
    data = {
        "train": [*numbered(40), {}, {"txt": "", "late": 0.5}],
        "train_extra": datasets.Dataset.from_list(numbered(3)),
        "hard.v2": datasets.Dataset.from_dict({"cls": [None, 4]}).to_iterable_dataset(),
    }
    write(data, tmp_path / "out", shard_size="20kB")
    names = {"txt": "txt", "cls": "cls", "late.json": "late"}
    expected = {s: [[row.get(n) for n in names.values()] for row in data[s]] for s in data}
    here = [load(tmp_path / "out", split=None, streaming=streaming) for streaming in (False, True)]
    for splits in [*here, *load_with_stock([tmp_path / "out"])[0]]:
        assert {s: [[row[f] for f in names] for row in splits[s]] for s in splits} == expected


def test_a_dataset_keeps_the_name_of_its_split(tmp_path):
    shard = write_tar(tmp_path / "in.tar", text_members(2))
    write(ours({"test": shard}, split="test"), tmp_path / "out")
    assert list(load(tmp_path / "out", split=None)) == ["test"]


@pytest.mark.parametrize("stem", ["a", "é" * 60], ids=["short", "extended"])
def test_shards_are_even_indexed_and_counted(tmp_path, stem):
    out = tmp_path / "out"
    rows = [row | {"__key__": f"{stem}{row['cls']}"} for row in numbered(101)]
    write(iter(rows), out, shard_size=100_000)
    counts = json.loads((out / "sizes.json").read_text())
    assert list(counts) == [f"train-{n:06d}.tar" for n in range(3 if stem == "a" else 5)]
    assert max(counts.values()) - min(counts.values()) == 1
    assert counts == {name: len(ours(str(out / name), index_files=False)) for name in counts}
    assert main(["index", str(out), "-o", str(tmp_path / "scanned")]) == 0
    for name in counts:
        index = name.replace(".tar", ".idx")
        assert (out / index).read_bytes() == (tmp_path / "scanned" / index).read_bytes()
    assert keys(load(out)) == keys(rows)
    assert sorted(os.listdir(tmp_path)) == ["out", "scanned"]


def test_a_key_with_a_space_reads_back_without_an_index(tmp_path):
    with pytest.warns(UserWarning, match="train-000000.tar has no index"):
        write([{"__key__": "v1.0/a b", "txt": "a"}], tmp_path / "out")
    assert keys(load(tmp_path / "out")) == ["v1.0/a b"]


@pytest.mark.parametrize(
    "key",
    [
        *("", "a.b", "d/", ".a", "__a", "d/__a", "a\0", "a\n", "\udc80", "a" * 1001, 7, None),
        *("/etc/a", "../a", "d/../../a", "d\\..\\../a", "\\a", "C:a"),
    ],
    ids=lambda key: f"{key!a:.20}",
)
def test_a_key_that_is_unsafe_or_would_not_read_back_is_refused(tmp_path, key):
    with pytest.raises(SampleError, match=r"of row 1 .* remove the column '__key__'"):
        write([{"__key__": "a", "txt": "a"}, {"__key__": key, "txt": "b"}], tmp_path / "out")
    assert os.listdir(tmp_path) == []


@given(st.text("a_-./\\", max_size=6))
def test_a_key_that_is_accepted_reads_back(key):
    assert key_fault(key) == _first_fault(key, _KEY_FAULTS)
    if not key_fault(key):
        assert split_name(f"{key}.seg.png", "first_dot") == (key, "seg.png")
        assert os.path.normpath(os.path.join("/out", key + ".png")).startswith("/out/")


def test_keys_on_only_some_rows_are_refused(tmp_path):
    with pytest.raises(SampleError, match="Give every row a key"):
        write([{"txt": "a"}, {"__key__": "000000000", "txt": "b"}], tmp_path / "out")


def test_samples_that_share_a_key_stay_apart(tmp_path, streaming):
    cells = ("a", "1", 1), ("a", "2", 2), ("b", "3", None), ("a", "4", 4), ("b", None, 5)
    rows = [{"txt": txt, "cls": cls, "__key__": key} for key, txt, cls in cells]
    with pytest.warns(UserWarning, match="same key, such as 'a'"):
        write(rows, tmp_path / "out")
    assert list(load(tmp_path / "out", streaming=streaming).remove_columns("__url__")) == rows


def test_the_shuffle_is_a_function_of_the_seed(tmp_path):
    for seed in (0, 1):
        write(numbered(300), tmp_path / f"{seed}", shard_size="100kB", shuffle=True, seed=seed)
        found = load(tmp_path / f"{seed}")[:]
        assert found["cls"] == permutation(300, seed).tolist() != list(range(300))
        assert found["txt"] == [f"sample {n}" for n in found["cls"]]


@pytest.mark.parametrize("memory", [1, 3000])
def test_the_shuffle_does_not_depend_on_memory(tmp_path, monkeypatch, memory):
    rows = [{"txt": "a" * n, "cls": n if n % 3 else None} for n in range(200)]
    write(rows, tmp_path / "large", shuffle=True, seed=5)
    runs, sorted_runs = [], spill._sorted_runs
    monkeypatch.setattr(writer_rows, "BATCH_SIZE", 2000)
    monkeypatch.setattr(spill, "MEMORY", memory)
    monkeypatch.setattr(
        spill,
        "_sorted_runs",
        lambda tables: (runs.append(r[0]) or r for r in sorted_runs(tables)),
    )
    write(rows, tmp_path / "small", shuffle=True, seed=5)
    assert max(run.nbytes for run in runs) < memory + 3000
    assert members_in(tmp_path / "small") == members_in(tmp_path / "large")


def test_other_data_is_never_overwritten(tmp_path):
    def rows_while_the_place_is_taken():
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "mine").write_text("mine")
        yield {"txt": "a"}

    for data, name in [(rows_while_the_place_is_taken(), "out"), ([], "out"), ([], "out/mine")]:
        with pytest.raises(FileExistsError, match="never overwritten"):
            write(data, tmp_path / name)
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "mine"]
    assert (tmp_path / "out" / "mine").read_text() == "mine"


def test_a_full_disk_is_named(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=rf"Cannot write '{tmp_path}/out'.*Make room"):
            write([{"bin": bytes(2 << 20)}], tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == []


def test_every_file_is_synced_before_the_folder_has_its_name(tmp_path, monkeypatch):
    out, was_named = tmp_path / "out", {}
    monkeypatch.setattr(
        os, "fsync", lambda fd: was_named.update({os.fstat(fd).st_ino: out.exists()})
    )
    write(numbered(1), out)
    due = {path.stat().st_ino: False for path in (out, *out.iterdir())}
    assert was_named == due | {tmp_path.stat().st_ino: True}


def test_an_endless_stream_is_refused_until_it_is_cut(tmp_path):
    shard = write_tar(tmp_path / "in.tar", text_members(3))
    once, again = ours(shard, streaming=True), ours(shard, streaming=True, repeat=True)
    mixed = partial(datasets.interleave_datasets, [once, again])
    for stream in (again.map(dict), once.repeat(None), mixed(stopping_strategy="all_exhausted")):
        with pytest.raises(ValueError, match=r"endless.*take"):
            write(stream, tmp_path / "out")
    write({"cut": again.take(3), "mixed": mixed().remove_columns("__key__")}, tmp_path / "out")
    assert len(load(tmp_path / "out", split="cut")) == 3


def test_class_names_are_kept_under_a_pattern_and_a_new_name(tmp_path, streaming):
    label = datasets.ClassLabel(names=["no", "yes"])
    rows = datasets.Dataset.from_dict({"cls": [1, 0]}, datasets.Features(cls=label))
    write(rows, tmp_path / "out")
    pattern, options = f"{tmp_path}/out/*.tar", {"streaming": streaming, "columns": {"y": "cls"}}
    assert ours(pattern, streaming=streaming).features["cls"] == label
    assert ours(pattern, **options).features["y"] == label
    assert load(tmp_path / "out", **options).features["y"] == label


def test_a_card_does_not_narrow_values_that_it_has_not_seen(tmp_path, streaming):
    features = datasets.Features(json=datasets.Value("float32"))
    write(datasets.Dataset.from_dict({"json": [0.5]}, features), out := tmp_path / "out")
    assert load(out, streaming=streaming).features["json"] == features["json"]
    write_tar(out / "train-000001.tar", {"added.json": b"0.1"})
    for rows in load(out, streaming=streaming), ours(f"{out}/*.tar", streaming=streaming):
        assert [row["json"] for row in rows] == [0.5, 0.1]


def test_an_empty_folder_is_filled(tmp_path):
    write(numbered(1), tmp_path)
    assert sorted(os.listdir(tmp_path)) == [
        "README.md",
        "sizes.json",
        "train-000000.idx",
        "train-000000.tar",
    ]


def test_a_draft_is_cleared_once_its_run_is_dead(tmp_path):
    program = """if True:
        import sys
        from webdataset_builder._writer.folder import drafted
        with drafted(sys.argv[1]) as draft:
            (draft.folder / "half.tar").touch()
            print(flush=True)
            input()
    """
    command = [sys.executable, "-c", program, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        write(numbered(1), tmp_path / "beside")
        run.kill()
    assert len(list(tmp_path.rglob("half.tar"))) == 1
    assert not (tmp_path / "out").exists()
    write(numbered(1), tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["beside", "out"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "'train' has no rows"),
        ({"train": numbered(1), "test": []}, {}, "'test' has no rows"),
        ({}, {}, "no split"),
        ({"../up": numbered(1)}, {}, "cannot name a split"),
        ({"all": numbered(1)}, {}, "cannot name a split"),
        ({"txt": ["a", "b"]}, {}, "row 0 is of type str"),
        (np.zeros(2), {}, "not a dict"),
        ("shards/*.tar", {}, "must be a Dataset"),
        (numbered(1), {"shard_size": "big"}, "such as 500MB"),
        (numbered(1), {"shuffle": 1000}, "True or False"),
        (numbered(1), {"seed": -1}, "seed must be"),
    ],
)
def test_a_wrong_call_is_explained(tmp_path, data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        write(data, tmp_path / "out", **options)
    assert os.listdir(tmp_path) == []
