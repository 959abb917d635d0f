"""Files to shards: what a name says, and the volumes of a cut archive that become one shard."""

import mimetypes
import posixpath
import re
from collections.abc import Callable, Iterable
from itertools import chain, pairwise

from .._errors import MissingShardError, NotShardsError, public_url
from .._storage.compression import compression_of
from .._storage.storage import Storage, threads_for
from .._storage.tar_stream import shard_compression
from .._storage.volumes import ARCHIVE, TAR, Volume, joined_url
from .._tar.header import checked_size
from .._tar.members import BLOCK
from .._threads import ordered_map

_SHARD = re.compile(rf"{ARCHIVE}([._-]?(part|split|chunk)[._-]?\w+|\.\w+)?$", re.IGNORECASE)
_SIDECAR = re.compile(
    r"(\.(idx|index|parquet|md|ya?ml|toml|sqlite|uuid|log|md5|sha\d*(sum)?|asc|lock|py|sh|ipynb|pdf"
    r"|png|jpe?g|gif|svg|np[yz]|(jsonl?|txt|[ct]sv)(\.gz)?)|(^|/)(__len__|LICEN[CS]E|\w+SUMS))$",
    re.IGNORECASE,
)

# Beside any tar, these names belong to timm, open_clip, CLIP benchmark, NeMo and Lhotse.
_TOOLS_FILE = re.compile(
    r"sizes\.json|_info\.json|__len__|(nshards|classnames|dataset_type|zeroshot_\w+)\.txt"
    r"|tarred_audio_manifest\.jsonl?|cuts\.\d+\.jsonl(\.gz)?"
)
# These could also be a dataset of tables or text, with an archive of its media beside it.
_COMMON_FILE = re.compile(
    r"(.*[._-])?(sizes|counts?|info|stats|manifests?|meta(data)?|(shard)?index|shards|shardlist"
    r"|classes|classnames|labels|templates|licen[cs]e|readme|\w*sums)([._-].*)?\.(json|txt)"
    r"|.*manifest.*\.jsonl|.*\.md",
    re.IGNORECASE,
)
_OF_ONE_SHARD = re.compile(r"(.*?)(_stats\.json|(\.tar)?\.(idx|json|parquet)|\.tar\..*)")
_STEM = re.compile(rf"(.*){TAR}([._-][^/]*)?", re.IGNORECASE)


def is_sidecar(url: str) -> bool:
    return _SIDECAR.search(public_url(url)) is not None


def is_shard(url: str) -> bool:
    """A shard may have any name. This is for folders, where only the name can tell."""
    return _SHARD.search(public_url(url)) is not None and not is_sidecar(url)


def is_other_file(url: str) -> bool:
    """Whether the name says that the file is something else than a shard."""
    if is_shard(url) or is_sidecar(url):
        return not is_shard(url)
    return (mimetypes.guess_type(_name(url))[0] or "").startswith(("audio/", "video/", "image/"))


def is_tar(url: str) -> bool:
    return is_shard(url) and _STEM.fullmatch(public_url(url)) is not None


def is_numbered(url: str) -> bool:
    """Writers of shards number them, while an archive of other files has a plain name."""
    return re.search(rf"\d{TAR}|{TAR}.*(\d\d|part[^/]*)$", _name(url)) is not None


def may_describe(url: str) -> bool:
    """Whether the name is one that tools give to a file about all the shards of a dataset."""
    return any(pattern.fullmatch(_name(url)) for pattern in (_TOOLS_FILE, _COMMON_FILE))


def describing(files: Iterable[str]) -> Callable[[str], bool]:
    """A test for the files that only describe the tars among `files`.

    It is narrower than `is_sidecar`, because it judges folders that may hold any kind of dataset.
    """
    tars = list(filter(is_tar, files))
    stems = {match[1] for match in map(_STEM.fullmatch, tars) if match}
    are_numbered = any(map(is_numbered, tars))

    def describes(url: str) -> bool:
        if not tars or is_shard(url):
            return False
        if (match := _OF_ONE_SHARD.fullmatch(url)) and match[1] in stems:
            return True
        return may_describe(url) if are_numbered else bool(_TOOLS_FILE.fullmatch(_name(url)))

    return describes


def _name(url: str) -> str:
    return posixpath.basename(public_url(url))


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
