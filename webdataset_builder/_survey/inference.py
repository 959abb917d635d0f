"""Finds a schema: from a split's first samples, or by widening it while a cache is built."""

import sys
import warnings
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import replace

import pyarrow as pa

from .._columns.table import Conversion
from .._columns.types import BYTES, Array, Media, Schema, Type, Undecoded, arrow_type, join_schemas
from .._errors import SchemaError, WebDatasetError
from .._index.shard import Shard
from .._options import DefaultCount
from .._order.epoch import Span
from .._reader.batch import settle
from .._reader.part import Part
from .._reader.reader import Reader
from .._reader.report import Report
from .._tar.members import BLOCK
from .._tar.samples import check_field_count
from .grouping import GroupingCheck

DEFAULT_BYTES = 16 << 20
FEWEST_SAMPLES = 5
MOST_LISTED = 20


def whole(shards: Sequence[Shard]) -> list[Span]:
    return [Span(number) for number in range(len(shards))]


def infer_schema(
    reader: Reader,
    splits: Sequence[Sequence[Shard]],
    visit: Callable[[Part], None] = lambda _: None,
) -> Schema:
    """Bad samples and damage are passed over here: they are reported when the data is read."""
    schema: Schema = {}
    fields: dict[str, None] = {}
    for shards in filter(None, splits):
        grouping = GroupingCheck(reader.selection)
        schema = _infer_split(reader, shards, schema, grouping, visit)
        fields |= grouping.fields
    selection = reader.selection
    if selection.alternatives is None:
        return schema
    if unseen := [name for name in selection.alternatives if name not in schema]:
        message = f"None of the first samples has a member for {unseen}. {fields_text(fields)}"
        warnings.warn(message, stacklevel=2)
    return {name: selection.suffix_type(name) for name in selection.entries or ()} | schema


def fields_text(fields: Collection[str]) -> str:
    rest = f" and {len(fields) - MOST_LISTED} more" if len(fields) > MOST_LISTED else ""
    return f"The fields are {list(fields)[:MOST_LISTED]}{rest}."


def _infer_split(
    reader: Reader,
    shards: Sequence[Shard],
    schema: Schema,
    grouping: GroupingCheck,
    visit: Callable[[Part], None],
) -> Schema:
    def open_types() -> Schema:
        """Columns that are not in the schema are typed without being copied into a table."""
        gathered = reader.selection.patterns
        return {name: t for name, t in schema.items() if _is_open(t, name in gathered)}

    reader = reader.typing()
    report = _FirstDamage(reader)
    parts = _first_parts(reader, shards, report, visit)
    with closing(reader.conversions(parts, open_types, type_unknown=True)) as conversions:
        for part, conversion in conversions:
            schema = _widened(schema, part, conversion)
            grouping.add(part)
    if report.damage and not schema and reader.options.on_error == "raise":
        raise report.damage
    # A count file vouches for the samples, even if each of them has only one member.
    if any(shard.count is None for shard in shards):
        grouping.check()
    return schema


def _is_open(type_: Type, is_gathered: bool) -> bool:
    type_ = type_[0] if is_gathered and isinstance(type_, list) else type_
    return not isinstance(type_, Media | Array) and type_ != BYTES


def _first_parts(
    reader: Reader, shards: Sequence[Shard], report: Report, visit: Callable[[Part], None]
) -> Generator[Part, None, None]:
    limit = reader.options.infer_samples
    most_samples = sys.maxsize if limit == "all" else limit
    most_bytes = DEFAULT_BYTES if isinstance(limit, DefaultCount) else sys.maxsize
    count = size = 0
    with closing(reader.parts(shards, whole(shards), report)) as parts:
        for part in parts:
            chunk = part.chunk
            ends = size + (chunk.size + BLOCK).cumsum()[chunk.samples.bounds[1:] - 1]
            by_size = max(int(ends.searchsorted(most_bytes)) + 1, FEWEST_SAMPLES - count)
            room = min(by_size, most_samples - count)
            visit(part)
            yield part.cut(0, min(room, len(ends)))
            if room <= len(ends):
                return
            count, size = count + len(ends), int(ends[-1])


class Widening:
    """Reads shards whole for a cache build, under a schema that may prove too narrow.

    From the first value that does not fit, it yields no more tables but reads on. `schema` then
    fits everything, so one more pass is enough however often the data drifts.
    """

    def __init__(self, reader: Reader, written: Schema, known: Schema) -> None:
        self._reader, self._written = reader, written
        self.schema = known

    def tables(self, shards: Sequence[Shard]) -> Generator[tuple[int, pa.Table], None, None]:
        reader = self._reader.requiring(self.schema)
        report = Report(replace(reader.options, on_unknown_field="ignore"))
        report.is_muted = has_drifted(self._written, self.schema)
        parts = reader.parts(shards, whole(shards), report)
        conversions = reader.conversions(parts, lambda: self.schema, type_unknown=True)
        with closing(conversions), closing(report):
            for part, conversion in conversions:
                if conversion.found and reader.selection.declared is None:
                    self.schema = _widened(self.schema, part, conversion)
                    report.is_muted = has_drifted(self._written, self.schema)
                if not report.is_muted:
                    yield from ((part.span, b.table) for b in settle(part, conversion, report))


def storage_of(schema: Schema) -> pa.Schema:
    return pa.schema({name: arrow_type(type_) for name, type_ in schema.items()})


def has_drifted(written: Schema, widest: Schema) -> bool:
    """Whether tables written under one schema have to be written again under the other.

    NULL and JSON are stored alike, but count as different here. Otherwise a column that widens
    from NULL to INT to JSON would seem to stop drifting, after tables had been left unwritten.
    """
    return bool(arrow_type(written, null=pa.null()) != arrow_type(widest, null=pa.null()))


def _widened(schema: Schema, part: Part, conversion: Conversion) -> Schema:
    for name, type_ in conversion.found.items():
        if isinstance(type_, Undecoded) and schema.get(name) != type_:
            warnings.warn(
                f"The column {name!r} holds bytes, not tensors, because of {type_.reason}. Pass "
                "decoders={'pt': 'bytes'} to accept that, 'txt' for text, or 'pth' to insist on "
                "tensors.",
                stacklevel=2,
            )
    schema = join_schemas(schema, conversion.found)
    try:
        check_field_count(len(schema))
    except SchemaError as error:
        raise error.in_shard(part.source.url) from None
    return schema


class _FirstDamage(Report):
    def __init__(self, reader: Reader) -> None:
        super().__init__(reader.options)
        self.is_muted = True
        self.damage: WebDatasetError | None = None

    def bad_shard(self, error: WebDatasetError, whole_samples: int) -> None:
        self.damage = self.damage or error
