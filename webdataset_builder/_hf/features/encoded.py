"""A media value before it is decoded, and what a decoded one remembers of it."""

import random
import sys
import traceback
from typing import Any, NamedTuple

from ..._columns.codecs import bytes_remedy
from ..._errors import OR_SKIP, WebDatasetError, public_url
from ..._index.references import SCHEME, Reference
from ..._media.resize import Draw
from ..._stream.state.identity import file_name

Tokens = dict[str, Any] | None
"""Hub tokens by repository, for the media of another builder's dataset."""


class Context(NamedTuple):
    """Where a value comes from. A stream's values carry it, so that no step can part them."""

    shard: str | None = None
    key: str | None = None
    pass_name: str | None = None
    """Differs between the seeds and the passes of a stream. None outside a stream."""
    skips: bool | None = None
    """Whether its row is left out if it is corrupt. None leaves that to its feature."""
    refills: bool = False
    """Whether another row is then repeated in its place, so that ranks stay equal."""
    aspect: float | None = None
    """That of its whole batch, if the batch is to take one size."""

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
