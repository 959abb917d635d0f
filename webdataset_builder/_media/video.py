"""Clips of a fixed number of frames, through PyAV, which is imported only when one is read.

The plain way decodes every frame. The shorter one gives the same pixels, and decodes only the
frames that the chosen ones depend on.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from .._threads import check_stop
from .resample import resized_pixels
from .resize import Draw, Resize, is_positive, is_whole

MOST_FRAMES = 1 << 14
HIGHEST_FPS = 1 << 14
# The packets of these formats state when their frames are shown, even where that is out of order.
TIMED_FORMATS = ("mov", "matroska", "mpegts", "flv")
# FFmpeg tells a format by its content, and a playlist would make it open other files and URLs.
FORMATS = (*TIMED_FORMATS, "avi", "mpeg", "mpegvideo", "asf", "ogg", "gif", "h264", "hevc", "ivf")


@dataclass(frozen=True)
class Clip:
    """The keywords of `Video`, checked."""

    num_frames: int
    fps: float | None
    crop: str | None
    resize: Resize | None

    @staticmethod
    def of(
        num_frames: Any, fps: Any, size: Any, crop: Any, scale: Any, ratio: Any, flip: Any
    ) -> "Clip | None":
        is_only_in_time = size is None and fps is not None and crop == "random"
        resize = Resize.of(size, "center" if is_only_in_time else crop, scale, ratio, flip)
        if (num_frames, fps, resize) == (None, None, None):
            return None
        if not is_whole(num_frames, MOST_FRAMES):
            raise ValueError(
                f"num_frames must be a whole number from 1 to {MOST_FRAMES}, not {num_frames!r}"
            )
        if fps is not None and not is_positive(fps, HIGHEST_FPS):
            raise ValueError(f"fps must be above 0 and at most {HIGHEST_FPS}, not {fps!r}")
        return Clip(int(num_frames), fps and float(fps), crop, resize)

    @property
    def is_random(self) -> bool:
        return self.crop == "random" or bool(self.resize and self.resize.is_random)

    def choose(self, times: NDArray[np.float64], draw: Draw) -> list[int]:
        """The numbers of the clip's frames, given the second at which each frame is shown."""
        if not len(times):
            raise ValueError("it has no frames")
        if self.fps is None:
            numbers = np.linspace(0, len(times) - 1, self.num_frames).round()
        else:
            step = (times[-1] - times[0]) / max(1, len(times) - 1)
            spare = max(0, times[-1] + step - times[0] - self.num_frames / self.fps)
            # Starting on a frame and taking the nearest ones makes up for times that are rounded.
            first = times[np.abs(times - times[0] - draw.start(self.crop) * spare).argmin()]
            wanted = first + np.arange(self.num_frames) / self.fps
            numbers = np.searchsorted((times[:-1] + times[1:]) / 2, wanted)
        return list(map(int, numbers))


def read_clip(data: bytes, clip: Clip, draw: Draw, stream_index: int | None) -> NDArray[np.uint8]:
    """Frames, height, width and the three colours, upright."""
    with _opened(data, stream_index) as stream:
        pixels = _from_needed_packets(stream, clip, draw)
    return np.stack(pixels or _from_all_frames(data, clip, draw, stream_index))


def stated_duration(data: bytes) -> float | None:
    with _container(data) as container:
        return float(container.duration / 1e6) if container.duration else None


def frame_size(data: bytes) -> tuple[int, int]:
    """The upright width and height. PyAV tells how a video is turned only with a frame."""
    with _opened(data, None) as stream:
        frame = next(_frames(stream))
    is_sideways = round(frame.rotation / 90) % 2
    return (frame.height, frame.width) if is_sideways else (frame.width, frame.height)


def _from_all_frames(data: bytes, clip: Clip, draw: Draw, stream_index: int | None) -> list[Any]:
    with _opened(data, stream_index) as stream:
        times = np.array([frame.time for frame in _frames(stream)], float)
        if not (np.diff(times) > 0).all() or np.isnan(times).any():
            times = np.arange(len(times)) / float(stream.guessed_rate or 1)
    numbers = clip.choose(times, draw)
    with _opened(data, stream_index) as stream:
        converter, wanted = _Converter(clip, draw), set(numbers)
        found = {n: converter.pixels(f) for n, f in enumerate(_frames(stream)) if n in wanted}
    return [found[number] for number in numbers]


def _frames(stream: Any) -> Iterator[Any]:
    for frame in stream.container.decode(stream):
        check_stop()
        yield frame


def _from_needed_packets(stream: Any, clip: Clip, draw: Draw) -> list[Any] | None:
    """None unless each packet is one frame, and says when it is shown."""
    is_timed = stream.container.format.name.startswith(TIMED_FORMATS)
    if stream.codec_context.has_b_frames and not is_timed:
        return None
    packets = [packet for packet in stream.container.demux(stream) if packet.size]
    places = {p.pts: place for place, p in enumerate(packets) if not p.is_discard}
    is_regular = None not in places and len(places) == sum(not p.is_discard for p in packets)
    if not (places and is_regular and packets[0].is_keyframe and packets[0].pts <= min(places)):
        return None
    stamps = sorted(places)
    chosen = [stamps[n] for n in clip.choose(np.array(stamps) * float(stream.time_base), draw)]
    converter, wanted, decoder = _Converter(clip, draw), set(chosen), stream.codec_context
    found: dict[int, Any] = {}
    for run in _runs(packets, sorted(places[stamp] for stamp in wanted)):
        for packet in [*run, None]:  # None makes the decoder give up the frames that it holds.
            check_stop()
            is_wanted = packet is None or packet.pts in wanted
            decoder.skip_frame = "DEFAULT" if is_wanted else "NONREF"
            found |= {f.pts: converter.pixels(f) for f in decoder.decode(packet) if f.pts in wanted}
        decoder.flush_buffers()
    return [found[stamp] for stamp in chosen] if len(found) == len(wanted) else None


def _runs(packets: list[Any], wanted: list[int]) -> Iterator[list[Any]]:
    """The stretches of packets that lead from a key frame to the wanted ones."""
    spans: list[range] = []
    for place in wanted:
        start = place
        # A frame that is shown before its key frame depends on the key frame before that.
        while not (packets[start].is_keyframe and packets[start].pts <= packets[place].pts):
            start -= 1
        while spans and start <= spans[-1].stop:
            start = min(start, spans.pop().start)
        spans.append(range(start, place + 1))
    for span in spans:
        yield [p for p in packets[span.start : span.stop] if p.pts >= packets[span.start].pts]


class _Converter:
    """One serves all frames of a clip, since FFmpeg takes long to set up a conversion."""

    def __init__(self, clip: Clip, draw: Draw) -> None:
        self._resize, self._draw = clip.resize, draw
        self._reformatter = _av().video.reformatter.VideoReformatter()

    def pixels(self, frame: Any) -> Any:
        if frame.is_corrupt:
            raise ValueError("a frame is damaged")
        pixels = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        pixels = np.rot90(pixels, round(frame.rotation / 90))
        return resized_pixels(pixels, self._resize, self._draw).pixels if self._resize else pixels


@contextmanager
def _opened(data: bytes, stream_index: int | None) -> Iterator[Any]:
    with _container(data) as container:
        streams = container.streams
        stream = streams.best("video") if stream_index is None else streams[stream_index]
        if stream is None or stream.type != "video":
            raise ValueError("it has no video stream")
        stream.codec_context.thread_count = 1
        if PIL.Image.MAX_IMAGE_PIXELS:
            stream.codec_context.options = {"max_pixels": str(int(PIL.Image.MAX_IMAGE_PIXELS))}
        yield stream


def _container(data: bytes) -> Any:
    options = {"format_whitelist": ",".join(FORMATS)}
    if data.startswith(b"ftyp", 4):
        # FFmpeg decodes some frames to learn about a file, but an MP4's header tells it all.
        options["codec_whitelist"] = "none"
    return _av().open(io.BytesIO(data), container_options=options, metadata_errors="replace")


def _av() -> Any:
    try:
        import av
    except ImportError as error:
        raise ImportError("To read clips, install webdataset-builder[video]") from error
    return av
