"""`Image(size=...)` in streams and caches."""

import io
import json
import pickle
import shutil
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

from tests.support import image_bytes, ours, write_tar
from webdataset_builder import Image, SampleError

CENTER = Image(mode="RGB", size=(6, 8), scale=0.8)
RANDOM = Image(mode="RGB", size=(6, 8), crop="random", flip=True)
FILES = [image_bytes(n, (70 + n, 90 - n), "JPEG", quality=95) for n in range(8)]
EXPECTED = np.stack([CENTER.decode_example({"bytes": data, "path": None}) for data in FILES])


@pytest.fixture
def shards(tmp_path):
    members = [[(f"{n}.cls", b"%d" % n), (f"{n}.jpg", data)] for n, data in enumerate(FILES)]
    halves = [[member for pair in members[at : at + 4] for member in pair] for at in (0, 4)]
    return [write_tar(tmp_path / "a" / f"{n}.tar", half) for n, half in enumerate(halves)]


def stream(shards, feature=RANDOM, **options):
    return ours(shards, streaming=True, **options).cast_column("jpg", feature)


def pixels(value, format=None):
    array = np.asarray(value)
    assert array.dtype == np.uint8
    return np.moveaxis(array, -3, -1) if format == "torch" else array


def by_label(rows, format=None):
    return {int(row["cls"]): pixels(row["jpg"], format).tobytes() for row in rows}


def unbatched(batches):
    return (
        dict(zip(b, row, strict=True)) for b in batches for row in zip(*b.values(), strict=True)
    )


def add_width(row):
    return {"width": row["jpg"].width}


def same(row):
    return row


@pytest.mark.parametrize("format", [None, "torch", "numpy", "jax"])
def test_every_way_to_read_a_stream_gives_the_same_pixels(shards, format):
    expected, plain = by_label(stream(shards)), ours(shards, streaming=True)
    formatted = stream(shards).with_format(format)
    late = plain.map(same, features=plain.features).cast_column("jpg", RANDOM).with_format(format)
    ways = {
        "rows": formatted,
        "iter": unbatched(formatted.iter(3)),
        "batch": unbatched(formatted.batch(3)),
        "map": formatted.map(same),
        "map, iter": unbatched(formatted.map(same).iter(3)),
        "map, batch": unbatched(formatted.map(same).batch(3)),
        "batched map": formatted.map(lambda jpg: {"jpg": jpg}, input_columns="jpg", batched=True),
        "batched filter": formatted.filter(lambda rows: [True] * len(rows["cls"]), batched=True),
        "map, cast": stream(shards).map(same).cast(formatted.features).with_format(format),
        "skipping": unbatched(stream(shards, on_error="skip").with_format(format).iter(3)),
    }
    assert [name for name, rows in ways.items() if by_label(rows, format) != expected] == []
    # An image that is decoded already is not resized by the kernel, which rounds differently.
    for rows in late, plain.map(same, features=formatted.features).with_format(format):
        for row, wanted in zip(rows, stream(shards), strict=True):
            np.testing.assert_allclose(pixels(row["jpg"], format), wanted["jpg"], 0, atol=1)


def test_nothing_but_seed_epoch_and_member_changes_a_pixel(shards, tmp_path):
    expected = by_label(stream(shards))
    moved = sorted(map(str, shutil.copytree(tmp_path / "a", tmp_path / "b").iterdir()))
    first, resumed = stream(shards), stream(shards)
    before = list(islice(first, 3))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    ways = {
        "moved": stream(moved),
        "one thread": stream(shards, num_threads=1),
        "shuffled": stream(shards, shuffle=4),
        "ranks": [row for n in range(2) for row in stream(shards, rank=n, world_size=2)],
        "resumed": [*before, *resumed],
        "no URL": stream(shards).select_columns(["cls", "jpg"]),
        "joined": datasets.interleave_datasets(
            [stream([shard]) for shard in shards], stopping_strategy="all_exhausted"
        ),
        "pickled": pickle.loads(pickle.dumps(stream(shards))),
        "workers": DataLoader(stream(shards), None, num_workers=2, collate_fn=same),
    }
    assert [name for name, rows in ways.items() if by_label(rows) != expected] == []

    later, taken = stream(shards), stream(shards).take(8)
    later.set_epoch(1)
    taken.set_epoch(1)
    endless = list(islice(stream(shards, repeat=True), 16))
    assert by_label(endless[:8]) == expected
    assert by_label(endless[8:]) == by_label(later) == by_label(taken)
    for other in later, stream(shards, seed=1):
        assert not by_label(other).items() & expected.items()


def test_formatted_batches_resume(shards):
    first, resumed = (stream(shards).with_format("numpy").batch(3) for _ in range(2))
    before = next(iter(first))
    resumed.load_state_dict(first.state_dict())
    rows = list(unbatched([before, *resumed]))
    assert (len(rows), by_label(rows)) == (8, by_label(stream(shards)))


@pytest.mark.parametrize("format", [None, "torch", "numpy", "jax"])
@pytest.mark.parametrize("media", ["embed", "reference"])
def test_every_way_to_read_a_cache_gives_the_same_pixels(shards, media, format):
    cached = ours(shards, media=media).cast_column("jpg", CENTER).with_format(format)
    assert list(cached[:2]) == list(cached[0])
    for images in (
        [cached[n]["jpg"] for n in range(8)],
        [row["jpg"] for row in cached],
        [row["jpg"] for row in cached.__getitems__(list(range(8)))],
        cached[:]["jpg"],
        cached["jpg"][:],
        next(cached.iter(8))["jpg"],
    ):
        np.testing.assert_array_equal([pixels(image, format) for image in images], EXPECTED)
    assert len(cached[:0]["jpg"]) == 0


def test_a_cache_draws_afresh_in_each_worker(shards):
    cached = ours(shards).cast_column("jpg", RANDOM).with_format("torch").select([0] * 8)
    batches = [*DataLoader(cached, 2, num_workers=2), cached.batch(8)[0]]
    assert len({image.numpy().tobytes() for batch in batches for image in batch["jpg"]}) == 16


def test_a_cache_keeps_the_keywords_and_stores_the_originals(shards, tmp_path):
    plain = ours(shards)
    cached = plain.cast_column("jpg", CENTER)
    mapped = cached.map(add_width)
    assert mapped["width"][:] == [8] * 8
    assert plain.map(add_width)["width"][:] == list(range(70, 78))
    derived = [
        mapped,
        cached.map(add_width),  # This one comes from the cache file.
        plain.cast(cached.features),
        cached.filter(bool).flatten_indices(),
        datasets.concatenate_datasets(
            [plain.cast_column("jpg", Image(mode="RGB")).take(4), cached.skip(4)]
        ),
        pickle.loads(pickle.dumps(cached)),
    ]
    for dataset in derived:
        np.testing.assert_array_equal(dataset[:]["jpg"], EXPECTED)
        assert [value["bytes"] for value in dataset.data["jpg"].to_pylist()][:4] == FILES[:4]
    assert cached.cast(plain.features)[0]["jpg"].size == (70, 90)

    mapped.save_to_disk(tmp_path / "saved")
    mapped.to_parquet(tmp_path / "a.parquet")
    saved, exported = (
        datasets.load_from_disk(tmp_path / "saved"),
        pq.read_table(tmp_path / "a.parquet"),
    )
    assert saved.features["jpg"] == datasets.Image(mode="RGB")
    assert saved._fingerprint != mapped._fingerprint
    assert exported["jpg"][0]["bytes"].as_py() == saved.data["jpg"][0]["bytes"].as_py() == FILES[0]
    assert b"crop" not in Path(mapped.cache_files[0]["filename"]).read_bytes()
    assert b"crop" not in exported.schema.metadata[b"huggingface"]


def test_declared_keywords_hold_when_the_cache_is_opened_again(shards):
    for _ in range(2):
        cached = ours(shards, features=datasets.Features({"jpg": CENTER}), columns=["jpg"])
        np.testing.assert_array_equal(cached[:]["jpg"], EXPECTED)


def test_a_cached_map_stores_what_it_has_changed(shards):
    def blacken(row):
        row["jpg"].paste(0, (0, 0, 8, 6))
        return row

    assert not np.any(ours(shards).cast_column("jpg", CENTER).map(blacken)[0]["jpg"])


def test_different_keywords_are_not_joined(shards, streaming):
    plain = ours(shards, streaming=streaming)
    with pytest.raises(ValueError, match="crop='random'"):
        datasets.concatenate_datasets([plain.cast_column("jpg", f) for f in (CENTER, RANDOM)])


@pytest.mark.parametrize("format", [None, "torch", "numpy"])
def test_the_frames_of_a_clip_share_their_box(tmp_path, streaming, format):
    members = {f"{n}.frame_{frame}.jpg": FILES[0] for n in range(4) for frame in range(3)}
    shard = write_tar(tmp_path / "clips.tar", members)
    clips = ours(shard, streaming=streaming, columns={"frames": "frame_*.jpg"})
    clips = clips.cast_column("frames", datasets.List(RANDOM)).with_format(format)
    ways = [[row["frames"] for row in rows] for rows in (clips, unbatched(clips.batch(3)))]
    ways.append(next(clips.iter(4))["frames"])
    for way in (pixels(way, format) for way in ways):
        assert way.shape == (4, 3, 6, 8, 3)
        assert (way == way[:, :1]).all()
        assert len({clip.tobytes() for clip in way}) == 4
    assert np.array_equal(ways[0], ways[1]) == np.array_equal(ways[0], ways[2]) == streaming
    table = next(clips.with_format("arrow").iter(4))
    assert table.schema.field("frames").type.value_type.names == ["bytes", "path"]


def test_corrupt_and_missing_images(tmp_path, streaming):
    members = {"0.jpg": FILES[0], "1.jpg": FILES[1][:900], "2.txt": b"", "3.jpg": FILES[3]}
    shard = write_tar(tmp_path / "bad.tar", members)
    raising, skipping = (
        ours(shard, streaming=streaming, on_error=policy)
        .cast_column("jpg", CENTER)
        .with_format("numpy")
        for policy in ("raise", "skip")
    )
    with pytest.raises(SampleError, match=r"bad\.tar.*1\.jpg"):
        next(raising.iter(4)) if streaming else raising[:4]
    first, *nothing, last = (next(skipping.iter(4)) if streaming else skipping[:4])["jpg"]
    assert nothing == [None] * (1 if streaming else 2)
    np.testing.assert_array_equal([first, last], EXPECTED[[0, 3]], strict=True)


def test_a_file_of_another_dataset_is_resized(tmp_path):
    PIL.Image.open(io.BytesIO(FILES[0])).save(path := tmp_path / "0.png")
    cached = datasets.Dataset.from_dict({"jpg": [str(path)]}).cast_column("jpg", CENTER)
    np.testing.assert_allclose(pixels(cached.with_format("numpy")[:]["jpg"]), EXPECTED[:1], 0, 1)
