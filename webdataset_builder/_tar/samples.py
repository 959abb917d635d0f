"""The table of samples: members, in order of sample, with their keys and fields."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import SchemaError, WebDatasetError
from .._options import KeyRule
from .buffers import Ints, Mask, gather, ranges_of
from .keys import KEY, URL, is_clutter, split_names
from .members import DIRECTORY, SPECIAL, Members, name_text, names_text

E = TypeVar("E", bound=WebDatasetError)

MAX_FIELDS = 4096
# Where a pattern gathers members into one column, a field does not cost a column.
MAX_GATHERED_FIELDS = 1 << 20


class Naming(NamedTuple):
    """How the names of members are read as keys and fields."""

    key_rule: KeyRule = "first_dot"
    case_sensitive: bool = True
    most_fields: int = MAX_FIELDS


@dataclass(frozen=True)
class Samples:
    members: Members
    field: Ints
    """Each member's index into `fields`."""
    fields: list[str]
    keys: pa.LargeBinaryArray
    bounds: Ints
    """Sample `i` holds the members from `bounds[i]` up to `bounds[i + 1]`."""

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, samples: slice) -> "Samples":
        start, stop, _ = samples.indices(len(self))
        bounds = self.bounds[start : stop + 1]
        rows = slice(bounds[0], bounds[-1])
        keys = self.keys[start:stop]
        return Samples(self.members[rows], self.field[rows], self.fields, keys, bounds - bounds[0])

    @cached_property
    def owner(self) -> Ints:
        """The sample of each member."""
        return np.repeat(np.arange(len(self)), np.diff(self.bounds))

    def of_fields(self, test: Callable[[str], bool]) -> Mask:
        """The members whose field passes a test."""
        return np.array(list(map(test, self.fields)), bool)[self.field]

    def where(self, kept: Mask) -> "Samples":
        if kept.all():
            return self
        rows = np.flatnonzero(kept[self.owner])
        bounds = np.append(0, np.diff(self.bounds)[kept].cumsum())
        keys = self.keys.filter(kept)
        return Samples(self.members[rows], self.field[rows], self.fields, keys, bounds)

    def key(self, sample: int) -> str:
        return name_text(self.keys[sample].as_py())

    def blame(self, error: E, row: int) -> E:
        """The error, naming the member in `row`."""
        error.key, error.member = self.key(int(self.owner[row])), self.members.name(row)
        error.offset = int(self.members.offset[row])
        return error

    def field_sets(self, bits: dict[str, int]) -> list[int]:
        """Each sample's fields as a bit set. `bits` numbers the fields, and gains new ones.

        Past the limit a field gets no bit, so a key that returns never seems to have it already.
        """
        for field in self.fields:
            if len(bits) < MAX_FIELDS:
                bits.setdefault(field, 1 << len(bits))
        values = [bits.get(field, 0) for field in self.fields]
        per_member = np.array(values, object if len(bits) > 62 else np.int64)[self.field]
        return np.bitwise_or.reduceat(per_member, self.bounds[:-1]).tolist() if len(self) else []


def group(members: Members, naming: Naming) -> tuple[Samples, list[str]]:
    """Neighbours with one key as a sample, and the names of the members that belong to none."""
    names, key_size, valid = split_names(members.names, naming.key_rule)
    valid &= (members.kind != DIRECTORY) & (members.kind != SPECIAL)
    data, start, end = ranges_of(names)
    field_start = np.where(valid, start + key_size + 1, end)
    encoded = gather(data, field_start, end - field_start).dictionary_encode()
    spellings = names_text(encoded.dictionary).to_pylist()
    spellings = spellings if naming.case_sensitive else [field.lower() for field in spellings]
    fields = [field for field in dict.fromkeys(spellings) if field not in ("", KEY, URL)]
    check_field_count(len(fields), naming.most_fields)
    codes = {field: code for code, field in enumerate(fields)}
    field = np.array([codes.get(name, -1) for name in spellings], np.int32)
    field = field[encoded.indices.to_numpy()]

    left_out = []
    if (field < 0).any():
        others = members.names.filter((field < 0) & (members.kind != DIRECTORY)).to_pylist()
        left_out = [name_text(name) for name in others if not is_clutter(name)]
        rows = np.flatnonzero(field >= 0)
        members, field, start, key_size = members[rows], field[rows], start[rows], key_size[rows]
    keys = gather(data, start, key_size)
    opens = np.ones(len(keys), bool)
    opens[1:] = pc.not_equal(keys[1:], keys[:-1]).to_numpy(zero_copy_only=False)
    first = np.flatnonzero(opens)
    return Samples(members, field, fields, keys.take(first), np.append(first, len(keys))), left_out


def regroup(samples: Samples) -> Samples:
    """Joins the members of a key that lie apart. Returns `samples` itself if there are none.

    A key that returns with a field that it already has starts a new sample.
    """
    key = samples.keys.dictionary_encode().indices.to_numpy()
    recurring = np.flatnonzero(np.bincount(key)[key] > 1)
    if not len(recurring):
        return samples
    field_sets = samples.field_sets({})
    home = np.arange(len(samples))
    latest: dict[int, int] = {}
    for sample, code in zip(recurring.tolist(), key[recurring].tolist(), strict=True):
        first = latest.get(code)
        if first is None or field_sets[first] & field_sets[sample]:
            latest[code] = sample
        else:
            home[sample] = first
            field_sets[first] |= field_sets[sample]
    firsts = np.unique(home)
    if len(firsts) == len(samples):
        return samples
    owner = home[samples.owner]
    rows = owner.argsort(kind="stable")
    return replace(
        samples,
        members=samples.members[rows],
        field=samples.field[rows],
        keys=samples.keys.take(firsts),
        bounds=np.append(owner[rows].searchsorted(firsts), len(rows)),
    )


def check_field_count(count: int, limit: int = MAX_FIELDS) -> None:
    if count > limit:
        raise SchemaError(
            f"there are {count} different fields, and the limit is {limit}",
            "If keys contain dots, pass key_rule='last_dot'. If members are numbered, gather "
            "them, as in columns={'frames': 'frame_*.jpg'}",
        )
