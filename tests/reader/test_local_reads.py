"""Ordinary reads of local shards: hops between headers, and members read straight into columns."""

import gzip
import io
import os
import random
import tarfile

import numpy as np
import pytest

from tests.index_support import link, values, write_index
from tests.support import npy_bytes, ours, tar_bytes, write_tar
from webdataset_builder import ShardError
from webdataset_builder._index.scan import list_members
from webdataset_builder._storage import local
from webdataset_builder._storage.local import LocalFile
from webdataset_builder._tar.scanner import Scanner

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
# Bytes that a guess at the next header could mistake for one.
DECOYS = [b"", b"ustar", tar_bytes({"inner.bin": bytes(30_000)})[:2048], bytes(9000)]


@pytest.fixture(autouse=True, params=["C", "Python"])
def reads(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(local, "reads", None)


def mixed_members(rng, count):
    for n in range(count):
        yield f"{n}.a", rng.choice(DECOYS) + rng.randbytes(rng.choice([0, 700, 15_000, 90_000]))
        yield f"{n}.txt", b"sample %d" % n
        if rng.random() < 0.7:
            yield f"{n}.b", rng.randbytes(rng.choice([40_000, 41_000])) + rng.choice(DECOYS)


@pytest.mark.parametrize("seed", range(24))
def test_hopping_finds_what_one_walk_over_all_bytes_finds(tmp_path, seed):
    rng = random.Random(seed)
    members = [*mixed_members(rng, 40), link("l.a", "3.a"), *mixed_members(rng, 10)]
    data = bytearray(tar_bytes(members, FORMATS[seed % 3]) * rng.choice([1, 2]))
    if seed % 4 == 1:
        del data[rng.randrange(len(data)) :]
    elif seed % 4 == 2:
        data[data.index(b"%d.txt" % rng.randrange(20, 40))] ^= 1
    (tmp_path / "a.tar").write_bytes(data)
    listing, hopped = list_members(LocalFile(str(tmp_path / "a.tar")))
    whole, data = Scanner(), np.frombuffer(data, np.uint8)
    expected = whole.feed(data)
    whole.finish(len(data), data[whole.position :])
    assert listing.members.names == expected.names
    assert listing.members.start.tolist() == expected.start.tolist()
    assert (str(hopped.damage), hopped.odd_gaps) == (str(whole.damage), whole.odd_gaps)


@pytest.mark.parametrize("way", ["preadv", "no preadv", "mmap"])
def test_ranges_are_gathered_in_any_order(tmp_path, monkeypatch, way):
    rng = np.random.default_rng(0)
    data = rng.bytes(1 << 20)
    (tmp_path / "a").write_bytes(data)
    if way == "no preadv":
        monkeypatch.delattr("os.preadv")
    file = LocalFile(str(tmp_path / "a"), way == "mmap")
    for count, largest in [(0, 1), (1, 999), (9, 99_999), (3000, 9), (3000, 999)]:
        starts, sizes = rng.integers(900_000, size=count), rng.integers(largest, size=count)
        expected = b"".join(data[at : at + size] for at, size in zip(starts, sizes, strict=True))
        assert file.gather(starts, sizes).tobytes() == expected


@pytest.mark.parametrize("columns", [None, ["b"], ["txt"], ["a", "txt"]])
def test_every_way_of_reading_gives_the_members(tmp_path, use_sizes, columns):
    use_sizes(part=1 << 19, smallest_part=1 << 19)
    members = dict(mixed_members(random.Random(0), 60))
    shard = write_tar(tmp_path / "a.tar", members)
    index = write_index(shard, path=tmp_path / "elsewhere" / "a.idx")
    fields = columns or ["a", "txt", "b"]
    expected = [
        {"__key__": str(n)} | {field: members.get(f"{n}.{field}") for field in fields}
        for n in range(60)
    ]
    common = {"streaming": True, "columns": columns, "decoders": {"txt": "bytes"}}
    for options in ({}, {"mmap": True}, {"index_files": index}, {"num_threads": 1}):
        assert values(ours(shard, **common, **options)) == expected


@pytest.mark.parametrize("kind", ["alike", "ragged", "odd bytes before", "beside gzip", "empty"])
def test_large_arrays_are_read_into_their_column(tmp_path, kind):
    lengths = {"ragged": [9000, 9001, 0] * 3, "empty": [0, 30_000] * 2}.get(kind, [9000] * 9)
    arrays = [np.arange(n, n + length, dtype="f4") for n, length in enumerate(lengths)]
    others = {
        "odd bytes before": {"a": bytes(9001)},
        "beside gzip": {"txt.gz": gzip.compress(b"x")},
    }
    members = [
        (f"{n}.{field}", data)
        for n, array in enumerate(arrays)
        for field, data in (others.get(kind, {}) | {"npy": npy_bytes(array)}).items()
    ]
    shard = write_tar(tmp_path / "a.tar", members)
    for options in ({}, {"filters": [("__key__", "!=", "1")]}, {"decoders": {"npy": "bytes"}}):
        for row in ours(shard, streaming=True, **options):
            found = np.load(io.BytesIO(row["npy"])) if "decoders" in options else row["npy"]
            np.testing.assert_array_equal(found, arrays[int(row["__key__"])], strict=True)


@pytest.mark.parametrize("size", [10, 50_000])
def test_a_shard_that_shrinks_while_it_is_read_is_an_error(tmp_path, use_sizes, size):
    use_sizes(first_part=1 << 16, part=1 << 16, smallest_part=1 << 16)
    shard = write_tar(tmp_path / "a.tar", {f"{n}.bin": bytes(size) for n in range(600)})
    rows = iter(ours(shard, streaming=True))
    next(rows)
    os.truncate(shard, 4096)
    with pytest.raises(ShardError, match=r"a\.tar.*changed while it was being read"):
        list(rows)
