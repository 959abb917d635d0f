"""`media="reference"`: an ordinary `Dataset` whose media stay in the shards."""

import gzip
import os
import resource
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest

import webdataset_builder
from tests.index_support import link, write_index
from tests.servers import is_shard, serve, serve_hub
from tests.support import image_bytes, keys, ours, sound_bytes, tar_bytes, write_tar
from webdataset_builder import SampleError, ShardError

IMAGES = [image_bytes(seed, format="BMP") for seed in range(12)]


def members(numbers):
    for number in numbers:
        yield f"{number:02d}.bmp", IMAGES[number]
        yield f"{number:02d}.cls", b"%d" % number


@pytest.fixture
def shards(tmp_path):
    folder = tmp_path / "dätä 100%"
    return [write_tar(folder / f"{n}.tar", members(range(6 * n, 6 * n + 6))) for n in range(2)]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs ffmpeg")
    path = tmp_path_factory.mktemp("clip") / "clip.mp4"
    source = ["-f", "lavfi", "-i", "testsrc=size=32x24:rate=5:duration=1"]
    subprocess.run(["ffmpeg", "-v", "error", *source, "-c:v", "mpeg4", path], check=True)
    return path.read_bytes()


def referenced(shards, **options):
    return ours(shards, media="reference", **options)


def stored(dataset, column="bmp"):
    return dataset.with_format("arrow")[:][column].to_pylist()


def content(value):
    with fsspec.open(value["path"]) as file:
        return file.read()


def pixels(rows):
    return [np.asarray(row["bmp"]).tolist() for row in rows]


def mirrored(row):
    return {"bmp": row["bmp"].rotate(180)}


OPERATIONS = {
    "rows": lambda ds: pixels(ds),
    "index": lambda ds: (len(ds), pixels([ds[7], ds[-1]]), ds[7]["cls"]),
    "batch": lambda ds: np.array(ds[[9, 2, 2]]["bmp"]).tolist(),
    "column": lambda ds: np.array(list(ds["bmp"])).tolist(),
    "shuffle": lambda ds: pixels(ds.shuffle(seed=1)),
    "flatten": lambda ds: pixels(ds.select([8, 3]).flatten_indices()),
    "sort": lambda ds: pixels(ds.sort("cls", reverse=True)),
    "filter": lambda ds: pixels(ds.filter(lambda row: row["bmp"].getpixel((0, 0))[0] > 99)),
    "map": lambda ds: pixels(ds.map(lambda row: {"width": row["bmp"].width})),
    "map media": lambda ds: pixels(ds.map(mirrored)),
    "map in processes": lambda ds: pixels(ds.map(mirrored, num_proc=2)),
    "split": lambda ds: pixels(ds.train_test_split(0.25, seed=0)["test"]),
    "concatenate": lambda ds: pixels(datasets.concatenate_datasets([ds, ds])),
    "iterable": lambda ds: pixels(ds.to_iterable_dataset(2)),
    "stock feature": lambda ds: pixels(ds.cast_column("bmp", datasets.Image(mode="L"))),
    "numpy": lambda ds: ds.with_format("numpy")[:5]["bmp"].tolist(),
    "torch": lambda ds: ds.with_format("torch")[:5]["bmp"].tolist(),
    "pandas": lambda ds: ds.with_format("pandas")[:5]["bmp"].map(lambda i: i.tobytes()).tolist(),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_references_behave_as_embedded_media_do(shards, operation):
    assert operation(referenced(shards)) == operation(ours(shards))


@pytest.mark.parametrize("version", [None, "v1.1", "v1.2"])
def test_the_cache_holds_places_and_no_media(shards, version):
    for shard in shards if version else ():
        write_index(shard, version)
    dataset = referenced(shards, num_proc=None if version else 2)
    assert dataset.features == ours(shards).features
    assert list(dataset["cls"]) == list(range(12))
    assert [value["bytes"] for value in stored(dataset)] == [None] * 12
    assert list(map(content, stored(dataset))) == IMAGES


def test_a_stream_of_references(shards):
    assert pixels(referenced(shards, streaming=True)) == pixels(ours(shards))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_any_name_can_be_referenced(tmp_path, format):
    names = ["a b", "é", "caf\udce9", "%41", "[*?]", "a::b", "#", "./c", "/d", "x\\y", "n" * 100]
    odd = [(f"{name}.bmp", image) for name, image in zip(names, IMAGES, strict=False)]
    renamed = tarfile.TarInfo("old.bmp")
    renamed.pax_headers = {"path": "new.bmp"}
    path = write_tar(tmp_path / "a.tar", [*odd, link("link.bmp", "a b.bmp"), renamed], format)
    assert list(map(content, stored(referenced(path)))) == [*IMAGES[:11], IMAGES[0], b""]


def test_sounds_gaps_and_compressed_members(tmp_path):
    sound, packed = ("a.flac", sound_bytes()), ("b.bmp.gz", gzip.compress(IMAGES[0]))
    path = write_tar(tmp_path / "a.tar", [sound, ("a.cls", b"0"), packed, ("b.cls", b"1")])
    dataset, embedded = referenced(path), ours(path)
    assert np.array_equal(dataset[0]["flac"]["array"], embedded[0]["flac"]["array"])
    assert dataset[1]["flac"] is None
    assert stored(dataset, "flac")[0]["bytes"] is None
    assert stored(dataset, "bmp.gz")[1]["bytes"] == IMAGES[0]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_read_local_and_remote_references(shards, method):
    from torch.utils.data import DataLoader

    with serve(Path(shards[0]).parent) as server:
        # Only the load knows the query, so a worker must be told.
        dataset = referenced([shards[0], server.url("1.tar?signature=s3cr3t")]).with_format("torch")
        dataset[11]  # The parent has a connection open when it forks.
        (batch,) = DataLoader(dataset, 12, num_workers=1, multiprocessing_context=method)
    assert batch["bmp"].tolist() == ours(shards).with_format("torch")[:]["bmp"].tolist()
    assert {request.query for request in server.requests} == {"signature=s3cr3t"}
    assert "s3cr3t" not in str(stored(dataset))


def test_a_process_that_never_imports_the_package_resolves_references(shards):
    script = """
import sys, datasets
dataset = datasets.Dataset.from_file(sys.argv[1])
assert "webdataset_builder" not in sys.modules
print([image.getpixel((0, 0)) for image in dataset["bmp"]])
"""
    with serve(Path(shards[0]).parent) as server:
        dataset = referenced([shards[0], server.url("1.tar")])
        command = [sys.executable, "-c", script, dataset.cache_files[0]["filename"]]
        printed = subprocess.check_output(command, text=True, cwd="/")
    assert printed.strip() == str([image.getpixel((0, 0)) for image in ours(shards)["bmp"]])


@pytest.mark.parametrize("version", [None, "v1.1", "v1.2"])
def test_a_remote_reference_costs_one_range_request(tmp_path, version):
    padded = [
        (name, data + bytes(300_000 * name.endswith("p"))) for name, data in members(range(6))
    ]
    path = write_tar(tmp_path / "a.tar", padded)
    if version:
        write_index(path, version)
    with serve(tmp_path) as server:
        dataset = referenced(server.url("a.tar"))
        assert server.bytes_sent < (0.05 if version else 1.05) * os.path.getsize(path)
        server.forget()
        assert pixels([dataset[4]]) == pixels([ours(path)[4]])
        assert len(server.requests) == 1
        assert server.bytes_sent == 512 + len(padded[8][1])


def test_references_into_a_private_repository(tmp_path, shards):
    path = write_tar(tmp_path / "org" / "repo" / "a.tar", members(range(6)))
    with serve_hub(tmp_path) as hub:
        hub.token = "hf_s3cr3t"
        dataset = referenced(hub.url("org/repo/a.tar"), token=hub.token)
        dataset[0]
        hub.forget()
        assert pixels(dataset) == pixels(ours(path))
        assert not list(filter(is_shard, hub.requests))
    assert "s3cr3t" not in str(stored(dataset))


def test_a_clip_over_2_gb_opens_without_being_read(tmp_path, clip):
    size, path = 9 << 30, tmp_path / "a.tar"
    info = tarfile.TarInfo("big.mp4")
    info.size = size
    with path.open("wb") as file:
        # An MP4 box of free space, which the file system need not store.
        free = b"\0\0\0\1free" + (size - len(clip)).to_bytes(8)
        start = file.write(info.tobuf(tarfile.PAX_FORMAT))
        file.write(clip + free)
        file.seek(start + size)
        file.write(tar_bytes({"big.cls": b"1", "small.mp4": clip, "small.cls": b"2"}))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    dataset = referenced(str(path))
    big, small = (row["mp4"] for row in dataset)
    assert big[:].shape == (5, 3, 24, 32)
    assert big[:].equal(small[:])
    with fsspec.open(stored(dataset, "mp4")[0]["path"]) as file:
        assert (file.seek(-3, os.SEEK_END), file.read()) == (size - 3, bytes(3))
    with pytest.raises(SampleError, match=r"big\.mp4"):
        dataset.save_to_disk(tmp_path / "saved", num_shards=1)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 1 << 20


def saved_to_disk(dataset, path):
    dataset.save_to_disk(path)
    return datasets.load_from_disk(path).data.table


def saved_as_parquet(dataset, path):
    dataset.to_parquet(path)
    return pq.read_table(path)


def embedded_for_the_hub(dataset, _):
    """What `push_to_hub` does to each shard before it uploads it."""
    embed = datasets.table.embed_table_storage
    return dataset.with_format("arrow").map(embed, batched=True, keep_in_memory=True).data.table


STEPS = {
    "as loaded": lambda ds: ds,
    "media alone": lambda ds: ds.remove_columns(["cls", "__key__", "__url__"]),
    "mapped": lambda ds: ds.map(lambda row: {"n": 1}, remove_columns=["__key__", "__url__"]),
    "undecoded": lambda ds: ds.cast_column("bmp", datasets.Image(decode=False)),
    "unregistered": lambda ds: webdataset_builder.unregister() or ds,
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("save", [saved_to_disk, saved_as_parquet, embedded_for_the_hub])
def test_what_is_saved_stands_alone(tmp_path, shards, save, step):
    dataset = step(referenced(shards).select([9, 2]))
    assert save(dataset, str(tmp_path / "saved"))["bmp"].to_pylist() == [
        {"bytes": IMAGES[9], "path": "09.bmp"},
        {"bytes": IMAGES[2], "path": "02.bmp"},
    ]


def test_gathered_references_are_embedded_in_parquet(tmp_path, shards):
    dataset = ours(shards, media="reference", columns={"frames": "*bmp"})
    dataset.to_parquet(tmp_path / "out.parquet")
    rows = pq.read_table(tmp_path / "out.parquet")["frames"].to_pylist()
    assert [frame["bytes"] for frames in rows for frame in frames] == IMAGES


def test_the_builders_own_parquet_stands_alone(tmp_path, shards):
    builder = webdataset_builder.WebDataset(data_files=shards, media="reference")
    builder.download_and_prepare(str(tmp_path / "out"), file_format="parquet")
    (path,) = (tmp_path / "out").glob("*.parquet")
    assert [value["bytes"] for value in pq.read_table(path)["bmp"].to_pylist()] == IMAGES


def rewrite(path, content, keeps_time=False):
    status = os.stat(path)
    Path(path).write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (not keeps_time) * 10**9))


CHANGES = {
    "moved": lambda path: os.rename(path, f"{path}.moved"),
    "cut": lambda path: rewrite(path, Path(path).read_bytes()[:2048], keeps_time=True),
    "other pixels": lambda path: rewrite(path, Path(path).read_bytes().replace(*IMAGES[2:4])),
    "reordered": lambda path: rewrite(path, tar_bytes(members(range(5, -1, -1))), keeps_time=True),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_shard_that_moved_or_changed_is_named(tmp_path, shards, is_remote, change):
    with serve(Path(shards[0]).parent) as server:
        url = server.url("0.tar") if is_remote else shards[0]
        dataset = referenced([url, shards[1]], on_error="skip")
        dataset[2]
        change(shards[0])
        for read in (lambda: dataset[2], lambda: dataset[2:4], lambda: content(stored(dataset)[2])):
            with pytest.raises(ShardError) as raised:
                read()
            assert (raised.value.shard, raised.value.member) == (url, "02.bmp")
        with pytest.raises(ShardError):
            dataset.save_to_disk(tmp_path / "saved")
        assert dataset[8]["bmp"].size == (12, 8)


def test_loading_a_changed_shard_again_makes_new_references(shards):
    referenced(shards)
    rewrite(shards[0], tar_bytes(members([3, 1])))
    assert list(map(content, stored(referenced(shards))))[:2] == [IMAGES[3], IMAGES[1]]


@pytest.mark.parametrize("has_index", [False, True])
def test_a_compressed_shard_is_refused_unread(tmp_path, shards, streaming, has_index):
    if has_index:
        write_index(shards[1])
    Path(shards[1]).write_bytes(gzip.compress(tar_bytes(members(range(6)))))
    with serve(Path(shards[0]).parent) as server:
        for url in (shards[1], server.url("1.tar")):
            with pytest.raises(ShardError, match=r"1\.tar.*compressed.*media='embed'"):
                list(referenced([shards[0], url], streaming=streaming, on_error="skip"))
    assert all(r.range or r.method == "HEAD" for r in filter(is_shard, server.requests))


def test_a_cut_shard_has_references_to_its_whole_samples_only(shards):
    rewrite(shards[0], Path(shards[0]).read_bytes()[: 4 * 4096 + 1600])
    with pytest.raises(ShardError, match=r"04\.bmp.*cut"):
        referenced(shards[0])
    assert list(map(content, stored(referenced(shards[0], on_error="skip")))) == IMAGES[:4]


@pytest.mark.skipif(sys.platform != "linux", reason="counts the entries of /proc/self/fd")
def test_no_shard_stays_open(tmp_path):
    paths = [write_tar(tmp_path / f"{n}.tar", members([n % 12])) for n in range(40)]
    dataset = referenced(paths)
    before = len(os.listdir("/proc/self/fd"))
    images, files = dataset[:]["bmp"], [fsspec.open(v["path"]).open() for v in stored(dataset)]
    assert len(images) == len(files) == len(keys(dataset)) == 40
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_reference_of_version_1_still_opens(tmp_path, monkeypatch):
    """Never regenerate these strings: caches that hold their like are on users' disks."""
    monkeypatch.chdir(tmp_path)
    contents = [("a b.jpg", b"abc"), link("b.jpg", "a b.jpg")]
    path = write_tar(tmp_path / "d" / "a.tar", contents, tarfile.USTAR_FORMAT)
    os.utime(path, (1_700_000_000, 1_700_000_000))
    for reference in (
        "wdsref://v1/512+3/08977907720e688f/d%2Fa.tar/a%20b.jpg",
        "wdsref://v1/512+3L/08977907720e688f/d%2Fa.tar/b.jpg",
    ):
        assert content({"path": reference}) == b"abc"
    with pytest.raises(ShardError, match="Upgrade"):
        content({"path": "wdsref://v2/anything"})
