"""The shard cache in one process: what is downloaded, what is kept, and what makes way."""

import gzip
import json
import os
import random
import time
from contextlib import suppress
from itertools import islice

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import webdataset_builder
from tests.servers import Fault
from tests.support import image_bytes, keys, tar_bytes
from webdataset_builder import ShardError
from webdataset_builder._cli.main import main
from webdataset_builder._errors import TransferError
from webdataset_builder._storage.access import Access
from webdataset_builder._storage.cache_folder import CacheFolder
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


def kept(cache):
    """The bytes in the folder, once the downloads have let go of it."""
    deadline = time.monotonic() + 10
    while list(cache.rglob("blocks")) and time.monotonic() < deadline:
        time.sleep(0.01)
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def downloaded(remote, dataset):
    remote.server.forget()
    assert list(dataset)
    return remote.server.bytes_sent


def age(cache, days):
    for path in cache.rglob("*"):
        os.utime(path, (time.time() - days * 86_400,) * 2)


def source_of(url, cache):
    return Storage(Access(shard_cache=CacheFolder(cache, None))).source(url)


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
    assert http.server.bytes_sent == kept(cache) == sum(map(len, shards))
    plain = http.load(urls, **order)
    assert [plain.set_epoch(epoch) or list(plain) for epoch in range(3)] == epochs


def test_every_kind_of_host(remote, cache):
    urls = remote.put(*SHARDS)
    rows = list(remote.load(urls, shard_cache=cache))
    assert kept(cache) == 4 * SIZE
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
        kept(cache)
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


def test_the_ranges_of_an_indexed_shard_are_kept(http, cache):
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
    assert kept(cache) == 0


def test_the_command_line(http, cache):
    command = ["verify", *http.put(*SHARDS), "--shard-cache", str(cache)]
    assert main([*command, "--shard-cache-size", "1GB"]) == main(command) == 0
    assert http.server.bytes_sent == kept(cache) == 4 * SIZE


def test_an_archive_in_parts(http, cache):
    for number, part in enumerate([SHARDS[0][:500_000], SHARDS[0][500_000:]]):
        (http.server.folder / f"a.tar.{number:02d}").write_bytes(part)
    stream = http.load(http.server.url("a.tar.{00..01}"), shard_cache=cache)
    assert len(list(stream)) == 30
    assert (downloaded(http, stream), kept(cache)) == (0, SIZE)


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
    assert kept(cache) == SIZE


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
    assert kept(cache) == SIZE
    with suppress(ShardError):  # Where tags are steady, a loaded dataset holds to its version.
        assert list(loaded_before) == fresh


def test_kept_blocks_are_not_spliced_with_a_new_version(http, cache):
    (url,) = http.put(SHARDS[0])
    source_of(url, cache).read(0, 100)
    source = source_of(url, cache)
    http.put(shard("a", seed=1))
    with pytest.raises(ShardError, match="changed"):
        source.read(0, None)


def test_a_shard_in_use_outlasts_its_removal(http, cache):
    urls = http.put(shard("a", 400))
    rows = list(http.load(urls, shard_cache=cache))
    kept(cache)
    passing = iter(http.load(urls, shard_cache=cache))
    next(passing)
    list(http.load(http.put(SHARDS[1]), shard_cache=cache))
    assert kept(cache) == SIZE
    assert list(passing) == rows[1:]


def test_addresses_differ_by_query_but_not_by_signature(http, cache):
    (url,) = http.put(SHARDS[0])
    for query in ("id=1&X-Amz-Signature=s3cr3t", "id=1&sig=other", "id=2"):
        source_of(f"{url}?{query}", cache).read(0, None)
    assert http.server.bytes_sent == kept(cache) == 2 * SIZE
    assert "s3cr3t" not in str(list(cache.rglob("*")))


def test_an_etag_on_get_only_will_do(http, cache):
    http.server.faults = lambda r: Fault(headers={"ETag": None}) if r.method == "HEAD" else None
    stream = http.load(http.put(*SHARDS), shard_cache=cache)
    list(stream)
    assert downloaded(http, stream) <= 4


def test_a_host_that_cannot_show_a_change_is_not_cached(http, cache):
    http.server.faults = lambda request: Fault(headers={"ETag": None})
    with pytest.warns(UserWarning, match="ETag") as caught:
        assert len(list(http.load(http.put(*SHARDS), shard_cache=cache))) == 120
    assert (len(caught), kept(cache)) == (1, 0)


def test_with_room_for_half_later_epochs_download_half(http, cache):
    urls, options = http.put(*SHARDS), {"shard_cache": cache, "shard_cache_size": 2 * SIZE}
    stream = http.load(urls, **options)
    list(stream)
    assert [downloaded(http, stream) for _ in range(2)] == [2 * SIZE] * 2
    assert downloaded(http, http.load(urls[::-1], **options)) == kept(cache) == 2 * SIZE


def test_only_shards_long_unused_make_way(http, cache):
    urls, options = http.put(*SHARDS), {"shard_cache": cache, "shard_cache_size": 2 * SIZE}
    list(http.load(urls[:2], **options))
    kept(cache)
    foreign = [cache / "mine.tar", *(folder / "mine" for folder in cache.rglob("*/"))]
    for path in foreign:
        path.touch()
    age(cache, days=2)
    list(http.load(urls[0], **options))
    list(http.load(urls[2:], **options))
    assert kept(cache) == 2 * SIZE
    assert [downloaded(http, http.load(url, **options)) for url in urls] == [0, SIZE, 0, SIZE]
    assert all(path.exists() for path in foreign)


def test_a_lower_limit_holds_at_once(http, cache):
    urls = http.put(*SHARDS)
    list(http.load(urls, shard_cache=cache))
    assert kept(cache) == 4 * SIZE
    assert len(list(http.load(urls, shard_cache=cache, shard_cache_size=SIZE + 9))) == 120
    assert kept(cache) == SIZE


def test_a_file_that_was_cut_short_is_fetched_again(http, cache):
    urls = http.put(SHARDS[0])
    rows = list(http.load(urls, shard_cache=cache))
    kept(cache)
    os.truncate(*cache.rglob("whole"), 5000)
    assert list(http.load(urls, shard_cache=cache)) == rows
    assert kept(cache) == SIZE


def test_a_partial_file_from_before_a_restart_is_not_trusted(http, cache):
    (url,) = http.put(SHARDS[0])
    source_of(url, cache).read(0, 100)
    next(cache.rglob("partial")).write_bytes(bytes(1 << 16))
    age(cache, days=9000)
    assert source_of(url, cache).read(0, None).tobytes() == SHARDS[0]


def test_a_folder_that_cannot_be_made_gives_one_warning(http, cache):
    (cache / "file").touch()
    with pytest.warns(UserWarning, match="shard cache") as caught:
        assert len(list(http.load(http.put(*SHARDS), shard_cache=cache / "file"))) == 120
    assert len(caught) == 1


def test_the_layout_of_version_1(cache):
    """Folders on users' disks have these names, so a change here needs a new version."""
    url = "https://host/a.tar"
    entry = CacheFolder(cache, None).entry(url, Stat(10240, '"tag"'))
    name = "6ac7ab22269d0311d10b3efef9c538b9-d4d85bff85965272-10240"
    assert entry == cache / "webdataset-shards-v1" / name


@pytest.mark.parametrize(
    "options",
    [{"shard_cache": 5}, {"shard_cache": "s3://bucket"}, {"shard_cache_size": "1GB"}]
    + [{"shard_cache": "folder", "shard_cache_size": size} for size in ("big", 0, True)],
    ids=repr,
)
def test_bad_options(http, options):
    with pytest.raises(ValueError, match="shard_cache"):
        http.load(http.put(SHARDS[0]), **options)
