"""Fields and JSON keys that first appear after the samples that a stream's features come from."""

import datetime
import json
import warnings

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from torch.utils.data import DataLoader

from tests.servers import serve_hub
from tests.support import image_bytes, npy_bytes, ours, write_tar
from webdataset_builder import SchemaError

pytestmark = pytest.mark.filterwarnings("error:Tables and tensors")
COUNT = 40


def meta(n):
    turns = [{"say": "a"}, {"say": "b"} | ({"image": n} if n % 4 == 3 else {})]
    return {"n": n, "turns": turns} | ({"big": [1] * n, "none": None} if n % 5 == 4 else {})


def expected(n):
    return {"json": meta(n), "cls": n} | ({"txt": f"late {n}"} if n % 3 == 2 else {})


@pytest.fixture
def load(tmp_path):
    def members(numbers):
        for n in numbers:
            for field, value in expected(n).items():
                yield (
                    f"{n}.{field}",
                    (json.dumps(value) if field == "json" else str(value)).encode(),
                )

    halves = range(COUNT // 2), range(COUNT // 2, COUNT)
    shards = [write_tar(tmp_path / f"{n}.tar", members(half)) for n, half in enumerate(halves)]
    return lambda **options: ours(shards, streaming=True, infer_samples=2, **options)


def foreign(stream):
    rows = datasets.IterableDataset.from_generator(lambda: iter(()), features=stream.features)
    return datasets.concatenate_datasets([stream, rows])


def by_number(rows):
    plain = ({k: v for k, v in row.items() if not k.startswith("__")} for row in rows)
    return sorted(plain, key=lambda row: row["cls"])


STEPS = {
    "none": lambda s: s,
    "shuffle": lambda s: s.shuffle(seed=0, buffer_size=9),
    "map": lambda s: s.map(lambda row: row),
    "filter": lambda s: s.filter(bool),
    "column filter": lambda s: s.filter(lambda n: n >= 0, input_columns="cls"),
    "rename": lambda s: s.rename_column("json", "j").rename_column("j", "json"),
    "remove": lambda s: s.remove_columns("__url__"),
    "cast": lambda s: s.cast_column("cls", datasets.Value("int32")),
    "halves": lambda s: datasets.concatenate_datasets([s.take(7), s.skip(7)]),
    "interleave": lambda s: datasets.interleave_datasets(
        [s.shard(2, 0), s.shard(2, 1)], stopping_strategy="all_exhausted_without_replacement"
    ),
    "foreign": foreign,
}


@pytest.mark.parametrize("shuffle", [0, 16])
@pytest.mark.parametrize("step", STEPS)
def test_plain_rows_carry_them(load, step, shuffle):
    assert by_number(STEPS[step](load(shuffle=shuffle))) == list(map(expected, range(COUNT)))


@pytest.mark.parametrize("step", [step for step in STEPS if step != "map"])
def test_a_stream_that_is_stored_stops_before_it_loses_one(load, tmp_path, step):
    with pytest.raises(SchemaError, match=r"would be lost.*infer_samples='all'"):
        STEPS[step](load()).to_parquet(tmp_path / "out.parquet")
    assert not (tmp_path / "out.parquet").exists()


def test_after_a_map_the_first_rows_give_the_features_and_later_fields_stop_it(tmp_path):
    members = {f"{n}.cls": b"1" for n in range(1200)} | {"1199.txt": b"late"}
    stream = ours(write_tar(tmp_path / "a.tar", members), streaming=True).map(lambda row: row)
    with pytest.raises(SchemaError, match=r"'txt'.*would be lost"):
        stream.to_parquet(tmp_path / "out.parquet")


def test_columns_without_late_values_are_stored(load, tmp_path):
    load().select_columns("cls").to_json(tmp_path / "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"cls": n} for n in range(COUNT)]


@pytest.mark.parametrize("step", ["none", "shuffle", "filter", "interleave", "foreign"])
@pytest.mark.parametrize("format", ["arrow", "numpy", "torch"])
def test_tables_and_tensors_keep_the_features_and_say_so(load, step, format):
    stream = STEPS[step](load()).with_format(format)
    with pytest.warns(UserWarning, match="leave out") as warned:
        batches = list(stream.iter(7))
    assert any("'txt'" in str(warning.message) for warning in warned)
    names = {tuple(batch.column_names if format == "arrow" else batch) for batch in batches}
    assert names == {tuple(stream.features)}
    assert sum(len(batch["cls"]) for batch in batches) == COUNT


def test_chosen_columns_keep_their_late_keys_and_no_late_field(load):
    assert list(load().select_columns("json")) == [{"json": meta(n)} for n in range(COUNT)]
    rows = load().filter(lambda value: "big" in value, input_columns="json")
    assert [row["cls"] for row in rows] == list(range(4, COUNT, 5))


@pytest.mark.parametrize("batched", [False, True])
def test_a_map_that_removes_all_columns_removes_late_ones(load, batched):
    stream = load()
    names = stream.column_names
    rows = stream.map(lambda row: {"y": row["cls"]}, batched=batched, remove_columns=names)
    assert list(rows) == [{"y": n} for n in range(COUNT)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("step", ["none", "map"])
@pytest.mark.parametrize("size", [1, 4])
def test_torch_collates_the_rows(load, step, workers, size):
    warnings.filterwarnings("ignore", "Tables and tensors")
    batches = list(DataLoader(STEPS[step](load()), size, num_workers=workers))
    assert sorted(n for batch in batches for n in batch["json"]["n"].tolist()) == list(range(COUNT))


def test_a_late_field_that_a_map_gives_every_row_is_collated(load):
    stream = load().map(lambda row: {"txt": row.get("txt", "")}, remove_columns="json")
    texts = [text for batch in DataLoader(stream, 4) for text in batch["txt"]]
    assert texts == [expected(n).get("txt", "") for n in range(COUNT)]


def test_each_kind_of_member_arrives_as_it_would_in_a_column(tmp_path):
    late = {
        "png": image_bytes(),
        "npy": npy_bytes(np.arange(6, dtype="f2").reshape(2, 3)),
        "json": rb'["\ud800", 123456789012345678901234567890]',
        "cls": b"007",
        "bin": b"\xff",
    }
    shard = write_tar(tmp_path / "a.tar", {"a.txt": b""} | {f"b.{f}": d for f, d in late.items()})
    _, row = ours(shard, streaming=True, infer_samples=1)
    _, seen = ours(shard, streaming=True)
    for name in late:
        assert type(row[name]) is type(seen[name])
        np.testing.assert_array_equal(row[name], seen[name], strict=True)


def test_late_keys_of_gathered_members_and_late_side_columns(tmp_path):
    members = {"a.0.json": b'{"x": 0}', "b.0.json": b'{"x": 1}', "b.1.json": b'{"x": 2, "y": 3}'}
    shards = [
        write_tar(tmp_path / "0.tar", members),
        write_tar(tmp_path / "1.tar", {"c.0.json": b"{}"}),
    ]
    day = datetime.date(2020, 1, 2)
    pa.parquet.write_table(pa.table({"key": ["a", "b"], "v": [1, 2]}), tmp_path / "0.parquet")
    pa.parquet.write_table(pa.table({"key": ["c"], "v": [3], "day": [day]}), tmp_path / "1.parquet")
    options = {"columns": {"all": "*.json"}, "join": str(tmp_path / "*.parquet")}
    _, second, third = ours(shards, streaming=True, infer_samples=1, **options)
    assert (second["all"], third["day"]) == ([{"x": 1}, {"x": 2, "y": 3}], day)


def test_a_resumed_stream_has_them(load):
    stream = load(shuffle=16)
    rows = iter(stream)
    first = [next(rows) for _ in range(13)]
    resumed = load(shuffle=16)
    resumed.load_state_dict(stream.state_dict())
    assert by_number([*first, *resumed]) == list(map(expected, range(COUNT)))


def test_push_to_hub_stops_before_it_uploads(load, tmp_path):
    (tmp_path / "org/repo").mkdir(parents=True)
    with serve_hub(tmp_path) as hub, pytest.raises(SchemaError, match="would be lost"):
        load().push_to_hub("org/repo", token=False)
    assert {request.method for request in hub.requests} <= {"GET", "HEAD"}
