"""Which fields feed which columns, and with which codec."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .._options import LARGEST_MEMBER, Options
from .._tar.buffers import Ints, Mask
from .._tar.keys import KEY, URL
from .._tar.samples import Samples
from .codecs import COMPRESSION_SUFFIXES, RAW, Codec, known_codecs, user_codec
from .types import Media, Schema

REFERENCED_KINDS = (Media("image"), Media("audio"), Media("video"))


class Selection:
    def __init__(
        self,
        options: Options,
        declared: Schema | None = None,
        required: Collection[str] = (),
        only_types: bool = False,
    ) -> None:
        self.options = options
        self.declared = declared
        """The user's `features`, which select columns as well as type them."""
        self.required = required
        """Samples that lack one of these columns are left out before anything is counted."""
        self.only_types = only_types
        """Whether members are read only to learn their types, which a suffix may tell alone."""
        self.size_limit = min(options.max_member_size, LARGEST_MEMBER)
        self._known = known_codecs(self.size_limit)
        self._chosen = {
            field.lower().lstrip("."): user_codec(field, choice, self._known)
            for field, choice in (options.decoders or {}).items()
        }
        self.alternatives = _alternatives(options, declared)
        """Each column's fields. None makes every field a column."""
        for column, fields in (self.alternatives or {}).items():
            types = {
                self.codec(field).type if self.codec(field).is_opaque else None for field in fields
            }
            if len(types) > 1:
                raise ValueError(
                    f"columns[{column!r}] mixes fields that no one type holds: {fields}. Give "
                    "each kind its own column, or make them alike with `decoders`"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self.options, self.declared, self.required, self.only_types)

    def fields_of(self, column: str) -> list[str]:
        return self.alternatives[column] if self.alternatives is not None else [column]

    def columns_of(self, field: str) -> list[str]:
        if self.alternatives is None:
            return [field]
        return [column for column, fields in self.alternatives.items() if field in fields]

    def is_compressed(self, field: str) -> bool:
        suffix = field.lower().rpartition(".")[2]
        return suffix in COMPRESSION_SUFFIXES and suffix not in self._chosen

    def codec(self, field: str) -> Codec:
        return self.chosen_codec(field) or self._known.get(self._suffixes(field)[-1], RAW)

    def chosen_codec(self, field: str) -> Codec | None:
        return next((self._chosen[s] for s in self._suffixes(field) if s in self._chosen), None)

    def may_stay_bytes(self, field: str) -> bool:
        """`pt` is also Portuguese and any pickle, and stock gives its bytes without looking."""
        return self._suffixes(field)[-1] == "pt" and not self.chosen_codec(field)

    def _suffixes(self, field: str) -> list[str]:
        """From the whole field down to its last part, with and then without any compression."""
        parts = field.lower().split(".")
        stops = (None, -1) if self.is_compressed(field) and len(parts) > 1 else (None,)
        return [".".join(parts[i:stop]) for stop in stops for i in range(len(parts[:stop]))]

    def is_referenced(self, field: str) -> bool:
        """Whether the field's columns hold where its bytes lie. Compressed bytes lie nowhere."""
        if self.options.media != "reference" or self.is_compressed(field):
            return False
        types = self.declared or {}
        default = self.codec(field).type
        return all(types.get(name, default) in REFERENCED_KINDS for name in self.columns_of(field))

    def needs_bytes(self, samples: Samples) -> Mask:
        """The members whose data has to be read."""
        read = list(map(self._is_read, samples.fields))
        small = samples.members.size <= self.size_limit
        needed: Mask = np.array(read, bool)[samples.field] & small
        return needed

    def _is_read(self, field: str) -> bool:
        if self.only_types and self.codec(field).is_opaque and not self.is_compressed(field):
            return False
        return bool(self.columns_of(field)) and not self.is_referenced(field)

    def kept(self, samples: Samples) -> Mask:
        """The samples that count. Spans and positions number these alone."""
        return self.complete(samples, self.required)

    def complete(self, samples: Samples, columns: Collection[str]) -> Mask:
        """The samples that have a member for each of the columns."""
        complete = np.ones(len(samples), bool)
        for column in columns:
            feeds = np.array([field in self.fields_of(column) for field in samples.fields], bool)
            owners: Ints = samples.owner[feeds[samples.field]]
            complete &= np.bincount(owners, minlength=len(samples)) > 0
        return complete


def _alternatives(options: Options, declared: Schema | None) -> dict[str, list[str]] | None:
    spell = str if options.case_sensitive else str.lower
    columns = options.columns
    if columns is None:
        return None if declared is None else {name: [spell(name)] for name in declared}
    if not isinstance(columns, Mapping):
        columns = {spell(name): name for name in columns}
    if declared is not None:
        columns = {name: columns.get(name, name) for name in declared}
    return {
        name: [spell(field.strip()) for field in fields.split(";")]
        for name, fields in columns.items()
        if name not in (KEY, URL)
    }
