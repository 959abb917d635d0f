"""Groups any stream of named values by the rules that group a tar's members."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from .._errors import SampleError
from .._options import KeyRule, Options
from .keys import KEY, URL, split_name
from .members import name_text

Pairs: TypeAlias = Iterable[tuple[str | bytes | os.PathLike[str], Any]]


def group_samples(
    pairs: Pairs,
    *,
    key_rule: KeyRule = "first_dot",
    case_sensitive: bool = True,
) -> Iterator[dict[str, Any]]:
    """Lazily groups neighbouring `(path, value)` pairs into dicts of `__key__` and fields.

    Backslashes count as separators. Hidden files and files without a suffix are left out.
    """
    Options(key_rule=key_rule, case_sensitive=case_sensitive).validate()
    return _grouped(pairs, key_rule, case_sensitive)


def _grouped(pairs: Pairs, key_rule: KeyRule, case_sensitive: bool) -> Iterator[dict[str, Any]]:
    sample: dict[str, Any] = {}
    for path, value in pairs:
        if isinstance(path, bytes):
            name = name_text(path.replace(b"\\", b"/"))
        else:
            name = os.fspath(path).replace("\\", "/")
        key, field = split_name(name, key_rule) or ("", "")
        field = field if case_sensitive else field.lower()
        if field in ("", KEY, URL):
            continue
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
