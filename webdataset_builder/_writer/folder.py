"""Splits of rows to a folder of shards, indexes and counts."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._columns.types import Schema
from .column import Column
from .draft import Draft
from .rows import RowWriter
from .shards import write_counts, write_shards
from .shuffle import shuffled
from .values import ReadFile


class Split(NamedTuple):
    rows: Iterable[Mapping[str, Any]]
    declared: Schema
    """The types that are known before any row is read."""
    read_file: ReadFile
    """Gives the bytes of media that have only a path."""


class Written(NamedTuple):
    columns: dict[str, Column]
    """By field."""
    counts: dict[str, int]
    """Samples, by split."""
    sizes: dict[str, int]
    """Bytes of headers and members, by split."""


def check_split_names(names: Iterable[str]) -> None:
    for name in names:
        if not re.fullmatch(r"\w+(\.\w+)*", name) or name.lower() == "all":
            raise ValueError(
                f"{name!r} cannot name a split. Use letters, digits and '_', and not 'all'."
            )


def write_splits(
    splits: Mapping[str, Split],
    draft: Draft,
    shard_size: int,
    seed: int | None,
) -> Written:
    """Each split becomes `<split>-000000.tar` and so on. A seed shuffles its samples."""
    check_split_names(splits)
    writer = RowWriter(draft.scratch)
    counts = {}
    for name, split in splits.items():
        counts[name] = writer.add(name, *split)
        if not counts[name]:
            raise ValueError(
                f"The split {name!r} has no rows, and `datasets` would not load it. Leave it out."
            )
    columns = writer.finish()
    sizes = {name: writer.size(name) for name in splits}
    shards: dict[str, int] = {}
    for name in splits:
        contents = writer.contents(name)
        if seed is not None:
            contents = shuffled(contents, seed, draft.scratch)
        shards |= write_shards(contents, sizes[name], shard_size, draft.folder, name)
    write_counts(draft.folder, shards)
    return Written(columns, counts, sizes)
