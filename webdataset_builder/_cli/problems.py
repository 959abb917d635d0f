"""Reads a shard as a cache build would, and collects its problems instead of raising the first."""

from argparse import Namespace
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

from .._columns.table import Conversion
from .._columns.types import Schema
from .._errors import WebDatasetError
from .._index.shard import Shard
from .._order.epoch import Span
from .._reader.part import Part
from .._reader.reader import Reader
from .._reader.report import Report
from .._survey.grouping import GroupingCheck
from .._survey.inference import fields_text
from .arguments import in_flags


class Findings(Report):
    def __init__(self) -> None:
        super().__init__()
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
    findings = Findings()
    spans = [Span(0, 0, None if reader.plan.judge else shard.count)]
    try:
        if reader.indexes.from_sidecar(shard):  # A load may do without it, but here it is checked.
            shard = replace(shard, is_sidecar_optional=False)
        conversions = reader.widening(reader.parts([shard], spans, findings))
        with closing(findings), closing(conversions):
            for part, conversion, schema in conversions:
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
    found = {column for field in fields for column in reader.plan.selection.columns_of(field)}
    if unseen := [name for name in reader.plan.selection.feeds or () if name not in found]:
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
