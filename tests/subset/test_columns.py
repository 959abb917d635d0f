"""`columns` that lift JSON keys and gather numbered members."""

# ruff: noqa: F811

import gzip
import json

import datasets
import numpy as np
import pytest

from tests.reader.routes import cached, mode, stream  # noqa: F401
from tests.support import image_bytes, npy_bytes
from webdataset_builder import SampleError, SchemaError


def objects(*values):
    return [(f"{n}.json", json.dumps(value).encode()) for n, value in enumerate(values)]


def test_keys_are_lifted_and_a_field_of_that_very_name_wins(mode):
    members = objects(
        {"score": 1, "id": "a", "size": {"w": 3}, "a.b": 1, "txt": "lifted"},
        {"score": 0.5, "id": "b", "size": None},
        [],
    )
    members.insert(1, ("0.json.txt", b"own"))
    columns = {"s": "json.score", "id": "json.id", "w": "json.size.w", "ab": "json.a.b"}
    ds = mode.load(members, columns=columns | {"t": "json.txt", "either": "json.no;json.id"})
    assert ds.features["s"] == datasets.Value("float64")
    assert [list(row.values())[:6] for row in ds] == [
        [1.0, "a", 3, 1, "own", "a"],
        [0.5, "b", None, None, None, "b"],
        [None] * 6,
    ]


def test_a_lifted_key_drifts_as_a_column_does(cached, stream):
    members = objects({"score": 1}, {"score": 2}, {"score": 2.5})
    options = {"columns": ["json.score"], "infer_samples": 2}
    assert cached.column("json.score", members, **options) == [1, 2, 2.5]
    with pytest.raises(SchemaError, match=r"2\.5"):
        stream.rows(members, **options)


def test_an_absent_key_follows_missing(stream):
    members = [(f"{n}.gz", gzip.compress(v)) for n, v in objects({"A": 1}, {}, {"A": 3})]
    options = {"columns": {"a": "JSON.gz.A"}, "case_sensitive": False}
    ds = stream.load(members, missing="skip", shuffle=2, **options)
    assert (len(ds), sorted(row["a"] for row in ds)) == (2, [1, 3])
    with pytest.raises(SampleError, match="key '1': the sample has no value for the column 'a'"):
        stream.rows(members, missing="raise", **options)


@pytest.mark.parametrize("media", ["embed", "reference"])
def test_frames_are_a_list_of_images_in_natural_order(cached, media):
    members = [(f"a.frame_{n}.png", image_bytes(size=(n, 2))) for n in (10, 2, 1)]
    members += [("a.txt", b"a"), ("b.txt", b"b"), ("c.frame_07.png", image_bytes(size=(7, 2)))]
    ds = cached.load(members, columns={"all": "frame_*.png", "two": "frame_2.png"}, media=media)
    assert ds.features["all"] == datasets.List(datasets.Image())
    assert [row["all"] and [f.width for f in row["all"]] for row in ds] == [[1, 2, 10], None, [7]]
    assert ds[0]["two"].width == 2
    assert (ds.data["all"][0][0]["bytes"].as_py() is None) == (media == "reference")


def test_a_sample_may_have_more_frames_than_the_limits_on_fields(mode):
    members = [(f"a.{n}.cls", b"%d" % n) for n in reversed(range(8300))]
    members += [("b.late_1.cls", b"1")]
    assert mode.column("n", members, columns={"n": "*.cls"}) == [list(range(8300)), [1]]


def test_gathered_arrays_and_objects_keep_their_types(stream):
    members = [(f"a.v{n}.npy", npy_bytes(np.full(2, n, "f2"))) for n in range(2)]
    members += [("a.m1.json", b'{"x": 1}'), ("a.m0.json", b'{"x": 0.5}')]
    [row] = stream.rows(members, columns={"v": "v*.npy", "m": "m*.json"})
    assert [(v.dtype, v.tolist()) for v in row["v"]] == [("f2", [0, 0]), ("f2", [1, 1])]
    assert row["m"] == [{"x": 0.5}, {"x": 1.0}]


def test_real_names_with_stars_and_dots_stay_fields(stream):
    members = {"a.x*.txt": b"star", "a.xy.txt": b"other", "a.msg.png": image_bytes(), "a.msg": b"1"}
    ds = stream.load(members, columns=["x*.txt", "msg.png"])
    assert ds.features["msg.png"] == datasets.Image()
    assert [row["x*.txt"] for row in ds] == ["star"]


def test_a_pattern_that_gathers_several_kinds_is_reported(stream):
    with pytest.raises(SchemaError, match=r"'a\.f2\.txt'.*no image.*Narrow the pattern"):
        stream.rows({"a.f1.png": image_bytes(), "a.f2.txt": b"x"}, columns={"f": "f*"})
