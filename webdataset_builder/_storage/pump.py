"""Read-ahead without a thread of ours: the response is received on fsspec's event loop."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import aclosing
from queue import SimpleQueue

import aiohttp

from .transport import Reply, Transient


class Pump:
    """A `Response` that starts at once, and pauses when `limit` bytes wait to be taken."""

    def __init__(
        self,
        items: AsyncGenerator[Reply | bytes, None],
        loop: asyncio.AbstractEventLoop,
        limit: int,
    ) -> None:
        self._loop, self._limit = loop, limit
        self._owner = os.getpid()
        self._queue: SimpleQueue[Reply | bytes | Exception] = SimpleQueue()
        # Each count has one writer, so no lock is needed.
        self._received = self._taken = 0
        self._paused = False
        self._room = asyncio.Event()
        task = asyncio.run_coroutine_threadsafe(self._receive(items), loop)
        # At the latest this runs at exit, while the loop still does; after that it does nothing.
        self._cancel = weakref.finalize(self, _cancel, task, self._owner)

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
        except asyncio.CancelledError:
            self._queue.put(Transient("the request was cancelled"))
            raise
        except Exception as error:
            self._queue.put(error)
        else:
            self._queue.put(StopIteration())

    def __next__(self) -> Reply | bytes:
        if os.getpid() != self._owner:
            raise Transient("the connection stayed with the parent process")
        item = self._queue.get()
        if isinstance(item, Exception):
            raise item
        self._taken += len(item) if isinstance(item, bytes) else 0
        if self._paused:
            self._loop.call_soon_threadsafe(self._room.set)
        return item

    def close(self) -> None:
        self._cancel()


def _cancel(task: Future[None], owner: int) -> None:
    if os.getpid() == owner:
        task.cancel()


async def body_of(content: aiohttp.StreamReader) -> AsyncGenerator[bytes, None]:
    try:
        while piece := await content.readany():
            yield piece
    except (aiohttp.ClientError, TimeoutError):
        # aiohttp reports a drop ahead of the bytes that came before it, but they are progress.
        content.set_exception(None)  # type: ignore[arg-type]
        yield content.read_nowait()
        raise
