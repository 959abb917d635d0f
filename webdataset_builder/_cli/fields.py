"""The table of fields that `inspect` prints, with example values."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import pyarrow as pa

from .._columns.types import BYTES, STRING, Array, Media, Schema, Type, describe
from .._index.shard import Shard
from .._reader.reader import Reader, whole_spans
from .._reader.report import Report
from .._tar.keys import KEY
from .census import Census
from .terminal import counted, size_text, table

MOST_EXAMPLES, LONGEST_EXAMPLE, FEWEST_FOLDED = 3, 60, 3
LARGEST_SHOWN = 1 << 20


def field_facts(schema: Schema, census: Census) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "type": describe(type_),
            "presence": census.present[name] / max(1, census.seen),
            "mean_size": census.sizes[name] / max(1, census.present[name]),
        }
        for name, type_ in schema.items()
    }


def find_examples(reader: Reader, shards: Sequence[Shard]) -> dict[str, list[str]]:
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


def field_lines(fields: Mapping[str, Any], examples: Mapping[str, list[str]]) -> list[str]:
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
