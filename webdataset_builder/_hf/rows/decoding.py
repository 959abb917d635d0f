"""Decodes the media of rows and batches, for streams and caches alike.

A column's media values, however they are nested, become one flat list of tasks. `_media` runs them
on threads, and each result takes the place of its value.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property, partial
from itertools import chain, compress, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import pyarrow as pa

from ..._index.references import Reference
from ..._media.files import pixel_count
from ..._media.jpeg import run_jobs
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
from ..features.media import Image, OurMedia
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
    column: str
    row: int
    place: tuple[int, ...] = ()
    """Its number in each of the lists around it."""
    draw: Draw | None = None


class Skipped(NamedTuple):
    """Stands for a row that is left out because its media are corrupt."""

    refills: bool
    is_like_last: bool
    """Whether the last row that was kept is of a batch of the same aspect, and so can stand in."""


class Decoder:
    """With `tensors`, rows come in their format, and columns ready for `Tensors.value`."""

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
        self._tensors, self._origin = tensors, origin_of(self.media) or Origin()
        # The columns that have keywords, and whether those are random.
        self._drawing = {n: _is_random(f) for n, f in self.media.items() if has_keywords(f)}
        self._ahead = Ahead(_foreseen_size, _decoded_size)
        self._draws_so_far = 0
        self._last_kept: Row = {}
        self._lost: Task | None = None
        """A task of the latest row whose member was skipped."""
        self._sound_demand = dict.fromkeys(self.media, 0.0)

    def rows(self, rows: list[Row]) -> Generator[Row, None, None]:
        """Media are decoded a little ahead of the row in use. A skipped member becomes None."""
        batch = {name: [row.get(name) for row in rows] for name in (*self.media, KEY, URL)}
        tasks = sorted(chain(*self._tasks(batch).values()), key=attrgetter("row"))
        with closing(self._ahead.map(self._decode_ahead, tasks, self._pace(tasks))) as decoded:
            results = map(self._noted, tasks, decoded)
            for given in rows:
                self._lost = None
                row = given | {n: self._filled(given[n], n, results) for n in self._present(given)}
                sounds = [(n, row[n]) for n in self.media if hasattr(row.get(n), "was_read")]
                if self._tensors:
                    row |= {name: self._tensors.value(row[name]) for name in self._present(row)}
                yield row
                for name, sound in sounds:
                    self._sound_demand[name] += (sound.was_read - self._sound_demand[name]) / 8

    def kept_rows(self, rows: list[Row]) -> Generator[Row | Skipped, None, None]:
        """`rows` for a stream, which leaves out a row if any of its media is corrupt."""
        with closing(self.rows(rows)) as decoded:
            for row, given in zip(decoded, rows, strict=True):
                if self._lost:
                    context = _encoded(self._lost.value).context
                    refills = context.refills if context.pass_name else self._origin.refills
                    yield Skipped(refills, context.aspect == self._last_aspect())
                else:
                    self._last_kept = given
                    yield row

    def _noted(self, task: Task, result: Any) -> Any:
        self._lost = self._lost or (task if result is None else None)
        return result

    def _last_aspect(self) -> float | None:
        values = (self._last_kept.get(name) for name in self.media)
        return next((v.context.aspect for v in values if isinstance(v, Encoded)), None)

    def batch(self, batch: Row) -> Row:
        """The batch's columns of media, each decoded at once."""
        return {n: self._column(batch[n], n, tasks) for n, tasks in self._tasks(batch).items()}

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

    def _filled(self, value: Any, name: str, results: Iterator[Any]) -> Any:
        return map_media(value, self.media[name], lambda *_: next(results))

    def _column(self, column: list[Any], name: str, tasks: list[Task]) -> Any:
        pace = self._pace(tasks)
        if tasks and all(self._is_dense(task.feature) and is_stored(task.value) for task in tasks):
            assert self._tensors
            empty = partial(self._tensors.empty, len(tasks), tasks[0].feature)
            are_images = all(isinstance(task.feature, Image) for task in tasks)
            write = partial(self._write_jpegs, tasks) if are_images else None
            arrays = stacked(self._array, tasks, pace, empty, write)
            values = np.array(column, object)
            if isinstance(arrays, np.ndarray) and all(map(is_stored, values.flat)):
                return Dense(arrays.reshape(*values.shape, *arrays.shape[1:]))
            decoded = [None if array is None else Dense(array) for array in arrays]
        else:
            decoded = at_once(self._decode, tasks, pace)
        results = iter(decoded)
        return [self._filled(value, name, results) for value in column]

    def _write_jpegs(self, tasks: list[Task], batch: Any, run: range) -> list[int]:
        """Has the kernel make what it can of a run's images. The others' numbers are returned."""
        assert self._tensors
        batch = self._tensors.channels_last(batch, tasks[0].feature)
        jobs = {n: tasks[n].feature.job(tasks[n].value) for n in run}
        fitting = {n: job for n, job in jobs.items() if job and job.fits(batch[n])}
        written = run_jobs(list(fitting.values()), [batch[n] for n in fitting])
        return sorted(set(run).difference(compress(fitting, written)))

    # One task

    def _decode_ahead(self, task: Task) -> Any:
        """Sound is decoded lazily, unless the user has read most of the column's recent sounds."""
        value = self._decode(task)
        if self._sound_demand[task.column] > 0.75 and hasattr(value, "was_read"):
            value.decode_if_lossless()
        return value

    def _decode(self, task: Task) -> Any:
        value, feature, draw = task.value, task.feature, task.draw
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
        takes_arrays = self._tensors and self._tensors.takes_arrays
        return bool(takes_arrays and isinstance(feature, OurMedia) and feature.gives_arrays)

    # The tasks of a batch

    def _tasks(self, batch: Row) -> dict[str, list[Task]]:
        """All of a sample's values share a draw, but each further view of a member has its own."""
        tasks = {name: _tasks_in(batch, name, self.media[name]) for name in self._present(batch)}
        random = [name for name in tasks if self._drawing.get(name)]
        seeds = _seeds_by_row(chain(*tasks.values())) if random else {}
        views = _views([tasks[name] for name in random]) if len(random) > 1 else {}
        # After the method `batch`, the items of a row's outer lists are different samples.
        is_nested = isinstance(next(iter(batch.get(KEY, ())), None), list)

        def drawn(task: Task) -> Task:
            value, feature, name, row, place, _ = task
            context, seed = _encoded(value).context, ""
            if self._drawing[name]:
                own = (context.seed if place else None) or seeds.get(row)
                sample = place[: getattr(feature, "batch_axes", 0) or is_nested]
                seed = own or f"{self._fresh_seed} {self._draws_so_far} {row} {sample}"
            draw = Draw(f"{seed} {views.get((name, row), 0)}", context.aspect)
            value = Encoded.of(value, draw=draw) if is_stored(value) else value
            return Task(value, feature, name, row, place, draw)

        self._draws_so_far += 1
        return {n: list(map(drawn, ts)) if n in self._drawing else ts for n, ts in tasks.items()}

    @cached_property
    def _fresh_seed(self) -> str:
        return fresh_seed()

    def _pace(self, tasks: list[Task]) -> Pace:
        stored = [task.value for task in tasks[:TYPICAL_TASKS] if is_stored(task.value)]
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
        return thread_count(self._origin.num_threads)


def encoded_rows(
    table: pa.Table, features: dict[str, Any], tensors: Tensors | None = None
) -> Iterator[list[Row]]:
    """A table's rows, some at a time. Media stay encoded, and `tensors` converts the rest."""
    by_size = len(table) * BYTES_AT_ONCE // (table.nbytes + 1) if len(table) > 64 else 64
    length = max(2 * TYPICAL_TASKS, min(ROWS_AT_ONCE, by_size))
    for start in range(0, len(table), length):
        some = table.slice(start, length)
        columns = [
            (tensors.items if tensors and not holds_media(f) else python_values)(
                one_array(some[name]), f
            )
            for name, f in features.items()
        ]
        yield as_dicts(list(features), columns, len(some))


def _tasks_in(batch: Row, name: str, feature: Any) -> list[Task]:
    """A value without a context takes its row's URL and key, for an error to name."""
    tasks: list[Task] = []

    def collect(value: Any, leaf: Any, place: tuple[int, ...]) -> None:
        if not isinstance(value, Encoded) and is_stored(value):
            names = (batch[n][place[0]] if n in batch else None for n in (URL, KEY))
            url, key = (str(name) if isinstance(name, str) else None for name in names)
            value = Encoded.of(value, Context(url, key))
        tasks.append(Task(value, leaf, name, place[0], place[1:]))

    for row, value in enumerate(batch[name]):
        map_media(value, feature, collect, (row,))
    return tasks


def _seeds_by_row(tasks: Iterable[Task]) -> dict[int, str | None]:
    """A row's seed is that of its first value with a context, which new values then share."""
    seeds: dict[int, str | None] = {}
    for task in tasks:
        seeds[task.row] = seeds.get(task.row) or _encoded(task.value).context.seed
    return seeds


def _views(columns: list[list[Task]]) -> dict[tuple[str, int], int]:
    """For each column and row, how many earlier columns are made of the same members."""
    views = {}
    seen: dict[int, list[object]] = defaultdict(list)
    for (name, row), tasks in groupby(chain(*columns), attrgetter("column", "row")):
        members = [(task.feature._type, _encoded(task.value)) for task in tasks]
        if all(member for _, member in members):
            views[name, row] = seen[row].count(members)
            seen[row].append(members)
    return views


def _encoded(value: Any) -> Encoded:
    """A value as it was stored, which is empty where that is not known."""
    if isinstance(value, Encoded):
        return value
    return source.value if (source := source_of(value)) else Encoded()


def _is_random(feature: Any) -> bool:
    return any(has_keywords(leaf) and leaf.keywords.is_random for leaf in leaves(feature))


def _foreseen_size(task: Task) -> int | None:
    """A file of a few kB can hold millions of pixels, and its header says so."""
    is_whole_image = isinstance(task.feature, Image) and not task.feature.keywords
    data = is_whole_image and is_stored(task.value) and task.value["bytes"]
    return 4 * pixel_count(data) if data else None


def _decoded_size(value: Any) -> int:
    if isinstance(value, PIL.Image.Image):
        return value.width * value.height * (1 if value.mode in ("1", "L", "P") else 4)
    value = value.array if isinstance(value, Dense) else getattr(value, "channels", value)
    return getattr(value, "nbytes", 0)
