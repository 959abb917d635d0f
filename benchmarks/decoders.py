"""Sound and video as a careful user decodes them, for peers that make no batches of their own."""

import io

import soundfile
import soxr
import torch
from torchcodec import decoders, transforms

from benchmarks.run import CLIP_FRAMES, SIDE, SPEECH_RATE, SPEECH_SAMPLES


def speech(data: bytes) -> torch.Tensor:
    samples, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    return padded(torch.from_numpy(soxr.resample(samples, rate, SPEECH_RATE))[None])


def padded(samples: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(samples, (0, SPEECH_SAMPLES - samples.shape[1]))


def clip(data: bytes) -> torch.Tensor:
    """torchcodec neither scans the file, nor converts more of a frame than is kept."""
    options = {"seek_mode": "approximate", "num_ffmpeg_threads": 1}
    metadata = decoders.VideoDecoder(data, **options).metadata
    side = min(metadata.height, metadata.width)
    steps = [transforms.CenterCrop((side, side)), transforms.Resize((SIDE, SIDE))]
    numbers = torch.linspace(0, metadata.num_frames - 1, CLIP_FRAMES).round().long()
    return decoders.VideoDecoder(data, transforms=steps, **options).get_frames_at(numbers).data
