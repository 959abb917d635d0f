"""`--filter`, `--join`, and `--columns` that lift and gather."""

import json
from argparse import ArgumentTypeError

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.servers import serve
from tests.support import image_bytes, keys, ours, text_members, write_tar
from webdataset_builder._cli.main import all_of, parse_filter


@pytest.fixture
def shard(tmp_path):
    side = {"key": [f"{n:06d}" for n in (7, 5, 1)], "caption": ["seven", "five", "one"]}
    pq.write_table(pa.table(side), tmp_path / "side.parquet")
    return write_tar(tmp_path / "a.tar", text_members(8))


def test_the_text_of_a_filter_is_parsed():
    first = parse_filter("json.a>=-.5 and b not in ['x, y', \"z\", 007] or __key__ = 000012")
    both = [("json.a", ">=", -0.5), ("b", "not in", ["x, y", "z", "007"])]
    last = ("ok", "!=", True)
    due = [[*both, last], [("__key__", "=", "000012"), last]]
    assert all_of([first, parse_filter("ok != true")]) == due


@pytest.mark.parametrize("text", ["a > print(1)", "a > 1 + 1", "a", "a > 1 and ", "a in b", ""])
def test_any_other_text_is_refused(text):
    with pytest.raises(ArgumentTypeError, match="expected conditions such as"):
        parse_filter(text)


def test_inspect_and_verify_see_the_subset(run, shard, tmp_path):
    flags = "--filter", "json.half > 1", "--filter", "cls < 7", "--join", tmp_path / "side.parquet"
    facts = run("inspect", shard, *flags, "--json").json
    assert (facts["samples"], facts["fields"]["caption"]["presence"]) == (4, 0.25)
    exec(facts["call"], namespace := {})
    assert [row["caption"] for row in namespace["ds"]] == [None, None, "five", None]
    assert run("verify", shard, *flags, "--json").json["samples"] == 4
    with serve(tmp_path) as server:
        assert run("inspect", server.url("a.tar"), *flags, "--json").json["samples"] == 4
    assert "'json.half'" in run("verify", shard, "--filter", "json.hlf > 1").err


def test_convert_copies_the_members_that_pass(run, tmp_path):
    members = {"a.json": b'{ "x": 1 }', "b.json": b'{"x": 0}', "c.json": b'{"x": "high"}'}
    call = "convert", write_tar(tmp_path / "a.tar", members), "--filter", "json.x > 0"
    assert "key 'c': the filter cannot test" in run(*call, "-o", tmp_path / "strict").err
    assert run(*call, "-o", tmp_path / "out", "--on-error", "skip").status == 0
    rows = ours(str(tmp_path / "out" / "*.tar"), decoders={"json": "bytes"}, streaming=True)
    assert [row["json"] for row in rows] == [members["a.json"]]


def test_convert_writes_joined_and_lifted_columns(run, shard, tmp_path):
    flags = "--join", tmp_path / "side.parquet", "--missing", "skip", "--filter", "cls > 1"
    call = "convert", shard, *flags, "--columns", "half=json.half,cls"
    assert run(*call, "-o", tmp_path / "tars", "--json").json["samples"] == 2
    rows = ours(str(tmp_path / "tars" / "*.tar"), streaming=True)
    values = [(row["half.json"], row["cls"], row["caption.txt"]) for row in rows]
    assert values == [(2.5, 5, "five"), (3.5, 7, "seven")]
    assert run(*call, "-o", tmp_path / "tables", "--to", "parquet").status == 0
    assert pq.read_table(tmp_path / "tables")["caption"].to_pylist() == ["five", "seven"]


def test_gathered_frames_are_verified_and_converted(run, tmp_path):
    frames = {f"a.f{n}.png": image_bytes(size=(n, 2)) for n in (10, 2)}
    shard, flags = write_tar(tmp_path / "a.tar", frames), ("--columns", "frames=f*.png")
    assert run("convert", shard, *flags, "-o", tmp_path / "out").status == 0
    [row] = datasets.load_dataset(str(tmp_path / "out"), split="train")
    assert [frame.width for frame in row["frames.mp"]] == [2, 10]
    shard = write_tar(tmp_path / "b.tar", frames | {"a.f3.png": b"no image"})
    [problem] = run("verify", shard, *flags, "--decode", "--json").json["problems"]
    assert problem["member"] == "a.f3.png"


def test_a_filter_that_does_not_fit_a_parquet_column_is_refused(run, tmp_path):
    pq.write_table(pa.table({"n": [1]}), tmp_path / "in.parquet")
    result = run("convert", tmp_path / "in.parquet", "-o", tmp_path / "out", "--filter", "n > abc")
    assert (result.status, "does not fit" in result.err) == (2, True)


def test_convert_filters_parquet_files_and_loose_files(run, tmp_path):
    metas = [{"score": 1}, {"score": 0}]
    pq.write_table(pa.table({"__key__": ["a", "b"], "json": metas}), tmp_path / "in.parquet")
    (tmp_path / "loose").mkdir()
    for key, meta in zip("ab", metas, strict=True):
        (tmp_path / "loose" / f"{key}.json").write_text(json.dumps(meta))
    for name in ("in.parquet", "loose"):
        out = tmp_path / f"{name}-out"
        assert run("convert", tmp_path / name, "--filter", "json.score > 0", "-o", out).status == 0
        assert keys(ours(str(out / "*.tar"), streaming=True)) == ["a"]
        typo = run("convert", tmp_path / name, "--filter", "jsn.score > 0", "-o", tmp_path / "new")
        assert "'jsn.score', which does not exist" in typo.err
