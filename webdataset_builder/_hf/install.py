"""Puts our patches into `datasets`, and says what a changed version of it will cost."""

import warnings
from functools import cache

import datasets
from packaging.specifiers import SpecifierSet

from . import cached, internals, streaming

SUPPORTED_DATASETS = SpecifierSet(">=5.0.1,<6")


def install() -> None:
    """Looks for all that we rely on before it changes anything."""
    version = datasets.__version__
    if lacking := internals.builder_changes():
        raise RuntimeError(
            f"webdataset-builder cannot work with datasets {version}, which lacks "
            f"{', '.join(lacking)}. Upgrade webdataset-builder, or install an older datasets."
        )
    if not SUPPORTED_DATASETS.contains(version, prereleases=True):
        _warn_once(
            f"webdataset-builder supports datasets{SUPPORTED_DATASETS}, but {version} is "
            "installed. Install a supported version."
        )
    elif changes := [*internals.stream_changes(), *cached.WRAPPERS.missing()]:
        _warn_once(
            f"datasets {version} has changed {', '.join(changes)}, so webdataset-builder carries "
            "on more slowly. Upgrade webdataset-builder, or install an older datasets."
        )
    streaming.install()


def uninstall() -> None:
    streaming.WRAPPERS.uninstall()
    cached.WRAPPERS.uninstall()


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=5)
