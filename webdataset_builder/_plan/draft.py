"""Turns options into a `Plan`. This is the one place that decides what their names mean.

An entry of `columns` is a field. Where the shards have no field of that very name, it can also be
a path into JSON, which is lifted; a pattern with `*`, whose members are gathered into a list; or
a column of a side table. Only the first samples can tell, so a draft makes a guess without them,
and the plan with them.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._columns.codecs import RAW, Codecs
from .._columns.selection import Feed, Lift, Selection, splits_of, starts_of
from .._columns.types import NULL, Schema, is_media
from .._errors import SchemaError
from .._options import OPTION_NAMES, Columns, Join, Options
from .._subset.filter import Filter
from .._subset.judge import Judge, Required, cannot_test_media
from .._subset.side_files import joins_in
from .._subset.sides import JoinPlan
from .._tar.keys import KEY, URL
from .._tar.samples import MAX_FIELDS, MAX_GATHERED_FIELDS, Naming
from .plan import Ordering, Plan


class Seen(NamedTuple):
    """What the first samples have shown. Before they are read, nothing."""

    fields: Collection[str] | None = None
    side_columns: Sequence[Collection[str]] = ()
    """For each join."""
    schema: Schema | None = None


class Draft:
    """Making one checks every option, and touches no file."""

    def __init__(self, options: Options, declared: Schema | None = None) -> None:
        options.validate()
        is_prepared = options.filters is None or isinstance(options.filters, Filter)
        self.filter: Filter | None = options.filters if is_prepared else Filter(options.filters)
        self.joins = joins_in(options.join, options.join_on)
        self.options = replace(options, filters=self.filter, join=self.joins or None)
        """With `filters` and `join` in forms that cost nothing to check again."""
        self.declared = declared
        self.codecs = Codecs(options.decoders, options.max_member_size)
        gathers = "*" in "".join(_by_name(options.columns or ()).values())
        most_fields = MAX_GATHERED_FIELDS if gathers else MAX_FIELDS
        self.naming = Naming(options.key_rule, options.case_sensitive, most_fields)
        self.guess = self.plan(Seen())

    def __deepcopy__(self, memo: object) -> "Draft":
        return self

    def plan(self, seen: Seen) -> Plan:
        options = self.options
        side_columns = seen.side_columns or [()] * len(self.joins)
        offers = list(map(_offered, self.joins, side_columns))
        entries = self._entries({name for offered in offers for name in offered})
        joins = [
            self._join(join, offered, entries, seen.fields or ())
            for join, offered in zip(self.joins, offers, strict=True)
        ]
        feeds = None
        if entries is not None:
            picked = {
                column
                for join in joins
                for column, entry in entries.items()
                if not join.replaces and self._is_pick(entry, join.offered, seen.fields or ())
            }
            own = (column for column in entries if column not in picked)
            feeds = {column: self._own_feed(column, entries[column], seen.fields) for column in own}
        selection = Selection(self.codecs, feeds, self.declared, options.media == "reference")

        schema = {
            n: selection.suffix_type(n) if n in (feeds or ()) else NULL for n in entries or ()
        }
        schema = schema | (seen.schema or {}) if self.declared is None else self.declared
        # A join brings columns that nobody has named, so there only the named ones are required.
        due = list(feeds if feeds is not None else () if joins else schema)
        required = Required(selection, due) if options.missing != "null" else None
        probed = [join.key for join in self.joins if join.key != KEY]
        probed += [name for name in due if required and selection.feed(name).lifts]
        if probed:
            selection = replace(selection, also=self._probe(probed, entries or {}))
        listed = list(schema) if options.missing == "skip" else []
        judge = self._judge(required, probed, joins, entries, listed)
        return Plan(
            naming=self.naming,
            selection=selection,
            schema=schema,
            joins=tuple(_reading(join, judge, number) for number, join in enumerate(joins)),
            judge=judge,
            required=required if options.missing == "raise" else None,
            on_error=options.on_error,
            on_unknown_field=options.on_unknown_field,
            order=Ordering(*(_plain(getattr(options, name)) for name in Ordering._fields)),
            num_threads=options.num_threads,
            settings=self._settings(listed),
        )

    # Columns

    def _entries(self, side_columns: Collection[str]) -> dict[str, str] | None:
        """What each column is to be made of. None makes every field a column."""
        columns = self.options.columns
        if columns is not None and not isinstance(columns, Mapping):
            columns = {e if e in side_columns else self._spelled(e): e for e in columns}
        if self.declared is not None:
            columns = {name: (columns or {}).get(name, name) for name in self.declared}
        if columns is None:
            return None
        return {name: entry for name, entry in columns.items() if name not in (KEY, URL)}

    def _own_feed(self, column: str, entry: str, seen: Collection[str] | None) -> Feed:
        # A name in `features` is one field, even if it holds a semicolon.
        names = [entry] if self.options.columns is None else _alternatives(entry)
        may_be_list = self.declared is None or isinstance(self.declared[column], list)
        return self._feed(column, names, seen, may_be_list)

    def _feed(
        self, column: str, names: list[str], seen: Collection[str] | None, may_be_list: bool = True
    ) -> Feed:
        fields = tuple(map(self._spelled, names))
        unseen = [name for name in names if self._spelled(name) not in (seen or ())]
        pattern = None
        if may_be_list and any("*" in name for name in unseen):
            globs = (".*".join(map(re.escape, field.split("*"))) for field in fields)
            pattern = re.compile("|".join(globs), re.DOTALL)
        elif lifts := tuple(lift for name in unseen for lift in self._lifts(name, seen)):
            return Feed(fields, lifts)
        codecs = map(self.codecs.of, fields)
        if len({codec.type if codec.is_opaque else None for codec in codecs}) > 1:
            raise ValueError(
                f"columns[{column!r}] mixes fields that no one type holds: {list(fields)}. Give "
                "each kind its own column, or make them alike with `decoders`"
            )
        return Feed(fields, pattern=pattern)

    def _lifts(self, name: str, seen: Collection[str] | None) -> Iterator[Lift]:
        """`msg.wav` is a field, though its start could be MessagePack, unless `msg` was seen."""
        has_no_suffix = self.codecs.of(name) is RAW and not self.codecs.chosen(name)
        for start, path in splits_of(name):
            field = self._spelled(start)
            is_seen = not self.codecs.is_compressed(name) if seen is None else field in seen
            if path and (is_seen or has_no_suffix) and self.codecs.of(field).has_objects:
                yield Lift(field, path)

    def _probe(self, names: list[str], entries: Mapping[str, str]) -> Selection:
        """Reads the values that are tested or matched. A path is followed in every sample."""
        feeds = {n: self._feed(n, _alternatives(_expanded(n, entries)), None) for n in names}
        selection = Selection(self.codecs, feeds)
        for name in filter(lambda name: is_media(selection.suffix_type(name)), names):
            raise cannot_test_media(name)
        return selection

    def _spelled(self, field: str) -> str:
        return field if self.options.case_sensitive else field.lower()

    # Joins and filters

    def _join(
        self,
        join: Join,
        offered: dict[str, str],
        entries: Mapping[str, str] | None,
        fields: Collection[str],
    ) -> JoinPlan:
        """A side adds all its columns, unless `columns` or `features` picks some of them."""
        named = (entries or {}).items()
        picked = {c: _expanded(e, offered) for c, e in named if self._is_pick(e, offered, fields)}
        adds_all = not picked and self.declared is None
        columns = dict(offered) if adds_all else picked
        if join.replace and entries is not None:
            # A field is replaced under its column's name, and not at all if it is not selected.
            columns = {name: entry for name, entry in columns.items() if name not in fields}
            columns |= {
                c: offered[n] for c, e in named for n in (*_alternatives(e), c) if n in offered
            }
        key = None if join.key == KEY else join.key
        return JoinPlan(key, offered, columns, adds_all and not join.columns, join.replace)

    def _is_pick(self, entry: str, offered: Collection[str], fields: Collection[str]) -> bool:
        is_offered = any(start in offered for start, _ in splits_of(entry))
        return is_offered and self._spelled(entry) not in fields

    def _judge(
        self,
        required: Required | None,
        probed: list[str],
        joins: list[JoinPlan],
        entries: Mapping[str, str] | None,
        listed: list[str],
    ) -> Judge | None:
        options, named = self.options, entries or {}
        if options.missing != "skip" or not (joins or listed):
            required = None
        if not (self.filter or required):
            return None
        names = [name for name in (self.filter.names if self.filter else ()) if name != KEY]
        in_sides = [_in_side(names, join, named) for join in joins]
        added = {
            n
            for join, found in zip(joins, in_sides, strict=True)
            if not join.replaces
            for n in found
        }
        tested = self._probe([*probed, *(name for name in names if name not in added)], named)
        decoders = (options.decoders or {}).items()
        settings: list[object] = [
            self.filter and self.filter.digest,
            [
                {name: _expanded(name, named) for name in tested.feeds or ()},
                in_sides[0] if in_sides else {},
                bool(required and joins),
                self.codecs.size_limit,
            ],
            [(name, named.get(name)) for name in listed if entries is not None or not joins],
            [options.key_rule, options.case_sensitive, self.joins[0].on if joins else None],
            [(field, choice) for field, choice in decoders if not _is_function(choice)],
            *self.join_settings,
        ]
        fields = [
            f for feed in (tested.feeds or {}).values() for f in (*feed.fields, *dict(feed.lifts))
        ]
        # Any field of a side tar, and any that a pattern gathers, may go through a function.
        is_open = any(in_sides) or any(feed.pattern for feed in (tested.feeds or {}).values())
        fields += [field for field, _ in decoders if is_open]
        calls_users_code = any(self.codecs.of(field).is_users for field in fields)
        return Judge(
            self.filter, required, tested, in_sides, settings, options.on_error, calls_users_code
        )

    # Identity

    @property
    def join_settings(self) -> list[object]:
        """Nothing for one plain join, whose caches and states are known by its data alone."""
        found = [(j.on, j.key, j.columns and _by_name(j.columns), j.replace) for j in self.joins]
        return [] if [each[1:] for each in found] in ([], [(KEY, None, False)]) else [found]

    def _settings(self, listed: list[str]) -> dict[str, Any]:
        options, columns = self.options, self.options.columns or ()
        selected = columns.items() if isinstance(columns, Mapping) else columns
        settings = {
            name: getattr(options, name) for name in ("key_rule", "case_sensitive", "missing")
        }
        settings["columns"] = digest([sorted(selected), sorted(listed), *self.join_settings])
        return settings | ({"filters": self.filter.digest[:16]} if self.filter else {})


def checked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses a wrong option among the arguments. A large filter or side table is prepared once."""
    given = {name: arguments[name] for name in OPTION_NAMES if arguments.get(name) is not None}
    options = Options(**given)
    options.validate()
    # What `columns` mean may depend on the `decoders` of a card, which is yet to be read.
    options = Draft(replace(options, columns=None)).options
    return {**arguments, **{n: getattr(options, n) for n in ("filters", "join") if n in given}}


def digest(values: Sequence[Any]) -> str:
    return hashlib.sha256(json.dumps(values, default=int).encode()).hexdigest()[:16]


def _by_name(columns: Columns) -> dict[str, str]:
    return dict(columns) if isinstance(columns, Mapping) else {name: name for name in columns}


def _offered(join: Join, side_columns: Collection[str]) -> dict[str, str]:
    offered = _by_name(join.columns or list(side_columns))
    for entry in offered.values() if side_columns else ():
        if starts_of([entry]).isdisjoint(side_columns):
            cause = f"a Join's columns name {entry!r}, which its side does not offer"
            raise SchemaError(cause, f"Choose among {list(side_columns)}")
    return offered


def _alternatives(entry: str) -> list[str]:
    return [name.strip() for name in entry.split(";")]


def _expanded(name: str, entries: Mapping[str, str]) -> str:
    """The name, with the column that it starts with replaced by what that column is made of."""
    for start, _ in splits_of(name):
        if start in entries:
            return ";".join(each + name[len(start) :] for each in _alternatives(entries[start]))
    return name


def _in_side(names: list[str], join: JoinPlan, entries: Mapping[str, str]) -> dict[str, str]:
    """The names of a filter that a side answers, each as it is called there."""
    known = {name: entry for name, entry in join.offered.items() if name not in entries}
    known |= join.columns
    starts = {name: starts_of([name]) for name in names}
    own = entries.keys() - join.columns.keys()
    return {
        n: _expanded(n, known) for n in names if starts[n] & known.keys() and not starts[n] & own
    }


def _reading(join: JoinPlan, judge: Judge | None, number: int) -> JoinPlan:
    """Notes which of the side's columns are needed, since Parquet can leave the others unread."""
    if join.takes_late:
        return join
    # A filter may name a column that only later files have, so all its names are asked for.
    tested = (
        [*judge.in_sides[number].values(), *judge.filter.names] if judge and judge.filter else []
    )
    return replace(join, read=frozenset(starts_of([*join.columns.values(), *tested])))


def _is_function(choice: object) -> bool:
    return callable(choice) and not isinstance(choice, type)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
