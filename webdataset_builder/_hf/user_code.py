"""What the functions in `decoders` do, for the name of a cache.

`datasets` knows an imported function by its name alone, and so would miss an edit to it.
"""

import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from . import internals

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def user_code(decoders: Mapping[str, Any] | None) -> list[str]:
    """Digests of all code and data of the user's own modules that the functions can reach.

    Empty if they reach only the running script, whose code `datasets` hashes by itself.
    """
    seen: dict[object, Any] = {}
    digests = list(_digests(dict(decoders or {}), (), seen))
    modules = {_module_of(value) for value in seen.values() if _is_users(value)}
    return digests if modules - {"__main__"} else []


def _digests(value: Any, names: tuple[str, ...], seen: dict[object, Any]) -> Iterator[str]:
    """`names` are those that the code at hand mentions, and so may look up in a module."""
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
        return
    if (key := (id(value), names if isinstance(value, ModuleType) else ())) in seen:
        return
    seen[key] = value
    inner: Any
    if isinstance(value, dict):
        inner = [*value.items()]
    elif isinstance(value, list | tuple):
        inner = value
    elif isinstance(value, partial):
        inner = value.func, value.args, value.keywords
    elif isinstance(value, MethodType):
        inner = value.__func__, value.__self__
    elif hasattr(value, "__wrapped__") and not isinstance(value, FunctionType):
        inner = [value.__wrapped__]
    elif not _is_users(value):
        yield _digest(value)
        return
    elif isinstance(value, FunctionType):
        names, cells = tuple(_names(value.__code__)), value.__closure__ or ()
        inner = [value.__code__, value.__defaults__, value.__kwdefaults__]
        inner += [cell.cell_contents for cell in cells if cell != CellType()]
        inner += [value.__globals__[name] for name in names if name in value.__globals__]
    elif isinstance(value, ModuleType):
        inner = [vars(value)[name] for name in names if name in vars(value)]
    else:
        kin = value.__bases__ if isinstance(value, type) else [type(value)]
        inner = [*kin, dict(getattr(value, "__dict__", {}))]
    for each in inner:
        yield from _digests(each, names, seen)


def _digest(value: Any) -> str:
    try:
        return str(internals.Hasher.hash(value))
    except Exception:  # A function may use a lock or a connection, which pickle refuses.
        return type(value).__name__


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _module_of(value: Any) -> str:
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")


def _is_users(value: Any) -> bool:
    name = _module_of(value)
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or bool(file and not file.startswith(_INSTALLED))
