"""The options that all front ends share. Each is declared once, with its check and its roles."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields
from decimal import Decimal
from functools import partial
from numbers import Integral
from typing import Any, Literal, NamedTuple, get_args, get_origin

KeyRule = Literal["first_dot", "last_dot", "directory", "stem"]
Missing = Literal["null", "skip", "raise"]
OnError = Literal["raise", "skip"]
OnUnknownField = Literal["keep", "warn", "raise", "ignore"]
Remainder = Literal["pad", "drop", "keep"]
Columns = Sequence[str] | Mapping[str, str]

# Arrow's binary type has 32-bit offsets.
LARGEST_MEMBER = 2**31 - 2


class DefaultCount(int):
    """Tells the default of `infer_samples`, which also stops at 16 MB, from an explicit 1000."""


class Check(NamedTuple):
    is_valid: Callable[[Any], bool]
    expected: str
    """Completes the sentence "The option must be ..."."""

    def require(self, name: str, value: object) -> None:
        if not self.is_valid(value):
            raise ValueError(f"{name} must be {self.expected}, not {value!r:.200}")


def _is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_size(value: Any) -> bool:
    with suppress(ValueError):
        return parse_size(value) > 0
    return False


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _is_list(value: object, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(is_item, value))


def _is_columns(value: object) -> bool:
    return _is_list([*value, *value.values()] if isinstance(value, Mapping) else value, _is_name)


def is_path(value: object) -> bool:
    return isinstance(value, os.PathLike) or _is_name(value)


def is_files(value: object) -> bool:
    return is_path(value) or _is_list(value, is_path)


def _is_by_split(value: object, is_item: Callable[[Any], bool]) -> bool:
    return _is_list([*value.values()], is_item) if isinstance(value, Mapping) else is_item(value)


def _is_side(value: object) -> bool:
    """A `Dataset`, an Arrow table and a prepared `Side` are told without importing them."""
    is_dataset = hasattr(value, "with_format") and hasattr(value, "data")
    is_table = hasattr(value, "__arrow_c_stream__") or type(value).__name__ == "Side"
    return is_files(value) or is_dataset or is_table


def _is_joins(value: object) -> bool:
    def is_one(each: object) -> bool:
        return isinstance(each, Join) or _is_side(each)

    return is_one(value) or _is_list(value, is_one)


def _at_least(least: int) -> Check:
    return Check(partial(_is_count, least=least), f"an integer >= {least}")


_FLAG = Check(lambda value: isinstance(value, bool), "True or False")
_NAME = Check(_is_name, "a column's name")
_COLUMNS = Check(_is_columns, 'a list of fields, or a dict such as {"image": "jpg;png"}')
_SIDES = "a path or pattern, a list of them, a Dataset, an Arrow table"


def _option(
    default: object,
    check: Check | None = None,
    *,
    shapes_cache: Callable[["Options"], bool] = lambda _: False,
    is_format: bool = False,
    orders: bool = False,
    is_shown: bool = True,
) -> Any:
    """Declares an option. A `Literal` needs no `check`, and a default of None needs to pass none.

    Args:
        shapes_cache: Whether, among the other options given, it changes what a cache holds.
        is_format: Whether it describes the shards, and so may be set by a stranger's card.
        orders: Whether only a stream can follow it.
        is_shown: False keeps a value that may be huge out of `repr`.
    """
    roles = {"check": check, "shapes_cache": shapes_cache, "is_format": is_format, "orders": orders}
    return field(default=default, repr=is_shown, metadata=roles)


def _always(_: "Options") -> bool:
    return True


def _validate(declared: Any) -> None:
    for option in fields(declared):
        value, check = getattr(declared, option.name), option.metadata.get("check")
        if get_origin(option.type) is Literal:
            check = Check(get_args(option.type).__contains__, f"one of {get_args(option.type)}")
        if check and not (value is None and option.default is None):
            check.require(option.name, value)


@dataclass(frozen=True, eq=False)
class Join:
    """Side data for the `join` option, with the way in which it is joined."""

    source: Any = field(repr=False)
    """Files, a `Dataset` or an Arrow table, or a dict of these by split."""
    _: KW_ONLY
    on: str | None = _option(None, _NAME)
    """The side's column to match. By default `__key__`, or else `key`."""
    key: str = _option("__key__", _NAME)
    """The sample's value to match: its key, a field, a column, or a path such as "json.uid"."""
    columns: Columns | None = _option(None, _COLUMNS)
    """The side's columns to add, or a dict from new names to them. All by default."""
    replace: bool = _option(False, _FLAG)
    """Whether a side's value takes the place of the sample's own, for the samples that have one."""

    def __post_init__(self) -> None:
        sides = Check(partial(_is_by_split, is_item=_is_side), f"{_SIDES}, or a dict of those")
        sides.require("The source of a Join", self.source)
        _validate(self)


@dataclass(eq=False)
class Options:
    # A cache's name holds the values of the options that shape it, in this order.
    key_rule: KeyRule = _option("first_dot", shapes_cache=_always, is_format=True)
    """Where a member's name splits into key and field."""
    case_sensitive: bool = _option(True, _FLAG, shapes_cache=_always, is_format=True)
    """False lower-cases field names."""
    decoders: Mapping[str, Any] | None = _option(
        None,
        Check(
            lambda value: isinstance(value, Mapping) and all(map(_is_name, value)),
            'a dict such as {"cap": "txt"}',
        ),
        shapes_cache=_always,
        is_format=True,
    )
    """Field or suffix to a known suffix, a NumPy dtype, "bytes" or a function."""
    columns: Columns | None = _option(None, _COLUMNS, shapes_cache=_always)
    """Fields to read, or column names with `;`-separated alternatives. All by default.

    A path such as "json.score" lifts a key, and a pattern such as "frame_*.jpg" gathers a list.
    """
    missing: Missing = _option("null", shapes_cache=_always)
    """What becomes of a sample that lacks one of the columns."""
    on_error: OnError = _option("raise", shapes_cache=_always)
    """"skip" leaves out, and logs, a bad sample or the unreadable rest of a shard."""
    media: Literal["embed", "reference"] = _option("embed", shapes_cache=_always)
    """"reference" stores where image, audio and video bytes lie instead of the bytes."""
    max_member_size: int = _option(
        LARGEST_MEMBER,
        Check(_is_count, "a number of bytes"),
        shapes_cache=lambda options: options.on_error == "skip",
    )
    """The largest member, after decompression, that is read into memory."""
    infer_samples: int | Literal["all"] = _option(
        DefaultCount(1000),
        Check(lambda value: value == "all" or _is_count(value), 'an integer >= 1 or "all"'),
        # Without `columns`, the first samples decide which columns a sample can lack.
        shapes_cache=lambda options: options.missing != "null" and options.columns is None,
    )
    """Samples of each split that inference reads."""
    on_unknown_field: OnUnknownField = _option("keep")
    """What a stream does with a field or JSON key that inference did not see.

    "keep" leaves it in its row. "warn" and "ignore" drop it.
    """

    # These three shape a cache too, but enter its name by digests of what they hold.
    filters: Any = _option(None, is_shown=False)
    """`(name, operator, value)`s that all must hold, a list of such lists, or an expression."""
    join: Any = _option(
        None,
        Check(
            partial(_is_by_split, is_item=_is_joins),
            f"{_SIDES}, a Join or a list of Joins, or a dict of those by split",
        ),
        is_shown=False,
    )
    """Side data that adds columns by key."""
    join_on: str | None = _option(None, _NAME)
    """The side's column with a sample's key or a member's name. `__key__`, or else `key`."""

    shuffle: int = _option(0, _at_least(0), orders=True)
    """Samples in a stream's shuffle window."""
    seed: int = _option(0, _at_least(0))
    """With the epoch, decides the shuffled order."""
    rank: int = _option(0, _at_least(0), orders=True)
    """Which of the `world_size` shares a stream reads."""
    world_size: int = _option(1, _at_least(1), orders=True)
    """The number of ranks."""
    remainder: Remainder = _option("pad")
    """"pad" and "drop" make the shares equal; "keep" lets them differ by one."""
    repeat: bool = _option(False, _FLAG, orders=True)
    """True makes a stream endless: when an epoch ends the next begins."""
    batch_size: int | None = _option(None, _at_least(1), orders=True)
    """The loader's batch size, so that workers get whole batches. It does not batch the rows."""
    bucket_by: str | None = _option(None, _NAME, orders=True)
    """A column, or a path such as "json.duration", in which the rows of a batch are to be alike."""
    resume: Sequence[Mapping[str, Any]] | None = _option(
        None,
        Check(
            partial(_is_list, is_item=lambda state: isinstance(state, Mapping)),
            "a list with the `state_dict()` of every rank",
        ),
        orders=True,
        is_shown=False,
    )
    """The saved states of all ranks. Their epoch holds what they had not handed out."""

    index_files: Any = _option(
        None,
        Check(
            partial(_is_by_split, is_item=lambda v: v is None or v is False or is_files(v)),
            "a path or pattern, a list of them, a dict of those by split, or False",
        ),
    )
    """One index per shard, shaped like `data_files`. By default beside them; False for none."""
    num_threads: int | None = _option(None, _at_least(1))
    """Threads for parsing and decoding. By default this process's share of the cores, up to 8."""
    mmap: bool = _option(False, _FLAG)
    """True maps local shards into memory. A shard that then shrinks kills the process."""
    shard_cache: str | os.PathLike[str] | None = _option(
        None, Check(lambda value: is_path(value) and "://" not in str(value), "a local folder")
    )
    """A local folder that keeps remote shards as they stream by."""
    shard_cache_size: int | str | None = _option(
        None, Check(_is_size, 'bytes, or text such as "500GB"')
    )
    """Its limit, in bytes or as text such as "500GB". By default there is no limit."""

    def validate(self) -> None:
        _validate(Options(**self.by_name()))
        below = Check(lambda rank: rank < self.world_size, f"below world_size={self.world_size}")
        below.require("rank", self.rank)
        if self.join_on and self.join is None:
            raise ValueError("join_on names a column of the side table, so it needs `join`")
        if self.bucket_by and not (self.shuffle and self.batch_size):
            raise ValueError("bucket_by needs the options `shuffle` and `batch_size`")
        if self.shard_cache_size is not None and self.shard_cache is None:
            raise ValueError("shard_cache must be a folder if shard_cache_size is set")

    def by_name(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTION_NAMES}

    def cache_shaping(self) -> list[Any]:
        """The values that change what a cache holds."""
        shaping = (option for option in fields(Options) if option.metadata["shapes_cache"](self))
        return [getattr(self, option.name) for option in shaping]

    def of_format(self) -> dict[str, Any]:
        """The options that describe the format, and are not at their default."""
        chosen = {name: getattr(self, name) for name in FORMAT_OPTIONS}
        return {name: value for name, value in chosen.items() if value != getattr(Options, name)}

    def refuse_order(self, remedy: str) -> None:
        """For the front ends that make no stream."""
        for option in fields(Options):
            if option.metadata["orders"] and getattr(self, option.name) != option.default:
                raise ValueError(f"Options such as {option.name} apply to streams. {remedy}.")


OPTION_NAMES = tuple(option.name for option in fields(Options))
FORMAT_OPTIONS = tuple(option.name for option in fields(Options) if option.metadata["is_format"])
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
