"""CSV and TSV as spreadsheets save them, to a table in which no value is altered."""

import codecs
import csv
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from .._errors import ShardError
from .side import in_large_chunks

SEPARATORS = ",\t;|"
LAST_HEADER_LINE = 20
ROWS_AT_ONCE = 1 << 12

# Only these spellings become numbers, so that `0001` and an ID of twenty digits stay as written.
_SPELLINGS = {
    pa.int64(): r"-?(0|[1-9]\d*)",
    pa.float64(): r"-?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][+-]\d{1,2}|[eE]-\d{3})?|-?inf",
    pa.bool_(): r"True|False|true|false|TRUE|FALSE",
}
_NO_NUMBER = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None"])
_POINTED_THOUSANDS = r"-?(\d{1,3}|[1-9]\d{0,2}(\.\d{3})+)"
_LOCAL_NUMBER = r"[-+\x{2212}(]?[$€£]? ?\d[\d.,' \x{a0}\x{202f}]* ?[-%$€£)]?"


def read_delimited(lines: Iterable[bytes], is_key: Callable[[str], bool], keys: str) -> pa.Table:
    """The header is the first line that names a key column. Keys stay text.

    The `lines` have their line ends. `keys` tells in a message which names `is_key` accepts.
    """
    names, separator, records = _header(_decoded(lines), is_key, keys)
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
            typed = cells if is_key(name) else _typed(cells, name, separator)
            columns[name or f"Unnamed: {number}"] = typed
    return pa.table(columns)


def _decoded(lines: Iterable[bytes]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        try:
            yield (line.removeprefix(codecs.BOM_UTF8) if number == 1 else line).decode()
        except UnicodeDecodeError:
            raise ShardError(f"line {number} is not UTF-8 text", "Save it as CSV UTF-8") from None


def _header(
    file: Iterator[str], is_key: Callable[[str], bool], keys: str
) -> tuple[list[str], str, Iterator[list[str]]]:
    """The header's names and separator, and the records below it. Lines above it are a title."""
    lines = []
    for line in islice(file, LAST_HEADER_LINE):
        lines.append(line)
        found = []
        for separator in SEPARATORS:
            with suppress(csv.Error):
                [names] = csv.reader([line], delimiter=separator, skipinitialspace=True)
                found += [(names, separator)] * any(is_key(name.strip()) for name in names)
        if found:
            names, separator = max(found, key=lambda each: len(each[0]))
            records = _records(file, separator, f"{separator} " in line, len(names), len(lines))
            return [name.strip() for name in names], separator, records
    first = "".join(lines).strip().partition("\n")[0]
    raise ShardError(
        f"none of its first {LAST_HEADER_LINE} lines is a header with the column {keys}; it begins "
        f"with {first!r:.200}",
        "Name that column in a header, and separate cells by commas, semicolons or tabs",
    )


def _records(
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
    # 1.200 may be twelve hundred: where semicolons separate cells, or where 7 is not 7.000.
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
