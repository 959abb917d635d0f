"""`filters`: what passes, on every route, and what it costs."""

# ruff: noqa: F811

import gzip
import json
import os
import pickle
import subprocess
import sys
import zlib
from itertools import islice

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import webdataset_builder
from tests.reader.routes import mode, route, stream  # noqa: F401
from tests.servers import Fault, serve
from tests.support import image_bytes, keys, ours, tar_bytes, write_tar
from webdataset_builder import SampleError, SchemaError, ShardError
from webdataset_builder._cli.main import main
from webdataset_builder._columns.lookup import Lookup
from webdataset_builder._subset.filter import Filter

GOOD = [("json.score", ">", 0.65)]


def scored(numbers, size=700):
    for n in numbers:
        yield f"{n:04d}.bin", bytes(size)
        yield f"{n:04d}.json", json.dumps({"score": n % 10 / 10}).encode()


def good(count):
    return [f"{n:04d}" for n in range(count) if n % 10 > 6]


def objects(*values):
    return [(f"{n}.json", json.dumps(value).encode()) for n, value in enumerate(values)]


def test_a_filter_needs_no_column(route):
    rows = route.rows(scored(range(60)), scored(range(60, 65)), filters=GOOD, columns=["bin"])
    assert keys(rows) == good(65) and list(rows[0]) == ["bin", "__key__"]


TABLE = pa.table(
    {"n": [1, 2, None, 4, 5], "x": [0.5, None, 2.0, 3.0, -1.0], "s": ["a", "b", "ab", None, ""]}
)
N, X, S = map(pc.field, "nxs")


@pytest.mark.parametrize(
    "filters",
    [
        [("n", ">=", 2), ("x", "<", 3)],
        [[("n", "=", 1)], [("s", "!=", "b"), ("x", "<=", 2.0)]],
        pytest.param([("s", "in", {"a", ""})], id="a set"),  # Its text differs between processes.
        [("s", "not in", ["a"])],
        [("n", "in", [2, None, 5])],
        [("x", "in", [2, 3])],
        (N * 2 > X + 3) | S.is_null(),
        ~pc.match_substring(S, "b") & (N.cast("float64") / 2 < 2),
        (pc.utf8_length(S) > 1) | (N > 4),
        S.isin(["ab"]) | ~N.is_valid(),
    ],
    ids=str,
)
def test_both_paths_agree_with_arrow(filters):
    numbered = TABLE.append_column("row", pa.array(range(5)))
    due = numbered.filter(pq.filters_to_expression(filters))["row"].to_pylist()
    filter_ = Filter(filters)
    passes, reasons = filter_.verdicts(TABLE.to_pydict())
    quick = filter_.quick_verdicts({name: TABLE[name].chunk(0) for name in "nxs"})
    assert (passes.nonzero()[0].tolist(), quick.nonzero()[0].tolist(), reasons) == (due, due, {})


@pytest.mark.parametrize("as_expression", [False, True])
def test_none_is_compared_as_python_does(mode, as_expression):
    members, score = objects({"score": 1}, {"score": None}, {}), pc.field("json", "score")
    for sign, expression, due in [("==", score == None, "12"), ("!=", score != None, "0")]:  # noqa: E711
        filters = expression if as_expression else [("json.score", sign, None)]
        assert keys(mode.rows(members, filters=filters)) == list(due)


def test_is_in_follows_skip_nulls(stream):
    for skips, due in [(False, ["0", "1"]), (True, ["0"])]:
        filters = pc.is_in(pc.field("json", "n"), pa.array([1, None]), skip_nulls=skips)
        assert keys(stream.rows(objects({"n": 1}, {"n": None}, {"n": 2}), filters=filters)) == due


@pytest.mark.parametrize("place", ["json.hash", "hash", "cls"])
def test_integers_of_any_size_are_compared_exactly(stream, place):
    hashes = [5, 2**63 + 1, 2**63 + 2] + ([] if place == "hash" else [-1, 2**100])
    members = [(f"{n}.cls", b"%d" % each) for n, each in enumerate(hashes)]
    members = sorted(members + objects(*({"hash": each} for each in hashes)))
    side = pa.table({"key": list("012"), "hash": pa.array(hashes[:3], pa.uint64())})
    for sign, value, holds in [
        ("==", 2**63 + 1, lambda n: n == 2**63 + 1),
        (">", 7, lambda n: n > 7),
        (">", 1e18, lambda n: n > 1e18),
        ("<", 2**100, lambda n: n < 2**100),
        ("in", [5, 2**63 + 2], lambda n: n in (5, 2**63 + 2)),
        ("not in", [-1, 2**63 + 1, 2**100], lambda n: n in (5, 2**63 + 2)),
    ]:
        rows = stream.rows(members, join=side, filters=[(place, sign, value)], columns=["json"])
        assert keys(rows) == [str(n) for n, each in enumerate(hashes) if holds(each)], (sign, value)


@pytest.mark.parametrize("written", ["./caf\xe9", "cafe\u0301", "caf\xe9"])
def test_a_key_is_equal_to_itself_in_another_spelling(stream, written):
    members = {f"{written}.txt": b"", "other.txt": b""}
    for asked in ("caf\xe9", "./cafe\u0301"):
        for sign, value in [("==", asked), ("in", [asked])]:
            assert keys(stream.rows(members, filters=[("__key__", sign, value)])) == [written]
        for filters in ([("__key__", "not in", {asked})], pc.field("__key__") != asked):
            assert keys(stream.rows(members, filters=filters)) == ["other"]


def test_a_filter_may_empty_a_split_whose_json_has_a_null(tmp_path, streaming):
    value = {"note": None, "more": [{"note": None}]}
    files = {
        split: write_tar(tmp_path / f"{split}.tar", objects(value | {"score": score}))
        for split, score in [("train", 0.9), ("test", 0.1)]
    }
    splits = ours(files, split=None, streaming=streaming, filters=GOOD)
    assert (keys(splits["train"]), list(splits["test"])) == (["0"], [])
    assert splits["test"].features == splits["train"].features
    assert list(splits["test"].map(dict).shuffle(seed=0)) == []


def test_the_lookup_agrees_with_a_dict():
    known = [b"", b"\0", b"\0\0", *(b"%0*d" % (n % 23, n) for n in range(1, 70_000))]
    asked = [*known[::7], b"\0\0\0", b"x", known[22] + b"\0"]
    lookup = Lookup(pa.chunked_array([[b"cut", *known[:99]], [], known[99:]])[1:])
    rows = {key: row for row, key in enumerate(known)}
    found = lookup.rows_of(pa.array(asked, pa.large_binary()))
    assert found.tolist() == [rows.get(key, -1) for key in asked]


def test_names_are_keys_fields_columns_and_paths(stream):
    members = [
        (f"{n}.{field}", data)
        for n, label in enumerate([b"7", b"cat", b"007"])
        for field, data in [("cls", label), ("json.gz", gzip.compress(b'{"a": {"b": %d}}' % n))]
    ]
    columns = {"meta": "json.gz", "b": "json.gz.a.b"}
    expression = (pc.field("meta", "a", "b") > 0) & (pc.field("b") < 3) & (pc.field("cls") != "cat")
    expression &= pc.field("__key__").isin(["1", "2"]) & (pc.field("json.gz.a.b") == 2)
    assert stream.column("b", members, columns=columns, filters=expression) == [2]


def test_a_filter_does_not_depend_on_what_inference_saw(mode):
    members = objects({}, {}, {"score": 1}, {"score": None}, {"score": 0.25}, {"score": 0.75})
    options = {"columns": ["__key__"], "infer_samples": 1}
    assert keys(mode.rows(members, filters=GOOD, **options)) == ["2", "5"]


@pytest.mark.parametrize(
    ("bad", "error"), [(b"{", SampleError), (b'{"score": "n/a"}', SchemaError)]
)
def test_a_sample_that_cannot_be_judged_follows_on_error(stream, caplog, bad, error):
    members = dict(scored(range(20))) | {"0008.json": bad}
    options = {"filters": GOOD, "columns": ["bin"]}
    url = stream.write(members, "one")
    for _ in ("decided", "kept"):
        rows = iter(ours(url, streaming=True, **options))
        assert next(rows)["__key__"] == "0007"
        with pytest.raises(error, match=r"one\.tar', key '0008'"):
            next(rows)
        skipping = ours(url, streaming=True, on_error="skip", **options)
        assert keys(skipping) == [key for key in good(20) if key != "0008"]
    assert "key '0008'" in caplog.text


def test_damaged_and_unsorted_shards(stream):
    options = {"filters": GOOD, "on_error": "skip"}
    cut = tar_bytes(scored(range(20)))[: 18 * 4608 + 3000]
    unsorted = sorted(scored(range(20, 30)), key=lambda member: member[0][4:])
    due = [*good(18), "0027", "0028", "0029"]
    assert keys(stream.rows(cut, unsorted, **options)) == due
    assert sorted(keys(stream.rows(cut, unsorted, shuffle=3, **options))) == due


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ([("json.scor", ">", 0)], r"'json.scor', which does not exist.*'json.score'"),
        ([("png", "==", 0)], "it is media"),
        ([("json.score", ">", "0.3")], "cannot test json.score = "),
        ([("__key__", "in", [12])], "cannot test __key__ = '000"),
        ([("json.score", "<", None)], "with None only by == and !="),
        ([("json.score", "~", 0)], "the operator must be one of"),
        ([("__key__", "in", "0001")], "takes a list or a set"),
        ("json.score > 0", "filters must be a list"),
    ],
)
def test_a_wrong_filter_is_refused_at_the_load(stream, filters, message):
    with pytest.raises(ValueError, match=message):
        stream.load([*scored(range(3)), ("0002.png", image_bytes())], filters=filters)


@pytest.mark.parametrize("kind", ["local", "gzip"])
def test_ranks_and_resume_hold_on_the_subset(stream, kind):
    stream.kind = kind
    urls = [stream.write(scored(range(a, b)), f"s{a}") for a, b in [(0, 5), (5, 60), (60, 100)]]

    def load(**options):
        return ours(urls, streaming=True, **{"filters": GOOD} | options)

    ranks = [load(shuffle=4, rank=rank, world_size=2) for rank in range(2)]
    assert [len(ds) for ds in ranks] == [15, 15]
    assert sorted(keys(ranks[0]) + keys(ranks[1])) == good(100)
    begun = keys(islice(ranks[0], 3)) + keys(islice(ranks[1], 5))
    dealt = load(shuffle=4, resume=[ds.state_dict() for ds in ranks])
    assert sorted(begun + keys(dealt)) == good(100)
    plain = load()
    first = keys(islice(plain, 11))
    state, again = plain.state_dict(), load()
    again.load_state_dict(state)
    assert first + keys(again) == good(100)
    for other in (None, [("json.score", ">", 0.6)]):
        with pytest.raises(ValueError, match="other filters"):
            ds = load(filters=other)
            ds.load_state_dict(state)
            next(iter(ds))


def test_a_cache_belongs_to_its_filter_and_a_card_sets_none(tmp_path):
    write_tar(tmp_path / "train.tar", scored(range(10)))
    card = "configs:\n- config_name: default\n  data_files: train.tar\n  filters: [[bin, '=', 1]]"
    (tmp_path / "README.md").write_text(f"---\n{card}\n---\n")
    webdataset_builder.register()
    with pytest.warns(UserWarning, match="Ignored 'filters'"):
        assert len(datasets.load_dataset(str(tmp_path), split="train")) == 10
    for least, count in [(0.65, 3), (0.85, 1)]:
        filters = [("json.score", ">", least)]
        assert len(datasets.load_dataset(str(tmp_path), split="train", filters=filters)) == count


def test_the_digest_is_the_same_in_another_process():
    code = "Filter([('__key__', 'in', set('abcdefg')), ('x', 'in', {0.5, 2.0})]).digest"
    script = f"from webdataset_builder._subset.filter import Filter; print({code})"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == eval(code) != eval(code.replace("g", "h", 1))


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path) as server:
        yield server


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"streaming": True, "shuffle": 2}])
def test_an_indexed_remote_shard_moves_little_more_than_what_is_kept(tmp_path, server, options):
    main(["index", write_tar(tmp_path / "a.tar", scored(range(20), 1 << 20))])
    ds = ours(server.url("a.tar"), filters=[("json.score", ">", 0.85)], **options)
    assert sorted(keys(ds)) == ["0009", "0019"]
    assert server.bytes_sent < 1.2 * (2 << 20)


def test_a_shard_without_an_index_is_downloaded_once_a_pass_and_counted_once(tmp_path, server):
    size = os.path.getsize(write_tar(tmp_path / "a.tar", scored(range(40), 100_000)))
    options = {"streaming": True, "filters": GOOD, "infer_samples": 1}
    ds = ours(server.url("a.tar"), **options)
    server.forget()
    assert keys(ds) == good(40) and server.bytes_sent <= size
    for scans in (1, 0):
        server.forget()
        assert len(ours(server.url("a.tar"), world_size=2, **options)) == 6
        gets = [r for r in server.requests if r.method == "GET" and r.path.endswith(".tar")]
        assert len(gets) == 1 + scans


def test_a_gathered_column_is_a_list_to_a_filter(stream):
    members = {"a.10.cls": b"1", "a.2.cls": b"7", "b.10.cls": b"7", "b.2.cls": b"1"}
    filters = pc.list_element(pc.field("all"), 0) == 7
    assert stream.column("all", members, columns={"all": "*.cls"}, filters=filters) == [[7, 1]]


def test_references_processes_and_pickles(tmp_path):
    urls = [
        write_tar(tmp_path / f"{s}.tar", {f"{s}{n}.png": image_bytes(size=(n, 1)) for n in (1, 2)})
        for s in "ab"
    ]
    side = pa.table({"key": ["a1", "a2", "b2"], "tag": ["x", "y", "y"]})
    options = {"join": side, "filters": pc.match_substring(pc.field("tag"), "y")}
    cached = ours(urls, media="reference", num_proc=2, **options)
    assert [row["png"].width for row in cached] == [2, 2]
    assert keys(pickle.loads(pickle.dumps(ours(urls, streaming=True, **options)))) == ["a2", "b2"]


def test_the_kept_verdict_has_version_1_and_is_made_again_if_damaged(tmp_path):
    url = write_tar(tmp_path / "a.tar", scored(range(10)))
    options = {"streaming": True, "filters": GOOD, "shuffle": 2, "cache_dir": tmp_path / "cache"}
    assert len(ours(url, **options)) == 3
    [path] = tmp_path.glob("cache/webdataset_subsets/v1/*/*.json.z")
    stored = json.loads(zlib.decompress(path.read_bytes()))
    assert stored == {"version": 1, "count": 10, "kept": "01c0", "problems": {}}
    path.write_bytes(zlib.compress(json.dumps(stored | {"kept": "8000"}).encode()))
    assert keys(ours(url, **options)) == ["0000"]
    path.write_bytes(path.read_bytes()[:-1])
    assert len(ours(url, **options)) == 3


def test_no_verdict_is_kept_for_a_host_that_would_not_show_an_edit(tmp_path, server):
    server.faults = lambda request: Fault(headers={"ETag": None})
    options = {"streaming": True, "filters": GOOD, "shuffle": 2, "cache_dir": tmp_path / "cache"}
    for scores, passing in ([(0.9, 0.1), "0"], [(0.1, 0.9), "1"]):
        write_tar(tmp_path / "a.tar", objects(*({"score": score} for score in scores)))
        assert keys(ours(server.url("a.tar"), **options)) == [passing]


@pytest.mark.parametrize("size", [700, 140_000])
def test_an_indexed_remote_stream_resumes_at_any_row(tmp_path, server, use_sizes, size):
    use_sizes(first_part=1, part=8 * size, smallest_part=4 * size)
    main(["index", write_tar(tmp_path / "a.tar", scored(range(22), size))])
    ds, again = (
        ours(server.url("a.tar"), streaming=True, filters=GOOD, cache_dir=tmp_path / name)
        for name in ("first", "second")
    )
    states = [ds.state_dict() for _ in ds]
    for done, state in enumerate(states, 1):
        again.load_state_dict(state)
        assert keys(again) == good(22)[done:]
    assert len(states) == 6


def test_a_stale_index_is_noticed_by_a_filter(tmp_path, server):
    main(["index", write_tar(tmp_path / "a.tar", scored(range(10), 140_000))])
    write_tar(tmp_path / "a.tar", scored(range(10, 20), 140_000))
    features = datasets.Features({"bin": datasets.Value("binary")})
    with pytest.raises(ShardError, match="stale"):
        list(ours(server.url("a.tar"), streaming=True, filters=GOOD, features=features))
