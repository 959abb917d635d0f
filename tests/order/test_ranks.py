"""Ranks get even shares of real shards, and read little else."""

import logging
from pathlib import Path

import pytest

from tests.order.shards import (
    cut_short,
    numbers,
    spoiling,
    stream,
    write_counts,
    write_indexes,
    write_shards,
)
from tests.servers import is_shard, serve
from tests.support import ours
from webdataset_builder import WebDatasetError

shuffled_or_not = pytest.mark.parametrize("shuffle", [0, 6])


def shares(paths, world_size, **options):
    return [
        numbers(stream(paths, rank=rank, world_size=world_size, **options))
        for rank in range(world_size)
    ]


def joined(shares):
    return [number for share in shares for number in share]


@shuffled_or_not
@pytest.mark.parametrize(
    ("counts", "kind", "world_size", "remainder"),
    [
        ([9, 5, 7, 3, 4, 3], "plain", 3, "pad"),
        ([23], "plain", 3, "drop"),
        ([0, 5, 0, 0, 6, 0], "plain", 2, "keep"),
        ([2], "plain", 5, "pad"),
        ([2], "plain", 3, "drop"),
        ([2], "plain", 3, "keep"),
        ([0], "plain", 2, "pad"),
        ([11, 6], "gzip", 3, "pad"),
        ([11, 6], "unsorted", 3, "keep"),
    ],
)
def test_every_sample_comes_once(
    tmp_path, small_parts, counts, kind, world_size, remainder, shuffle
):
    found = shares(
        write_shards(tmp_path, counts, kind), world_size, remainder=remainder, shuffle=shuffle
    )
    total = sum(counts)
    low, high = total // world_size, -(-total // world_size)
    assert set(map(len, found)) == {"pad": {high}, "drop": {low}, "keep": {low, high}}[remainder]
    assert len(set(joined(found))) == (low * world_size if remainder == "drop" else total)
    assert remainder != "keep" or len(joined(found)) == total
    assert shuffle or joined(found) == [n % total for n in range(len(joined(found)))]


@pytest.mark.parametrize(
    ("sidecars", "counts", "shuffle"),
    [
        ("indexes", [400], 0),
        ("indexes", [400], 50),
        ("indexes", [130, 20, 100, 90, 60], 50),
        ("counts", [17] * 23, 0),
        ("counts", [17] * 23, 50),
    ],
)
def test_a_rank_fetches_about_its_share(tmp_path, sidecars, counts, shuffle):
    paths = write_shards(tmp_path, counts, padding=20_000)
    write_indexes(paths) if sidecars == "indexes" else write_counts(paths, counts)
    share = sum(Path(path).stat().st_size for path in paths) / 4
    with serve(tmp_path) as server:
        urls = [server.url(Path(path).name) for path in paths]
        features = stream(paths).features
        dataset = stream(urls, rank=2, world_size=4, shuffle=shuffle, features=features)
        assert server.bytes_sent < 0.05 * share
        assert len(list(dataset)) == -(-sum(counts) // 4)
        assert 0.9 * share < server.bytes_sent < (1.1 if sidecars == "indexes" else 1.4) * share


@pytest.mark.parametrize("counted", [False, True])
def test_a_lone_remote_shard_is_scanned_once_for_all_its_pieces(tmp_path, counted):
    (path,) = write_shards(tmp_path, [200], padding=20_000)
    if counted:
        write_counts([path], [200])
    options = {"shuffle": 50, "features": stream(path).features}
    with serve(tmp_path) as server:
        assert sorted(joined(shares(server.url("000.tar"), 2, **options))) == list(range(200))
        assert sum(is_shard(r) and r.method == "GET" and not r.range for r in server.requests) <= 1
        assert server.bytes_sent < 2.1 * Path(path).stat().st_size


@shuffled_or_not
@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize(("claimed", "than"), [(4, "more"), (6, "fewer")])
def test_a_wrong_count_is_an_error_even_under_skip(tmp_path, shuffle, remote, claimed, than):
    paths = write_shards(tmp_path, [5] * 4)
    write_counts(paths, [5, claimed, 5, 5])
    with serve(tmp_path) as server, pytest.raises(WebDatasetError, match=rf"001\.tar.* {than} "):
        files = server.url("{000..003}.tar") if remote else paths
        shares(files, 3, shuffle=shuffle, on_error="skip")


def test_a_wrong_count_of_zero_loses_nothing(tmp_path):
    paths = write_shards(tmp_path, [4, 4, 4])
    write_counts(paths, [4, 0, 4])
    assert joined(shares(paths, 2)) == list(range(12))


@shuffled_or_not
@pytest.mark.parametrize("kind", ["plain", "gzip"])
def test_incomplete_samples_are_left_out_before_the_split(tmp_path, kind, shuffle):
    def holed(content):
        return [(name, data) for name, data in content if "cls" in name or int(name[:6]) > 7]

    paths = write_shards(tmp_path, [10, 10], kind, edit=holed)
    write_counts(paths, [10, 10])
    found = shares(paths, 3, shuffle=shuffle, columns=["cls", "txt"], missing="skip")
    assert list(map(len, found)) == [4, 4, 4]
    assert sorted(joined(found)) == list(range(8, 20))


@shuffled_or_not
@pytest.mark.parametrize(
    ("bad", "remainder"),
    [({3}, "drop"), ({3}, "keep"), (set(range(6, 12)), "pad"), (set(range(17)), "pad")],
    ids=["one", "one kept", "a whole share", "all but one"],
)
def test_skipped_samples_are_made_up_unless_the_remainder_is_kept(
    tmp_path, shuffle, bad, remainder
):
    paths = write_shards(tmp_path, [6, 6, 6], edit=spoiling(bad))
    found = shares(paths, 3, shuffle=shuffle, on_error="skip", remainder=remainder)
    good = set(range(18)) - bad
    assert set(joined(found)) == good
    if remainder == "keep":
        assert len(joined(found)) == len(good)
    else:
        assert list(map(len, found)) == [6, 6, 6]


@shuffled_or_not
def test_a_stream_without_one_good_sample_ends(tmp_path, shuffle):
    features = stream(write_shards(tmp_path, [4])).features
    paths = write_shards(tmp_path, [4], edit=spoiling(range(4)))
    assert shares(paths, 2, shuffle=shuffle, on_error="skip", features=features) == [[], []]


@shuffled_or_not
@pytest.mark.parametrize("counted", [False, True], ids=["scanned", "counted"])
@pytest.mark.parametrize(("size", "whole"), [(100, 0), (4096 * 3 + 2000, 3)])
def test_damage_keeps_shares_equal_and_is_logged(tmp_path, caplog, shuffle, counted, size, whole):
    paths = write_shards(tmp_path, [6] * 4)
    cut_short(paths[1], size)
    if counted:
        write_counts(paths, [6] * 4)
    with caplog.at_level(logging.WARNING, "webdataset_builder"):
        found = shares(paths, 3, shuffle=shuffle, on_error="skip")
    assert len(set(map(len, found))) == 1
    assert set(joined(found)) == {*range(6 + whole), *range(12, 24)}
    assert "001.tar" in caplog.text
    with pytest.raises(WebDatasetError, match=r"001\.tar"):
        shares(paths, 4, shuffle=shuffle)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"shuffle": 10}, "streaming=True"),
        ({"rank": 1, "world_size": 2}, "streaming=True"),
        ({"streaming": True, "rank": 1}, "world_size"),
        ({"streaming": True, "rank": 2, "world_size": 2}, "world_size"),
        ({"streaming": True, "world_size": 0}, "world_size"),
        ({"streaming": True, "shuffle": True}, "shuffle"),
        ({"streaming": True, "shuffle": -1}, "shuffle"),
        ({"streaming": True, "seed": 0.5}, "seed"),
        ({"streaming": True, "remainder": "wrap"}, "remainder"),
    ],
)
def test_options_that_make_no_sense(tmp_path, options, reason):
    with pytest.raises(ValueError, match=reason):
        ours(write_shards(tmp_path, [3]), **options)
