"""The shard cache in one process: what is downloaded, what is held, and what makes way."""

import gzip
import itertools
import json
import os
import random
import shutil
import tempfile
import threading
import time
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import webdataset_builder
from tests.servers import Fault
from tests.support import image_bytes, keys, ours, tar_bytes
from webdataset_builder import ShardError
from webdataset_builder._cli.main import main
from webdataset_builder._errors import TransferError
from webdataset_builder._storage.access import Access
from webdataset_builder._storage.cache.folder import BLOCK_SIZE, CacheFolder
from webdataset_builder._storage.identity import name_in_shard_cache_v1
from webdataset_builder._storage.source import Stat
from webdataset_builder._storage.storage import Storage


def shard(name, count=30, size=40_000, seed=0):
    chance = random.Random(f"{name} {seed}")
    return tar_bytes(
        member
        for number in range(count)
        for member in [
            (f"{name}{number:03d}.bin", chance.randbytes(size)),
            (f"{name}{number:03d}.cls", b"%d" % number),
        ]
    )


SHARDS = [shard(name) for name in "abcd"]
SIZE = len(SHARDS[0])


@pytest.fixture
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("shards")


def held(cache):
    """The bytes of shards in the folder, once this process's downloads have ended."""
    for thread in threading.enumerate():
        if thread.name == "webdataset_builder_background":
            thread.join(10)
    return sum(path.stat().st_size for path in cache.rglob("data"))


def downloaded(remote, dataset):
    remote.server.forget()
    assert list(dataset)
    return remote.server.bytes_sent


def age(cache, days):
    for path in cache.rglob("*"):
        os.utime(path, (time.time() - days * 86_400,) * 2)


def source_of(url, cache, limit=None):
    return Storage(Access(shard_cache=CacheFolder(cache, limit))).source(url)


ORDERS = {
    "plain": {},
    "shuffled": {"shuffle": 20},
    "ranked": {"shuffle": 20, "rank": 1, "world_size": 3},
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["tar", "gzip"])
@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_no_byte_is_fetched_twice_and_no_row_changes(http, cache, order, compress):
    shards = list(map(compress, SHARDS))
    urls = http.put(*shards)
    stream = http.load(urls, shard_cache=cache, **order)
    epochs = [stream.set_epoch(epoch) or list(stream) for epoch in range(3)]
    assert list(http.load(urls, shard_cache=cache, **order)) == epochs[0]
    assert http.server.bytes_sent == held(cache) == sum(map(len, shards))
    plain = http.load(urls, **order)
    assert [plain.set_epoch(epoch) or list(plain) for epoch in range(3)] == epochs


def test_every_kind_of_host(remote, cache):
    urls = remote.put(*SHARDS)
    rows = list(remote.load(urls, shard_cache=cache))
    assert held(cache) == 4 * SIZE
    remote.server.forget()
    assert list(remote.load(urls, shard_cache=cache)) == rows
    assert remote.server.bytes_sent < SIZE / 100  # S3 lists its folder, and sends a first byte.
    assert rows == list(remote.load(urls))


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_states_are_the_same_with_and_without_it(http, cache, order):
    urls = http.put(*SHARDS)
    rows, states = keys(http.load(urls, **order)), []
    for options in ({}, {"shard_cache": cache}, {"shard_cache": cache, "shard_cache_size": "1GB"}):
        stream = http.load(urls, **order, **options)
        passing = iter(stream)
        assert keys(islice(passing, 37)) == rows[:37]
        states.append(json.dumps(stream.state_dict()))
        list(passing)
        held(cache)
    assert len(set(states)) == 1
    for folder in (cache, cache / "empty"):
        stream = http.load(urls, shard_cache=folder, **order)
        stream.load_state_dict(json.loads(states[0]))
        assert keys(stream) == rows[37:]


def test_the_first_row_does_not_wait_for_the_shard(http, cache):
    urls = http.put(shard("a", 200))
    http.server.faults = lambda request: Fault(cut=2_000_000, stall=True)
    assert next(iter(http.load(urls, shard_cache=cache, infer_samples=1)))["__key__"] == "a000"
    assert http.server.bytes_sent <= 2_000_000


def test_the_ranges_of_an_indexed_shard_are_cached(http, cache):
    urls = http.put(data := shard("a", 20, 1_000_000))
    assert main(["index", str(http.server.folder / "org/repo/000.tar")]) == 0
    stream = http.load(urls, shard_cache=cache, columns=["cls"])
    assert [row["cls"] for row in stream] == list(range(20))
    assert http.server.bytes_sent < len(data) / 5
    first = http.server.bytes_sent
    assert downloaded(http, stream) == 0
    assert len(list(http.load(urls, shard_cache=cache))) == 20
    assert first + http.server.bytes_sent < len(data) + 20_000


def test_references_read_through_it(http, cache):
    urls = http.put(tar_bytes((f"{number}.png", image_bytes(number)) for number in range(9)))
    dataset = http.load(urls, streaming=False, media="reference", shard_cache=cache)
    assert downloaded(http, dataset) == 0
    plain = http.load(urls, streaming=False, media="reference")
    assert (plain.cache_files, plain._fingerprint) == (dataset.cache_files, dataset._fingerprint)
    assert downloaded(http, plain) > 0


def test_the_cache_of_a_repository_is_the_same_with_it(hub, cache):
    hub.put(SHARDS[0])
    (hub.front.folder / "org/repo/README.md").write_text(
        "---\nconfigs:\n- config_name: default\n  data_files: 000.tar\n---\n"
    )
    webdataset_builder.register()
    first, second = (
        datasets.load_dataset("org/repo", split="train", **options)
        for options in ({}, {"shard_cache": cache, "shard_cache_size": "1GB"})
    )
    assert first.cache_files == second.cache_files


def test_a_cache_build_keeps_no_second_copy(http, cache):
    assert len(http.load(http.put(*SHARDS), streaming=False, shard_cache=cache)) == 120
    assert held(cache) == 0


def test_the_command_line(http, cache):
    command = ["verify", *http.put(*SHARDS), "--shard-cache", str(cache)]
    assert main([*command, "--shard-cache-size", "1GB"]) == main(command) == 0
    assert http.server.bytes_sent == held(cache) == 4 * SIZE


def test_an_archive_in_parts(http, cache):
    for number, part in enumerate([SHARDS[0][:500_000], SHARDS[0][500_000:]]):
        (http.server.folder / f"a.tar.{number:02d}").write_bytes(part)
    stream = http.load(http.server.url("a.tar.{00..01}"), shard_cache=cache)
    assert len(list(stream)) == 30
    assert (downloaded(http, stream), held(cache)) == (0, SIZE)


def test_ranges_equal_slices(http, tmp_path_factory):
    (url,) = http.put(SHARDS[0])
    offsets = st.integers(0, SIZE + 9)

    @settings(max_examples=12)
    @given(st.lists(st.lists(st.tuples(offsets, st.none() | offsets), max_size=5), max_size=4))
    def check(calls):
        folder = tmp_path_factory.mktemp("shards")
        for ranges in calls:
            pieces = source_of(url, folder).read_ranges(ranges)
            assert list(map(bytes, pieces)) == [SHARDS[0][start:stop] for start, stop in ranges]

    check()


@pytest.mark.parametrize("fault", [Fault(cut=100_000), Fault(ignore_range=True)], ids=repr)
def test_faults_on_the_way(http, cache, pauses, fault):
    (url,) = http.put(SHARDS[0])
    http.server.faults = lambda request: fault
    assert b"".join(source_of(url, cache).open(500_000)) == SHARDS[0][500_000:]
    assert b"".join(source_of(url, cache).open()) == SHARDS[0]
    assert held(cache) == SIZE


def test_a_failing_host_is_no_failing_disk(http, cache, few_tries, recwarn):
    stream = http.load(http.put(*SHARDS), shard_cache=cache, infer_samples=1)
    http.server.faults = lambda request: Fault(503) if request.method == "GET" else None
    with pytest.raises(TransferError, match=r"\.tar.*503"):
        list(stream)
    assert not recwarn


def test_a_later_epoch_outlasts_its_host(http, cache, few_tries):
    stream = http.load(http.put(*SHARDS), shard_cache=cache)
    rows = list(stream)
    http.server.faults = lambda request: Fault(0)
    assert list(stream) == rows


def test_a_changed_shard_is_not_served_stale(remote, cache):
    urls = remote.put(SHARDS[0])
    list(remote.load(urls, shard_cache=cache))
    loaded_before = remote.load(urls, shard_cache=cache)
    remote.put(shard("a", seed=1))
    fresh = list(remote.load(urls))
    assert list(remote.load(urls, shard_cache=cache)) == fresh
    assert held(cache) == SIZE
    if urls[0].startswith("http"):  # There only the bytes can tell, and none came from the host.
        assert list(loaded_before) == fresh
    else:
        with pytest.raises(ShardError, match="changed"):
            list(loaded_before)


def test_cached_blocks_are_not_spliced_with_a_new_version(http, cache):
    (url,) = http.put(SHARDS[0])
    source_of(url, cache).read(0, 100)
    source = source_of(url, cache)
    assert bytes(source.read(0, 100)) == SHARDS[0][:100]
    http.put(shard("a", seed=1))
    with pytest.raises(ShardError, match="changed"):
        source.read(100, None)


@pytest.mark.parametrize("old_answers", [1, 99])
def test_bytes_are_cached_under_the_tag_that_came_with_them(http, cache, old_answers):
    url, _ = http.put(new := shard("a", seed=1), SHARDS[0])
    answer, left = http.server.answer, iter(range(old_answers))

    def lagging(request):
        is_old = request.method == "GET" and next(left, None) is not None
        return answer(request._replace(path="/org/repo/001.tar") if is_old else request)

    http.server.answer = lagging
    assert bytes(source_of(url, cache).read(0, None)) == (new if old_answers == 1 else SHARDS[0])
    http.server.answer = answer
    assert bytes(source_of(url, cache).read(0, None)) == new


def test_a_new_tag_for_the_same_bytes_does_not_stop_a_read(http, cache):
    (url,) = http.put(SHARDS[0])
    source = source_of(url, cache)
    first = bytes(source.read(0, 200_000))
    http.put(SHARDS[0])
    assert first + b"".join(source.open(200_000)) == SHARDS[0]


@pytest.mark.parametrize("period", [3, 10**6], ids=["mirrors", "moving"])
def test_tags_that_vary(http, cache, pauses, period):
    urls, numbers = http.put(*SHARDS[:2]), itertools.count()
    expected = list(http.load(urls))
    http.server.faults = lambda r: Fault(headers={"ETag": f'"{next(numbers) % period}"'})
    stream = http.load(urls, shard_cache=cache)
    assert list(stream) == list(stream) == expected
    assert held(cache) <= 2 * SIZE


def test_a_reader_outlasts_the_removal_of_its_entry(http, cache):
    (url,) = http.put(SHARDS[0])
    source_of(url, cache).read(0, None)
    pieces = iter(source_of(url, cache).open())
    first = next(pieces)
    shutil.rmtree(cache)
    assert first + b"".join(pieces) == SHARDS[0]
    assert http.server.bytes_sent == 2 * SIZE - len(first)


def test_addresses_differ_by_query_but_not_by_signature(http, cache):
    (url,) = http.put(SHARDS[0])
    for query in ("sp=train&X-Amz-Signature=s3cr3t", "sp=train&X-Amz-Signature=new", "sp=valid"):
        source_of(f"{url}?{query}", cache).read(0, None)
    assert http.server.bytes_sent == held(cache) == 2 * SIZE
    files = [path for path in cache.rglob("*") if path.is_file()]
    assert not [path for path in files if b"s3cr3t" in bytes(path) + path.read_bytes()]


def test_revisions_share_an_entry_only_if_their_bytes_are_equal(hub, cache):
    def read(revision):
        url = f"hf://datasets/org/repo@{revision}/000.tar"
        return bytes(source_of(url, cache).read(0, None))

    hub.put(SHARDS[0])
    assert read("first") == read("readme") == SHARDS[0]
    hub.put(SHARDS[1])
    assert read("second") == SHARDS[1]
    assert hub.server.bytes_sent == held(cache) == 2 * SIZE


def test_shards_on_another_file_system_are_copied(tmp_path, cache):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == cache.stat().st_dev:
        pytest.skip("needs a second file system")
    (beside := tmp_path / "a.tar").write_bytes(SHARDS[0])
    assert (len(list(ours(str(beside), streaming=True, shard_cache=cache))), held(cache)) == (30, 0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as mount:
        path = Path(mount, "a.tar")
        path.write_bytes(SHARDS[0])
        stream = ours(str(path), streaming=True, shard_cache=cache)
        rows, status = list(stream), path.stat()
        assert (rows, held(cache)) == (list(ours(str(path), streaming=True)), SIZE)
        # With its size and time restored, only a read of the original could see this edit.
        path.write_bytes(SHARDS[1])
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert list(stream) == rows
        os.utime(path)
        assert keys(stream)[0] == "b000"


@pytest.mark.parametrize("time", [None, "Thu, 01 Jan 2026 00:00:00 GMT"])
def test_an_etag_on_get_only_will_do(http, cache, time):
    headers = {"GET": {"Last-Modified": time}, "HEAD": {"Last-Modified": time, "ETag": None}}
    http.server.faults = lambda request: Fault(headers=headers[request.method])
    stream = http.load(http.put(*SHARDS), shard_cache=cache)
    list(stream)
    assert downloaded(http, stream) <= 4


def test_a_host_that_cannot_show_a_change_is_not_cached(http, cache):
    http.server.faults = lambda request: Fault(headers={"ETag": None})
    with pytest.warns(UserWarning, match="ETag") as caught:
        assert len(list(http.load(http.put(*SHARDS), shard_cache=cache))) == 120
    assert (len(caught), held(cache)) == (1, 0)


def test_with_room_for_half_later_epochs_download_half(http, cache):
    urls, options = http.put(*SHARDS), {"shard_cache": cache, "shard_cache_size": 2 * SIZE}
    stream = http.load(urls, **options)
    list(stream)
    assert [downloaded(http, stream) for _ in range(2)] == [2 * SIZE] * 2
    assert downloaded(http, http.load(urls[::-1], **options)) == held(cache) == 2 * SIZE


def test_only_shards_long_unused_make_way(http, cache):
    urls, options = http.put(*SHARDS), {"shard_cache": cache, "shard_cache_size": 2 * SIZE}
    list(http.load(urls[:2], **options))
    held(cache)
    foreign = [cache / "mine.tar", *(folder / "mine" for folder in cache.rglob("*/"))]
    for path in foreign:
        path.touch()
    age(cache, days=2)
    list(http.load(urls[0], **options))
    list(http.load(urls[2:], **options))
    assert held(cache) == 2 * SIZE
    assert [downloaded(http, http.load(url, **options)) for url in urls] == [0, SIZE, 0, SIZE]
    assert all(path.exists() for path in foreign)


def test_a_lower_limit_holds_at_once(http, cache):
    urls = http.put(*SHARDS)
    list(http.load(urls, shard_cache=cache))
    assert held(cache) == 4 * SIZE
    assert len(list(http.load(urls, shard_cache=cache, shard_cache_size=SIZE + 9))) == 120
    assert held(cache) == SIZE


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


DAMAGE = {
    "one byte": (lambda entry: overwrite(entry / "data", 700_000, b"?"), BLOCK_SIZE),
    "a hole": (lambda entry: overwrite(entry / "data", 0, bytes(BLOCK_SIZE + 9)), 2 * BLOCK_SIZE),
    "cut short": (lambda entry: os.truncate(entry / "data", BLOCK_SIZE + 9), SIZE - BLOCK_SIZE),
    "no data": (lambda entry: (entry / "data").unlink(), SIZE),
    "a checksum": (lambda entry: overwrite(entry / "checksums", 8, b"????"), BLOCK_SIZE),
    "no checksums": (lambda entry: (entry / "checksums").unlink(), SIZE),
}


@pytest.mark.parametrize(("damage", "cost"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_blocks_are_fetched_again_and_no_others(http, cache, recwarn, damage, cost):
    stream = http.load(http.put(SHARDS[0]), shard_cache=cache, on_error="skip")
    rows = list(stream)
    held(cache)
    damage(next(cache.rglob("data")).parent)
    http.server.forget()
    assert list(stream) == list(stream) == rows
    assert http.server.bytes_sent == cost
    assert not recwarn


def test_a_new_entry_looks_at_no_more_of_a_full_folder_than_of_a_small_one(
    tmp_path_factory, monkeypatch
):
    def admit(folder, name):
        url = f"https://host/{name}.tar"
        return folder.admit(folder.entry(url, Stat(10, "tag")), url)

    def looks(count):
        folder, seen = CacheFolder(tmp_path_factory.mktemp("shards"), 10 * count), []
        assert all(admit(folder, number) for number in range(count))
        assert not admit(folder, "the first without room makes the queue")
        with monkeypatch.context() as patch:
            for name in ("stat", "listdir", "scandir"):
                call = getattr(os, name)
                patch.setattr(os, name, lambda *a, call=call, **k: seen.append(a) or call(*a, **k))
            assert not admit(folder, "refused")
            refusal = len(seen)
            age(folder.path, days=2)
            del seen[refusal:]
            assert admit(folder, "in place of the oldest")
        return refusal, len(seen)

    assert looks(200) == looks(5)


def test_a_folder_that_cannot_be_made_gives_one_warning(http, cache):
    (cache / "file").touch()
    with pytest.warns(UserWarning, match="shard cache") as caught:
        assert len(list(http.load(http.put(*SHARDS), shard_cache=cache / "file"))) == 120
    assert len(caught) == 1


def test_the_layout_of_version_2(cache):
    """Folders on users' disks have these names, so a change here needs a new version."""
    folder, url = CacheFolder(cache, None), "https://host/a.tar"
    entry = folder.entry(url, Stat(9, '"tag"'))
    assert folder.admit(entry, url)
    entry.write(0, np.frombuffer(b"123456789", np.uint8))
    path = cache / "webdataset-shards-v2/6ac7ab22269d0311d10b3efef9c538b9/d4d85bff85965272-9"
    assert (path / "data").read_bytes() == b"123456789"
    assert (path / "checksums").read_bytes() == (0xCBF43926).to_bytes(4, "little")


def as_version_1(cache, url, **files):
    name = name_in_shard_cache_v1(url, Storage(Access()).source(url).stat())
    (entry := cache / "webdataset-shards-v1" / name).mkdir(parents=True)
    for file, data in {"used": b"", **files}.items():
        (entry / file).write_bytes(data)


HOLE = SHARDS[0][:4096] + bytes(4096) + SHARDS[0][8192:]
VERSION_1 = {
    "whole": ({"whole": SHARDS[0]}, 0),
    "with a hole": ({"whole": HOLE}, BLOCK_SIZE),
    "cut short": ({"whole": SHARDS[0][: 2 * BLOCK_SIZE - 9]}, SIZE - BLOCK_SIZE),
    "partial": ({"partial": HOLE, "blocks": b"\1\1\0\1"}, SIZE - 2 * BLOCK_SIZE),
}


@pytest.mark.parametrize(("files", "cost"), VERSION_1.values(), ids=VERSION_1)
def test_an_entry_of_version_1_is_taken_over(http, cache, files, cost):
    (url,) = http.put(SHARDS[0])
    as_version_1(cache, url, **files)
    assert bytes(source_of(url, cache, SIZE).read(0, None)) == SHARDS[0]
    assert (http.server.bytes_sent, held(cache)) == (cost, SIZE)
    assert not list(cache.glob("webdataset-shards-v1/*"))


def test_entries_of_version_1_count_and_make_way(http, cache):
    urls = http.put(*SHARDS[:2])
    as_version_1(cache, urls[0], whole=SHARDS[0])
    source_of(urls[1], cache, SIZE).read(0, None)
    assert held(cache) == 0
    age(cache, days=2)
    source_of(urls[1], cache, SIZE).read(0, None)
    assert (held(cache), list(cache.rglob("whole"))) == (SIZE, [])


@pytest.mark.parametrize(
    "options",
    [{"shard_cache": 5}, {"shard_cache": "s3://bucket"}, {"shard_cache_size": "1GB"}]
    + [{"shard_cache": "folder", "shard_cache_size": size} for size in ("big", 0, True)],
    ids=repr,
)
def test_bad_options(http, options):
    with pytest.raises(ValueError, match="shard_cache"):
        http.load(http.put(SHARDS[0]), **options)
