"""Each shortcut gives the pixels of Pillow's antialiased bilinear filter, or declines."""

import io
import math

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageOps
import pytest

import webdataset_builder
from tests.media.flawed import FLAWED_EXIF, with_exif
from tests.media.test_image import IMAGES, turned
from tests.support import image_bytes
from webdataset_builder._media import resample
from webdataset_builder._media.image import open_image
from webdataset_builder._media.resize import Resize

BILINEAR = PIL.Image.Resampling.BILINEAR


def resize(size, crop="center", scale=None, flip=False):
    return Resize.of(size, crop, scale, flip)


def saved(image, format="JPEG", **options):
    image.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def smooth(size=(409, 297)):
    return PIL.Image.open(io.BytesIO(image_bytes(size=(5, 4)))).resize(size, BILINEAR)


def difference(data, wanted, mode=None, seed="", plain_mode=None):
    image = open_image(data, plain_mode or mode)
    (left, top, width, height), is_mirrored = wanted.choose(*image.size, seed)
    box = left, top, min(left + width, image.width), min(top + height, image.height)
    plain = image.resize(wanted.size[::-1], BILINEAR, box)
    plain = PIL.ImageOps.mirror(plain) if is_mirrored else plain
    ours = resample.resized_file(data, mode, wanted, seed)
    assert (ours.mode, ours.array.shape) == (plain.mode, np.shape(plain))
    assert ours.array.dtype == np.uint8
    return np.abs(ours.array.astype(int) - plain).mean()


@pytest.mark.parametrize("has_simd", [True, False])
def test_noise_of_any_size_shrinks_and_grows(has_simd, monkeypatch):
    if not has_simd:
        monkeypatch.setattr(resample, "simd", None)
    rng = np.random.default_rng(0)
    for seed in range(150):
        source, size = rng.choice([1, 2, 3, 7, 16, 17, 50, 333], (2, 2)).tolist()
        data = image_bytes(seed, source, "BMP", ["RGB", "L"][seed % 2])
        wanted = resize(size, ["center", "random", None][seed % 3], flip=True)
        assert difference(data, wanted, seed=str(seed)) <= 1, (source, wanted)


@pytest.mark.parametrize("mode", [None, "RGB", "L", "RGBA"])
def test_every_kind_of_jpeg_and_png(mode):
    for name, data in IMAGES.items():
        plain_mode = "RGB" if name == "palette" and not mode else None
        assert difference(data, resize((9, 14)), mode, plain_mode=plain_mode) <= 1, name


@pytest.mark.parametrize(
    ("format", "mode", "result"),
    [
        ("PNG", "1", "L"),
        ("PNG", "LA", "LA"),
        ("GIF", "P", "RGB"),
        ("WEBP", "RGB", "RGB"),
        *(("TIFF", mode, mode) for mode in ("RGBA", "CMYK", "LAB", "YCbCr")),
        *(("TIFF", mode, "L") for mode in ("I", "F")),
    ],
)
def test_other_formats_and_modes(format, mode, result):
    data = image_bytes(format=format, mode=mode)
    assert difference(data, resize(5), plain_mode=None if mode == result else result) <= 1


def test_sixteen_bits_keep_their_brightness():
    data = saved(PIL.Image.fromarray(np.full((4, 4), 0x8000, np.uint16)), "PNG")
    assert resample.resized_file(data, None, resize(2), "").array.tolist() == [[128, 128]] * 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_decoder_shrinks_a_smooth_jpeg(orientation):
    for size, mode, stored in (32, None, "RGB"), ((48, 64), "RGB", "L"), (40, "L", "RGB"):
        data = saved(smooth().convert(stored), exif=turned(orientation))
        wanted = resize(size, "random", (0.7, 1), flip=True)
        assert resample._shrunk_jpeg(data, mode, wanted, str(orientation)) is not None
        assert difference(data, wanted, mode, str(orientation)) <= 0.7


def test_the_decoder_shrinks_no_more_than_a_rough_jpeg_bears():
    text = PIL.Image.new("RGB", (401, 401), "white")
    for top in range(0, 400, 14):
        PIL.ImageDraw.Draw(text).text((0, top), "the quick brown fox " * 5, fill="black")
    blocks = PIL.Image.open(io.BytesIO(image_bytes(size=(57, 57)))).resize((401, 401), 0)
    for data in image_bytes(size=(401, 401), format="JPEG"), saved(text), saved(blocks):
        for size in 33, 45, 66, 70, 90, 133:
            assert difference(data, resize(size)) <= 1, size


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_flawed_jpeg_fares_as_without_a_size():
    whole = saved(smooth())
    for block, _ in FLAWED_EXIF.values():
        small = with_exif("JPEG", block)
        start = small.index(b"\xff\xe1")
        segment = small[start : start + 2 + int.from_bytes(small[start + 2 : start + 4])]
        assert difference(whole[:2] + segment + whole[2:], resize(40)) <= 1
    with pytest.raises(OSError, match="truncated"):
        resample.resized_file(whole[: len(whole) // 2], None, resize(40), "")


def test_the_centre_is_that_of_pillows_fit():
    data = image_bytes(size=(51, 30))
    fitted = PIL.ImageOps.fit(open_image(data, None), (12, 16), BILINEAR)
    ours = resample.resized_file(data, None, resize((16, 12)), "").array
    assert np.abs(ours.astype(int) - fitted).max() <= 1
    assert resize(8, scale=0.25).choose(60, 40, "")[0] == (20, 10, 20, 20)


@pytest.mark.parametrize("size", [(500, 375), (10, 1000), (1, 1)])
def test_random_boxes_lie_inside_and_half_are_mirrored(size):
    choices = [resize(8, "random", (0.2, 0.6), True).choose(*size, str(n)) for n in range(400)]
    assert 160 < sum(is_mirrored for _, is_mirrored in choices) < 240
    assert len({box for box, _ in choices}) == 400
    for (left, top, width, height), _ in choices:
        assert min(left, top, size[0] - left - width, size[1] - top - height) > -1e-9
        assert 0.7499 < width / height < 1.3334
        assert 0.2 <= width * height / math.prod(size) <= 0.6 or width == size[0]


@pytest.mark.parametrize(
    ("keywords", "blamed"),
    [
        *(({"size": size}, "size") for size in (0, -1, 2.5, True, "224", (1, 2, 3), 10**6)),
        ({"flip": True}, "need a size"),
        ({"size": 8, "crop": "centre"}, "crop"),
        ({"size": 8, "flip": 0.5}, "flip"),
        ({"size": 8, "mode": "P"}, "mode"),
        ({"size": 8, "crop": None, "scale": 0.5}, "scale"),
        *(({"size": 8, "scale": scale}, "scale") for scale in (0, 1.1, (0.1, 1), math.nan)),
        *(({"size": 8, "crop": "random", "scale": s}, "scale") for s in (0.5, (1, 0.5), (0, 1))),
    ],
)
def test_bad_keywords_are_refused(keywords, blamed):
    with pytest.raises(ValueError, match=blamed):
        webdataset_builder.Image(**keywords)
