"""What the states of a run leave is dealt anew, on the streams themselves: quick, so thorough."""

import json
import random
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.order.shards import spoiling, write_counts, write_indexes, write_shards
from tests.servers import serve
from webdataset_builder._columns.types import INT, STRING
from webdataset_builder._options import Options
from webdataset_builder._order.epoch import ROUND, Cut
from webdataset_builder._plan.draft import Draft
from webdataset_builder._storage.access import Access
from webdataset_builder._stream.resume import SavedWorker
from webdataset_builder._stream.stream import Stream
from webdataset_builder._survey.load import Load


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch, small_parts, use_sizes):
    use_sizes(first_part=4096, part=30_000, smallest_part=30_000, step=300)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))


def workers_of(paths, ranks, workers, states=(), epoch=0, **options):
    """The streams of each rank's workers, cut as `datasets` cuts them."""
    saved = [[SavedWorker(epoch, [state]) for state in of_rank] for of_rank in states]
    for rank in range(ranks):
        given = Options(rank=rank, world_size=ranks, num_threads=1, **options)
        load = Load(Draft(given, {"cls": INT, "txt": STRING}), Access())
        stream = Stream.of(load.reader, load.shards({"train": paths})["train"], saved)
        if epoch and stream.listed:
            order = np.random.default_rng(epoch).permutation(len(stream.listed))
            stream = replace(stream, listed=[stream.listed[number] for number in order])
        stream, count = replace(stream, epoch=epoch), stream.share_count
        shares, unit = range(min(workers, count)), ROUND if stream.total and epoch else 1
        yield [stream.cut(Cut(n, workers, unit), range(n, count, workers)) for n in shares] or [
            stream
        ]


def read(stream, limit=None, state=None):
    """The first rows, and the state after them."""
    rows, checkpoint = [], stream.checkpoint(state) if state else stream.start
    with closing(stream.batches(checkpoint)) as batches:
        while len(rows) != limit and (batch := next(batches, None)):
            taken = batch.table["cls"].to_pylist()[: limit and limit - len(rows)]
            rows, checkpoint = rows + taken, batch.after(len(taken))
    return rows, json.loads(json.dumps(stream.state(checkpoint)))


def run(layout, limit=lambda: None):
    results = [[read(worker, limit()) for worker in rank] for rank in layout]
    rows = [[row for of_worker, _ in rank for row in of_worker] for rank in results]
    return rows, [[state for _, state in rank] for rank in results]


def flat(lists):
    return [item for one in lists for item in one]


@pytest.mark.parametrize("seed", range(60))
def test_any_layouts_finish_the_epoch(tmp_path, seed):
    rng = random.Random(seed)
    counts = [rng.choice([0, 1, 7, 20, 33]) for _ in range(rng.randint(1, 6))] + [5]
    bad = set(rng.sample(range(sum(counts)), 3)) if seed % 5 == 0 else set()
    kind = rng.choice(["plain", "plain", "gzip", "unsorted"])
    paths = write_shards(tmp_path, counts, kind, edit=spoiling(bad))
    if seed % 2:
        write_counts(paths, counts)
    remainder = "keep" if bad else rng.choice(["pad", "drop", "keep"])
    options = {"shuffle": rng.choice([0, 0, 1, 4, 15, 1000]), "seed": seed, "remainder": remainder}
    options |= {"epoch": rng.choice([0, 2]), "on_error": "skip"}
    seen, states, padding = Counter(), (), 0
    for is_last in [False] * rng.randint(1, 3) + [True]:
        ranks, workers = rng.randint(1, 4), rng.randint(0, 3)
        layout = list(workers_of(paths, ranks, workers, states, **options))
        rows, states = run(layout, lambda end=is_last: None if end else rng.randint(0, 9))
        seen.update(flat(rows))
        padding += (ranks - 1) * (remainder == "pad")

    due = set(range(sum(counts))) - bad
    assert seen.keys() <= due
    assert len(due - seen.keys()) <= (ranks - 1) * (remainder == "drop")
    assert seen.total() - len(seen) <= padding
    assert bad or max(map(len, rows)) - min(map(len, rows)) <= (remainder == "keep")

    # A state of the last run stands alone: it is loaded by a stream that was given no `resume`.
    for resumed, plain in zip(
        flat(layout), flat(workers_of(paths, ranks, workers, **options)), strict=True
    ):
        whole, (head, state) = read(resumed)[0], read(resumed, rng.randint(0, 4))
        assert head + read(plain, state=state)[0] == whole
        assert bad or resumed.row_count in (None, len(whole))


@pytest.mark.parametrize("shuffle", [0, 6])
@pytest.mark.parametrize("seed", range(6))
def test_workers_of_an_endless_stream_may_be_epochs_apart(tmp_path, seed, shuffle):
    rng, paths = random.Random(seed), write_shards(tmp_path, [9, 4, 6, 5])
    options = {"shuffle": shuffle, "repeat": True, "remainder": "keep"}
    seen, states = Counter(), ()
    for _ in range(3):
        layout = workers_of(paths, rng.randint(1, 3), rng.randint(0, 2), states, **options)
        rows, states = run(layout, lambda: rng.randint(0, 20))
        seen.update(flat(rows))
    epochs = 2 + max(
        int(n)
        for s in flat(states)
        for n in [s["checkpoint"]["repeats"], *s["checkpoint"]["dealt"]]
    )
    rows, _ = run(workers_of(paths, 1, 0, states, **options), lambda: 24 * epochs - seen.total())
    assert seen + Counter(flat(rows)) == dict.fromkeys(range(24), epochs)


@pytest.mark.parametrize("shuffle", [0, 40])
def test_states_stay_small_however_often_they_are_dealt(tmp_path, shuffle):
    rng, paths, states, sizes = random.Random(0), write_shards(tmp_path, [150] * 4), (), []
    write_indexes(paths)
    for _ in range(25):
        layout = workers_of(paths, rng.randint(1, 3), 0, states, shuffle=shuffle)
        _, states = run(layout, lambda: 3)
        sizes.append(max(len(json.dumps(state)) for state in flat(states)))
    assert max(sizes) < 2500


@pytest.mark.parametrize("shuffle", [0, 20])
@pytest.mark.parametrize("sidecars", ["counts", "indexes"])
def test_what_is_done_is_not_fetched_again(tmp_path, sidecars, shuffle):
    paths = write_shards(tmp_path, [100] * 4, padding=10_000)
    write_indexes(paths) if sidecars == "indexes" else write_counts(paths, [100] * 4)
    size = (tmp_path / "000.tar").stat().st_size / 100
    with serve(tmp_path) as server:
        urls = [server.url(f"00{number}.tar") for number in range(4)]
        _, states = run(workers_of(urls, 4, 0, shuffle=shuffle), lambda: 85)
        layout = list(workers_of(urls, 2, 0, states, shuffle=shuffle))
        server.forget()
        assert len(flat(run(layout)[0])) == 60
        assert server.bytes_sent / size < 60 + 4 * shuffle + 8
