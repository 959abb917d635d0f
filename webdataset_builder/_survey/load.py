"""A load, as every front end makes it: options, then shards, then the plan for those shards."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from .._columns.selection import Selection
from .._columns.types import Schema, has_drifted
from .._files.finding import shards_among
from .._index.indexes import Indexes
from .._index.shard import Shard
from .._index.sidecars import shards_of_splits
from .._options import Options
from .._order.epoch import Span
from .._plan.draft import Draft, Seen
from .._plan.plan import Plan
from .._reader.part import settle
from .._reader.reader import Reader
from .._reader.report import Report
from .._storage.access import Access
from .._storage.cache.folder import CacheFolder
from .._storage.storage import Storage
from .._subset.side_files import SideData, sides_of_splits
from .._tar.keys import KEY
from .inference import infer_schema
from .sightings import Sightings, side_columns

Files = Mapping[str, Sequence[str]]
"""URLs by split."""


class Load:
    """Making one touches no file."""

    def __init__(self, draft: Draft, access: Access, cache_dir: str | None = None) -> None:
        options = self.options = draft.options
        self._draft = draft
        self.storage = Storage(replace(access, shard_cache=CacheFolder.of(options)), options.mmap)
        needs_keys = bool(draft.filter or draft.joins)
        indexes = Indexes(self.storage, draft.naming, cache_dir or _datasets_cache(), needs_keys)
        self.reader = Reader(draft.guess, self.storage, indexes)
        """For what needs no schema, if the options hold no names that only samples can explain."""

    @staticmethod
    def of(options: Options, access: Access) -> "Load":
        return Load(Draft(options), access)

    def shard_urls(self, files: Files) -> dict[str, list[str]]:
        return {split: shards_among(listed, self.storage) for split, listed in files.items()}

    def sides(self, urls: Files) -> list[dict[str, list[SideData]]]:
        """For each join, the side data of each shard."""
        draft = self._draft
        plain = Plan(draft.naming, Selection(draft.codecs), on_error=self.options.on_error)
        tars = _Tars(replace(self.reader, plan=plain))
        return [sides_of_splits(join, urls, self.storage, tars) for join in draft.joins]

    def shards(self, files: Files) -> dict[str, list[Shard]]:
        urls = self.shard_urls(files)
        sides, keeps_index = self.sides(urls), self.options.media == "reference"
        return {
            split: [
                replace(shard, keeps_index=keeps_index, sides=[each[split][n] for each in sides])
                for n, shard in enumerate(shards)
            ]
            for split, shards in shards_of_splits(
                self.storage, urls, self.options.index_files
            ).items()
        }

    @property
    def has_open_names(self) -> bool:
        """Whether the options hold names that only the first samples can explain, or refute."""
        draft = self._draft
        feeds = (draft.guess.selection.feeds or {}).values()
        return bool(draft.filter or draft.joins or any(f.lifts or f.pattern for f in feeds))

    def survey(
        self,
        splits: Mapping[str, Sequence[Shard]],
        seeded: Callable[[Schema, Plan], Schema] = lambda schema, _: schema,
    ) -> Reader:
        """The reader with the final plan. `seeded` may add what a card knows to the schema."""
        draft, lists, limit = self._draft, list(splits.values()), self.options.infer_samples
        seen = Seen(side_columns=side_columns(lists, len(draft.joins)))
        schema, reader = draft.declared, self.reader
        if self.has_open_names:
            plan, guess = draft.plan(seen), None
            while guess is None or plan.meaning != guess.meaning:
                reader, guess = replace(reader, plan=plan), plan
                sightings = Sightings(reader, seen)
                schema = infer_schema(reader, lists, limit, sightings.add)
                plan = draft.plan(seen := sightings.seen)
            sightings.check(lists, schema or {}, has_seen_all=limit == "all")
            seen = seen._replace(side_columns=sightings.seen.side_columns)
        elif schema is None:
            schema = infer_schema(reader, lists, limit)
        plan = draft.plan(seen._replace(schema=schema))
        if draft.declared is None and (wider := seeded(plan.schema, plan)) is not plan.schema:
            plan = draft.plan(seen._replace(schema=wider))
        return replace(reader, plan=plan)


@dataclass(frozen=True)
class _Tars:
    """Reads tars with no selection, for the side data."""

    reader: Reader

    def table(self, url: str) -> tuple[pa.Table, Schema]:
        shards, spans = [Shard(url)], [Span(0)]
        schemas, tables = [], []
        with closing(self.reader.report()) as report:
            for part, conversion, schema in self.reader.widening(
                self.reader.parts(shards, spans, report)
            ):
                schemas.append(schema)
                tables += [batch.table for batch in settle(part, conversion, report)]
        if not tables:
            return pa.table({KEY: pa.array([], pa.string())}), {}
        if has_drifted(schemas[0], schemas[-1]):
            batches = self.reader.with_schema(schemas[-1]).batches(
                shards, spans, Report(is_muted=True)
            )
            tables = [batch.table for batch in batches]
        return pa.concat_tables(tables), schemas[-1]

    def first_keys(self, url: str) -> set[bytes]:
        reader = replace(self.reader, stops_early=True)
        with closing(reader.parts([Shard(url)], [Span(0)], Report(is_muted=True))) as parts:
            return set(next((part.chunk.samples.keys.to_pylist() for part in parts), ()))


def _datasets_cache() -> str:
    """Where `datasets` keeps its cache, so that all front ends share the indexes kept there."""
    home = os.getenv("HF_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return str(Path(os.getenv("HF_DATASETS_CACHE") or Path(home, "datasets")).expanduser())
