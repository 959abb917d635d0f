"""`inspect`: what some shards hold, and how to load them."""

import os
from argparse import Namespace
from dataclasses import replace
from typing import Any

from .._columns.types import Schema, describe
from .._errors import public_url
from .._reader.inference import infer_schema
from .._reader.reader import Reader
from .._shards.shard import Shard
from .._storage.patterns import expand_braces
from .arguments import given_options
from .census import take_census
from .preview import draw_preview
from .problems import problem_facts
from .terminal import Result, counted, size_text, table


def run(arguments: Namespace, reader: Reader, shards: list[Shard]) -> Result:
    if arguments.card:
        reader = replace(reader, options=replace(reader.options, infer_samples="all"))
    schema = infer_schema(reader, [shards])
    if arguments.preview:
        draw_preview(reader, shards, schema, arguments.preview)
    return (_card if arguments.card else _summary)(arguments, reader, shards, schema)


def _card(arguments: Namespace, reader: Reader, shards: list[Shard], schema: Schema) -> Result:
    from .._hf.exports import card_yaml

    card = card_yaml(schema, reader.options)
    return Result({"card": card}, card.split("\n"))


def _summary(arguments: Namespace, reader: Reader, shards: list[Shard], schema: Schema) -> Result:
    census = take_census(reader, shards, schema)
    fields: dict[str, dict[str, Any]] = {
        name: {
            "type": describe(type_),
            "presence": census.present[name] / max(1, census.seen),
            "mean_size": census.sizes[name] / max(1, census.present[name]),
        }
        for name, type_ in schema.items()
    }
    call = _call(arguments, shards)
    facts = {
        "shards": len(shards),
        "size": census.size,
        "samples": census.samples,
        "is_estimate": census.is_estimate,
        "fields": fields,
        "call": "\n".join(call),
        "problems": list(map(problem_facts, census.problems)),
    }
    samples = counted(census.samples, "sample")
    rows = [
        (name, _percent(f["presence"]), size_text(f["mean_size"]), f["type"])
        for name, f in fields.items()
    ]
    lines = [
        f"{counted(len(shards), 'shard')}, {size_text(census.size)}, "
        + (f"about {samples} (an estimate)" if census.is_estimate else samples),
        "",
        *table([("field", "present", "mean size", "type"), *rows]),
        "",
        *call,
    ]
    if census.problems:
        lines += ["", *map(str, census.problems)]
    return Result(facts, lines, is_clean=not census.problems)


def _percent(share: float) -> str:
    """Never rounds to all, or to none."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(0.999, max(0.001, share)):.1%}"


def _call(arguments: Namespace, shards: list[Shard]) -> list[str]:
    patterns = list(map(public_url, arguments.shards))
    options = {"split": "train", "streaming": True, **given_options(arguments)}
    keywords = ", ".join(f"{name}={value!r}" for name, value in options.items())
    suffixes = sorted({os.path.splitext(public_url(shard.url))[1] for shard in shards})
    files = []
    for pattern in patterns:
        is_folder = os.path.isdir(pattern) or pattern.endswith("/")
        files += [os.path.join(pattern, f"**/*{s}") for s in suffixes] if is_folder else [pattern]
    data_files = repr(files[0] if len(files) == 1 else files)
    if any(expand_braces(pattern) != [pattern] for pattern in patterns):
        return [
            "import webdataset_builder",
            f"ds = webdataset_builder.load({data_files}, {keywords})",
        ]
    return [
        "import datasets, webdataset_builder",
        "webdataset_builder.register()",
        f"ds = datasets.load_dataset('webdataset', data_files={data_files}, {keywords})",
    ]
