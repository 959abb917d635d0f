"""Cropping and resizing as a user of Pillow writes it, for peers that have none of their own."""

import io
import math
import random

import numpy as np
import PIL.Image
import torch

from benchmarks.run import SIDE, Run


def pixels(run: Run, image: PIL.Image.Image | bytes) -> torch.Tensor:
    """Given bytes, it lets the JPEG decoder shrink the image as far as the box allows."""
    is_random = run.options["crop"] == "random"
    is_encoded = isinstance(image, bytes)
    image = PIL.Image.open(io.BytesIO(image)) if is_encoded else image
    width, height = image.size
    left, top, across, down = (_random_box if is_random else _centre_box)(width, height)
    if is_encoded:
        image.draft("RGB", (math.ceil(width * SIDE / across), math.ceil(height * SIDE / down)))
    x, y = image.width / width, image.height / height
    box = left * x, top * y, (left + across) * x, (top + down) * y
    image = image if image.mode == "RGB" else image.convert("RGB")
    image = image.resize((SIDE, SIDE), PIL.Image.Resampling.BILINEAR, box)
    if is_random and random.random() < 0.5:
        image = image.transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _centre_box(width: int, height: int) -> tuple[int, int, int, int]:
    side = min(width, height)
    return (width - side) // 2, (height - side) // 2, side, side


def _random_box(width: int, height: int) -> tuple[int, int, int, int]:
    for _ in range(10):
        area, aspect = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if across <= width and down <= height:
            return random.randint(0, width - across), random.randint(0, height - down), across, down
    return _centre_box(width, height)
