"""The files that a release stored are found and used today, and give the same rows."""

import json
import os
import shutil
import zlib
from pathlib import Path

import datasets
import fsspec
import pytest

import webdataset_builder
from tests.released import programs
from tests.released.programs import CACHES, INDEXES, SHARD_CACHES, VERDICTS, brief, contents
from tests.released.site import SHARDS, each_stored, record, serving
from webdataset_builder import ShardError

REFERENCES = [case for case in each_stored("caches") if "references" in case[1]]
EXPORTS = [case for case in each_stored("saved") if case[1] != "skipping"]
# What a release stored for these may hold other samples than count today, so it is made anew:
# it required fields that only late samples have, and looked for a row in one side file only.
SUPERSEDED_CACHES = ("missing", "join")
SUPERSEDED_VERDICTS = ("join", "filter on a join")


def versions(paths):
    """They change if a file is written again, even with the same bytes."""
    return {(path, path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


@pytest.mark.parametrize(("release", "name"), each_stored("caches"))
def test_a_cache_is_reused(restore, release, name):
    folder, (host, program) = restore(release, f"caches/{name}"), CACHES[name]
    stored = versions(folder.rglob("*.arrow"))
    with serving(host):
        dataset = program(folder)
        used = versions(Path(file["filename"]) for file in dataset.cache_files)
        assert used and (used <= stored) == (name not in SUPERSEDED_CACHES)
        assert contents(dataset) == record(release)["caches"][name]


@pytest.mark.parametrize(("release", "name"), REFERENCES)
def test_a_reference_opens_with_fsspec_until_its_shard_changes(restore, release, name):
    folder, (host, program) = restore(release, f"caches/{name}"), CACHES[name]
    [cache] = folder.rglob("webdataset-train.arrow")
    references = datasets.Dataset.from_file(str(cache)).data["png"].to_pylist()
    images = programs.load(programs.MEDIA).data["png"].to_pylist()
    shard = SHARDS / ("org/repo" if host == "hub" else "") / "media-0.tar"
    data, status = shard.read_bytes(), shard.stat()
    with serving(host):
        dataset = program(folder)  # The load tells this process how to reach the host.
        for reference, image in zip(references, images, strict=True):
            with fsspec.open(reference["path"]) as file:
                assert file.read() == image["bytes"]
        try:
            shard.write_bytes(data.replace(images[0]["bytes"], images[0]["bytes"][::-1]))
            with pytest.raises(ShardError, match="changed"):
                dataset[0]
        finally:
            shard.write_bytes(data)
            os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(("release", "name"), each_stored("indexes"))
def test_kept_indexes_count_the_samples(restore, release, name):
    (host, program), rows = INDEXES[name], record(release)["indexes"][name]
    with serving(host):
        stream = program(folder := restore(release, f"indexes/{name}"))
        assert (len(stream), sorted(map(brief, stream))) == (len(rows), rows)

        # Only a load that reads the stored files can be misled by them.
        shutil.rmtree(folder)
        restore(release, f"indexes/{name}")
        shortest, *others = sorted(folder.rglob("*.arrow"), key=os.path.getsize)
        for path in others:
            shutil.copy(shortest, path)
        assert len(program(folder)) < len(rows)


@pytest.mark.parametrize(("release", "name"), each_stored("verdicts"))
def test_kept_verdicts_choose_the_samples(restore, release, name):
    (host, program), rows = VERDICTS[name], record(release)["verdicts"][name]
    with serving(host):
        stream = program(folder := restore(release, f"verdicts/{name}"))
        assert (len(stream), sorted(map(brief, stream))) == (len(rows), rows)

        # Only a load that reads the stored files can be misled by them.
        shutil.rmtree(folder)
        for path in restore(release, f"verdicts/{name}").rglob("*.json.z"):
            verdict = json.loads(zlib.decompress(path.read_bytes()))
            verdict["kept"] = "f" * len(verdict["kept"])
            path.write_bytes(zlib.compress(json.dumps(verdict).encode()))
        assert len(rows) < 152
        assert len(program(folder)) == (len(rows) if name in SUPERSEDED_VERDICTS else 152)


@pytest.mark.parametrize(("release", "name"), each_stored("shard caches"))
def test_whole_shards_are_read_from_the_shard_cache(restore, release, name):
    folder, (pattern, host) = restore(release, f"shard caches/{name}"), SHARD_CACHES[name]
    size = sum(map(os.path.getsize, folder.rglob("whole")))
    with serving(host) as server:
        rows = list(map(brief, programs.through_shard_cache(pattern, host, folder)))
    assert rows == record(release)["shard caches"][name]
    assert server.bytes_sent < size / 10


@pytest.mark.parametrize(("release", "name"), each_stored("partial shard caches"))
def test_the_holes_of_unfinished_shards_are_not_read_as_data(restore, release, name):
    folder = restore(release, f"partial shard caches/{name}")
    with serving("http"):
        rows = list(map(brief, programs.through_shard_cache("indexed/{0..4}.tar", "http", folder)))
    assert rows == record(release)["partial shard caches"][name]


@pytest.mark.parametrize(("release", "name"), each_stored("saved"))
def test_a_saved_dataset_is_known_as_ours(restore, release, name):
    webdataset_builder.register()
    dataset = datasets.load_from_disk(restore(release, f"saved/{name}") / "saved")
    assert isinstance(dataset.features["png"], webdataset_builder.Image)
    assert contents(dataset) == record(release)["saved"][name]


@pytest.mark.parametrize(("release", "name"), EXPORTS)
def test_a_parquet_export_opens(restore, release, name, streaming):
    webdataset_builder.register()
    files = str(restore(release, f"saved/{name}") / "saved.parquet")
    dataset = datasets.load_dataset("parquet", data_files=files, split="train", streaming=streaming)
    assert contents(dataset) == record(release)["saved"][name]


@pytest.mark.parametrize(("release", "name"), each_stored("written"))
def test_a_written_folder_opens(restore, release, name):
    folder = restore(release, f"written/{name}")
    assert programs.splits_of(folder) == record(release)["written"][name]
