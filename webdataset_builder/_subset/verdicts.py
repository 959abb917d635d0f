"""Which samples of a shard are in the subset, and the form in which that is kept in the cache.

Version 1 is JSON, compressed with zlib for the sake of its checksum: the `count` of samples, one
bit for each in `kept`, in hexadecimal, and the `problems` by the number of their sample.
"""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._errors import SampleError, SchemaError, WebDatasetError, logger
from .._storage.atomic import write_atomically
from .._tar.buffers import Mask

VERDICT_VERSION = 1
_FACTS = ("cause", "remedy", "key", "member", "offset")


class Verdict(NamedTuple):
    kept: Mask
    problems: dict[int, WebDatasetError]
    """Samples that could not be judged. They count, and follow `on_error` when they are read."""

    @staticmethod
    def join(verdicts: Sequence["Verdict"]) -> "Verdict":
        problems: dict[int, WebDatasetError] = {}
        first = 0
        for verdict in verdicts:
            problems |= {first + sample: error for sample, error in verdict.problems.items()}
            first += len(verdict.kept)
        return Verdict(np.concatenate([np.empty(0, bool), *(v.kept for v in verdicts)]), problems)

    def kept_problems(self, first: int = 0) -> dict[int, WebDatasetError]:
        """The problems by their number among the kept samples, which starts at `first`."""
        numbers = first - 1 + self.kept.cumsum() if self.problems else self.kept
        return {int(numbers[sample]): error for sample, error in self.problems.items()}


def read_verdict(path: Path) -> Verdict | None:
    """None if the file is absent or damaged."""
    try:
        stored = json.loads(zlib.decompress(path.read_bytes()))
    except (OSError, zlib.error):
        return None
    bits = np.frombuffer(bytes.fromhex(stored["kept"]), np.uint8)
    problems: dict[int, WebDatasetError] = {
        int(sample): (SchemaError if is_misfit else SampleError)(**facts)
        for sample, (is_misfit, facts) in stored["problems"].items()
    }
    return Verdict(np.unpackbits(bits, count=stored["count"]).view(bool), problems)


def keep_verdict(path: Path, verdict: Verdict) -> None:
    stored = {
        "version": VERDICT_VERSION,
        "count": len(verdict.kept),
        "kept": np.packbits(verdict.kept).tobytes().hex(),
        "problems": {
            sample: [isinstance(error, SchemaError), {n: getattr(error, n) for n in _FACTS}]
            for sample, error in verdict.problems.items()
        },
    }
    try:
        with write_atomically(path) as file:
            file.write(zlib.compress(json.dumps(stored).encode()))
    except OSError as error:
        logger.warning("Cannot keep which samples of a shard pass the filter: %s", error)
