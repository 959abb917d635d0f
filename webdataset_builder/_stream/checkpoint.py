"""A checkpoint: how far one worker has come. Its JSON is a stored format."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._index.shard import Position
from .._order.epoch import ORDER_VERSION, Cut, Division
from .._order.stretches import Stretches
from .identity import Identity

STATE_VERSION = 3

State = Mapping[str, Any]


class ShortBatch(NamedTuple):
    """Under `bucket_by`, the last batch of an epoch, which the next epoch fills up."""

    lacks: int = 0
    measure: float = 0.0
    aspect: float = 1.0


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
    """The rows that were handed out after the place named above."""
    due: str = ""
    """Under `bucket_by`, a bit for each sample of the window: 1 if it is yet to be handed out."""
    short: ShortBatch = ShortBatch()
    """That of the epoch before, and after the last window that of this one."""

    def as_json(self) -> dict[str, Any]:
        positions = [
            {name: value for name, value in position._asdict().items() if value is not None}
            for position in self.positions
        ]
        dealt = {str(repeats): share._asdict() for repeats, share in self.dealt.items()}
        return self._asdict() | {"positions": positions, "dealt": dealt, "short": [*self.short]}

    @staticmethod
    def of_json(fields: State) -> "Checkpoint":
        positions = [Position(**position) for position in fields["positions"]]
        dealt = {int(repeats): Dealt(**share) for repeats, share in fields["dealt"].items()}
        short = ShortBatch(*fields["short"])
        return Checkpoint(**{**fields, "positions": positions, "dealt": dealt, "short": short})


START = Checkpoint()


def upgraded(state: State, identity: Identity, epoch: int) -> State:
    """A stream's state of any version, in today's form. `epoch` is that of its dataset."""
    check_version(state)
    if state["version"] == 1:
        identity.check_paths(state, state["shards"])
        rows, lap, lanes, window, steps, in_window = state["checkpoint"] or (0, 0, [], 0, 0, 0)
        checkpoint = Checkpoint(
            lap=lap,
            rows=rows - in_window,
            # The stamps are dropped, since those of remote shards came from their ETags.
            positions=[Position(*lane)._replace(stamp=None) for lane in lanes],
            window=window,
            steps=steps,
            skip=in_window + state["rows"] + state.get("rows_since", 0),
        )
        return {
            **state,
            **dict.fromkeys(("names", "sizes", "counts", "cuts")),
            "version": STATE_VERSION,
            "epoch": state["epoch"] if state["shuffle"] else epoch,
            "checkpoint": checkpoint.as_json(),
        }
    if state["version"] == 2:
        fields = START.as_json() | state["checkpoint"]
        return {**state, "version": STATE_VERSION, "checkpoint": fields}
    return state


def check_version(state: State) -> None:
    if not 1 <= state["version"] <= STATE_VERSION:
        raise _unknown(f"version {state['version']}")


def division_in(state: State, cuts: tuple[Cut, ...]) -> Division:
    rank, world_size, remainder = state["rank"], state["world_size"], state["remainder"]
    if not 1 <= (version := state["order_version"]) <= ORDER_VERSION:
        raise _unknown(f"order_version {version}")
    return Division(rank, world_size, remainder, cuts, version)


def _unknown(version: str) -> ValueError:
    cause = f"The state has {version}, which this release of webdataset-builder does not know"
    return ValueError(f"{cause}. Upgrade it.")


def cuts_text(cuts: Sequence[Cut]) -> str:
    return " ".join("/".join(map(str, cut)) for cut in cuts)


def cuts_in(text: str) -> tuple[Cut, ...]:
    return tuple(Cut(*map(int, cut.split("/"))) for cut in text.split())


def bits_text(bits: NDArray[np.bool_]) -> str:
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def bits_in(text: str) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8)).astype(bool)


def packed(stretches: Stretches) -> str:
    """Ascending stretches as text: the differences of their bounds, compressed."""
    steps = np.diff(stretches.ravel(), prepend=0).astype("<i8")
    # All first bytes, then all second bytes and so on: most of the later ones are zero.
    return base64.b64encode(zlib.compress(steps.view(np.uint8).reshape(-1, 8).T.tobytes())).decode()


def unpacked(text: str) -> Stretches:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(8, -1)
    return np.ascontiguousarray(planes.T).view("<i8").cumsum().reshape(-1, 2)
