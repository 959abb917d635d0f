"""What headers say is what decoding gives."""

import PIL.ImageFile
import pytest

from tests.media.flawed import FLAWED_EXIF, FRAMES, RATE, piped, sound, stating, with_exif
from tests.media.test_image import turned
from tests.media.videos import H264, video_bytes
from tests.support import image_bytes
from webdataset_builder._media.files import aspect, measure
from webdataset_builder._media.image import open_image


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_images_size_is_the_upright_one(format, monkeypatch):
    files = [image_bytes(format=format, exif=turned(n)) for n in range(1, 9)]
    files.append(image_bytes(format=format))
    if format != "TIFF":
        files += [with_exif(format, block) for block, _ in FLAWED_EXIF.values()]
    expected = [open_image(data, None).size for data in files]
    assert set(expected) == {(12, 8), (8, 12)}
    monkeypatch.delattr(PIL.ImageFile.ImageFile, "load_prepare")  # Nothing can be decoded now.
    assert [measure("image", data) for data in files] == [w / h for w, h in expected]


def test_a_videos_aspect_is_the_upright_one():
    assert [aspect("video", video_bytes(rotation=r)) for r in (0, 90)] == [48 / 32, 32 / 48]


def test_durations():
    files = [sound(format) for format in ("WAV", "FLAC", "OGG", "MP3")]
    files += [stating("WAV", 0), stating("WAV", 4000)]
    assert [measure("audio", data) for data in files] == pytest.approx(
        [FRAMES / RATE] * 6, abs=0.05
    )
    m4a = video_bytes("-f lavfi -i sine=duration=3 -vn", "m4a")
    assert measure("audio", m4a) == pytest.approx(3, abs=0.05)
    assert [measure("video", video_bytes(H264, s)) for s in ("mp4", "ts")] == [4, 4]


def test_what_a_header_does_not_tell_is_none():
    assert {measure(kind, b"junk") for kind in ("image", "audio", "video")} == {None}
    assert measure("audio", piped("-f flac")) is None
