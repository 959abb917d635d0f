"""Decodes the media of rows and batches, for streams and caches alike.

A row's media values, however they are nested, become one flat list of tasks. `_media` runs them on
threads, and each result takes the place of its value.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import pyarrow as pa

from ..._index.references import Reference
from ..._media.resize import Draw
from ..._media.threads import Ahead, Pace, at_once, stacked
from ..._storage.storage import threads_for
from ..._tar.keys import KEY, URL
from ..._threads import PARALLEL_REQUESTS, thread_count
from ..features.base import (
    Context,
    Encoded,
    Origin,
    Tokens,
    fresh_seed,
    is_reference,
    is_stored,
    leaves,
    source_of,
)
from ..features.media import OurMedia
from ..features.schemas import has_keywords, origin_of
from .tensors import Dense, Tensors
from .values import Row, as_dicts, holds_media, map_media, one_array, python_values

# So many tasks are looked at to tell whether threads pay.
TYPICAL_TASKS = 8
# A table becomes Python values in slices of about this size.
ROWS_AT_ONCE = 1024
BYTES_AT_ONCE = 8 << 20


class Task(NamedTuple):
    value: Any
    feature: Any
    place: tuple[int, ...]
    """Its number in each of the lists around it."""
    draw: Draw | None = None


class Skipped(NamedTuple):
    """Stands for a row that is left out because its media are corrupt."""

    refills: bool


class Decoder:
    """With `tensors`, images, stretches of sound and clips come as arrays for `Tensors.value`."""

    def __init__(
        self,
        features: Any,
        tokens: Tokens = None,
        tensors: Tensors | None = None,
        keeps: Callable[[Any, Any], bool] | None = None,
    ) -> None:
        """`keeps(value, feature)` picks values that are to stay as they are."""
        self.media = {name: f for name, f in (features or {}).items() if holds_media(f)}
        self._tokens, self._keeps = tokens, keeps
        self._tensors = tensors if tensors and tensors.takes_arrays else None
        self._drawing = [name for name, feature in self.media.items() if has_keywords(feature)]
        self._ahead = Ahead(_decoded_size)
        self._row_numbers = count()
        self._sound_demand = dict.fromkeys(self.media, 0.0)

    def rows(self, rows: list[Row]) -> Generator[Row, None, None]:
        """Media are decoded a little ahead of the row in use. A skipped member becomes None."""
        tasks = [item for row in rows for item in _flat(self._tasks(row))]
        pace = self._pace([task for _, task in tasks[:TYPICAL_TASKS]])
        with closing(self._ahead.map(self._decode_ahead, iter(tasks), pace)) as results:
            for given in rows:
                row = given | {n: self._filled(given, n, results) for n in self._present(given)}
                sounds = [(n, row[n]) for n in self.media if hasattr(row.get(n), "was_read")]
                yield row
                for name, sound in sounds:
                    self._sound_demand[name] += (sound.was_read - self._sound_demand[name]) / 8

    def kept_rows(self, rows: list[Row]) -> Generator[Row | Skipped, None, None]:
        """`rows` for a stream, which leaves out a row if one of its columns is corrupt."""
        with closing(self.rows(rows)) as decoded:
            for row, given in zip(decoded, rows, strict=True):
                lost = [given[n] for n in self._present(row) if row[n] is None and given[n]]
                yield Skipped(Encoded.of(lost[0]).context.refills) if lost else row

    def batch(self, batch: Row) -> Row:
        """The batch's columns of media, each decoded at once."""
        names = self._present(batch)
        shown = [*names, *(name for name in (KEY, URL) if name in batch)]
        rows = as_dicts(shown, [batch[name] for name in shown], count=0)
        tasks = list(map(self._tasks, rows))
        return {n: self._column(rows, n, [t for row in tasks for t in row[n]]) for n in names}

    def table(self, table: pa.Table) -> Row:
        """`batch` for the columns of a table."""
        batch = {name: table[name].to_pylist() for name in {KEY, URL} & {*table.column_names}}
        for name, feature in self.media.items():
            # Copying every file first, or joining the chunks, would keep the threads waiting.
            in_place = self._is_dense(feature)
            chunks = table[name].chunks if in_place else [one_array(table[name])]
            batch[name] = [v for c in chunks for v in python_values(c, feature, in_place)]
        return self.batch(batch)

    def _present(self, row: Row) -> list[str]:
        return [name for name in self.media if name in row]

    def _filled(self, row: Row, name: str, results: Iterator[Any]) -> Any:
        return map_media(row[name], self.media[name], lambda *_: next(results))

    def _column(self, rows: list[Row], name: str, tasks: list[Task]) -> Any:
        pace = self._pace(tasks[:TYPICAL_TASKS])
        if tasks and all(self._is_dense(task.feature) and is_stored(task.value) for task in tasks):
            assert self._tensors
            empty = partial(self._tensors.empty, len(tasks), tasks[0].feature)
            arrays = stacked(self._array, tasks, pace, empty)
            values = np.array([row[name] for row in rows], object)
            if isinstance(arrays, np.ndarray) and all(map(is_stored, values.flat)):
                return Dense(arrays.reshape(*values.shape, *arrays.shape[1:]))
            decoded = [None if array is None else Dense(array) for array in arrays]
        else:
            decoded = at_once(self._decode, tasks, pace)
        results = iter(decoded)
        return [self._filled(row, name, results) for row in rows]

    # One task

    def _decode_ahead(self, item: tuple[str, Task]) -> Any:
        """Sound is decoded when it is asked for, unless nearly all of its column has been."""
        name, task = item
        value = self._decode(task)
        if self._sound_demand[name] > 0.75 and hasattr(value, "was_read"):
            value.decode_if_lossless()
        return value

    def _decode(self, task: Task) -> Any:
        value, feature, _, draw = task
        if self._keeps and self._keeps(value, feature):
            return value
        if not isinstance(feature, OurMedia):
            return feature.decode_example(value, token_per_repo_id=self._tokens)
        if not (self._is_dense(feature) and is_stored(value)):
            return feature.cast(value, draw, self._tokens)
        if (array := self._array(task)) is None:
            return None
        if feature.keywords:  # A DataLoader then stacks rows by plain copies.
            array = np.ascontiguousarray(array)
        return Dense(np.require(array, requirements="W"))

    def _array(self, task: Task) -> Any:
        assert self._tensors
        array = task.feature.array(task.value)
        return None if array is None else self._tensors.oriented(array, task.feature)

    def _is_dense(self, feature: Any) -> bool:
        return bool(self._tensors and isinstance(feature, OurMedia) and feature.gives_arrays)

    # The tasks of a row

    def _tasks(self, row: Row) -> dict[str, list[Task]]:
        tasks = {name: _tasks_in(row, name, self.media[name]) for name in self._present(row)}
        return tasks | self._drawn(tasks, row) if self._drawing else tasks

    def _drawn(self, tasks: dict[str, list[Task]], row: Row) -> dict[str, list[Task]]:
        """All of a sample's values share a draw, but each further view of a member has its own."""
        seeds = (_encoded(task).context.seed for _, task in _flat(tasks))
        shared = next(filter(None, seeds), None)
        drawn: dict[str, list[Task]] = {}
        row_number, is_batch = next(self._row_numbers), isinstance(row.get(KEY), list)
        seen: list[object] = []
        for name in filter(tasks.__contains__, self._drawing):
            members = [(task.feature._type, _encoded(task)) for task in tasks[name]]
            is_random = any(_is_random(leaf) for leaf in leaves(self.media[name]))
            view = seen.count(members) if all(member for _, member in members) else 0
            seen += [members] if is_random else []
            drawn[name] = []
            for task in tasks[name]:
                context, seed = _encoded(task).context, ""
                if is_random:
                    # In a batch of a stream, each value is from another sample, and knows which.
                    seed = (context.seed if task.place else None) or shared or ""
                    batch_place = task.place[: getattr(task.feature, "batch_axes", 0) or is_batch]
                    seed = seed or f"{self._fresh_seed} {row_number} {batch_place}"
                draw = Draw(f"{seed} {view}", context.aspect)
                value = Encoded.of(task.value, draw=draw) if is_stored(task.value) else task.value
                drawn[name].append(Task(value, task.feature, task.place, draw))
        return drawn

    @cached_property
    def _fresh_seed(self) -> str:
        return fresh_seed()

    def _pace(self, typical: list[Task]) -> Pace:
        stored = [task.value for task in typical if is_stored(task.value)]
        if len(stored) < 2:
            return Pace(1)
        references = [Reference.parse(value["path"]) for value in stored if is_reference(value)]
        # Asked for one core, `threads_for` gives more only where the network sets the pace.
        waiting = max(
            (threads_for(r.shard, 1, PARALLEL_REQUESTS // 2) for r in references), default=1
        )
        if waiting > 1:
            return Pace(waiting)
        size = sum(len(value["bytes"] or b"") for value in stored) + sum(r.size for r in references)
        return Pace.of(size // len(stored), self.threads)

    @cached_property
    def threads(self) -> int:
        return thread_count((origin_of(self.media) or Origin()).num_threads)


def encoded_rows(table: pa.Table, features: dict[str, Any]) -> Iterator[list[Row]]:
    """A table's rows in the columns of `features`, some at a time, with their media encoded."""
    by_size = len(table) * BYTES_AT_ONCE // (table.nbytes + 1) if len(table) > 64 else 64
    length = max(2 * TYPICAL_TASKS, min(ROWS_AT_ONCE, by_size))
    for start in range(0, len(table), length):
        some = table.slice(start, length)
        columns = [python_values(one_array(some[name]), f) for name, f in features.items()]
        yield as_dicts(list(features), columns, len(some))


def _tasks_in(row: Row, name: str, feature: Any) -> list[Task]:
    """A value without a context takes its row's URL and key, for an error to name."""
    tasks: list[Task] = []

    def collect(value: Any, leaf: Any, place: tuple[int, ...]) -> None:
        if not isinstance(value, Encoded) and is_stored(value):
            names = (str(v) if isinstance(v := row.get(n), str) else None for n in (URL, KEY))
            value = Encoded.of(value, Context(next(names), next(names)))
        tasks.append(Task(value, leaf, place))

    map_media(row[name], feature, collect)
    return tasks


def _flat(tasks: dict[str, list[Task]]) -> Iterator[tuple[str, Task]]:
    return ((name, task) for name, column in tasks.items() for task in column)


def _encoded(task: Task) -> Encoded:
    """The task's value as it was stored, which is empty where that is not known."""
    if isinstance(task.value, Encoded):
        return task.value
    return source.value if (source := source_of(task.value)) else Encoded()


def _is_random(feature: Any) -> bool:
    return bool(getattr(feature, "keywords", None) and feature.keywords.is_random)


def _decoded_size(value: Any) -> int:
    if isinstance(value, PIL.Image.Image):
        return value.width * value.height * (1 if value.mode in ("1", "L", "P") else 4)
    value = value.array if isinstance(value, Dense) else getattr(value, "channels", value)
    return getattr(value, "nbytes", 0)
