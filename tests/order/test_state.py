"""What a state holds, what it costs to resume from it, and which ones are refused."""

import hashlib
import json
import re
from itertools import islice
from pathlib import Path

import pytest
from datasets.distributed import split_dataset_by_node

from tests.order.shards import numbers, saved, stream, write_counts, write_indexes, write_shards
from tests.servers import serve
from webdataset_builder import WebDatasetError
from webdataset_builder._hf.chain.states import Beginning

COUNTS = [4, 3, 5, 2, 6]


def state_after(dataset, rows):
    assert len(list(islice(dataset, rows))) == rows
    return saved(dataset)


def resumed(dataset, state):
    dataset.load_state_dict(state)
    return numbers(dataset)


VERSION_1 = """{"epoch": 0, "examples_iterable": {"rows": %d, "owed": 0, "tables": {
    "version": 1, "order_version": 1, "shards": "%s", "remainder": "pad", "key_rule": "first_dot",
    "case_sensitive": true, "missing": "null", "columns": "a683096011db3975", "epoch": 0,
    "rows": 0, %s}}}"""
PLAIN = """"shuffle": 0, "seed": 0, "rank": 0, "world_size": 1, "division": "35eb32609963cc0d",
    "checkpoint": [6, 0, [[1, 2, 8192, 3492126931, 4291568961]], 0, 0, 0]"""
SHUFFLED = """"shuffle": 6, "seed": 1, "rank": 1, "world_size": 2, "division": "a683096011db3975",
    "checkpoint": [4, 0, [[0], [0, 2, null, 3611845834, 4291568961],
    [0, 1, null, 1227682153, 4291568961], [0, 1, null, 3109315869, 273968175]], 1, 1, 0]"""


@pytest.mark.parametrize(
    ("options", "fields", "rows", "rest"),
    [
        ({}, PLAIN, 1, list(range(7, 20))),
        ({"shuffle": 6, "seed": 1, "rank": 1, "world_size": 2}, SHUFFLED, 3, [3, 2, 19]),
    ],
    ids=["plain", "shuffled"],
)
def test_states_of_version_1_keep_loading(tmp_path, options, fields, rows, rest):
    paths = write_shards(tmp_path, COUNTS)
    # The digest cannot be a literal, because the folder differs from run to run.
    named = [f"{path} {Path(path).stat().st_size}" for path in paths] + (COUNTS if options else [])
    digest = hashlib.sha256(json.dumps(named).encode()).hexdigest()[:16]
    state = json.loads(VERSION_1 % (rows, digest, fields))
    assert resumed(stream(paths, **options), state) == rest


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"seed": 2}, "seed=1, not 2"),
        ({"shuffle": 0}, "shuffle=4, not 0"),
        ({"world_size": 3}, "world_size=2, not 3"),
        ({"remainder": "drop"}, "remainder='pad', not 'drop'"),
        ({"key_rule": "last_dot"}, "key_rule"),
        ({"missing": "skip"}, "missing"),
        ({"columns": ["cls"]}, "other columns"),
    ],
)
def test_other_options_are_refused(tmp_path, change, reason):
    paths, options = write_shards(tmp_path, COUNTS), {"shuffle": 4, "seed": 1, "world_size": 2}
    state = state_after(stream(paths, **options), 1)
    with pytest.raises(ValueError, match=reason):
        resumed(stream(paths, **options | change), state)


@pytest.mark.parametrize("change", [{"num_threads": 1}, {"mmap": False}, {"on_error": "skip"}])
def test_options_that_leave_the_order_alone_may_change(tmp_path, change):
    paths = write_shards(tmp_path, COUNTS)
    dataset = stream(paths, shuffle=4)
    assert (
        resumed(stream(paths, shuffle=4, **change), state_after(dataset, 7)) == numbers(dataset)[7:]
    )


@pytest.mark.parametrize("shuffle", [0, 4])
@pytest.mark.parametrize("chosen", [slice(4), slice(None, None, -1)], ids=["fewer", "reversed"])
def test_other_shards_are_refused(tmp_path, shuffle, chosen):
    paths = write_shards(tmp_path, COUNTS)
    state = state_after(stream(paths, shuffle=shuffle), 1)
    with pytest.raises(ValueError, match="other shards"):
        resumed(stream(paths[chosen], shuffle=shuffle), state)


def test_the_state_of_a_node_with_other_shards_is_refused(tmp_path):
    dataset = stream(write_shards(tmp_path, [3] * 4))
    state = state_after(split_dataset_by_node(dataset, 0, 2), 1)
    with pytest.raises(ValueError, match="another share"):
        resumed(split_dataset_by_node(dataset, 1, 2), state)


@pytest.mark.parametrize("shuffle", [0, 4])
@pytest.mark.parametrize(
    ("rows", "change"),
    [(1, {"padding": 3000}), (11, {"edit": lambda members: [("a" + n, d) for n, d in members]})],
    ids=["other size", "other keys"],
)
def test_a_shard_that_was_rewritten_is_refused(tmp_path, small_parts, shuffle, rows, change):
    state = state_after(stream(write_shards(tmp_path, [6] * 4), shuffle=shuffle), rows)
    paths = write_shards(tmp_path, [6] * 4, **change)
    with pytest.raises(WebDatasetError, match="changed since the state"):
        resumed(stream(paths, shuffle=shuffle), state)


def test_a_state_outlives_a_signature(tmp_path):
    write_shards(tmp_path, [5])
    with serve(tmp_path) as server:
        state = state_after(stream(server.url("000.tar?signature=old")), 2)
        assert resumed(stream(server.url("000.tar?signature=new")), state) == [2, 3, 4]


@pytest.mark.parametrize("name", ["version", "order_version"])
def test_a_later_version_is_refused(tmp_path, name):
    dataset = stream(write_shards(tmp_path, COUNTS))
    state = state_after(dataset, 5)
    chain = re.sub(f'"{name}": \\d', f'"{name}": 9', Beginning.of_state(state).chain)
    for later in Beginning(0, chain).as_state(), {"version": 9}:
        with pytest.raises(ValueError, match=r"version 9"):
            resumed(dataset, state | later)


def test_a_state_is_small_for_any_number_of_shards_and_rows(tmp_path):
    dataset = stream(write_shards(tmp_path, [6] * 40), shuffle=60).map(dict)
    assert len(json.dumps(state_after(dataset, 150))) < 4000


@pytest.mark.parametrize("sidecars", ["counts", "indexes"])
@pytest.mark.parametrize("rows", [200, 201, 299])
def test_a_resume_fetches_at_most_one_window_again(tmp_path, use_sizes, sidecars, rows):
    use_sizes(first_part=50_000, part=50_000, smallest_part=50_000)
    paths = write_shards(tmp_path, [100] * 4, padding=10_000)
    write_indexes(paths) if sidecars == "indexes" else write_counts(paths, [100] * 4)
    sample_size = sum(Path(path).stat().st_size for path in paths) / 400
    state = None
    with serve(tmp_path) as server:
        dataset = stream(server.url("{000..003}.tar"), shuffle=100)
        for done, _ in enumerate(dataset, 1):
            state = saved(dataset) if done == rows else state
        server.forget()
        assert len(resumed(dataset, state)) == 400 - rows
        assert server.bytes_sent / sample_size < 400 - rows + 100 + 5
