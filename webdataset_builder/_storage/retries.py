"""When to try again, and when to give up."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from time import sleep
from typing import TypeVar

from .._errors import RetriesSpentError, logger, public_url
from .answers import failure_of
from .transport import Transient

T = TypeVar("T")

FIRST_PAUSE = 0.05

# This module has its own generator: a retry must not disturb the random numbers of a seeded run.
_jitter = random.SystemRandom()


@dataclass(frozen=True)
class Patience:
    """How often to try without progress, and the longest pauses between tries, in seconds."""

    read_retries: int = 20
    read_pause: float = 5
    open_tries: int = 20
    open_pause: float = 5
    unavailable_pause: float = 20
    rate_limit_pause: float = 60


@dataclass
class Retries:
    """The budget of one transfer."""

    url: str
    patience: Patience
    failures: int = 0
    """Failed tries since the last progress."""
    is_open: bool = False
    """Whether the host has answered with the file yet."""

    def wait(self, failure: Transient, offset: int = 0) -> None:
        """Sleeps until the next try is due, or raises if the budget is spent."""
        patience = self.patience
        self.failures += 1
        if self.failures > (patience.read_retries if self.is_open else patience.open_tries - 1):
            setting = f"STREAMING_{'READ' if self.is_open else 'OPEN'}_MAX_RETRIES"
            raise RetriesSpentError(
                f"the transfer failed {self.failures} times in a row, last with: {failure}",
                f"Check the connection, or raise `datasets.config.{setting}`",
                offset=offset,
            ).in_shard(self.url) from None
        longest = {429: patience.rate_limit_pause, 504: patience.unavailable_pause}.get(
            failure.status, patience.read_pause if self.is_open else patience.open_pause
        )
        # A connection that dropped after making progress is worth an immediate try.
        steps = (1 << min(self.failures - 1, 20)) - (not failure.status)
        pause = max(failure.pause or 0, min(longest, FIRST_PAUSE * steps * _jitter.uniform(1, 1.5)))
        log = logger.warning if pause >= 1 else logger.info
        url = public_url(self.url)
        log("%r at byte %d: %s; trying again in %.1f s", url, offset, failure, pause)
        sleep(pause)


def retried(look_up: Callable[[], T], url: str, patience: Patience) -> T:
    """Gives our retries to a request that another library sends, such as a listing."""
    retries = Retries(url, patience)
    while True:
        try:
            return look_up()
        except Exception as error:
            if not isinstance(failure := failure_of(error), Transient):
                raise
            retries.wait(failure)
