"""A fast, lossless WebDataset builder for Hugging Face `datasets`."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._errors import SampleError, SchemaError, ShardError, WebDatasetError

if TYPE_CHECKING:
    from ._hf.config import WebDatasetConfig
    from ._hf.features.media import Audio, Image, Video
    from ._hf.load import load
    from ._hf.registry import register, unregister
    from ._hf.webdataset import WebDataset
    from ._hf.write import write
    from ._options import Join
    from ._tar.keys import group_samples

__all__ = [
    "Audio",
    "Image",
    "Join",
    "SampleError",
    "SchemaError",
    "ShardError",
    "Video",
    "WebDataset",
    "WebDatasetConfig",
    "WebDatasetError",
    "group_samples",
    "load",
    "register",
    "unregister",
    "write",
]

# Imported on first use: `datasets` takes a second to import, which Ray workers and `--help` skip.
_HOMES = {
    "Audio": "_hf.features.media",
    "Image": "_hf.features.media",
    "Join": "_options",
    "Video": "_hf.features.media",
    "WebDataset": "_hf.webdataset",
    "WebDatasetConfig": "_hf.config",
    "group_samples": "_tar.keys",
    "load": "_hf.load",
    "register": "_hf.registry",
    "unregister": "_hf.registry",
    "write": "_hf.write",
}


def __getattr__(name: str) -> object:
    if name == "ray":
        return import_module(".ray", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
