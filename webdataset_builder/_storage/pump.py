"""Read-ahead without a thread of ours: the response is received on fsspec's event loop."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from queue import SimpleQueue

from .transport import Reply


class Pump:
    """A `Response` that starts at once, and pauses when `limit` bytes wait to be taken."""

    def __init__(
        self,
        items: AsyncGenerator[Reply | bytes, None],
        loop: asyncio.AbstractEventLoop,
        limit: int,
    ) -> None:
        self._loop, self._limit = loop, limit
        self._queue: SimpleQueue[Reply | bytes | Exception] = SimpleQueue()
        # Each count has one writer, so no lock is needed.
        self._received = self._taken = 0
        self._paused = False
        self._room = asyncio.Event()
        self._task = asyncio.run_coroutine_threadsafe(self._receive(items), loop)

    async def _receive(self, items: AsyncGenerator[Reply | bytes, None]) -> None:
        try:
            async with aclosing(items):
                async for item in items:
                    self._received += len(item) if isinstance(item, bytes) else 0
                    self._queue.put(item)
                    self._paused = True
                    while self._received - self._taken > self._limit:
                        await self._room.wait()
                        self._room.clear()
                    self._paused = False
        except Exception as error:
            self._queue.put(error)
        else:
            self._queue.put(StopIteration())

    def __next__(self) -> Reply | bytes:
        item = self._queue.get()
        if isinstance(item, Exception):
            raise item
        self._taken += len(item) if isinstance(item, bytes) else 0
        if self._paused:
            self._loop.call_soon_threadsafe(self._room.set)
        return item

    def close(self) -> None:
        # Does not wait: in a forked child, and at exit, the loop no longer runs.
        self._task.cancel()
