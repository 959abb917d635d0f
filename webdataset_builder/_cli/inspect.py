"""`inspect`: what some shards hold, and how to load them."""

import fnmatch
import glob
import posixpath
import re
import string
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import groupby, islice
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import PIL.ImageOps
import pyarrow as pa

from .._columns.types import BYTES, INT, LABEL, STRING, Array, Media, Schema, Type, describe
from .._corpus import Corpus
from .._errors import public_url
from .._files.patterns import expand, folder_of, is_literal
from .._index.shard import Shard
from .._media.image import open_image
from .._media.jpeg import has_kernel
from .._reader.reader import Reader, whole_spans
from .._reader.report import Report
from .._storage.local import write_atomically
from .._storage.storage import Storage
from .._storage.volumes import volumes_of
from .._tar.keys import KEY
from .census import Census, combined, take_census
from .main import (
    Result,
    counted,
    given_options,
    printable,
    problem_facts,
    problem_lines,
    size_text,
    table,
)
from .verify import open_input

MOST_EXAMPLES, LONGEST_EXAMPLE, FEWEST_FOLDED = 3, 60, 3
LARGEST_SHOWN = 1 << 20
WITH_KERNEL = "JPEG kernel: in use"
WITHOUT_KERNEL = "JPEG kernel: none. For faster images on Linux, reinstall with gcc and libjpeg-dev"


def run(arguments: Namespace) -> Result:
    if arguments.card and (arguments.filters or arguments.join):
        raise ValueError(
            "A card describes the shards as they are, so --card takes no --filter or --join. "
            "Write the subset with `convert` first."
        )
    if arguments.card:
        arguments.infer_samples = "all"
    corpus = open_input(arguments)
    reader = corpus.load.survey(corpus.splits)
    schema = reader.plan.schema
    if arguments.preview:
        _draw_preview(reader, corpus.shards, schema, arguments.preview)
    by_split = {
        split: take_census(reader, shards, must_be_exact=arguments.card)
        for split, shards in corpus.splits.items()
    }
    if arguments.card:
        return _card(corpus, schema, by_split)
    return _summary(arguments, corpus, reader, by_split)


def _card(corpus: Corpus, schema: Schema, by_split: dict[str, Census]) -> Result:
    from .._hf.card import card_features, card_text

    for census in by_split.values():
        if census.problems:
            raise census.problems[0]
    folder = _place_of_card(corpus)
    storage = corpus.load.storage
    paths = {s: _patterns_for(shards, storage, f"{folder}/") for s, shards in corpus.splits.items()}
    amounts = {split: (census.samples, census.size) for split, census in by_split.items()}
    card = card_text(paths, corpus.load.options, card_features(schema), amounts).rstrip()
    return Result({"card": card}, card.split("\n"))


def _place_of_card(corpus: Corpus) -> str:
    """The dataset's folder, or else the innermost one that holds all the shards."""
    urls = [public_url(shard.url) for shard in corpus.shards]
    if corpus.home:  # Taken from a shard's URL, which on the Hub also names a commit.
        return "/".join(urls[0].split("/")[: corpus.home.folder.count("/") + 1])
    folder = posixpath.dirname(urls[0])
    while "/" in folder.rstrip("/") and not all(url.startswith(f"{folder}/") for url in urls):
        folder = posixpath.dirname(folder)
    return folder.rstrip("/")


def _summary(
    arguments: Namespace, corpus: Corpus, reader: Reader, by_split: dict[str, Census]
) -> Result:
    total = combined(by_split.values())
    fields = _field_facts(reader.plan.schema, total)
    examples = _find_examples(reader, corpus.shards)
    call = _call_lines(arguments, corpus)
    facts = {
        **_counts(total),
        "splits": {split: _counts(census) for split, census in by_split.items()},
        "fields": fields,
        "examples": examples,
        "call": "\n".join(call),
        "jpeg_kernel": has_kernel(),
        "problems": problem_facts(total.problems, arguments),
    }
    lines = [", ".join(_amounts(total)), ""]
    if list(by_split) != ["train"]:
        lines += [*table([(split, *_amounts(census)) for split, census in by_split.items()]), ""]
    lines += [*_field_lines(fields, examples), ""]
    if any("image" in field["type"] for field in fields.values()):
        lines += [WITH_KERNEL if has_kernel() else WITHOUT_KERNEL, ""]
    lines += call
    if total.problems:
        lines += ["", *problem_lines(total.problems, arguments)]
    return Result(facts, lines, is_clean=not total.problems)


def _counts(census: Census) -> dict[str, int]:
    return {name: getattr(census, name) for name in ("shards", "size", "samples", "is_estimate")}


def _amounts(census: Census) -> list[str]:
    samples = counted(census.samples, "sample")
    samples = f"about {samples} (an estimate)" if census.is_estimate else samples
    return [counted(census.shards, "shard"), size_text(census.size), samples]


# The table of fields


def _field_facts(schema: Schema, census: Census) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "type": describe(type_),
            "presence": census.present[name] / max(1, census.seen),
            "mean_size": census.sizes[name] / max(1, census.present[name]),
        }
        for name, type_ in schema.items()
    }


def _find_examples(reader: Reader, shards: Sequence[Shard]) -> dict[str, list[str]]:
    """The first values of each column, and the first keys, as short text."""
    report, schema = Report(is_muted=True), reader.plan.schema
    reader = replace(reader, stops_early=True)
    with closing(reader.batches(shards, whole_spans(shards), report)) as batches:
        rows = next((batch.table for batch in batches if len(batch.table)), None)
    if rows is None:
        return {}
    firsts = {name: rows[name].drop_null()[:MOST_EXAMPLES] for name in (KEY, *schema)}
    return {
        name: [_shown(values[n : n + 1], schema.get(name, STRING)) for n in range(len(values))]
        for name, values in firsts.items()
    }


def _field_lines(fields: Mapping[str, Any], examples: Mapping[str, list[str]]) -> list[str]:
    """Fields that differ only in their numbers, such as a video's frames, share a line."""
    families: dict[tuple[str, str], list[str]] = {}
    for name, facts in fields.items():
        families.setdefault((re.sub(r"\d+(?=.*\.)", "*", name), facts["type"]), []).append(name)
    rows = [("field", "present", "mean size", "type")]
    values = [(KEY, examples.get(KEY, []))]
    for (pattern, type_), names in families.items():
        is_folded = len(names) >= FEWEST_FOLDED
        for line in [names] if is_folded else [[name] for name in names]:
            label = pattern if is_folded else line[0]
            presence = max(fields[name]["presence"] for name in line)
            size = sum(fields[name]["mean_size"] for name in line) / len(line)
            count = f" ({len(line):,} fields)" if is_folded else ""
            rows.append((label + count, _percent(presence), size_text(size), type_))
            values.append((label, examples.get(line[0], [])))
    shown = [(label, ", ".join(texts)) for label, texts in values if texts]
    return table(rows) + (["", *table([("field", "examples"), *shown])] if shown else [])


def _shown(cell: pa.ChunkedArray, type_: Type) -> str:
    if isinstance(type_, Media):
        text = str(cell[0]["path"].as_py())
    elif isinstance(type_, list) and isinstance(type_[0], Media):
        text = f"<{counted(len(cell[0]), 'file')}>"
    elif type_ == BYTES or cell.nbytes > LARGEST_SHOWN:
        text = f"<{size_text(len(cell[0].as_buffer()) if type_ == BYTES else cell.nbytes)}>"
    elif isinstance(type_, Array):
        value, shape = cell[0], []
        while isinstance(value, pa.ListScalar):
            shape.append(len(value))
            value = value[0] if len(value) else None
        text = f"<shape {tuple(shape)}>"
    else:
        text = repr(cell[0].as_py())
    return text if len(text) <= LONGEST_EXAMPLE else f"{text[: LONGEST_EXAMPLE - 3]}..."


def _percent(share: float) -> str:
    """Never rounds to all, or to none."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(0.999, max(0.001, share)):.1%}"


# The call that loads the shards


def _call_lines(arguments: Namespace, corpus: Corpus) -> list[str]:
    split = "train" if "train" in corpus.splits else next(iter(corpus.splits))
    options = {"split": split, "streaming": True, **given_options(arguments)}
    if arguments.join:
        options["join"] = public_url(arguments.join)
    if corpus.home and corpus.home.address:
        address = dict(corpus.home.address)
        return _load_dataset(address.pop("path"), address | options)
    patterns = list(map(public_url, arguments.shards))
    files: Any = _single(patterns)
    if corpus.home or any(map(folder_of, patterns)):
        storage = corpus.load.storage
        files = {s: _single(_patterns_for(shards, storage)) for s, shards in corpus.splits.items()}
    elif any(expand(pattern) != [pattern] for pattern in patterns):
        # `load` looks up long lists of URLs in parallel.
        call = f"ds = webdataset_builder.load({files!r}, {_keywords(options)})"
        return ["import webdataset_builder", call]
    return _load_dataset("webdataset", {"data_files": files, **options})


def _patterns_for(shards: Sequence[Shard], storage: Storage, base: str = "") -> list[str]:
    """A glob for each folder where one names just these shards, in order. Relative to `base`."""
    files = [public_url(url) for shard in shards for url in volumes_of(shard.url) or [shard.url]]
    patterns = []
    for folder, run in groupby(files, posixpath.dirname):
        names = list(map(posixpath.basename, run))
        start = _common_start(names).rstrip(string.digits)
        end = _common_start([name[::-1] for name in names])[::-1].lstrip(string.digits)
        pattern = f"{glob.escape(start)}*{glob.escape(end)}"
        matched = sorted(fnmatch.filter(storage.names_in(folder) or (), pattern))
        place = f"{folder}/".removeprefix(base)
        if len(names) > 1 and matched == names:
            patterns.append(glob.escape(place) + pattern)
        else:
            paths = [place + name for name in names]
            patterns += [path if is_literal(path) else glob.escape(path) for path in paths]
    return patterns


def _common_start(names: list[str]) -> str:
    return commonprefix(names)  # noqa: RUF071  These are names, and not paths.


def _load_dataset(path: str, keywords: dict[str, Any]) -> list[str]:
    return [
        "import datasets, webdataset_builder",
        "webdataset_builder.register()",
        f"ds = datasets.load_dataset({path!r}, {_keywords(keywords)})",
    ]


def _keywords(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _single(patterns: list[str]) -> str | list[str]:
    return patterns[0] if len(patterns) == 1 else patterns


# A contact sheet of the first images, with their keys and captions

COLUMNS, ROWS = 6, 4
SIDE, MARGIN, LINE, CAPTION_LINES = 200, 10, 15, 3
CAPTION_KEYS = ("caption", "text", "prompt", "title", "label")


def _draw_preview(reader: Reader, shards: list[Shard], schema: Schema, path: Path) -> None:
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
