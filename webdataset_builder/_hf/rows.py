"""The step that turns a stream's tables into rows and batches, for chains that read our shards.

It takes the place of the one in `datasets`, which cuts each row out of its table and converts it
by itself. State follows the rows handed out: that of the chain before a table, and a count.
"""

import copy
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from .._errors import WebDatasetError
from .._tar.keys import KEY, URL
from . import host
from .casts import cast_table, cast_value
from .decoding import name_sample_in
from .features import adopt
from .row_maker import BYTES_AT_ONCE, RowMaker
from .source import ShardsIterable, sources_of
from .steps import Rename
from .tensors import FAST_FORMATS, Tensors
from .values import Row, one_array

MOST_GATHERED = 64
MARKS_PER_TABLE = 64


class Formatted(host.FormattedExamplesIterable):
    """For rows that a `map` has already made."""

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        features = None if _is_typed(self.ex_iterable) else self._our_features()
        tensors = self._tensors()
        for key, row in self.ex_iterable:
            if features:
                row = {name: cast_value(row.get(name), features[name]) for name in features}
            yield key, tensors.value(row) if tensors else row

    def _our_features(self) -> datasets.Features | None:
        features = self.features or self.ex_iterable.features
        return features and adopt(features, next(sources_of(self)).origin)

    def _tensors(self) -> Tensors | None:
        is_tensor = self.formatting and self.formatting.is_tensor
        return Tensors(self.formatting.format_type) if is_tensor else None


class FormattedTables(Formatted):
    """For tables. `ex_iterable` only tells the batch size: the tables come from the one below."""

    @property
    def iter_arrow(self) -> Callable[[], Iterator[tuple[int, pa.Table]]] | None:
        is_table = self.formatting and self.formatting.is_table
        return self._iter_arrow if is_table and not self.force_convert_to_python else None

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = self._new_state()
        return self._state_dict

    def _new_state(self) -> dict[str, Any]:
        before = copy.deepcopy(self.ex_iterable.ex_iterable._init_state_dict())
        return {"tables": before, "rows": 0, "owed": 0}

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        state = self._state_dict or self._init_state_dict()
        refills = next(sources_of(self)).stream.refills
        with closing(self._rows(state)) as rows:
            for row in rows:
                if row is None:
                    state["owed"] += refills
                    state["rows"] += 1
                    continue
                if state["owed"]:
                    yield from _stand_ins(row, state)
                state["rows"] += 1
                yield 0, row
        if state["owed"]:
            # The first row stands in at the end, because it can be found again after a resume.
            with closing(self._rows(self._new_state())) as rows:
                if first := next(filter(None, rows), None):
                    yield from _stand_ins(first, state)

    def _rows(self, state: dict[str, Any]) -> Generator[Row | None, None, None]:
        maker = RowMaker(self._our_features(), self._tensors())
        for table, mark in self._tables(state):
            stride = len(table) // MARKS_PER_TABLE + 1
            with closing(maker.rows(table)) as rows:
                for _ in range(0, len(table), stride):
                    yield from islice(rows, stride)
                    mark()

    def _iter_arrow(self) -> Iterator[tuple[int, pa.Table]]:
        state = self._state_dict or self._init_state_dict()
        size = max(0, self.ex_iterable.batch_size or 0) or np.inf
        pieces: list[pa.Table] = []
        room = size
        for table, mark in self._tables(state):
            while len(table):
                pieces.append(table.slice(0, min(room, len(table))))
                table, room = table.slice(len(pieces[-1])), room - len(pieces[-1])
                state["rows"] += len(pieces[-1])
                if not room:
                    mark()
                    yield 0, pa.concat_tables(pieces)
                    pieces, room = [], size
        if pieces and not self.ex_iterable.drop_last_batch:
            yield 0, pa.concat_tables(pieces)

    @property
    def converts_columns(self) -> bool:
        """Whether `tensor_batches` applies. A corrupt image that is skipped changes the batches."""
        is_fast = self.formatting and self.formatting.format_type in FAST_FORMATS
        return bool(is_fast and self.features and next(sources_of(self)).origin.on_error == "raise")

    def tensor_batches(self) -> Generator[Row, None, None]:
        features, tensors = self._our_features(), self._tensors()
        assert features and tensors
        for _, table in self._iter_arrow():
            try:
                batch = {
                    name: tensors.column(one_array(table[name]), features[name])
                    for name in features
                }
            except WebDatasetError as error:
                name_sample_in(
                    error, table.select([n for n in (KEY, URL) if n in features]).to_pydict()
                )
                raise
            yield batch

    def _tables(self, state: dict[str, Any]) -> Iterator[tuple[pa.Table, Callable[[], None]]]:
        """Each table, with a function that moves the saved byte up to the rows handed out."""
        chain, skip = self.ex_iterable.ex_iterable, state["rows"]
        chain.load_state_dict(state["tables"])
        live, keeps_rows = chain._state_dict, _keeps_rows(chain)
        keyed = chain.iter_arrow()
        if features := self.features:
            schema = features.arrow_schema
            keyed = ((key, cast_table(table, features, schema)) for key, table in keyed)
            keyed = keyed if keeps_rows else _gathered(keyed)
        for key, table in keyed:
            if skip < len(table):
                yield table.slice(skip), _marker(state, key if keeps_rows else None, len(table))
            skip = max(0, skip - len(table))
            state["tables"], state["rows"] = copy.deepcopy(live), skip
        state["tables"], state["rows"] = copy.deepcopy(live), 0


def _keeps_rows(chain: Any) -> bool:
    """Whether the chain's rows, and its state, are those of one of our sources."""
    while isinstance(chain, Rename | host.SelectColumnsIterable):
        chain = chain.ex_iterable
    return isinstance(chain, ShardsIterable)


def _marker(state: dict[str, Any], after: Any, length: int) -> Callable[[], None]:
    marked = 0

    def mark() -> None:
        nonlocal marked
        if after and marked + state["rows"] < length:
            marked += state["rows"]
            state["tables"], state["rows"] = after(marked), 0

    return mark


def _stand_ins(row: Row, state: dict[str, Any]) -> Iterator[tuple[int, Row]]:
    """Ranks wait for each other, so a row is repeated for each corrupt one that was skipped."""
    while state["owed"]:
        state["owed"] -= 1
        yield 0, dict(row)


def _gathered(tables: Iterator[tuple[Any, pa.Table]]) -> Iterator[tuple[None, pa.Table]]:
    """Interleaving gives each row a table of its own, which is too slow to convert by itself."""
    pending: list[pa.Table] = []
    count = 0
    try:
        for _, table in tables:
            if not pending and len(table) == 1:
                count = min(MOST_GATHERED, BYTES_AT_ONCE // (table.nbytes + 1))
            pending.append(table)
            if len(table) != 1 or len(pending) >= count:
                gathered, pending = pa.concat_tables(pending), []
                yield None, gathered
    except Exception:
        if pending:
            yield None, pa.concat_tables(pending)
        raise
    if pending:
        yield None, pa.concat_tables(pending)


def _is_typed(chain: Any) -> bool:
    """Of several chains that were joined, `datasets` asks only the first."""
    if not chain.is_typed or getattr(chain, "_features", None):
        return bool(chain.is_typed)
    below = [chain.ex_iterable] if hasattr(chain, "ex_iterable") else []
    return all(map(_is_typed, getattr(chain, "ex_iterables", below)))
