import threading

import pytest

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
