"""Every value reads back as it was, under the name that the rule gives, or is refused by name."""

import datetime
import decimal
import enum
import gzip
import io
import random
import re

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pytest
import webdataset
from datasets import Array2D, ClassLabel, Dataset, Features, Image, Json, List, Value

from tests.support import image_bytes, npy_bytes, write_tar
from tests.writer.folders import exactly, load, load_with_stock, members_in
from webdataset_builder import WebDatasetError, write
from webdataset_builder._writer import rows as writer_rows

NAN, INF = float("nan"), float("inf")
DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", ">i4"]
NOON = datetime.datetime(2024, 2, 29, 12, 0, 0, 1)
PICTURES = [PIL.Image.open(io.BytesIO(image_bytes(seed))).copy() for seed in range(2)]


def grid(dtype, rows=2):
    return np.arange(rows * 3).reshape(rows, 3).astype(dtype)


# Field: the column's name and values, and its feature where the values do not tell it.
COLUMNS = {
    "caption.txt": ("caption", ["a\r\n", "", None, " 猫\0"]),
    "text": ("text", ["a", "b"]),
    "NOTE.TXT": ("NOTE.TXT", ["a"]),
    "marked.json": ("marked", ["a", "\ufeffb"]),
    "id.txt": ("id", ["007", "12"]),
    "json": ("json", ["123", "null"]),
    "json.gz.json": ("json.gz", [{"a": 1}]),
    "cls": ("cls", [0, -7, None]),
    "long.cls": ("long", [2**63 - 1, -(2**63)]),
    "score.json": ("score", [0.1 + 0.2, NAN, -INF, -0.0, 5e-324, None]),
    "flag.json": ("flag", [True, False, None]),
    "blob": ("blob", [b"\0\xff", b"", None]),
    "txt.bin": ("txt", [b"text", b"\xff"]),
    "index.bin": ("index", [b"\1\2"]),
    "gz.bin": ("gz", [b"x"]),
    "rgb.bin": ("rgb", [b"no image"]),
    "dot..bin": ("dot.", [b"x"]),
    "meta.json": ("meta", [{"a": [1, None], "b": {"c": "d"}}, None, {"a": [], "b": None}]),
    "odd.json": ("odd", [{"_type": "x", "dtype": 1}]),
    "nothing.json": ("nothing", [None]),
    "hollow.json": ("hollow", [{}, {}]),
    "chunks.mp": ("chunks", [[b"a", None], [], None]),
    "msg": ("msg", [{"a": 1}]),
    "npz": ("npz", [{"file": grid("f4"), "b": grid("u1")}]),
    "ten": ("ten", [[], [grid("f4"), grid("f4", 1)]]),
    "record.json": ("record", [{"grid": grid("f4"), "name": "x"}]),
    **{f"{dtype}.npy": (dtype, [grid(dtype), None, grid(dtype, 3)[::2]]) for dtype in DTYPES},
    "when.npy": ("when", [NOON, None]),
    "span.npy": ("span", [datetime.timedelta(3, 4, 5)]),
    "photo.png": ("photo", [*PICTURES, None]),
    "views.mp": ("views", [PICTURES, [], None, [PICTURES[0], None]]),
    "label.cls": ("label", [1, -1, None], ClassLabel(names=["no", "yes"])),
    "small.cls": ("small", [-3], Value("int8")),
    "single.json": ("single", [0.1], Value("float32")),
    "unset.txt": ("unset", [None], Value("large_string")),
    "vector.npy": ("vector", [[0.1, NAN], [], None], List(Value("float32"))),
    "holes.json": ("holes", [[0.1], [None, 0.3]], List(Value("float32"))),
    "ragged.json": ("ragged", [[[1]], [[1], [2, 3]]], List(List(Value("int32")))),
    "plane.npy": ("plane", [grid("i8").tolist()], Array2D((2, 3), "int64")),
    "any.json": ("any", [{"a": 1}, {"b": 2}, [True]], Json()),
    "inner.json": ("inner", [{"x": {"a": 1}}, {"x": {"b": 2}}], {"x": Json()}),
    "page.mp": ("page", [{"n": 1, "scan": PICTURES[0]}], {"n": Value("int32"), "scan": Image()}),
}  # fmt: skip
ROWS = 6


def rotated(values):
    return [values[row % len(values)] for row in range(ROWS)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Two folders, from plain dicts and from a `Dataset`, each with its values by field."""
    plain = {name: rotated(values) for name, values, *typed in COLUMNS.values() if not typed}
    typed = Dataset.from_dict(
        {name: rotated(values) for name, values, *typed in COLUMNS.values() if typed},
        Features({name: typed[0] for name, _, *typed in COLUMNS.values() if typed}),
    )
    root = tmp_path_factory.mktemp("written")
    write(({name: plain[name][row] for name in plain} for row in range(ROWS)), root / "plain")
    write(typed, root / "typed")
    return {
        root / folder: {
            field: source[name] for field, (name, *_) in COLUMNS.items() if name in source
        }
        for folder, source in {"plain": plain, "typed": typed[:]}.items()
    }


def assert_reads_back(rows, expected):
    assert set(rows[0]) == {*expected, "__key__", "__url__"}
    for field, values in expected.items():
        assert exactly(row[field] for row in rows) == exactly(values), field


def test_each_kind_of_value_reads_back(written, streaming):
    for folder, expected in written.items():
        assert_reads_back(list(load(folder, streaming=streaming)), expected)


def test_each_kind_of_value_reads_back_without_this_package(written, tmp_path):
    times = Dataset(TIMES).remove_columns("scans")
    write(times, tmp_path / "times")
    (cached, _), *others = load_with_stock([tmp_path / "times", *written])
    assert [list(row.values())[:6] for row in cached["train"]] == [list(r.values()) for r in times]
    for results, expected in zip(others, written.values(), strict=True):
        for splits in results:
            assert not isinstance(splits, str), splits
            assert_reads_back(splits["train"], expected)


def test_features_and_dtypes_are_kept(written):
    plain, typed = (load(folder, streaming=True) for folder in written)
    assert typed.features["label.cls"] == ClassLabel(names=["no", "yes"])
    assert plain.features["views.mp"] == List(Image())
    row = next(iter(plain))
    assert [row[f"{dtype}.npy"].dtype.name for dtype in DTYPES] == [
        np.dtype(d).name for d in DTYPES
    ]


def random_values(rng, depth=0):
    """A function that draws values of one random shape, which the reader has no need to widen."""
    scalars = [
        lambda: rng.choice(
            ["", "007", "\ufeffa", "é\n", '"\\', "\udc80", "null"][: rng.randint(1, 7)]
        ),
        lambda: rng.choice([0, -1, 2**53 + 1, 2**63, -(10**30)][: rng.randint(1, 5)]),
        lambda: rng.choice([rng.random(), NAN, INF, -0.0, 1e300]),
        lambda: rng.random() < 0.5,
        lambda: rng.choice(["a", 1, True, [2], "1"]),
    ]
    shape = rng.randrange(4 if depth < 3 else 2)
    if shape == 2:
        item = random_values(rng, depth + 1)
        draw = lambda: [item() for _ in range(rng.randrange(3))]  # noqa: E731
    elif shape == 3:
        items = {key: random_values(rng, depth + 1) for key in rng.sample("abc", rng.randint(1, 3))}
        draw = lambda: {key: item() for key, item in items.items()}  # noqa: E731
    else:
        draw = rng.choice(scalars)
    return lambda: None if rng.random() < 0.2 else draw()


@pytest.mark.parametrize("seed", range(8))
def test_random_values_read_back(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    draws = {
        f"c{n}.{rng.choice(['txt', 'cls', 'json', 'npy', 'x'])}": random_values(rng)
        for n in range(30)
    }
    draws["bytes"] = lambda: rng.choice([None, rng.randbytes(rng.randrange(600))])
    rows = [{name: draw() for name, draw in draws.items()} for _ in range(rng.randint(1, 12))]
    write(rows, tmp_path / "out", shard_size="60kB")
    for streaming in (False, True):
        found = list(load(tmp_path / "out", streaming=streaming))
        for name, field in zip(draws, found[0], strict=False):
            assert field.startswith(name)
            assert exactly(row[field] for row in found) == exactly(row[name] for row in rows), name

    # With a batch for each row, every column is widened after members have been made.
    monkeypatch.setattr(writer_rows, "BATCH_SIZE", 1)
    write(rows, tmp_path / "late", shard_size="60kB")
    assert members_in(tmp_path / "late") == members_in(tmp_path / "out")


@pytest.mark.parametrize(
    "values",
    [
        [grid("f4"), [[1.5], []]],
        [grid("i2"), grid("i2")[0]],
        [[], [grid("f4")]],
        [[], [b"a"]],
        [{"a": grid("u1")}, {"a": grid("u1"), "b": "c"}],
        [{"a": 1, "b": None}, {"a": "x", "b": b"y"}],
    ],
)
def test_a_late_value_changes_the_members_before_it(tmp_path, monkeypatch, values):
    rows = [{"x": value} for value in values]
    write(rows, tmp_path / "whole")
    monkeypatch.setattr(writer_rows, "BATCH_SIZE", 1)
    write(rows, tmp_path / "late")
    assert members_in(tmp_path / "late") == members_in(tmp_path / "whole")


@pytest.mark.parametrize("value", ["a", 1, 0.5, b"a", PICTURES[0]], ids=lambda v: type(v).__name__)
def test_a_sample_of_none_alone_is_kept(tmp_path, value, streaming):
    write([{"x": None}, {"x": value}, {}], tmp_path / "out")
    rows = list(load(tmp_path / "out", streaming=streaming))
    assert exactly(next(iter(row.values())) for row in rows) == exactly([None, value, None])


def test_the_samples_of_the_webdataset_library_are_written_as_they_are(tmp_path, streaming):
    files = {"txt": b"caf\xc3\xa9", "json": b'{ "a": 1 }', "cls": b"007", "png": image_bytes()}
    files |= {"npy": npy_bytes(grid("f2")), "meta.json.gz": gzip.compress(b"[1]")}
    members = [(f"{key}.{field}", data) for key in "ab" for field, data in files.items()]
    shard = write_tar(tmp_path / "in.tar", members)
    write(webdataset.WebDataset(shard, shardshuffle=False), tmp_path / "out")
    assert members_in(tmp_path / "out") == members
    row = next(iter(load(tmp_path / "out", streaming=streaming)))
    found = [row[field] for field in ("txt", "json", "cls", "npy", "meta.json.gz")]
    assert exactly(found) == exactly(["café", {"a": 1}, 7, grid("f2"), [1]])


def test_the_missing_values_of_pandas_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_rows, "BATCH_SIZE", 1)
    frame = pd.DataFrame({"txt": [None, "NaN", None], "tags": [NAN, ["a"], NAN]})
    frame["cls"] = pd.array([None, 4, None], "Int64")
    rows = [row._asdict() for row in frame.itertuples(index=False)]
    assert np.isnan(rows[0]["txt"])
    rows[0]["score"], rows[1]["score"] = NAN, 2
    write(rows, tmp_path / "out")
    assert [(name[8:], data) for name, data in members_in(tmp_path / "out")] == [
        ("0.score.json", b"NaN"),
        *(("1.txt", b"NaN"), ("1.tags.json", b'["a"]'), ("1.cls", b"4"), ("1.score.json", b"2")),
        ("2.tags.json", b"null"),
    ]


def test_values_of_other_libraries_become_plain_ones(tmp_path):
    import torch

    colour = enum.IntEnum("Colour", "RED")
    row = {"a": np.int16(3), "b": np.float32(0.1), "c": np.str_("x"), "d": colour.RED, "e": (1, 2)}
    row |= {"f": torch.tensor(4), "g": torch.ones(2, dtype=torch.bfloat16), "h": np.array(["y"])}
    write([row], tmp_path / "out")
    [found] = load(tmp_path / "out").remove_columns(["__key__", "__url__"])
    assert list(found) == [
        "a.cls",
        "b.json",
        "c.txt",
        "d.cls",
        "e.json",
        "f.cls",
        "g.npy",
        "h.json",
    ]
    assert list(found.values()) == [3, float(np.float32(0.1)), "x", 1, [1, 2], 4, [1, 1], ["y"]]


TIMES = pa.table(
    {
        "nanos": pa.array([None, 1, 1_700_000_000_123_456_789], pa.timestamp("ns")),
        "zoned": pa.array([None, -(10**13), 1], pa.timestamp("ms", "Asia/Tokyo")),
        "day": pa.array([None, -1, 20_000], pa.date32()),
        "price": pa.array([None, decimal.Decimal("-0.10"), 7], pa.decimal128(5, 2)),
        "edits": pa.array([None, [], [1, None]], pa.list_(pa.timestamp("ns"))),
        "post": pa.array([None, {"at": NOON, "by": "2024-01-01"}, {"by": "b"}]),
        "scans": pa.array([None, [], [Image().encode_example(image_bytes())]], pa.list_(Image()())),
    }
)


@pytest.mark.parametrize("infer_samples", [1, 1000])
def test_the_card_types_times_and_decimals_wherever_they_begin(tmp_path, streaming, infer_samples):
    write(Dataset(TIMES).cast_column("scans", List(Image())), tmp_path / "out")
    options = {"streaming": streaming, "infer_samples": infer_samples}
    found = next(load(tmp_path / "out", **options).with_format("arrow").iter(3))
    assert found.columns[:6] == TIMES.columns[:6]
    assert found["scans.mp"][2][0]["bytes"].as_py() == image_bytes()


def test_times_and_decimals_need_no_feature(tmp_path, streaming):
    zone = datetime.timezone(datetime.timedelta(hours=5, seconds=1))
    row = [NOON.replace(tzinfo=zone), NOON.date(), decimal.Decimal("1.5"), {"at": NOON}]
    write([dict(zip("abcd", row, strict=True))], tmp_path / "out")
    [found] = load(tmp_path / "out", streaming=streaming)
    assert [found[field] for field in ("a.txt", "b.txt", "c.txt", "d.json")] == row


def test_a_generator_may_reuse_what_it_has_yielded(tmp_path):
    def rows(row={"array": np.zeros(1), "list": [0]}):  # noqa: B006, B008
        for number in range(3):
            row["array"][0] = row["list"][0] = number
            yield row

    write(rows(), tmp_path / "out")
    found = load(tmp_path / "out")[:]
    assert found["array.npy"] == found["list.json"] == [[0], [1], [2]]


def endless():
    nest = []
    nest.append(nest)
    return nest


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([decimal.Decimal("1e-30")], "data loss"),
        ([decimal.Decimal("NaN")], "NaN"),
        ([NOON.date(), "2024-02-29"], "date or decimal"),
        ([{"a": NOON, "b": NOON}, {"a": NOON, "b": "x"}], "mixed types"),
        ([NOON.time()], "type time"),
        ([{1: "a"}], "keys are not strings"),
        ([{"a"}], "type set"),
        ([np.zeros(2, complex)], "complex128"),
        ([endless()], "limit of 256 levels"),
        ([10**5000], "digits"),
        (["a", b"a"], "type bytes"),
        ([PICTURES[0], "a"], "type image"),
        ([{"long": np.timedelta64(1, "ns"), "who": "a"}], "timedelta64"),
        ([{"a": b"a", "b": 1}, {"a": b"a", "b": b"b"}], "bytes"),
        ([PICTURES[0].convert("HSV")], "HSV"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_what_would_not_read_back_is_refused_by_name(tmp_path, values, cause):
    with pytest.raises(WebDatasetError, match=rf"key '0+\d'.*'odd'.*{cause}"):
        write([{"odd": value} for value in values], tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "row",
    [
        {"a/b": 1},
        {"..\\b": 1},
        {"": 1},
        {"a\n": 1},
        {7: 1},
        {"a": "", "a.txt": ""},
        {"a": 1, "A": 2},
    ],
)
def test_a_name_that_would_not_read_back_is_refused(tmp_path, row):
    with pytest.raises(WebDatasetError, match=re.escape(repr(next(iter(row))))):
        write([row], tmp_path / "out")
