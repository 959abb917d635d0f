"""`Audio(duration=...)` and `Video(num_frames=...)` in streams and caches."""

import io
import pickle

import datasets
import numpy as np
import pytest
import soundfile
from torch.utils.data import DataLoader

from tests.media.videos import H264, all_frames, damaged, video_bytes
from tests.support import keys, ours, sound_bytes, write_tar
from webdataset_builder import Audio, SampleError, Video

SOUNDS = [sound_bytes(n, frames, channels=2) for n, frames in enumerate([4000, 1000, 5000, 2400])]
STRETCH, CLIP = Audio(duration=0.1, crop="start"), Video(num_frames=4)


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    members = {}
    for n, sound in enumerate(SOUNDS):
        members |= {f"{n}.flac": sound, f"{n}.mp4": video_bytes()}
    return write_tar(tmp_path_factory.mktemp("clips") / "a.tar", members)


def load(shard, **options):
    return ours(shard, **options).cast_column("flac", STRETCH).cast_column("mp4", CLIP)


def expected():
    waves = [soundfile.read(io.BytesIO(data), dtype="float32")[0].T[:, :1600] for data in SOUNDS]
    sounds = np.stack([np.pad(wave, [(0, 0), (0, 1600 - wave.shape[1])]) for wave in waves])
    return sounds, np.stack([all_frames(video_bytes())[[0, 13, 26, 39]]] * 4)


def stacked(rows):
    rows = list(rows)
    return {name: np.stack([row[name] for row in rows]) for name in ("flac", "mp4")}


@pytest.mark.parametrize("format", ["torch", "numpy", "jax"])
@pytest.mark.parametrize("media", ["embed", "reference"])
def test_every_way_to_read_gives_the_same_batch(shard, streaming, media, format):
    plain = load(shard, streaming=streaming, media=media)
    dataset, (sounds, clips) = plain.with_format(format), expected()
    ways = {
        "rows": stacked(dataset),
        "iter": next(dataset.iter(4)),
        "batch": next(iter(dataset.batch(4))),
        "pickled": stacked(pickle.loads(pickle.dumps(dataset))),
        "map, format": next(plain.map(dict).with_format(format).iter(4)),
        "filter": next(dataset.filter(bool).iter(4)),
        "cast after filter": stacked(
            ours(shard, streaming=streaming).filter(bool).cast(plain.features).with_format(format)
        ),
        "skipping": next(
            load(shard, streaming=streaming, on_error="skip").with_format(format).iter(4)
        ),
    }
    if not streaming:
        ways["indexed"] = stacked(dataset[n] for n in range(4))
        ways["columns"] = {name: dataset[name][:] for name in ("flac", "mp4")}
    if format == "torch":
        ways["loader"], clips = next(iter(DataLoader(dataset, 4))), np.moveaxis(clips, -1, -3)
    for way, batch in ways.items():
        np.testing.assert_array_equal(np.asarray(batch["flac"]), sounds, way, strict=True)
        np.testing.assert_array_equal(np.asarray(batch["mp4"]), clips, way, strict=True)


def test_plain_rows(shard, streaming):
    (sounds, clips), row = expected(), next(iter(load(shard, streaming=streaming)))
    assert (row["flac"]["path"], row["flac"]["sampling_rate"]) == ("0.flac", 16_000)
    np.testing.assert_array_equal(row["flac"]["array"], sounds[0].mean(axis=0), strict=True)
    np.testing.assert_array_equal(row["mp4"], clips[0], strict=True)


def test_a_cache_stores_the_originals(shard, tmp_path):
    dataset = load(shard).map(lambda row: {"n": len(row["mp4"]) + len(row["flac"]["array"])})
    assert dataset[0]["n"] == 1604
    dataset.save_to_disk(tmp_path)
    saved = datasets.load_from_disk(tmp_path)
    assert (saved.features["flac"], saved.features["mp4"]) == (datasets.Audio(), datasets.Video())
    assert [saved.data[name][0]["bytes"].as_py() for name in ("flac", "mp4")] == [
        SOUNDS[0],
        video_bytes(),
    ]


def test_a_video_and_its_sound_get_the_same_stretch(tmp_path, streaming):
    """The sound's level is a tenth of the second at which it is played."""
    data = video_bytes(f"-f lavfi -i aevalsrc=t/10:s=8000:d=4 {H264} -c:a pcm_s16le", "mkv")
    shard = write_tar(tmp_path / "a.tar", {f"{n}.mkv": data for n in range(6)})
    dataset = ours(shard, streaming=streaming, columns={"video": "mkv", "sound": "mkv"})
    dataset = dataset.cast_column("video", Video(num_frames=5, fps=5, crop="random"))
    dataset = dataset.cast_column("sound", Audio(duration=1, crop="random"))
    frames, starts = all_frames(data), []
    for row in dataset:
        (first,) = np.flatnonzero((frames == row["video"][0]).all(axis=(1, 2, 3)))
        starts.append(row["sound"]["array"][0] * 10)
        assert first / 10 == pytest.approx(starts[-1], abs=0.06)
    assert len(set(starts)) == 6


def test_a_damaged_video_is_named_or_skipped(tmp_path, streaming):
    members = {"a.mp4": video_bytes(), "b.mp4": damaged(video_bytes()), "c.mp4": video_bytes()}
    shard = write_tar(tmp_path / "a.tar", members)
    raising, skipping = (ours(shard, streaming=streaming, on_error=e) for e in ("raise", "skip"))
    for read in (
        lambda: list(raising.cast_column("mp4", CLIP).with_format("torch").iter(3)),
        lambda: [row["mp4"][:] for row in skipping],
        lambda: [row["mp4"].get_frames_in_range(0, 40) for row in raising],
    ):
        with pytest.raises(SampleError) as caught:
            read()
        assert (caught.value.shard, caught.value.key, caught.value.member) == (shard, "b", "b.mp4")
    rows = skipping.cast_column("mp4", CLIP)
    assert keys(row for row in rows if row["mp4"] is not None) == ["a", "c"]
