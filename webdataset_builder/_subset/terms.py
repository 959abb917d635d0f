"""A filter as a tree of Arrow's compute functions.

Arrow could evaluate an expression itself, but it would hash the values of `isin` for every batch.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.lookup import Lookup, as_bytes

LOGIC = ("and_kleene", "or_kleene", "invert")
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


class Term(Protocol):
    def evaluate(self, columns: Mapping[str, pa.Array]) -> Any:
        """An array or a scalar. Raises Arrow's error for values of the wrong type."""

    def walk(self) -> Iterator["Term"]:
        """This term and all below it, each before its arguments."""

    @property
    def text(self) -> str:
        """Stands for this term alone in a digest, so it is the same in every process."""


@dataclass(frozen=True)
class Name:
    name: str

    def evaluate(self, columns: Mapping[str, pa.Array]) -> Any:
        return columns[self.name]

    def walk(self) -> Iterator[Term]:
        yield self

    @property
    def text(self) -> str:
        return f"name {self.name}"


@dataclass(frozen=True)
class Literal:
    value: pa.Scalar

    def evaluate(self, columns: Mapping[str, pa.Array]) -> Any:
        return self.value

    def walk(self) -> Iterator[Term]:
        yield self

    @property
    def text(self) -> str:
        return f"{self.value.type} {self.value.as_py()}"


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Term, ...]
    options: bytes | None = None
    """Serialized, since Arrow's objects for options cannot be pickled."""

    def evaluate(self, columns: Mapping[str, pa.Array]) -> Any:
        values = [argument.evaluate(columns) for argument in self.arguments]
        if self.function in LOGIC:
            values = [value.cast(pa.bool_()) if _is_null(value) else value for value in values]
        try:
            return pc.call_function(self.function, values, self._options)
        except pa.ArrowNotImplementedError:
            # Values that are all null have no type, and most functions know none such.
            if not any(map(_is_null, values)):
                raise
            return pa.nulls(len(next(iter(columns.values()))))

    def walk(self) -> Iterator[Term]:
        yield self
        for argument in self.arguments:
            yield from argument.walk()

    @property
    def text(self) -> str:
        return f"{self.function} {len(self.arguments)} {self._options or ''}"

    @property
    def _options(self) -> pc.FunctionOptions | None:
        return self.options and pc.FunctionOptions.deserialize(pa.py_buffer(self.options))


class IsIn:
    """As in Arrow, the result is never null: a null is among the values, or it is not."""

    def __init__(self, argument: Term, values: pa.Array) -> None:
        self._argument, self._has_null = argument, values.null_count > 0
        self._values = values.drop_null()
        spelled = as_bytes(self._values)
        self._lookup = None if spelled is None else Lookup(pa.chunked_array([spelled]))

    def evaluate(self, columns: Mapping[str, pa.Array]) -> Any:
        tested = self._argument.evaluate(columns)
        if isinstance(tested, pa.Scalar):
            tested = pa.repeat(tested, len(next(iter(columns.values()))))
        spelled = as_bytes(tested) if self._lookup else None
        is_alike = pa.types.is_integer(tested.type) == pa.types.is_integer(self._values.type)
        if _is_null(tested) or not len(self._values):
            found = pa.array(np.zeros(len(tested), bool))
        elif self._lookup and spelled is not None and is_alike:
            found = pa.array(self._lookup.rows_of(spelled.cast(pa.large_binary())) >= 0)
        elif (spelled := as_bytes(tested)) is not None and self._lookup:
            # Arrow would turn one into the other, and find no 12 among keys such as "000012".
            raise pa.ArrowTypeError(f"{tested.type} is looked for among {self._values.type}")
        else:
            found = pc.is_in(tested, self._values)
        return pc.if_else(tested.is_null(), self._has_null, found)

    def walk(self) -> Iterator[Term]:
        yield self
        yield from self._argument.walk()

    @property
    def text(self) -> str:
        if self._lookup:
            digest = f"{pa.types.is_integer(self._values.type)} {self._lookup.digest()}"
        else:
            spelled = sorted(set(map(str, self._values.to_pylist())))
            digest = hashlib.sha256(ascii(spelled).encode()).hexdigest()
        return f"is_in {self._has_null} {digest}"


def _is_null(value: Any) -> bool:
    return bool(pa.types.is_null(value.type))
