"""Changes to `datasets` that can be undone."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from . import host

Stock = Callable[..., Any]


class Patches(ExitStack):
    def set_item(self, table: dict[str, Any], key: str, value: object) -> None:
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        else:
            self.callback(table.pop, key, None)
        table[key] = value

    def append(self, items: list[str], item: str) -> None:
        self.callback(items.remove, item)
        items.append(item)

    def wrap(self, path: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original function, then its arguments. It may be missing."""
        if (original := host.find(path)) is None:
            return

        @wraps(original)
        def function(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        module, _, qualified = path.partition(":")
        cls, _, name = qualified.rpartition(".")
        owner = host.find(f"{module}:{cls}")
        self.callback(setattr, owner, name, original)
        setattr(owner, name, function)


class Wrappers:
    """Wrappers by the path of their target, which are in place all together or not at all."""

    def __init__(self, by_path: dict[str, Callable[..., Any]]) -> None:
        self._by_path = by_path
        self._lock = threading.Lock()
        self._patches: Patches | None = None

    def missing(self) -> list[str]:
        return [path for path in self._by_path if host.find(path) is None]

    def install(self) -> None:
        if self._patches is not None:
            return
        with self._lock, Patches() as patches:
            if self._patches is None:
                for path, wrapper in self._by_path.items():
                    patches.wrap(path, wrapper)
                self._patches = patches.pop_all()

    def uninstall(self) -> None:
        with self._lock:
            if self._patches is not None:
                self._patches.close()
            self._patches = None
