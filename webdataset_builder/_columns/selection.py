"""Which members, and which paths into their values, feed which columns."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._tar.buffers import Mask
from .._tar.samples import Samples
from .codecs import REMEMBERED_FIELDS, Codecs
from .types import NULL, Media, Schema, Type

Path: TypeAlias = tuple[str, ...]

ABSENT = object()
REFERENCED_KINDS = (Media("image"), Media("audio"), Media("video"))


class Lift(NamedTuple):
    """A path into the value of a member."""

    field: str
    path: Path


class Feed(NamedTuple):
    """The members that one column is made of."""

    fields: tuple[str, ...]
    """Alternatives. The first in the tar wins."""
    lifts: tuple[Lift, ...] = ()
    """Where the value is looked for in a sample that has none of the fields."""
    pattern: re.Pattern[str] | None = None
    """If there is one, the column is a list of all members whose fields match it."""

    def takes(self, field: str) -> bool:
        is_gathered = bool(self.pattern and self.pattern.fullmatch(field))
        return is_gathered or field in self.fields or any(x.field == field for x in self.lifts)


@dataclass(frozen=True, eq=False)
class Selection:
    codecs: Codecs
    feeds: Mapping[str, Feed] | None = None
    """By column. None makes every field a column."""
    declared: Schema | None = None
    """The user's `features`, which select columns as well as type them."""
    has_references: bool = False
    """Whether media stay in their shard, so that their bytes are not read."""
    only_types: bool = False
    """Whether members are read only to learn their types, which a suffix may tell alone."""
    also: "Selection | None" = None
    """Members that are fetched too, though no column is made of them: a filter's, for example."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, tuple(getattr(self, field.name) for field in fields(self))

    def feed(self, column: str) -> Feed:
        return (self.feeds or {}).get(column) or Feed((column,))

    @cached_property
    def columns_of(self) -> Callable[[str], list[str]]:
        """The columns that a field feeds."""

        @lru_cache(REMEMBERED_FIELDS)
        def columns_of(field: str) -> list[str]:
            if self.feeds is None:
                return [field]
            return [column for column, feed in self.feeds.items() if feed.takes(field)]

        return columns_of

    def suffix_type(self, column: str) -> Type:
        """What is known of a column's type before any member is read."""
        feed = self.feed(column)
        type_ = NULL if feed.lifts else self.codecs.of(feed.fields[0]).type
        return [type_] if feed.pattern else type_

    def members_of(self, samples: Samples, column: str) -> Mask:
        return samples.of_fields(lambda field: column in self.columns_of(field))

    def complete(self, samples: Samples, columns: Collection[str]) -> Mask:
        """The samples that have a member for each of the columns."""
        complete = np.ones(len(samples), bool)
        for column in columns:
            owners = samples.owner[self.members_of(samples, column)]
            complete &= np.bincount(owners, minlength=len(samples)) > 0
        return complete

    def needs_bytes(self, samples: Samples) -> Mask:
        """The members whose data has to be read."""
        is_small = samples.members.size <= self.codecs.size_limit
        needed: Mask = samples.of_fields(self._is_read) & is_small
        return needed

    def is_referenced(self, field: str) -> bool:
        """Whether the field's columns hold references. A compressed member is always embedded."""
        if not self.has_references or self.codecs.is_compressed(field):
            return False
        types = (self._member_type(column, field) for column in self.columns_of(field))
        return all(type_ in REFERENCED_KINDS for type_ in types)

    def _member_type(self, column: str, field: str) -> Type:
        type_ = (self.declared or {}).get(column, self.codecs.of(field).type)
        return type_[0] if self.feed(column).pattern and isinstance(type_, list) else type_

    @cached_property
    def _is_read(self) -> Callable[[str], bool]:
        @lru_cache(REMEMBERED_FIELDS)
        def is_read(field: str) -> bool:
            codecs, columns = self.codecs, self.columns_of(field)
            if self.also and self.also.columns_of(field):
                return True
            if self.only_types and codecs.of(field).is_opaque and not codecs.is_compressed(field):
                return any(self.feed(column).lifts for column in columns)
            return bool(columns) and not self.is_referenced(field)

        return is_read


# Dotted paths into objects, in Python values and in Arrow arrays


def splits_of(name: str) -> Iterator[tuple[str, Path]]:
    """Each way to read a name as a field or column and a path into it, the whole name first."""
    words = name.split(".")
    return ((".".join(words[:n]), tuple(words[n:])) for n in range(len(words), 0, -1))


def starts_of(names: Iterable[str]) -> set[str]:
    """The columns that these names could be, or lead into."""
    return {start for name in names for start, _ in splits_of(name)}


def value_at(value: Any, path: Path) -> Any:
    """ABSENT where the path leads nowhere. A key may have dots of its own."""
    if not path:
        return value
    if isinstance(value, dict):
        for size in range(len(path), 0, -1):
            if (key := ".".join(path[:size])) in value:
                return value_at(value[key], path[size:])
    return ABSENT


def array_at(array: pa.Array, type_: Type, path: Path) -> tuple[pa.Array, Type] | None:
    """`value_at` of each value, with their type. It declines where keys are absent or dotted."""
    for key in path:
        if not isinstance(type_, dict) or key not in type_ or "." in "".join(type_):
            return None
        array, type_ = pc.struct_field(array, [list(type_).index(key)]), type_[key]
    return array, type_


def paths_in(name: str, type_: Type) -> Iterator[str]:
    """The name, and every dotted path that leads into a value of this type."""
    yield name
    if isinstance(type_, dict):
        for key, item in type_.items():
            yield from paths_in(f"{name}.{key}", item)
