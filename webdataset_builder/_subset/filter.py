"""Decides each sample by its own values alone, whatever types its neighbours have."""

import hashlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa

from .._columns.encode import MISFITS
from .._columns.types import Digits
from .._tar.buffers import Mask
from .forms import term_of
from .terms import COMPARISONS, LOGIC, Call, Name

# These functions give the same result whether a whole number comes as an integer or as a float.
_BLIND_TO_NUMBER_TYPES = (*COMPARISONS, *LOGIC, "is_null", "is_valid")


class Filter:
    """A filter never changes, so copies share it, and a long list of keys is prepared once."""

    def __init__(self, filters: Any) -> None:
        self._term = term_of(filters)
        terms = list(self._term.walk())
        self.names = list(dict.fromkeys(term.name for term in terms if isinstance(term, Name)))
        self.digest = hashlib.sha256(ascii([term.text for term in terms]).encode()).hexdigest()
        functions = (term.function for term in terms if isinstance(term, Call))
        self.only_compares = all(function in _BLIND_TO_NUMBER_TYPES for function in functions)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def quick_verdicts(self, columns: Mapping[str, pa.Array]) -> Mask | None:
        """The fast path of `verdicts`. It declines if any value is of the wrong type."""
        try:
            return self._passes(columns)
        except MISFITS:
            return None

    def verdicts(self, columns: Mapping[str, list[Any]]) -> tuple[Mask, dict[int, str]]:
        """The samples that pass, and for those whose values cannot be tested, the reason."""
        samples = [
            [_as_python(value) for value in sample]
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
        arrays = {name: pa.array(values) for name, values in columns.items()}
        try:
            return self._passes(arrays)
        except MISFITS:
            labels = [name for name, values in columns.items() if type(values[0]) is Digits]
            if not labels:
                raise
        texts = {name: pa.array([label.text for label in columns[name]]) for name in labels}
        return self._passes(arrays | texts)

    def _passes(self, columns: Mapping[str, pa.Array]) -> Mask:
        result = self._term.evaluate(columns)
        if result.type not in (pa.bool_(), pa.null()):
            raise TypeError(f"it gives {result.type}, and not true or false")
        passes: Mask = result.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False)
        return passes


def _as_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value
