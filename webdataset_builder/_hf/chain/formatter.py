"""A stream's tables as the rows or batches that its user asked for.

This replaces the host's formatting node, which cuts each row out of its table and converts it by
itself. The state is that of the tables below, the rows handed out since, and the stand-ins owed.
"""

import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from ..._threads import ordered_map
from ..rows.casts import cast_rows
from ..rows.resizing import resized_rows, resizes, resizing_columns
from ..rows.row_maker import RowMaker, Skipped
from ..rows.tensors import FAST_FORMATS, Tensors
from ..rows.values import Row, without_context
from .inlet import adopted, inlets_of, nodes_below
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
        """Ranks wait for each other, so a row is repeated for each corrupt one that is skipped."""
        state = progress.read()
        reached: Callable[[], State | None] = state.copy
        owed = state["owed"]
        maker = RowMaker(*self._decoders(), self._node.token_per_repo_id)
        for page in self._pages(state):
            with closing(maker.rows(page.table)) as rows:
                for number, row in enumerate(rows, 1):
                    if isinstance(row, Skipped):
                        reached, owed = partial(page.after, number), owed + row.refills
                        progress.now = partial(_owing, reached, owed)
                        continue
                    while owed:
                        owed -= 1
                        progress.now = partial(_owing, reached, owed)
                        yield 0, dict(row)
                    progress.now = reached = partial(page.after, number)
                    yield 0, row
        if owed:
            # The first row stands in at the end, because it can be found again after a resume.
            tables = cast(self._read(self.below, None), self._node.features)
            good = (row for t, _ in tables for row in maker.rows(t) if isinstance(row, dict))
            first = next(good, None)
            good.close()
            while first and owed:
                owed -= 1
                progress.now = partial(_owing, reached, owed)
                yield 0, dict(first)

    def cast_rows(self, rows: Iterator[tuple[Any, Row]]) -> Iterator[tuple[Any, Row]]:
        """For a chain without tables, such as one that ends in a `map`."""
        features, tensors = self._decoders()
        if features and not self.below.is_typed:
            rows = cast_rows(rows, features, self._node.token_per_repo_id)
        elif resizes(features) and features != self.below.features:
            rows = resized_rows(rows, features)
        resized = _resized_columns(self._node)
        return ((key, tensors.row(row, resized)) for key, row in rows) if tensors else rows

    @property
    def needs_gathering(self) -> bool:
        """Whether the host would widen resized images as it gathers rows into batches."""
        return self._format == "numpy" and bool(_resized_columns(self._node))

    def gathered(self, rows: Iterator[Row], size: int, drops: bool) -> Generator[Row, None, None]:
        tensors, resized = Tensors(self._format, None), _resized_columns(self._node)
        while (some := list(islice(rows, size))) and (len(some) == size or not drops):
            names = dict.fromkeys(name for row in some for name in row)
            batch = {name: [row.get(name) for row in some] for name in names}
            yield tensors.row(batch, resized, is_row=False)

    def tables(self, state: State) -> Pages:
        for table, after in in_sizes(self._pages(state), self._node.ex_iterable):
            yield Page(without_context(table), after)

    @property
    def converts_columns(self) -> bool:
        """Whether `tensor_batches` applies. A corrupt image that is skipped changes the batches."""
        is_fast = self.reads_tables and self._format in FAST_FORMATS and self._node.features
        return bool(is_fast) and not any(inlet.skips for inlet in inlets_of(self.below))

    def tensor_batches(self, progress: Progress) -> Generator[Row, None, None]:
        """The next batch's images are decoded while this one's other columns are made and used."""
        features, tensors = self._decoders()
        assert features and tensors
        early = [name for name, feature in features.items() if tensors.suits_ahead(feature)]
        late = [name for name in features if name not in early]

        def with_images(page: Page) -> tuple[Page, Row]:
            return page, tensors.columns(page.table, features, early)

        pages = in_sizes(self._pages(progress.read()), self._node.ex_iterable)
        with closing(ordered_map(with_images, pages, 1, ahead=1 if early else 0)) as started:
            for page, columns in started:
                columns |= tensors.columns(page.table, features, late)
                progress.follow(page)
                yield {name: columns.pop(name) for name in features}

    def _pages(self, state: State) -> Pages:
        def nest(below: State, rows: int) -> State:
            return {"tables": below, "rows": rows, "owed": 0}

        pages = cast(self._read(self.below, state["tables"]), self._node.features)
        return resumable(pages, state["tables"], state["rows"], nest)

    def _decoders(self) -> tuple[Any, Tensors | None]:
        node = self._node
        features = node.features or self.below.features
        is_tensor = self._format and node.formatting.is_tensor
        tensors = Tensors(self._format, node.token_per_repo_id) if is_tensor else None
        return features and adopted(features, node), tensors


def mapped_rows(node: Any) -> Iterator[tuple[Any, Row]]:
    """The rows of a copy of a `map` or `filter`."""
    _keep_uint8(node)
    return resized_rows(node, node.features) if resizes(node.features) else iter(node)


def _keep_uint8(node: Any) -> None:
    """Changes a copy of a batched `map` or `filter`, which would widen NumPy's resized images."""
    is_numpy = node.formatting and node.formatting.format_type == "numpy"
    function, names = node.function, node.input_columns
    if not (is_numpy and node.batched and (resized := _resized_columns(node))):
        return
    tensors = Tensors("numpy", None)

    def converted(*arguments: Any, **keywords: Any) -> Any:
        batch = dict(zip(names, arguments, strict=False)) if names else arguments[0]
        batch.update(tensors.row(batch, resized, is_row=False))
        inputs = [batch[name] for name in names] if names else [batch]
        return function(*inputs, *arguments[len(inputs) :], **keywords)

    if not inspect.iscoroutinefunction(function):
        node.function, node.formatting = converted, None


def _resized_columns(node: Any) -> set[str]:
    """The columns that are resized anywhere in a chain. A `map` forgets their features."""
    return set(resizing_columns(node.features)).union(*map(_resized_columns, nodes_below(node)))


def _owing(reached: Callable[[], Any], owed: int) -> State:
    return {**reached(), "owed": owed}
