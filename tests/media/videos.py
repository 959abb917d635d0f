"""Tiny videos whose frames all differ."""

import io
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import av
import numpy as np

H264 = "-c:v libx264 -pix_fmt yuv420p -g 12 -bf 3"


@cache
def video_bytes(arguments=H264, suffix="mp4", seconds=4, rotation=0):
    """48 by 32 pixels, at 10 frames a second."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"a.{suffix}")
        source = f"-f lavfi -i testsrc2=size=48x32:rate=10:duration={seconds},hue=h=9*n"
        subprocess.run(f"ffmpeg -v error {source} {arguments} {path}".split(), check=True)
        data = path.read_bytes()
    if rotation:  # The track's matrix: a quarter turn clockwise, as a phone held upright writes it.
        at = data.index(b"tkhd") + 44
        matrix = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
        data = data[:at] + matrix + data[at + 36 :]
    return data


def all_frames(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def damaged(data):
    """Sound headers, and packets of which the later half is overwritten."""
    start = data.index(b"mdat")
    size = int.from_bytes(data[start - 4 : start])
    return data[: start + size // 2] + b"\xff" * (size // 3) + data[start + size // 2 + size // 3 :]
