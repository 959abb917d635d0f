import os
import threading

import pytest

from webdataset_builder import _threads
from webdataset_builder._threads import map_all


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize("count", [0, 1, 3, 500])
def test_map_all_equals_map(threads, count):
    assert map_all(str, range(count), threads) == list(map(str, range(count)))


def test_map_all_raises_the_error_of_the_earliest_item_even_if_it_comes_last():
    later_has_failed = threading.Event()

    def fail(number):
        if number == 0:
            assert later_has_failed.wait(30)
        later_has_failed.set()
        raise ValueError(f"item {number}")

    with pytest.raises(ValueError, match="item 0"):
        map_all(fail, range(2), 2)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_map_all_begins_nothing_after_a_failure(error):
    begun = []

    def fail_at_three(number):
        begun.append(number)
        if number == 3:
            raise error

    with pytest.raises(error):
        map_all(fail_at_three, range(100), 1)
    assert begun == [0, 1, 2, 3]


def test_leaving_a_pool_stops_its_tasks_and_those_of_their_pools():
    begun, ends = threading.Barrier(3), []

    def inner(_):
        begun.wait()
        try:
            _threads.pause(1000)
        except _threads.Stopped:
            ends.append("stopped")
            raise

    with _threads.Pool(1) as pool:
        pool.submit(list, _threads.ordered_map(inner, range(2), 2))
        begun.wait()
    assert ends == ["stopped"] * 2


@pytest.mark.parametrize(
    ("files", "ranks", "threads"),
    [
        ([["max 100000"]], None, 8),
        ([["max 100000"]], "32", 3),
        ([["250000 100000"]], None, 3),
        ([["1200000 100000"]], "4", 3),
        ([[None], ["200000", "100000"]], None, 2),
        ([[None], ["-1", "100000"]], "16", 6),
        ([], "200", 1),
    ],
)
def test_ranks_share_the_cores_and_the_quota(tmp_path, monkeypatch, files, ranks, threads):
    paths = [[tmp_path / f"{n}-{m}" for m in range(len(texts))] for n, texts in enumerate(files)]
    for of_version, texts in zip(paths, files, strict=True):
        for path, text in zip(of_version, texts, strict=True):
            if text:
                path.write_text(f"{text}\n")
    monkeypatch.setattr(_threads, "QUOTA_FILES", paths)
    monkeypatch.setattr(_threads, "_quota", _threads._quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks or "")
    assert _threads.thread_count(None) == threads
