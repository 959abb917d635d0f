"""Reads side files: Parquet, JSON Lines and tars, told apart by their content."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .._columns.chunk import PROBED_MEMBERS
from .._columns.encode import encode
from .._columns.selection import Selection
from .._columns.side import Side, key_column
from .._columns.types import Schema, type_of
from .._errors import ShardError, naming, public_url
from .._files.sides import SideData, SideFile
from .._options import Options
from .._storage.source import RangeFile, Source
from .._storage.storage import Storage
from .._storage.tar_stream import TarStream
from .._tar.buffers import gather
from .._tar.header import checked_size
from .._tar.keys import KEY, URL
from .._tar.members import BLOCK

REPAIR = "Write the side file again, as Parquet, a tar, or one JSON object a line"

ReadTar = Callable[[str], tuple[pa.Table, Schema]]


class SideFiles:
    """A file that serves all shards stays in memory. Any other stays while its shard is read."""

    def __init__(self, storage: Storage, options: Options) -> None:
        self._storage, self._options = storage, options
        self._live: WeakValueDictionary[tuple[str, frozenset[str] | None], Side]
        self._live = WeakValueDictionary()
        self._held: dict[SideFile | None, Side] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SideFiles, (self._storage, self._options)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def get(self, file: SideData, columns: set[str] | None, read_tar: ReadTar) -> Side:
        """Of a Parquet file, only these columns are read. None stands for all."""
        if isinstance(file, Side):
            return file
        for (url, read), side in list(self._live.items()):
            if url == file.url and (read is None or (columns is not None and columns <= read)):
                return side
        with naming(file.url):
            side, is_whole = self._read(self._storage.source(file.url), columns, read_tar)
        side.serves_one_shard = not file.is_shared
        self._live[file.url, None if is_whole else frozenset(columns or ())] = side
        self._held[file if file.is_shared else None] = side
        return side

    def names(self, file: SideData, read_tar: ReadTar) -> list[str]:
        """The columns that a side can add. Parquet states them, so its rows are not read."""
        if isinstance(file, Side) or not _is_parquet(source := self._storage.source(file.url)):
            return self.get(file, None, read_tar).names
        with naming(file.url), _parquet(source) as parquet:
            names = parquet.schema_arrow.names
            key = key_column(names, self._options.join_on, _title(source))
        return [name for name in names if name not in (key, KEY, URL)]

    def _read(
        self, source: Source, columns: set[str] | None, read_tar: ReadTar
    ) -> tuple[Side, bool]:
        join_on, title = self._options.join_on, _title(source)
        if _is_parquet(source):
            with _parquet(source, columns is None) as parquet:
                names = parquet.schema_arrow.names
                key = key_column(names, join_on, title)
                read = None if columns is None else [n for n in names if n in (key, *columns)]
                table = parquet.read(read, use_threads=False)
            return Side(table, join_on, title, names=names), columns is None
        with closing(TarStream(source, source.open(), 0, self._options.key_rule)) as stream:
            text = bytearray()
            while len(text) < BLOCK and (piece := stream.read()):
                text += piece
            is_tar = checked_size(bytes(text[:BLOCK])) is not None or text[:BLOCK] == bytes(BLOCK)
            while not is_tar and (piece := stream.read()):
                text += piece
        if stream.damage and not is_tar:
            raise ShardError(stream.damage.cause, REPAIR)
        table, schema = read_tar(source.url) if is_tar else _json_lines(text, join_on or KEY)
        return Side(table, join_on, title, schema), True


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
    codec = Selection(Options()).codec("json")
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
