"""`with_format` gives stock's results: the same classes, dtypes, shapes and values."""

import json

import datasets
import jax
import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.hf.compare import assert_same, described
from tests.support import image_bytes, npy_bytes, ours, sound_bytes, stock, write_tar

TENSOR_FORMATS = ["torch", "jax", "numpy"]


def members(number):
    record = {
        "n": number,
        "x": number / 4,
        "flag": number % 2 == 0,
        "name": f"n{number}",
        "box": [0.5, number + 0.5],
        "ids": list(range(number % 3 + 1)),
        "grid": [[number, 1], [2, 3]],
        "tags": ["a", "b"],
        "maybe": None if number == 2 else number,
        "objects": [{"id": number}],
    }
    fields = {
        "cls": b"%d" % number,
        "txt": b"text %d" % number,
        "json": json.dumps(record).encode(),
        "bin": b"\0\1",
        "jpg": image_bytes(number, format="JPEG"),
        "grey.png": image_bytes(number, mode="L"),
        "bits.png": image_bytes(number, mode="1"),
        "deep.tif": image_bytes(number, format="TIFF", mode="I"),
        "float.tif": image_bytes(number, format="TIFF", mode="F"),
        "ragged.png": image_bytes(number, size=(4 + number // 5, 4)),
        "f8.npy": npy_bytes(np.full((2, 3), number / 3)),
        "u1.npy": npy_bytes(np.full(3, number, np.uint8)),
        "f4.npy": npy_bytes(np.full(3, number, np.float32)),
        "bool.npy": npy_bytes(np.array([True, False])),
        "ragged.npy": npy_bytes(np.arange(number % 2 + 1, dtype=np.int32)),
        "rows.npy": npy_bytes(np.ones((number % 2 + 1, 2), np.float32)),
        "flac": sound_bytes(number, 64),
    }
    missing = ("cls", "txt", "jpg", "f8.npy", "u1.npy") if number == 6 else ()
    return [(f"{number}.{field}", data) for field, data in fields.items() if field not in missing]


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    path = tmp_path_factory.mktemp("formats") / "a.tar"
    return write_tar(path, [member for number in range(8) for member in members(number)])


def views(dataset):
    found = {"rows": list(dataset), "batches": list(dataset.iter(4))}
    found["whole batches"] = list(dataset.iter(3, drop_last_batch=True))
    if isinstance(dataset, datasets.Dataset):
        found["columns"] = [{name: dataset[name][:] for name in dataset.column_names}]
        found["picked"] = [dataset[[3, 0]]]
    else:
        found["columns"] = [{"f4.npy": list(dataset["f4.npy"])}]
    return {
        (view, number, name): described(value)
        for view, items in found.items()
        for number, item in enumerate(items)
        for name, value in item.items()
    }


@pytest.mark.parametrize("format", TENSOR_FORMATS)
def test_rows_columns_and_batches(shard, streaming, format):
    expected = views(stock(shard, streaming=streaming).with_format(format))
    found = views(ours(shard, streaming=streaming).with_format(format))
    assert list(found) == list(expected)
    assert {
        key: (found[key], value) for key, value in expected.items() if found[key] != value
    } == {}


STEPS = {
    "map": lambda ds: ds.map(lambda row: {"next": row["f4.npy"] + 1}),
    "batched map": lambda ds: ds.map(lambda b: {"next": b["f4.npy"] + 1}, batched=True),
    "filter": lambda ds: ds.filter(lambda row: row["cls"] > 1),
    "filter on a column": lambda ds: ds.filter(lambda c: c.item() > 1, input_columns="cls"),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_steps_on_a_formatted_stream(shard, format, step):
    def rows(load):
        dataset = load(shard, streaming=True).select_columns(["cls", "jpg", "f4.npy", "txt"])
        return list(step(dataset.take(4).with_format(format)))

    assert_same(rows(ours), rows(stock))


@pytest.mark.parametrize("format", TENSOR_FORMATS)
def test_batch_on_a_formatted_stream(shard, format):
    def batches(load):
        dataset = load(shard, streaming=True).select_columns(["cls", "f8.npy", "txt"])
        return list(dataset.take(5).with_format(format).batch(2))

    assert_same(batches(ours), batches(stock))


@pytest.mark.parametrize("format", ["torch", "jax"])
def test_batch_stacks_images(shard, format):
    dataset = ours(shard, streaming=True).select_columns(["jpg"]).with_format(format)
    assert_same(next(iter(dataset.batch(4))), next(dataset.iter(4)))


def test_arrow(shard, streaming):
    def tables(load):
        dataset = load(shard, streaming=streaming).with_format("arrow")
        return [next(iter(dataset)), *dataset.iter(4)]

    # Stock's cache is the oracle here: its stream fails on a batch with a missing value.
    expected = stock(shard).with_format("arrow")
    assert tables(ours) == [expected[0], *expected.iter(4)]


def test_pandas(shard, streaming):
    def frames(dataset):
        dataset = dataset.with_format("pandas")
        return [
            {name: (str(frame[name].dtype), frame[name].tolist()) for name in frame}
            for frame in (next(iter(dataset)), *dataset.iter(4))
        ]

    names = ["cls", "txt", "json", "jpg", "f8.npy", "__key__"]
    expected = frames(stock(shard).select_columns(names))
    assert_same(frames(ours(shard, streaming=streaming).select_columns(names)), expected)


def test_arrow_batches_span_shards(shard):
    batches = list(ours([shard, shard], streaming=True).with_format("arrow").iter(5))
    assert list(map(len, batches)) == [5, 5, 5, 1]
    assert pa.concat_tables(batches)["txt"].to_pylist()[7:9] == ["text 7", "text 0"]


def test_torch_takes_dtype_and_device(shard):
    dataset = ours(shard).select_columns(["jpg", "f8.npy"])
    batch = dataset.with_format("torch", dtype=torch.float16, device="meta")[:2]
    assert {(t.dtype, t.device.type) for t in batch.values()} == {(torch.float16, "meta")}


def test_jax_takes_a_device(shard):
    second = jax.devices()[1]
    row = ours(shard).select_columns(["jpg", "cls"]).with_format("jax", device=str(second))[0]
    assert [array.devices() for array in row.values()] == [{second}, {second}]


@pytest.mark.parametrize("format", TENSOR_FORMATS)
def test_json_leaves_become_tensors(tmp_path, streaming, format):
    values = [7, "007", [1.5, 2.5], {"k": 1}, None]
    members = {f"{n}.json": json.dumps({"any": v}).encode() for n, v in enumerate(values)}
    dataset = ours(write_tar(tmp_path / "a.tar", members), streaming=streaming).with_format(format)
    tensorize = datasets.formatting.get_formatter(format).recursive_tensorize
    expected = [tensorize({"any": value}) for value in values]
    assert_same([row["json"] for row in dataset], expected)
    assert [leaf["any"] for leaf in next(dataset.iter(5))["json"]][1::3] == ["007", None]


@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_batches_can_be_changed_in_place(shard, format):
    dataset = ours(shard, streaming=True).select_columns(["cls", "f4.npy", "jpg"])
    dataset = dataset.with_format(format)
    before = described(next(dataset.iter(4)))
    for column in next(dataset.iter(4)).values():
        column += 1
    assert described(next(dataset.iter(4))) == before


@pytest.fixture
def own(monkeypatch):
    """On any machine of a cluster but the first, the first device is neither local nor default."""
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[1:])
    with jax.default_device(jax.devices()[1]):
        yield jax.devices()[1]


def test_jax_gets_a_device_of_its_own_machine(shard, streaming, own):
    dataset = ours(shard, streaming=streaming).select_columns(["jpg", "cls", "f4.npy"]).take(2)
    dataset = dataset.with_format("jax")
    items = [next(iter(dataset)), next(dataset.iter(2))]
    if streaming:
        items += [next(dataset.map(dict).iter(2)), next(iter(dataset.map(dict, batched=True)))]
    else:
        items += [dataset[0], dataset[:2], {"cls": dataset["cls"][:]}]
    assert {d for item in items for array in item.values() for d in array.devices()} == {own}
