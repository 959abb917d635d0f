"""`convert`: shards, Parquet files or a folder of loose files, to clean shards or to Parquet."""

import os
import posixpath
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from .._columns.types import Schema
from .._corpus import Corpus
from .._errors import NotShardsError, WebDatasetError, public_url
from .._files.finding import may_describe
from .._files.patterns import files_in, find_files, folder_of, home_of
from .._hf import exports
from .._hf.card import card_features, card_text, has_seen
from .._hf.write import Gathered, gather_rows, write_folder
from .._options import Options
from .._reader.reader import Reader
from .._storage.access import Access
from .._storage.storage import Storage, is_local
from .._storage.volumes import volumes_of
from .._survey.grouping import refuse_parallel_folders
from .._survey.load import Load
from .._writer.folder import Split, check_split_names, drafted
from .loose import MediaFolder, is_description, loose_splits
from .main import Result, counted, given_options, problem_facts
from .repack import Repacker
from .verify import open_input, settled_reader

CONVERT_FIRST = "Convert to plain tars first, and then those."

Counts = dict[str, int]
"""Samples, by split."""


def run(arguments: Namespace) -> Result:
    if arguments.to != "tar" and (arguments.unclosed or arguments.shuffles):
        flag = "--unclosed" if arguments.unclosed else "--shuffle"
        raise ValueError(f"{flag} needs --to tar. {CONVERT_FIRST}")
    names_columns = arguments.columns or arguments.join
    if arguments.to == "tar" and arguments.missing not in (None, "null") and not names_columns:
        raise ValueError("With --to tar, --missing needs --columns or --join.")
    converter = _Converter(arguments)
    counts, skipped = converter.convert(), converter.skipped
    output = Path(arguments.output).expanduser().resolve()
    files, samples = sorted(output.iterdir()), sum(counts.values())
    facts = {
        "files": list(map(str, files)),
        "samples": samples,
        "splits": counts,
        "skipped": None if skipped is None else problem_facts(skipped, arguments),
    }
    count = sum(file.suffix in (".tar", ".parquet") for file in files)
    lines = [f"Left out: {error.finding}" for error in skipped or ()]
    if list(counts) != ["train"]:
        lines += [f"{split}: {counted(number, 'sample')}" for split, number in counts.items()]
    lines.append(f"Wrote {counted(samples, 'sample')} in {counted(count, 'file')} to {output}")
    return Result(facts, lines)


class _Converter:
    def __init__(self, arguments: Namespace) -> None:
        self._arguments, self._given = arguments, given_options(arguments)
        self._access = Access(None, arguments.storage_options)
        self.skipped: list[WebDatasetError] | None = []
        """What was left out, or None where the builder has logged it instead."""

    def convert(self) -> Counts:
        try:
            corpus = open_input(self._arguments)
        except NotShardsError as error:
            refusal = error
        else:
            return self._from_shards(corpus)
        patterns, home = self._arguments.shards, home_of(self._arguments.shards)
        files = files_in(home.folder, self._access) if home else find_files(patterns, self._access)
        data = [file for file in files if not (is_description(file) or may_describe(file))]
        tables = [file for file in data if file.endswith(".parquet")]
        are_most = 2 * len(tables) >= len(data) > 0
        if not (home or are_most):
            raise refusal
        if self._arguments.to != "tar":
            raise ValueError(f"--to parquet needs shards. {CONVERT_FIRST}")
        if not home:
            return self._from_parquet(posixpath.dirname(tables[0]), {"data_files": tables}, data)
        if are_most and home.address:
            return self._from_parquet(home.folder, home.address, data)
        # The media that a table names by their paths may well outnumber the tables.
        if are_most or (tables and exports.has_media(tables[0], self._access)):
            splits = loose_splits(home.folder, tables)
            return self._from_parquet(home.folder, {"data_files": splits}, data)
        return self._from_folder(home.folder, files)

    def _from_shards(self, corpus: Corpus) -> Counts:
        check_split_names(corpus.splits)
        options = corpus.load.options
        files = {
            split: [url for shard in shards for url in volumes_of(shard.url) or [shard.url]]
            for split, shards in corpus.splits.items()
        }
        card = exports.card_of(
            corpus.home and corpus.home.address, corpus.shards, corpus.load.storage
        )
        if self._arguments.to == "parquet":
            return self._to_parquet(exports.ParquetExport.of(files, options, self._access, card))
        if not _makes_members(reader := settled_reader(corpus)):
            is_exact = has_seen(card, corpus.shards, options)
            described = partial(card_features, known=card.features, is_exact=is_exact)
            return self._copy(reader, options, corpus.splits, Repacker.of_shards, described)
        if self._arguments.unclosed:
            raise ValueError(f"--unclosed copies members, and makes no new ones. {CONVERT_FIRST}")
        self.skipped = None
        streams = exports.read_shards(files, options, self._access, card)
        # Of all these columns, only joined ones can hold the paths of files.
        join = self._arguments.join
        folder = join and (
            folder_of(join) or posixpath.dirname(find_files([join], self._access)[0])
        )
        return self._write_rows(streams, folder, set())

    def _from_parquet(self, folder: str, address: Mapping[str, Any], data: list[str]) -> Counts:
        self._allow_only({"columns", "filters"}, "Parquet files")
        address = {"path": "parquet", **address}
        splits, used = exports.read_parquet(address, Options(**self._given), self._access)
        counts = self._write_rows(splits, folder, used)
        if is_local(folder):  # The Hub's files are listed under other URLs than they load by.
            _warn_of_unused(folder, (file for file in data if file not in used))
        return counts

    def _from_folder(self, folder: str, files: list[str]) -> Counts:
        load = Load.of(Options(**self._given), self._access)
        if _makes_members(load.reader):
            raise ValueError(f"Columns are joined, lifted or gathered in shards. {CONVERT_FIRST}")
        splits = loose_splits(folder, [file for file in files if not is_description(file)])
        check_split_names(splits)
        urls = {s: {url[len(folder) + 1 :]: url for url in each} for s, each in splits.items()}
        media = MediaFolder(folder, files, splits, load.storage)
        if self._arguments.key_rule or not media.has_classes_or_metadata:
            _warn_of_unused(folder, filter(is_description, files))
            of_files = partial(Repacker.of_files, folder=folder, load=load)
            return self._copy(load.reader, load.options, urls, of_files)
        self._allow_only({"on_error"}, "a folder with classes or metadata, without --key-rule")
        if not media.metadata:
            names = [os.fsencode(name) for of_split in urls.values() for name in of_split]
            selection = load.reader.plan.selection
            refuse_parallel_folders(pa.array(names, pa.large_binary()), selection, folder)
        counts = self._write(lambda scratch: gather_rows(media.splits(), scratch, media.read))
        _warn_of_unused(folder, (file for file in files if file not in media.used))
        return counts

    def _allow_only(self, options: set[str], what: str) -> None:
        if others := sorted(self._given.keys() - {*options, "num_threads"}):
            raise ValueError(f"The options {others} do not apply to {what}. {CONVERT_FIRST}")

    def _copy(
        self,
        reader: Reader,
        options: Options,
        inputs: Mapping[str, Any],
        repacked: Callable[[Repacker, Any], Split],
        described: Callable[[Schema], Any] = card_features,
    ) -> Counts:
        """Copies the members of each split's input."""
        if options.key_rule == "stem":  # The copies have names that the default rule pairs.
            options = replace(options, key_rule=Options.key_rule)
        feeds = reader.plan.selection.feeds or {}
        are_fields = all(feed.fields == (column,) for column, feed in feeds.items())

        def gather(scratch: Path) -> Gathered:
            repacker = Repacker(reader, scratch, self._arguments.unclosed)
            splits = {split: repacked(repacker, each) for split, each in inputs.items()}
            repacker.finish()
            self.skipped = repacker.skipped
            features = described(repacker.schema) if are_fields else None
            return Gathered(splits, features, options)

        return self._write(gather)

    def _write_rows(self, splits: Mapping[str, Any], folder: str | None, used: set[str]) -> Counts:
        """Media that are only paths are read from `folder`, and added to the files `used`."""
        storage = Storage(self._access)

        def read_file(path: str) -> bytes:
            used.add(url := _within(folder, path))
            return storage.source(url).read(0, None).tobytes()

        undecoded = {split: rows.decode(False) for split, rows in splits.items()}
        return self._write(partial(gather_rows, undecoded, read_file=read_file))

    def _write(self, gather: Callable[[Path], Gathered]) -> Counts:
        seed = Options.seed if self._arguments.shuffles else None
        return write_folder(gather, self._arguments.output, self._arguments.shard_size, seed)

    def _to_parquet(self, export: exports.ParquetExport) -> Counts:
        self.skipped = None
        with drafted(self._arguments.output) as draft:
            tables = draft.scratch / "tables"
            counts = export.write(str(tables), self._arguments.shard_size, sys.stderr.isatty())
            for file in tables.glob("*.parquet"):
                file.rename(draft.folder / file.name)
            paths = {split: f"data-{split}[-.]*parquet" for split in counts if counts[split]}
            # Arrow and pandas read a folder only if it holds nothing but tables.
            if paths and list(counts) != ["train"]:
                (draft.folder / "README.md").write_text(card_text(paths), "utf-8")
        return counts


def _makes_members(reader: Reader) -> bool:
    """Whether some columns have no member that could be copied."""
    feeds = (reader.plan.selection.feeds or {}).values()
    return bool(reader.plan.joins or any(feed.lifts or feed.pattern for feed in feeds))


def _within(folder: str | None, path: str) -> str:
    """A stranger's table may name any file or address, and the shards may then be published."""
    url = path.removeprefix("file://")
    url = url if "://" in url or os.path.isabs(url) else f"{folder}/{url}"
    if not folder:
        is_within = False
    elif is_local(folder) and is_local(url):
        is_within = Path(url).resolve().is_relative_to(Path(folder).resolve())
    else:
        is_within = url.startswith(f"{folder}/") and not re.search(r"(?i)(\.|%2e){2}|::", url)
    if not is_within:
        raise WebDatasetError(
            f"a table names the file {public_url(path)!r}, which is outside its folder",
            "If you trust the table, load it with `datasets` and pass it to `write`",
        )
    return url


def _warn_of_unused(folder: str, files: Iterable[str]) -> None:
    if names := [file[len(folder) + 1 :] for file in files]:
        message = f"Left out {counted(len(names), 'file')} that no row holds, such as {names[:5]}"
        warnings.warn(message, stacklevel=2)
