"""A checkpoint: how far one worker has come. Its JSON is a stored format."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._index.shard import Position
from .._order.stretches import Stretches

STATE_VERSION = 2


class Dealt(NamedTuple):
    """A worker's share of the samples that an earlier run left. It replaces the usual share."""

    stretches: str
    """The places of its samples, in the form that `packed` gives."""
    dropped: str
    """Samples that no worker reads under `remainder="drop"`, unless they are dealt once more."""
    landmarks: Sequence[Sequence[int]]
    """Positions at which to enter shards that have no index: shard, sample, offset, key, stamp."""


class Checkpoint(NamedTuple):
    repeats: int = 0
    """The epochs that an endless stream has finished."""
    dealt: Mapping[int, Dealt] = {}
    """The shares that `resume` dealt for this epoch and later ones, by their `repeats`."""
    lap: int = 0
    """0 while the share is read. Later laps repeat rows, to make up for those that were skipped."""
    rows: int = 0
    """The number of rows that were handed out in this epoch."""
    left: int | None = None
    """The number of samples that `resume` would deal anew, or None if it has to count them."""
    positions: Sequence[Position] = ()
    """One for each lane, at the start of the window. Without `shuffle` there is one lane."""
    window: int = 0
    steps: int = 0
    """The batches that the window is cut into. 0 if that is not decided yet."""
    slot: int = 0
    """The first slot of the window that has not been handed out."""
    skip: int = 0
    """The rows that were handed out after the place named above. Only version 1 has any."""

    def as_json(self) -> dict[str, Any]:
        positions = [
            {name: value for name, value in position._asdict().items() if value is not None}
            for position in self.positions
        ]
        dealt = {str(repeats): share._asdict() for repeats, share in self.dealt.items()}
        return self._asdict() | {"positions": positions, "dealt": dealt}


def check_version(state: Mapping[str, Any]) -> None:
    if state["version"] not in (1, STATE_VERSION):
        raise ValueError(
            f"The state has version {state['version']}, which this release of "
            "webdataset-builder does not know. Upgrade it."
        )


def checkpoint_in(state: Mapping[str, Any]) -> Checkpoint:
    check_version(state)
    if state["version"] == 1:
        return _from_version_1(state["checkpoint"], state["rows"])
    fields = state["checkpoint"]
    positions = [Position(**position) for position in fields["positions"]]
    dealt = {int(repeats): Dealt(**share) for repeats, share in fields["dealt"].items()}
    return Checkpoint(**fields | {"positions": positions, "dealt": dealt})


def _from_version_1(fields: Sequence[Any] | None, skip: int) -> Checkpoint:
    rows, lap, lanes, window, steps, rows_of_window = fields or (0, 0, [], 0, 0, 0)
    return Checkpoint(
        lap=lap,
        rows=rows - rows_of_window,
        positions=[Position(*lane) for lane in lanes],
        window=window,
        steps=steps,
        skip=skip + rows_of_window,
    )


def packed(stretches: Stretches) -> str:
    """Ascending stretches as text: the differences of their bounds, compressed."""
    steps = np.diff(stretches.ravel(), prepend=0).astype("<i8")
    # All first bytes, then all second bytes and so on: most of the later ones are zero.
    return base64.b64encode(zlib.compress(steps.view(np.uint8).reshape(-1, 8).T.tobytes())).decode()


def unpacked(text: str) -> Stretches:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(8, -1)
    return np.ascontiguousarray(planes.T).view("<i8").cumsum().reshape(-1, 2)
