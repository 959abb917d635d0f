"""A builder of Parquet files to publish. `datasets` patches `open` and `os` here: no I/O."""

import posixpath
from collections.abc import Iterator
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import public_url
from .._files.finding import shards_among
from .._index.shard import Shard
from .._tar.keys import URL
from .webdataset import WebDataset


class ParquetExport(WebDataset):
    """`__url__` holds the name of the shard, since its path would tell of this machine."""

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        splits = super()._split_generators(dl_manager)
        self._names = {}
        for split, files in zip(splits, self.config.data_files.values(), strict=True):
            urls = shards_among(files, self._reader.storage)
            # A remote shard is read from a copy, which has another name.
            for shard, url in zip(split.gen_kwargs["shards"], urls, strict=True):
                self._names[shard.url] = posixpath.basename(public_url(url))
        return splits

    def _generate_tables(self, shards: list[Shard]) -> Iterator[tuple[Any, pa.Table]]:
        urls, names = pa.array(self._names), pa.array(self._names.values())
        for key, table in super()._generate_tables(shards):
            column = names.take(pc.index_in(table[URL], urls))
            yield key, table.set_column(table.schema.get_field_index(URL), URL, column)
