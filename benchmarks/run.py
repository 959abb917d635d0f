"""What a task is given, and the steps that must be the same for every contender.

Standard library only: DALI's environment imports this too.
"""

import json
import tarfile
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

BATCH = 256
SIDE = 224
LOADER_BATCH = 64
LOADER_WORKERS = 2
SHUFFLE_BUFFER = 1000
DISTINCT_DICTS = 64
SHARD_SIZE = 500_000_000
LEAST_SIMILARITY = 0.9  # keeps a tenth of the samples
CLIP_SIZE = 1_000_000
CLIP_FRAMES = 16
CLIP_BATCH = 8
SPEECH_RATE = 16_000
SPEECH_SAMPLES = 8 * SPEECH_RATE

Row = Mapping[str, Any]


class Layout(NamedTuple):
    fields: list[str]
    small: str  # the column that a job on metadata keeps
    collated: list[str]  # the columns that torch's default collation can batch


# By the name of the workload's sample generator.
LAYOUTS = {
    "text": Layout(["cls", "json", "txt"], "cls", ["cls", "txt"]),
    "images": Layout(["jpg", "json", "txt"], "json", ["jpg", "txt"]),
    "photos": Layout(["jpg", "cls"], "cls", ["jpg", "cls"]),
    "large": Layout(["jpg", "cls"], "cls", ["jpg", "cls"]),
    "real": Layout(["jpg", "cls"], "cls", ["jpg", "cls"]),
    "real_large": Layout(["jpg", "cls"], "cls", ["jpg", "cls"]),
    "arrays": Layout(["cls", "latent.npy"], "cls", ["cls", "latent.npy"]),
    "audio": Layout(["flac", "json"], "json", []),
    "speech": Layout(["flac", "json"], "json", []),
    "videos": Layout(["cls", "mp4"], "cls", []),
    "clips": Layout(["json", "mp4"], "json", []),
    "scored_clips": Layout(["json", "mp4"], "json", []),
}


@dataclass
class Run:
    shards: list[str]  # paths or URLs
    samples: int
    kind: str  # a key of LAYOUTS
    scratch: str  # an empty folder, on tmpfs where there is one
    options: dict[str, Any]  # keywords for the load call, or the crop of a job that resizes
    indexes: list[str] | None = None  # one for each shard, in DALI's format
    score: float | None = field(default=None, init=False)  # set by a task that measures quality
    started: float = field(default=0, init=False)

    def start_clock(self) -> None:
        """A task may call this again, to leave out what it has done so far."""
        self.started = time.perf_counter()

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.kind]


def count(rows: Iterable[object]) -> int:
    return sum(1 for _ in rows)


def count_decoded(run: Run, rows: Iterable[Row]) -> int:
    """Count rows, asking each for its pixels or sound so that a lazy decoder gains nothing."""
    if run.kind == "images":
        return count(row["jpg"].load() for row in rows)
    if run.kind == "audio":
        return count(row["flac"]["array"] for row in rows)
    return count(rows)


def count_batched(batches: Iterable[Row]) -> int:
    return sum(len(batch["__key__"]) for batch in batches)


def count_resized(batches: Iterable[Row]) -> int:
    return _count_alike(batches, "jpg", (3, SIDE, SIDE), 1)


def count_speech(batches: Iterable[Row]) -> int:
    return _count_alike(batches, "flac", (1, SPEECH_SAMPLES), 4)


def count_clips(batches: Iterable[Row]) -> int:
    return _count_alike(batches, "mp4", (CLIP_FRAMES, 3, SIDE, SIDE), 1)


def _count_alike(batches: Iterable[Row], name: str, shape: tuple[int, ...], item_size: int) -> int:
    """Count rows, and make sure that every contender has made the same tensors of them."""
    total = 0
    for tensor in (batch[name] for batch in batches):
        if tensor.shape[1:] != shape or tensor.element_size() != item_size:
            raise ValueError(f"a batch has the shape {tensor.shape} and the type {tensor.dtype}")
        total += len(tensor)
    return total


def plain_dicts(run: Run) -> Iterator[Row]:
    """As many samples as the shards hold, for a writer. The first few repeat, to cost no time."""
    decoders = {"cls": int, "json": json.loads, "txt": bytes.decode}
    samples: dict[str, dict[str, Any]] = {}
    with tarfile.open(run.shards[0]) as tar:
        for member in islice(tar, DISTINCT_DICTS * len(run.layout.fields)):
            key, _, name = member.name.partition(".")
            data = tar.extractfile(member).read()
            samples.setdefault(key, {})[name] = decoders.get(name, bytes)(data)
    for position, sample in zip(range(run.samples), cycle(samples.values())):
        yield {"__key__": f"{position:09d}", **sample}


def count_indexed(folder: str) -> int:
    """The samples that a folder of DALI indexes declares in its first lines."""
    return sum(int(path.read_text().split(maxsplit=2)[1]) for path in Path(folder).glob("*.idx"))


def is_even(row: Row) -> bool:
    return int(row["__key__"]) % 2 == 0


def is_similar(row: Row) -> bool:
    return row["json"]["similarity"] > LEAST_SIMILARITY


def number(row: Row) -> dict[str, int]:
    return {"number": int(row["__key__"])}


def numbers(batch: Row) -> dict[str, list[int]]:
    return {"number": [int(key) for key in batch["__key__"]]}
