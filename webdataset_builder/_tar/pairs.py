"""Groups any stream of named values by the rules that group a tar's members."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from .._errors import SampleError
from .._options import KeyRule, Options
from .keys import KEY, split_name


def group_samples(
    pairs: Iterable[tuple[str | os.PathLike[str], Any]],
    *,
    key_rule: KeyRule = "first_dot",
    case_sensitive: bool = True,
) -> Iterator[dict[str, Any]]:
    """Lazily groups neighbouring `(path, value)` pairs into dicts of `__key__` and fields.

    Backslashes count as separators. Hidden files and files without a suffix are left out.
    """
    Options(key_rule=key_rule, case_sensitive=case_sensitive).validate()
    sample: dict[str, Any] = {}
    for path, value in pairs:
        name = os.fspath(path).replace("\\", "/")
        split = split_name(name, key_rule)
        if split is None:
            continue
        key, field = split[0], split[1] if case_sensitive else split[1].lower()
        if sample and sample[KEY] != key:
            yield sample
            sample = {}
        sample.setdefault(KEY, key)
        if field in sample:
            cause = f"the sample has the field {field!r} twice"
            raise SampleError(cause, "Rename or drop one of the two", key=key, member=name)
        sample[field] = value
    if sample:
        yield sample
