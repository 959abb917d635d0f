"""Endless seeded samples, most of them synthetic. Sizes and layouts follow public datasets."""

import io
import json
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import av
import numpy as np
import soundfile
from PIL import Image, ImageDraw

from benchmarks.run import CLIP_SIZE

Sample = dict[str, bytes]

WORDS = (
    "a", "the", "red", "small", "dog", "on", "with", "old", "café",
    "near", "river", "two", "people", "猫", "street", "photo", "of", "at", "night",
)  # fmt: skip
# The photographs that come with these packages.
PHOTO_FOLDERS = {"scikit-image": "skimage/data", "scikit-learn": "sklearn/datasets/images"}
REAL_PHOTOS = (
    "astronaut.png", "camera.png", "chelsea.png", "china.jpg", "coffee.png", "flower.jpg",
    "ihc.png", "motorcycle_left.png", "rocket.jpg",
)  # fmt: skip
REAL_LARGE_PHOTOS = "hubble_deep_field.jpg", "retina.jpg"


def caption(rng: np.random.Generator, words: int) -> str:
    return " ".join(WORDS[i] for i in rng.integers(len(WORDS), size=words))


def photo(rng: np.random.Generator, side: int = 256) -> bytes:
    """A JPEG with a photograph's 1/f spectrum, so it compresses and decodes like one."""
    freq = np.hypot(*np.meshgrid(np.fft.rfftfreq(side), np.fft.fftfreq(side))) + 1 / side
    spectrum = np.fft.rfft2(rng.normal(size=(3, side, side))) / freq**1.25
    planes = np.fft.irfft2(spectrum)
    planes = planes[0] + 0.3 * planes
    pixels = np.clip(128 + 55 * planes / planes.std(), 0, 255).astype(np.uint8)
    out = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).save(out, "JPEG", quality=95)
    return out.getvalue()


def text(rng: np.random.Generator) -> Iterator[Sample]:
    """Tiny members: the cost is headers and JSON."""
    while True:
        meta = {"lang": "en", "score": float(rng.random()), "tags": caption(rng, 3).split()}
        yield {
            "cls": b"%d" % rng.integers(1000),
            "json": json.dumps(meta).encode(),
            "txt": caption(rng, int(rng.integers(10, 80))).encode(),
        }


def images(rng: np.random.Generator) -> Iterator[Sample]:
    """Image, caption and metadata, as img2dataset lays them out."""
    photos = [photo(rng) for _ in range(128)]
    while True:
        words = caption(rng, int(rng.integers(5, 25)))
        meta = {
            "caption": words,
            "url": f"https://example.org/{rng.integers(10**9)}.jpg",
            "status": "success",
            "error_message": None,
            "width": 256,
            "height": 256,
            "similarity": float(rng.random()),
            "sha256": rng.bytes(32).hex(),
        }
        yield {
            "jpg": photos[rng.integers(len(photos))],
            "json": json.dumps(meta, indent=4).encode(),
            "txt": words.encode(),
        }


def scene(rng: np.random.Generator, size: tuple[int, int], grain: float) -> bytes:
    """A JPEG with gradients, sharp outlines, and texture from fine to coarse."""
    width, height = size

    def texture(cell: int, deviation: float) -> np.ndarray:
        cells = rng.normal(0, deviation, (height // cell + 2, width // cell + 2))
        return np.asarray(Image.fromarray(cells.astype(np.float32)).resize(size, Image.BICUBIC))

    canvas = Image.fromarray(rng.integers(30, 225, (4, 5, 3), np.uint8)).resize(
        size, Image.BILINEAR
    )
    pen = ImageDraw.Draw(canvas)
    for _ in range(12):
        left, top, across, down = map(rng.integers, (width, height, width // 3, height // 3))
        colour = tuple(rng.integers(30, 225, 3).tolist())
        pen.ellipse((left, top, left + across, top + down), colour)
    light = rng.normal(0, 13, (height, width)) + sum(map(texture, (2, 5, 16), (11, 10, 10)))
    detail = np.dstack([light + texture(3, 5) for _ in "RGB"])
    out = io.BytesIO()
    pixels = np.clip(np.asarray(canvas) + grain * detail, 0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(out, "JPEG", quality=90)
    return out.getvalue()


def scenes(
    rng: np.random.Generator, typical: tuple[int, int], distinct: int, grain: float
) -> Iterator[Sample]:
    """Labelled scenes whose sides vary by a fifth. Every fourth is a portrait."""
    files = []
    for number in range(distinct):
        width, height = (int(side * rng.uniform(0.8, 1.2)) for side in typical)
        files.append(scene(rng, (height, width) if number % 4 == 3 else (width, height), grain))
    return labelled(rng, files)


def labelled(rng: np.random.Generator, files: list[bytes]) -> Iterator[Sample]:
    while True:
        yield {"cls": b"%d" % rng.integers(1000), "jpg": files[rng.integers(len(files))]}


def photos(rng: np.random.Generator) -> Iterator[Sample]:
    """Of the size of ImageNet's."""
    return scenes(rng, (500, 375), distinct=128, grain=1)


def large(rng: np.random.Generator) -> Iterator[Sample]:
    """Three megapixels each."""
    return scenes(rng, (2048, 1536), distinct=12, grain=0.55)


def real(rng: np.random.Generator) -> Iterator[Sample]:
    """Photographs from 451 x 300 to 741 x 500."""
    return labelled(rng, list(map(real_photo, REAL_PHOTOS)))


def real_large(rng: np.random.Generator) -> Iterator[Sample]:
    """Photographs of one and two megapixels."""
    return labelled(rng, list(map(real_photo, REAL_LARGE_PHOTOS)))


def real_photo(name: str) -> bytes:
    """A JPEG as it is, or a PNG as a JPEG."""
    folders = (metadata.distribution(p).locate_file(f) for p, f in PHOTO_FOLDERS.items())
    path = next(path for folder in folders if (path := Path(folder, name)).exists())
    if path.suffix == ".jpg":
        return path.read_bytes()
    Image.open(path).save(out := io.BytesIO(), "JPEG", quality=90)
    return out.getvalue()


def arrays(rng: np.random.Generator) -> Iterator[Sample]:
    """Precomputed diffusion latents."""
    while True:
        out = io.BytesIO()
        np.save(out, rng.normal(size=(4, 64, 64)).astype(np.float32))
        yield {"cls": b"%d" % rng.integers(1000), "latent.npy": out.getvalue()}


def audio(rng: np.random.Generator, rate: int = 16_000) -> Iterator[Sample]:
    """Two to eight seconds of sound with a transcript."""
    clips = []
    for _ in range(32):
        t = np.arange(rng.integers(2 * rate, 8 * rate)) / rate
        wave = 0.3 * np.sin(2 * np.pi * rng.uniform(90, 300) * t) + 0.01 * rng.normal(size=t.size)
        out = io.BytesIO()
        soundfile.write(out, wave, rate, format="FLAC")
        clips.append(out.getvalue())
    while True:
        meta = {"text": caption(rng, 15), "speaker": int(rng.integers(500))}
        yield {"flac": clips[rng.integers(len(clips))], "json": json.dumps(meta).encode()}


def speech(rng: np.random.Generator) -> Iterator[Sample]:
    """At the rate of LibriTTS and Emilia, so that it has to be resampled for recognition."""
    return audio(rng, 24_000)


def videos(rng: np.random.Generator) -> Iterator[Sample]:
    """Four to eight seconds of H.264, 640 x 360 at 30 frames a second, that pan across a scene."""
    files = []
    for _ in range(6):
        backdrop = np.asarray(Image.open(io.BytesIO(scene(rng, (1280, 720), 0.55))))
        with av.open(out := io.BytesIO(), "w", "mp4") as container:
            stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
            stream.width, stream.height = 640, 360
            for n in range(rng.integers(120, 240)):
                pixels = backdrop[n : n + 360, 2 * n : 2 * n + 640].copy()
                pixels[100:260, n : n + 160] = backdrop[:160, 3 * n : 3 * n + 160]
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            container.mux(stream.encode(None))
        files.append(out.getvalue())
    while True:
        yield {"cls": b"%d" % rng.integers(400), "mp4": files[rng.integers(len(files))]}


def clips(rng: np.random.Generator) -> Iterator[Sample]:
    """Metadata beside 2 MB that stand for a video. They are noise: no job decodes them."""
    while True:
        meta = {"caption": caption(rng, 15), "seconds": float(rng.uniform(2, 10))}
        yield {"json": json.dumps(meta).encode(), "mp4": rng.bytes(2_000_000)}


def scored_clips(rng: np.random.Generator) -> Iterator[Sample]:
    while True:
        meta = {"similarity": float(rng.random())}
        yield {"json": json.dumps(meta).encode(), "mp4": rng.bytes(CLIP_SIZE)}


def captions(rng: np.random.Generator) -> Iterator[Sample]:
    while True:
        yield {"txt": caption(rng, 10).encode()}
