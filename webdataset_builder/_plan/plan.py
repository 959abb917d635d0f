"""The plan of a load. Readers and streams follow it, and never look at an option themselves."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from .._columns.selection import Selection
from .._columns.types import Schema
from .._options import OnError, OnUnknownField, Remainder
from .._subset.judge import Judge, Required
from .._subset.sides import JoinPlan
from .._tar.samples import Naming


class Ordering(NamedTuple):
    """How a stream is shuffled and divided. The fields are the options of the same names."""

    shuffle: int = 0
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    remainder: Remainder = "pad"
    repeat: bool = False
    batch_size: int | None = None
    bucket_by: str | None = None

    @property
    def is_planned(self) -> bool:
        """Whether the order follows from the shards' sample counts."""
        return self.shuffle > 0 or self.world_size > 1 or bool(self.batch_size)


@dataclass(frozen=True, eq=False)
class Plan:
    naming: Naming
    selection: Selection
    """The columns that come from the shards, and the members that feed each."""
    schema: Schema = field(default_factory=dict)
    """The type of each column, joined ones included."""
    joins: tuple[JoinPlan, ...] = ()
    judge: Judge | None = None
    """Decides which samples count. Spans and positions number only those."""
    required: Required | None = None
    """Under `missing="raise"`, a sample that lacks any of this is a bad one."""
    on_error: OnError = "raise"
    on_unknown_field: OnUnknownField = "ignore"
    order: Ordering = field(default_factory=Ordering)
    num_threads: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What decides the samples and columns, in the form in which a saved state holds it."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def meaning(self) -> object:
        """Equal for two plans that take the names in the options in the same way."""
        return self.selection.feeds, [join.columns for join in self.joins]

    @cached_property
    def unjudged(self) -> Selection:
        """For samples that are yet to be judged: the bytes both for their rows and for that."""
        return replace(self.selection, also=self.judge.tested) if self.judge else self.selection

    def for_types(self) -> "Plan":
        """For inference, which also looks at the samples that do not count."""
        selection = replace(self.unjudged, only_types=True)
        return replace(self, selection=selection, schema={}, judge=None, required=None)

    def narrowed(self, columns: Collection[str]) -> "Plan":
        """Fetches and decodes only these columns, unless the others can still make a sample bad."""
        if self.required or self.on_error == "skip":
            return self
        schema = {name: type_ for name, type_ in self.schema.items() if name in columns}
        joined = {name for join in self.joins if not join.replaces for name in join.columns}
        feeds = {name: self.selection.feed(name) for name in schema if name not in joined}
        joins = tuple(join.narrowed(schema) for join in self.joins)
        selection = replace(self.selection, feeds=feeds)
        return replace(self, selection=selection, schema=schema, joins=joins)
