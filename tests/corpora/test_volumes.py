"""Archives that were cut into several files."""

import gzip
import os
import tarfile
from itertools import islice

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import webdataset_builder
from tests.corpora.layouts import cut
from tests.servers import Fault, serve, serve_hub
from tests.support import image_bytes, keys, ours, tar_bytes, text_members, write_tar
from webdataset_builder import ShardError
from webdataset_builder._files.finding import shards_among
from webdataset_builder._storage.access import Access
from webdataset_builder._storage.storage import Storage
from webdataset_builder._storage.volumes import volumes_of

TAR = tar_bytes(text_members(10), tarfile.USTAR_FORMAT)
KEYS = [f"{number:06d}" for number in range(10)]
LETTERS = [first + second for first in "abcdefgh" for second in "abcdefghijklmnopqrstuvwxyz"]
DIGITS = [f"{number:02d}" for number in range(99)]


def plain(folder):
    """The cuts fall on headers."""
    return cut(folder / "x.tar.part", TAR, 10_240, LETTERS)


def compressed(folder):
    data = gzip.compress(TAR)
    return cut(folder / "x.tar.gz.", data, len(data) // 3 + 1, DIGITS)


@pytest.mark.parametrize(
    ("stem", "counters", "size", "joined"),
    [
        ("x.tar.part-", LETTERS, 15_000, "x.tar.part-{aa..ac}"),
        ("x.tar.", ["001", "002", "003"], 15_000, "x.tar.{001..003}"),
        ("x.tar.part", list(map(str, range(1, 12))), 4000, "x.tar.part{1..11}"),
        ("x.tar.", LETTERS, 220, "x.tar.{aa..he}"),
    ],
)
def test_volumes_are_joined_in_order(tmp_path, stem, counters, size, joined):
    files = cut(tmp_path / stem, TAR, size, counters)
    others = [f"{tmp_path}/a.tar.gz", f"{tmp_path}/z.tar.zst"]
    shards = shards_among(sorted(files + others), Storage(Access()))
    assert shards == [others[0], f"{tmp_path}/{joined}", others[1]]
    assert volumes_of(shards[1]) == files


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 60), st.none() | st.integers(0, 60)), max_size=4))
def test_any_range_reads_as_in_the_uncut_file(tmp_path, ranges):
    data = bytes(range(50))
    cut(tmp_path / "x.tar.", data, 7, DIGITS)
    source = Storage(Access()).source(f"{tmp_path}/x.tar.{{00..07}}")
    expected = [data[start:stop] for start, stop in ranges]
    assert [source.read(*each).tobytes() for each in ranges] == expected
    assert [content.tobytes() for content in source.read_ranges(ranges)] == expected
    assert [b"".join(source.open(start)) for start, _ in ranges] == [data[a:] for a, _ in ranges]


@pytest.mark.parametrize("make", [plain, compressed])
@pytest.mark.parametrize("is_remote", [False, True])
def test_they_read_and_resume_as_one_shard(tmp_path, make, is_remote):
    with serve(tmp_path) as server:
        files = make(tmp_path)
        if is_remote:
            files = [server.url(f"{os.path.basename(f)}?sig={n}") for n, f in enumerate(files)]
        assert keys(ours(files)) == KEYS
        stream = ours(files, streaming=True)
        first, state = keys(islice(stream, 6)), stream.state_dict()
        resumed = ours(files, streaming=True)
        resumed.load_state_dict(state)
        assert (stream.num_shards, first + keys(resumed)) == (1, KEYS)
    shards = [request for request in server.requests if ".tar." in request.path]
    assert len({(request.path, request.query) for request in shards}) == len(files) * is_remote


def test_on_the_hub(tmp_path, streaming):
    compressed(tmp_path / "org" / "repo")
    webdataset_builder.register()
    with serve_hub(tmp_path):
        assert keys(datasets.load_dataset("org/repo", split="train", streaming=streaming)) == KEYS


@pytest.mark.parametrize("is_remote", [False, True])
def test_references_reach_across_cuts(tmp_path, is_remote):
    images = {f"{number}.png": image_bytes(number, (32, 32)) for number in range(3)}
    cut(tmp_path / "x.tar.", tar_bytes(images), 7000, DIGITS)
    with serve(tmp_path) as server:
        server.faults = lambda request: None if request.query == "signed" else Fault(status=403)
        pattern = server.url("x.tar.{00..02}?signed") if is_remote else f"{tmp_path}/x.tar.*"
        rows = ours(pattern, media="reference")
        assert [row["png"] for row in rows] == list(ours(pattern)["png"])


def test_a_rows_url_loads_its_shard(tmp_path):
    url = next(iter(ours(plain(tmp_path), streaming=True)))["__url__"]
    assert url == f"{tmp_path}/x.tar.part{{aa..ad}}"
    assert keys(ours(url, streaming=True)) == KEYS


@pytest.mark.parametrize(
    ("make", "lost"), [(plain, 0), (plain, 1), (compressed, 0), (compressed, 2)]
)
def test_a_missing_volume_is_named(tmp_path, make, lost):
    files = make(tmp_path)
    with pytest.raises(ShardError, match=f"'{os.path.basename(files.pop(lost))}'"):
        list(ours(files, streaming=True))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_whole_shards_with_such_names_stay_apart(tmp_path, pack):
    files = [tmp_path / f"x.tar.{number}" for number in (0, 1, 5)]
    for file in files:
        file.write_bytes(pack(TAR))
    files = list(map(str, files))
    assert shards_among(files, Storage(Access())) == files


def test_a_cut_at_a_compressed_member_does_not_pass_for_a_whole_shard(tmp_path):
    write_tar(tmp_path / "whole", {"a.txt.gz": gzip.compress(b"text")}, tarfile.USTAR_FORMAT)
    files = cut(tmp_path / "x.tar.", (tmp_path / "whole").read_bytes(), 512, DIGITS)
    assert [row["txt.gz"] for row in ours(files, streaming=True)] == ["text"]
