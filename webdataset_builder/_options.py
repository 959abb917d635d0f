"""The options that all front ends share, each described and checked here."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from decimal import Decimal
from numbers import Integral
from typing import Any, Literal, get_args, get_origin

KeyRule = Literal["first_dot", "last_dot", "directory"]
Remainder = Literal["pad", "drop", "keep"]

# Arrow's binary type has 32-bit offsets.
LARGEST_MEMBER = 2**31 - 2


class DefaultCount(int):
    """Tells the default of `infer_samples`, which also stops at 16 MB, from an explicit 1000."""


DEFAULT_INFER_SAMPLES = DefaultCount(1000)


@dataclass(eq=False)
class Options:
    columns: Sequence[str] | Mapping[str, str] | None = None
    """Fields to read, or column names with `;`-separated alternatives. All by default.

    A path such as "json.score" lifts a key, and a pattern such as "frame_*.jpg" gathers a list.
    """
    missing: Literal["null", "skip", "raise"] = "null"
    """What becomes of a sample that lacks one of the columns."""
    case_sensitive: bool = True
    """False lower-cases field names."""
    decoders: Mapping[str, str | Callable[[bytes], Any] | Any] | None = None
    """Field or suffix to a known suffix, a NumPy dtype, "bytes" or a function."""
    key_rule: KeyRule = "first_dot"
    """Where a member's name splits into key and field."""
    infer_samples: int | Literal["all"] = DEFAULT_INFER_SAMPLES
    """Samples of each split that inference reads."""
    on_unknown_field: Literal["warn", "raise", "ignore"] = "warn"
    """What a stream does with a field or JSON key that inference did not see."""
    on_error: Literal["raise", "skip"] = "raise"
    """"skip" leaves out, and logs, a bad sample or the unreadable rest of a shard."""
    media: Literal["embed", "reference"] = "embed"
    """"reference" stores where image, audio and video bytes lie instead of the bytes."""
    index_files: Any = None
    """One index per shard, shaped like `data_files`. By default beside them; False for none."""
    shuffle: int = 0
    """Samples in a stream's shuffle window."""
    seed: int = 0
    """With the epoch, decides the shuffled order."""
    rank: int = 0
    """Which of the `world_size` shares a stream reads."""
    world_size: int = 1
    """The number of ranks."""
    remainder: Remainder = "pad"
    """"pad" and "drop" make the shares equal; "keep" lets them differ by one."""
    num_threads: int | None = None
    """Threads for parsing and decoding. By default this process's share of the cores, up to 8."""
    mmap: bool = True
    """False reads local shards with ordinary reads."""
    max_member_size: int = LARGEST_MEMBER
    """The largest member, after decompression, that is read into memory."""
    repeat: bool = False
    """True makes a stream endless: when an epoch ends the next begins."""
    resume: Sequence[Mapping[str, Any]] | None = field(default=None, repr=False)
    """The saved states of all ranks. Their epoch holds what they had not handed out."""
    shard_cache: str | os.PathLike[str] | None = None
    """A local folder that keeps remote shards as they stream by."""
    shard_cache_size: int | str | None = None
    """Its limit, in bytes or as text such as "500GB". By default there is no limit."""
    filters: Any = field(default=None, repr=False)
    """`(name, operator, value)`s that all must hold, a list of such lists, or an expression."""
    join: Any = field(default=None, repr=False)
    """Side data that adds columns by key: a file for each shard, or one table for all."""
    join_on: str | None = None
    """The side's column with a sample's key or a member's name. `__key__`, or else `key`."""

    def validate(self) -> None:
        for name, choices in CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {choices}")
        for name in ("case_sensitive", "mmap", "repeat"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name, least in {"shuffle": 0, "seed": 0, "rank": 0, "world_size": 1}.items():
            self._require(name, _is_count(getattr(self, name), least), f"an integer >= {least}")
        self._require("rank", self.rank < self.world_size, f"below world_size={self.world_size}")
        threads, samples, size = self.num_threads, self.infer_samples, self.max_member_size
        self._require("num_threads", threads is None or _is_count(threads), "an integer >= 1")
        self._require(
            "infer_samples",
            samples == "all" or _is_count(samples),
            'an integer >= 1 or "all"',
        )
        self._require("max_member_size", _is_count(size), "a number of bytes")
        self._require(
            "columns",
            self.columns is None or _is_selection(self.columns),
            'a list of fields, or a dict such as {"image": "jpg;png"}',
        )
        self._require(
            "decoders",
            self.decoders is None
            or (isinstance(self.decoders, Mapping) and all(map(_is_name, self.decoders))),
            'a dict such as {"cap": "txt"}',
        )
        self._require("join_on", self.join_on is None or _is_name(self.join_on), "a column's name")
        if self.join_on and self.join is None:
            raise ValueError("join_on names a column of the side table, so it needs `join`")

        folder, limit = self.shard_cache, self.shard_cache_size
        self._require("shard_cache", folder is None or _is_local_path(folder), "a local folder")
        if limit is not None:
            self._require("shard_cache", folder is not None, "a folder if shard_cache_size is set")
            self._require("shard_cache_size", _is_size(limit), 'bytes, or text such as "500GB"')

        are_states = isinstance(self.resume, list | tuple) and len(self.resume) > 0
        if self.resume is not None and not (
            are_states and all(isinstance(state, Mapping) for state in self.resume)
        ):
            raise ValueError("resume must be a list with the `state_dict()` of every rank")

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")

    @property
    def gathers(self) -> bool:
        """Whether `columns` has a pattern."""
        entries = self.columns.values() if isinstance(self.columns, Mapping) else self.columns
        return "*" in "".join(entries or ())

    @property
    def is_planned(self) -> bool:
        """Whether a stream's order is planned from the shards' sample counts."""
        return self.shuffle > 0 or self.world_size > 1

    @property
    def orders_stream(self) -> bool:
        """Whether an option is set that only a stream can follow."""
        return self.is_planned or self.repeat or self.resume is not None


OPTION_NAMES = tuple(option.name for option in fields(Options))
CHOICES = {
    option.name: get_args(option.type)
    for option in fields(Options)
    if get_origin(option.type) is Literal
}
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"KI": 1 << 10, "MI": 1 << 20, "GI": 1 << 30, "TI": 1 << 40}


def parse_size(size: int | float | str) -> int:
    """The bytes in a size that is given as a number, or as text such as "500GB" or "1.5 GiB"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]I?|)B?", str(size).upper())
    if not match or not (count := int(Decimal(match[1]) * _UNITS[match[2]])):
        raise ValueError(f"expected a size such as 500MB, not {size!r}")
    return count


def _is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_size(value: Any) -> bool:
    with suppress(ValueError):
        return parse_size(value) > 0
    return False


def _is_local_path(value: object) -> bool:
    return isinstance(value, os.PathLike) or (_is_name(value) and "://" not in str(value))


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _is_selection(columns: object) -> bool:
    if isinstance(columns, Mapping):
        columns = [*columns, *columns.values()]
    return isinstance(columns, list | tuple) and bool(columns) and all(map(_is_name, columns))
