"""A contact sheet of the first images, with their keys and captions."""

import textwrap
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import PIL.ImageOps

from .._columns.types import INT, LABEL, STRING, Media, Schema
from .._index.shard import Shard
from .._media.image import open_image
from .._reader.reader import Reader, whole_spans
from .._reader.report import Report
from .._storage.local import write_atomically
from .._tar.keys import KEY
from .terminal import printable

COLUMNS, ROWS = 6, 4
SIDE, MARGIN, LINE, CAPTION_LINES = 200, 10, 15, 3
CAPTION_KEYS = ("caption", "text", "prompt", "title", "label")


def draw_preview(reader: Reader, shards: list[Shard], schema: Schema, path: Path) -> None:
    image_format = PIL.Image.registered_extensions().get(path.suffix.lower())
    if image_format not in PIL.Image.SAVE:
        raise ValueError(f"--preview needs the name of an image, such as sheet.png, not {path}")
    if Media("image") not in schema.values():
        raise ValueError("--preview needs images, and the first samples have none")
    with closing(Report("skip", reader.plan.on_unknown_field)) as report:
        cells = list(islice(_cells(reader, shards, schema, report), COLUMNS * ROWS))
    width, height = SIDE + MARGIN, SIDE + MARGIN + LINE * (CAPTION_LINES + 1) + 4
    size = min(COLUMNS, len(cells)) * width + MARGIN, -(-len(cells) // COLUMNS) * height + MARGIN
    sheet = PIL.Image.new("RGB", size, "white")
    draw, font = PIL.ImageDraw.Draw(sheet), _font()
    for number, (data, key, caption) in enumerate(cells):
        left, top = MARGIN + number % COLUMNS * width, MARGIN + number // COLUMNS * height
        sheet.paste(_thumbnail(data), (left, top))
        draw.text((left, top + SIDE + 3), printable(key)[-24:], "gray", font)
        lines = textwrap.wrap(printable(" ".join(caption[:500].split())), 29)
        for row, line in enumerate(lines[:CAPTION_LINES], 1):
            draw.text((left, top + SIDE + 3 + row * LINE), line, "black", font)
    with write_atomically(path) as file:
        sheet.save(file, image_format)


def _cells(
    reader: Reader, shards: list[Shard], schema: Schema, report: Report
) -> Iterator[tuple[bytes, str, str]]:
    images = [name for name, type_ in schema.items() if type_ == Media("image")]
    for batch in reader.batches(shards, whole_spans(shards), report):
        for number in range(len(batch.table)):
            [row] = batch.table.slice(number, 1).to_pylist()
            if image := next(filter(None, map(row.get, images)), None):
                yield image["bytes"], row[KEY], _caption(row, schema)


def _caption(row: dict[str, Any], schema: Schema) -> str:
    texts = [row[name] for name in schema if schema[name] == STRING]
    objects = [row[name] or {} for name in schema if isinstance(schema[name], dict)]
    texts += [content.get(key) for key in CAPTION_KEYS for content in objects]
    labels = [name for name in schema if schema[name] in (INT, LABEL) and row[name] is not None]
    texts += [f"{name}: {row[name]}" for name in labels]
    return next((str(text) for text in texts if text is not None), "")


def _font() -> Any:
    """Pillow's own font has only ASCII."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        with suppress(OSError):
            return PIL.ImageFont.truetype(name, 12)
    return PIL.ImageFont.load_default(12)


def _thumbnail(data: bytes) -> PIL.Image.Image:
    try:
        image = open_image(data, None)
    except Exception:  # Decoders raise all manner of errors for corrupt input.
        tile = PIL.Image.new("RGB", (SIDE, SIDE), "mistyrose")
        PIL.ImageDraw.Draw(tile).text(
            (SIDE / 2, SIDE / 2), "cannot be decoded", "darkred", anchor="mm"
        )
        return tile
    if image.mode.startswith(("I", "F")):  # Converting would clip all but the lowest 8 bits.
        levels = np.nan_to_num(np.asarray(image, np.float64))
        image = PIL.Image.fromarray(np.uint8(255 * (levels - levels.min()) / (np.ptp(levels) or 1)))
    is_small = max(image.size) < SIDE // 2
    method = PIL.Image.Resampling.NEAREST if is_small else PIL.Image.Resampling.LANCZOS
    return PIL.ImageOps.pad(image.convert("RGB"), (SIDE, SIDE), method, color="whitesmoke")
