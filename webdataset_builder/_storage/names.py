"""What a file's name says: that it is a shard, or that it only describes shards."""

import mimetypes
import posixpath
import re
from collections.abc import Callable, Iterable

from .._errors import public_url

# `datasets` takes `x.tar.gz` for a `.tar`, but does not know these.
SHORT_SUFFIXES = (".tgz", ".tbz", ".tbz2", ".txz", ".tzst")
TAR = rf"\.(?:tar|{'|'.join(suffix[1:] for suffix in SHORT_SUFFIXES)})"
ARCHIVE = rf"(?:{TAR}(?:\.(?:gz|bz2|xz|zstd?|lz4))?|\.zip)"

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
