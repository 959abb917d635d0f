"""Any generated dataset, written and loaded, equals itself in values and in features."""

import datetime
import decimal
import random

import numpy as np
import pytest
from datasets import (
    Array2D,
    Audio,
    ClassLabel,
    Dataset,
    Features,
    Image,
    Json,
    LargeList,
    List,
    Value,
    interleave_datasets,
)

from tests.support import image_bytes, npy_bytes, ours, sound_bytes, write_tar
from tests.writer.folders import exactly, load, members_in
from webdataset_builder import SchemaError, write
from webdataset_builder._hf.features.schemas import adopt
from webdataset_builder._writer import rows as writer_rows

DAY = datetime.datetime(2024, 2, 29, 12)
LEAVES = [
    (Value("string"), ["", "007", "é\n", "null"]),
    (Value("large_string"), ["a", "\ufeffb"]),
    (Value("binary"), [b"", b"\0\xff"]),
    (Value("bool"), [True, False]),
    (Value("int8"), [-128, 0, 127]),
    (Value("uint32"), [0, 2**32 - 1]),
    (Value("int64"), [-(2**63), 2**53 + 1, 3]),
    (Value("uint64"), [0, 2**63 - 1]),
    (Value("float16"), [0.5, -2.0]),
    (Value("float32"), [0.1, 2.0, float("inf")]),
    (Value("float64"), [0.1, -0.0, 1e300, float("nan")]),
    (Value("timestamp[ms]"), [DAY]),
    (Value("timestamp[s, tz=UTC]"), [DAY.replace(tzinfo=datetime.UTC)]),
    (Value("date32"), [DAY.date()]),
    (Value("decimal128(5, 2)"), [decimal.Decimal("-0.10")]),
    (ClassLabel(names=["no", "yes"]), [0, 1]),
    (Json(), [{"a": 1}, [True, "1"], 0.5, "123"]),
    (Image(), [{"bytes": image_bytes(n), "path": None} for n in range(2)]),
    (Audio(), [{"bytes": sound_bytes(frames=16), "path": None}]),
]
# `datasets` nests no array, and `write` refuses a duration inside a list.
UNNESTED = [
    (Array2D((2, 1), "int16"), [[[1], [2]], [[-3], [0]]]),
    (Value("duration[s]"), [datetime.timedelta(1, 2)]),
]


def column(rng, depth=0):
    """A random feature, and a function that draws its values."""
    shape = rng.randrange(5 if depth < 2 else 3)
    if shape == 3:
        item, draw_item = column(rng, depth + 1)
        feature = rng.choice([List, List, LargeList])(item)
        return feature, lambda: [draw_item() for _ in range(rng.randrange(3))]
    if shape == 4:
        items = {key: column(rng, depth + 1) for key in rng.sample("abc", rng.randint(1, 3))}
        feature = {key: item for key, (item, _) in items.items()}
        return feature, lambda: {key: draw() for key, (_, draw) in items.items()}
    # `datasets` does not reliably decode JSON in a list of lists, so such a list reads as JSON.
    innermost = [leaf for leaf in LEAVES if leaf[0] != Json()]
    feature, values = rng.choice((LEAVES + UNNESTED, LEAVES, innermost)[depth])
    return feature, lambda: rng.choice(values)


def stored(dataset):
    """The values by column, without the paths of media."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if key != "path"}
        return list(map(plain, value)) if isinstance(value, list) else value

    table = next(dataset.with_format("arrow").iter(1000))
    return [exactly(plain(values.to_pylist())) for values in table.columns]


@pytest.mark.parametrize("seed", range(6))
def test_a_typed_dataset(tmp_path, seed):
    rng = random.Random(seed)
    columns = {f"c{number}": column(rng) for number in range(12)}
    values = {}
    for name, (feature, draw) in columns.items():
        late = 0 if isinstance(feature, Array2D) else rng.randrange(8)
        values[name] = [None] * late + [draw() for _ in range(8 - late)]
    dataset = Dataset.from_dict(values, adopt(Features({n: f for n, (f, _) in columns.items()})))
    write(
        dataset.to_iterable_dataset() if seed % 2 else dataset, tmp_path / "out", shard_size="50kB"
    )
    for streaming in (False, True):
        found = load(tmp_path / "out", streaming=streaming, infer_samples=1)
        assert list(found.features.values())[:12] == list(dataset.features.values())
        assert stored(found)[:12] == stored(dataset)


def late_rows(rng, count=12):
    """Rows in which a field, a JSON key and another type each begin at a random row."""
    field, key, type_ = (rng.randrange(1, count) for _ in range(3))
    first, later = rng.sample([1, "a", [0.5], True], 2)
    rows = [{"__key__": f"k{n}", "json": {"a": n}, "any.json": first} for n in range(count)]
    for row in rows[field:]:
        row["txt"] = "late"
    for row in rows[key:]:
        row["json"]["b"] = [{"c": "late"}]
    for row in rows[type_:]:
        row["any.json"] = later
    return rows


def present(value):
    """A column's type gives every row its keys, as None where the row had none."""
    if isinstance(value, dict):
        return {k: present(v) for k, v in sorted(value.items()) if v is not None and k != "__url__"}
    return list(map(present, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(4))
def test_rows_with_a_late_field_key_and_type(tmp_path, monkeypatch, streaming, seed):
    monkeypatch.setattr(writer_rows, "BATCH_SIZE", 1)
    rows = late_rows(random.Random(seed))
    write(rows, tmp_path / "out", shard_size="20kB")
    found = load(tmp_path / "out", streaming=streaming, infer_samples=1)
    assert exactly(map(present, found)) == exactly(map(present, rows))
    assert found.features["json"] == {"a": Value("int64"), "b": List({"c": Value("string")})}


STEPS = {
    "nothing": lambda ds: ds,
    "format": lambda ds: ds.with_format("numpy"),
    "map": lambda ds: ds.map(lambda row: {}),
    "typed map": lambda ds: ds.map(lambda row: {}, features=ds.features),
    "formatted map": lambda ds: ds.map(lambda row: {}, features=ds.features).with_format("numpy"),
    "batched map": lambda ds: ds.map(lambda batch: {}, batched=True),
    "filter": lambda ds: ds.filter(lambda row: True),
    "shuffle": lambda ds: ds.shuffle(seed=0, buffer_size=2),
    "removed": lambda ds: ds.remove_columns("__url__"),
    "mixed": lambda ds: interleave_datasets([ds]),
}


@pytest.mark.parametrize("first", [{}, {"a.png": image_bytes()}], ids=["text", "media"])
@pytest.mark.parametrize("step", STEPS)
def test_a_stream_is_written_with_what_inference_did_not_see(tmp_path, step, first):
    members = first | {"a.json": b'{"a":1}', "b.json": b'{"a":2,"b":[{"c":3}]}', "b.txt": b"late"}
    members |= {"b.jpg": image_bytes(format="JPEG"), "b.flac": sound_bytes(), "b.cls": b"7"}
    members |= {"b.npy": npy_bytes(np.ones(2, "f2")), "b.bin": b"\0", "c.json": b'{"a":3}'}
    stream = ours(write_tar(tmp_path / "in.tar", members), streaming=True, infer_samples=1)
    write(STEPS[step](stream), tmp_path / "out")
    assert dict(members_in(tmp_path / "out")) == members
    assert load(tmp_path / "out").features == ours(str(tmp_path / "in.tar")).features


def test_a_stream_with_a_late_type_stops_with_the_remedy(tmp_path):
    shard = write_tar(tmp_path / "in.tar", {"a.cls": b"1", "b.cls": b"word"})
    with pytest.raises(SchemaError, match="infer_samples='all'"):
        write(ours(shard, streaming=True, infer_samples=1), tmp_path / "out")
    write(ours(shard, streaming=True, infer_samples="all"), tmp_path / "out")
    assert [row["cls.txt"] for row in load(tmp_path / "out")] == ["1", "word"]
