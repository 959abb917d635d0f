"""What all our features share, and those of plain values.

They add no fields to their parents and equal them, so that saved data opens without us.
"""

import dataclasses
import json
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import datasets
import pyarrow as pa

from ..._columns.codecs import bytes_remedy
from ..._columns.encode import json_text
from ..._errors import OR_SKIP, WebDatasetError, public_url
from ..._index import references
from ..._index.references import SCHEME, Reference
from ..._media.resize import Draw
from ..._storage.access import Access
from ..._stream.checkpoint import file_name

LISTS = (datasets.List, datasets.LargeList)


@dataclass(frozen=True)
class Origin:
    """What features remember of the load that made them, also in another process."""

    on_error: str = "raise"
    num_threads: int | None = None
    grants: dict[str, tuple[str, Access]] = field(default_factory=dict, repr=False)
    refills: bool = False
    """Stands in for the `Context` of a stream's value that has lost its own."""
    written: tuple[Callable[[], Any], ...] = field(default=(), repr=False)
    """Each loads the JSON of a cache as its shards have it. They stay in this process."""

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"written": ()}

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
    lengths: tuple[int, ...] = ()
    """What an empty array is taken to have for each axis, as (0, 4) does among (n, 4)."""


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


class Padded(dict[str, Any]):
    """A JSON object with None for each key of its feature that it lacks."""

    written: dict[str, Any]

    @staticmethod
    def of(items: dict[str, Any], written: dict[str, Any]) -> "Padded":
        shown = Padded(items)
        shown.written = written
        return shown


def padded(value: Any, feature: Any) -> Any:
    """Parsed JSON as a column of this feature gives it."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return Padded.of({k: padded(value.get(k), feature.get(k)) for k in feature | value}, value)
    if isinstance(value, list) and isinstance(feature, LISTS):
        return [padded(item, feature.feature) for item in value]
    return float(value) if type(value) is int and feature == datasets.Value("float64") else value


def unpadded(value: Any) -> Any:
    """Undoes `padded`, and keeps what a function has changed since."""
    if isinstance(value, list):
        return list(map(unpadded, value))
    if not isinstance(value, dict):
        return value
    written = getattr(value, "written", value)
    keys = (k for k in written | value if k in value and (k in written or value[k] is not None))
    is_same = {k for k, v in value.items() if type(v) is float and v == written.get(k)}
    return {key: written[key] if key in is_same else unpadded(value[key]) for key in keys}


def holds_json(feature: Any) -> bool:
    return any(isinstance(leaf, datasets.Json) for leaf in leaves(feature))


def is_json_structure(feature: Any) -> bool:
    """Whether it is a struct or a list, with nothing in it but what JSON is inferred as."""
    plain = [datasets.Json(), *map(datasets.Value, ("bool", "int64", "float64", "string", "null"))]
    are_plain = (leaf in plain and not getattr(leaf, "ndim", 0) for leaf in leaves(feature))
    return isinstance(feature, (dict, *LISTS)) and all(are_plain)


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


Tokens = dict[str, Any] | None
"""Hub tokens by repository, for the media of another builder's dataset."""


class Context(NamedTuple):
    """Where a value comes from. A stream's values carry it, since a step may drop `__key__`."""

    shard: str | None = None
    key: str | None = None
    pass_name: str | None = None
    """Differs between the seeds and the passes of a stream. None outside a stream."""
    skips: bool | None = None
    """Whether its row is left out if it is corrupt. None leaves that to its feature."""
    refills: bool = False
    """Whether another row is then repeated in its place, so that ranks stay equal."""
    aspect: float | None = None
    """The aspect of its whole batch, if the batch is to take one size."""

    @property
    def seed(self) -> str | None:
        return self.pass_name and f"{self.pass_name} {file_name(self.shard or '')}/{self.key}"


class Encoded(dict[str, Any]):
    """The "bytes" and "path" of a media value."""

    context = Context()
    draw: Any = None

    @staticmethod
    def of(
        value: dict[str, Any],
        context: Context | None = None,
        draw: Draw | None = None,
        **items: Any,
    ) -> "Encoded":
        """A copy, with what is given in place of the value's own."""
        encoded = Encoded({"bytes": None, "path": None, **value, **items})
        encoded.context = context or getattr(value, "context", Encoded.context)
        encoded.draw = draw or getattr(value, "draw", None)
        return encoded

    @property
    def member(self) -> str | None:
        path: str | None = self["path"]
        return Reference.parse(path).member if path and path.startswith(SCHEME) else path

    def read(self) -> bytes:
        return (
            Reference.parse(self["path"]).read() if self["bytes"] is None else bytes(self["bytes"])
        )


class Source(NamedTuple):
    """What a decoded value was made from, and by which feature."""

    value: Encoded
    feature: Any

    def error(self, cause: Exception) -> WebDatasetError:
        """Our error for a decoder's, which names the member, and the sample if that is known."""
        value, (shard, key, *_) = self.value, self.value.context
        if isinstance(cause, WebDatasetError):
            error = cause
        else:
            error = self.feature.error_class(
                f"the member cannot be decoded: {type(cause).__name__}: {cause}",
                f"{bytes_remedy(value.member or '')}. Otherwise repair it (`webdataset-builder "
                f"verify --decode` lists all such members), {OR_SKIP}",
                shard=Reference.parse(value["path"]).shard if is_reference(value) else None,
                member=value.member,
            )
        error.shard, error.key = error.shard or (shard and public_url(shard)), error.key or key
        return error


def source_of(value: Any) -> Source | None:
    return getattr(value, "decoded_from", None)


def is_reference(value: Any) -> bool:
    return value.get("bytes") is None and (value.get("path") or "").startswith(SCHEME)


def is_stored(value: Any) -> bool:
    """Whether a value is a member's bytes or a reference to them, and not some other file."""
    return isinstance(value, dict) and (value.get("bytes") is not None or is_reference(value))


def fresh_seed() -> str:
    """From torch's generator if a DataLoader is reading, with or without workers. Else Python's."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if any(name.startswith("torch.utils.data") for name in callers):
        return str(int(sys.modules["torch"].randint(1 << 62, (), device="cpu")))
    return str(random.getrandbits(62))
