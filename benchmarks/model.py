"""The words the harness is written in: a job has sides, and measuring one side gives a result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Side:
    contender: str  # a module of `benchmarks.contenders`
    task: str
    options: dict[str, Any] = field(default_factory=dict)  # as in `Run`
    label: str = ""  # needed where one contender runs on two sides
    local: bool = False  # reads from disk even in a remote job
    indexed: bool = False  # is given indexes that were made beforehand

    @property
    def name(self) -> str:
        return self.label or self.contender


@dataclass(frozen=True)
class Measurement:
    seconds: float
    rows: int
    heap: int  # bytes at the peak, beyond what the imports hold
    score: float | None
    shard_bytes: int
    stored_bytes: int
    served_bytes: int
    requests: int


@dataclass(frozen=True)
class Figure:
    """A column of a job's table, beside seconds and ratios."""

    name: str
    format: str
    compute: Callable[[Measurement], float | None]


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    workloads: tuple[str, ...]  # none for a job that reads no shards
    sides: tuple[Side, ...]  # ratios are taken against the first
    figures: tuple[Figure, ...]
    shards: int | None = None  # read only this many shards of each workload
    prepare: str | None = None  # a task that runs first, in another process and off the clock
    cold: bool = False
    remote: bool = False


@dataclass
class Result:
    """One side of one job on one workload, as the JSON output holds it."""

    job: str
    workload: str
    side: str
    error: str | None = None
    seconds: float | None = None  # the median
    runs: list[float] = field(default_factory=list)
    rows: int | None = None
    figures: dict[str, float] = field(default_factory=dict)  # medians
