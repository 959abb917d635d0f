"""A break, a fork or an exit leaves no thread or socket behind, and never hangs."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

import pytest

from tests.servers import Fault
from tests.support import keys, tar_bytes
from webdataset_builder._storage.access import Access
from webdataset_builder._storage.cache.folder import CacheFolder
from webdataset_builder._storage.remote.transport import SILENCE_IN_BODY
from webdataset_builder._storage.storage import Storage
from webdataset_builder._threads import Pool, Stopped

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

SHARDS = [
    tar_bytes((f"{shard}{number:02d}.bin", bytes(1 << 16)) for number in range(12))
    for shard in "abc"
]
KEYS = [f"{shard}{number:02d}" for shard in "abc" for number in range(12)]
# Enough for the first rows. The connection then stays open until the client closes it.
HELD = Fault(cut=500_000, stall=True)


def client_threads():
    """fsspec keeps one event loop per process, which has a thread and a pool of helpers."""
    names = (thread.name for thread in threading.enumerate())
    return sorted(
        name for name in names if not name.startswith(("Thread-", "fsspecIO", "asyncio_"))
    )


@pytest.mark.parametrize("source", ["http", "s3", "gcs", "azure"])
def test_a_break_leaves_nothing(request, source):
    remote = request.getfixturevalue(source)
    before, others = client_threads(), set(remote.server.connections)
    stream = remote.load(remote.put(*SHARDS), infer_samples=1)
    remote.server.forget()
    remote.server.faults = lambda request: HELD
    for _ in stream:
        remote.server.wait_until(lambda: len(remote.server.requests) == 3)
        break
    remote.server.wait_until(lambda: remote.server.connections <= others)
    assert client_threads() == before


WAITS = {"silence": Fault(cut=9, stall=True), "pause": Fault(503, {"Retry-After": "600"})}


@pytest.mark.parametrize("fault", WAITS.values(), ids=WAITS)
@pytest.mark.parametrize("way", ["direct", "shard cache", "download"])
def test_leaving_a_pool_ends_its_waits_for_a_host(http, tmp_path, way, fault):
    (url,) = http.put(SHARDS[0])
    http.server.faults = lambda request: fault if request.method == "GET" else None
    cache = CacheFolder(tmp_path / "cache", None) if way == "shard cache" else None
    storage = Storage(Access(shard_cache=cache))

    def read():
        if way == "download":
            storage.download(url, tmp_path / "copy", force=False)
        return storage.source(url).read(0, None)

    with Pool(2) as pool:
        tasks = [pool.submit(read) for _ in range(2)]
        http.server.wait_until(lambda: any(r.method == "GET" for r in http.server.requests))
        left = time.monotonic()
    assert time.monotonic() - left < SILENCE_IN_BODY / 2
    assert all(task.cancelled() or isinstance(task.exception(), Stopped) for task in tasks)
    assert not (tmp_path / "copy").exists()


def test_a_forked_child_can_go_on_with_the_parents_pass(remote):
    stream = remote.load(remote.put(*SHARDS), infer_samples=1)
    remote.server.script(HELD)
    rows = iter(stream)
    next(rows)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(keys(rows)), daemon=True)
    child.start()
    assert results.get(timeout=60) == KEYS[1:]
    child.join()


def test_forked_workers_leave_the_parents_pass_alone(remote, pauses):
    from torch.utils.data import DataLoader

    stream = remote.load(remote.put(*SHARDS), infer_samples=1)
    rows = iter(stream)
    next(rows)
    loader = DataLoader(stream, None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert sorted(keys(loader)) == KEYS
    assert keys(rows) == KEYS[1:]
    assert keys(stream) == KEYS
    assert not pauses


def test_a_spawned_worker_has_the_endpoint_and_the_token(hub):
    from torch.utils.data import DataLoader

    hub.front.token = "hf_mine"
    stream = hub.load(hub.put(*SHARDS), token="hf_mine")
    assert keys(DataLoader(stream, None, num_workers=1, multiprocessing_context="spawn")) == KEYS


def test_an_exit_amid_passes_is_quiet(http, s3):
    sources = [(remote.put(*SHARDS), remote.options) for remote in (http, s3)]
    http.server.faults = s3.server.faults = lambda request: HELD
    program = f"""
import webdataset_builder
passes = [
    iter(webdataset_builder.load(urls, split="train", streaming=True, infer_samples=1, **options))
    for urls, options in {sources!r}
]
print(*(next(rows)["__key__"] for rows in passes))
"""
    environment = {**os.environ, "USE_TORCH": "0", "USE_JAX": "0"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=90
    )
    assert not done.stderr, done.stderr
    assert (done.returncode, done.stdout) == (0, "a00 a00\n")
