"""Local copies that live as long as they have users."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from webdataset_builder._storage.local import local_copy

FORK = multiprocessing.get_context("fork")


def sizes_in(folder):
    return [size for path in folder.rglob("*") if path.is_file() and (size := path.stat().st_size)]


def never():
    raise AssertionError("the copy was made again")


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_copy_seeks_freely_under_its_url_and_is_gone_afterwards(tmp_path, is_shared):
    shared_as = tmp_path / "name" if is_shared else None
    with local_copy("https://host/a.tar", lambda: [b"abc", b"def"], tmp_path, shared_as) as copy:
        assert (copy.url, copy.seeks_freely, copy.stat().size) == ("https://host/a.tar", True, 6)
        outlives_the_copy = copy.read(2, 99)
        assert b"".join(copy.open(1)) == b"bcdef"
    assert bytes(outlives_the_copy) == b"cdef"
    assert sizes_in(tmp_path) == []


def test_a_shared_copy_outlives_its_maker_until_the_last_user_leaves(tmp_path):
    maker = local_copy("a", lambda: [b"abc"], tmp_path, tmp_path / "name")
    maker.__enter__()
    with local_copy("a", never, tmp_path, tmp_path / "name"):
        maker.__exit__(None, None, None)
        with local_copy("a", never, tmp_path, tmp_path / "name") as third:
            assert bytes(third.read(0, None)) == b"abc"
    assert sizes_in(tmp_path) == []


def test_processes_make_a_shared_copy_once(tmp_path):
    made, all_inside = FORK.Value("i", 0), FORK.Barrier(4)

    def pieces():
        with made.get_lock():
            made.value += 1
        time.sleep(0.2)
        yield b"abc"

    def use():
        with local_copy("a", pieces, tmp_path, tmp_path / "name") as copy:
            assert bytes(copy.read(0, None)) == b"abc"
            all_inside.wait(20)

    processes = [FORK.Process(target=use) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert (made.value, sizes_in(tmp_path)) == (1, [])


def test_machines_that_share_a_cache_make_their_copies_at_the_same_time(tmp_path):
    (cache := tmp_path / "cache").mkdir()
    both_at_work = threading.Barrier(2)

    def pieces():
        both_at_work.wait(10)
        yield b"abc"

    def use(machine):
        with local_copy("a", pieces, tmp_path / machine, cache / "name") as copy:
            return bytes(copy.read(0, None))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(use, "12")) == [b"abc", b"abc"]
    assert not any(cache.iterdir())


def test_a_copy_that_fails_is_not_shared(tmp_path):
    def pieces():
        yield b"ab"
        raise ValueError("cut")

    with pytest.raises(ValueError, match="cut"), local_copy("a", pieces, tmp_path, tmp_path / "n"):
        pass
    assert sizes_in(tmp_path) == []
    with local_copy("a", lambda: [b"abc"], tmp_path, tmp_path / "n") as copy:
        assert bytes(copy.read(0, None)) == b"abc"


def test_the_next_user_deletes_what_a_killed_one_left(tmp_path):
    def die():
        with local_copy("a", lambda: [b"abc"], tmp_path, tmp_path / "first"):
            os.kill(os.getpid(), signal.SIGKILL)

    process = FORK.Process(target=die)
    process.start()
    process.join()
    assert sizes_in(tmp_path) == [3]
    with local_copy("b", lambda: [b"other"], tmp_path, tmp_path / "second"):
        assert sizes_in(tmp_path) == [5]


def test_a_room_that_others_can_write_to_is_not_used(tmp_path):
    room = tmp_path / f"webdataset-copies-{os.getuid()}"
    room.mkdir()
    room.chmod(0o777)
    with local_copy("a", lambda: [b"abc"], tmp_path, tmp_path / "name") as copy:
        assert (bytes(copy.read(0, None)), sizes_in(tmp_path)) == (b"abc", [])
