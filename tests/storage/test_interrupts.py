"""Ctrl-C ends any load, with its process. None of these loads would end for ten minutes."""

import bz2
import multiprocessing
import os
import signal
import sys
import tarfile
import time

import pytest

from tests.servers import Fault
from tests.support import ours, tar_bytes, text_members

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

FORK = multiprocessing.get_context("fork")
INTERRUPTED = 130
# It leaves room for a busy machine, and is half of the silence after which a download tries again.
PATIENCE = 5

LOADS = {
    "counting": {"streaming": True, "shuffle": 10},
    "filtering": {"streaming": True, "shuffle": 10, "filters": [("cls", ">", 0)]},
    "streaming": {"streaming": True},
    "through the shard cache": {"streaming": True, "shard_cache": "shards"},
    "cached": {"streaming": False},
}


def seconds_to_end(load, wait_until_busy):
    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            list(load())
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)

    (process := FORK.Process(target=run, daemon=True)).start()
    try:
        wait_until_busy()
        start = time.monotonic()
        os.kill(process.pid, signal.SIGINT)
        process.join(PATIENCE)
        assert process.exitcode == INTERRUPTED
        return time.monotonic() - start
    finally:
        process.kill()


@pytest.fixture(params=LOADS.values(), ids=LOADS)
def options(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"columns": ["cls"], "infer_samples": 1, **request.param}


@pytest.mark.parametrize("host", ["http", "hub"])
def test_while_a_host_is_silent(request, host, options, record_property):
    remote = request.getfixturevalue(host)
    urls = remote.put(*[tar_bytes(text_members(9))] * 16)  # `datasets` uses threads for so many.

    def is_held(request):
        return request.method == "GET" and request.path.endswith(("1.tar", "2.tar", "3.tar"))

    def wait():
        remote.server.wait_until(lambda: any(map(is_held, remote.server.requests)))
        time.sleep(0.1)

    remote.server.faults = lambda request: Fault(cut=0, stall=True) if is_held(request) else None
    record_property("seconds", seconds_to_end(lambda: remote.load(urls, **options), wait))


def test_while_shards_are_decompressed(tmp_path, options, record_property):
    header = tarfile.TarInfo("b.bin")
    header.size = 1 << 22
    member = bz2.compress(header.tobuf() + bytes(header.size))
    first = bz2.compress(tar_bytes(text_members(1)))
    paths = [tmp_path / f"{number}.tar.bz2" for number in range(3)]
    for path, data in zip(paths, [first, *[member * 40_000] * 2], strict=True):
        path.write_bytes(data)
    is_loading = FORK.Event()

    def load():
        is_loading.set()
        return ours(list(map(str, paths)), **options)

    record_property("seconds", seconds_to_end(load, lambda: is_loading.wait(30) and time.sleep(1)))
