"""One draw for a sample: its members share it, its views differ, and seeds repeat it."""

import asyncio
import io
import random

import datasets
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import image_bytes, ours, write_tar
from webdataset_builder import Image

LABELS = np.random.default_rng(0).integers(4, size=(30, 40), dtype=np.uint8)
KEYWORDS = {"size": 12, "crop": "random", "flip": True}
PHOTO, MASK = Image(resample="nearest", **KEYWORDS), Image(**KEYWORDS)


def png(image):
    image.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    mask = PIL.Image.fromarray(LABELS)
    mask.putpalette(range(12))
    files = {
        "photo.png": png(PIL.Image.fromarray(LABELS * 50)),
        "mask.png": png(mask),
        "depth.png": png(PIL.Image.fromarray(LABELS.astype(np.uint16) * 20_000)),
    }
    members = {f"{n}.{field}": data for n in range(6) for field, data in files.items()}
    return write_tar(tmp_path_factory.mktemp("draws") / "a.tar", members)


def cast(dataset, **features):
    for name, feature in features.items():
        dataset = dataset.cast_column(name, feature)
    return dataset


def load(shard, **options):
    columns = {"photo": "photo.png", "mask": "mask.png", "depth": "depth.png"}
    return ours(shard, columns=columns, **options)


def segmented(dataset):
    return cast(dataset, photo=PHOTO, mask=MASK, depth=PHOTO)


def columns(rows, *names):
    rows = list(rows)
    return [np.stack([np.asarray(row[name]) for row in rows]).reshape(-1, 144) for name in names]


def assert_aligned(rows):
    photos, masks, depths = columns(rows, "photo", "mask", "depth")
    assert (masks.dtype, depths.dtype) == (np.uint8, np.uint16)
    np.testing.assert_array_equal(photos, masks * 50)
    np.testing.assert_array_equal(depths, masks.astype(int) * 20_000)
    assert len(np.unique(masks, axis=0)) == 6


@pytest.mark.parametrize("format", [None, "torch", "numpy", "jax"])
def test_a_photo_its_mask_and_its_depth_share_a_box(shard, streaming, format):
    dataset = segmented(load(shard, streaming=streaming)).with_format(format)
    late = segmented(load(shard, streaming=streaming).filter(bool)).with_format(format)
    ways = [dataset, dataset.iter(3), dataset.batch(3), late]
    if not streaming:
        ways += [[dataset[n] for n in range(6)], [dataset[[0] * 6]]]
    for rows in ways:
        assert_aligned(rows)


def test_views_of_one_member_differ_and_each_has_its_mask(shard, streaming):
    names = {"whole": "photo.png", "a": "photo.png", "b": "photo.png"}
    dataset = ours(shard, streaming=streaming, columns=names | dict.fromkeys("cd", "mask.png"))
    dataset = cast(dataset, whole=Image(size=8), a=PHOTO, b=PHOTO, c=MASK, d=MASK)
    for rows in dataset, dataset.with_format("numpy").iter(6):
        a, b, c, d = columns(rows, *"abcd")
        assert (a != b).any(axis=1).all()
        np.testing.assert_array_equal([a, b], [c * 50, d * 50])


def test_info_holds_the_box(shard, streaming):
    for row in segmented(load(shard, streaming=streaming)):
        info = row["mask"].info
        again = PIL.Image.fromarray(LABELS).resize((12, 12), PIL.Image.NEAREST, info["box"])
        again = PIL.ImageOps.mirror(again) if info["flipped"] else again
        assert (again.tobytes(), info["original_size"]) == (row["mask"].tobytes(), (40, 30))
        assert row["mask"].getpalette() == list(range(12))


def test_images_of_a_joined_dataset_get_a_draw_each(shard, streaming):
    side = {"__key__": list("012345"), "extra": [{"bytes": image_bytes(), "path": None}] * 6}
    side = datasets.Dataset.from_dict(side).cast_column("extra", datasets.Image())
    dataset = ours(shard, streaming=streaming, join=side).cast_column("extra", MASK)
    assert len({row["extra"].info["box"] for row in dataset}) == 6


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("options", [{}, {"batch_size": None}, {"num_workers": 1}], ids=str)
def test_torchs_seed_repeats_the_crops_of_a_cache(shard, options):
    dataset = segmented(load(shard)).with_format("torch")

    def epochs(seed):
        torch.manual_seed(seed)
        loader = DataLoader(dataset, **{"batch_size": 2} | options)
        return [columns(loader, "mask")[0].tobytes() for _ in range(2)]

    first = epochs(0)
    assert first == epochs(0)
    assert len({*first, *epochs(1)}) == 4


def test_pythons_seed_repeats_them_outside_a_loader(shard):
    dataset = segmented(load(shard))

    def boxes(seed):
        random.seed(seed)
        return [row["mask"].info["box"] for row in (dataset[0], dataset[0], *dataset)]

    assert boxes(0) == boxes(0)
    assert len({*boxes(0), *boxes(1)}) == 16


def test_a_cached_map_sees_one_draw_and_keeps_what_it_only_reads(shard):
    def compared(row):
        return {"is_aligned": row["photo"].info["box"] == row["mask"].info["box"]}

    async def later(row):
        await asyncio.sleep(0)
        return compared(row)

    dataset = segmented(load(shard))
    for function in compared, later:
        mapped = dataset.map(function)
        assert mapped["is_aligned"][:] == [True] * 6
        assert mapped.data["mask"] == dataset.data["mask"]


@pytest.mark.parametrize("batched", [False, True])
def test_what_a_cached_map_changes_is_cropped_once(shard, batched):
    def copied(row):
        photos = row["photo"] if batched else [row["photo"]]
        seen.extend(np.asarray(photo) for photo in photos)
        return {"photo": [photo.copy() for photo in photos] if batched else photos[0].copy()}

    seen = []
    mapped = segmented(load(shard)).map(copied, batched=batched)
    for dataset in mapped, mapped.with_format("numpy"):
        np.testing.assert_array_equal(dataset[:]["photo"], seen)
        assert_aligned(dataset)
    other = mapped.cast_column("photo", Image(size=12, crop="random"))
    assert not np.array_equal(other[:]["photo"], seen)
