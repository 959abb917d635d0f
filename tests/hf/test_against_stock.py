"""Whatever stock loads correctly, we load with the same features and values."""

import bz2
import gzip
import io
import json
import lzma
import os
import sys
import tarfile
from pathlib import Path

import cbor2
import msgpack
import numpy as np
import pytest
import torch
from datasets.packaged_modules.webdataset import _tenbin

from tests.hf.compare import assert_same, listed
from tests.support import image_bytes, npy_bytes, ours, sound_bytes, stock, write_tar


def saved(save):
    out = io.BytesIO()
    save(out)
    return out.getvalue()


def words(rng):
    return "".join(rng.choice(list('ab é字\n"\\😀'), rng.integers(1, 12)))


def record(rng):
    return {
        "score": float(rng.normal()),
        "count": int(rng.integers(-(2**62), 2**62)),
        "flag": bool(rng.integers(2)),
        "date": "2020-01-02",
        "nested": {"words": [words(rng) for _ in range(rng.integers(1, 4))]},
        "boxes": [{"xy": rng.normal(size=2).tolist()} for _ in range(rng.integers(1, 3))],
    }


def numbers(rng, dtype, *shape):
    return rng.uniform(0, 100, shape).astype(dtype)


WRITERS = {
    "txt text transcript left.txt": lambda rng: words(rng).encode(),
    "cls cls2 index inx id": lambda rng: b"%d\n" % rng.integers(-5, 1000),
    "json jsn": lambda rng: json.dumps(record(rng)).encode(),
    "list.json": lambda rng: json.dumps([record(rng)]).encode(),
    "mp msg": lambda rng: msgpack.packb({**record(rng), "raw": rng.bytes(3)}),
    "cbor": lambda rng: cbor2.dumps(record(rng)),
    "npy": lambda rng: npy_bytes(numbers(rng, "float32", 2, 3)),
    "ragged.npy": lambda rng: npy_bytes(numbers(rng, "int16", rng.integers(1, 5))),
    "cube.npy": lambda rng: npy_bytes(numbers(rng, "uint8", 2, rng.integers(1, 4), 2)),
    "npz": lambda rng: saved(
        lambda out: np.savez(out, a=numbers(rng, "float64", 2, 2), b=numbers(rng, "int32", 3))
    ),
    "ten tb": lambda rng: bytes(
        _tenbin.encode_buffer([numbers(rng, "float64", 2, 2), numbers(rng, "float64", 3, 1)])
    ),
    "pth": lambda rng: saved(lambda out: torch.save(torch.tensor(numbers(rng, "f4", 2, 2)), out)),
    "state.pth": lambda rng: saved(
        lambda out: torch.save({"w": torch.tensor(numbers(rng, "i8", 3)), "step": 3}, out)
    ),
    "png seg.png": lambda rng: image_bytes(rng.integers(99)),
    "jpg JPEG": lambda rng: image_bytes(rng.integers(99), format="JPEG"),
    "webp": lambda rng: image_bytes(rng.integers(99), format="WEBP"),
    "flac": lambda rng: sound_bytes(rng.integers(99), 200, channels=2),
    "wav": lambda rng: sound_bytes(rng.integers(99), 200, format="WAV"),
    "bin pkl": lambda rng: rng.bytes(rng.integers(0, 600)),
    "txt.gz": lambda rng: gzip.compress(words(rng).encode()),
    "json.bz2": lambda rng: bz2.compress(json.dumps(record(rng)).encode()),
    "cls.xz": lambda rng: lzma.compress(b"%d" % rng.integers(9), preset=0),
}


def assert_loads_as_stock(files, streaming):
    expected = stock(files, streaming=streaming)
    expected_rows = list(expected)
    found = ours(files, streaming=streaming)
    assert found.features == expected.features
    assert found.features.to_dict() == expected.features.to_dict()
    assert found.column_names == expected.column_names
    assert_same(listed(list(found)), listed(expected_rows))


@pytest.mark.parametrize(("seed", "dialect"), [(0, tarfile.GNU_FORMAT), (1, tarfile.PAX_FORMAT)])
def test_every_codec(tmp_path, monkeypatch, streaming, seed, dialect):
    monkeypatch.setitem(sys.modules, "cbor", cbor2)  # Stock imports the older package.
    rng = np.random.default_rng(seed)
    fields = [(field, write) for names, write in WRITERS.items() for field in names.split()]
    fields = [fields[number] for number in rng.permutation(len(fields))]
    files = [
        write_tar(
            tmp_path / f"{shard}.tar",
            [(f"a.b/{shard}-{n}.{field}", write(rng)) for n in range(4) for field, write in fields],
            dialect,
        )
        for shard in range(2)
    ]
    assert_loads_as_stock(files, streaming)


@pytest.mark.parametrize("name", ["sample.tgz", "mpdata.tar", "tendata.tar", "compressed.tar"])
def test_public_shards(name, streaming):
    folder = os.environ.get("WEBDATASET_PUBLIC_SHARDS") or pytest.skip("no public shards")
    assert_loads_as_stock(str(Path(folder, name)), streaming)
