"""Splits a member's name into key, one separator and field: the plain rule, and in bulk."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import SampleError
from .._options import KeyRule, Options
from .buffers import Ints, Mask, ranges_of
from .members import name_text

KEY, URL = "__key__", "__url__"

# The rule "stem" reads `train/images/7.png` as "first_dot" reads `train/7.images.png`.
_IN_FOLDER, _MOVED = r"(^|/)([^/.][^/]*|\.[^/]+)/([^/.]+)\.([^/]+)$", r"\1\3.\2.\4"


def split_name(name: str, rule: KeyRule) -> tuple[str, str] | None:
    """Key and field, or None for a name that belongs to no sample."""
    if rule == "stem":
        return split_name(re.sub(_IN_FOLDER, _MOVED, name), "first_dot")
    folder, _, base = name.rpartition("/")
    if rule == "directory":
        field = base if folder not in ("", ".") else ""
    else:
        field = base.partition(".")[2]
        if rule == "last_dot":
            field = field.rpartition(".")[2]
    if not field or base.startswith((".", "__")):
        return None
    return name[: -len(field) - 1], field


def with_folders_moved(names: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    """The names under which "first_dot" finds the keys and fields that "stem" finds in these."""
    return pc.replace_substring_regex(names, _IN_FOLDER, _MOVED)


class Splits(NamedTuple):
    names: pa.LargeBinaryArray
    """Each is a key, one separator and a field."""
    key_size: Ints
    valid: Mask


def split_names(names: pa.LargeBinaryArray, rule: KeyRule) -> Splits:
    """`split_name` of every name."""
    if rule == "stem":
        return split_names(with_folders_moved(names), "first_dot")
    data, start, end = ranges_of(names)
    # The sentinels give every search an answer, and every name two first letters.
    data = np.append(data, np.frombuffer(b"/./", np.uint8))
    slashes = np.append(-1, np.flatnonzero(data == ord("/")))
    base = np.maximum(start, slashes[slashes.searchsorted(end) - 1] + 1)
    if rule == "directory":
        split = base - 1
        valid = (split > start) & ((split > start + 1) | (data[start] != ord(".")))
    else:
        dots = np.append(-1, np.flatnonzero(data == ord(".")))
        split = dots[dots.searchsorted(base) if rule == "first_dot" else dots.searchsorted(end) - 1]
        valid = split > base
    first = data[base]
    hidden = (first == ord(".")) | ((first == ord("_")) & (data[base + 1] == ord("_")))
    hidden &= (first == ord(".")) | (base + 1 < end)
    return Splits(names, split - start, valid & (split + 1 < end) & ~hidden)


def is_clutter(name: bytes) -> bool:
    """Folders and what macOS adds to archives: left out without a word."""
    base = name.rpartition(b"/")[2]
    return base in (b"", b".DS_Store") or base.startswith(b"._")


LONGEST_NAME_PART = 1000
_UNWRITABLE = r"[\x00-\x1f\x7f\ud800-\udfff]", "has a control character or half a surrogate pair"
_TOO_LONG = rf"\A.{{{LONGEST_NAME_PART + 1}}}", f"has more than {LONGEST_NAME_PART} characters"
_KEY_FAULTS = (
    _UNWRITABLE,
    _TOO_LONG,
    (r"\A[/\\]|\A[A-Za-z]:|(\A|[/\\])\.\.([/\\]|\Z)", "would escape the folder when extracted"),
    (r"(\A|/)\Z", "is empty, or ends in a slash"),
    (r"\.[^/]*\Z", "has a dot in its last part, where readers end the key"),
    (r"(\A|/)__[^/]*\Z", "has a last part that starts with '__', which readers leave out"),
)
_FIELD_FAULTS = (_UNWRITABLE, _TOO_LONG, (r"\A\Z", "is empty"), (r"[/\\]", "has a slash"))
_SAFE_KEY = re.compile(r"([\w-]{1,80}/){0,8}[^\W_][\w-]{0,80}", re.ASCII)


def key_fault(key: str) -> str | None:
    """Why a key must not be written, if it would not read back or is unsafe to extract."""
    return None if _SAFE_KEY.fullmatch(key) else _first_fault(key, _KEY_FAULTS)


def field_fault(field: str) -> str | None:
    return _first_fault(field, _FIELD_FAULTS)


def _first_fault(text: str, faults: tuple[tuple[str, str], ...]) -> str | None:
    return next((fault for pattern, fault in faults if re.search(pattern, text)), None)


# The same rules for any stream of named values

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
