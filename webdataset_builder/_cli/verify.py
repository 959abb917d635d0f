"""`verify`: every problem in every shard."""

import warnings
from argparse import Namespace

import numpy as np

from .._columns.codecs import bytes_remedy
from .._columns.table import Conversion
from .._columns.types import Media, Schema
from .._corpus import Corpus
from .._errors import CountFileWarning, SampleError, SchemaError, WebDatasetError
from .._index.shard import Shard
from .._index.sidecars import stated_total
from .._progress import progress
from .._reader.part import Part
from .._survey.grouping import GroupingCheck
from .._tar.members import names_text
from .._threads import ordered_map, thread_count
from .inputs import open_input, settled_reader
from .problems import Findings, check, problem_facts, problem_lines, require_columns
from .terminal import Result, counted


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
