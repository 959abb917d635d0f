"""Dotted paths into objects, in Python values and in Arrow arrays."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from .types import Type

Path: TypeAlias = tuple[str, ...]

ABSENT = object()


def splits_of(name: str) -> Iterator[tuple[str, Path]]:
    """Each way to read a name as a field or column and a path into it, the whole name first."""
    words = name.split(".")
    return ((".".join(words[:n]), tuple(words[n:])) for n in range(len(words), 0, -1))


def starts_of(names: Iterable[str]) -> set[str]:
    """The columns that these names could be, or lead into."""
    return {start for name in names for start, _ in splits_of(name)}


def value_at(value: Any, path: Path) -> Any:
    """ABSENT where the path leads nowhere. A key may have dots of its own."""
    if not path:
        return value
    if isinstance(value, dict):
        for size in range(len(path), 0, -1):
            if (key := ".".join(path[:size])) in value:
                return value_at(value[key], path[size:])
    return ABSENT


def array_at(array: pa.Array, type_: Type, path: Path) -> tuple[pa.Array, Type] | None:
    """`value_at` of each value, with their type. It declines where keys are absent or dotted."""
    for key in path:
        if not isinstance(type_, dict) or key not in type_ or "." in "".join(type_):
            return None
        array, type_ = pc.struct_field(array, [list(type_).index(key)]), type_[key]
    return array, type_


def paths_in(name: str, type_: Type) -> Iterator[str]:
    """The name, and every dotted path that leads into a value of this type."""
    yield name
    if isinstance(type_, dict):
        for key, item in type_.items():
            yield from paths_in(f"{name}.{key}", item)
