"""Which fields feed which columns, and with which codec.

An entry of `columns` is a field. Where the shards have no field of that very name, it can also be
a path into JSON, which is lifted; a pattern with `*`, whose members are gathered into a list; or
a column of the side table.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._options import LARGEST_MEMBER, Options
from .._tar.buffers import Ints, Mask
from .._tar.keys import KEY, URL
from .._tar.samples import Samples
from .codecs import COMPRESSION_SUFFIXES, RAW, Codec, known_codecs, user_codec
from .paths import Path, splits_of
from .types import NULL, Media, Schema, Type

REFERENCED_KINDS = (Media("image"), Media("audio"), Media("video"))
REMEMBERED_FIELDS = 1 << 15


class Lift(NamedTuple):
    field: str
    path: Path


@dataclass(eq=False)
class Selection:
    options: Options
    declared: Schema | None = None
    """The user's `features`, which select columns as well as type them."""
    required: Collection[str] = ()
    """Samples that lack one of these columns are left out before anything is counted."""
    only_types: bool = False
    """Whether members are read only to learn their types, which a suffix may tell alone."""
    seen: Collection[str] | None = None
    """The fields of the first samples, which settle what an entry of `columns` means."""
    side_names: Collection[str] | None = None
    """The columns that `join` offers."""
    chosen: Mapping[str, str] | None = None
    """Stands in for `columns`, where only some of them, or other ones, are read."""
    tested: "Selection | None" = None
    """What a filter looks at. Those members are fetched as well."""

    def __post_init__(self) -> None:
        self.size_limit = min(self.options.max_member_size, LARGEST_MEMBER)
        self._known = known_codecs(self.size_limit)
        self._decoders = {
            field.lower().lstrip("."): user_codec(field, choice, self._known)
            for field, choice in (self.options.decoders or {}).items()
        }
        # A sample of frames has thousands of fields, and every part asks about each.
        self.columns_of = lru_cache(REMEMBERED_FIELDS)(self._columns_of)
        self.codec = lru_cache(REMEMBERED_FIELDS)(self._codec)
        self._reads = lru_cache(REMEMBERED_FIELDS)(self._is_read)

        self.entries = self._entries(self.chosen)
        """Each column's entry of `columns`. None makes every field a column."""
        self.alternatives: dict[str, list[str]] | None = None if self.entries is None else {}
        """The fields of each column that comes from the shards."""
        self.lifts: dict[str, list[Lift]] = {}
        self.patterns: dict[str, re.Pattern[str]] = {}
        self.picked: dict[str, str] = {}
        """The entries that name a side table's column, or a path into one."""
        for column, entry in (self.entries or {}).items():
            self._interpret(column, entry)

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, tuple(getattr(self, field.name) for field in fields(self))

    def _entries(self, chosen: Mapping[str, str] | None) -> dict[str, str] | None:
        columns = self.options.columns if chosen is None else chosen
        if columns is not None and not isinstance(columns, Mapping):
            columns = {self._name_of(entry): entry for entry in columns}
        if self.declared is not None and chosen is None:
            columns = {name: (columns or {}).get(name, name) for name in self.declared}
        if columns is None:
            return None
        return {name: entry for name, entry in columns.items() if name not in (KEY, URL)}

    def _name_of(self, entry: str) -> str:
        return entry if entry in (self.side_names or ()) else self.spelled(entry)

    def _interpret(self, column: str, entry: str) -> None:
        assert self.alternatives is not None
        is_one_name = self.options.columns is None and self.chosen is None
        names = [entry] if is_one_name else [name.strip() for name in entry.split(";")]
        unseen = [name for name in names if self.spelled(name) not in (self.seen or ())]
        if unseen == [entry] and any(c in (self.side_names or ()) for c, _ in splits_of(entry)):
            self.picked[column] = entry
            return
        self.alternatives[column] = spelled = list(map(self.spelled, names))
        may_be_list = self.declared is None or isinstance(self.declared.get(column, []), list)
        if may_be_list and any("*" in name for name in unseen):
            globs = (".*".join(map(re.escape, name.split("*"))) for name in spelled)
            self.patterns[column] = re.compile("|".join(globs), re.DOTALL)
        elif lifts := [lift for name in unseen for lift in self._lifts_of(name)]:
            self.lifts[column] = lifts
            return
        codecs = map(self.codec, spelled)
        if len({codec.type if codec.is_opaque else None for codec in codecs}) > 1:
            raise ValueError(
                f"columns[{column!r}] mixes fields that no one type holds: {spelled}. Give "
                "each kind its own column, or make them alike with `decoders`"
            )

    def _lifts_of(self, name: str) -> Iterator[Lift]:
        """`msg.wav` is a field, though its start could be MessagePack, unless `msg` was seen."""
        has_no_suffix = self.codec(name) is RAW and not self.chosen_codec(name)
        for start, path in splits_of(name):
            field = self.spelled(start)
            is_seen = not self.is_compressed(name) if self.seen is None else field in self.seen
            if path and (is_seen or has_no_suffix) and self.codec(field).has_objects:
                yield Lift(field, path)

    @property
    def meaning(self) -> object:
        """Equal for two selections that take the same `columns` in the same way."""
        return self.lifts, self.patterns, self.picked

    def spelled(self, field: str) -> str:
        return field if self.options.case_sensitive else field.lower()

    def fields_of(self, column: str) -> list[str]:
        return (self.alternatives or {}).get(column, [column])

    def joined(self, side_names: Sequence[str]) -> dict[str, str]:
        """The columns that a side table feeds: all of its own, unless some are picked by name."""
        return {name: name for name in side_names} if self.joins_all else self.picked

    @property
    def joins_all(self) -> bool:
        return not self.picked and self.declared is None and self.chosen is None

    def is_derived(self, column: str) -> bool:
        return column in self.lifts or column in self.patterns or column in self.picked

    def suffix_type(self, column: str) -> Type:
        """What is known of a column's type before any member is read."""
        if column in self.lifts or column in self.picked:
            return NULL
        type_ = self.codec(self.fields_of(column)[0]).type
        return [type_] if column in self.patterns else type_

    def _columns_of(self, field: str) -> list[str]:
        if self.alternatives is None:
            return [field]
        return [
            column
            for column, fields in self.alternatives.items()
            if field in fields
            or (column in self.patterns and self.patterns[column].fullmatch(field))
            or any(lift.field == field for lift in self.lifts.get(column, ()))
        ]

    def feeds(self, samples: Samples, column: str) -> Mask:
        """The members that a column is made of."""
        return np.array([column in self.columns_of(f) for f in samples.fields], bool)[samples.field]

    def is_compressed(self, field: str) -> bool:
        suffix = field.rpartition(".")[2].lower()
        return suffix in COMPRESSION_SUFFIXES and suffix not in self._decoders

    def _codec(self, field: str) -> Codec:
        return self.chosen_codec(field) or self._known.get(self._suffixes(field)[-1], RAW)

    def chosen_codec(self, field: str) -> Codec | None:
        return next((self._decoders[s] for s in self._suffixes(field) if s in self._decoders), None)

    def may_stay_bytes(self, field: str) -> bool:
        """`pt` is also Portuguese and any pickle, and stock gives its bytes without looking."""
        return self._suffixes(field)[-1] == "pt" and not self.chosen_codec(field)

    def _suffixes(self, field: str) -> list[str]:
        """From the whole field down to its last suffix, with and then without any compression."""
        words = field.lower().split(".")
        stops = (None, -1) if self.is_compressed(field) and len(words) > 1 else (None,)
        return [".".join(words[i:stop]) for stop in stops for i in range(len(words[:stop]))]

    def is_referenced(self, field: str) -> bool:
        """Whether the field's columns hold references. A compressed member is always embedded."""
        if self.options.media != "reference" or self.is_compressed(field):
            return False
        types = (self._member_type(column, field) for column in self.columns_of(field))
        return all(type_ in REFERENCED_KINDS for type_ in types)

    def _member_type(self, column: str, field: str) -> Type:
        type_ = (self.declared or {}).get(column, self.codec(field).type)
        return type_[0] if column in self.patterns and isinstance(type_, list) else type_

    def needs_bytes(self, samples: Samples) -> Mask:
        """The members whose data has to be read."""
        read = list(map(self._reads, samples.fields))
        small = samples.members.size <= self.size_limit
        needed: Mask = np.array(read, bool)[samples.field] & small
        return needed

    def _is_read(self, field: str) -> bool:
        if self.tested and self.tested.columns_of(field):
            return True
        if self.only_types and self.codec(field).is_opaque and not self.is_compressed(field):
            return any(column in self.lifts for column in self.columns_of(field))
        return bool(self.columns_of(field)) and not self.is_referenced(field)

    def kept(self, samples: Samples) -> Mask:
        """The samples that count, as far as their members' names tell."""
        return self.complete(samples, self.required)

    def complete(self, samples: Samples, columns: Collection[str]) -> Mask:
        """The samples that have a member for each of the columns."""
        complete = np.ones(len(samples), bool)
        for column in columns:
            owners: Ints = samples.owner[self.feeds(samples, column)]
            complete &= np.bincount(owners, minlength=len(samples)) > 0
        return complete
