"""Eight processes read through one shard cache while something goes wrong with it.

The tests run each fault once, on small shards. For figures: python -m tests.storage.cache_faults
"""

import multiprocessing
import os
import random
import resource
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from tests.servers import Fault, serve
from tests.storage.conftest import Remote
from webdataset_builder._storage.access import Access
from webdataset_builder._storage.cache.folder import CacheFolder, Entry
from webdataset_builder._storage.storage import Storage

FAULTS = ["none", "limit", "kills", "eviction", "damage", "full disk"]
FORK = multiprocessing.get_context("fork")
PROCESSES, EPOCHS = 8, 2


class Outcome(NamedTuple):
    faults: int
    wrong_reads: int
    fetched: int
    peak: int
    """The most bytes of shards that were seen in the folder."""
    limit: int


def run(http, cache, shards, fault, seed):
    urls, chance, size = http.put(*shards), random.Random(seed), len(shards[0])
    limit = size * len(shards) // (2 if fault == "limit" else 1)
    Storage(Access()).source(urls[0]).stat()  # The processes inherit the imports that this makes.
    http.server.faults = lambda request: Fault(delay=0.02) if request.method == "GET" else None
    http.server.forget()
    # Each process has a slot of its own, since a killed one would leave a shared lock held.
    right_reads, full_disks = (FORK.RawArray("i", PROCESSES) for _ in range(2))

    def job(number):
        if fault == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, size // 2))
        storage = Storage(Access(shard_cache=CacheFolder(cache, limit)))
        order = random.Random(number)
        right_reads[number] = 0
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            for _ in range(EPOCHS):
                for url, data in order.sample(list(zip(urls, shards, strict=True)), len(urls)):
                    right_reads[number] += b"".join(storage.source(url).open()) == data
        full_disks[number] = any("Cannot write" in str(each.message) for each in caught)

    def started(number):
        (process := FORK.Process(target=job, args=[number], daemon=True)).start()
        return process

    processes, faults, peak = list(map(started, range(PROCESSES))), 0, 0
    folder = CacheFolder(cache, None)
    while any(process.is_alive() for process in processes):
        time.sleep(chance.uniform(0, size / 4e7))
        with folder._locked():
            files = sorted(cache.glob("*/*/*/data"))
            peak = max(peak, sum(path.stat().st_size for path in files))
            path = chance.choice(files) if files and faults < PROCESSES else None
            if path and fault == "eviction":
                folder._remove(Entry(path.parent))
                faults += 1
            elif path and fault == "damage" and path.stat().st_size:
                with path.open("r+b") as file:
                    file.seek(chance.randrange(path.stat().st_size))
                    file.write(b"damage"[: path.stat().st_size - file.tell()])
                faults += 1
        victim = chance.randrange(PROCESSES)
        if fault == "kills" and faults < PROCESSES and processes[victim].is_alive():
            processes[victim].kill()
            processes[victim].join()
            processes[victim] = started(victim)
            faults += 1
    wrong_reads = PROCESSES * EPOCHS * len(shards) - sum(right_reads)
    return Outcome(faults + sum(full_disks), wrong_reads, http.server.bytes_sent, peak, limit)


if __name__ == "__main__":
    shards = [os.urandom(16 << 20) for _ in range(4)]
    for fault in FAULTS:
        for seed in range(3):
            with tempfile.TemporaryDirectory() as root, serve(root) as server:
                outcome = run(Remote(server), Path(root, "cache"), shards, fault, seed)
            print(fault, outcome, f"{outcome.fetched / sum(map(len, shards)):.2f} times the data")
