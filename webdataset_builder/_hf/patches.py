"""Changes to `datasets` that can be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any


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

    def wrap(self, cls: type, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original method, then its arguments."""
        attribute = vars(cls)[name]
        is_class_method = isinstance(attribute, classmethod)
        original = attribute.__func__ if is_class_method else attribute

        @wraps(original)
        def method(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        self.callback(setattr, cls, name, attribute)
        setattr(cls, name, classmethod(method) if is_class_method else method)
