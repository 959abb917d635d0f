"""Reads a side file: Parquet, a tar, JSON Lines, a JSON array, CSV or TSV.

Text is read a piece at a time, so that it takes little more memory than its table.
"""

import codecs
import csv
import json
import re
import warnings
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .._columns.bulk import json_column
from .._columns.chunk import PROBED_MEMBERS
from .._columns.codecs import Codecs
from .._columns.encode import encode
from .._columns.side import Side, in_large_chunks, key_choices, key_column
from .._columns.types import NULL, Schema, Type, join, type_of
from .._errors import ShardError, public_url
from .._files.patterns import base_name
from .._storage.source import RangeFile, Source
from .._storage.tar_stream import TarStream
from .._tar.header import checked_size
from .._tar.keys import KEY, URL
from .._tar.members import BLOCK

REPAIR = "Write the side file again, as Parquet, a tar, CSV, or one JSON object for each sample"
LONGEST_RECORD = 16 << 20
ROWS_AT_ONCE = 1 << 13

ReadTar = Callable[[str], tuple[pa.Table, Schema]]


def read_side(
    source: Source, on: str | None, columns: Collection[str] | None, read_tar: ReadTar
) -> Side:
    """Of a Parquet file, only these columns are read. None stands for all."""
    title, name, keys = _title(source), base_name(source.url).lower(), key_choices(on)
    if _is_parquet(source):
        with _parquet(source, columns is None) as parquet:
            schema = parquet.schema_arrow
            key = key_column(schema.names, on, title)
            read = [n for n in schema.names if columns is None or n in (key, *columns)]
            batches = parquet.iter_batches(ROWS_AT_ONCE, columns=read, use_threads=False)
            schema_read = pa.schema([f for f in schema if f.name in read], schema.metadata)
            table = pa.Table.from_batches(in_large_chunks(batches), schema_read)
        return Side(table, on, title, names=schema.names)
    if name.endswith((".xlsx", ".xls", ".ods")):
        raise ShardError("this side file is a spreadsheet", "Save it as CSV UTF-8")
    with closing(_pieces(source)) as pieces:
        head = b""
        while len(head) < BLOCK and (piece := next(pieces, b"")):
            head += piece
        if checked_size(head[:BLOCK]) is not None or head[:BLOCK] == bytes(BLOCK):
            pieces.close()
            table, types = read_tar(source.url)
            return Side(table, on, title, types)
        start = head.removeprefix(codecs.BOM_UTF8).lstrip()[:1]
        is_json = start in b"{[" or re.search(r"\.(nd)?jsonl?\b", name)
        if start and (re.search(r"\.[ct]sv\b", name) or not is_json):
            blocks = _blocks(chain([head], pieces))
            lines = chain.from_iterable(block.splitlines(keepends=True) for block in blocks)
            return Side(read_delimited(lines, keys), on, title)
        records = _array_items if start == b"[" else _lines
        table, types = _json_table(records(chain([head], pieces)), records, source, on)
    return Side(table or pa.table({keys[0]: pa.array([], pa.string())}), on, title, types)


def stated_columns(source: Source, on: str | None) -> list[str] | None:
    """The columns that a side file can add, if it states them without its rows being read."""
    if not _is_parquet(source):
        return None
    with _parquet(source) as parquet:
        names = parquet.schema_arrow.names
    return [name for name in names if name not in (key_column(names, on, _title(source)), KEY, URL)]


def _title(source: Source) -> str:
    return f"the side file {public_url(source.url)!r}"


def _is_parquet(source: Source) -> bool:
    head = source.read(0, BLOCK).tobytes()
    return head.startswith(b"PAR1") and checked_size(head) is None


@contextmanager
def _parquet(source: Source, reads_all: bool = False) -> Iterator[pq.ParquetFile]:
    size = source.stat().size
    if size is None or (not source.seeks_freely and (reads_all or size <= source.seek_cost)):
        file: Any = pa.BufferReader(pa.py_buffer(source.read(0, None)))
    else:
        file = RangeFile(source.read, 0, size)
    try:
        yield pq.ParquetFile(file, pre_buffer=False)
    except ShardError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ShardError(f"this side file is damaged: {error}", REPAIR) from None


def _pieces(source: Source) -> Generator[bytes, None, None]:
    """The file's bytes, decompressed."""
    with closing(TarStream(source, source.open(), 0, "first_dot")) as stream:
        yield from iter(stream.read, b"")
    if stream.damage:
        raise ShardError(stream.damage.cause, REPAIR)


def _blocks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The same bytes, cut only after the end of a line."""
    rest = b""
    for piece in pieces:
        text = rest + piece
        # A carriage return that ends the piece may be the first half of a line's end.
        end = 1 + max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1))
        yield text[:end]
        if len(rest := text[end:]) > LONGEST_RECORD:
            raise _too_long()
    yield rest


def _too_long() -> ShardError:
    cause = f"a line or object of this side file is longer than the limit of {LONGEST_RECORD} bytes"
    return ShardError(cause, "Write the side data as Parquet, or as a tar")


# JSON. A batch of records has the `text` of each, and the number of the `line` in which it starts.


def _records(texts: Any, lines: Any) -> pa.RecordBatch:
    return pa.record_batch([pa.array(texts, pa.large_binary()), pa.array(lines)], ["text", "line"])


def _lines(pieces: Iterator[bytes]) -> Iterator[pa.RecordBatch]:
    first = 1
    for block in _blocks(pieces):
        block = block.removeprefix(codecs.BOM_UTF8) if first == 1 else block
        lines = pc.split_pattern(pa.array([block], pa.large_binary()), "\n").values
        filled = np.flatnonzero(pc.match_substring_regex(lines, r"\S"))
        yield _records(lines.take(filled), first + filled)
        first += len(lines) - 1


def _array_items(pieces: Iterator[bytes]) -> Iterator[pa.RecordBatch]:
    items = _items(pieces)
    while some := list(islice(items, ROWS_AT_ONCE)):
        yield _records(*zip(*some, strict=True))


_BETWEEN_ITEMS = re.compile(r"[\s,\[\]]*", re.ASCII)
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def _items(pieces: Iterator[bytes]) -> Iterator[tuple[bytes, int]]:
    """Only finds where each item lies, so a byte may stand for a character, as in Latin-1."""
    scan, text, line = json.JSONDecoder().raw_decode, "", 1
    for number, piece in enumerate(chain(pieces, [b""])):
        text += (piece if number else piece.removeprefix(codecs.BOM_UTF8)).decode("latin-1")
        done = 0
        while (gap := _BETWEEN_ITEMS.match(text, done)) and gap.end() < len(text):
            start = gap.end()
            try:
                _, end = scan(text, start)
            except json.JSONDecodeError as error:
                is_at_end = len(text) - error.pos <= _LONGEST_TOKEN or "Unterminated" in error.msg
                if piece and is_at_end:
                    break  # The rest of the item is in the next piece.
                raise _bad_line(line + text.count("\n", done, error.pos), error) from None
            except (ValueError, RecursionError) as error:
                raise _bad_line(line + text.count("\n", done, start), error) from None
            line += text.count("\n", done, start)
            yield text[start:end].encode("latin-1"), line
            line, done = line + text.count("\n", start, end), end
        if len(text := text[done:]) > LONGEST_RECORD:
            raise _too_long()
    if "]" not in text:
        raise ShardError("the JSON array of this side file is cut short", REPAIR)


def _json_table(
    records: Iterator[pa.RecordBatch],
    records_in: Callable[[Iterator[bytes]], Iterator[pa.RecordBatch]],
    source: Source,
    on: str | None,
) -> tuple[pa.Table | None, Schema]:
    """Records are read as `json` members are, since Arrow's own guesses make dates of text."""
    type_: Type = NULL
    while True:
        batches: list[pa.RecordBatch] = []
        for batch in in_large_chunks(filter(len, records)):
            objects, type_ = _objects(batch, type_)
            key_column(objects.type.names, on, _title(source))  # A wrong file is refused early.
            batches.append(pa.RecordBatch.from_struct_array(objects))
        if not isinstance(type_, dict):
            return None, {}
        if all(batch.schema == batches[-1].schema for batch in batches):
            return pa.Table.from_batches(batches), type_
        records = records_in(_pieces(source))  # Later records have widened the type.


def _objects(records: pa.RecordBatch, type_: Type) -> tuple[pa.Array, Type]:
    """The records' values, under a type that also holds all that `type_` does."""
    texts, decode = records["text"], Codecs().of("json").decode

    def decoded(rows: Any) -> list[dict[str, Any]]:
        objects = []
        for row, text in zip(rows, texts.take(rows).to_pylist(), strict=True):
            try:
                objects.append(value := decode(text))
                if not isinstance(value, dict):
                    raise ValueError("it holds a value that is no object")
            except ValueError as error:
                raise _bad_line(records["line"][row].as_py(), error) from None
        return objects

    rows = np.arange(len(texts))
    probed = join(type_, type_of(decoded(rows[:: -(-len(rows) // PROBED_MEMBERS)])))
    if (array := json_column(texts, probed)) is not None:
        return array, probed
    objects = decoded(rows)
    if not isinstance(type_ := join(type_, type_of(objects)), dict):
        raise ShardError("the objects of this side file have too many different keys", REPAIR)
    return encode(objects, type_), type_


def _bad_line(number: int, cause: object) -> ShardError:
    cause = cause.msg if isinstance(cause, json.JSONDecodeError) else cause
    return ShardError(f"line {number} of this side file: {cause}", REPAIR)


# CSV and TSV as spreadsheets save them, to a table in which no value is altered

SEPARATORS = ",\t;|"
LAST_HEADER_LINE = 20


# Only these spellings become numbers, so that `0001` and an ID of twenty digits stay as written.
_SPELLINGS = {
    pa.int64(): r"-?(0|[1-9]\d*)",
    pa.float64(): r"-?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][+-]\d{1,2}|[eE]-\d{3})?|-?inf",
    pa.bool_(): r"True|False|true|false|TRUE|FALSE",
}
_NO_NUMBER = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None"])
_POINTED_THOUSANDS = r"-?(\d{1,3}|[1-9]\d{0,2}(\.\d{3})+)"
_LOCAL_NUMBER = r"[-+\x{2212}(]?[$€£]? ?\d[\d.,' \x{a0}\x{202f}]* ?[-%$€£)]?"


def read_delimited(lines: Iterable[bytes], keys: Collection[str]) -> pa.Table:
    """The header is the first line that names one of the `keys`, whose cells stay text."""
    names, separator, records = _header(_decoded(lines), keys)
    schema = pa.schema([(name, pa.string()) for name in names])

    def batches() -> Iterator[pa.RecordBatch]:
        while rows := list(islice(records, ROWS_AT_ONCE)):
            cells = [[cell or None for cell in column] for column in zip(*rows, strict=True)]
            yield pa.record_batch(cells, schema=schema)

    columns, table = {}, pa.Table.from_batches(in_large_chunks(batches()), schema)
    for number, (name, cells) in enumerate(zip(names, table.columns, strict=True)):
        if name in columns:
            raise ShardError(f"its header has the column {name!r} twice", "Rename one")
        if name or cells.null_count < len(cells):
            typed = cells if name in keys else _typed(cells, name, separator)
            columns[name or f"Unnamed: {number}"] = typed
    return pa.table(columns)


def _decoded(lines: Iterable[bytes]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        try:
            yield (line.removeprefix(codecs.BOM_UTF8) if number == 1 else line).decode()
        except UnicodeDecodeError:
            raise ShardError(f"line {number} is not UTF-8 text", "Save it as CSV UTF-8") from None


def _header(
    file: Iterator[str], keys: Collection[str]
) -> tuple[list[str], str, Iterator[list[str]]]:
    """The header's names and separator, and the records below it. Lines above it are a title."""
    lines = []
    for line in islice(file, LAST_HEADER_LINE):
        lines.append(line)
        found = []
        for separator in SEPARATORS:
            with suppress(csv.Error):
                [names] = csv.reader([line], delimiter=separator, skipinitialspace=True)
                if any(name.strip() in keys for name in names):
                    found.append((names, separator))
        if found:
            names, separator = max(found, key=lambda each: len(each[0]))
            records = _csv_rows(file, separator, f"{separator} " in line, len(names), len(lines))
            return [name.strip() for name in names], separator, records
    first = "".join(lines).strip().partition("\n")[0]
    raise ShardError(
        f"none of its first {LAST_HEADER_LINE} lines is a header with the column "
        f"{' or '.join(map(repr, keys))} (join_on names another); it begins with {first!r:.200}",
        "Name that column in a header, and separate cells by commas, semicolons or tabs",
    )


def _csv_rows(
    file: Iterator[str], separator: str, is_spaced: bool, width: int, lines_above: int
) -> Iterator[list[str]]:
    """Each has `width` cells. Empty rows are left out."""
    remedy = "Put a cell that holds a separator or a quote in quotes, and double its own quotes"
    reader = csv.reader(file, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    line = lines_above + 1
    try:
        for cells in reader:
            if any(cells[width:]):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {width}")
            if any(map(str.strip, cells)):
                yield cells[:width] + [""] * (width - len(cells))
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise ShardError(f"the row in line {line} cannot be read: {error}", remedy) from None


def _typed(cells: pa.ChunkedArray, name: str, separator: str) -> pa.ChunkedArray:
    """Numbers or flags, if all cells spell them. Among text, "NA" and the like are text too."""

    def values_of(some: pa.ChunkedArray) -> pa.ChunkedArray:
        trimmed = pc.utf8_trim_whitespace(some)
        return pc.if_else(pc.is_in(trimmed, _NO_NUMBER), None, trimmed)

    def unlike(pattern: str) -> pa.ChunkedArray:
        return values.filter(pc.invert(pc.match_substring_regex(values, f"^({pattern})$")))

    # Prose is told by its first cells, which spares copying all of it.
    values = values_of(cells[:ROWS_AT_ONCE])
    if len(unlike("|".join([*_SPELLINGS.values(), _LOCAL_NUMBER]))) > len(values) / 2:
        return cells
    values = values_of(cells)
    count, fractions = len(values) - values.null_count, unlike(r"-?\d+")
    # 1.200 may mean twelve hundred if semicolons separate the cells, or if it stands beside a 7,
    # which a writer of three decimals would have spelled 7.000.
    has_spare_zero = len(fractions) < count and pc.any(pc.ends_with(fractions, "0")).as_py()
    is_local = (separator == ";" and len(fractions)) or has_spare_zero
    is_ambiguous = is_local and not len(unlike(_POINTED_THOUSANDS))
    for type_, pattern in _SPELLINGS.items():
        if count and not is_ambiguous and not len(unlike(pattern)):
            with suppress(pa.ArrowInvalid):  # An integer may have more than 64 bits.
                return values.cast(type_)
    odd = fractions if is_ambiguous else unlike(rf"\d+|{_SPELLINGS[pa.float64()]}")
    if len(odd) and len(unlike(_LOCAL_NUMBER)) < count / 2:
        warnings.warn(
            f"The column {name!r} is read as text, because of values such as "
            f"{odd[0].as_py()!r:.200}. If it holds numbers, write them as 1200 or 0.5",
            stacklevel=2,
        )
    return cells
