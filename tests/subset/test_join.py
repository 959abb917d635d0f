"""`join`: columns by key, from every kind of side data."""

# ruff: noqa: F811

import gzip
import json
import shutil
from datetime import datetime
from decimal import Decimal
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reader.routes import cached, mode, stream  # noqa: F401
from tests.servers import serve, serve_hub
from tests.support import image_bytes, keys, npy_bytes, ours, write_tar
from webdataset_builder import SampleError, SchemaError, ShardError
from webdataset_builder._cli.main import main


def texts(numbers):
    return [(f"{n:03d}.txt", b"old %d" % n) for n in numbers]


def side(numbers, **more):
    numbers = list(numbers)[::-1]
    columns = {"key": [f"{n:03d}" for n in numbers], "caption": [f"new {n}" for n in numbers]}
    return pa.table(columns | {"score": pa.array(numbers, pa.float32())} | more)


def parquet_files(folder, *tables):
    folder.mkdir(exist_ok=True)
    for number, table in enumerate(tables):
        pq.write_table(table, folder / f"shard-{number}.parquet")
    return str(folder / "*.parquet")


SHARDS = texts(range(4)), texts(range(4, 8))


def test_a_file_for_each_shard_is_paired_by_name_and_joined_in_any_order(mode, tmp_path):
    files = parquet_files(tmp_path / "side", side([0, 1, 3, 99]), side(range(4, 8)), side([50]))
    ds = mode.load(*SHARDS, join=files)
    assert ds.column_names == ["txt", "caption", "score", "__key__", "__url__"]
    assert ds.features["score"] == datasets.Value("float32")
    assert [row["caption"] for row in ds] == [None if n == 2 else f"new {n}" for n in range(8)]


def test_a_sample_without_a_row_follows_missing(stream):
    table = side([1, 2, 5], extra=[None, 1, 2])
    ds = stream.load(*SHARDS, join=table, missing="skip", shuffle=2)
    assert (len(ds), sorted(keys(ds))) == (3, ["001", "002", "005"])
    with pytest.raises(SampleError, match="key '000': the sample has no row in the side table"):
        stream.rows(*SHARDS, join=table, missing="raise")


def test_a_dataset_keeps_its_selection_and_its_features(mode):
    features = {"__key__": datasets.Value("string"), "mask": datasets.Image()}
    features |= {"clip": datasets.List(datasets.Value("float16"), 2), "any": datasets.Json()}
    values = [["000", "001"], [{"bytes": image_bytes(), "path": None}] * 2, [[1, 2]] * 2, [7, [1]]]
    table = datasets.Dataset.from_dict(
        dict(zip(features, values, strict=True)), datasets.Features(features)
    )
    first, second = mode.rows(texts(range(2)), join=table.select([1]))
    assert (first["mask"], second["mask"].size) == (None, (12, 8))
    assert (second["clip"], second["any"]) == ([1, 2], [1])


def test_a_manifest_names_members_and_its_values_are_exact(stream, tmp_path):
    lines = [
        {"audio_filepath": "001.txt", "day": "2020-01-02", "tag": 7, "more": {"n": 1}},
        {"audio_filepath": "000.txt", "day": "2020-01-01", "tag": "007"},
    ]
    text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))
    (tmp_path / "manifest.json.gz").write_bytes(gzip.compress(text.encode()))
    options = {"join": tmp_path / "manifest.json.gz", "join_on": "audio_filepath"}
    rows = stream.rows(texts(range(2)), **options)
    assert [(r["day"], r["tag"]) for r in rows] == [("2020-01-01", "007"), ("2020-01-02", 7)]
    picked = {"columns": {"n": "more.n"}, "filters": [("more.n", "==", 1)]}
    assert stream.rows(texts(range(2)), **options, **picked) == [{"n": 1, "__key__": "001"}]


def test_a_second_set_of_tars(mode, tmp_path):
    for number, numbers in enumerate([[3, 0], [4, 7]]):
        members = [(f"{n:03d}.clip.npy", npy_bytes(np.full(2, n, "f2"))) for n in numbers]
        write_tar(tmp_path / "clip" / f"clip-{number}.tar", members)
    clips = mode.column("clip.npy", *SHARDS, join=tmp_path / "clip", missing="skip")
    assert [list(clip) for clip in clips] == [[0, 0], [3, 3], [4, 4], [7, 7]]


def test_columns_swap_rename_and_pick(stream):
    table = side(range(4), txt=list("dcba"))

    def first(**options):
        return stream.rows([*SHARDS[0], ("003.cls", b"1")], join=table, **options)[0]

    due = {"old": "old 0", "caption": "new 0", "score": 0, "txt": "a", "__key__": "000"}
    assert first(columns={"old": "txt"}) == due
    picked = first(columns={"text": "caption", "cls": "cls"}, filters=[("score", ">", 2)])
    assert picked == {"text": "new 3", "cls": 1, "__key__": "003"}


def test_side_files_whose_types_drift(cached, stream, tmp_path):
    first, second = side(range(4), n=[1] * 4, note=[None] * 4), side(range(4, 8), n=[0.5] * 4)
    second = second.append_column("note", [["x"] * 4]).append_column("late", [[True] * 4])
    options = {"join": parquet_files(tmp_path / "side", first, second), "infer_samples": 1}
    rows = cached.rows(*SHARDS, **options)
    assert [(r["n"], r["note"], r["late"]) for r in rows[3:5]] == [
        (1, None, None),
        (0.5, "x", True),
    ]
    with pytest.raises(SchemaError, match=r"0\.5 .* does not fit the column 'n'"):
        stream.rows(*SHARDS, **options)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (side([1, 2, 1]), "has the key '001' twice. Keep one row"),
        (side([1], txt=["x"]), "both the shard and the side table have a column 'txt'. Rename"),
        (pa.table({"key": [100, 1]}), "the number 1, which never matches the key '001'. Give"),
        (pa.table({"key": ["1"]}), "holds '1', which never matches the key '001'. Give"),
        (pa.table({"key": ["x"]}), "holds 'x', and a sample's key is '000'. Give"),
        (pa.table({"id": ["001"]}), r"no column '__key__' or 'key'; its columns are \['id'\]"),
    ],
)
def test_a_wrong_table_is_refused_at_the_load(stream, table, message):
    with pytest.raises(SchemaError, match=message):
        stream.load(texts([0, 1, 100]), join=table, on_error="skip")


def test_wrong_side_files_are_named(mode, tmp_path):
    files = parquet_files(tmp_path / "side", side(range(4)), side(range(4)))
    with pytest.raises(SchemaError, match=r"no key of the side file '.*shard-1\.parquet' matches"):
        mode.rows(*SHARDS, join=files, infer_samples=1)
    (tmp_path / "side" / "shard-0.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(ShardError, match=r"shard-0\.parquet': this side file is damaged"):
        mode.rows(*SHARDS, join=files)


def test_caches_and_states_know_their_side_files(stream, tmp_path):
    urls = [stream.write(shard, f"shard-{number}") for number, shard in enumerate(SHARDS)]
    files = parquet_files(tmp_path / "side", side(range(4)), side(range(4, 8)))
    ds = ours(urls, streaming=True, join=files)
    first, state = keys(islice(ds, 5)), ds.state_dict()
    moved = ours(urls, streaming=True, join=shutil.copytree(tmp_path / "side", tmp_path / "moved"))
    moved.load_state_dict(state)
    assert first + keys(moved) == [f"{n:03d}" for n in range(8)]
    assert ours(urls, join=files)[0]["caption"] == "new 0"

    parquet_files(tmp_path / "side", side([1]), side(range(4, 8)))
    assert ours(urls, join=files)[0]["caption"] is None
    with pytest.raises(ValueError, match="other side data"):
        changed = ours(urls, streaming=True, join=files)
        changed.load_state_dict(state)
        next(iter(changed))


def test_counting_by_a_side_column_reads_neither_the_shard_nor_other_columns(tmp_path):
    main(["index", *(write_tar(tmp_path / f"shard-{n}.tar", SHARDS[n]) for n in range(2))])
    large = [np.random.default_rng(n).bytes(100_000) for n in range(4)]
    parquet_files(tmp_path, side(range(4), large=[b""] * 4), side(range(4, 8), large=large))
    options = {"streaming": True, "infer_samples": 1, "world_size": 3}
    with serve(tmp_path) as server:
        files = server.url("shard-{0..1}.parquet")
        ds = ours(
            server.url("shard-{0..1}.tar"), join=files, filters=[("score", ">", 1)], **options
        )
        assert len(ds) == 2 and server.bytes_sent < 100_000
        ranges = [r.headers.get("Range") for r in server.requests if r.path == "/shard-1.tar"]
        assert not any(ranges), ranges


def test_parquets_own_types_arrive_exactly(stream):
    columns = {
        "word": pa.array(["a"]).dictionary_encode(),
        "when": pa.array([datetime(2020, 1, 2)], pa.timestamp("ms")),
        "price": [Decimal("1.10")],
        "large": pa.array([2**64 - 1], pa.uint64()),
        "nested": [{"none": None, "tags": [], "n": 2**60}],
    }
    table = pa.table({"key": ["000"], **columns})
    [row] = stream.rows(texts([0]), join=table, filters=[("when", "<", datetime(2021, 1, 1))])
    assert {name: row[name] for name in columns} == table.drop_columns("key").to_pylist()[0]


def test_side_files_on_the_hub_cost_no_request_until_they_are_read(tmp_path):
    folder = tmp_path / "org" / "repo"
    for number, shard in enumerate(SHARDS):
        write_tar(folder / f"shard-{number}.tar", shard)
    parquet_files(folder, side(range(4)), side(range(4, 8)))
    with serve_hub(tmp_path) as hub:
        files = "hf://datasets/org/repo/*."
        ds = ours(files + "tar", join=files + "parquet", streaming=True, infer_samples=1)
        assert not [r for r in hub.requests if r.path.endswith("shard-1.parquet")]
        assert [row["caption"] for row in ds] == [f"new {n}" for n in range(8)]


def test_a_count_file_and_a_side_file_save_the_scan_of_a_remote_shard(tmp_path):
    for number, shard in enumerate(SHARDS):
        write_tar(tmp_path / f"shard-{number}.tar", shard)
    (tmp_path / "sizes.json").write_text('{"shard-0.tar": 4, "shard-1.tar": 4}')
    second = side(range(4, 9), status=["failed", *["success"] * 4])
    parquet_files(tmp_path, side(range(4), status=["success"] * 4), second)
    options = {"streaming": True, "infer_samples": 1, "world_size": 2}
    with serve(tmp_path) as server:
        options |= {"join": server.url("shard-{0..1}.parquet"), "filters": [("score", ">", 1)]}
        ranks = [ours(server.url("shard-{0..1}.tar"), rank=rank, **options) for rank in range(2)]
        assert [len(ds) for ds in ranks] == [3, 3]
        assert not [r for r in server.requests if r[:2] == ("GET", "/shard-1.tar")]
        assert keys(ranks[0]) + keys(ranks[1]) == [f"{n:03d}" for n in range(2, 8)]
