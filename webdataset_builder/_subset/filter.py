"""The `filters` option as a tree of Arrow's compute functions, and the verdicts that it gives.

Arrow could evaluate an expression itself, but it would hash the values of `isin` for every batch.
"""

import hashlib
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.encode import MISFITS
from .._columns.lookup import Lookup, as_bytes, normal_keys, set_digest
from .._columns.side import as_one_array
from .._columns.types import Digits
from .._tar.buffers import Mask
from .._tar.keys import KEY

_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_OPERATORS = dict(zip(("==", "!=", "<", "<=", ">", ">="), _COMPARISONS, strict=True))
_OPERATORS |= {"=": "equal", "in": "is_in", "not in": "is_in"}
_NULL_TESTS = {"equal": "is_null", "not_equal": "is_valid"}
_LOGIC = ("and_kleene", "or_kleene", "invert")
# These functions give the same result whether a whole number comes as an integer or as a float.
_BLIND_TO_NUMBER_TYPES = (*_COMPARISONS, *_LOGIC, *_NULL_TESTS.values())

Columns: TypeAlias = Mapping[str, pa.Array]
Term: TypeAlias = "Name | Literal | Call | IsIn"
"""`evaluate` gives an array or a scalar. `text` stands for the term alone in a digest."""


class Filter:
    """Decides each sample by its own values alone, whatever types its neighbours have.

    A filter never changes, so copies share it, and a long list of keys is prepared once.
    """

    def __init__(self, filters: Any) -> None:
        is_expression = isinstance(filters, pc.Expression)
        self._term = _from_expression(filters) if is_expression else _from_lists(filters)
        terms = list(_walk(self._term))
        self.names = list(dict.fromkeys(term.name for term in terms if isinstance(term, Name)))
        if not self.names:
            raise ValueError(f"filters must name a field or column, and {filters} names none")
        self.digest = hashlib.sha256(ascii([term.text for term in terms]).encode()).hexdigest()
        """It is the same in every process. Caches hold it, and saved states its beginning."""
        if KEY in self.names and any(map(_has_odd_keys, terms)):
            self.digest += " respelled"  # Version 0.1 compared such keys as they were written.
        functions = (term.function for term in terms if isinstance(term, Call))
        self.only_compares = all(function in _BLIND_TO_NUMBER_TYPES for function in functions)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def quick_verdicts(self, columns: Columns) -> Mask | None:
        """The fast path of `verdicts`. It declines if any value is of the wrong type."""
        try:
            return self._passes(columns)
        except MISFITS:
            return None

    def verdicts(self, columns: Mapping[str, list[Any]]) -> tuple[Mask, dict[int, str]]:
        """The samples that pass, and for those whose values cannot be tested, the reason."""
        samples = [
            [value.tolist() if isinstance(value, np.ndarray) else value for value in sample]
            for sample in zip(*(columns[name] for name in self.names), strict=True)
        ]
        alike: dict[tuple[type, ...], list[int]] = {}
        for number, sample in enumerate(samples):
            alike.setdefault(tuple(map(type, sample)), []).append(number)
        passes, reasons = np.zeros(len(samples), bool), {}
        pending = list(alike.values())
        while pending:
            numbers = pending.pop()
            try:
                passes[numbers] = self._passes_alike([samples[number] for number in numbers])
            except MISFITS as error:
                if len(numbers) > 1:
                    pending += ([number] for number in numbers)
                    continue
                named = zip(self.names, samples[numbers[0]], strict=True)
                shown = ", ".join(f"{name} = {value!r:.80}" for name, value in named)
                reasons[numbers[0]] = f"the filter cannot test {shown}: {error}"
        return passes, reasons

    def _passes_alike(self, samples: list[list[Any]]) -> Mask:
        """A label of digits is tested as a number, or as text if the filter compares it so."""
        columns = dict(zip(self.names, zip(*samples, strict=True), strict=True))
        arrays = {name: _array_of(values) for name, values in columns.items()}
        try:
            return self._passes(arrays)
        except MISFITS:
            labels = [name for name, values in columns.items() if type(values[0]) is Digits]
            if not labels:
                raise
        texts = {name: pa.array([label.text for label in columns[name]]) for name in labels}
        return self._passes(arrays | texts)

    def _passes(self, columns: Columns) -> Mask:
        result = self._term.evaluate(columns)
        if result.type not in (pa.bool_(), pa.null()):
            raise TypeError(f"it gives {result.type}, and not true or false")
        passes: Mask = result.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False)
        return passes


# Terms


@dataclass(frozen=True)
class Name:
    name: str
    arguments = ()

    def evaluate(self, columns: Columns) -> Any:
        return columns[self.name]

    @property
    def text(self) -> str:
        return f"name {self.name}"


@dataclass(frozen=True)
class Literal:
    value: pa.Scalar
    arguments = ()

    def evaluate(self, columns: Columns) -> Any:
        return self.value

    @property
    def text(self) -> str:
        return f"{self.value.type} {self.value.as_py()}"


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Term, ...]
    options: bytes | None = None
    """Serialized, since Arrow's objects for options cannot be pickled."""

    def evaluate(self, columns: Columns) -> Any:
        values = [argument.evaluate(columns) for argument in self.arguments]
        if self.function in _LOGIC:
            values = [value.cast(pa.bool_()) if _is_null(value) else value for value in values]
        if self.function in ("equal", "not_equal") and Name(KEY) in self.arguments:
            values = [_as_keys(_repeated(value, columns)) for value in values]
        try:
            return pc.call_function(self.function, values, self._options)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            # Values that are all null have no type, and most functions know none such.
            if any(map(_is_null, values)):
                return _repeated(pa.scalar(None), columns)
            if self.function not in _COMPARISONS or not all(map(_is_number, values)):
                raise
        # Arrow needs one type that holds both numbers, and a large uint64 has none with others.
        pairs = zip(*(_repeated(value, columns).to_pylist() for value in values), strict=True)
        compare = _COMPARISONS[self.function]
        return pa.array([None if None in pair else compare(*pair) for pair in pairs], pa.bool_())

    @property
    def text(self) -> str:
        return f"{self.function} {len(self.arguments)} {self._options or ''}"

    @property
    def _options(self) -> pc.FunctionOptions | None:
        return self.options and pc.FunctionOptions.deserialize(pa.py_buffer(self.options))


class IsIn:
    """As in Arrow, the result is never null: a null is among the values, or it is not."""

    def __init__(self, argument: Term, values: pa.Array) -> None:
        self.arguments, self._has_null = (argument,), values.null_count > 0
        self.values, self._tests_keys = values.drop_null(), argument == Name(KEY)
        spelled = as_bytes(_as_keys(self.values) if self._tests_keys else self.values)
        self._lookup = None if spelled is None else Lookup(pa.chunked_array([spelled]))

    def evaluate(self, columns: Columns) -> Any:
        tested = _repeated(self.arguments[0].evaluate(columns), columns)
        found = self._found(_as_keys(tested) if self._tests_keys else tested)
        return pc.if_else(tested.is_null(), self._has_null, found)

    def _found(self, tested: pa.Array) -> Any:
        if _is_null(tested) or not len(self.values):
            return np.zeros(len(tested), bool)
        if self._lookup and (spelled := as_bytes(tested)) is not None:
            if _is_number(tested) != _is_number(self.values):
                # Arrow would turn one into the other, and find no 12 among keys such as "000012".
                raise pa.ArrowTypeError(f"{tested.type} is looked for among {self.values.type}")
            return self._lookup.rows_of(spelled.cast(pa.large_binary())) >= 0
        try:
            return pc.is_in(tested, self.values)
        except pa.ArrowException:
            if not (_is_number(tested) and _is_number(self.values)):
                raise
        numbers = set(self.values.to_pylist())
        return np.array([number in numbers for number in tested.to_pylist()], bool)

    @property
    def text(self) -> str:
        if (spelled := as_bytes(self.values)) is not None:
            digest = f"{_is_number(self.values)} {set_digest(spelled)}"
        else:
            texts = sorted(set(map(str, self.values.to_pylist())))
            digest = hashlib.sha256(ascii(texts).encode()).hexdigest()
        return f"is_in {self._has_null} {digest}"


def _walk(term: Term) -> Iterator[Term]:
    """The term and all below it, each before its arguments."""
    yield term
    for argument in term.arguments:
        yield from _walk(argument)


def _repeated(value: Any, columns: Columns) -> pa.Array:
    """A scalar once for each sample. An array stays as it is."""
    count = len(next(iter(columns.values())))
    return pa.repeat(value, count) if isinstance(value, pa.Scalar) else value


def _as_keys(values: pa.Array) -> pa.Array:
    """Text in the one spelling in which keys are compared. Other values stay as they are."""
    spelled = None if _is_number(values) else as_bytes(values)
    return values if spelled is None else normal_keys(spelled)


def _has_odd_keys(term: Term) -> bool:
    if not isinstance(term, Literal | IsIn):
        return False
    spelled = as_bytes(term.values if isinstance(term, IsIn) else pa.repeat(term.value, 1))
    return spelled is not None and normal_keys(spelled) != spelled


def _is_null(value: Any) -> bool:
    return bool(pa.types.is_null(value.type))


def _is_number(value: Any) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(is_kind(value.type) for is_kind in kinds)


def _array_of(values: Sequence[Any] | np.ndarray[Any, Any]) -> pa.Array:
    """Arrow infers no type for integers from 2**63 on, such as hashes."""
    with suppress(OverflowError):
        return pa.array(values)
    if not all(value is None or isinstance(value, int) for value in values):
        raise TypeError("integers of over 63 bits stand among other values")
    with suppress(OverflowError):
        return pa.array(values, pa.uint64())
    return pa.array([None if value is None else Decimal(value) for value in values])


# The forms in which `filters` can be given, which are those of the Parquet builder


def _from_lists(filters: Any) -> Term:
    is_flat = _is_list(filters) and all(map(_is_condition, filters))
    choices = [filters] if is_flat else filters
    if not (_is_list(choices) and all(_is_list(c) and all(map(_is_condition, c)) for c in choices)):
        raise ValueError(
            "filters must be a list such as [('json.score', '>', 0.3)], a list of such lists, or "
            f"a pyarrow.compute expression, not {filters!r:.200}"
        )
    conjunctions = [_joined("and_kleene", [_condition(*each) for each in c]) for c in choices]
    return _joined("or_kleene", conjunctions)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _is_condition(value: Any) -> bool:
    return _is_list(value) and len(value) == 3 and isinstance(value[1], str)


def _joined(function: str, terms: Sequence[Term]) -> Term:
    """Halved, so that a thousand conditions do not nest a thousand deep."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return Call(function, (_joined(function, terms[:half]), _joined(function, terms[half:])))


def _condition(name: Any, sign: str, value: Any) -> Term:
    path = name if isinstance(name, tuple) else (name,)
    if not all(isinstance(step, str) and step for step in path):
        raise ValueError(f"filters: a condition starts with a name, not with {name!r:.80}")
    if sign not in _OPERATORS:
        raise ValueError(f"filters: the operator must be one of {list(_OPERATORS)}, not {sign!r}")
    named = Name(".".join(path))
    try:
        if _OPERATORS[sign] in _COMPARISONS:
            scalar = value if isinstance(value, pa.Scalar) else _array_of([value])[0]
            return _comparison(_OPERATORS[sign], (named, Literal(scalar)))
        is_in = IsIn(named, _value_set(value))
    except MISFITS as error:
        raise ValueError(f"filters: the value for {name!r} cannot be used: {error}") from None
    return is_in if sign == "in" else Call("invert", (is_in,))


def _comparison(function: str, arguments: tuple[Term, ...]) -> Term:
    """To Arrow, a comparison with None is always null, so that no sample would pass."""
    others = [a for a in arguments if not isinstance(a, Literal) or a.value.is_valid]
    if len(others) != 1:
        return Call(function, arguments)
    if function not in _NULL_TESTS:
        raise ValueError("a filter can compare with None only by == and !=")
    return Call(_NULL_TESTS[function], tuple(others))


def _value_set(values: Any) -> pa.Array:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"'in' takes a list or a set, not {values!r:.80}")
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = _array_of(values if isinstance(values, list | np.ndarray) else list(values))
    return as_one_array(values)


_STEP = re.compile(r"^(call|end|literal|options|(?:nested_)?field_ref): '(.*?)'$", re.M | re.S)


def _from_expression(expression: pc.Expression) -> Term:
    """Arrow shows an expression's terms only as it serializes them, for pickle.

    That is one row of values, and metadata that lists the steps of the tree. Their keys repeat, so
    they are read from the schema's text and not from its dict.
    """
    try:
        _, (serialized,) = expression.__reduce__()
    except pa.ArrowNotImplementedError:
        raise ValueError("filters must refer to fields by name, not by number") from None
    values = pa.ipc.open_file(serialized).get_batch(0)
    text = values.schema.to_string(truncate_metadata=False, element_size_limit=1 << 30)
    steps = iter(_STEP.findall(text.partition("-- schema metadata --")[2]))
    return _next_term(next(steps), steps, values)


def _next_term(
    first: tuple[str, str], steps: Iterator[tuple[str, str]], values: pa.RecordBatch
) -> Term:
    kind, text = first
    if kind == "literal":
        return Literal(values[int(text)][0])
    if kind == "field_ref":
        return Name(text)
    if kind == "nested_field_ref":
        return Name(".".join(next(steps)[1] for _ in range(int(text))))
    arguments, options = [], None
    while (step := next(steps))[0] != "end":
        if step[0] == "options":
            options = values[int(step[1])]
        else:
            arguments.append(_next_term(step, steps, values))
    if text in _COMPARISONS:
        return _comparison(text, tuple(arguments))
    if text == "is_in" and options is not None:
        members = _value_set(options[0]["value_set"].values)
        skips_nulls = options[0]["null_matching_behavior"].as_py()
        return IsIn(arguments[0], members.drop_null() if skips_nulls else members)
    return Call(text, tuple(arguments), None if options is None else _serialized(options))


def _serialized(options: pa.StructArray) -> bytes:
    """As `FunctionOptions.serialize` gives them."""
    batch, sink = pa.record_batch([options], [""]), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())
