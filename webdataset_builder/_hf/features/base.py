"""What all our features share, and those of plain values.

They add no fields to their parents and equal them, so that saved data opens without us.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import datasets
import pyarrow as pa

from ..._columns.encode import json_text
from ..._index import references
from ..._storage.access import Access

LISTS = (datasets.List, datasets.LargeList)


@dataclass(frozen=True)
class Origin:
    """What features remember of the load that made them, also in another process."""

    on_error: str = "raise"
    num_threads: int | None = None
    grants: dict[str, tuple[str, Access]] = field(default_factory=dict, repr=False)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        references.grants.update(self.grants)


class JsonText(str):
    """A value that is already encoded, which a str that looks like JSON is not."""


class LikeParent:
    """Equal to the feature of `datasets` that it extends."""

    def __eq__(self, other: object) -> bool:
        parent = next(c for c in type(self).__mro__ if c.__module__.startswith("datasets."))
        names = [field.name for field in dataclasses.fields(parent)]
        return isinstance(other, parent) and all(
            getattr(self, n) == getattr(other, n) for n in names
        )


class Ours(LikeParent):
    origin = Origin()

    def __deepcopy__(self, _: object) -> Self:
        """`datasets` copies features at every look, and no attribute of ours changes in place."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


class Value(Ours, datasets.Value):
    ndim = 0
    """How many of the lists around this value are the axes of one array."""


class Json(Ours, datasets.Json):
    """Exact in both directions. Its parent rounds floats, and takes "123" for a number."""

    def encode_example(self, example_data: Any) -> Any:
        if example_data is None or isinstance(example_data, JsonText):
            return example_data
        if isinstance(example_data, str) and not self.decode:
            return JsonText(example_data)
        return JsonText(json_text(example_data))

    def decode_example(self, example_data: Any, token_per_repo_id: Any = None) -> Any:
        try:
            return None if example_data is None else json.loads(example_data)
        except ValueError:  # The parent also stores text such as `007`, which only it can read.
            return datasets.Json.decode_example(self, example_data)

    def cast_storage(self, storage: pa.Array) -> pa.Array:
        values = storage.to_pylist()
        try:
            for text in values:
                if text is not None:
                    json.loads(text)
        except (TypeError, ValueError):
            values = [None if value is None else json_text(value) for value in values]
        return pa.array(values, pa.string()).cast(pa.json_())


def map_leaves(feature: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a nested feature, in which `change` has replaced each innermost one."""
    if isinstance(feature, dict):
        changed = {key: map_leaves(item, change) for key, item in feature.items()}
        return datasets.Features(changed) if isinstance(feature, datasets.Features) else changed
    if isinstance(feature, LISTS):
        return dataclasses.replace(feature, feature=map_leaves(feature.feature, change))
    return change(feature)


def leaves(feature: Any) -> Iterator[Any]:
    if isinstance(feature, dict):
        for item in feature.values():
            yield from leaves(item)
    elif isinstance(feature, LISTS):
        yield from leaves(feature.feature)
    else:
        yield feature


def recast(feature: Any, cls: type[Any], **attributes: Any) -> Any:
    """A copy of a feature in a related class."""
    copy = object.__new__(cls)
    vars(copy).update(vars(feature), **attributes)
    return copy
