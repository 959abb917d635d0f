"""Reads a side file: Parquet, JSON Lines or a tar, told apart by their content."""

import codecs
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .._columns.chunk import PROBED_MEMBERS
from .._columns.codecs import Codecs
from .._columns.encode import encode
from .._columns.side import Side, key_column
from .._columns.types import Schema, type_of
from .._errors import ShardError, public_url
from .._storage.source import RangeFile, Source
from .._storage.tar_stream import TarStream
from .._tar.buffers import gather
from .._tar.header import checked_size
from .._tar.keys import KEY, URL
from .._tar.members import BLOCK

REPAIR = "Write the side file again, as Parquet, a tar, or one JSON object a line"

ReadTar = Callable[[str], tuple[pa.Table, Schema]]


def read_side(
    source: Source, on: str | None, columns: Collection[str] | None, read_tar: ReadTar
) -> Side:
    """Of a Parquet file, only these columns are read. None stands for all."""
    title = _title(source)
    if _is_parquet(source):
        with _parquet(source, columns is None) as parquet:
            names = parquet.schema_arrow.names
            key = key_column(names, on, title)
            read = None if columns is None else [n for n in names if n in (key, *columns)]
            table = parquet.read(read, use_threads=False)
        return Side(table, on, title, names=names)
    with closing(TarStream(source, source.open(), 0, "first_dot")) as stream:
        text = bytearray()
        while len(text) < BLOCK and (piece := stream.read()):
            text += piece
        is_tar = checked_size(bytes(text[:BLOCK])) is not None or text[:BLOCK] == bytes(BLOCK)
        while not is_tar and (piece := stream.read()):
            text += piece
    if stream.damage and not is_tar:
        raise ShardError(stream.damage.cause, REPAIR)
    table, schema = read_tar(source.url) if is_tar else _json_lines(text, on or KEY)
    return Side(table, on, title, schema)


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
    if reads_all or size is None or size <= source.seek_cost:
        file: Any = pa.BufferReader(pa.py_buffer(source.read(0, None)))
    else:
        file = RangeFile(source.read, 0, size)
    try:
        yield pq.ParquetFile(file, pre_buffer=False)
    except ShardError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ShardError(f"this side file is damaged: {error}", REPAIR) from None


def _json_lines(text: bytearray, key: str) -> tuple[pa.Table, Schema]:
    """Lines are read as `json` members are, since Arrow's own guesses make dates of text."""
    data = np.frombuffer(text, np.uint8)
    ends = np.append(np.flatnonzero(data == ord("\n")), len(data))
    starts = np.append(3 * text.startswith(codecs.BOM_UTF8), ends[:-1] + 1)
    lines = gather(data, starts, ends - starts)
    numbers = np.flatnonzero(pc.match_substring_regex(lines, r"\S"))
    if not len(numbers):
        return pa.table({key: pa.array([], pa.string())}), {}
    codec = Codecs().of("json")
    assert codec.decode_column

    def decoded(number: int) -> dict[str, Any]:
        try:
            value = codec.decode(data.data[starts[number] : ends[number]])
        except ValueError as error:
            raise ShardError(f"line {number + 1} of this side file: {error}", REPAIR) from None
        if not isinstance(value, dict):
            raise ShardError(f"line {number + 1} of this side file is no object", REPAIR)
        return value

    type_ = type_of(list(map(decoded, numbers[:: -(-len(numbers) // PROBED_MEMBERS)])))
    array = codec.decode_column(lines.take(numbers), type_)
    if array is None:
        objects = list(map(decoded, numbers.tolist()))
        array = encode(objects, type_ := type_of(objects))
    if not isinstance(type_, dict):
        raise ShardError("the lines of this side file have too many different keys", REPAIR)
    return pa.Table.from_struct_array(array), type_
