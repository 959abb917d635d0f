"""What all ways of reading a shard need to know about one pass."""

from collections.abc import Collection
from typing import NamedTuple

from .._columns.selection import Selection
from .report import Report


class Reading(NamedTuple):
    selection: Selection
    required: Collection[str]
    """Samples without one of these columns do not count as samples."""
    part_size: int
    report: Report
