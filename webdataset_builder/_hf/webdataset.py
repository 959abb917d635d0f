"""The builder. `datasets` names it after this file."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import datasets
import multiprocess
import pyarrow as pa

from .._columns.codecs import TORCH
from .._columns.types import Schema, has_drifted, join_schemas
from .._errors import WebDatasetError
from .._index import references
from .._index.shard import Shard
from .._options import FORMAT_OPTIONS, OPTION_NAMES, Options
from .._plan.draft import Draft, checked
from .._reader.counts import known_count
from .._storage.storage import path_of
from .._stream.stream import Stream
from .._subset.side_files import side_stamps
from .._survey.inference import Widening
from .._survey.load import Load
from . import internals
from .cached import require_embedding
from .card import card_beside, has_seen, with_columns
from .chain.inlet import ShardsIterable
from .chain.states import saved_workers
from .config import WebDatasetConfig, access_with
from .downloads import content_of, download_all, is_built, shows_changes
from .features.base import Origin
from .features.schemas import (
    adopt,
    columns_with_keywords,
    conformed,
    declared_schema,
    features_of,
    seeded,
    with_array_marks,
    with_keywords,
    with_stored_shapes,
    without_empty_objects,
)
from .install import install
from .json_casts import as_written
from .rows.values import as_torch
from .user_code import user_code

CACHE_FORMAT = "webdataset-builder-1"
# Without this mark, `datasets` would import SciPy to patch file functions that we never call here.
_patched_for_streaming = True


class _Renamed(Exception):
    """The downloads show that the cache needs another name than the hosts' tags gave it."""


class WebDataset(datasets.ArrowBasedBuilder, datasets.GeneratorBasedBuilder):
    """Loads tar shards in the WebDataset format. Its options are those of `WebDatasetConfig`."""

    BUILDER_CONFIG_CLASS = WebDatasetConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        install()
        # Taken now, because the parent replaces `info` with that of an existing cache.
        self._declared = kwargs.get("features")
        self.card = copy.deepcopy(kwargs.get("info")) or datasets.DatasetInfo()
        self._is_name_due = self._may_rename = False
        # Once, and before the parent keeps its arguments: a filter may hold millions of keys.
        kwargs = checked(kwargs)
        self._arguments = kwargs | {"info": self.card.copy()}
        super().__init__(*args, **kwargs)
        if self.config.media == "reference":
            require_embedding()
        self._connect(self)
        self.info.features = self.info.features and self._adopted(self.info.features)
        self._is_name_due = True  # Naming the cache takes requests, which a stream can skip.

    def __setstate__(self, state: dict[str, Any]) -> None:
        install()  # A spawned process that writes Parquet has references to embed.
        super().__setstate__(state)

    def _create_builder_config(
        self, config_name: str | None = None, **kwargs: Any
    ) -> tuple[WebDatasetConfig, str]:
        given = {name: kwargs.pop(name) for name in OPTION_NAMES if name in kwargs}
        config, config_id = super()._create_builder_config(config_name, **kwargs)
        config, defaults = copy.copy(config), Options()
        for name in OPTION_NAMES:
            is_from_card = self.base_path and getattr(config, name) != getattr(defaults, name)
            if is_from_card and name not in (*FORMAT_OPTIONS, *given):
                warnings.warn(
                    f"Ignored {name!r} in the dataset's card: pass it yourself", stacklevel=2
                )
                setattr(config, name, getattr(defaults, name))
        vars(config).update({name: value for name, value in given.items() if value is not None})
        declared = self._declared and declared_schema(self._declared)
        self._draft = Draft(Options(**config.by_name()), declared)
        self._given_name, self._has_given_files = (config_id, self.hash), "data_files" in kwargs
        self.hash: str = CACHE_FORMAT  # The parent finds no cache until `_name_cache` has run.
        return config, config_id

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo()

    def _load_info(self) -> datasets.DatasetInfo:
        info = super()._load_info()
        info.features = info.features and self._adopted(info.features)
        return info

    def _adopted(self, saved: datasets.Features) -> Any:
        """A cache's features in our classes, with the keywords that the user gave to `Image`."""
        return adopt(with_keywords(saved, columns_with_keywords(self._declared)), self._origin)

    def _connect(self, credentials: Any) -> None:
        options = self._draft.options
        access = access_with(credentials.token, credentials.storage_options)
        cache_dir = path_of(self._cache_dir_root) or datasets.config.HF_DATASETS_CACHE
        self._load = Load(self._draft, access, str(cache_dir))
        self._splits: dict[str, list[Shard]] | None = None
        splits = (self.config.data_files or {}) if options.media == "reference" else {}
        grants = self._load.storage.grants(url for urls in splits.values() for url in urls)
        references.grants.update(grants)
        self._origin = Origin(options.on_error, options.num_threads, grants)

    def _shards_by_split(self) -> dict[str, list[Shard]]:
        """Looks for the shards, and for the card beside them, once after each `_connect`."""
        if self._splits is None:
            self._splits = self._load.shards(self.config.data_files or {})
            if not (self.card.features or self._declared):
                self.card = card_beside([*chain(*self._splits.values())], self._load.storage)
        return self._splits

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        if not self.config.data_files:
            raise ValueError("Pass data_files or data_dir, to say where the shards are")
        self._is_streaming = dl_manager.is_streaming
        if dl_manager.is_streaming:
            self._connect(dl_manager.download_config)
        splits = self._shards_by_split()
        shards = [*chain(*splits.values())]
        self._is_card_exact = has_seen(self.card, shards, self._load.options)
        if not (dl_manager.is_streaming or self.config.media == "reference"):
            # Under a filter, a shard with an index stays where it is: only what passes is fetched.
            due = [shard.url for shard in shards if not (self.config.filters and shard.sidecar)]
            download_all(due, self._load.storage, dl_manager.download_config)
        self._reader = self._load.survey(splits, partial(seeded, self.card.features))
        self._use(self._reader.plan.schema)
        return [datasets.SplitGenerator(s, {"shards": shards}) for s, shards in splits.items()]

    def _use(self, schema: Schema) -> None:
        is_parquet = self._file_format == "parquet" and not self._declared
        schema = without_empty_objects(schema) if is_parquet else schema
        self._reader = self._reader.with_schema(schema)
        selection = self._reader.plan.selection
        on_card = with_columns(self.card, selection), self._is_card_exact
        features = self._declared or features_of(schema, *on_card)
        if not (self._declared or self._is_streaming):
            features = with_stored_shapes(features, schema)
        features = adopt(features, self._origin)
        self.info.features = with_array_marks(features, selection) if self._declared else features

    @property
    def _schema(self) -> Schema:
        return self._reader.plan.schema

    def _generate_shards(self, shards: list[Shard]) -> Iterator[str]:
        return (shard.url for shard in shards)

    def _generate_examples(self, shards: list[Shard]) -> Iterator[tuple[Any, dict[str, Any]]]:
        selection = self._reader.plan.selection
        codecs = {n: selection.codecs.of(selection.feed(n).fields[0]) for n in self._schema}
        tensors = [name for name, codec in codecs.items() if codec is TORCH]
        for number, shard in enumerate(shards):
            for row, (_, example) in enumerate(self._iterable([shard])):
                example.update((name, as_torch(example[name])) for name in tensors)
                yield internals.Key(number, row), example

    # Streams

    def as_streaming_dataset(self, *args: Any, **kwargs: Any) -> Any:
        # On a copy: a stream's features need not be those of a cache that this builder has made.
        builder = copy.copy(self)
        builder._is_name_due, builder.info = False, self._present_info.copy()
        builder.info.splits = None if self._draft.guess.judge else copy.deepcopy(self.card.splits)
        return super(WebDataset, builder).as_streaming_dataset(*args, **kwargs)

    def _get_examples_iterable_for_split(self, split_generator: Any) -> ShardsIterable:
        iterable = self._iterable(split_generator.gen_kwargs["shards"])
        count = iterable.stream.total
        if count is None:
            count = known_count(iterable.stream.reader, iterable.stream.shards)
        if count is not None:
            name = split_generator.name
            self.info.splits = self.info.splits or datasets.SplitDict()
            self.info.splits[name] = datasets.SplitInfo(name, num_examples=count)
        return iterable

    def _iterable(self, shards: list[Shard]) -> ShardsIterable:
        stream = Stream.of(self._reader, shards, saved_workers(self.config.resume))
        has_tables = not any(internals.stream_changes())
        return ShardsIterable(stream, self.info.features, self._origin, has_tables)

    # Caches

    @property
    def info(self) -> Any:
        with suppress(WebDatasetError):  # The load itself will raise it.
            self._find_cache()
        return self._present_info

    @info.setter
    def info(self, info: datasets.DatasetInfo) -> None:
        self._present_info = info

    @property
    def cache_dir(self) -> Any:
        self._find_cache()
        return self._cache_dir

    def as_dataset(self, *args: Any, **kwargs: Any) -> Any:
        self._find_cache()
        return super().as_dataset(*args, **kwargs)

    def _find_cache(self) -> None:
        if self._is_name_due:
            self._is_name_due = False
            self._name_cache()
            self._output_dir = self._cache_dir
            if is_built(self._cache_dir):
                self.info = self._load_info()

    def _name_cache(self, is_sure: bool = False) -> None:
        """`datasets` would name it after URLs and a commit. We name it after the shards' content.

        `is_sure` is for a cache that is about to be built, and reads the shards that have no tag.
        """
        splits, files = self._shards_by_split(), self.config.data_files or {}
        shaping, (config_id, given_hash) = self._shaping(), self._given_name
        content = content_of(splits, self._load.storage, self.config.media == "reference", is_sure)
        features = self._declared, self.card.features
        own = internals.Hasher.hash([CACHE_FORMAT, content, shaping, features])
        names = [(f"{self.config.name}-{own}" if self._has_given_files else config_id, own)]
        if not is_sure and all(map(shows_changes, files.values())):
            # A cache that version 0.1 built has this name.
            former = internals.Hasher.hash([CACHE_FORMAT, given_hash, files, shaping])
            names.append((config_id, former))
        for name in (*names, names[0]):
            self.config_id, self.hash = name
            self._cache_dir = self._build_cache_dir()
            if is_built(self._cache_dir):
                break

    def _shaping(self) -> tuple[object, ...]:
        """The options and the side data that the rows depend on."""
        draft, config, stamps = self._draft, self.config, None
        shaping = config.cache_shaping(), list(config.columns or ()), *user_code(config.decoders)
        if not (config.filters or config.join):
            return shaping
        if draft.joins:
            by_shard = (shard.sides for shard in chain(*self._shards_by_split().values()))
            stamps = [*chain(*map(side_stamps, zip(*by_shard, strict=True)))]
        on = draft.joins[0].on if draft.joins else None
        digest = draft.filter and draft.filter.digest
        return *shaping, digest, on, repr(stamps), *draft.join_settings

    def download_and_prepare(
        self, output_dir: Any = None, download_config: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        self.config.refuse_order("Pass streaming=True, or use Dataset.shuffle and Dataset.shard")
        manager = kwargs.get("dl_manager")
        self._connect(manager.download_config if manager else download_config or self)
        self._is_name_due, self._may_rename = False, output_dir is None
        if output_dir is None:
            self._name_cache()
        try:
            super().download_and_prepare(output_dir, download_config, *args, **kwargs)
        except _Renamed:
            super().download_and_prepare(output_dir, download_config, *args, **kwargs)

    def _download_and_prepare(self, dl_manager: Any, verification_mode: Any, **kwargs: Any) -> None:
        """A card's split sizes are not checked: stock, which counted them, may have lost rows."""
        splits, name = self._split_generators(dl_manager), self.hash
        if self._may_rename:
            self._may_rename = False
            self._name_cache(is_sure=True)
            if self.hash != name:
                raise _Renamed
        if any(split.name.lower() == "all" for split in splits):
            raise ValueError("'all' means every split together, so no split can have that name")
        self.info.splits = None
        with ExitStack() as stack:
            is_parallel = (kwargs.get("num_proc") or 1) > 1
            self._found = stack.enter_context(multiprocess.Manager()).list() if is_parallel else []
            self._widest = self._schema
            while self._prepare_splits(splits, kwargs):
                self._use(self._widest)
                self._widest = self._schema
                written = tuple(f"{self.dataset_name}-{split.name}" for split in splits)
                for path in self._fs.ls(self._output_dir, detail=False):
                    if path.rpartition("/")[2].startswith(written):
                        self._fs.rm_file(path)
        self._found = []
        self.info.splits = datasets.SplitDict(dataset_name=self.dataset_name)
        for split in splits:
            self.info.splits.add(split.split_info)
        storage = self._load.storage
        self.info.download_size = sum(storage.source(u).stat().size or 0 for u in storage.downloads)

    def _prepare_splits(self, splits: list[Any], kwargs: dict[str, Any]) -> bool:
        """Writes every split, or returns True if the schema proved too narrow."""
        for split in splits:
            split.split_info.shard_lengths = None
            self._prepare_split(split, **kwargs)
            # In the order of the shards, which is the order of the columns.
            order = {shard.url: n for n, shard in enumerate(split.gen_kwargs["shards"])}
            for _, schema in sorted(self._found, key=lambda found: order[found[0]]):
                self._widest = join_schemas(self._widest, schema)
            self._found[:] = []
        return has_drifted(self._schema, self._widest)

    def _generate_tables(self, shards: list[Shard]) -> Iterator[tuple[Any, pa.Table]]:
        features = self.info.features
        schema = features.arrow_schema
        widening = Widening(self._reader, self._widest)
        latest = -1
        with closing(widening.tables(shards)) as tables:
            for number, (shard, table) in enumerate(tables):
                if len(table):
                    table = conformed(table, features, schema)
                    passed = range(latest + 1, shard) if internals.NEEDS_EVERY_SHARD else ()
                    yield from ((internals.Key(n, 0), table[:0]) for n in passed)
                    yield internals.Key(latest := shard, number), table
        self._found += [(shard.url, widening.schema) for shard in shards[:1]]

    def _as_dataset(self, split: Any = "train", in_memory: bool = False) -> datasets.Dataset:
        """The parent refuses a split without rows, and with it the splits beside it."""
        if not self._declared:
            written = partial(as_written, type(self), self._arguments, self.info.features)
            self.info.features = adopt(
                self.info.features, replace(self._origin, written=(written,))
            )
        if str(split) in self.info.splits and not self.info.splits[str(split)].num_examples:
            # Arrow cannot combine the chunks of a column that has none, if its type holds JSON.
            schema = self.info.features.arrow_schema
            table = pa.table([pa.nulls(0, field.type) for field in schema], schema=schema)
            return datasets.Dataset(table, self.info, split)
        return super()._as_dataset(split, in_memory)

    def _prepare_split_single(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Raises our errors as they are: between processes, a wrapped one loses its cause."""
        try:
            yield from super()._prepare_split_single(*args, **kwargs)
        except internals.DatasetGenerationError as error:
            if isinstance(error.__cause__, WebDatasetError):
                raise error.__cause__ from None
            raise
