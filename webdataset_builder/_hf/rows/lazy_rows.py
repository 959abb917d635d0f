"""One draw for a row in a cached `map`, which decodes each column only when it is asked for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from .. import internals
from ..features.encoded import source_of
from ..features.media import original_of
from .values import Row, map_media


def with_one_draw(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """The function, for which the columns in `names` are decoded together."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        return _Together(arguments[0], names).settled(function(*arguments, **keywords))

    async def call_async(*arguments: Any, **keywords: Any) -> Any:
        return _Together(arguments[0], names).settled(await function(*arguments, **keywords))

    return call_async if inspect.iscoroutinefunction(function) else call


class _Together:
    def __init__(self, row: Any, names: list[str]) -> None:
        self._row, self._names = row, names
        self._is_one_row = isinstance(row, internals.LazyRow)
        self._decoded: Row = {}
        if isinstance(row, internals.LazyDict):
            row.format = self._format

    def _format(self, name: str) -> Any:
        row = self._row
        if name not in self._names:
            return type(row).format(row, name)
        if not self._decoded:
            encoded = row.pa_table.select(self._names).to_pydict()
            self._decoded = row.formatter.features.decode_batch(encoded)
        return self._decoded[name][0] if self._is_one_row else self._decoded[name]

    def settled(self, result: Any) -> Any:
        """Once the function has changed one column, the others are stored as they were drawn too.

        Otherwise a mask would be drawn anew at each read, and no longer match its photo.
        """
        row, media = self._row, []
        if self._decoded and isinstance(result, Mapping):
            for name in filter(row.__contains__, self._names):
                column = result[name] if name in result else row[name]
                for value in [column] if self._is_one_row else column:
                    map_media(value, row.formatter.features[name], lambda v, *_: media.append(v))
        if not all(map(original_of, media)):
            for value in filter(source_of, media):
                value.decoded_from = None
        if isinstance(row, internals.LazyDict):
            del row.format  # It refers back to the row, whose pixels would wait for the collector.
        return result
