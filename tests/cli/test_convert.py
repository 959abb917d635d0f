import gzip
import os
import tarfile

import datasets
import pyarrow.parquet as pq
import pytest

import webdataset_builder
from tests.servers import serve
from tests.support import image_bytes, keys, ours, tar_bytes, text_members, write_tar
from tests.writer.folders import load, members_in


def test_unsorted_compressed_shards_come_out_sorted_even_and_indexed(run, tmp_path):
    members = list(text_members(60))
    by_suffix = sorted(members, key=lambda member: member[0].partition(".")[2])
    (tmp_path / "in.tgz").write_bytes(gzip.compress(tar_bytes(by_suffix)))
    out = tmp_path / "out"
    result = run("convert", tmp_path / "in.tgz", "-o", out, "--shard-size", "50kB", "--json")
    assert (result.status, result.json["samples"]) == (0, 60)
    assert members_in(out) == members
    assert [path.read_text().split()[1] for path in sorted(out.glob("*.idx"))] == ["15"] * 4
    assert run("verify", out).status == 0
    assert sorted(os.listdir(tmp_path)) == ["in.tgz", "out"]


def test_members_keep_their_names_and_bytes(run, tmp_path):
    link = tarfile.TarInfo("b.txt.gz")
    link.type, link.linkname = tarfile.LNKTYPE, "a.txt.gz"
    packed = gzip.compress(b"text")
    kept = [("a.txt.gz", packed), ("caf\udce9.txt", b"x"), ("é" * 120 + ".txt", b"y")]
    shard = write_tar(tmp_path / "in.tar", [*kept, link, ("README", b"")])
    result = run("convert", shard, "-o", tmp_path / "out")
    assert members_in(tmp_path / "out") == [*kept, ("b.txt.gz", packed)]
    assert "README" in result.err


def test_samples_that_share_a_key_stay_apart(run, tmp_path):
    contents = [{"a.txt": b"1", "b.txt": b"2"}, {"b.txt": b"3"}, {"c.txt": b"4", "b.cls": b"5"}]
    shards = [write_tar(tmp_path / f"{n}.tar", content) for n, content in enumerate(contents)]
    run("convert", *shards, "-o", tmp_path / "out")
    converted = ours(f"{tmp_path}/out/*.tar", columns=["txt"])
    assert list(converted["txt"]) == ["1", "2", "3", "4", None]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("flags", "count"), [(["--unclosed"], 5), (["--on-error", "skip"], 4)])
def test_an_unclosed_shard_is_repaired_on_request(run, tmp_path, pack, flags, count):
    unclosed = pack(tar_bytes(text_members(5), tarfile.USTAR_FORMAT)[: 15 * 1024])
    (tmp_path / "in.tar").write_bytes(unclosed)
    refused = run("convert", tmp_path / "in.tar", "-o", tmp_path / "out")
    assert (refused.status, os.listdir(tmp_path)) == (1, ["in.tar"])
    assert "--unclosed" in refused.err
    assert "--on-error skip" in refused.err
    assert run("convert", tmp_path / "in.tar", "-o", tmp_path / "out", *flags).status == 0
    assert members_in(tmp_path / "out") == list(text_members(count))
    assert (tmp_path / "in.tar").read_bytes() == unclosed


def test_unclosed_does_not_excuse_a_cut_member(run, tmp_path):
    (tmp_path / "in.tar").write_bytes(tar_bytes({"a.bin": bytes(5000)})[:4096])
    assert run("convert", tmp_path / "in.tar", "-o", tmp_path / "out", "--unclosed").status == 1


def test_bad_samples_are_left_out_by_name(run, tmp_path):
    shard = write_tar(tmp_path / "in.tar", {"a.json": b"1", "b.json": b"{", "c.json": b"2"})
    result = run("convert", shard, "-o", tmp_path / "out", "--on-error", "skip", "--json")
    assert [problem["member"] for problem in result.json["skipped"]] == ["b.json"]
    assert keys(ours(f"{tmp_path}/out/*.tar")) == ["a", "c"]


def test_columns_are_selected_and_large_members_copied(run, tmp_path):
    shard = write_tar(tmp_path / "in.tar", {"a.bin": bytes(2000), "a.txt": b"a"})
    run("convert", shard, "-o", tmp_path / "out", "--columns", "bin", "--max-member-size", "1kB")
    assert members_in(tmp_path / "out") == [("a.bin", bytes(2000))]


def test_parquet_opens_in_plain_datasets_with_media_types(run, tmp_path):
    members = {"a.json": b"1", "a.png": image_bytes(), "b.json": b"1.75"}
    shard = write_tar(tmp_path / "in.tar", members)
    assert run("convert", shard, "-o", tmp_path / "out", "--to", "parquet").status == 0
    webdataset_builder.unregister()
    dataset = datasets.load_dataset(str(tmp_path / "out"), split="train")
    assert type(dataset.features["png"]) is datasets.Image
    assert (dataset[0]["png"].size, list(dataset["json"])) == ((12, 8), [1, 1.75])
    assert sorted(os.listdir(tmp_path)) == ["in.tar", "out"]


def test_unclosed_does_not_excuse_a_wrong_checksum(run, tmp_path):
    unclosed = tar_bytes({"a.txt": b"hello"}, tarfile.USTAR_FORMAT)[:1024]
    (tmp_path / "in.tgz").write_bytes(gzip.compress(unclosed, 0).replace(b"hello", b"jello"))
    result = run("convert", tmp_path / "in.tgz", "-o", tmp_path / "out", "--unclosed")
    assert result.status == 1
    assert "gzip data is corrupt" in result.err


def test_selecting_columns_neither_fuses_samples_nor_copies_others(run, tmp_path):
    names = "k.bin", "k.txt", "m.bin", "k.bin", "k.cls"
    shard = write_tar(tmp_path / "in.tar", [(name, b"1") for name in names])
    result = run("convert", shard, "-o", tmp_path / "out", "--columns", "txt,cls")
    assert "Left out 1 samples" in result.err
    assert members_in(tmp_path / "out") == [("k.txt", b"1"), ("k.cls", b"1")]
    assert len(list((tmp_path / "out").glob("*.tar"))) == 2


def test_parquet_names_shards_and_not_their_paths(run, tmp_path):
    write_tar(tmp_path / "0.tar", text_members(1))
    write_tar(tmp_path / "1.tar", text_members(1))
    with serve(tmp_path) as server:
        shards = tmp_path / "0.tar", server.url("1.tar?signed")
        run("convert", *shards, "-o", tmp_path / "out", "--to", "parquet")
    table = pq.read_table(tmp_path / "out" / "data-train.parquet")
    assert table["__url__"].to_pylist() == ["0.tar", "1.tar"]


@pytest.mark.parametrize("flags", [[], ["--to", "parquet"], ["--columns", "a=json.a,json,txt"]])
def test_a_late_field_key_and_type_are_kept(run, tmp_path, flags):
    members = {f"{n}.json": b'{"a":1}' for n in range(1001)}
    members |= {"z.json": b'{"a":"x","b":2}', "z.txt": b"late"}
    shard = write_tar(tmp_path / "in.tar", members, tarfile.USTAR_FORMAT)
    assert run("convert", shard, "-o", tmp_path / "out", *flags).status == 0
    *_, last = load(tmp_path / "out", streaming=True)
    assert (last["json"], last["txt"]) == ({"a": "x", "b": 2}, "late")


def test_a_key_of_two_shards_is_reported(run, tmp_path):
    shards = [write_tar(tmp_path / f"{number}.tar", text_members(2)) for number in range(2)]
    facts = run("convert", *shards, "-o", tmp_path / "out", "--json").json
    assert facts["samples"] == 4
    assert "same key, such as '000000'" in facts["warnings"][0]


def test_a_shuffle_spans_all_shards_and_is_the_same_at_each_run(run, tmp_path):
    shards = [write_tar(tmp_path / f"{n}.tar", text_members(10, 10 * n)) for n in range(2)]
    for name in "ab":
        run("convert", *shards, "-o", tmp_path / name, "--shuffle")
    first, same = (members_in(tmp_path / name) for name in "ab")
    assert first == same
    assert sorted(first) == list(text_members(20))
    assert {name[4] for name, _ in first[:30]} == {"0", "1"}


@pytest.mark.parametrize("stray", ["", "extra.parquet", "train.csv"])
def test_a_file_that_is_left_out_beside_parquet_is_named(run, tmp_path, stray):
    for name in filter(None, ["train.parquet", stray]):
        datasets.Dataset.from_dict({"n": [1]}).to_parquet(tmp_path / "in" / name)
    facts = run("convert", tmp_path / "in", "-o", tmp_path / "out", "--json").json
    assert [stray in warning for warning in facts["warnings"]] == [True] * bool(stray)


@pytest.mark.parametrize("pattern", ["", "train.parquet"])
def test_parquet_becomes_shards(run, tmp_path, pattern):
    features = datasets.Features(photo=datasets.Image(), n=datasets.Value("int64"))
    for split, numbers in {"train": [1, 2], "test": [3]}.items():
        columns = {"photo": list(map(image_bytes, numbers)), "n": numbers}
        rows = datasets.Dataset.from_dict(columns, features)
        rows.to_parquet(tmp_path / "in" / f"{split}.parquet")
    flags = ["--columns", "image=photo"] if pattern else []
    result = run("convert", tmp_path / "in" / pattern, "-o", tmp_path / "out", "--json", *flags)
    assert result.json["splits"] == ({"train": 2} if pattern else {"train": 2, "test": 1})
    members = dict(members_in(tmp_path / "out"))
    assert members[f"000000001.{'image' if pattern else 'photo'}.png"] == image_bytes(2)
    assert members.get("000000001.n.cls") == (None if pattern else b"2")


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("test/a.txt train/a.cls train/a.txt train/é/b.txt", {"train": 2, "test": 1}),
        ("a.txt b.txt eye_test.txt", {"train": 3}),
    ],
)
def test_loose_files_become_shards(run, tmp_path, names, splits):
    members = [(name, b"%d" % number) for number, name in enumerate(names.split())]
    for name, data in [*members, ("README.md", b"words"), (".git/x.txt", b"")]:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    result = run("convert", tmp_path / "in", "-o", tmp_path / "out", "--json")
    assert (result.json["splits"], members_in(tmp_path / "out")) == (splits, members)
    assert "README.md" in result.err
