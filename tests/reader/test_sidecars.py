"""Finding indexes and count files, keeping indexes, and what they tell a stream."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import pytest

import webdataset_builder
from tests.index_support import indexed_tar, link, values, write_index
from tests.servers import is_shard, serve, serve_hub
from tests.support import image_bytes, keys, ours, text_members, write_tar
from webdataset_builder import ShardError
from webdataset_builder._index import indexes

COUNTS = [3, 4, 5]


@pytest.fixture
def shards(tmp_path):
    return [
        write_tar(tmp_path / "data" / f"s{n}.tar", text_members(count, 10 * n))
        for n, count in enumerate(COUNTS)
    ]


@pytest.fixture
def scans(monkeypatch):
    """The shards that were scanned for an index to keep."""
    scanned, keep = [], indexes._keep
    monkeypatch.setattr(indexes, "_keep", lambda p, s, i: scanned.append(s.url) or keep(p, s, i))
    return scanned


def stated(dataset):
    return dataset.info.splits and dataset.info.splits[dataset.split].num_examples


def kept_files():
    return sorted(Path(datasets.config.HF_DATASETS_CACHE).glob("webdataset_indexes/v1/*.arrow"))


def planned(shards, **options):
    return keys(ours(shards, streaming=True, world_size=2, remainder="keep", **options))


@pytest.mark.parametrize("suffix", [".idx", ".tar.idx"])
def test_sidecars_are_found_and_are_no_shards(tmp_path, shards, suffix):
    for shard in shards:
        write_index(shard, path=shard.removesuffix(".tar") + suffix)
    webdataset_builder.register()
    dataset = datasets.load_dataset(str(tmp_path / "data"), split="train", streaming=True)
    assert stated(dataset) == len(list(dataset)) == 12


def test_no_count_is_stated_unless_every_shard_has_one(shards):
    write_index(shards[0])
    dataset = ours(shards, streaming=True)
    assert stated(dataset) is None
    assert len(list(dataset)) == 12


def test_energon_indexes_are_not_taken_for_ours(shards):
    Path(f"{shards[0]}.idx").write_bytes(bytes(8) + (6144).to_bytes(8, "little"))
    assert len(list(ours(shards[0], streaming=True))) == 3


@pytest.mark.parametrize(
    "shape",
    [
        lambda folder: [f"{folder}/s{n}.idx" for n in range(3)],
        lambda folder: tuple(folder / f"s{n}.idx" for n in range(3)),
        lambda folder: [f"{folder}/s0.idx", f"{folder}/s[12].idx"],
        lambda folder: f"{folder}/*.idx",
        lambda folder: f"{folder}/s{{0..2}}.idx",
        lambda folder: folder,
        lambda folder: {"train": f"{folder}/*.idx"},
        lambda folder: {datasets.Split.TRAIN: [folder / f"s{n}.idx" for n in range(3)]},
    ],
)
def test_index_files_in_every_shape(tmp_path, shards, shape):
    for n, shard in enumerate(shards):
        write_index(shard, path=tmp_path / "indexes" / f"s{n}.idx")
    options = {"index_files": shape(tmp_path / "indexes")}
    assert stated(ours(shards, streaming=True, **options)) == 12
    assert len(ours(shards, **options)) == 12


def test_one_pattern_serves_several_splits_by_name(tmp_path, shards):
    for n, shard in enumerate(shards):
        write_index(shard, path=tmp_path / "indexes" / f"s{n}.idx")
    files, pattern = {"train": shards[2], "test": shards[0]}, f"{tmp_path}/indexes/*.idx"
    splits = webdataset_builder.load(files, streaming=True, index_files=pattern)
    assert [(stated(split), len(list(split))) for split in splits.values()] == [(5, 5), (3, 3)]


@pytest.mark.parametrize(
    ("index_files", "error", "message"),
    [
        (["data/s0.idx"], ValueError, "each of the 3 shards"),
        ([], ValueError, "index_files must be"),
        ({"test": "data/*.idx"}, ValueError, "test"),
        (7, ValueError, "index_files must be"),
        ([None] * 3, ValueError, "index_files must be"),
        ("nowhere/*.idx", FileNotFoundError, "nowhere"),
        (["data/s1.idx", "data/s0.idx", "data/s2.idx"], ShardError, "s1.idx.* stale"),
        (["data/s0.tar"] * 3, ShardError, "not in DALI's format"),
    ],
)
def test_wrong_index_files(tmp_path, shards, monkeypatch, index_files, error, message):
    monkeypatch.chdir(tmp_path)
    for shard in shards:
        write_index(shard)
    with pytest.raises(error, match=message):
        ours(shards, index_files=index_files)


def test_a_local_folder_is_listed_once(tmp_path, shards, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    webdataset_builder.load({"train": shards[:2], "test": shards[2]}, streaming=True)
    assert listed.count(str(tmp_path / "data")) == 1


def test_a_host_without_sidecars_is_probed_for_the_first_shard_only(tmp_path, shards):
    with serve(tmp_path / "data") as server:
        assert len(list(ours(server.url("s{0..2}.tar"), streaming=True))) == 12
    probes = sorted(request.path for request in server.requests if not is_shard(request))
    assert probes == ["/_info.json", "/s0.idx", "/sizes.json"]


def test_a_host_may_lack_some_sidecars(tmp_path, shards):
    write_index(shards[0])
    with serve(tmp_path / "data") as server:
        dataset = ours(server.url("s{0..2}.tar"), streaming=True)
        assert (stated(dataset), len(list(dataset))) == (None, 12)


def test_columns_from_the_hub_cost_one_resolve_for_each_shard(tmp_path):
    members = [m for n in range(9) for m in [(f"{n}.cls", b"1"), (f"{n}.bin", bytes(300_000))]]
    for name in "ab":
        indexed_tar(tmp_path / "org" / "repo" / f"{name}.tar", members)
    with serve_hub(tmp_path) as hub:
        dataset = ours(hub.url("org/repo/*.tar"), streaming=True, columns=["cls"])
        assert stated(dataset) == len(list(dataset)) == 18
        assert len(hub.resolves()) <= 4
        assert hub.cdn.bytes_sent < 500_000


TIMM = {"splits": {"x": {"filenames": ["s0.tar", "s1.tar", "s2.tar"], "shard_lengths": COUNTS}}}


@pytest.mark.parametrize(
    ("name", "content", "is_probed"),
    [
        ("_info.json", TIMM, True),
        ("info.json", TIMM, False),
        ("sizes.json", {"s0.tar": 3, "s1.tar": "4", "s2.tar": 5}, True),
    ],
)
def test_count_files_give_the_size_of_a_split(tmp_path, shards, name, content, is_probed):
    (tmp_path / "data" / name).write_text(json.dumps(content))
    assert stated(ours(shards[1:], streaming=True)) == 9
    with serve(tmp_path / "data") as server:
        assert stated(ours(server.url("s{1..2}.tar"), streaming=True)) == (9 if is_probed else None)


def test_a_total_holds_for_its_whole_folder_only(tmp_path, shards):
    (tmp_path / "data" / "__len__").write_text("12\n")
    assert stated(ours(shards, streaming=True)) == 12
    assert stated(ours(shards[1:], streaming=True)) is None


def test_samples_that_missing_skips_are_not_counted(tmp_path):
    path = indexed_tar(tmp_path / "a.tar", list(text_members(5))[:-1])
    (tmp_path / "sizes.json").write_text('{"a.tar": 5}')
    dataset = ours(path, streaming=True, columns=["txt"], missing="skip")
    assert stated(dataset) == len(list(dataset)) == 4


def test_a_shard_is_scanned_once_and_its_folder_left_alone(tmp_path, shards, scans):
    (tmp_path / "data").chmod(0o555)
    assert planned(shards) == planned(shards, case_sensitive=False, key_rule="last_dot")
    assert sorted(scans) == sorted(map(str, (tmp_path / "data").iterdir())) == shards
    assert stated(ours(shards, streaming=True)) == 12


def test_a_remote_shard_is_scanned_once(tmp_path, shards, scans):
    with serve(tmp_path / "data") as server:
        assert planned(server.url("s{0..2}.tar")) == planned(server.url("s{0..2}.tar"))
    assert len(scans) == 3


def test_concurrent_writers_share_one_scan(shards, scans):
    def read(_):
        builder = webdataset_builder.WebDataset(data_files=shards, world_size=2, remainder="keep")
        return keys(builder.as_streaming_dataset("train"))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(4))) == [planned(shards)] * 4
    assert len(scans) == len(kept_files()) == 3


def test_a_cache_that_cannot_be_written_only_costs_scans(shards, caplog):
    Path(datasets.config.HF_DATASETS_CACHE, "webdataset_indexes").touch()
    assert len(planned(shards)) == 6
    assert "Cannot keep the index" in caplog.text


@pytest.mark.parametrize("fault", ["cut", "emptied", "another shard's"])
def test_a_bad_kept_index_is_replaced(shards, fault):
    expected = planned(shards[0])
    (kept,) = kept_files()
    sound = kept.read_bytes()
    planned(write_tar(Path(shards[1]), text_members(3, 50)))
    (other,) = set(kept_files()) - {kept}
    kept.write_bytes({"cut": sound[:-9], "emptied": b""}.get(fault, other.read_bytes()))
    assert planned(shards[0]) == expected
    assert kept.read_bytes() == sound


@pytest.mark.parametrize("keeps_its_time", [False, True])
def test_a_rewritten_shard_is_scanned_again(tmp_path, keeps_its_time):
    path = write_tar(tmp_path / "a.tar", text_members(4, 10))
    assert planned(path) == ["000010", "000011"]
    other = write_tar(tmp_path / "b.tar", text_members(4, 20))
    if keeps_its_time:
        shutil.copystat(path, other)
    os.replace(other, path)
    assert planned(path) == ["000020", "000021"]


def test_a_kept_index_serves_links(tmp_path):
    path = write_tar(tmp_path / "a.tar", [link("a.txt", "b.txt", b"2"), ("b.txt", b"shared")])
    with serve(tmp_path) as server:
        for shard in (path, path, server.url("a.tar"), server.url("a.tar")):
            rows = ours(shard, streaming=True, world_size=2)
            assert values(rows) == [{"txt": "shared", "__key__": "a"}]


@pytest.mark.parametrize("version", [None, "v1.1", "v1.2"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_reshard_cuts_a_shard_into_pieces(tmp_path, use_sizes, version, is_remote):
    use_sizes(resharded_span=50_000)
    members = [(f"{n:02d}.png", image_bytes(n, (32, 32))) for n in range(40)]
    path = write_tar(tmp_path / "a.tar", members)
    if version:
        write_index(path, version)
    with serve(tmp_path) as server:
        dataset = ours(server.url("a.tar") if is_remote else path, streaming=True).reshard()
        count = dataset.num_shards
        assert count == (1 if is_remote and not version else 4)
        server.forget()
        pieces = [keys(dataset.shard(count, number)) for number in range(count)]
        assert server.bytes_sent < 1.2 * os.path.getsize(path)
    assert [key for piece in pieces for key in piece] == [name[:2] for name, _ in members]
    assert {len(piece) for piece in pieces} == {40 // count}
