"""A stream's state, whose JSON is a stored format.

Its identity says what data it was saved with, and its checkpoint how far one worker had come.
"""

import base64
import re
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from .._errors import ShardError, public_url
from .._index.shard import Position, Shard
from .._order.epoch import ORDER_VERSION, Cut, Division, Span
from .._order.stretches import Stretches
from .._plan.draft import digest
from .._reader.reader import Reader
from .._subset.side_files import InFiles
from .._subset.sides import Sides

START_ANEW = "Load the dataset as it was loaded then, or start the epoch anew"

_GROUPS, _PRIME = 16, 2**31 - 1


class Identity:
    """Shards are known by name, size and count, so that they may move to another folder or host."""

    def __init__(self, reader: Reader, shards: Sequence[Shard], are_counted: bool) -> None:
        plan = reader.plan
        self._settings = {
            "shuffle": plan.order.shuffle,
            "seed": plan.order.seed,
            "bucket_by": plan.order.bucket_by,
            # Without buckets the batch size decides only the cuts, which a state holds anyway.
            "batch_size": plan.order.bucket_by and plan.order.batch_size,
            **plan.settings,
        }
        self._join_digest = partial(_join_digest, reader, shards)
        if plan.joins:
            self._settings["join"] = self._join_digest(at_once=False)
        self._urls = [shard.url for shard in shards]
        self._facts: dict[str, list[Any]] = {
            "name": list(map(file_name, self._urls)),
            "size": list(map(reader.storage.free_size, self._urls)),
            "count": [shard.count if are_counted else None for shard in shards],
        }

    @cached_property
    def fields(self) -> dict[str, Any]:
        sums = {
            f"{fact}s": None if None in values else " ".join(_sums(values, len(values)))
            for fact, values in self._facts.items()
        }
        return {**self._settings, "shard_count": len(self._urls), **sums}

    def check(self, state: Mapping[str, Any]) -> None:
        self._check_settings(state)
        for fact in self._facts:
            saved, own = state[f"{fact}s"], self.fields[f"{fact}s"]
            if saved and own and (saved != own or state["shard_count"] != len(self._urls)):
                raise self._difference(fact, saved.split(), state["shard_count"])

    def check_paths(self, state: Mapping[str, Any], saved: str) -> None:
        """Checks a state of version 1, which has one digest of the shards' paths and any counts."""
        self._check_settings(state)
        if saved not in self._digests_of_paths:
            cause = "The state was saved with other shards, or in another folder, or one has"
            raise ShardError(f"{cause} changed since the state was saved", START_ANEW)

    def _check_settings(self, state: Mapping[str, Any]) -> None:
        """Settings come before shards, since with other ones the counts differ too."""
        settings = {"filters": None, "join": None} | self._settings
        if settings["join"] not in (None, state.get("join")):
            settings["join"] = self._join_digest(at_once=True)  # The form in states of 0.1.
        require_equal(state, settings)

    def _difference(self, fact: str, saved: list[str], count: int) -> ShardError:
        first, last = _suspects(self._facts[fact], saved, count)
        names = self._facts["name"]
        first, last = min(first, len(names) - 1), min(last, len(names) - 1)
        which = "this shard" if first == last else f"some from this shard to {names[last]!r}"
        if fact != "name":
            cause = f"the {fact} of {which} has changed since the state was saved"
        elif count == len(names):
            cause = f"the state was saved with other shards: another name stood for {which}"
        else:
            cause = f"the state was saved with other shards, {count} and not {len(names)}: "
            cause += f"the lists part at {which}"
        return ShardError(cause, START_ANEW).in_shard(self._urls[first])

    @cached_property
    def _digests_of_paths(self) -> list[str]:
        def name(url: str, size: int | None) -> str:
            if size is not None:
                return f"{url} {size}"
            return re.sub(r"@[^/]+", "", url, count=1) if url[:5] == "hf://" else public_url(url)

        names = list(map(name, self._urls, self._facts["size"]))
        return [digest(names), digest(names + self._facts["count"])]


def division_digest(listed: Sequence[Span], cuts: Sequence[Cut]) -> str:
    """A planned stream's share is identified by its `cuts`, and any other by its `listed` spans."""
    return digest([[span[:3] for span in listed], [c[:2] if c.unit == 1 else c for c in cuts]])


def require_equal(state: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        # A state may lack a setting, which then counts as its default. Those are all falsy.
        if (saved := state.get(name)) != value and (saved or value):
            difference = _DIGESTS.get(name, f"{name}={saved!r}, not {value!r}")
            raise ValueError(
                f"The state was saved with {difference}. {_REMEDIES.get(name, START_ANEW)}."
            )


_DIGESTS = {
    "columns": "other columns",
    "filters": "other filters",
    "join": "other side data to join",
    "division": "another share or order of the shards (workers, nodes, batch_size or reshard)",
    "parts": "another `take` or `skip`, or on another number of workers",
}
_REMEDIES = dict.fromkeys(
    ("rank", "world_size", "remainder", "division"),
    "Load the dataset as it was loaded then, or pass the states of all ranks as `resume`",
)


def file_name(url: str) -> str:
    """The file's own name, without a signature."""
    path = url.partition("::")[0]
    path = path.partition("?")[0] if path.startswith(("http://", "https://")) else path
    name = path.replace("\\", "/").rpartition("/")[2]
    return unquote(name) if "%" in name else name


def _join_digest(reader: Reader, shards: Sequence[Shard], at_once: bool) -> str:
    """Side files are known by their names, and by the content of the first, so they may move."""
    joins = reader.plan.joins
    sides = [data for shard in shards for data in shard.sides if isinstance(data, InFiles)]
    names = [file_name(data.own) for data in sides if data.own]
    for files in dict.fromkeys(data.files for data in sides if not data.own):
        names += map(file_name, files.urls[1:])
    firsts = [side for shard in shards[:1] for side in Sides(joins, shard.sides).firsts]
    contents = [side.digest(join.read, at_once) for side, join in zip(firsts, joins, strict=False)]
    return digest([names, contents])


def _sums(values: Sequence[object], count: int) -> list[str]:
    """Two checksums for each of a few groups of `count` shards: a plain sum, and one by number.

    If one shard of a group differs, the second sum changes by that shard's number times the change
    of the first. A state of constant size can so name the shard.
    """
    hashes = np.zeros(max(count, len(values)), np.int64)
    hashes[: len(values)] = [zlib.crc32(ascii(value).encode()) % _PRIME for value in values]
    weighted = hashes * np.arange(len(hashes)) % _PRIME
    return [
        "".join(f"{terms[g.start : g.stop].sum() % _PRIME:08x}" for terms in (hashes, weighted))
        for g in _groups(count)
    ]


def _suspects(values: Sequence[object], saved: list[str], count: int) -> tuple[int, int]:
    """The first and the last of the shards among which the first difference lies."""
    for group, old, new in zip(_groups(count), saved, _sums(values, count), strict=True):
        if old != new:
            first, second = (int(old[at : at + 8], 16) - int(new[at : at + 8], 16) for at in (0, 8))
            found = [number for number in group if (number * first - second) % _PRIME == 0]
            return (found[0], found[0]) if found else (group[0], group[-1])
    return count, count


def _groups(count: int) -> list[range]:
    bounds = sorted({count * number // _GROUPS for number in range(_GROUPS + 1)})
    return [range(first, last) for first, last in pairwise(bounds)]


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
    """The previous epoch's short batch, or this epoch's once its last window is done."""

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
    """A stream's state of any version, in the current form. `epoch` is that of its dataset."""
    check_version(state)
    if state["version"] == 1:
        identity.check_paths(state, state["shards"])
        rows, lap, lanes, window, steps, in_window = state["checkpoint"] or (0, 0, [], 0, 0, 0)
        checkpoint = Checkpoint(
            lap=lap,
            rows=rows - in_window,
            # Version 1 stamps remote shards by their ETags, which cannot be compared with ours.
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
