"""The shard cache under real processes: sharing, kills, a frozen peer and a full disk."""

import multiprocessing
import os
import random
import resource
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import Fault
from tests.storage.cache_faults import FAULTS, run
from tests.storage.test_cache import SHARDS, SIZE, cache, held, shard, source_of  # noqa: F401
from tests.support import keys
from webdataset_builder._storage.cache import shards

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

FORK = multiprocessing.get_context("fork")


def start(work):
    """Gives the process, and a function that waits for its result."""
    results = FORK.Queue()
    process = FORK.Process(target=lambda: results.put(work()), daemon=True)
    process.start()
    return process, lambda: results.get(timeout=60)


def wait_for_bytes(cache, count):
    deadline = time.monotonic() + 30
    while held(cache) < count:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_jobs_that_want_the_same_shards_download_them_once(http, cache):
    urls = http.put(*SHARDS)
    expected, together = list(http.load(urls)), FORK.Barrier(4)
    http.server.forget()
    http.server.faults = lambda request: Fault(delay=0.1) if request.method == "GET" else None

    def job():
        together.wait()
        return list(http.load(urls, shard_cache=cache)) == expected

    assert all(result() for _, result in [start(job) for _ in range(4)])
    assert http.server.bytes_sent == 4 * SIZE


def test_ranks_share_the_limit(http, cache):
    urls, options = http.put(*SHARDS), {"shuffle": 9, "world_size": 3}
    expected = [list(http.load(urls, rank=rank, **options)) for rank in range(3)]
    options |= {"shard_cache": cache, "shard_cache_size": 2 * SIZE}
    jobs = [start(lambda r=rank: list(http.load(urls, rank=r, **options))) for rank in range(3)]
    assert [result() for _, result in jobs] == expected
    assert len(list(cache.glob("*/*/*/used"))) == 2


def test_workers_fill_it_and_read_it(hub, cache):
    from torch.utils.data import DataLoader

    stream = hub.load(hub.put(*SHARDS), shard_cache=cache, infer_samples=1)
    loader = DataLoader(stream, None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert len(set(first := keys(loader))) == 120
    assert keys(loader) == first
    assert hub.server.bytes_sent == 4 * SIZE


def test_a_forked_child_can_go_on_with_the_parents_pass(http, cache):
    urls = http.put(shard("a", 200))
    http.server.faults = lambda request: Fault(cut=1_000_000, delay=0.02)
    expected, rows = (
        list(http.load(urls)),
        iter(http.load(urls, shard_cache=cache, infer_samples=1)),
    )
    next(rows)
    _, result = start(lambda: list(rows) == expected[1:])
    assert list(rows) == expected[1:]
    assert result()


def test_a_killed_download_is_taken_up_where_it_stopped(http, cache, monkeypatch):
    monkeypatch.setattr(shards, "STALL", 600)  # Only its death may end the wait.
    (url,) = http.put(SHARDS[0])
    source_of(url, cache)
    http.server.script(Fault(), Fault(cut=8 << 16, stall=True))
    victim, _ = start(lambda: source_of(url, cache).read(0, None))
    wait_for_bytes(cache, 8 << 16)
    _, result = start(lambda: source_of(url, cache).read(0, None).tobytes())
    time.sleep(0.3)
    victim.kill()
    assert result() == SHARDS[0]
    assert http.server.bytes_sent == SIZE


def test_a_frozen_process_blocks_nobody(http, cache, monkeypatch):
    monkeypatch.setattr(shards, "STALL", 0.2)
    (url,) = http.put(SHARDS[0])
    http.server.script(Fault(), Fault(cut=8 << 16, stall=True))
    frozen, _ = start(lambda: source_of(url, cache).read(0, None))
    wait_for_bytes(cache, 8 << 16)
    os.kill(frozen.pid, signal.SIGSTOP)
    try:
        assert source_of(url, cache).read(0, None).tobytes() == SHARDS[0]
    finally:
        frozen.kill()


def test_a_reader_far_ahead_of_a_download_does_not_wait_for_it(http, cache):
    data = random.Random(0).randbytes(20 << 20)
    (url,) = http.put(data)
    http.server.script(Fault(), Fault(cut=1 << 16, stall=True))
    slow, _ = start(lambda: source_of(url, cache).read(0, None))
    wait_for_bytes(cache, 1 << 16)
    source_of(url, cache).open(19 << 20)
    http.server.wait_until(lambda: http.server.bytes_sent > 1 << 20)
    assert http.server.requests[-1].range == f"bytes={19 << 20}-{len(data) - 1}"
    slow.kill()


def test_threads_that_run_into_one_another(http, cache):
    (url,) = http.put(data := random.Random(0).randbytes(6_000_000))

    def read(start):
        return b"".join(source_of(url, cache).open(start)) == data[start:]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(read, range(0, len(data), 400_000)))
    assert held(cache) == len(data)


@pytest.mark.parametrize("fault", FAULTS)
def test_eight_processes_under_faults(http, cache, fault):
    outcome = run(http, cache, SHARDS, fault, seed=0)
    assert outcome.wrong_reads == 0
    assert outcome.peak <= outcome.limit
    assert outcome.faults or fault in ("none", "limit")
    if fault == "none":
        assert outcome.fetched == 4 * SIZE


def test_a_full_disk_turns_it_off_with_one_warning(http, cache):
    urls = http.put(*SHARDS)
    expected = list(http.load(urls))

    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, SIZE // 2))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            stream = http.load(urls, shard_cache=cache)
            is_right = list(stream) == list(stream) == expected
        return is_right, [str(each.message) for each in caught if each.category is UserWarning]

    is_right, (message,) = start(job)[1]()
    assert is_right
    assert str(cache) in message
    assert held(cache) == 0
