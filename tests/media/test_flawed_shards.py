"""Flawed media and misleading suffixes, through `load` and the command line."""

import gzip
import io
import json
import pickle
import sys
import warnings

import datasets
import numpy as np
import PIL.Image
import pytest
import torch

import webdataset_builder
from tests.media import flawed
from tests.support import ours, stock, tar_bytes, text_members, write_tar
from webdataset_builder import SampleError
from webdataset_builder._cli.main import main


@pytest.fixture(params=[True, False], ids=["torchcodec", "libsndfile"])
def decoder(request, monkeypatch):
    monkeypatch.setattr(datasets.config, "TORCHCODEC_AVAILABLE", request.param)


def shard(tmp_path, field, contents):
    members = [(f"{number:03d}.{field}", data) for number, data in enumerate(contents)]
    return write_tar(tmp_path / "data" / "train.tar", members)


def problems(path, capsys, *flags):
    main(["verify", path, "--decode", "--json", *flags])
    return json.loads(capsys.readouterr().out)["problems"]


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_sound_that_states_no_length(tmp_path, streaming, decoder, format, capsys):
    field = format.lower()
    path = shard(tmp_path, field, [flawed.stating(format, 0)] * 2)
    loads = [ours(path, streaming=streaming, media=media) for media in ("embed", "reference")]
    for ds in *loads, loads[0].with_format("numpy"), loads[0].with_format("torch"):
        arrays = [row[field]["array"] for row in ds]
        np.testing.assert_array_equal(arrays, [flawed.SAMPLES] * 2)
    resampled = loads[0].cast_column(field, webdataset_builder.Audio(sampling_rate=8000))
    assert len(next(iter(resampled))[field]["array"]) == flawed.FRAMES // 2
    assert not problems(path, capsys)


def test_sound_that_is_cut_is_named(tmp_path, streaming, decoder, capsys):
    whole = flawed.sound("WAV")
    path = shard(tmp_path, "wav", [whole, whole[:-1001], whole[:44]])
    with pytest.raises(SampleError, match=r"001\.wav"):
        [row["wav"]["array"] for row in ours(path, streaming=streaming)]
    rows = ours(path, streaming=streaming, on_error="skip")
    assert [row["__key__"] for row in rows if row["wav"]] == ["000"]
    assert [problem["member"] for problem in problems(path, capsys)] == ["001.wav", "002.wav"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_images_with_flawed_exif(tmp_path, streaming, format, capsys):
    field, flaws = format.lower(), flawed.FLAWED_EXIF.values()
    path = shard(tmp_path, field, [flawed.with_exif(format, block) for block, _ in flaws])
    ds = ours(path, streaming=streaming)
    (batch,) = ds.with_format("torch").iter(len(flaws))
    for images in (
        [row[field] for row in ds],
        [row[field] for row in ds.with_format("numpy")],
        [image.permute(1, 2, 0) for image in batch[field]],
    ):
        for image, (_, is_turned) in zip(images, flaws, strict=True):
            np.testing.assert_array_equal(image, flawed.pixels(format, is_turned))
    assert not problems(path, capsys)


@pytest.mark.parametrize(("field", "pack"), [("B.TIF", bytes), ("tif.gz", gzip.compress)])
def test_the_remedy_for_a_many_band_tiff_works(tmp_path, streaming, field, pack, capsys):
    path = shard(tmp_path, field, [pack(flawed.many_band_tiff())])
    ds = ours(path, streaming=streaming)
    for rows in ds, ds.with_format("numpy"):
        with pytest.raises(SampleError, match=r"Pillow does not know.*decoders={'tif': 'bytes'}"):
            list(rows)
    (row,) = ours(path, streaming=streaming, decoders={"tif": "bytes"})
    assert row[field] == flawed.many_band_tiff()
    assert "--decoder tif=bytes" in problems(path, capsys)[0]["remedy"]
    assert not problems(path, capsys, "--decoder", "tif=bytes")


def saved(value, **options):
    out = io.BytesIO()
    torch.save(value, out, **options)
    return out.getvalue()


TENSOR = saved(torch.tensor([1.0, 2.0]))
NO_TENSORS = {
    "NumPy": saved({"mean": np.arange(3)}),
    "float8": saved(torch.ones(2).to(torch.float8_e4m3fn)),
    "complex": saved(torch.ones(2, dtype=torch.complex64)),
    "sparse": saved(torch.eye(2).to_sparse()),
    "numbered keys": saved({1: torch.ones(2)}),
    "module": saved(torch.nn.ReLU()),
    "pickle": pickle.dumps([1, 2]),
    "Portuguese": "Não há nada aqui.".encode(),
    "cut": TENSOR[:-30],
    "empty": b"",
}


def column_and_warnings(path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        column = [row["pt"] for row in ours(path, **options)]
    return column, [str(w.message) for w in caught if "holds bytes" in str(w.message)]


@pytest.mark.parametrize("kind", NO_TENSORS)
def test_pt_that_is_no_tensor_gives_bytes_as_stock_does(tmp_path, streaming, kind):
    contents = [TENSOR, NO_TENSORS[kind], NO_TENSORS[kind], TENSOR]
    path = shard(tmp_path, "pt", contents)
    column, (warning,) = column_and_warnings(path, streaming=streaming)
    assert column == contents
    assert "001.pt" in warning
    assert ours(path, streaming=streaming).features == stock(path, streaming=True).features


class WithoutTorch:
    @staticmethod
    def find_spec(name, *_):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'")


def test_pt_without_torch(tmp_path, streaming, monkeypatch):
    path = shard(tmp_path, "pt", [TENSOR] * 3)
    monkeypatch.setattr(datasets.config, "TORCH_AVAILABLE", False)
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setattr(sys, "meta_path", [WithoutTorch, *sys.meta_path])
    column, (warning,) = column_and_warnings(path, streaming=streaming)
    assert column == [TENSOR] * 3
    assert "ModuleNotFoundError" in warning


def test_pt_in_the_format_of_old_torch_is_a_tensor(tmp_path):
    path = shard(tmp_path, "pt", [saved(torch.ones(2), _use_new_zipfile_serialization=False)])
    assert column_and_warnings(path) == ([[1, 1]], [])


def test_a_late_pt_that_is_no_tensor(tmp_path, capsys):
    contents = [TENSOR] * 5 + [NO_TENSORS["NumPy"], TENSOR]
    path = shard(tmp_path, "pt", contents)
    column, (_,) = column_and_warnings(path, infer_samples=2)
    assert column == contents
    # A stream has handed out tensors by then, and its column cannot change.
    with pytest.raises(SampleError, match=r"005\.pt.*decoders={'pt': 'bytes'}"):
        list(ours(path, streaming=True, infer_samples=2))
    assert len(list(ours(path, streaming=True, infer_samples=2, on_error="skip"))) == 6
    assert not problems(path, capsys)


def test_the_choices_that_the_warning_offers(tmp_path, streaming):
    path = shard(tmp_path, "pt", [NO_TENSORS["Portuguese"]])
    for choice, value in ("bytes", NO_TENSORS["Portuguese"]), ("txt", "Não há nada aqui."):
        options = {"streaming": streaming, "decoders": {"pt": choice}}
        assert column_and_warnings(path, **options) == ([value], [])
    with pytest.raises(SampleError, match=r"torch\.save"):
        list(ours(path, streaming=streaming, decoders={"pt": "pth"}))


def test_pt_that_features_or_a_card_call_binary_stays_bytes(tmp_path, streaming):
    path = shard(tmp_path, "pt", [TENSOR])
    features = stock(path, streaming=True).features
    assert column_and_warnings(path, streaming=streaming, features=features) == ([TENSOR], [])
    card = "---\ndataset_info:\n  features:\n  - name: pt\n    dtype: binary\n---\n"
    (tmp_path / "data" / "README.md").write_text(card)
    webdataset_builder.register()
    (row,) = datasets.load_dataset(str(tmp_path / "data"), split="train", streaming=streaming)
    assert row["pt"] == TENSOR


def test_a_gzip_shard_with_a_trailing_newline(tmp_path, streaming):
    path = tmp_path / "a.tar.gz"
    path.write_bytes(gzip.compress(tar_bytes(text_members(3))) + b"\n")
    assert [row["cls"] for row in ours(str(path), streaming=streaming)] == [0, 1, 2]


def test_an_mp3_cut_short_and_a_wav_that_states_too_little(tmp_path, streaming, decoder):
    members = {"a.wav": flawed.stating("WAV", 4000), "a.mp3": flawed.sound("MP3")[:3000]}
    ds = ours(write_tar(tmp_path / "a.tar", members), streaming=streaming)
    with pytest.raises(SampleError, match=r"a\.tar.*a\.mp3.*header states"):
        next(iter(ds))["mp3"]["array"]
    for rate, count in (None, flawed.FRAMES), (8000, flawed.FRAMES // 2):
        waves = ds.select_columns("wav").cast_column("wav", webdataset_builder.Audio(rate))
        assert len(next(iter(waves))["wav"]["array"]) == count


@pytest.mark.parametrize(("field", "order"), [("png", "<"), ("tiff", ">"), ("ppm", "<")])
def test_sixteen_bit_grey(tmp_path, streaming, field, order):
    values = np.array([[0, 0x1234], [0x8000, 0xFFFF]], f"{order}u2")
    PIL.Image.fromarray(values).save(out := io.BytesIO(), field)
    assert field != "tiff" or out.getvalue().startswith(b"MM")
    ds = ours(shard(tmp_path, field, [out.getvalue()]), streaming=streaming).with_format("torch")
    for found in next(iter(ds))[field], next(ds.iter(1))[field][0]:
        assert found.tolist() == [values.tolist()]
    for mode in "L", "RGB":
        found = next(iter(ds.cast_column(field, datasets.Image(mode=mode))))[field]
        assert found.tolist() == [(values >> 8).tolist()] * len(mode)
