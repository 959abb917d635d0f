"""The builder. `datasets` names it after this file, and patches `open` and `os` here: no I/O."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from typing import Any

import datasets
import multiprocess
import pyarrow as pa

from .._columns.codecs import TORCH
from .._columns.types import Schema, has_drifted, join_schemas
from .._errors import WebDatasetError, public_url
from .._index import references
from .._index.shard import Shard
from .._index.sidecars import shards_of_splits
from .._options import FORMAT_OPTIONS, OPTION_NAMES, Options
from .._plan.draft import Draft
from .._reader.counts import known_count
from .._storage.storage import path_of
from .._stream.stream import Stream
from .._subset.side_files import side_stamps
from .._survey.inference import Widening
from .._survey.load import Files, Load
from . import internals
from .cached import require_embedding
from .card import card_beside, has_seen, with_columns
from .chain.inlet import ShardsIterable
from .chain.states import saved_workers
from .config import WebDatasetConfig, access_with
from .downloads import local_copies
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
    without_empty_objects,
)
from .install import install
from .rows.values import as_torch

CACHE_FORMAT = "webdataset-builder-1"


class WebDataset(datasets.ArrowBasedBuilder, datasets.GeneratorBasedBuilder):
    """Loads tar shards in the WebDataset format. Its options are those of `WebDatasetConfig`."""

    BUILDER_CONFIG_CLASS = WebDatasetConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        install()
        # Taken now, because the parent replaces `info` with that of an existing cache.
        self._declared = kwargs.get("features")
        self.card = copy.deepcopy(kwargs.get("info")) or datasets.DatasetInfo()
        # Once, and before the parent keeps its arguments: a filter may hold millions of keys.
        subset = {n: kwargs[n] for n in ("filters", "join", "join_on") if kwargs.get(n) is not None}
        checked = Draft(Options(**subset)).options if subset else None
        super().__init__(*args, **kwargs | {name: getattr(checked, name) for name in subset})
        if self.config.media == "reference":
            require_embedding()
        self._connect(self.token, self.storage_options)
        self.info.features = self.info.features and self._adopted(self.info.features)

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
        content: tuple[object, ...] = config.cache_shaping(), list(config.columns or ())
        if config.filters or config.join:
            content += self._subset_identity(config.data_files or {})
        self.hash: str = internals.Hasher.hash(
            [CACHE_FORMAT, self.hash, config.data_files, content]
        )
        return config, config_id

    def _subset_identity(self, files: Files) -> tuple[object, ...]:
        draft, stamps = self._draft, None
        if draft.joins:
            load = Load(draft, access_with(self.token, self.storage_options))
            by_join = (sides.values() for sides in load.sides(load.shard_urls(files)))
            stamps = [stamp for splits in by_join for stamp in side_stamps([*chain(*splits)])]
        on = draft.joins[0].on if draft.joins else None
        return draft.filter and draft.filter.digest, on, repr(stamps), *draft.join_settings

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo()

    def _load_info(self) -> datasets.DatasetInfo:
        info = super()._load_info()
        info.features = info.features and self._adopted(info.features)
        return info

    def _adopted(self, saved: datasets.Features) -> Any:
        """A cache's features in our classes, with the keywords that the user gave to `Image`."""
        return adopt(with_keywords(saved, columns_with_keywords(self._declared)), self._origin)

    def _connect(self, token: str | bool | None, storage_options: dict[str, Any]) -> None:
        options = self._draft.options
        cache_dir = path_of(self._cache_dir_root) or datasets.config.HF_DATASETS_CACHE
        self._load = Load(self._draft, access_with(token, storage_options), str(cache_dir))
        splits = (self.config.data_files or {}) if options.media == "reference" else {}
        grants = self._load.storage.grants(url for urls in splits.values() for url in urls)
        references.grants.update(grants)
        self._origin = Origin(options.on_error, options.num_threads, grants)

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        if not self.config.data_files:
            raise ValueError("Pass data_files or data_dir, to say where the shards are")
        config = dl_manager.download_config
        self._connect(config.token, config.storage_options)
        if dl_manager.is_streaming or self.config.media == "reference":
            splits = self._load.shards(self.config.data_files)
        else:
            splits = self._load.shards(
                self.config.data_files, partial(self._downloaded, dl_manager)
            )
        listed = [*chain(*splits.values())]
        if not (self.card.features or self._declared):
            self.card = card_beside(listed, self._load.storage)
        self._is_card_exact = has_seen(self.card, listed, self._load.options)
        self._reader = self._load.survey(splits, partial(seeded, self.card.features))
        self._use(self._reader.plan.schema)
        return [datasets.SplitGenerator(s, {"shards": shards}) for s, shards in splits.items()]

    def _downloaded(self, dl_manager: Any, files: Files) -> Files:
        """Under a filter, a shard with an index stays where it is: only what passes is fetched."""
        storage, options = self._load.storage, self._load.options
        indexed = shards_of_splits(storage, files, options.index_files) if options.filters else {}
        stay = {shard.url for shards in indexed.values() for shard in shards if shard.sidecar}
        # A cache holds its shards' URLs, and must hold no signature.
        stay = {url for url in stay if url == public_url(url)}
        copies: dict[str, str] = {}
        for urls in files.values():
            due = [url for url in urls if url not in stay]
            copies.update(zip(due, local_copies(due, storage, dl_manager), strict=True))
        return {split: [copies.get(url, url) for url in urls] for split, urls in files.items()}

    def _use(self, schema: Schema) -> None:
        is_parquet = self._file_format == "parquet" and not self._declared
        schema = without_empty_objects(schema) if is_parquet else schema
        self._reader = self._reader.with_schema(schema)
        selection = self._reader.plan.selection
        on_card = with_columns(self.card, selection), self._is_card_exact
        features = adopt(self._declared or features_of(schema, *on_card), self._origin)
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
        builder.info = self.info.copy()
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

    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        self.config.refuse_order("Pass streaming=True, or use Dataset.shuffle and Dataset.shard")
        super().download_and_prepare(*args, **kwargs)

    def _download_and_prepare(self, dl_manager: Any, verification_mode: Any, **kwargs: Any) -> None:
        """A card's split sizes are not checked: stock, which counted them, may have lost rows."""
        splits = self._split_generators(dl_manager)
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
        self.info.download_size = dl_manager.downloaded_size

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
        with closing(widening.tables(shards)) as tables:
            for number, (shard, table) in enumerate(tables):
                if len(table):
                    yield internals.Key(shard, number), conformed(table, features, schema)
        self._found += [(shard.url, widening.schema) for shard in shards[:1]]

    def _as_dataset(self, split: Any = "train", in_memory: bool = False) -> datasets.Dataset:
        """The parent refuses a split without rows, and with it the splits beside it."""
        if str(split) in self.info.splits and not self.info.splits[str(split)].num_examples:
            table = pa.Table.from_batches([], self.info.features.arrow_schema)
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
