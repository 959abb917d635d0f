"""Changes to `datasets` that can be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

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

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original method or function, then its arguments."""
        attribute = vars(owner)[name]
        is_class_method = isinstance(attribute, classmethod)
        original = attribute.__func__ if is_class_method else attribute

        @wraps(original)
        def method(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        self.callback(setattr, owner, name, attribute)
        setattr(owner, name, classmethod(method) if is_class_method else method)
