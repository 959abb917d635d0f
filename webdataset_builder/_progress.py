"""Progress bars, for terminals and notebooks only: in a log file, each update is a line."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def progress(items: Iterable[T], total: int, action: str, delay: float = 0) -> Iterator[T]:
    """A bar over shards, which appears after `delay` seconds."""
    if not _are_bars_wanted():
        return iter(items)
    from tqdm.auto import tqdm

    return iter(tqdm(items, action, total, leave=False, unit=" shards", delay=delay))


def _are_bars_wanted() -> bool:
    if datasets := sys.modules.get("datasets"):
        is_disabled = datasets.are_progress_bars_disabled()
    else:
        setting = os.getenv("HF_DATASETS_DISABLE_PROGRESS_BARS", "")
        is_disabled = setting.upper() in ("1", "ON", "YES", "TRUE")
    return not is_disabled and (sys.stderr.isatty() or "ipykernel" in sys.modules)
