"""Reads a shard as a cache build would, and collects its problems instead of raising the first."""

from argparse import Namespace
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from typing import Any

from .._columns.table import Conversion
from .._columns.types import Schema, join_schemas
from .._errors import WebDatasetError
from .._index.shard import Shard
from .._order.epoch import Span
from .._reader.part import Part
from .._reader.reader import Reader
from .._reader.report import Report
from .._survey.grouping import GroupingCheck
from .._survey.inference import fields_text, has_drifted
from .arguments import in_flags


class Findings(Report):
    def __init__(self, reader: Reader) -> None:
        super().__init__(reader.options)
        self.problems: list[WebDatasetError] = []
        self.samples = 0
        self.fields: set[str] = set()

    def bad_shard(self, error: WebDatasetError, whole_samples: int) -> None:
        self.problems.append(error)


def check(
    reader: Reader,
    shard: Shard,
    visit: Callable[[Part, Conversion, Schema], None],
    grouping: GroupingCheck | None = None,
) -> Findings:
    """`visit` sees each part, and may add to the problems of its conversion."""
    findings = Findings(reader)
    schema = {name: reader.selection.suffix_type(name) for name in reader.selection.entries or ()}
    reader = reader.requiring(schema)
    spans = [Span(0, 0, None if reader.drops_samples else shard.count)]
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
                if grouping:
                    grouping.add(part)
                findings.fields.update(part.chunk.samples.fields)
                findings.samples += len(part)
                for _, error in sorted(conversion.problems.items()):
                    findings.problems.append(error.in_shard(shard.url))
    except WebDatasetError as error:
        findings.problems.append(error)
    return findings


def require_columns(reader: Reader, fields: Collection[str]) -> None:
    found = {column for field in fields for column in reader.selection.columns_of(field)}
    if unseen := [name for name in reader.selection.alternatives or () if name not in found]:
        listed = fields_text(sorted(fields))
        raise ValueError(f"No sample has a member for {unseen}. {listed} Check --columns.")


def problem_lines(problems: Iterable[WebDatasetError], arguments: Namespace) -> list[str]:
    return [in_flags(str(problem), arguments) for problem in problems]


def problem_facts(
    problems: Iterable[WebDatasetError], arguments: Namespace
) -> list[dict[str, Any]]:
    names = "shard", "key", "member", "offset", "cause"
    return [
        {name: getattr(problem, name) for name in names}
        | {"remedy": in_flags(problem.remedy, arguments)}
        for problem in problems
    ]
