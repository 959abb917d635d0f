import pytest

from tests.servers import serve
from tests.support import ours
from webdataset_builder._options import OPTION_NAMES, parse_size


def test_sizes():
    sizes = {7: 7, 5e9: 5 * 10**9, "12": 12, "4.1MB": 4_100_000, "2 t": 2 * 10**12, "1GiB": 1 << 30}
    assert {size: parse_size(size) for size in sizes} == sizes


@pytest.mark.parametrize("size", [0, -1, True, None, "", "0.1B", "big", "5iB", "5 GBs"])
def test_what_is_no_size(size):
    with pytest.raises(ValueError, match="such as 500MB"):
        parse_size(size)


@pytest.mark.parametrize("name", OPTION_NAMES)
def test_every_option_is_checked_before_any_request(tmp_path, name):
    with serve(tmp_path) as server, pytest.raises((ValueError, TypeError), match=name):
        ours(server.url("a.tar"), **{name: 1.5})
    assert not server.requests
