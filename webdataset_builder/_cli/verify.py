"""`verify`: every problem in every shard."""

import warnings
from argparse import Namespace
from functools import partial

from .._columns.codecs import bytes_remedy
from .._columns.table import Conversion
from .._columns.types import Media, Schema
from .._errors import SampleError
from .._progress import progress
from .._reader.part import Part
from .._reader.reader import Reader
from .._shards.shard import Shard
from .._tar.members import names_text
from .._threads import ordered_map, thread_count
from .problems import check, problem_facts, require_columns
from .terminal import Result, counted


def run(arguments: Namespace, reader: Reader, shards: list[Shard]) -> Result:
    threads = thread_count(reader.options.num_threads)
    visit = _decode_media if arguments.decode else lambda *_: None
    checks = ordered_map(partial(check, reader.divided(threads), visit=visit), shards, threads)
    findings = list(progress(checks, len(shards), "Verifying"))
    problems = [problem for of_shard in findings for problem in of_shard.problems]
    if not problems:
        require_columns(reader, set().union(*(of_shard.columns for of_shard in findings)))
    samples = sum(of_shard.samples for of_shard in findings)
    summary = f"{counted(len(shards), 'shard')}, {counted(samples, 'sample')}"
    return Result(
        {"shards": len(shards), "samples": samples, "problems": list(map(problem_facts, problems))},
        [*map(str, problems), f"{summary}, {counted(len(problems), 'problem')}"],
        is_clean=not problems,
    )


def _decode_media(part: Part, conversion: Conversion, schema: Schema) -> None:
    from .._hf.exports import decode_fully

    samples = part.chunk.samples
    for name, type_ in schema.items():
        if not isinstance(type_, Media):
            continue
        for sample, value in enumerate(conversion.table[name].to_pylist()):
            try:
                if value:
                    decode_fully(type_.kind, value)
            except SampleError as error:
                names = names_text(samples[sample : sample + 1].members.names).to_pylist()
                row = samples.bounds[sample] + names.index(value["path"])
                error.remedy = f"{bytes_remedy(value['path'])}. Otherwise repair or remove it"
                conversion.problems.setdefault(sample, samples.blame(error, row))
            except ImportError as error:
                warnings.warn(f"{name!r} was not decoded: {error}", stacklevel=2)
                break
