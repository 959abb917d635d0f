"""The fast path gives Pillow's pixels."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from tests.media.flawed import FLAWED_EXIF, TURNED, exif, pixels, with_exif
from tests.support import image_bytes
from webdataset_builder._media.image import image_pixels, open_image


def jpeg(size=(37, 21), **options):
    return image_bytes(size=size, format="JPEG", **options)


def turned(orientation, endian="<"):
    exif = PIL.Image.Exif()
    exif.endian, exif[0x0112] = endian, orientation
    return exif


IMAGES = {
    "plain": jpeg(),
    "grey": jpeg(mode="L"),
    "CMYK": jpeg(mode="CMYK"),
    "stored as RGB": jpeg(keep_rgb=True),
    "progressive": jpeg(progressive=True),
    "trailing bytes": jpeg() + b"more",
    "fill bytes": jpeg(exif=turned(6)).replace(b"\xff\xe1", b"\xff\xff\xe1", 1),
    "big-endian EXIF": jpeg(exif=turned(6, ">")),
    "XMP orientation": jpeg(xmp=b'<x tiff:Orientation="6"/>'),
    "PNG": image_bytes(),
    "palette": image_bytes(mode="P"),
    "turned PNG": image_bytes(exif=turned(8)),
    **{f"orientation {n}": jpeg(exif=turned(n)) for n in range(1, 9)},
    **{
        f"subsampling {n}, {size}": jpeg(size, subsampling=n)
        for n in range(3)
        for size in [(1, 1), (3, 2), (16, 16), (33, 17)]
    },
}


@pytest.mark.usefixtures("jpeg_path")
@pytest.mark.parametrize("mode", [None, "RGB", "L"])
@pytest.mark.parametrize("name", IMAGES)
def test_pixels_are_pillows(name, mode):
    upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(IMAGES[name])))
    expected = np.asarray(upright.convert(mode) if mode else upright)
    np.testing.assert_array_equal(image_pixels(IMAGES[name], mode), expected, strict=True)
    np.testing.assert_array_equal(open_image(IMAGES[name], mode), expected, strict=True)


@pytest.mark.usefixtures("jpeg_path")
@pytest.mark.parametrize(
    "options",
    [{}, {"exif": turned(1)}, {"exif": turned(1, ">")}, {"xmp": b'<x tiff:Orientation="1"/>'}],
)
def test_an_upright_jpeg_needs_no_pillow(options, monkeypatch):
    data = jpeg(**options)
    monkeypatch.delattr(PIL.Image, "open")
    assert image_pixels(data, None).shape == (21, 37, 3)


@pytest.mark.usefixtures("jpeg_path")
def test_a_flawed_jpeg_fares_as_in_pillow():
    def outcome(decode, data):
        try:
            return np.asarray(decode(data, None)).tobytes()
        except Exception:
            return None

    rng, whole = np.random.default_rng(0), jpeg()
    for at in rng.integers(2, len(whole), 100):
        for data in whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]:
            assert outcome(image_pixels, data) == outcome(open_image, data), at


def test_pillows_limit_on_pixels_holds(monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(PIL.Image.DecompressionBombError):
        image_pixels(jpeg(), None)


def test_postscript_is_never_run():
    with pytest.raises(ValueError, match="PostScript"):
        open_image(image_bytes(format="EPS"), None)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
class TestFlawedExif:
    @pytest.mark.parametrize("flaw", FLAWED_EXIF)
    def test_the_image_is_upright_if_the_orientation_can_be_read(self, format, flaw):
        block, is_turned = FLAWED_EXIF[flaw]
        data, expected = with_exif(format, block), pixels(format, is_turned)
        np.testing.assert_array_equal(image_pixels(data, None), expected)
        # Whoever turns the image upright again must neither fail nor turn it further.
        np.testing.assert_array_equal(PIL.ImageOps.exif_transpose(open_image(data, None)), expected)

    def test_no_flaw_costs_the_pixels(self, format):
        rng, choices = np.random.default_rng(0), [pixels(format, False), pixels(format, True)]
        tags = [0x010F, 0x011A, 0x011B, 0x0128, 0x0132, 0x0111, 0x02BC, 0x8769, 0x8825, 0xA005]
        for _ in range(200):
            entries = [
                (tag, rng.integers(14), rng.integers(4), bytes([rng.integers(60)]))
                for tag in rng.choice(tags, 4, replace=False)
            ]
            decoded = image_pixels(with_exif(format, exif(TURNED, *entries)), None)
            assert any(np.array_equal(decoded, choice) for choice in choices), entries


def test_a_wrong_checksum_on_a_png_s_exif():
    block = exif(TURNED)
    data = with_exif("PNG", block).replace(block, block[:-1] + b"\1")
    np.testing.assert_array_equal(open_image(data, None), pixels("PNG", True))


def test_xmp_gives_the_orientation_that_flawed_exif_cannot():
    data = with_exif("WEBP", b"no TIFF header here", xmp=b'<x tiff:Orientation="6"/>')
    np.testing.assert_array_equal(open_image(data, None), pixels("WEBP", True))
