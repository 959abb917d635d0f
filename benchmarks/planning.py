"""A billion samples in shards that do not exist. Internal, since no public call plans without."""

import json
import time
from dataclasses import replace
from typing import Any

import numpy as np

from webdataset_builder._hf.chain.states import Beginning, saved_workers
from webdataset_builder._index.shard import Position, Shard
from webdataset_builder._options import Options
from webdataset_builder._order.epoch import ROUND, Cut, Division, Order
from webdataset_builder._plan.plan import Ordering
from webdataset_builder._storage.access import Access
from webdataset_builder._stream.checkpoint import Checkpoint
from webdataset_builder._stream.share import Share
from webdataset_builder._stream.stream import Stream
from webdataset_builder._survey.load import Load

COUNTS = np.random.default_rng(0).integers(5_000, 15_001, size=100_000)
RANKS, WORKERS, WINDOW = 1024, 8, 10_000


def spans_of_a_rank() -> int:
    order = Order(COUNTS, seed=0, epoch=1)
    return len(Share.planned(order, 1, Division(RANKS // 2, RANKS), Ordering()).spans)


def seconds_to_resume() -> float:
    """From the states of all ranks to the first state of one worker of 1,000 ranks."""
    shards = [
        Shard(f"https://host/{n}.tar", count=count) for n, count in enumerate(COUNTS.tolist())
    ]
    states = json.loads(json.dumps(_states(_stream(shards, 0, RANKS, None))))
    start = time.perf_counter()
    worker = _stream(shards, 500, 1000, states).cut(Cut(3, WORKERS, ROUND))
    worker.state(worker.start)
    return time.perf_counter() - start


def _stream(shards: list[Shard], rank: int, world_size: int, states: Any) -> Stream:
    options = Options(shuffle=WINDOW, rank=rank, world_size=world_size)
    return Stream.of(Load.of(options, Access()).reader, shards, saved_workers(states))


def _states(stream: Stream) -> list[dict[str, Any]]:
    """As a StatefulDataLoader nests them, each in the middle of its fifth window."""
    order = Order(COUNTS, seed=0)

    def worker(rank: int, number: int) -> dict[str, Any]:
        division = Division(rank, RANKS, cuts=(Cut(number, WORKERS, ROUND),))
        share = Share.planned(order, 0, division, stream.reader.plan.order)
        positions = [Position(0, 5, None, 1, 2)] * len(share.spans[:16])
        checkpoint = Checkpoint(positions=positions, window=4, steps=1, slot=WINDOW // 2)
        checkpoint = checkpoint._replace(left=share.left(checkpoint))
        source = replace(stream, division=division).state(checkpoint)
        return {"dataset_state": Beginning(0, json.dumps({"tables": source})).as_state()}

    return [
        {
            "_snapshot": {
                "_worker_snapshots": {f"worker_{n}": worker(rank, n) for n in range(WORKERS)}
            }
        }
        for rank in range(RANKS)
    ]
