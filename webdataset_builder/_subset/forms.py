"""The forms in which `filters` can be given, which are those of the Parquet builder."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.encode import MISFITS
from .._columns.foreign import as_one_array
from .terms import COMPARISONS, Call, IsIn, Literal, Name, Term

OPERATORS = dict(zip(("==", "!=", "<", "<=", ">", ">="), COMPARISONS, strict=True)) | {"=": "equal"}
SET_OPERATORS = ("in", "not in")

_STEP = re.compile(r"^(call|end|literal|options|(?:nested_)?field_ref): '(.*?)'$", re.M | re.S)


def term_of(filters: Any) -> Term:
    if isinstance(filters, pc.Expression):
        return _from_expression(filters)
    is_flat = _is_list(filters) and all(map(_is_condition, filters))
    choices = [filters] if is_flat else filters
    if not (_is_list(choices) and all(_is_list(c) and all(map(_is_condition, c)) for c in choices)):
        raise ValueError(
            "filters must be a list such as [('json.score', '>', 0.3)], a list of such lists, or "
            f"a pyarrow.compute expression, not {filters!r:.200}"
        )
    conjunctions = [_all("and_kleene", [_condition(*each) for each in c]) for c in choices]
    return _all("or_kleene", conjunctions)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _is_condition(value: Any) -> bool:
    return _is_list(value) and len(value) == 3 and isinstance(value[1], str)


def _all(function: str, terms: Sequence[Term]) -> Term:
    """Halved, so that a thousand conditions do not nest a thousand deep."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return Call(function, (_all(function, terms[:half]), _all(function, terms[half:])))


def _condition(name: Any, operator: str, value: Any) -> Term:
    path = name if isinstance(name, tuple) else (name,)
    if not all(isinstance(step, str) and step for step in path):
        raise ValueError(f"filters: a condition starts with a name, not with {name!r:.80}")
    if operator not in (*OPERATORS, *SET_OPERATORS):
        known = [*OPERATORS, *SET_OPERATORS]
        raise ValueError(f"filters: the operator must be one of {known}, not {operator!r}")
    named = Name(".".join(path))
    try:
        if operator in OPERATORS:
            scalar = value if isinstance(value, pa.Scalar) else pa.scalar(value)
            return Call(OPERATORS[operator], (named, Literal(scalar)))
        is_in = IsIn(named, _array(value))
    except MISFITS as error:
        raise ValueError(f"filters: the value for {name!r} cannot be used: {error}") from None
    return is_in if operator == "in" else Call("invert", (is_in,))


def _array(values: Any) -> pa.Array:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"'in' takes a list or a set, not {values!r:.80}")
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.array(values if isinstance(values, list | np.ndarray) else list(values))
    return as_one_array(pa.chunked_array([values]) if isinstance(values, pa.Array) else values)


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
    term = _next_term(next(steps), steps, values)
    if not any(isinstance(each, Name) for each in term.walk()):
        raise ValueError(f"filters must name a field or column, and {expression} names none")
    return term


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
    if text == "is_in" and options is not None:
        return IsIn(arguments[0], _array(options[0]["value_set"].values))
    return Call(text, tuple(arguments), None if options is None else _serialized(options))


def _serialized(options: pa.StructArray) -> bytes:
    """As `FunctionOptions.serialize` gives them."""
    batch, sink = pa.record_batch([options], [""]), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())
