"""Judges from the first members of a split whether another `key_rule` would fit them better."""

import posixpath
import re
import warnings
from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from .._columns.selection import Selection
from .._errors import SchemaError
from .._index.scan import can_hop_through, list_members
from .._options import KeyRule
from .._plan.plan import Plan
from .._reader.part import Part
from .._storage.source import Source
from .._tar.buffers import gather, ranges_of
from .._tar.keys import split_name, split_names
from .._tar.members import names_text
from .._tar.samples import Samples

MOST_NAMES, MOST_STEMS = 5000, 500

_NUMBERED_FIELD = re.compile(r"[a-zA-Z_-]+\d+")
_ARXIV_NUMBER = re.compile(r"\d{4}\.\d{4,5}(v\d+)?\.[^/]+$")
_WHEN: dict[KeyRule, str] = {
    "first_dot": "fields contain dots",
    "last_dot": "keys contain dots",
    "directory": "each sample is a folder",
}


class _Slot(NamedTuple):
    """A field, with its suffix reduced to a kind: `left.jpg` and `left.png` fill the same slot."""

    stem: str
    kind: object


_Grouping = list[set[_Slot]]
"""The slots that each sample fills."""


class GroupingCheck:
    def __init__(self, plan: Plan) -> None:
        self._selection, self._rule = plan.selection, plan.naming.key_rule
        self._samples: list[Samples] = []
        self._count = 0
        self._source: Source
        """The first shard that is read, which messages name."""
        self.fields: dict[str, None] = {}
        """All that it has seen, selected or not, in order."""

    def add(self, part: Part) -> None:
        samples = part.chunk.samples
        self.fields |= dict.fromkeys(samples.fields)
        if self._count < MOST_NAMES:
            self._source = self._source if self._samples else part.source
            self._samples.append(samples)
            self._count += len(samples.members)

    def check(self) -> None:
        """Raises if the rule tears samples apart, and warns if it seems to cut keys short."""
        rule, cells = self._rule, sum(map(len, self._samples)) * len(self.fields)
        if rule != "stem" and self._count < cells:
            self._check_folders()
        if all(len(samples.members) == len(samples) for samples in self._samples):
            self._check_pairs()
        dotted = [field for field in self.fields if "." in field]
        # Whoever selects such a field by name knows that its dot is no part of the key.
        is_meant = self._selection.feeds and any(map(self._selection.columns_of, dotted))
        if rule == "first_dot" and dotted and not is_meant:
            self._check_dots()

    def _check_folders(self) -> None:
        """One folder may fill all the first samples, so a shard that is at hand is listed whole."""
        names = pa.concat_arrays([samples.members.names for samples in self._samples])
        if pc.any(pc.match_substring(names, "/")).as_py():
            if can_hop_through(self._source):
                names = list_members(self._source)[0].members.names
            refuse_parallel_folders(names, self._selection, self._source.url)

    def _check_pairs(self) -> None:
        """No sample has two members. That is only wrong if another rule brings them together."""
        selected = set(filter(self._selection.columns_of, self.fields))
        if len({_kind(field, self._selection) for field in selected}) < 2:
            return
        own = self._rule
        names = [name for name in self._names() if (split_name(name, own) or "  ")[1] in selected]
        for rule, when in _WHEN.items():
            grouping = self._grouped(names, rule)
            paired = sum(len({slot.kind for slot in slots}) > 1 for slots in grouping)
            # Any files share a folder, so it is a sample only if others have the same fields.
            recurs = _density(grouping) > 0.5 and (len(grouping) > 1 or len(names) == 2)
            if paired > len(grouping) / 2 and recurs:
                raise SchemaError(
                    "no sample has two members, though they are of several kinds",
                    f"Pass key_rule={rule!r}, since {when}",
                    member=names[0],
                ).in_shard(self._source.url)

    def _check_dots(self) -> None:
        is_full = self._count == sum(map(len, self._samples)) * len(self.fields) > len(self.fields)
        if is_full and not all(field[0].isdigit() for field in self.fields if "." in field):
            return  # Every sample has every field, so no other rule can fit better.
        names = self._names()
        own, other = self._grouped(names, "first_dot"), self._grouped(names, "last_dot")
        stems = {slot.stem for slots in own for slot in slots} - {""}
        if _density(other) < 0.75 or all(map(_NUMBERED_FIELD.fullmatch, stems)):
            return
        ratio = _density(own) / _density(other)
        if all(stem[0].isdigit() for stem in stems):
            is_one_row = len(own) == 1 < len(other)
            is_cut_short = ratio < 0.75 or is_one_row or all(map(_ARXIV_NUMBER.search, names))
        else:
            is_cut_short = ratio < 0.5
        if is_cut_short:
            name = next(name for name in names if posixpath.basename(name).count(".") > 1)
            key, field = split_name(name, "first_dot") or ("", "")
            error = SchemaError(
                f"its name is read as the key {key!r} and the field {field!r}, but the keys seem "
                "to contain dots",
                "If so, pass key_rule='last_dot'",
                member=name,
            )
            warnings.warn(str(error.in_shard(self._source.url)), stacklevel=2)

    def _names(self) -> list[str]:
        members = [samples.members.names[:MOST_NAMES] for samples in self._samples]
        names = [name for each in members for name in names_text(each).to_pylist()]
        notices = ("README", "LICENSE")
        return [name for name in names if not posixpath.basename(name).upper().startswith(notices)]

    def _grouped(self, names: list[str], rule: KeyRule) -> _Grouping:
        splits = list(filter(None, (split_name(name, rule) for name in names)))
        fields = {field for _, field in splits}
        slots = {f: _Slot(f.rpartition(".")[0], _kind(f, self._selection)) for f in fields}
        by_key = defaultdict(set)
        for key, field in splits:
            by_key[key].add(slots[field])
        return list(by_key.values())


def refuse_parallel_folders(names: pa.LargeBinaryArray, selection: Selection, url: str) -> None:
    """Raises if most files have a namesake of another kind in a neighbouring folder.

    Namesakes of the same kind are left alone: classes may each number their files from 1.
    """
    moved, key_size, valid = split_names(names, "stem")
    data, start, _ = ranges_of(moved)
    keys = gather(data, start[valid], key_size[valid])
    first = names.filter(valid).filter(pc.is_in(keys, keys[:MOST_STEMS]))
    kinds: dict[str, dict[str, set[object]]] = {}
    for name in names_text(first).to_pylist():
        (key, _), (_, field) = (
            split_name(name, rule) or ("", "") for rule in ("stem", "first_dot")
        )
        if selection.columns_of(field):
            by_folder = kinds.setdefault(key, defaultdict(set))
            by_folder[posixpath.dirname(name)].add(_kind(field, selection))
    torn = [by_folder for by_folder in kinds.values() if not set.intersection(*by_folder.values())]
    if len(torn) > len(kinds) / 2:
        cause = f"the files of one sample lie in parallel folders, such as {list(torn[0])[:3]}"
        remedy = "Pass key_rule='stem', which pairs them by name"
        raise SchemaError(cause, remedy).in_shard(url)


def _kind(field: str, selection: Selection) -> object:
    codec = selection.codecs.of(field)
    return codec.decode, codec.type


def _density(grouping: _Grouping) -> float:
    """The share of a table's cells that these samples would fill."""
    return sum(map(len, grouping)) / max(1, len(grouping) * len(set().union(*grouping)))
