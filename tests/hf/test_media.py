"""Audio, video, meshes and corrupt members, as users meet them in rows."""

import pickle
import subprocess

import datasets
import numpy as np
import pytest
import torch.utils.data
import trimesh

from tests.hf.compare import assert_same
from tests.support import image_bytes, keys, ours, sound_bytes, stock, write_tar
from webdataset_builder import Audio, SampleError


@pytest.fixture(params=[True, False], ids=["torchcodec", "soundfile"])
def has_torchcodec(request, monkeypatch):
    monkeypatch.setattr(datasets.config, "TORCHCODEC_AVAILABLE", request.param)
    return request.param


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    members = {f"{n}.flac": sound_bytes(n, channels=n + 1) for n in range(2)}
    return write_tar(tmp_path_factory.mktemp("sounds") / "a.tar", members)


@pytest.fixture(scope="module")
def waves():
    """What stock makes of `sounds`."""
    values = [{"bytes": sound_bytes(n, channels=n + 1), "path": None} for n in range(2)]
    return [datasets.Audio().decode_example(value)["array"] for value in values]


def encoded(folder, name, source):
    command = ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", source, str(folder / name)]
    subprocess.run(command, check=True)
    return (folder / name).read_bytes()


def arrays(rows):
    return [row["flac"]["array"] for row in rows]


def test_audio_has_an_array_and_a_rate(sounds, waves, has_torchcodec, streaming):
    rows = list(ours(sounds, streaming=streaming))
    assert_same(arrays(rows), waves)
    assert rows[0]["flac"]["sampling_rate"] == 16_000
    assert hasattr(rows[0]["flac"], "get_all_samples") == has_torchcodec


@pytest.mark.parametrize("feature", [Audio, datasets.Audio])
def test_resampling(sounds, has_torchcodec, streaming, feature):
    dataset = ours(sounds, streaming=streaming).cast_column("flac", feature(sampling_rate=8000))
    sound = next(iter(dataset))["flac"]
    assert (sound["sampling_rate"], sound["array"].shape) == (8000, (800,))
    assert sound["array"].dtype == np.float32


def length(row):
    return {"length": len(row["flac"]["array"])}


@pytest.mark.parametrize(
    "step",
    [
        lambda ds: ds.map(length),
        lambda ds: ds.map(length, remove_columns=["__key__", "__url__"]),
        lambda ds: ds.map(dict, batched=True, features=ds.features),
        lambda ds: ds.filter(length).rename_column("flac", "x").rename_column("x", "flac"),
    ],
)
def test_audio_survives_a_step(sounds, waves, has_torchcodec, streaming, step):
    for _ in range(2):  # The second time, from the cache of the step.
        assert_same(arrays(step(ours(sounds, streaming=streaming))), waves)


def test_audio_under_a_format(sounds, waves, has_torchcodec, streaming):
    batch = next(ours(sounds, streaming=streaming).with_format("torch").iter(2))
    assert_same([np.asarray(sound["array"]) for sound in batch["flac"]], waves)


@pytest.mark.filterwarnings("ignore:os.fork")
def test_audio_comes_back_from_workers(sounds, waves, has_torchcodec, streaming):
    loader = torch.utils.data.DataLoader(
        ours(sounds, streaming=streaming), num_workers=1, collate_fn=list
    )
    assert_same(arrays(row for [row] in loader), waves)


def test_a_started_decoder_is_pickled_without_its_handle(sounds):
    sound = ours(sounds)[1]["flac"]
    samples = sound.get_all_samples().data
    assert (samples.shape, sound.metadata.path) == ((2, 1600), "1.flac")
    copy = pickle.loads(pickle.dumps(sound))
    assert "_decoder" in vars(sound) and "_decoder" not in vars(copy)
    assert torch.equal(copy.get_all_samples().data, samples)


@pytest.mark.parametrize("suffix", ["mp3", "ogg", "m4a"])
def test_lossy_audio(tmp_path, has_torchcodec, suffix):
    data = encoded(tmp_path, f"a.{suffix}", "sine=duration=0.5:sample_rate=16000")
    dataset = ours(write_tar(tmp_path / "a.tar", {f"a.{suffix}": data}), on_error="skip")
    if suffix == "m4a" and not has_torchcodec:
        with pytest.raises(ImportError, match=r"a\.m4a.*torchcodec"):
            dataset[0]
    else:
        assert 7000 < len(dataset[0][suffix]["array"]) < 10_000


def test_video(tmp_path, streaming):
    clip = encoded(tmp_path, "a.mp4", "testsrc=duration=0.5:size=32x24:rate=10")
    shard = write_tar(tmp_path / "a.tar", {"a.mp4": clip})
    expected = stock(shard)[0]["mp4"][:]
    dataset = ours(shard, streaming=streaming)
    assert dataset.features["mp4"] == datasets.Video()
    mapped = dataset.map(lambda row: {"mp4": row["mp4"]}, features=dataset.features)
    for variant in (dataset, dataset.with_format("torch"), mapped):
        assert torch.equal(next(iter(variant))["mp4"][:], expected)
    assert expected.shape == (5, 3, 24, 32)


def test_mesh(tmp_path, streaming):
    box = trimesh.creation.box()
    shard = write_tar(tmp_path / "a.tar", {"a.ply": box.export(file_type="ply")})
    dataset = ours(shard, streaming=streaming)
    assert dataset.features["ply"] == datasets.Mesh()
    assert np.array_equal(next(iter(dataset))["ply"].vertices, box.vertices)


def test_undecoded_media_need_no_codec(tmp_path, monkeypatch, streaming):
    monkeypatch.setattr(datasets.config, "TORCHCODEC_AVAILABLE", False)
    dataset = ours(
        write_tar(tmp_path / "a.tar", {"a.mp4": b"1", "a.m4a": b"2"}), streaming=streaming
    )
    with pytest.raises(ImportError, match="torchcodec"):
        next(iter(dataset))
    dataset = dataset.cast_column("mp4", datasets.Video(decode=False))
    row = next(iter(dataset.cast_column("m4a", datasets.Audio(decode=False))))
    assert (row["mp4"], row["m4a"]["bytes"]) == ({"bytes": b"1", "path": "a.mp4"}, b"2")


# Large enough to be decoded on threads.
GOOD = {"jpg": image_bytes(size=(96, 96), format="JPEG"), "flac": sound_bytes(frames=4000)}


@pytest.fixture(params=[("jpg", 10), ("jpg", 2000), ("flac", 10)], ids=str)
def corrupt(request, tmp_path):
    field, kept = request.param
    good = GOOD[field]
    members = {f"a.{field}": good, f"b.{field}": good[:kept], f"c.{field}": good}
    return write_tar(tmp_path / "a.tar", members), field


@pytest.mark.parametrize(
    "read",
    [list, lambda ds: list(ds.iter(3)), lambda ds: list(ds.with_format("torch").iter(3))],
    ids=["rows", "batches", "tensors"],
)
def test_a_corrupt_member_is_named(corrupt, monkeypatch, streaming, read):
    monkeypatch.setattr(datasets.config, "TORCHCODEC_AVAILABLE", False)
    shard, field = corrupt
    with pytest.raises(SampleError, match="on_error='skip'") as caught:
        read(ours(shard, streaming=streaming, num_threads=2))
    assert (caught.value.shard, caught.value.key, caught.value.member) == (shard, "b", f"b.{field}")


def test_a_corrupt_sound_is_named_when_it_is_played(tmp_path, streaming):
    shard = write_tar(tmp_path / "a.tar", {"b.flac": GOOD["flac"][:10]})
    with pytest.raises(SampleError, match=r"b\.flac"):
        arrays(ours(shard, streaming=streaming))


@pytest.mark.parametrize(
    "step",
    [
        lambda ds: ds,
        lambda ds: ds.with_format("numpy"),
        lambda ds: ds.map(dict),
        lambda ds: ds.cast(datasets.Features.from_dict(ds.features.to_dict())),
    ],
)
def test_a_stream_skips_a_corrupt_member(corrupt, has_torchcodec, caplog, step):
    shard, field = corrupt
    dataset = step(ours(shard, streaming=True, on_error="skip", num_threads=2))
    assert keys(dataset) == list(next(dataset.iter(3))["__key__"]) == ["a", "c"]
    assert f"b.{field}" in caplog.text


@pytest.mark.parametrize(
    "step",
    [lambda ds: ds, lambda ds: ds.map(lambda row: {"n": 1}), lambda ds: ds.select([0, 1, 2])],
)
def test_a_cached_row_gives_none_for_a_corrupt_member(corrupt, has_torchcodec, step):
    shard, field = corrupt
    for _ in range(2):  # The second time, from the caches.
        dataset = step(ours(shard, on_error="skip"))
        assert [value is None for value in dataset[:][field]] == [False, True, False]
        assert dataset[1][field] is None


TYPING_STEPS = {
    "filter": lambda ds: ds.filter(length),
    "formatted filter": lambda ds: ds.with_format("torch").filter(length).with_format(None),
    "typed map": lambda ds: ds.map(dict, features=ds.features),
    "untyped map": lambda ds: ds.map(length),
    "another rate": lambda ds: ds.cast_column("flac", Audio(4000)).filter(length),
    "concatenation": lambda ds: datasets.concatenate_datasets(
        [ds.take(1).filter(length), ds.skip(1)]
    ),
}


@pytest.mark.parametrize("step", TYPING_STEPS.values(), ids=TYPING_STEPS)
def test_a_cast_to_a_rate_holds_after_any_step(sounds, has_torchcodec, streaming, step):
    plain, feature = ours(sounds, streaming=streaming), datasets.Audio(sampling_rate=8000)
    expected = arrays(plain.cast_column("flac", feature))
    late = step(plain).cast_column("flac", feature)
    seen = late.filter(lambda row: row["flac"]["sampling_rate"] == 8000)
    for dataset in late, seen:
        np.testing.assert_allclose(arrays(dataset), expected, atol=1e-6)


def test_a_map_with_features_resamples_what_it_makes_or_changes(sounds, has_torchcodec):
    def silenced(row):
        row["flac"]["array"][:] = 0
        return {"made": {"array": np.zeros(4410), "sampling_rate": 44_100}}

    plain = ours(sounds, streaming=True)
    features = datasets.Features(plain.features | dict.fromkeys(["flac", "made"], Audio(8000)))
    for row in plain.map(silenced, features=features):
        np.testing.assert_array_equal(
            [row["flac"]["array"], row["made"]["array"]], np.zeros((2, 800))
        )


def test_a_cast_after_a_map_without_features_leaves_the_other_columns(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {f"{n}.png": image_bytes(n) for n in range(3)})
    mapped = ours(shard, streaming=True).map(lambda _: {"label": "b", "any": {1, 2}})
    cast = mapped.cast_column("label", datasets.ClassLabel(names=["a", "b"]))
    cast = cast.cast_column("png", datasets.Image(mode="L"))
    assert [(row["label"], row["any"], row["png"].mode) for row in cast] == [(1, {1, 2}, "L")] * 3


def test_a_cast_to_a_mode_holds_for_pixels_that_a_formatted_step_has_seen(tmp_path):
    plain = ours(write_tar(tmp_path / "a.tar", {"a.png": image_bytes()}), streaming=True)
    for format in "torch", "numpy":
        early = plain.cast_column("png", datasets.Image(mode="L")).with_format(format)
        late = plain.with_format(format).filter(bool).cast_column("png", datasets.Image(mode="L"))
        assert_same(list(late), list(early))


@pytest.mark.parametrize("channels", [1, 2])
def test_channels_are_mixed_without_a_change_of_loudness(sounds, waves, has_torchcodec, channels):
    dataset = ours(sounds).cast_column("flac", Audio(num_channels=channels))
    np.testing.assert_allclose(arrays(dataset), waves, atol=1e-6)
    for row, wave in zip(dataset if has_torchcodec else (), waves, strict=has_torchcodec):
        samples = row["flac"].get_all_samples().data
        assert len(samples) == channels
        np.testing.assert_allclose(samples.mean(0), wave, atol=1e-6)
