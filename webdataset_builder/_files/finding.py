"""Files to shards: sidecars are left out, and the volumes of a cut archive become one shard."""

import posixpath
from collections.abc import Iterable
from itertools import chain, pairwise

from .._errors import MissingShardError, NotShardsError, public_url
from .._storage.compression import compression_of
from .._storage.names import is_other_file, is_sidecar
from .._storage.storage import Storage, threads_for
from .._storage.tar_stream import shard_compression
from .._storage.volumes import Volume, joined_url
from .._tar.header import checked_size
from .._tar.members import BLOCK
from .._threads import ordered_map


def shards_among(files: Iterable[str], storage: Storage) -> list[str]:
    """A shard may have any name, so files are only taken for sidecars next to something else."""
    files = list(files)
    urls = [url for url in files if not is_sidecar(url)]
    if files and all(map(is_other_file, files)) and not _begins_archive(_head(storage, files[0])):
        raise _not_shards(files[0])
    return _with_volumes_joined(urls or files, storage)


def _not_shards(url: str) -> NotShardsError:
    name = public_url(url)
    if name.endswith(".parquet"):
        return NotShardsError(
            f"{name!r} is a Parquet file, not a shard. Load it with `load_dataset('parquet', "
            "data_files=...)`, or make shards of it with `webdataset-builder convert FILE -o OUT`."
        )
    return NotShardsError(
        f"{name!r} is not a shard. Name tar files, or make shards of a folder of loose files with "
        "`webdataset-builder convert FOLDER -o OUT`."
    )


def _with_volumes_joined(urls: list[str], storage: Storage) -> list[str]:
    """An archive takes the place of the first of its volumes."""
    volumes = {url: volume for url in urls if (volume := Volume.named(url))}
    paths = {volume.sibling(volume.number) for volume in volumes.values()}
    archives: dict[str, list[Volume]] = {}
    for volume in volumes.values():
        if not volume.is_suffix or volume.sibling(volume.number - 1) in paths:
            archives.setdefault(volume.prefix, []).append(volume)
    if not archives:
        return urls

    def replacements(listed: list[Volume]) -> dict[str, list[str]]:
        ordered = sorted(listed, key=lambda volume: volume.number)
        if _are_whole(ordered, storage):
            return {}
        _require_all(ordered, storage)
        return {v.url: [joined_url(ordered)] if v is listed[0] else [] for v in listed}

    found = ordered_map(replacements, archives.values(), threads_for(urls[0], 1))
    replaced = {url: shards for of_archive in found for url, shards in of_archive.items()}
    return list(chain.from_iterable(replaced.get(url, [url]) for url in urls))


def _are_whole(volumes: list[Volume], storage: Storage) -> bool:
    """Whole shards are also numbered in this way. Only the bytes can tell."""
    if len(volumes) == 1:
        return volumes[0].number == 0 or _begins_archive(_head(storage, volumes[0].url))
    if not _begins_archive(_head(storage, volumes[1].url)):
        return False
    if shard_compression(_head(storage, volumes[0].url)):
        return True
    # A cut can fall on a header by chance, but then no end-of-archive marker comes before it.
    first = storage.uncached(volumes[0].url)
    return not first.read(max(0, (first.stat().size or 0) - 2 * BLOCK), None).any()


def _require_all(volumes: list[Volume], storage: Storage) -> None:
    first = volumes[0]
    missing = [a.number + 1 for a, b in pairwise(volumes) if b.number != a.number + 1]
    # Some tools count from 1, which the first volume's bytes then bear out.
    may_be_first = first.number == 1 and first.counter.isdigit()
    if first.number and not (may_be_first and _begins_archive(_head(storage, first.url))):
        missing.insert(0, first.number - 1)
    if missing:
        url = first.sibling(missing[0]).url
        cause = f"the part {posixpath.basename(url)!r} of a cut archive is missing"
        raise MissingShardError(cause, "Fetch it, and name all parts").in_shard(url)


def _head(storage: Storage, url: str) -> bytes:
    return storage.uncached(url).read(0, BLOCK).tobytes().ljust(BLOCK, b"\0")


def _begins_archive(head: bytes) -> bool:
    return compression_of(head) is not None or checked_size(head) is not None
