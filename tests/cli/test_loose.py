"""`convert` of folders that hold no shards, beside what `datasets` makes of the same folders."""

import json
import os

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import image_bytes, keys, ours, sound_bytes, write_tar
from tests.writer.folders import load, members_in


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def images(*names):
    return {name: image_bytes(seed) for seed, name in enumerate(names)}


def lines(*rows):
    return "\n".join(map(json.dumps, rows)).encode()


def values(dataset):
    """Each column's feature and values, with media as the bytes of their files."""

    def read(value):
        if isinstance(value, dict) and "bytes" in value:
            return value["bytes"] or open(value["path"], "rb").read()
        return list(map(read, value)) if isinstance(value, list) else value

    names = [name for name in dataset.column_names if not name.startswith("__")]
    return [(dataset.features[name], read(dataset.data[name].to_pylist())) for name in names]


FOLDERS = {
    "classes": images("dog/1.png", "cat/1.png", "cat/v1.2.PNG", "cat/__3.png"),
    "splits": images("train/a/1.png", "train/b/2.png", "test/b/1.png"),
    "csv": images("a.png", "d/b.png")
    | {"metadata.csv": b'file_name,text,n\nd/b.png,"x, y",1\na.png,,2\na.png,z,3'},
    "jsonl": images("a.png", "b.png")
    | {"metadata.jsonl": lines({"x_file_name": "a.png", "y_file_names": ["b.png"], "z": {"a": 1}})},
    "metadata by split": images("train/a.png", "test/a.png")
    | {f"{s}/metadata.jsonl": lines({"file_name": "a.png", "text": s}) for s in ("train", "test")},
    "sounds": {"yes/1.flac": sound_bytes(1), "no/1.flac": sound_bytes(2)},
    "transcripts": {"1.flac": sound_bytes(), "metadata.csv": b"file_name,text\n1.flac,hello"},
}  # fmt: skip


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folder_gives_what_imagefolder_and_audiofolder_give(run, tmp_path, monkeypatch, case):
    folder = fill(tmp_path / "in", FOLDERS[case])
    expected = datasets.load_dataset(str(folder))
    monkeypatch.setattr(datasets.config, "TORCHCODEC_AVAILABLE", False)
    result = run("convert", folder, "-o", tmp_path / "out")
    assert (result.status, result.err) == (0, "")
    found = load(tmp_path / "out", split=None)
    assert {s: values(found[s]) for s in found} == {s: values(expected[s]) for s in expected}


def test_files_keep_their_names_and_the_files_beside_them(run, tmp_path):
    files = images("cat/1.png", "dog/1.png", "dog/v1.2.png") | {"dog/1.txt": b"a dog", "x.txt": b""}
    result = run("convert", fill(tmp_path / "in", files), "-o", tmp_path / "out")
    assert members_in(tmp_path / "out") == [
        *(("cat/1.png", files["cat/1.png"]), ("cat/1.label.cls", b"0")),
        *(("dog/1.png", files["dog/1.png"]), ("dog/1.label.cls", b"1"), ("dog/1.txt", b"a dog")),
        *(("dog/v1_2.png", files["dog/v1.2.png"]), ("dog/v1_2.label.cls", b"1")),
    ]
    assert "['x.txt']" in result.err
    assert run("convert", tmp_path / "out", "-o", tmp_path / "again").status == 0
    assert load(tmp_path / "again").features["label.cls"].names == ["cat", "dog"]


@pytest.mark.parametrize(
    ("files", "column", "expected"),
    [
        (images("train/a/1.png", "train/b/2.png", "test/3.png"), "label.cls", [[0, 1], [None]]),
        (
            images("train/1.png", "test/2.png") | {"metadata.csv": b"file_name,t\ntrain/1.png,x"},
            "t.txt",
            [["x"], [None]],
        ),
    ],
)
def test_a_split_without_labels_or_metadata_keeps_its_files(run, tmp_path, files, column, expected):
    run("convert", fill(tmp_path / "in", files), "-o", tmp_path / "out")
    splits = load(tmp_path / "out", split=None)
    assert [list(splits[name][column]) for name in ("train", "test")] == expected


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        (images("test/b.png", "train/a.png"), []),
        (images("0/a.left.png", "0/a.right.png", "1/b.left.png") | {"1/b.txt": b""}, []),
        (images("cat/1.png", "dog/1.png"), ["--key-rule", "first_dot"]),
    ],
)
def test_folders_that_are_no_classes_give_no_label(run, tmp_path, files, flags):
    run("convert", fill(tmp_path / "in", files), "-o", tmp_path / "out", *flags)
    assert members_in(tmp_path / "out") == list(files.items())


@pytest.mark.parametrize("more", [{}, images("masks/7.png")], ids=["two", "three"])
def test_parallel_folders_pair_up_on_request(run, tmp_path, more):
    folder = fill(tmp_path / "in", images("images/7.png") | {"labels/7.txt": b"a"} | more)
    refused = run("convert", folder, "-o", tmp_path / "out")
    assert (refused.status, "--key-rule stem" in refused.err) == (1, True)
    assert run("convert", folder, "-o", tmp_path / "out", "--key-rule", "stem").status == 0
    for [row] in load(tmp_path / "out"), ours(f"{tmp_path}/out/*.tar"):
        assert (row["__key__"], row["images.png"].size, row["labels.txt"]) == ("7", (12, 8), "a")


def test_links_give_each_file_once(run, tmp_path):
    folder = fill(tmp_path / "in", {"a.txt": b"a", "d/b.txt": b"b"})
    outside = fill(tmp_path / "outside", {"c.txt": b"c"})
    links = {
        "alias": "d",
        "d/up": "..",
        "above": "..",
        "far": outside,
        "d/far": outside,
        "x.txt": "gone",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    (outside / "back").symlink_to(folder)
    run("convert", folder, "-o", tmp_path / "out")
    assert keys(load(tmp_path / "out")) == ["a", "d/b", "far/c"]


@pytest.mark.parametrize(
    ("path", "feature"),
    [
        ("{}/private.png", datasets.Image()),
        ("{}/private.png", datasets.Image("L")),
        ("file://{}/private.png", datasets.List(datasets.Image())),
        ("../private.png", datasets.Image()),
        ("link.png", datasets.Image()),
    ],
)
def test_a_table_gets_only_the_files_of_its_own_folder(run, tmp_path, feature, path):
    def convert(path, out):
        stored = {"bytes": None, "path": path.format(tmp_path)}
        column = [[stored] if isinstance(feature, datasets.List) else stored]
        table = pa.table({"photo": column}, datasets.Features(photo=feature).arrow_schema)
        pq.write_table(table, tmp_path / "in" / "train.parquet")
        return run("convert", tmp_path / "in", "-o", tmp_path / out)

    fill(tmp_path, images("private.png", "in/own.png"))
    (tmp_path / "in" / "link.png").symlink_to("../private.png")
    assert "outside its folder" in convert(path, "refused").err
    assert convert("own.png", "out").status == 0
    assert image_bytes(1) in members_in(tmp_path / "out")[0][1]
    assert sorted(os.listdir(tmp_path)) == ["in", "out", "private.png"]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [(b"name\na.png", "--key-rule first_dot"), (b"file_name\nb.png", "b.png', which does not")],
)
def test_wrong_metadata_are_named(run, tmp_path, metadata, message):
    folder = fill(tmp_path / "in", images("a.png") | {"metadata.csv": metadata})
    result = run("convert", folder, "-o", tmp_path / "out")
    assert (result.status, message in result.err) == (1, True)
    assert run("convert", folder, "-o", tmp_path / "out", "--key-rule", "first_dot").status == 0


def test_a_joined_table_gets_only_the_files_of_its_own_folder(run, tmp_path):
    fill(tmp_path, images("private.png", "side/own.png"))
    shard, side = write_tar(tmp_path / "a.tar", {"a.txt": b""}), tmp_path / "side" / "a.parquet"
    schema = datasets.Features(key=datasets.Value("string"), png=datasets.Image()).arrow_schema
    for path, status in ("../private.png", 1), ("own.png", 0):
        pq.write_table(pa.table({"key": ["a"], "png": [{"path": path}]}, schema), side)
        assert run("convert", shard, "--join", side, "-o", tmp_path / "out").status == status
    assert dict(members_in(tmp_path / "out"))["a.png"] == image_bytes(1)
