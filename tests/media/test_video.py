"""A clip has the frames that decoding the whole video gives."""

import numpy as np
import PIL.Image
import pytest
from torchcodec.decoders import VideoDecoder

import webdataset_builder
from tests.media.videos import H264, all_frames, damaged, video_bytes
from webdataset_builder._media import video
from webdataset_builder._media.resize import Draw
from webdataset_builder._media.video import read_clip

# How each is encoded, and whether its packets alone say which frames are needed.
VIDEOS = {
    "H.264": (H264, "mp4", True),
    "open groups": (H264 + " -x264-params open-gop=1:b-adapt=0", "mkv", True),
    "transport stream": (H264, "ts", True),
    "VP9": ("-c:v libvpx-vp9 -g 15 -deadline realtime", "webm", True),
    "AVI": ("-c:v mpeg4", "avi", True),
    "AVI out of order": (H264, "avi", False),
    "no container": (H264, "h264", False),
}


def clip(data, seed="", **keywords):
    return read_clip(data, webdataset_builder.Video(**keywords).keywords, Draw(seed), None)


@pytest.mark.parametrize(("arguments", "suffix", "is_short"), VIDEOS.values(), ids=VIDEOS)
def test_the_chosen_frames_are_those_of_a_full_decode(arguments, suffix, is_short, monkeypatch):
    data = video_bytes(arguments, suffix)
    frames = all_frames(data)
    if is_short:
        monkeypatch.delattr(video, "_from_all_frames")
    for count in 1, 2, 3, 7, 12, 40, 50:
        expected = frames[np.linspace(0, 39, count).round().astype(int)]
        np.testing.assert_array_equal(clip(data, num_frames=count), expected, strict=True)
    np.testing.assert_array_equal(clip(data, num_frames=4, fps=5), frames[16:24:2])


def test_a_random_clip_starts_anywhere_and_a_short_video_repeats_its_end():
    data, starts = video_bytes(), set()
    frames = all_frames(data)
    for seed in range(30):
        found = clip(data, str(seed), num_frames=5, fps=5, crop="random")
        (start,) = np.flatnonzero((frames == found[0]).all(axis=(1, 2, 3)))
        np.testing.assert_array_equal(found, frames[start : start + 10 : 2])
        starts.add(start)
    assert min(starts) < 5 < 25 < max(starts)
    np.testing.assert_array_equal(clip(data, num_frames=6, fps=1), frames[[0, 10, 20, 30, 39, 39]])


def test_frames_are_resized_as_images_are():
    data = video_bytes()
    found = clip(data, num_frames=40, size=16)
    box = 8, 0, 40, 32
    expected = [PIL.Image.fromarray(f).resize((16, 16), 2, box) for f in all_frames(data)]
    assert np.abs(found.astype(int) - expected).max() <= 1


def test_a_phones_video_is_upright_as_in_torchcodec():
    data = video_bytes(rotation=90)
    expected = VideoDecoder(data, dimension_order="NHWC")[:1].numpy()
    assert expected.shape == (1, 48, 32, 3)
    assert np.abs(clip(data, num_frames=1).astype(int) - expected).mean() < 3


def test_bad_videos_raise(tmp_path):
    (tmp_path / "private.ts").write_bytes(video_bytes(H264, "ts"))
    playlist = (
        f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{tmp_path}/private.ts\n#EXT-X-ENDLIST"
    )
    for data in damaged(video_bytes()), video_bytes()[:900], b"", playlist.encode():
        with pytest.raises(ValueError):
            clip(data, num_frames=16)


@pytest.mark.parametrize(
    ("keywords", "blamed"),
    [
        *(({"num_frames": count}, "num_frames") for count in (0, 2.5, True, 10**6)),
        ({"size": 8}, "num_frames"),
        ({"fps": 8}, "num_frames"),
        ({"num_frames": 2, "fps": 0}, "fps"),
        ({"num_frames": 2, "flip": True}, "need a size"),
        ({"num_frames": 2, "crop": "random"}, "need a size"),
    ],
)
def test_bad_keywords_are_refused(keywords, blamed):
    with pytest.raises(ValueError, match=blamed):
        webdataset_builder.Video(**keywords)
