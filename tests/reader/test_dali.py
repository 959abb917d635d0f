"""DALI's reader options in our words. With DALI_PYTHON set, real DALI gives a second opinion."""

import json
import os
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.index_support import write_index
from tests.support import keys, ours, write_tar
from webdataset_builder import SampleError
from webdataset_builder._index.scan import scan
from webdataset_builder._storage.local import LocalFile
from webdataset_builder._tar.index_formats import write_dali_index
from webdataset_builder._tar.samples import Naming

MEMBERS = {
    "d.x/a.one": b"\1\0\2\0",
    "d.x/a.tag": b"A",
    "d.x/a.two": b"\3\0",
    "b.TWO": b"\4\0",
    "b.tag": b"",
    "./c.two": b"\5\0",
    "./c.one": b"\6\0",
    "./c.seg.tag": b"C",
}
COLUMNS = {"data": "one;two", "tag": "tag"}
A, B, C = [[1, 0, 2, 0], [65]], [None, []], [[5, 0], None]

# Our options, DALI's, and the rows.
CASES = [
    ({}, {}, [A, B, C]),
    ({"mmap": False}, {"dont_use_mmap": True}, [A, B, C]),
    ({"case_sensitive": False}, {"case_sensitive_extensions": False}, [A, [[4, 0], []], C]),
    ({"missing": "skip"}, {"missing_component_behavior": "skip"}, [A]),
    (
        {"decoders": {"one": "int16", "two": "int16"}},
        {"dtypes": ["INT16", "UINT8"]},
        [[[1, 2], [65]], B, [[5], None]],
    ),
]

READ_WITH_DALI = """
import json, sys
from nvidia.dali import Pipeline, fn, types

results = []
for options in json.loads(sys.argv[1]):
    if "dtypes" in options:
        options["dtypes"] = [getattr(types, name) for name in options["dtypes"]]
    with Pipeline(1, 1, device_id=None) as pipeline:
        pipeline.set_outputs(*fn.readers.webdataset(name="reader", **options))
    pipeline.build()
    count = pipeline.epoch_size("reader")
    results.append([[out.at(0).tolist() for out in pipeline.run()] for _ in range(count)])
print(json.dumps(results))
"""

DALI_PYTHON = os.environ.get("DALI_PYTHON")
needs_dali = pytest.mark.skipif(not DALI_PYTHON, reason="DALI_PYTHON is not set")


@pytest.fixture(params=[tarfile.GNU_FORMAT, tarfile.PAX_FORMAT], ids=["gnu", "pax"])
def shard(request, tmp_path):
    return write_tar(tmp_path / "a.tar", MEMBERS, request.param)


def rows_of(shard, **options):
    return [
        [None if row[name] is None else list(row[name]) for name in COLUMNS]
        for row in ours(shard, columns=COLUMNS, **options)
    ]


def our_index(shard):
    return write_dali_index(scan(LocalFile(shard), Naming()).samples)


def run_wds2idx(shard):
    subprocess.run([Path(DALI_PYTHON).with_name("wds2idx"), shard], check=True, capture_output=True)


@pytest.mark.parametrize("version", [None, "v1.1", "v1.2"])
def test_reader_options(tmp_path, streaming, version):
    shard = write_tar(tmp_path / "a.tar", MEMBERS)
    if version:
        write_index(shard, version)
    for options, _, rows in CASES:
        assert rows_of(shard, streaming=streaming, **options) == rows
    with pytest.raises(SampleError, match=r"key 'b'.*'data'"):
        rows_of(shard, streaming=streaming, missing="raise")


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float16", np.float64])
def test_raw_numbers(tmp_path, dtype):
    numbers = np.arange(5, dtype=dtype)
    shard = write_tar(tmp_path / "a.tar", {"a.bin": numbers.tobytes()})
    (row,) = ours(shard, streaming=True, decoders={"bin": dtype})
    assert (row["bin"].dtype, row["bin"].tolist()) == (numbers.dtype, numbers.tolist())


def test_a_size_that_the_dtype_does_not_divide_is_an_error(shard):
    with pytest.raises(SampleError, match=r"a\.tag"):
        ours(shard, decoders={"tag": "int32"})


def test_by_default_no_shard_is_mapped(tmp_path, monkeypatch):
    shard = write_tar(tmp_path / "a.tar", {"a.bin": bytes(1 << 20)})
    monkeypatch.delattr("mmap.mmap")
    assert keys(ours(shard, streaming=True)) == ["a"]
    assert keys(ours(shard, streaming=True, index_files=write_index(shard))) == ["a"]


@needs_dali
def test_dali_reads_the_same_rows_through_our_index(tmp_path, shard):
    (tmp_path / "ours.idx").write_bytes(our_index(shard))
    indexes = [str(tmp_path / "ours.idx"), write_index(shard, "v1.1")]
    calls = [
        {"paths": shard, "index_paths": index, "ext": list(COLUMNS.values()), **options}
        for index in indexes
        for _, options, _ in CASES
    ]
    printed = subprocess.check_output([DALI_PYTHON, "-c", READ_WITH_DALI, json.dumps(calls)])
    expected = [[[value or [] for value in row] for row in rows] for _, _, rows in CASES]
    assert json.loads(printed) == 2 * expected


@needs_dali
def test_wds2idx_writes_the_same_index(tmp_path, shard):
    run_wds2idx(shard)
    assert (tmp_path / "a.idx").read_bytes() == our_index(shard)


@needs_dali
def test_an_index_by_wds2idx_serves_a_folder_that_gnu_tar_packed(tmp_path):
    folder, shard = tmp_path / "d", str(tmp_path / "a.tar")
    folder.mkdir()
    for name in ("README", ".hidden.txt", "a.cls", "a.txt", "b.cls", "é.txt"):
        (folder / name).write_text("1")
    os.link(folder / "a.txt", folder / "b.txt")
    subprocess.run(["tar", "--sort=name", "-cf", shard, "-C", folder, "."], check=True)
    run_wds2idx(shard)
    with pytest.warns(UserWarning, match="Left out 2 members"):
        assert list(ours(shard, streaming=True)) == list(ours(shard, index_files=False))
