"""Media decoded on threads, where that pays."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from ..._errors import WebDatasetError
from ..._index.references import Reference
from ..._storage.storage import threads_for
from ..._tar.keys import KEY, URL
from ..._threads import PARALLEL_REQUESTS, map_all, ordered_map, thread_count
from ..features.base import Origin
from ..features.media import OurMedia, is_reference, is_stored

T = TypeVar("T")
R = TypeVar("R")
Tokens = dict[str, Any] | None
"""Hub tokens by repository, for the media of another dataset that was joined to ours."""

# Smaller members spend their time in Python, where threads only get in each other's way.
SMALLEST_FOR_THREADS = 4 << 10
TASK_BYTES = 256 << 10


class Pace(NamedTuple):
    threads: int
    items_per_task: int


def pace_for(examples: Sequence[Any], origin: Origin) -> Pace:
    """`examples` are the encoded values of a typical item."""
    stored = list(filter(is_stored, examples))
    references = [Reference.parse(value["path"]) for value in stored if is_reference(value)]
    # Asked for one core, `threads_for` gives more only where the network sets the pace.
    waiting = max((threads_for(r.shard, 1, PARALLEL_REQUESTS // 2) for r in references), default=1)
    if waiting > 1:
        return Pace(waiting, 1)
    size = sum(len(value["bytes"] or b"") for value in stored) + sum(r.size for r in references)
    if size < SMALLEST_FOR_THREADS:
        return Pace(1, 1)
    return Pace(thread_count(origin.num_threads), TASK_BYTES // size)


def decode_in_order(
    decode: Callable[[T], R], items: Sequence[T], pace: Pace
) -> Generator[R, None, None]:
    """`map(decode, items)`."""
    threads, step = pace.threads, max(1, min(pace.items_per_task, len(items) // pace.threads))
    if threads == 1 or len(items) < 2:
        yield from map(decode, items)
        return

    def task(start: int) -> tuple[list[R], Exception | None]:
        results = []
        try:
            for item in items[start : start + step]:
                results.append(decode(item))
        except Exception as error:
            return results, error
        return results, None

    with closing(ordered_map(task, range(0, len(items), step), threads)) as tasks:
        for results, error in tasks:
            yield from results
            if error:
                raise error


class Demand:
    """Sound is decoded when it is asked for. Where nearly all of it is, threads do so ahead."""

    def __init__(self) -> None:
        self._share = 0.0

    def note(self, value: Any) -> None:
        """Called once the loop is done with a value."""
        if hasattr(value, "was_read"):
            self._share += (value.was_read - self._share) / 8

    def meet(self, value: Any) -> Any:
        if self._share > 0.75 and hasattr(value, "was_read"):
            value.decode_if_lossless()
        return value


def decode_all(values: list[Any], feature: Any, tokens: Tokens = None) -> list[Any]:
    def decode(value: Any) -> Any:
        return None if value is None else feature.decode_example(value, token_per_repo_id=tokens)

    if not isinstance(feature, OurMedia):
        return list(map(decode, values))
    example = next((value for value in values if value is not None), None)
    return map_all(decode, values, pace_for([example], feature.origin).threads)


def name_sample(error: WebDatasetError, row: Any) -> None:
    """A media value knows its member. The row around it may know the shard and the key."""
    if error.shard is None and isinstance(row.get(URL), str):
        error.in_shard(row[URL])
    if error.key is None and isinstance(row.get(KEY), str):
        error.key = str(row[KEY])


def name_sample_in(error: WebDatasetError, batch: Any) -> None:
    keys = list(batch.get(KEY, ()))
    for number, key in enumerate(keys):
        if (error.member or "").startswith((f"{key}.", f"{key}/")):
            name_sample(error, {name: batch[name][number] for name in (KEY, URL) if name in batch})
            return
