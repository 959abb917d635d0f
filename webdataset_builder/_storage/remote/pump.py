"""Read-ahead: a response is received in the background, on an event loop or on a thread."""

import asyncio
import math
import os
import socket
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing, suppress
from queue import Empty, SimpleQueue
from typing import Self

from ..._threads import STOP_INTERVAL, check_stop
from .transport import SILENCE_IN_BODY, Reply, Request, Transient

THREAD_NAME = "webdataset_builder_download"
# A paused download holds a connection, and the Hub's client has 100 for the whole program.
MOST_PAUSED_THREADS = 48


class Pump:
    """A `Response` that starts at once, and pauses when `request.read_ahead` bytes wait."""

    def __init__(self, request: Request) -> None:
        self._request, self._silence = request, request.silence()
        self._owner = os.getpid()
        self._queue: SimpleQueue[Reply | bytes | Exception] = SimpleQueue()
        # Each count has one writer, so no lock is needed.
        self._received = self._taken = 0
        self._is_paused = False
        # This runs once: on `close`, or else at exit, while the background can still react.
        self._cancel_once = weakref.finalize(self, self._cancel_if_ours)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reply | bytes:
        if os.getpid() != self._owner:
            raise Transient("the connection stayed with the parent process")
        item = self._take()
        if isinstance(item, Exception):
            raise item
        if isinstance(item, Reply):
            self._silence = self._request.silence(SILENCE_IN_BODY)
        else:
            self._taken += len(item)
        if self._is_paused:
            self._wake()
        return item

    def close(self) -> None:
        self._cancel_once()

    def _take(self) -> Reply | bytes | Exception:
        for _ in range(math.ceil(self._silence / STOP_INTERVAL)):
            check_stop()
            with suppress(Empty):
                return self._queue.get(timeout=STOP_INTERVAL)
        raise Transient(f"the host was silent for {self._silence:g} s")

    def _put(self, item: Reply | bytes) -> None:
        self._received += len(item) if isinstance(item, bytes) else 0
        self._queue.put(item)

    def _must_pause(self) -> bool:
        # The flag is raised before the counts are read, so that no wake-up is missed.
        self._is_paused = True
        self._is_paused = self._received - self._taken > self._request.read_ahead
        return self._is_paused

    def _cancel_if_ours(self) -> None:
        if os.getpid() == self._owner:
            self._cancel()

    def _wake(self) -> None:
        raise NotImplementedError

    def _cancel(self) -> None:
        raise NotImplementedError


class LoopPump(Pump):
    """For aiohttp, which runs on the one event loop that fsspec keeps in each process."""

    def __init__(
        self,
        request: Request,
        items: AsyncGenerator[Reply | bytes, None],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        super().__init__(request)
        self._loop, self._room = loop, asyncio.Event()
        self._task = asyncio.run_coroutine_threadsafe(self._receive(items), loop)

    async def _receive(self, items: AsyncGenerator[Reply | bytes, None]) -> None:
        try:
            async with aclosing(items):
                async for item in items:
                    self._put(item)
                    while self._must_pause():
                        await self._room.wait()
                        self._room.clear()
        except asyncio.CancelledError:
            self._queue.put(Transient("the request was cancelled"))
            raise
        except Exception as error:
            self._queue.put(error)
        else:
            self._queue.put(StopIteration())

    def _wake(self) -> None:
        self._loop.call_soon_threadsafe(self._room.set)

    def _cancel(self) -> None:
        self._task.cancel()


class ThreadPump(Pump):
    """For the Hub's client, which blocks."""

    def __init__(
        self,
        request: Request,
        receive: Callable[["ThreadPump"], Generator[Reply | bytes, None, None]],
    ) -> None:
        super().__init__(request)
        self.socket: socket.socket | None = None
        """`receive` puts its socket here while it owns it, so that `close` can interrupt a read."""
        self._must_stop = False
        self._room: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(None, self._receive, THREAD_NAME, [receive], daemon=True)
        self._thread.start()

    def _receive(
        self, receive: Callable[["ThreadPump"], Generator[Reply | bytes, None, None]]
    ) -> None:
        try:
            with closing(receive(self)) as items:
                for item in items:
                    self._put(item)
                    while not self._must_stop and self._must_pause():
                        self._pause()
                    if self._must_stop:
                        raise Transient("the connection was given up to another download")
        except Exception as error:
            self._queue.put(error)
        else:
            self._queue.put(StopIteration())

    def _pause(self) -> None:
        _paused[self] = None
        if len(_paused) > MOST_PAUSED_THREADS:
            free_a_connection()
        self._room.get()
        _paused.pop(self, None)

    def _wake(self) -> None:
        self._room.put(None)

    def _stop(self) -> None:
        self._must_stop = True
        self._wake()

    def _cancel(self) -> None:
        self._stop()
        if connection := self.socket:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        # A fork must not meet the thread as it returns its connection, for which it takes a lock.
        if (connection or self._received) and self._thread is not threading.current_thread():
            self._thread.join(1)


_paused: dict[ThreadPump, None] = {}


def free_a_connection() -> None:
    """Ends the download that has been paused longest. Its reader will resume at the next byte."""
    for pump in list(_paused):
        if _paused.pop(pump, True) is None and pump._owner == os.getpid():
            pump._stop()
            return
