"""`index`: a sidecar in DALI's format for each shard."""

from argparse import Namespace
from collections import Counter
from pathlib import Path

from .._errors import MissingShardError, ShardError, WebDatasetError, public_url
from .._index.scan import scan
from .._index.sidecars import sidecar_name
from .._progress import progress
from .._reader.reader import Reader
from .._storage.local import write_atomically
from .._storage.storage import path_of
from .._storage.volumes import blame_shard
from .._tar.index_formats import write_dali_index
from .._threads import ordered_map, thread_count
from .main import Result, counted, problem_facts, problem_lines
from .verify import open_input


def run(arguments: Namespace) -> Result:
    corpus = open_input(arguments, needs_splits=False)
    reader, shards = corpus.load.reader, corpus.shards
    paths = {shard.url: _index_path(shard.url, arguments.output) for shard in shards}
    if clashes := [str(path) for path, count in Counter(paths.values()).items() if count > 1]:
        raise ValueError(f"Several shards would write {clashes[0]!r}. Index each folder by itself.")

    def index(url: str) -> int | WebDatasetError:
        try:
            return _write_index(reader, url, paths[url])
        except MissingShardError:
            raise
        except WebDatasetError as error:
            return error.in_shard(url)

    indexing = ordered_map(index, paths, thread_count(reader.plan.num_threads))
    outcomes = dict(zip(paths, progress(indexing, len(paths), "Indexing"), strict=True))
    problems = [outcome for outcome in outcomes.values() if isinstance(outcome, WebDatasetError)]
    counts = {url: count for url, count in outcomes.items() if isinstance(count, int)}
    written = [
        {"shard": public_url(url), "index": str(paths[url]), "samples": count}
        for url, count in counts.items()
    ]
    summary = f"Indexed {counted(len(counts), 'shard')}, {counted(sum(counts.values()), 'sample')}"
    return Result(
        {"indexes": written, "problems": problem_facts(problems, arguments)},
        [*problem_lines(problems, arguments), summary],
        is_clean=not problems,
    )


def _write_index(reader: Reader, url: str, path: Path) -> int:
    index = scan(reader.storage.source(url), reader.plan.naming)
    if index.listing.compressed:
        remedy = "Decompress it with `webdataset-builder convert`, which indexes its output"
        raise ShardError("a compressed shard cannot be indexed", remedy)
    if index.damage:
        index.damage.remedy = "Repair it with `webdataset-builder convert --on-error skip`"
        raise blame_shard(index.damage, url)
    content = write_dali_index(index.samples)
    with write_atomically(path) as file:
        file.write(content)
    return len(index.samples)


def _index_path(url: str, folder: Path | None) -> Path:
    if folder is None and not path_of(url):
        raise ValueError("Indexes are not written to remote hosts. Name a folder with --output.")
    shard = Path(public_url(url))
    return (folder or shard.parent) / sidecar_name(shard.name)
