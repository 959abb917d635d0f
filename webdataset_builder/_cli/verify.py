"""`verify`: every problem in every shard. The other commands open and check shards with it."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace

import numpy as np

from .._columns.codecs import bytes_remedy
from .._columns.table import Conversion
from .._columns.types import Media, Schema
from .._corpus import Corpus, open_corpus
from .._errors import CountFileWarning, SampleError, SchemaError, WebDatasetError
from .._index.shard import Shard
from .._index.sidecars import stated_total
from .._order.epoch import Span
from .._progress import progress
from .._reader.part import Part
from .._reader.reader import Reader
from .._reader.report import Report
from .._storage.access import Access
from .._survey.grouping import GroupingCheck
from .._survey.inference import fields_text
from .._tar.members import names_text
from .._threads import check_stop, ordered_map, thread_count
from .main import Result, counted, given_options, problem_facts, problem_lines


def run(arguments: Namespace) -> Result:
    corpus, problems = _open(arguments)
    reader, shards = settled_reader(corpus), corpus.shards
    threads = thread_count(reader.plan.num_threads)
    reader, grouping = reader.divided(threads), GroupingCheck(reader.plan)
    visit = _decode_media if arguments.decode else lambda *_: None

    def verify(shard: Shard) -> Findings:
        is_judged = shard is shards[0] and shard.count is None
        return check(reader, shard, visit, grouping if is_judged else None)

    findings = list(progress(ordered_map(verify, shards, threads), len(shards), "Verifying"))
    problems += [problem for of_shard in findings for problem in of_shard.problems]
    try:
        grouping.check()
    except SchemaError as error:
        problems.append(error)
    if not problems:
        require_columns(reader, set().union(*(of_shard.fields for of_shard in findings)))
    samples = sum(of_shard.samples for of_shard in findings)
    summary = f"{counted(len(shards), 'shard')}, {counted(samples, 'sample')}"
    return Result(
        {"shards": len(shards), "samples": samples, "problems": problem_facts(problems, arguments)},
        [*problem_lines(problems, arguments), f"{summary}, {counted(len(problems), 'problem')}"],
        is_clean=not problems,
    )


def open_input(arguments: Namespace, needs_splits: bool = True) -> Corpus:
    access = Access(None, arguments.storage_options)
    return open_corpus(arguments.shards, given_options(arguments), access, needs_splits)


def settled_reader(corpus: Corpus) -> Reader:
    """For the commands that infer no schema, but must still know what the options' names mean."""
    load = corpus.load
    needs_samples = load.has_open_names or load.options.missing != "null"
    return load.survey(corpus.splits) if needs_samples else load.reader


class Findings(Report):
    def __init__(self) -> None:
        super().__init__()
        self.problems: list[WebDatasetError] = []
        self.samples = 0
        self.fields: set[str] = set()

    def bad_shard(self, error: WebDatasetError, whole_samples: int) -> None:
        self.problems.append(error)


def check(
    reader: Reader,
    shard: Shard,
    visit: Callable[[Part, Conversion, Schema], None],
    grouping: GroupingCheck | None = None,
) -> Findings:
    """Reads a shard as a cache build would, but collects its problems.

    `visit` sees each part, and may add to the problems of its conversion.
    """
    findings = Findings()
    spans = [Span(0, 0, None if reader.plan.judge else shard.count)]
    try:
        if reader.indexes.from_sidecar(shard):  # A load may do without it, but here it is checked.
            shard = replace(shard, is_sidecar_optional=False)
        conversions = reader.widening(reader.parts([shard], spans, findings))
        with closing(findings), closing(conversions):
            for part, conversion, schema in conversions:
                check_stop()
                visit(part, conversion, schema)
                if grouping:
                    grouping.add(part)
                findings.fields.update(part.chunk.samples.fields)
                findings.samples += len(part)
                for _, error in sorted(conversion.problems.items()):
                    findings.problems.append(error.in_shard(shard.url))
    except WebDatasetError as error:
        findings.problems.append(error)
    return findings


def require_columns(reader: Reader, fields: Collection[str]) -> None:
    found = {column for field in fields for column in reader.plan.selection.columns_of(field)}
    if unseen := [name for name in reader.plan.selection.feeds or () if name not in found]:
        listed = fields_text(sorted(fields))
        raise ValueError(f"No sample has a member for {unseen}. {listed} Check --columns.")


def _open(arguments: Namespace) -> tuple[Corpus, list[WebDatasetError]]:
    """A malformed count file is only a warning to a load, but a problem here."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CountFileWarning)
        corpus = open_input(arguments, needs_splits=False)
        stated_total(corpus.load.storage, [shard.url for shard in corpus.shards])
    problems = []
    for warning in caught:
        if isinstance(warning.message, CountFileWarning):
            problems.append(warning.message.args[0])
        else:
            warnings.warn(warning.message, stacklevel=2)
    return corpus, problems


def _decode_media(part: Part, conversion: Conversion, schema: Schema) -> None:
    from .._hf.exports import decode_fully

    samples = part.chunk.samples
    for name, type_ in schema.items():
        column, owners = conversion.table[name].combine_chunks(), np.arange(len(samples))
        if isinstance(type_, list) and isinstance(type_[0], Media):
            type_, owners, column = type_[0], column.value_parent_indices(), column.flatten()
        if not isinstance(type_, Media):
            continue
        for sample, value in zip(owners.tolist(), column.to_pylist(), strict=True):
            check_stop()
            try:
                if value:
                    decode_fully(type_.kind, value)
            except SampleError as error:
                names = names_text(samples[sample : sample + 1].members.names).to_pylist()
                error.key = samples.key(sample)
                if value["path"] in names:  # Otherwise it was joined.
                    samples.blame(error, samples.bounds[sample] + names.index(value["path"]))
                    error.remedy = f"{bytes_remedy(value['path'])}. Otherwise repair or remove it"
                conversion.problems.setdefault(sample, error)
            except ImportError as error:
                warnings.warn(f"{name!r} was not decoded: {error}", stacklevel=2)
                break
