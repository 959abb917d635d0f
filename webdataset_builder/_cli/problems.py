"""Reads a shard as a cache build would, and collects its problems instead of raising the first."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from .._columns.table import Conversion
from .._columns.types import Schema, join_schemas
from .._errors import WebDatasetError
from .._order.plan import Span
from .._reader.inference import has_drifted
from .._reader.part import Part
from .._reader.reader import Reader
from .._reader.report import Report
from .._shards.shard import Shard


class Findings(Report):
    def __init__(self, reader: Reader) -> None:
        super().__init__(reader.options)
        self.problems: list[WebDatasetError] = []
        self.samples = 0
        self.columns: set[str] = set()

    def bad_shard(self, error: WebDatasetError, whole_samples: int) -> None:
        self.problems.append(error)


def check(
    reader: Reader, shard: Shard, visit: Callable[[Part, Conversion, Schema], None]
) -> Findings:
    """`visit` sees each part, and may add to the problems of its conversion."""
    findings = Findings(reader)
    alternatives = reader.selection.alternatives or {}
    schema = {name: reader.selection.codec(fields[0]).type for name, fields in alternatives.items()}
    reader = reader.requiring(schema)
    spans = [Span(0, 0, None if reader.selection.required else shard.count)]
    try:
        with (
            closing(findings),
            closing(reader.parts([shard], spans, findings)) as parts,
        ):
            for part in parts:
                conversion = reader.convert(part, schema, type_unknown=True)
                narrow, schema = schema, join_schemas(schema, conversion.found)
                if has_drifted(narrow, schema):
                    conversion = reader.convert(part, schema)
                visit(part, conversion, schema)
                fields = part.chunk.samples.fields
                findings.columns.update(*map(reader.selection.columns_of, fields))
                findings.samples += len(part)
                for _, error in sorted(conversion.problems.items()):
                    findings.problems.append(error.in_shard(shard.url))
    except WebDatasetError as error:
        findings.problems.append(error)
    return findings


def require_columns(reader: Reader, found: set[str]) -> None:
    if unseen := [name for name in reader.selection.alternatives or () if name not in found]:
        raise ValueError(f"No sample has a member for {unseen}. Check --columns.")


def problem_facts(error: WebDatasetError) -> dict[str, Any]:
    place = {name: getattr(error, name) for name in ("shard", "key", "member", "offset")}
    return {**place, "cause": error.cause, "remedy": error.remedy}
