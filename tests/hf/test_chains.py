"""Whatever chain of steps works with stock's builder gives the same result with ours.

Where stock's rows belie its features, the oracle is the data that the shards were written from.

`WEBDATASET_CHAINS=5000` tries that many chains, and `5000+100` the hundred after them.
"""

import io
import json
import os
import pickle
import re
import subprocess
import sys

import datasets
import numpy as np
import PIL.Image
import pytest

import webdataset_builder
from tests.hf.chains import observed
from tests.support import image_bytes, npy_bytes, write_tar

FIRST, _, COUNT = os.environ.get("WEBDATASET_CHAINS", "250").rpartition("+")


def write_data(folder):
    def fields(n):
        return {
            "cls": b"%d" % n,
            "txt": b"text %d" % n,
            "json": json.dumps({"half": n / 2, "tags": ["a"] * (1 + n % 2)}).encode(),
            "png": image_bytes(n, (5, 2)),
            "npy": npy_bytes(np.full((2, 2), n, np.float32)),
            "cap.txt": b"caption %d" % n,
        }

    layouts = {
        "plain": (["cls", "txt", "json", "png", "npy"], [range(6), range(6, 10)]),
        "reordered": (["png", "npy", "json", "txt", "cls"], [range(20, 23), range(23, 27)]),
        "other": (["cap.txt", "cls", "png"], [range(40, 45), range(45, 46), range(46, 48)]),
    }
    for name, (order, shards) in layouts.items():
        for number, samples in enumerate(shards):
            members = [(f"{n}.{field}", fields(n)[field]) for n in samples for field in order]
            write_tar(folder / f"{name}-{number}.tar", members)
    (folder / "other.png").write_bytes(image_bytes(99, (5, 2)))


def difference(found, expected):
    if isinstance(found, Exception):
        return f"raised {found!r}"
    if found["features"] != expected["features"]:
        return f"features {found['features']}, not {expected['features']}"
    if len(found["items"]) != len(expected["items"]):
        return f"{len(found['items'])} items, not {len(expected['items'])}"
    if not found.get("resumes", True):
        return "does not resume"
    items = found["items"], expected["items"]
    if expected["stock_is_wrong"]:
        items = (sorted(map(keys_in, side)) for side in items)
    return next((f"{a}\nnot {b}" for a, b in zip(*items, strict=True) if a != b), None)


def assert_true_to_source(dataset):
    """Each label and image is the one that was written, as the features say that it is."""
    for row in dataset if dataset.features else ():
        if not (key := row.get("__key__")):
            continue
        if (label := row.get("cls")) is not None:
            kind = {"str": str, "int": int, "flo": float}[dataset.features["cls"].dtype[:3]]
            assert (type(label), float(label)) == (kind, int(key))
        feature = dataset.features.get("png")
        if isinstance(feature, datasets.Image) and (image := row["png"]) is not None:
            image = image if feature.decode else PIL.Image.open(io.BytesIO(image["bytes"]))
            source = PIL.Image.open(io.BytesIO(image_bytes(int(key), (5, 2))))
            assert image.mode == ((feature.decode and feature.mode) or image.mode)
            assert image.tobytes() == source.convert(image.mode).tobytes()


def keys_in(item):
    return re.findall(r"\d+", repr(item.get("__key__")))


@pytest.mark.timeout(0)
@pytest.mark.filterwarnings("ignore")
def test_random_chains(tmp_path, monkeypatch):
    write_data(tmp_path)
    command = [sys.executable, "-m", "tests.hf.chains", str(tmp_path), FIRST or "0", COUNT]
    subprocess.run(command, check=True, cwd=os.path.dirname(__file__) + "/../..")
    expected = pickle.loads((tmp_path / "stock.pickle").read_bytes())
    assert len(expected) > int(COUNT) / 2
    monkeypatch.setattr(datasets.fingerprint, "_CACHING_ENABLED", False)
    webdataset_builder.register()
    failures = [
        f"seed {seed}: {story}\n{problem}"
        for seed, (story, result) in expected.items()
        if (problem := difference(observed(str(tmp_path), seed, assert_true_to_source)[1], result))
    ]
    assert not failures, f"{len(failures)} of {len(expected)}:\n" + "\n".join(failures)
