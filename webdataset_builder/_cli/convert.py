"""`convert`: a new folder of Parquet files or clean tars, which appears whole or not at all."""

import sys
from argparse import Namespace
from pathlib import Path

from .._errors import WebDatasetError
from .._reader.reader import Reader
from .._shards.shard import Shard
from .._writer.draft import Draft, drafted
from .problems import problem_facts
from .repack import repack
from .terminal import Result, counted


def run(arguments: Namespace, reader: Reader, shards: list[Shard]) -> Result:
    output: Path = arguments.output.resolve()
    if arguments.unclosed and arguments.to != "tar":
        raise ValueError("--unclosed needs --to tar. Convert to tar first, and that to Parquet.")
    if arguments.to == "tar" and reader.options.missing != "null" and not reader.options.columns:
        raise ValueError("With --to tar, --missing needs --columns.")
    with drafted(output) as draft:
        skipped: list[WebDatasetError] | None  # The builder logs what it skips.
        if arguments.to == "tar":
            samples, skipped = repack(
                reader, shards, draft, arguments.shard_size, arguments.unclosed
            )
        else:
            samples, skipped = _to_parquet(arguments, reader, shards, draft), None
        names = sorted(path.name for path in draft.folder.iterdir())
    facts = {
        "files": [str(output / name) for name in names],
        "samples": samples,
        "skipped": None if skipped is None else list(map(problem_facts, skipped)),
    }
    count = sum(not name.endswith(".idx") for name in names)
    lines = [f"Left out: {error.finding}" for error in skipped or ()]
    lines.append(f"Wrote {counted(samples, 'sample')} in {counted(count, 'file')} to {output}")
    return Result(facts, lines)


def _to_parquet(arguments: Namespace, reader: Reader, shards: list[Shard], draft: Draft) -> int:
    from .._hf.exports import write_parquet

    files, samples = write_parquet(
        [shard.url for shard in shards],
        reader.options,
        arguments.storage_options,
        draft.scratch,
        arguments.shard_size,
        shows_progress=sys.stderr.isatty(),
    )
    for file in files:
        file.rename(draft.folder / file.name)
    return samples
