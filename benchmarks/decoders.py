"""Sound and video as a careful user decodes them, for peers that make no batches of their own."""

import io

import soundfile
import soxr
import torch
from torchcodec.decoders import VideoDecoder

from benchmarks.run import CLIP_FRAMES, SIDE, SPEECH_RATE, SPEECH_SAMPLES


def speech(data: bytes) -> torch.Tensor:
    samples, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    return padded(torch.from_numpy(soxr.resample(samples, rate, SPEECH_RATE))[None])


def padded(samples: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(samples, (0, SPEECH_SAMPLES - samples.shape[1]))


def clip(data: bytes) -> torch.Tensor:
    """torch resizes bytes faster than torchcodec's own transforms do."""
    video = VideoDecoder(data, seek_mode="approximate", num_ffmpeg_threads=1)
    frames = video.get_frames_at(torch.linspace(0, len(video) - 1, CLIP_FRAMES).round().long()).data
    height, width = frames.shape[2:]
    side = min(height, width)
    frames = frames.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
    return torch.nn.functional.interpolate(frames, (SIDE, SIDE), mode="bilinear", antialias=True)
