"""A stream's tables as the rows or batches that its user asked for.

This replaces stock's formatting node, which cuts each row out of its table and converts it by
itself. The state is that of the tables below, and the rows handed out since. A loaded state may
also have `owed`, the number of repeated rows that are still due for skipped ones.
"""

import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

import pyarrow as pa

from ..._columns.late import LATE
from ..._threads import ordered_map
from ..features.media import Image
from ..features.schemas import columns_with_keywords, has_keywords
from ..rows.casts import Rows, cast_rows, converted_rows
from ..rows.decoding import Decoder, Skipped, encoded_rows
from ..rows.late import LateNames, declared_table, packed_rows
from ..rows.tensors import ARRAY_FORMATS, Tensors
from ..rows.values import Row, without_context
from .inlet import adopted, inlets_of, late_names, merger, nodes_below
from .states import Page, Pages, Progress, Read, State
from .steps import kind_of
from .tables import cast, in_sizes, resumable


class Formatter:
    """Does the work of one formatting node."""

    def __init__(self, node: Any, read: Read) -> None:
        self._node, self._read = node, read
        self._is_rebatched = kind_of(node.ex_iterable) == "RebatchedArrowExamplesIterable"
        self.below = node.ex_iterable.ex_iterable if self._is_rebatched else node.ex_iterable
        self._format = node.formatting and node.formatting.format_type

    @property
    def gives_tables(self) -> bool:
        is_table = self._format and self._node.formatting.is_table
        return bool(is_table and not self._node.force_convert_to_python)

    @property
    def reads_tables(self) -> bool:
        """Whether it cuts the tables below into rows or batches, and so has a state of its own."""
        return bool(self.below.iter_arrow and (self._is_rebatched or not self.gives_tables))

    def start(self, below: State) -> State:
        return {"tables": below, "rows": 0, "owed": 0}

    def rows(self, progress: Progress) -> Iterator[tuple[int, Row]]:
        """Ranks wait for each other, so another row stands in for a corrupt one that is skipped.

        That is the next good row, which a resumed pass finds too, unless it is of another bucket.
        """
        state, rows_of, last = progress.read(), self._row_maker(), None
        has_buckets = any(inlet.stream.options.bucket_by for inlet in inlets_of(self.below))
        # The state after each row that still lacks its stand-in.
        owed: list[Any] = [partial(dict, state, owed=n) for n in reversed(range(state["owed"]))]

        def stand_ins(row: Row) -> Iterator[tuple[int, Row]]:
            while owed:
                progress.now = owed.pop(0)
                yield 0, dict(row)

        for page in self._pages(state):
            with closing(rows_of(page.table)) as rows:
                for number, row in enumerate(rows, 1):
                    if isinstance(row, Skipped):
                        owed += [partial(page.after, number)] * row.refills
                        yield from stand_ins(last) if last and row.is_like_last else ()
                        continue
                    if owed:
                        yield from stand_ins(row)
                    last = dict(row) if has_buckets else None
                    progress.now = partial(page.after, number)
                    yield 0, row
        if owed:
            # The first row stands in at the end, because it can be found again after a resume.
            tables = cast(self._read(self.below, None), self._node.features, not self._format)
            good = (row for t, _ in tables for row in rows_of(t) if isinstance(row, dict))
            first = next(good, None)
            good.close()
            yield from stand_ins(first) if first else ()

    def cast_rows(self, rows: Rows) -> Rows:
        """For a chain without tables, such as one that ends in a `map`."""
        features, tensors = self._features(), self._tensors()
        if features and not self.below.is_typed:
            names = *features, LATE
            blank = dict.fromkeys(features)
            padded = ((key, blank | {n: row[n] for n in names if n in row}) for key, row in rows)
            rows = cast_rows(padded, features, self._node.token_per_repo_id)
            rows = merger(features, self._node).rows(rows)
        exempt = _exempt_columns(self._node)
        return ((key, tensors.row(row, exempt)) for key, row in rows) if tensors else rows

    @property
    def needs_gathering(self) -> bool:
        return _stock_converts_wrongly(self._node)

    def gathered(self, rows: Iterator[Row], size: int, drops: bool) -> Generator[Row, None, None]:
        tensors, exempt = Tensors(self._format), _exempt_columns(self._node)
        while (some := list(islice(rows, size))) and (len(some) == size or not drops):
            names = dict.fromkeys(name for row in some for name in row)
            batch = {name: [row.get(name) for row in some] for name in names}
            yield tensors.row(batch, exempt, is_row=False)

    def tables(self, state: State) -> Pages:
        for table, after in in_sizes(self._pages(state), self._node.ex_iterable):
            yield Page(without_context(declared_table(table)), after)

    @property
    def converts_columns(self) -> bool:
        """Whether `tensor_batches` applies. A corrupt image that is skipped changes the batches."""
        is_fast = self.reads_tables and self._format in ARRAY_FORMATS and self._node.features
        return bool(is_fast) and not any(inlet.skips for inlet in inlets_of(self.below))

    def tensor_batches(self, progress: Progress) -> Generator[Row, None, None]:
        """The next batch's media are decoded while this one's other columns are made and used."""
        features, tensors = self._features(), Tensors(self._format, widens=True)
        decoder = Decoder(features, self._node.token_per_repo_id, tensors)
        # NumPy's plain images become `int64`, which is too large to hold two batches of.
        is_worth_it = (
            has_keywords(f) or (isinstance(f, Image) and self._format != "numpy")
            for f in decoder.media.values()
        )
        ahead = int(decoder.threads > 1 and any(is_worth_it))

        def with_media(page: Page) -> tuple[Page, Row]:
            columns = decoder.table(declared_table(page.table)).items()
            return page, {n: tensors.values(c, has_keywords(features[n])) for n, c in columns}

        pages = in_sizes(self._pages(progress.read()), self._node.ex_iterable)
        with closing(ordered_map(with_media, pages, 1, ahead=ahead)) as started:
            for page, media in started:
                batch = {
                    name: media.pop(name) if name in media else tensors.column(page.table[name], f)
                    for name, f in features.items()
                }
                progress.follow(page)
                yield batch

    def _row_maker(self) -> Callable[[pa.Table], Generator[Row | Skipped, None, None]]:
        features, tensors = self._features(), self._tensors()
        decoder = Decoder(features, self._node.token_per_repo_id, tensors)

        def rows_of(table: pa.Table) -> Generator[Row | Skipped, None, None]:
            for rows in encoded_rows(
                table, features or dict.fromkeys(_declared_names(table)), tensors
            ):
                yield from decoder.kept_rows(rows) if decoder.media else rows

        def whole_rows(table: pa.Table) -> Generator[Row | Skipped, None, None]:
            late = packed_rows(declared_table(table) if tensors else table)
            with closing(rows_of(table)) as rows:
                for row, packed in zip_longest(rows, late):
                    yield merge(row, packed) if packed and isinstance(row, dict) else row

        merge = merger(features, self._node).row
        return whole_rows

    def _pages(self, state: State) -> Pages:
        def nest(below: State, rows: int) -> State:
            return {"tables": below, "rows": rows, "owed": 0}

        pages = cast(self._read(self.below, state["tables"]), self._node.features, not self._format)
        return resumable(pages, state["tables"], state["rows"], nest)

    def _features(self) -> Any:
        features = self._node.features or self.below.features
        return features and adopted(features, self._node)

    def _tensors(self) -> Tensors | None:
        return Tensors(self._format) if self._format and self._node.formatting.is_tensor else None


def mapped_rows(node: Any) -> Rows:
    """The rows of a `map` or a `filter`. The node must be a copy, since this may change it."""
    function, names = node.function, node.input_columns
    if node.batched and _stock_converts_wrongly(node) and not inspect.iscoroutinefunction(function):
        tensors, exempt = Tensors(node.formatting.format_type), _exempt_columns(node)

        def on_converted(*arguments: Any, **keywords: Any) -> Any:
            batch = dict(zip(names, arguments, strict=False)) if names else arguments[0]
            batch.update(tensors.row(batch, exempt, is_row=False))
            inputs = [batch[name] for name in names] if names else [batch]
            return function(*inputs, *arguments[len(inputs) :], **keywords)

        node.function, node.formatting = on_converted, None
    declared = node.ex_iterable.features
    if declared and declared.keys() <= set(node.remove_columns or ()):
        node.remove_columns = _AllColumns(node.remove_columns, late_names(node))
    is_map = kind_of(node) == "MappedExamplesIterable" and node.features
    return converted_rows(node, adopted(node.features, node)) if is_map else node


@dataclass
class _AllColumns:
    """A `map` that removes all declared columns is taken to remove the late ones too."""

    named: list[str]
    late: list[LateNames]

    def __iter__(self) -> Iterator[str]:
        return chain(self.named, *self.late)


def _stock_converts_wrongly(node: Any) -> bool:
    """In a batch of rows, stock widens NumPy's pixels, and takes another machine's jax device."""
    format_type = node.formatting and node.formatting.format_type
    return format_type == "jax" or (format_type == "numpy" and bool(_exempt_columns(node)))


def _exempt_columns(node: Any) -> set[str]:
    """Those that have keywords anywhere in a chain, since a `map` forgets their features."""
    return set(columns_with_keywords(node.features)).union(*map(_exempt_columns, nodes_below(node)))


def _declared_names(table: pa.Table) -> list[str]:
    return [name for name in table.column_names if not name.startswith(LATE)]
