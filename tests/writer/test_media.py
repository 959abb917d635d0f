"""Media keep their bytes, and what has none is encoded without loss."""

import io

import datasets
import numpy as np
import PIL.Image
import pytest
import soundfile

from tests.servers import serve
from tests.support import image_bytes, ours, sound_bytes, write_tar
from tests.writer.folders import load, members_in
from webdataset_builder import Audio, Image, SampleError, write
from webdataset_builder._media.files import SIGNATURES, suffix_of

JPEGS = [image_bytes(seed, format="JPEG") for seed in range(3)]
MEMBERS = [
    member
    for n, jpeg in enumerate(JPEGS)
    for member in [(f"{n}.jpg", jpeg), (f"{n}.flac", sound_bytes(n)), (f"{n}.json", b'{"a":"1"}')]
]


@pytest.mark.parametrize("media", ["embed", "reference"])
def test_a_dataset_of_ours_is_written_as_it_was(tmp_path, streaming, media):
    members = [*MEMBERS, ("3.jpg", b"cannot be decoded")]
    dataset = ours(write_tar(tmp_path / "in.tar", members), streaming=streaming, media=media)
    write(dataset.with_format("numpy"), tmp_path / "out")
    assert members_in(tmp_path / "out") == members


def test_remote_references_are_fetched(tmp_path):
    write_tar(tmp_path / "in.tar", MEMBERS)
    with serve(tmp_path) as server:
        write(ours(server.url("in.tar"), media="reference"), tmp_path / "out")
    assert members_in(tmp_path / "out") == MEMBERS


STEPS = {
    "map": lambda ds: ds.map(lambda row: row),
    "map with features": lambda ds: ds.map(lambda row: {}, features=ds.features),
    "map, then cast": lambda ds: ds.map(lambda row: row).cast(ds.features),
    "batched map": lambda ds: ds.map(lambda batch: {}, batched=True),
    "filter": lambda ds: ds.filter(lambda row: True),
    "undecoded": lambda ds: ds.decode(False),
    "interleaved": lambda ds: datasets.interleave_datasets([ds]),
    "rows": lambda ds: (row for row in ds),
}


@pytest.mark.parametrize("step", STEPS)
def test_steps_that_leave_media_alone_keep_their_bytes(tmp_path, step):
    stream = ours(write_tar(tmp_path / "in.tar", MEMBERS), streaming=True)
    write(STEPS[step](stream), tmp_path / "out")
    assert members_in(tmp_path / "out") == MEMBERS
    assert load(tmp_path / "out", streaming=True).features == stream.features


def test_files_of_another_builder_are_embedded(tmp_path, streaming):
    formats = ["JPEG", "PNG", "JPEG", "WEBP"]
    files = [image_bytes(n, format=format) for n, format in enumerate(formats)]
    for number, data in enumerate(files):
        (tmp_path / str(number)).write_bytes(data)
    paths = [str(tmp_path / str(number)) for number in range(4)]
    dataset = datasets.Dataset.from_dict({"photo": paths}).cast_column("photo", datasets.Image())
    write(dataset.to_iterable_dataset() if streaming else dataset, tmp_path / "out")
    assert members_in(tmp_path / "out") == [(f"{n:09d}.photo.jpg", files[n]) for n in range(4)]
    assert [image.format for image in load(tmp_path / "out")["photo.jpg"]] == formats


def test_bytes_under_the_suffix_of_media_are_those_media(tmp_path):
    write([{"jpg": JPEGS[0]}, {"jpg": b"corrupt"}], tmp_path / "out")
    assert members_in(tmp_path / "out") == [
        ("000000000.jpg", JPEGS[0]),
        ("000000001.jpg", b"corrupt"),
    ]
    assert load(tmp_path / "out").features["jpg"] == datasets.Image()


def test_files_of_another_format_than_their_name_get_their_own_suffix(tmp_path):
    flac, png = sound_bytes(), image_bytes()
    write([{"mp3": flac, "a.JPEG": png, "flac": b"ID3" + flac, "tga": png}], tmp_path / "out")
    fields = [name.partition(".")[2] for name, _ in members_in(tmp_path / "out")]
    assert fields == ["mp3.flac", "a.JPEG.png", "flac", "tga"]


def test_media_that_have_only_a_path_are_read_but_paths_in_json_are_not(tmp_path, streaming):
    (tmp_path / "a.jpg").write_bytes(JPEGS[0])
    stored = {"path": str(tmp_path / "a.jpg"), "bytes": None}
    undecoded = datasets.Dataset.from_dict({"photo": [stored]}).cast_column(
        "photo", datasets.Image(decode=False)
    )
    rows = undecoded.to_iterable_dataset().map(dict) if streaming else list(undecoded)
    write(rows, tmp_path / "out")
    assert members_in(tmp_path / "out") == [("000000000.photo.jpg", JPEGS[0])]
    write([{"json": stored}], tmp_path / "json")
    assert load(tmp_path / "json")[0]["json"] == stored


def test_an_image_keeps_its_file_only_while_its_pixels_are_unchanged(tmp_path):
    (tmp_path / "a.jpg").write_bytes(JPEGS[0])
    with PIL.Image.open(tmp_path / "a.jpg") as same, PIL.Image.open(tmp_path / "a.jpg") as changed:
        changed.putpixel((0, 0), (1, 2, 3))
        write([{"jpg": same}, {"jpg": changed}], tmp_path / "out")
    assert members_in(tmp_path / "out")[0][1] == JPEGS[0]
    assert load(tmp_path / "out")[1]["jpg"].tobytes() == changed.tobytes()


def test_images_of_every_mode_keep_their_pixels(tmp_path):
    noise = np.random.default_rng(0).bytes(400)
    modes = ["1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B", "I", "F", "CMYK", "LAB"]
    images = [PIL.Image.frombytes(mode, (5, 4), noise) for mode in modes]
    images[modes.index("P")].putpalette((noise * 2)[:768])
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    images.append(PIL.Image.open(io.BytesIO(image_bytes(format="JPEG", exif=exif))))
    write(({"image": image} for image in images), tmp_path / "out")

    def pixels(image):
        return image.mode.replace("16B", "16"), np.asarray(image).tolist(), image.getpalette()

    assert list(map(pixels, load(tmp_path / "out")["image.png"])) == list(map(pixels, images))


@pytest.mark.parametrize("dtype", ["int16", "int32", "float32", "float64"])
def test_sound_arrays_keep_every_sample(tmp_path, dtype):
    array = np.random.default_rng(0).uniform(-30_000, 30_000, (2, 50)).astype(dtype)
    write([{"voice": {"array": array, "sampling_rate": 8000}}], tmp_path / "out")
    [(name, data)] = members_in(tmp_path / "out")
    samples, rate = soundfile.read(io.BytesIO(data), dtype=dtype)
    assert (name, rate, samples.T.tolist()) == ("000000000.voice.wav", 8000, array.tolist())


def heard(data):
    samples, rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    return samples.T, rate


def test_sound_may_have_its_channels_last_where_that_is_plain(tmp_path):
    array = np.random.default_rng(0).uniform(-1, 1, (800, 2)).astype("float32")
    write([{"wav": {"array": array, "sampling_rate": 8000}}], tmp_path / "out")
    assert np.array_equal(heard(members_in(tmp_path / "out")[0][1])[0], array.T)
    with pytest.raises(SampleError, match="channels from frames"):
        write([{"wav": {"array": array[:3], "sampling_rate": 8000}}], tmp_path / "unclear")


@pytest.fixture(params=[False, True], ids=["soundfile", "torchcodec"])
def decoder(request, monkeypatch):
    monkeypatch.setattr(datasets.config, "TORCHCODEC_AVAILABLE", request.param)


AFTERWARDS = {
    "nothing": lambda ds: ds,
    "map": lambda ds: ds.map(lambda row: {}),
    "filter": lambda ds: ds.filter(lambda row: True),
    "rows": lambda ds: (row for row in ds),
}


@pytest.mark.parametrize("step", AFTERWARDS)
def test_what_a_cast_shows_is_written(tmp_path, streaming, decoder, step):
    dataset = ours(write_tar(tmp_path / "in.tar", MEMBERS), streaming=streaming)
    dataset = dataset.cast_column("jpg", Image(size=6)).cast_column("flac", Audio(8000))
    write(AFTERWARDS[step](dataset), tmp_path / "out")
    images, sounds = (
        [data for name, data in members_in(tmp_path / "out") if part in name]
        for part in ("jpg", "flac")
    )
    for row, image, (samples, rate) in zip(dataset, images, map(heard, sounds), strict=True):
        assert np.array_equal(PIL.Image.open(io.BytesIO(image)), row["jpg"])
        assert (rate, samples.shape) == (8000, (1, 800))
        assert np.allclose(samples[0], row["flac"]["array"], atol=1e-3)


def test_a_cast_that_changes_nothing_keeps_the_files(tmp_path, streaming, decoder):
    dataset = ours(write_tar(tmp_path / "in.tar", MEMBERS), streaming=streaming)
    write(
        dataset.cast_column("jpg", Image("RGB")).cast_column("flac", Audio(16_000)),
        tmp_path / "out",
    )
    assert members_in(tmp_path / "out") == MEMBERS


@pytest.mark.parametrize("keeps_features", [False, True])
def test_sound_that_was_edited_in_place_is_written_as_edited(tmp_path, decoder, keeps_features):
    def silenced(row):
        if row["__key__"] == "1":
            row["flac"]["array"][:] = 0
        return row

    stream = ours(write_tar(tmp_path / "in.tar", MEMBERS), streaming=True)
    write(
        stream.map(silenced, features=stream.features if keeps_features else None), tmp_path / "out"
    )
    sounds = [data for name, data in members_in(tmp_path / "out") if "flac" in name]
    assert (sounds[0], heard(sounds[1])[0].any(), sounds[2]) == (
        sound_bytes(0),
        False,
        sound_bytes(2),
    )


def test_formats_are_known_by_their_content():
    for suffix in SIGNATURES["image"]:
        format = PIL.Image.registered_extensions()[f".{suffix}"]
        assert suffix_of(image_bytes(format=format), "image") == suffix
    for suffix in ("wav", "flac", "ogg", "mp3", "aiff"):
        assert suffix_of(sound_bytes(format=suffix.upper()), "audio") == suffix
