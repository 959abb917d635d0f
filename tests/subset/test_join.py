"""`join`: columns by key, from every kind of side data."""

# ruff: noqa: F811

import gzip
import json
import re
import shutil
import warnings
from datetime import datetime
from decimal import Decimal
from glob import glob
from itertools import islice, product

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reader.routes import cached, mode, stream  # noqa: F401
from tests.servers import serve, serve_hub
from tests.support import image_bytes, keys, npy_bytes, ours, write_tar
from webdataset_builder import Join, SampleError, SchemaError, ShardError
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


def test_parquets_own_types_arrive_exactly(mode, tmp_path):
    columns = {
        "word": pa.array(["a"]).dictionary_encode(),
        "when": pa.array([datetime(2020, 1, 2)], pa.timestamp("ms")),
        "price": [Decimal("1.10")],
        "large": pa.array([2**64 - 1], pa.uint64()),
        "counts": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        "nested": [{"none": None, "tags": [], "n": 2**60}],
    }
    table = pa.table({"key": ["000"], **columns})
    files = parquet_files(tmp_path / "side", table)
    [row] = mode.rows(texts([0]), join=files, filters=[("when", "<", datetime(2021, 1, 1))])
    due = table.drop_columns("key").to_pylist()[0] | {"counts": [{"key": "a", "value": 1}]}
    assert {name: row[name] for name in columns} == due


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


# Joins are by key


def by_rank(count, numbers):
    return [side(n for n in numbers if n % count == rank) for rank in range(count)]


@pytest.mark.parametrize(("files", "stem"), [(2, "shard-"), (2, "rank-"), (3, "rank-")])
def test_a_row_is_found_in_any_file(mode, tmp_path, files, stem):
    paths = [tmp_path / f"{stem}{number}.parquet" for number in range(files)]
    for table, path in zip(by_rank(files, set(range(8)) - {5}), paths, strict=True):
        pq.write_table(table, path)
    for join in (paths, paths[::-1], str(tmp_path / "*.parquet")):
        captions = mode.column("caption", *SHARDS, join=join, infer_samples=1)
        assert captions == [None if n == 5 else f"new {n}" for n in range(8)]


def test_ranks_count_alike_by_files_that_were_written_by_rank(stream, tmp_path):
    options = {"join": parquet_files(tmp_path / "side", *by_rank(2, range(1, 8))), "world_size": 2}
    options |= {"missing": "skip", "filters": [("score", "!=", 6)], "infer_samples": 1}
    ranks = [stream.load(*SHARDS, rank=rank, **options) for rank in range(2)]
    assert [len(ds) for ds in ranks] == [3, 3]
    assert keys(ranks[0]) + keys(ranks[1]) == ["001", "002", "003", "004", "005", "007"]


def test_keys_that_restart_in_each_shard_take_no_row_of_another(mode, tmp_path):
    files = parquet_files(tmp_path / "side", side([0, 1], n=[0] * 2), side([1, 2], n=[1] * 2))
    shards = [texts(range(3))] * 2
    assert mode.column("n", *shards, join=files) == [0, 0, None, None, 1, 1]


def test_a_key_in_two_files_is_refused(stream, tmp_path):
    files = parquet_files(tmp_path / "side", side([0]), side([1, 2]), side([2]))
    with pytest.raises(SchemaError, match="two side files have the key '002'"):
        stream.load(texts(range(3)), join=sorted(glob(files))[::-1])


@pytest.mark.parametrize("shards", [1, 2])
def test_files_of_different_tables_name_the_join_of_several(mode, tmp_path, shards):
    tables = (side(range(8)).select(["key", name]) for name in ("caption", "score"))
    paths = [tmp_path / f"{name}.parquet" for name in "ab"]
    for table, path in zip(tables, paths, strict=True):
        pq.write_table(table, path)
    with pytest.raises(SchemaError, match=r"\['(caption|score)'\].*Join\(first\), Join\(second\)"):
        mode.load(*SHARDS[:shards], join=paths, infer_samples=1)
    rows = mode.rows(*SHARDS[:shards], join=list(map(Join, paths)), filters=[("score", "==", 3)])
    assert rows == [{"txt": "old 3", "caption": "new 3", "score": 3, "__key__": "003"}]


@pytest.mark.parametrize("suffix", ["", ".txt"])
def test_a_key_is_equal_to_itself_in_another_spelling(stream, suffix):
    for in_tar, in_side in product(["./caf\xe9", "cafe\u0301", "caf\xe9"], repeat=2):
        table = pa.table({"key": [in_side + suffix], "n": [1]})
        assert stream.column("n", {f"{in_tar}.txt": b""}, join=table) == [1]


@pytest.mark.parametrize("files", [1, 2, 3])
@pytest.mark.parametrize("near", ["D/b", "d\\b", "d/b ", ".\\d\\b", "d/b.TXT"])
def test_a_key_that_nearly_matches_is_shown(stream, tmp_path, near, files):
    rows = [{"key": key, "n": 1} for key in ("d/a", "d/c", near)]
    tables = (pa.Table.from_pylist(rows[number::files]) for number in range(files))
    join = parquet_files(tmp_path / "side", *tables)
    with pytest.raises(SchemaError, match=f"{re.escape(repr(near))}, which never .* 'd/b"):
        stream.rows({"d/a.txt": b""}, {"d/c.txt": b"", "d/b.txt": b""}, join=join, infer_samples=1)


def test_keys_that_differ_by_case_are_different_samples_if_both_exist(stream):
    members = {"a.txt": b"", "A.txt": b"", "b.txt": b"", "B.txt": b""}
    table = pa.table({"key": ["A", "a", "b"], "n": [1, 2, 3]})
    assert stream.column("n", members, join=table) == [2, 1, 3, None]


@pytest.mark.parametrize("name", ["shard-1.jsonl", "shard-1.csv", "shard-1.parquet"])
def test_an_empty_file_is_named_unless_its_shard_is_empty(mode, tmp_path, name):
    (full := tmp_path / "shard-0.jsonl").write_text('{"key": "000", "n": 1}')
    (empty := tmp_path / name).touch()
    if name.endswith("parquet"):
        pq.write_table(pa.table({"key": ["x"], "n": [1]})[:0], empty)
    for join in ([full, empty], empty):
        with pytest.raises(SchemaError, match=f"{name}' is empty"):
            mode.rows(*SHARDS, join=join, missing="skip")
    assert mode.column("n", texts([0]), [], join=[full, empty]) == [1]
    assert mode.column("n", [], texts([0]), join=[empty, full]) == [1]


def test_only_a_side_row_or_a_named_column_is_missing(mode):
    members, table = [*texts(range(3)), ("002.cls", b"1")], side([0, 2])
    assert keys(mode.rows(members, join=table, missing="skip")) == ["000", "002"]
    assert keys(mode.rows(members, join=table, missing="skip", columns=["cls"])) == ["002"]


def test_a_late_field_is_not_required_of_earlier_samples(mode):
    members = [*((f"{n:04d}.txt", b"") for n in range(1500)), ("1499.cls", b"1")]
    with warnings.catch_warnings(action="ignore"):
        assert len(mode.rows(members, missing="skip")) == 1500


# Join


def described(*values):
    """Samples with a text, and with these objects as their JSON."""
    objects = [(f"{n:03d}.json", json.dumps(value).encode()) for n, value in enumerate(values)]
    return sorted(texts(range(len(values))) + objects)


def test_a_join_matches_a_value_that_need_not_be_selected(mode):
    members = described({"uid": "b"}, {"uid": 7}, {}, {"uid": "b"}, {"uid": "c"})
    table = pa.table({"id": ["7", "b"], "n": [1, 2], "more": [{"x": 3}, {"x": 4}]})
    join = Join(table, on="id", key="json.uid", columns={"number": "n", "x": "more.x"})
    rows = mode.rows(members, join=join, columns=["txt"])
    assert [list(row) for row in rows[:1]] == [["txt", "number", "x", "__key__"]]
    assert [row["x"] for row in rows] == [4, 3, None, 4, None]
    assert keys(mode.rows(members, join=join, missing="skip")) == ["000", "001", "003"]
    assert keys(mode.rows(members, join=join, filters=[("number", ">", 1)])) == ["000", "003"]


def test_a_value_that_is_no_key_follows_on_error(stream):
    members = described({"uid": "a"}, {"uid": [1]}, {"uid": "a"})
    join = Join(pa.table({"key": ["a"], "n": [1]}), key="json.uid")
    with pytest.raises(SchemaError, match=r"key '001': json\.uid = \[1\] is no key"):
        stream.rows(members, join=join)
    assert keys(stream.rows(members, join=join, on_error="skip")) == ["000", "002"]


def test_a_join_replaces_the_values_that_it_has(mode):
    members = [*texts(range(3)), ("003.cls", b"3"), ("004.cls", b"4")]
    table = pa.table({"key": ["001", "002", "003"], "better": ["new 1", None, "new 3"]})
    join = Join(table, columns={"txt": "better"}, replace=True)
    due = ["old 0", "new 1", "old 2", "new 3"]
    assert mode.column("txt", members, join=join) == [*due, None]
    assert mode.column("text", members, join=join, columns={"text": "txt"}, missing="skip") == due
    for text, passing in [("new 1", ["001"]), ("old 1", []), ("old 2", ["002"])]:
        assert keys(mode.rows(members, join=join, filters=[("txt", "==", text)])) == passing


def test_several_joins_resume_and_have_their_own_caches(stream):
    members = described(*({"uid": n % 2} for n in range(6)))
    names = pa.table({"key": [0, 1], "name": ["even", "odd"]})
    url = stream.write(members, "one")

    def load(column="name", **options):
        joins = [Join(side(range(5))), Join(names, key="json.uid", columns={column: "name"})]
        return ours(url, join=joins, missing="skip", **options)

    assert load()["name"] == load("parity")["parity"] == ["even", "odd"] * 2 + ["even"]
    ds, again, other = (load(n, streaming=True, shuffle=3) for n in ("name", "name", "parity"))
    first = keys(islice(ds, 2))
    again.load_state_dict(ds.state_dict())
    assert sorted(first + keys(again)) == [f"{n:03d}" for n in range(5)]
    with pytest.raises(ValueError, match="other columns"):
        other.load_state_dict(ds.state_dict())
        next(iter(other))


@pytest.mark.parametrize(
    ("join", "message"),
    [
        (lambda: Join(7), "The source of a Join must be"),
        (lambda: Join(side([0]), replace="yes"), "replace must be True or False"),
        (lambda: Join(side([0]), columns=["scor"]), "'scor', which its side does not offer"),
        (lambda: Join(side([0]), key="json.id"), "a sample's json.id is None"),
        (lambda: Join(side([0]), key="json.uid"), "holds '000', and a sample's json.uid is 'a'"),
        (lambda: [Join(side([0])), Join(side([0]))], "both the side table and the side table"),
    ],
)
def test_a_wrong_join_is_refused_at_the_load(stream, join, message):
    with pytest.raises(ValueError, match=message):
        stream.load(described({"uid": "a"}), join=join())
