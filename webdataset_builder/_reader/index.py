"""A shard's samples, known before their bytes are read, and the check of that knowledge."""

from collections.abc import Collection
from functools import cached_property

import numpy as np
import pyarrow.compute as pc

from .._columns.selection import Selection
from .._options import Options
from .._tar.index_formats import Listing
from .._tar.links import is_link
from .._tar.members import BLOCK, Members
from .._tar.samples import Samples, group, regroup
from .._tar.scanner import Scanner
from .._tar.spans import Ints


class Index:
    def __init__(self, listing: Listing, options: Options, scanner: Scanner | None = None) -> None:
        """`scanner` made the listing just now. One without is checked as its shard is read."""
        self.listing, self.options = listing, options
        self.is_fresh = scanner is not None
        self.damage = scanner.damage if scanner else None
        self.odd_gaps = scanner.odd_gaps if scanner else []
        neighbours, self.left_out = group(listing.members, options.key_rule, options.case_sensitive)
        self.samples = regroup(neighbours)
        self.is_in_order = bool((np.diff(self.samples.members.offset) > 0).all())
        if self.damage and len(neighbours):
            self.samples = _whole(self.samples, neighbours)

    def complete(self, selection: Selection, required: Collection[str]) -> Samples:
        return self.samples.where(selection.complete(self.samples, required))

    def offsets(self, samples: Samples) -> Ints:
        """Where each sample lies, or would if the shard were in order."""
        if self.is_in_order:
            return samples.members.offset[samples.bounds[:-1]]
        return np.append(0, (samples.members.size + BLOCK).cumsum())[samples.bounds[:-1]]

    @cached_property
    def by_offset(self) -> Members:
        members = self.listing.members
        is_sorted = (np.diff(members.offset) >= 0).all()
        return members if is_sorted else members[members.offset.argsort(kind="stable")]

    @cached_property
    def ends(self) -> Ints:
        """`ends[i]` is where the headers of `by_offset[i]` start, at the earliest."""
        return np.append(0, self.by_offset.end)

    def unlisted(self, found: Members, starts: Ints, stops: Ints) -> list[str] | None:
        """Holds the index to the headers `found` in some ranges of the shard.

        Returns None if they disagree, or else the names found that belong to no sample.
        """
        first, last = (
            self.by_offset.offset.searchsorted(ends, "right") for ends in (starts, stops)
        )
        rows = np.concatenate(list(map(np.arange, first, last)))
        listed = self.by_offset[rows]
        match = found.offset.searchsorted(listed.offset)
        if (match == len(found)).any():
            return None
        if (found.offset[match] != listed.offset).any() or (found.size[match] != listed.size).any():
            return None
        if self.listing.named:
            same = pc.equal(found.names.take(match), listed.names)
            match = match[same.to_numpy(zero_copy_only=False)]
        others = np.ones(len(found), bool)
        others[match] = False
        if not others.any():
            return []
        options = self.options
        extra, names = group(
            found[np.flatnonzero(others)], options.key_rule, options.case_sensitive
        )
        # A link is listed with its target's offset, so only its name can be checked.
        if len(extra):
            is_listed = pc.is_in(extra.members.names, self.listing.members.names)
            if is_listed.false_count or not is_link(extra.members).all():
                return None
        return names


def _whole(samples: Samples, neighbours: Samples) -> Samples:
    """Of a damaged shard, the samples that the lost rest cannot have belonged to."""
    if samples is neighbours:
        return samples[:-1]
    unfinished = np.isin(samples.members.start, neighbours[-1:].members.start)
    whole = np.diff(samples.bounds) == np.diff(samples.bounds).max()
    whole[samples.owner[unfinished]] = False
    return samples.where(whole)
