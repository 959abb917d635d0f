"""What the release stored opens today, and gives the same rows in the same order."""

import json
import pickle
import re
from itertools import islice

import datasets
import fsspec
import pytest

import webdataset_builder
from tests.released import programs
from tests.released.programs import CACHE_CASES, CACHES, EXPORTED, STREAMS, contents, digest
from tests.servers import is_shard
from tests.support import keys

local_and_remote = pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])


def fetched(server):
    return {r.path for r in server.requests if r.method == "GET" and is_shard(r)}


@pytest.mark.parametrize(("name", "remote"), CACHE_CASES)
def test_a_cache_is_reused(site, released, server, name, remote):
    stored = released["caches"][name, remote]
    dataset = CACHES[name](site, remote)
    assert programs.cache_files(dataset) == stored["files"] != {}
    assert not fetched(server)
    assert contents(dataset) == stored["contents"]


@local_and_remote
def test_kept_indexes_are_reused(site, released, server, remote):
    stored = released["indexes"][remote]
    stream = programs.indexed(site, remote)
    assert stream.info.splits["train"].num_examples == len(stored["rows"])
    assert "/text-4.tar" not in fetched(server)  # Inference reads the first shard, a scan all.
    assert [digest(row) for row in stream] == stored["rows"]
    assert programs.index_files(site, remote) == stored["files"]
    assert len(stored["files"]) == 5


@local_and_remote
def test_references_open_with_fsspec(site, server, remote):
    references = CACHES["references"](site, remote).data["png"].to_pylist()
    embedded = CACHES["default"](site, remote).data["png"].to_pylist()
    for reference, image in zip(references, embedded, strict=True):
        assert reference["bytes"] is None
        with fsspec.open(reference["path"]) as file:
            assert file.read() == image["bytes"]


@pytest.mark.parametrize("name", EXPORTED)
def test_a_saved_dataset_opens(site, released, name):
    webdataset_builder.register()
    dataset = datasets.load_from_disk(site.folder / f"{name}-saved")
    assert contents(dataset) == released["exports"][name]


@pytest.mark.parametrize("name", EXPORTED)
def test_a_parquet_export_opens(site, released, name, streaming):
    webdataset_builder.register()
    files = str(site.folder / f"{name}.parquet")
    dataset = datasets.load_dataset("parquet", data_files=files, split="train", streaming=streaming)
    assert contents(dataset) == released["exports"][name]


@pytest.fixture(params=STREAMS)
def stream_name(request):
    if STREAMS[request.param].remote:
        request.getfixturevalue("server")
    return request.param


def test_a_stream_keeps_its_order_and_resumes(site, released, stream_name):
    stream, stored = STREAMS[stream_name], released["streams"][stream_name]
    opened, rows = stream.open(site), stored["rows"]
    *earlier, last = stored["states"]
    # The first pass and the last resume cover every row between them.
    assert list(islice(stream.rows(opened), last)) == rows[:last]
    for stop in earlier:
        opened.load_state_dict(pickle.loads(stored["states"][stop]))
        assert list(islice(stream.rows(opened), 11)) == rows[stop : stop + 11], stop
    # A job that has run on for a few rows is stopped again, with a state of today's.
    opened.load_state_dict(opened.state_dict())
    assert list(islice(stream.rows(opened), 11)) == rows[earlier[-1] + 11 : earlier[-1] + 22]
    opened.load_state_dict(pickle.loads(stored["states"][last]))
    assert list(stream.rows(opened)) == rows[last:]


def test_the_states_lie_where_resuming_is_hard(released):
    def checkpoint(name, stop):
        """Version 1: rows delivered, lap, each lane's position, window, its steps, its rows."""
        state = json.dumps(pickle.loads(released["streams"][name]["states"][stop]))
        return json.JSONDecoder().raw_decode(state.rpartition('"checkpoint": ')[2])[0]

    _, _, [[_, _, offset, *_]], *_ = checkpoint("large", 450)
    assert offset > 16 << 20
    *_, window, steps, rows = checkpoint("large, shuffled", 1000)
    assert (window, steps, rows) == (1, 3, 200)
    _, lap, *_ = checkpoint("bad samples, ranked", 70)
    assert lap == 1  # Rows are being repeated, to make up for the skipped ones.


@pytest.mark.parametrize(
    "name",
    [
        "plain, later epoch",
        "shuffled, later epoch",
        "shuffled, one shard",
        "map",
        "loader",
        "workers",
    ],
)
def test_a_state_is_dealt_to_other_ranks(site, released, name):
    stream, stored = STREAMS[name], released["streams"][name]
    for stop, state in stored["states"].items():
        options = {"world_size": 2, "remainder": "keep", "resume": [pickle.loads(state)]}
        found = []
        for rank in range(2):
            dataset = site.load(
                stream.pattern, streaming=True, rank=rank, **options, **stream.options
            )
            dataset.set_epoch(stream.epoch)
            found += keys(dataset)
        due = re.findall(r"__key__: '(\d+)'", " ".join(stored["rows"][stop:]))
        assert sorted(found) == sorted(due), stop
