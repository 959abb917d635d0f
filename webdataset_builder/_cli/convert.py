"""`convert`: a new folder of clean tars or Parquet files, which appears whole or not at all."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._corpus import Corpus, Home, home_of, warn_of_strays
from .._errors import NotShardsError, WebDatasetError
from .._files.patterns import files_in, find_files
from .._index.shard import Shard
from .._options import Options
from .._reader.reader import Reader
from .._storage.names import may_describe
from .._storage.storage import path_of
from .._storage.volumes import volumes_of
from .._survey.load import Load
from .._writer.card import card_text
from .._writer.draft import Draft, drafted
from .._writer.folder import check_split_names
from .arguments import given_options
from .inputs import access_from, open_input, settled_reader
from .loose import is_description, loose_splits, pack_files
from .problems import problem_facts
from .repack import Input, Repacker, plain_inputs
from .terminal import Result, counted

CONVERT_FIRST = "Convert to plain tars first, and then those."


class Outcome(NamedTuple):
    counts: dict[str, int]
    """Samples, by split."""
    skipped: list[WebDatasetError] | None = None
    """What was left out, or None where the builder has logged it instead."""


def run(arguments: Namespace) -> Result:
    output: Path = arguments.output
    _check_flags(arguments)
    try:
        corpus = open_input(arguments)
    except NotShardsError as error:
        counts, skipped = _from_other_files(arguments, error)
    else:
        counts, skipped = _from_shards(arguments, corpus)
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


def _check_flags(arguments: Namespace) -> None:
    if arguments.to != "tar" and (arguments.unclosed or arguments.shuffles):
        flag = "--unclosed" if arguments.unclosed else "--shuffle"
        raise ValueError(f"{flag} needs --to tar. Convert to tar first, and that to Parquet.")
    names_columns = arguments.columns or arguments.join
    if arguments.to == "tar" and arguments.missing not in (None, "null") and not names_columns:
        raise ValueError("With --to tar, --missing needs --columns or --join.")


def _from_shards(arguments: Namespace, corpus: Corpus) -> Outcome:
    check_split_names(corpus.splits)
    if arguments.to == "tar":
        reader = settled_reader(corpus)
        if _makes_members(reader):
            return _rewritten(arguments, corpus)
    with drafted(arguments.output) as draft:
        if arguments.to == "parquet":
            return _to_parquet(arguments, corpus, draft)
        inputs = {
            split: plain_inputs(reader, shards, draft.scratch, arguments.unclosed)
            for split, shards in corpus.splits.items()
        }
        return _to_tars(arguments, corpus.load, reader, inputs, corpus.has_card_options, draft)


def _makes_members(reader: Reader) -> bool:
    """Whether some columns have no member that could be copied."""
    feeds = (reader.plan.selection.feeds or {}).values()
    return bool(reader.plan.joins or any(feed.lifts or feed.pattern for feed in feeds))


def _rewritten(arguments: Namespace, corpus: Corpus) -> Outcome:
    from .._hf.exports import read_shards

    if arguments.unclosed:
        raise ValueError(f"--unclosed copies members, and makes no new ones. {CONVERT_FIRST}")
    files = {split: _files_of(shards) for split, shards in corpus.splits.items()}
    splits = read_shards(files, corpus.load.options, arguments.storage_options)
    return Outcome(_write(arguments, splits))


def _files_of(shards: list[Shard]) -> list[str]:
    return [url for shard in shards for url in volumes_of(shard.url) or [shard.url]]


def _from_other_files(arguments: Namespace, refusal: NotShardsError) -> Outcome:
    access, home = access_from(arguments), home_of(arguments.shards)
    files = files_in(home.folder, access) if home else find_files(arguments.shards, access)
    data = [file for file in files if not (is_description(file) or may_describe(file))]
    tables = [file for file in data if file.endswith(".parquet")]
    is_parquet = 2 * len(tables) >= len(data) > 0
    if not (home or is_parquet):
        raise refusal
    if arguments.to != "tar":
        raise ValueError("--to parquet needs shards. Convert to tar first, and that to Parquet.")
    if is_parquet or not home:
        return _from_parquet(arguments, home, tables, data)
    load = Load.of(Options(**given_options(arguments)), access)
    reader = load.reader
    if _makes_members(reader):
        raise ValueError(f"Columns are joined, lifted and gathered from shards. {CONVERT_FIRST}")
    splits = loose_splits(home.folder, files)
    check_split_names(splits)

    def packed(split: str, scratch: Path) -> Iterator[Input]:
        pack_files(home.folder, splits[split], reader.storage, path := scratch / f"{split}.tar")
        if load.options.filters:
            load.survey({split: [Shard(str(path))]})  # Checks the filter's names.
        yield Input(Shard(home.folder), str(path))

    with drafted(arguments.output) as draft:
        inputs = {split: packed(split, draft.scratch) for split in splits}
        return _to_tars(arguments, load, reader, inputs, False, draft)


def _from_parquet(
    arguments: Namespace, home: Home | None, tables: list[str], data: list[str]
) -> Outcome:
    """`data` are all the files that were named, and `tables` the Parquet files among them."""
    from .._hf.exports import files_of_splits, read_parquet

    given = given_options(arguments)
    if others := sorted(given.keys() - {"columns", "filters", "num_threads"}):
        raise ValueError(f"The options {others} apply to shards, not to Parquet files.")
    address: Mapping[str, Any] = {"path": "parquet", "data_files": tables}
    if not (home and home.address):
        warn_of_strays(data, {"train": tables})
    else:
        address = home.address
        if path_of(home.folder):  # The Hub's files are listed under other URLs than they load by.
            warn_of_strays(data, files_of_splits(address))
    splits = read_parquet(address, Options(**given), arguments.storage_options)
    return Outcome(_write(arguments, splits), [])


def _write(arguments: Namespace, splits: Mapping[str, Any]) -> dict[str, int]:
    """Gives the number of samples in each split."""
    from .._hf.write import write

    write(splits, arguments.output, shard_size=arguments.shard_size, shuffle=arguments.shuffles)
    counts = dict.fromkeys(splits, 0)
    for name, count in json.loads((arguments.output / "sizes.json").read_text()).items():
        counts[name.rpartition("-")[0]] += count
    return counts


def _to_tars(
    arguments: Namespace,
    load: Load,
    reader: Reader,
    inputs: Mapping[str, Iterable[Input]],
    has_card_options: bool,
    draft: Draft,
) -> Outcome:
    seed = Options.seed if arguments.shuffles else None
    repacker = Repacker(reader, draft, arguments.shard_size, seed)
    prefixes = {split: split if len(inputs) > 1 else "shard" for split in inputs}
    counts = {split: repacker.write(inputs[split], prefixes[split]) for split in inputs}
    repacker.check_columns()
    paths = {split: f"{prefixes[split]}-*.tar" for split in inputs if counts[split]}
    if has_card_options or _needs_card(paths):
        from .._hf.layout import format_options

        _write_card(draft, card_text(paths, format_options(load.options)))
    return Outcome(counts, repacker.skipped)


def _to_parquet(arguments: Namespace, corpus: Corpus, draft: Draft) -> Outcome:
    from .._hf.exports import write_parquet

    names = {split: split if len(corpus.splits) > 1 else "train" for split in corpus.splits}
    files = {names[split]: _files_of(shards) for split, shards in corpus.splits.items()}
    written, counts = write_parquet(
        files,
        corpus.load.options,
        arguments.storage_options,
        draft.scratch,
        arguments.shard_size,
        shows_progress=sys.stderr.isatty(),
    )
    for file in written:
        file.rename(draft.folder / file.name)
    paths = {split: f"data-{name}[-.]*parquet" for split, name in names.items() if counts[name]}
    if paths and _needs_card(names):
        _write_card(draft, card_text(paths))
    return Outcome({split: counts[name] for split, name in names.items()})


def _needs_card(splits: Iterable[str]) -> bool:
    """Without a card, a folder of such names loads as one split, "train"."""
    return any(split != "train" for split in splits)


def _write_card(draft: Draft, text: str) -> None:
    (draft.folder / "README.md").write_text(text, "utf-8")
