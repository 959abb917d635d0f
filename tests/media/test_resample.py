"""Each shortcut gives the pixels of Pillow's same antialiased filter, or declines."""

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
from webdataset_builder._media.resize import FILTERS, Draw, Resize

BILINEAR = PIL.Image.Resampling.BILINEAR


def resize(size, crop="center", scale=None, flip=False, ratio=None, resample=None):
    return Resize.of(size, crop, scale, ratio, flip, resample)


def saved(image, format="JPEG", **options):
    image.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def smooth(size=(409, 297)):
    return PIL.Image.open(io.BytesIO(image_bytes(size=(5, 4)))).resize(size, BILINEAR)


def printed(ink, paper, height):
    page = PIL.Image.new("RGB", (401, 401), paper)
    for top in range(0, 400, height + 4):
        PIL.ImageDraw.Draw(page).text((0, top), "the quick brown fox " * 5, ink, font_size=height)
    return page


def difference(data, wanted, mode=None, seed=""):
    image = open_image(data, mode)
    geometry = wanted.choose(*image.size, Draw(seed))
    plain = image.resize(
        geometry.size, getattr(PIL.Image, wanted.resample.upper()), geometry.corners
    )
    plain = PIL.ImageOps.mirror(plain) if geometry.is_mirrored else plain
    ours = resample.resized_file(data, mode, wanted, Draw(seed)).image()
    assert (ours.mode, ours.size, ours.getpalette()) == (plain.mode, plain.size, plain.getpalette())
    return np.abs(np.asarray(ours, float) - plain).mean()


@pytest.mark.parametrize(("has_simd", "filter"), [(False, None), *((True, f) for f in FILTERS)])
def test_noise_of_any_size_shrinks_and_grows(has_simd, filter, monkeypatch):
    if not has_simd:
        monkeypatch.setattr(resample, "simd", None)
    rng = np.random.default_rng(0)
    for seed in range(150):
        source, size = rng.choice([1, 2, 3, 7, 16, 17, 50, 333], (2, 2)).tolist()
        data = image_bytes(seed, source, "BMP", ["RGB", "L"][seed % 2])
        wanted = resize(size, ["center", "random", None][seed % 3], flip=True, resample=filter)
        assert difference(data, wanted, seed=str(seed)) <= 1, (source, wanted)


@pytest.mark.usefixtures("jpeg_path")
@pytest.mark.parametrize("mode", [None, "RGB", "L", "RGBA"])
def test_every_kind_of_jpeg_and_png(mode):
    for name, data in IMAGES.items():
        assert difference(data, resize((9, 14)), mode) <= 1, name


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *(("PNG", mode) for mode in ("1", "LA")),
        ("GIF", "P"),
        ("WEBP", "RGB"),
        *(("TIFF", mode) for mode in ("RGBA", "CMYK", "LAB", "YCbCr", "I", "F")),
    ],
)
def test_other_formats_and_modes(format, mode):
    assert difference(image_bytes(format=format, mode=mode), resize(5)) <= (mode == "RGB")


def test_sixteen_bits_are_filtered_in_sixteen():
    data = saved(PIL.Image.fromarray(np.array([[40_000, 40_002]], np.uint16)), "PNG")
    pixels = np.asarray(resample.resized_file(data, None, resize(1, None), Draw("")).pixels)
    np.testing.assert_array_equal(pixels, np.array([[40_001]], np.uint16), strict=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_decoder_shrinks_a_smooth_jpeg(orientation, jpeg_path):
    for size, mode, stored in (32, None, "RGB"), ((48, 64), "RGB", "L"), (40, "L", "RGB"):
        data = saved(smooth().convert(stored), exif=turned(orientation))
        wanted = resize(size, "random", (0.7, 1), True, resample=FILTERS[orientation % 3])
        assert difference(data, wanted, mode, str(orientation)) <= 0.7
        assert jpeg_path.factors[-1] > 1


def test_what_is_too_rough_for_one_factor_takes_the_next(jpeg_path):
    blocks = PIL.Image.open(io.BytesIO(image_bytes(size=(32, 32)))).point(lambda v: 96 + v // 4)
    assert difference(saved(blocks.resize((400, 400), 0)), resize(33)) <= 1
    assert jpeg_path.factors == [8, 4]


def test_noise_is_decoded_only_once(jpeg_path):
    assert difference(image_bytes(size=(401, 401), format="JPEG"), resize(40)) <= 1
    assert jpeg_path.factors == [1]


@pytest.mark.usefixtures("jpeg_path")
@pytest.mark.parametrize("colours", [("red", "blue"), ("lime", "magenta"), ("yellow", "black")])
def test_saturated_graphics_keep_the_bound(colours):
    for height, subsampling in (10, 2), (24, 0), (60, 2):
        data = saved(printed(*colours, height), quality=90, subsampling=subsampling)
        for size in 33, 45, 66, 90, 133, 224:
            assert difference(data, resize(size)) <= 1, (height, size)


@pytest.mark.usefixtures("jpeg_path")
@pytest.mark.parametrize("filter", FILTERS)
def test_the_decoder_shrinks_no_more_than_a_rough_jpeg_bears(filter):
    text = printed("black", "white", 10)
    blocks = PIL.Image.open(io.BytesIO(image_bytes(size=(57, 57)))).resize((401, 401), 0)
    for data in image_bytes(size=(401, 401), format="JPEG"), saved(text), saved(blocks):
        for size in 33, 45, 66, 70, 90, 133:
            assert difference(data, resize(size, resample=filter)) <= 1, size


@pytest.mark.usefixtures("jpeg_path")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_flawed_jpeg_fares_as_without_a_size():
    whole = saved(smooth())
    for block, _ in FLAWED_EXIF.values():
        small = with_exif("JPEG", block)
        start = small.index(b"\xff\xe1")
        segment = small[start : start + 2 + int.from_bytes(small[start + 2 : start + 4])]
        assert difference(whole[:2] + segment + whole[2:], resize(40)) <= 1
    with pytest.raises(OSError, match="truncated"):
        resample.resized_file(whole[: len(whole) // 2], None, resize(40), Draw(""))


def test_the_centre_is_that_of_pillows_fit():
    data = image_bytes(size=(51, 30))
    fitted = PIL.ImageOps.fit(open_image(data, None), (12, 16), BILINEAR)
    ours = resample.resized_file(data, None, resize((16, 12)), Draw("")).pixels
    assert np.abs(ours.astype(int) - fitted).max() <= 1
    assert resize(8, scale=0.25).choose(60, 40, Draw("")).box == (20, 10, 20, 20)


@pytest.mark.parametrize("size", [(500, 375), (10, 1000), (1, 1)])
@pytest.mark.parametrize(
    ("wanted", "ratio", "aspects"),
    [(8, None, (3 / 4, 4 / 3)), ((64, 128), None, (3 / 2, 8 / 3)), ((8, 4), (1, 1), (0.5, 0.5))],
)
def test_random_boxes_lie_inside_and_half_are_mirrored(size, wanted, ratio, aspects):
    wanted = resize(wanted, "random", (0.2, 0.6), True, ratio)
    choices = [wanted.choose(*size, Draw(str(n))) for n in range(400)]
    assert 160 < sum(choice.is_mirrored for choice in choices) < 240
    assert len({choice.box for choice in choices}) == 400
    for left, top, width, height in (choice.box for choice in choices):
        assert min(left, top, size[0] - left - width, size[1] - top - height) > -1e-9
        assert aspects[0] - 1e-9 < width / height < aspects[1] + 1e-9
        assert 0.2 <= width * height / math.prod(size) <= 0.6 or width == size[0]


def test_the_nearest_size_is_taken_unless_the_batch_has_an_aspect():
    wanted = resize([(8, 8), (4, 16), (16, 4)])
    sizes = [wanted.choose(width, 100, Draw("")).size for width in (40, 60, 190, 210)]
    assert sizes == [(4, 16), (8, 8), (8, 8), (16, 4)]
    assert wanted.choose(40, 100, Draw("", aspect=3)).size == (16, 4)


@pytest.mark.parametrize(
    ("keywords", "blamed"),
    [
        *(({"size": size}, "size") for size in (0, -1, 2.5, True, "224", (1, 2, 3), 10**6)),
        *(({"size": size}, "size") for size in ([], [(1, 2), 3], [(1, 2, 3)], [(0, 1)])),
        ({"size": 8, "resample": "cubic"}, "resample"),
        ({"size": 8, "ratio": (1, 2)}, "ratio"),
        *(({"size": 8, "crop": "random", "ratio": r}, "ratio") for r in (1, (2, 1), (0, 1))),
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
