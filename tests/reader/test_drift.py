"""Schemas that drift: a cache widens, a stream reports."""

import json
import warnings

import numpy as np
import pytest

from tests.reader.routes import cached, mode, stream  # noqa: F401
from tests.support import image_bytes, keys, npy_bytes, ours, write_tar
from webdataset_builder import WebDataset, WebDatasetError

# ruff: noqa: F811

MISFITS = {
    "float": [1, 1.75],
    "boxes": [[1, 2, 3, 4], [0.1, 0.2, 0.9, 0.8]],
    "digits": [7, "007"],
    "number": ["007", 7],
    "truth": [True, 7],
    "one": [1, True],
    "list": ["x", ["x", "y"]],
    "mixed": [["x"], ["x", 1]],
    "long": [0.5, 2**53 + 1],
    "after long": [2**53 + 1, 0.5],
    "huge": [1, 2**63],
    "object": [{"b": 1}, [1]],
    "surrogate": ["x", "\ud83d"],
}
FITS = {
    "null": [None, "123", 0.1 + 0.2, {"b": [1]}],
    "there and back": [None, "x", 1],
    "empty": [[], [1.5], ["x", None]],
    "nested": [[[]], [[None], [1, "x"]]],
    "int": [0.5, 2],
    "date": ["2020-01-01", "2020-01-01T10:00:00"],
    "nan": [0.5, float("nan"), float("-inf")],
    "long int": [1, 2**53 + 1],
}


def json_members(values, start=0):
    return [(f"{n}.json", json.dumps(value).encode()) for n, value in enumerate(values, start)]


def exactly(value):
    """Tells True from 1, and NaN equals itself. An integer may come back as an equal float."""
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(exactly, value))
    return (repr(value),) if isinstance(value, bool) or value != value else value


@pytest.mark.parametrize("values", (MISFITS | FITS).values(), ids=MISFITS | FITS)
def test_variety_that_inference_saw_is_exact(mode, values):
    members = json_members({"a": value} for value in values)
    members += [(f"{n}.jsn", json.dumps(value).encode()) for n, value in enumerate(values)]
    rows = mode.rows(sorted(members))
    assert exactly([row["json"]["a"] for row in rows]) == exactly(values)
    assert exactly([row["jsn"] for row in rows]) == exactly(values)


@pytest.mark.parametrize("values", (MISFITS | FITS).values(), ids=MISFITS | FITS)
def test_a_cache_widens_for_late_values(cached, values):
    shards = [json_members([{"a": value}], n) for n, value in enumerate(values)]
    found = cached.column("json", *shards, infer_samples=1)
    assert exactly(found) == exactly([{"a": value} for value in values])


@pytest.mark.parametrize("values", FITS.values(), ids=FITS)
def test_late_values_that_fit_a_stream(stream, values):
    objects = [{"a": value} for value in values]
    found = stream.column("json", json_members(objects), infer_samples=1)
    assert exactly(found) == exactly(objects)


@pytest.mark.parametrize("values", MISFITS.values(), ids=MISFITS)
def test_late_misfits_in_a_stream_follow_on_error(stream, values):
    members = json_members({"a": value} for value in [*values, values[0]])
    rows = iter(stream.load(members, infer_samples=1))
    assert next(rows)["__key__"] == "0"
    with pytest.raises(WebDatasetError, match=r"member '1\.json'.*infer_samples='all'"):
        next(rows)
    assert keys(stream.rows(members, infer_samples=1, on_error="skip")) == ["0", "2"]


def test_late_fields_and_keys_in_a_cache(cached):
    first = [("a.jpg", image_bytes(format="JPEG")), ("a.json", b'{"x": {"y": 1}}')]
    later = {"b.png": image_bytes(), "b.json": b'{"x": {"z": 2}, "w": 3}', "c.JPG": first[0][1]}
    rows = cached.rows(first, later, infer_samples=1)
    assert [[name for name in ("jpg", "png", "JPG") if row[name]] for row in rows] == [
        ["jpg"],
        ["png"],
        ["JPG"],
    ]
    assert rows[1]["json"] == {"x": {"y": None, "z": 2}, "w": 3}


def test_late_fields_and_keys_in_a_stream_follow_on_unknown_field(stream):
    late = {"json": b'{"x": [{"y": 1, "z": 2}], "w": 3}', "txt": b"new"}
    members = [("0.json", b'{"x": [{"y": 1}]}')]
    members += [(f"{n}.{field}", data) for n in range(1, 200) for field, data in late.items()]
    with pytest.warns(UserWarning, match="infer_samples='all'") as caught:
        values = stream.column("json", members, infer_samples=1, on_unknown_field="warn")
    assert values == [{"x": [{"y": 1}]}] * 200
    named = [str(warning.message).split("is not in")[0].split()[-1] for warning in caught]
    assert sorted(named) == ["'json.w'", "'json.x[].z'", "'txt'"]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert len(stream.rows(members, infer_samples=1, on_unknown_field="ignore")) == 200
    rows = iter(stream.load(members, infer_samples=1, on_unknown_field="raise"))
    assert next(rows)["__key__"] == "0"
    with pytest.raises(WebDatasetError, match="key '1'"):
        next(rows)
    assert stream.column("txt", members, infer_samples="all") == [None] + ["new"] * 199


def test_warnings_about_unknown_keys_are_bounded(stream):
    with pytest.warns(UserWarning, match="is not in") as caught:
        stream.rows(
            json_members({f"k{n}": n} for n in range(1500)),
            infer_samples=1,
            on_unknown_field="warn",
        )
    assert len(caught) == 1000
    assert "No more" in str(caught[-1].message)


def test_each_split_is_inferred(tmp_path, streaming):
    files = {
        "train": write_tar(tmp_path / "train.tar", {"a.txt": b"a", "a.cls": b"1"}),
        "test": write_tar(tmp_path / "test.tar", {"b.txt": b"b"}),
    }
    splits = ours(files, split=None, streaming=streaming, infer_samples=1)
    assert [row["cls"] for name in files for row in splits[name]] == [1, None]


def test_keys_used_as_data_stay_json(mode):
    objects = [{"id": n, "scores": {f"word{n}": n / 7}} for n in range(1500)]
    assert mode.column("json", json_members(objects)) == objects


def test_keys_that_turn_out_to_be_data_in_a_cache(cached):
    objects = [{f"word{n}": n / 7} for n in range(600)]
    assert cached.column("json", json_members(objects), infer_samples=5) == objects


@pytest.mark.parametrize(
    "arrays",
    [
        [np.array([1, 2]), np.array([0.5, 1.75])],
        [np.array([255], "u1"), np.array([-1], "i1"), np.array([0.1], "f4")],
        [np.array([2**53 + 1]), np.array([0.5])],
        [np.array([2**64 - 1], "u8"), np.array([-1])],
        [np.array([1.5]), np.array([[1.5], [2.5]]), np.array(3.5)],
        [np.array([True]), np.array([7])],
    ],
    ids=["float", "small", "long", "unsigned", "ndim", "bool"],
)
def test_arrays_widen(mode, arrays):
    shards = [{f"{n}.npy": npy_bytes(array)} for n, array in enumerate(arrays)]
    found = mode.column("npy", *shards, infer_samples=9 if mode.streaming else 1)
    found = [value.tolist() if isinstance(value, np.ndarray) else value for value in found]
    assert exactly(found) == exactly([array.tolist() for array in arrays])


def test_a_late_float_array_in_a_stream_is_not_truncated(stream):
    members = {"a.npy": npy_bytes(np.array([1])), "b.npy": npy_bytes(np.array([1.75]))}
    with pytest.raises(WebDatasetError, match=r"b\.npy.*float64"):
        stream.rows(members, infer_samples=1)


def test_labels_widen_to_their_own_spelling(cached):
    shards = [{"a.cls": b"007"}, {"b.cls": b"0" + b"9" * 30}, {"c.cls": b"cat\n"}]
    assert cached.column("cls", *shards, infer_samples=1) == ["007", "0" + "9" * 30, "cat"]
    assert cached.column("cls", *shards[:2], infer_samples=1) == [7, int("9" * 30)]


def test_labels_among_other_values(cached):
    shards = [{"a.cls": b"cat"}, {"b.json": b'{"x": 1}'}, {"c.cls": b"7"}]
    found = cached.column("y", *shards, columns={"y": "cls;json"}, infer_samples=1)
    assert found == ["cat", {"x": 1}, 7]


DRIFTING = [None, 1, 1.5, "x", [1], {"b": 1}]


def drifting_splits(folder):
    urls = [
        write_tar(folder / f"{n}.tar", [*json_members([{"a": value}], n), (f"{n}.f{n}", b"x")])
        for n, value in enumerate(DRIFTING)
    ]
    return {"train": urls[:4], "test": urls[4:]}


def test_any_amount_of_drift_costs_one_more_pass(tmp_path, monkeypatch):
    passes, generate = [], WebDataset._generate_tables
    monkeypatch.setattr(
        WebDataset,
        "_generate_tables",
        lambda self, shards: passes.extend(shard.url for shard in shards) or generate(self, shards),
    )
    files = drifting_splits(tmp_path)
    ours(files, split=None, infer_samples=1)
    assert passes == (files["train"] + files["test"]) * 2


def test_processes_agree_on_the_widened_schema(tmp_path):
    rows = ours(drifting_splits(tmp_path), split="train+test", infer_samples=1, num_proc=2)
    assert [row["json"]["a"] for row in rows] == DRIFTING
    assert [row[f"f{n}"] for n, row in enumerate(rows)] == [b"x"] * 6


def test_processes_that_each_widen_a_null_differently(tmp_path):
    values = [None, "x", None, 1]
    urls = [write_tar(tmp_path / f"{n}.tar", json_members([v], n)) for n, v in enumerate(values)]
    assert list(ours(urls, infer_samples=1, num_proc=2)["json"]) == values


def test_default_inference_stops_at_16_mb_but_not_before_five_samples(stream):
    def members(count, size):
        return [*((f"{n}.bin", bytes(size)) for n in range(count)), (f"{count - 1}.txt", b"")]

    assert "txt" in stream.load(members(5, 5 << 20)).features
    assert "txt" not in stream.load(members(20, 1 << 20)).features
    assert "txt" in stream.load(members(20, 1 << 20), infer_samples=1000).features
