"""What each suffix becomes."""

import bz2
import gzip
import io
import lzma
import pickle
import struct
import zipfile

import cbor2
import datasets
import lz4.frame
import msgpack
import numpy as np
import pytest

import webdataset_builder
from tests.reader.routes import cached, mode, stream  # noqa: F401
from tests.support import image_bytes, npy_bytes, ours, write_tar
from webdataset_builder import WebDatasetError
from webdataset_builder._columns.arrays import read_npy, read_npz, read_tenbin
from webdataset_builder._storage.compression import zstd

# ruff: noqa: F811

BOM = b"\xef\xbb\xbf"


def sample(fields, key="k"):
    return [(f"{key}.{field}", data) for field, data in fields.items()]


def listed(value):
    if isinstance(value, dict):
        return {key: listed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(listed, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def npz_bytes(**arrays):
    out = io.BytesIO()
    np.savez_compressed(out, **arrays)
    return out.getvalue()


def tenbin_bytes(code, shape, numbers):
    header = struct.pack(f"<8s8sq{len(shape)}q", code, b"", len(shape), *shape)
    return b"".join(
        b"~TenBin~" + struct.pack("<q", len(chunk)) + chunk + bytes(-len(chunk) % 64)
        for chunk in (header, numbers)
    )


def npy_with_header(text, numbers=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text + numbers


def test_every_codec(mode):
    value = {"a": [1, 2], "b": b"\xff"}
    tenbin = tenbin_bytes(b"u4", (2,), struct.pack("<2I", 1, 2**32 - 1))
    groups = {
        "txt text transcript seg.TXT": ("é".encode(), "é"),
        "cls cls2 index inx id": (b"007", 7),
        "json jsn": (b'{"a": 0.1}', {"a": 0.1}),
        "mp msg": (msgpack.packb(value), value),
        "cbor": (cbor2.dumps(value), value),
        "npz": (npz_bytes(x=np.arange(2), y=np.array([["a"]])), {"x": [0, 1], "y": [["a"]]}),
        "ten tb": (tenbin * 2, [[1, 2**32 - 1]] * 2),
        "h5 raw bin pkl pyd pickle": (pickle.dumps(1), pickle.dumps(1)),
        "txt.gz txt.gzip": (gzip.compress(b"a") + gzip.compress(b"b"), "ab"),
        "empty.txt.gz": (b"", ""),
        "cls.bz2": (bz2.compress(b"1"), 1),
        "json.xz": (lzma.compress(b"[1]", preset=0), [1]),
        "bin.zst gz": (zstd.compress(b"x"), b"x"),
        "txt.lz4": (lz4.frame.compress(b"x" * 3_000_000), "x" * 3_000_000),
    }
    cases = {field: case for fields, case in groups.items() for field in fields.split()}
    (row,) = mode.rows(sample({field: data for field, (data, _) in cases.items()}))
    assert listed(row) == {field: case[1] for field, case in cases.items()} | {"__key__": "k"}


def test_media_types(mode):
    kinds = {"jpg.gz": "Image", "avif": "Image", "m4a": "Audio", "webm": "Video", "glb": "Mesh"}
    data = gzip.compress(image_bytes())
    dataset = mode.load(sample(dict.fromkeys(kinds, data)))
    assert {field: dataset.features[field]._type for field in kinds} == kinds
    assert next(iter(dataset.select_columns("jpg.gz")))["jpg.gz"].size == (12, 8)


def test_byte_order_marks_and_line_ends(mode):
    fields = {"txt": b"a\r\nb\r\n", "json": b'{\r\n"a": 1}\r\n', "cls": b"-7\r\n"}
    marked = {field: BOM + data for field, data in fields.items()}
    rows = mode.rows(sample(fields) + sample(marked, "m"))
    assert rows == [{"txt": "a\r\nb\r\n", "json": {"a": 1}, "cls": -7, "__key__": k} for k in "km"]


def test_a_word_makes_labels_text(mode):
    assert mode.column("cls", {"a.cls": b"007", "b.cls": b"cat\n"}) == ["007", "cat"]


def test_arrays_are_exact(mode):
    arrays = {
        "half": np.array([0.1, 65504], "f2"),
        "byte": np.array([0, 255], "u1"),
        "unsigned": np.array([2**64 - 1], "u8"),
        "bool": np.array([[True, False]]),
        "big": np.array([1.1, -2], ">f4"),
        "fortran": np.asfortranarray(np.arange(24, dtype="i2").reshape(2, 3, 4)),
        "scalar": np.array(0.1, "f4"),
    }
    ragged = {name: np.concatenate([a, a]) if a.ndim else a for name, a in arrays.items()}
    empty = {name: a[:0] if a.ndim else a for name, a in arrays.items()}
    samples = [arrays, ragged, empty]
    members = [(f"{n}.{k}.npy", npy_bytes(a)) for n, s in enumerate(samples) for k, a in s.items()]
    rows = mode.rows(members)
    for row, expected in zip(rows, samples, strict=True):
        assert {name: listed(row[f"{name}.npy"]) for name in arrays} == listed(expected)
    if mode.streaming:
        for name in arrays.keys() - {"scalar"}:
            assert rows[0][f"{name}.npy"].dtype == arrays[name].dtype.newbyteorder("=")


class Marker:
    """Unpickling one makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_tensors_load_and_nothing_is_unpickled(mode, tmp_path):
    torch = pytest.importorskip("torch")

    def saved(value):
        out = io.BytesIO()
        torch.save(value, out)
        return out.getvalue()

    tensors = {"pt": torch.tensor([[1, 2]]), "pth": {"w": torch.tensor([0.5]).bfloat16(), "n": 1}}
    (row,) = mode.rows(sample({field: saved(value) for field, value in tensors.items()}))
    assert listed(row) == {"pt": [[1, 2]], "pth": {"w": [0.5], "n": 1}, "__key__": "k"}
    marker = Marker(tmp_path / "unpickled")
    objects = np.array([marker])
    unsafe = {"pth": saved(marker), "npy": npy_bytes(objects), "npz": npz_bytes(a=objects)}
    for field, data in unsafe.items():
        with pytest.raises(WebDatasetError, match=f"pickle.*decoders={{'{field}': 'bytes'}}"):
            mode.rows(sample({field: data}))
        assert mode.column(field, sample({field: data}), decoders={field: "bytes"}) == [data]
    assert not marker.path.exists()


def test_decoders(mode):
    fields = {"cap": b"x", "a.bin": struct.pack("<2f", 1, 2), "b.bin": b"\1", "json": b"{"}
    fields |= {"csv.gz": gzip.compress(b"a,b"), "bz2": b"as it is"}
    decoders = {"CAP": "txt", "bin": "float32", "b.bin": np.uint8, "json": "bytes", "bz2": "bytes"}
    (row,) = mode.rows(sample(fields), decoders=decoders | {"csv": lambda d: d.decode().split(",")})
    expected = ["x", [1.0, 2.0], [1], b"{", ["a", "b"], b"as it is", "k"]
    assert listed(list(row.values())) == expected


@pytest.mark.parametrize(
    ("decoder", "message"), [("float32", "multiple"), (lambda _: {}["x"], "KeyError")]
)
def test_a_failing_decoder_names_the_member(mode, decoder, message):
    with pytest.raises(WebDatasetError, match=rf"member 'k\.bin'.*{message}"):
        mode.rows(sample({"bin": b"odd"}), decoders={"bin": decoder})


def test_features_select_and_convert_but_never_truncate(mode):
    features = datasets.Features(
        {"cls": datasets.ClassLabel(names=["a", "b"]), "json": {"x": datasets.Value("int32")}}
    )
    members = sample({"cls": b"b", "json": b'{"x": 2.0, "y": 1}', "txt": b"\xff"})
    (row,) = mode.load(members, features=features)
    assert (row["cls"], row["json"], "txt" in row) == (1, {"x": 2}, False)
    with pytest.raises(WebDatasetError, match=r"k\.json.*features"):
        mode.rows(sample({"json": b'{"x": 1.75}'}), features=features)


@pytest.mark.parametrize(
    "data",
    [
        npy_bytes(np.arange(3))[:-1],
        npy_bytes(np.arange(3)) + b"\0",
        npy_with_header(b"(" * 5000),
        npy_with_header(b"{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}", bytes(4)),
        npy_with_header(b"{'descr': '<f4', 'fortran_order': False, 'shape': (9999999999, 0)}"),
        npy_with_header(b"{'descr': '<U0', 'fortran_order': False, 'shape': (9999999999,)}"),
        npy_with_header(b"{'descr': (), 'fortran_order': False, 'shape': ()}"),
    ],
    ids=["cut", "longer", "deep", "negative", "empty rows", "empty items", "no dtype"],
)
def test_malformed_npy(data):
    with pytest.raises(ValueError, match=r"^its? "):
        read_npy(memoryview(data))


def test_npy_from_python_2():
    header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (1L, 2L), }"
    assert read_npy(memoryview(npy_with_header(header, b"\1\2"))).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "data",
    [
        tenbin_bytes(b"u1", (3,), b"abc")[:80],
        tenbin_bytes(b"u1", (4,), b"abc"),
        tenbin_bytes(b"O", (1,), bytes(8)),
        tenbin_bytes(b"u1", (-1,), b"abc"),
        tenbin_bytes(b"u1", (1 << 60, 0), b""),
    ],
    ids=["cut", "short", "objects", "negative", "empty rows"],
)
def test_malformed_tenbin(data):
    with pytest.raises(ValueError, match=r"^(it|an array)"):
        read_tenbin(memoryview(data))


def test_npz_inflates_within_bounds():
    with pytest.raises(ValueError, match="max_member_size"):
        read_npz(memoryview(npz_bytes(a=np.zeros(1000))), limit=7999)
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.npy", npy_bytes(np.zeros(1)))
    with pytest.raises(ValueError, match="compressed"):
        read_npz(out.getbuffer(), limit=7999)


def test_an_empty_array_has_the_lengths_that_all_others_have(stream):
    shapes = [(2, 4), (0, 4), (1, 4), (0, 4)]
    members = {f"{n}.npy": npy_bytes(np.ones(shape, "f4")) for n, shape in enumerate(shapes)}
    members |= {"4.npz": npz_bytes(masks=np.ones((0, 3, 5), "u1"))}
    for format in (None, "numpy"):
        *rows, last = stream.load(members).with_format(format)
        assert [row["npy"].shape for row in rows] == shapes
        assert last["npz"]["masks"].shape == (0, 3, 5)
    assert [a.shape for a in stream.column("npy", members, infer_samples=1)[:4]] == shapes


@pytest.mark.parametrize("options", [{}, {"infer_samples": 1}], ids=["seen", "late"])
@pytest.mark.parametrize("last", [(0, 4), (3, 5)], ids=["alike", "unlike"])
def test_a_cache_keeps_the_shape_of_an_empty_array(tmp_path, options, last):
    shapes = [(2, 4), (1, 4), (0, 4), last]
    arrays = [{f"{n}.npy": npy_bytes(np.ones(shape, "f4"))} for n, shape in enumerate(shapes)]
    shards = [write_tar(tmp_path / f"{n}.tar", members) for n, members in enumerate(arrays)]
    expected = shapes if last == (0, 4) else [(2, 4), (1, 4), (0,), last]
    for _ in "built", "opened":
        dataset = ours(shards, **options).with_format("numpy")
        assert [row["npy"].shape for row in dataset] == expected
    if last == (0, 4):
        webdataset_builder.write(dataset, tmp_path / "out")
        for streaming in False, True:
            again = webdataset_builder.load(tmp_path / "out", split="train", streaming=streaming)
            assert [row["npy"].shape for row in again.with_format("numpy")] == shapes


def test_a_declared_shape_holds_for_an_empty_array(mode):
    features = datasets.Features(npy=datasets.Array2D((None, 4), "float32"))
    ds = mode.load({"a.npy": npy_bytes(np.ones((0, 4), "f4"))}, features=features)
    assert [row["npy"].shape for row in ds.with_format("numpy")] == [(0, 4)]


def test_cbor_that_only_looks_like_a_shared_value(stream):
    value = {
        "bytes": b"\xd8\x1d\0",
        "numbers": [0xD81D, 0x1D00001D, -0xD81E],
        "text": "\0\x1d" * 99,
    }
    assert stream.column("cbor", {"a.cbor": cbor2.dumps(value)}) == [value]
