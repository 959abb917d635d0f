"""Streams keep the order that the releases gave, and resume from the states that they saved."""

import copy
import json

import pytest

from tests.released import programs
from tests.released.programs import BUFFERED, DEALT, STREAMS
from tests.released.site import RELEASES, each_stored, record, serving

pytestmark = pytest.mark.usefixtures("restore")
NEXT = 11
# Version 2 of the order gives these the same samples. Their states resume in version 1.
IN_A_NEW_ORDER = {
    *("ranked, padded", "workers, shuffled"),
    *("shuffled, skip and take", "shuffled, node of two", "shuffled, shard"),
}


def run_of(release, name):
    """All rows of the release's pass, and its states by the number of rows before them."""
    run = record(release)["streams"][name]
    return run["rows"], copy.deepcopy(dict(run["states"]))


def keys(rows):
    return sorted(key for row in rows for key in row.split()[:-1])


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_keeps_its_order(name):
    stream = STREAMS[name]
    with serving(stream.host):
        rows = list(stream.rows(stream.open()))
    runs = [record(release)["streams"].get(name) for release in RELEASES]
    for run in runs[-1], *filter(None, runs):
        assert (run["rows"] == rows) == (name not in IN_A_NEW_ORDER)
        assert keys(run["rows"]) == keys(rows)


@pytest.mark.parametrize(("release", "name"), each_stored("streams"))
def test_a_state_resumes_at_the_next_row(release, name):
    stream, (rows, states) = STREAMS[name], run_of(release, name)
    *earlier, last = states
    with serving(stream.host):
        opened = stream.open()
        for stop in earlier:
            opened.load_state_dict(states[stop])
            assert list(stream.rows(opened, NEXT)) == rows[stop : stop + NEXT], stop
        # A job that has run on for a few rows is stopped again, with a state of today's.
        opened.load_state_dict(opened.state_dict())
        assert list(stream.rows(opened, NEXT)) == rows[stop + NEXT : stop + 2 * NEXT]
        opened.load_state_dict(states[last])
        most = len(rows) - last if stream.options.get("repeat") else None
        assert list(stream.rows(opened, most)) == rows[last:]


def test_the_states_lie_where_resuming_is_hard():
    def checkpoint(name, stop):
        """Version 1: rows delivered, lap, each lane's position, window, its steps, its rows."""
        state = json.dumps(run_of(RELEASES[0], name)[1][stop])
        return json.JSONDecoder().raw_decode(state.rpartition('"checkpoint": ')[2])[0]

    _, _, [[_, _, offset, *_]], *_ = checkpoint("large", 450)
    assert offset > 16 << 20
    *_, window, steps, rows = checkpoint("large, shuffled", 1000)
    assert (window, steps, rows) == (1, 3, 200)
    _, lap, *_ = checkpoint("bad samples, ranked", 70)
    assert lap == 1  # Rows are being repeated, to make up for the skipped ones.


@pytest.mark.parametrize(("release", "name"), each_stored("buffered"))
def test_a_state_of_the_shuffle_method_gives_at_least_the_rows_that_it_gave(release, name):
    stored = record(release)["buffered"][name]
    (opened := BUFFERED.open()).load_state_dict(copy.deepcopy(stored["state"]))
    assert set(stored["rows"]) <= set(BUFFERED.rows(opened)) < set(BUFFERED.rows(BUFFERED.open()))


def dealt_to_two(stream, states):
    found = []
    for rank in range(2):
        layout = {"rank": rank, "world_size": 2, "remainder": "keep", "resume": states}
        dataset = programs.load(stream.pattern, streaming=True, **stream.options | layout)
        dataset.set_epoch(stream.epoch)
        found += map(programs.brief, dataset)
    return keys(found)


DEALABLE = {
    *("plain, later epoch", "shuffled, later epoch", "shuffled, one shard"),
    *("map", "loader", "workers", "filter on a join"),
}


@pytest.mark.parametrize(
    ("release", "name"), [case for case in each_stored("streams") if case[1] in DEALABLE]
)
def test_a_state_is_dealt_to_other_ranks(release, name):
    rows, states = run_of(release, name)
    for stop, state in states.items():
        assert dealt_to_two(STREAMS[name], [state]) == keys(rows[stop:]), stop


@pytest.mark.parametrize(("release", "name"), each_stored("dealt"))
def test_the_states_of_several_ranks_are_dealt_anew(release, name):
    """Those of a usual run, and those of a run that was itself started with `resume`."""
    for runs in record(release)["dealt"][name].values():
        states = [dict(run["states"])[13] for run in copy.deepcopy(runs)]
        assert dealt_to_two(DEALT, states) == keys(row for run in runs for row in run["rows"][13:])


@pytest.mark.parametrize(("release", "name"), each_stored("dealt"))
def test_a_state_that_was_saved_after_dealing_stands_alone(release, name):
    for rank, run in enumerate(record(release)["dealt"][name]["after"]):
        for stop, state in copy.deepcopy(run["states"]):
            (opened := DEALT.open(rank=rank)).load_state_dict(state)
            assert list(DEALT.rows(opened)) == run["rows"][stop:]
