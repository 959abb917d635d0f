"""The identity of a file's content, which names all that is stored about it.

It is the file's address, size and tag. Names that earlier releases gave are known only here.
"""

import hashlib
import re
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from .._errors import public_url
from .source import Source, Stat

COMMIT = "[0-9a-f]{40}"
# For each scheme of signed URLs: the parameters that prove its presence, and all that belong to it.
_SIGNING_SCHEMES = [
    (["x-amz-signature"], "x-amz-.*"),
    (["x-goog-signature"], "x-goog-.*"),
    (
        ["signature", "expires|policy"],  # The older form of S3 and GCS, and that of CDNs.
        "signature|expires|policy|key-pair-id|keyname|.*access(key)?id|x-amz-security-token",
    ),
    (["sig", "sv"], "sig|s[eiprstv]|s(ip|pr|rt|dd|es|[au]oid|cid)|sk([estv]|[ot]id)"),  # Azure
]
_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*(?=@)")
_HUB_REVISION = re.compile(
    r"^(hf://(?:datasets/|models/|spaces/)?[^/@]+/[^/@]+)@(?:refs/(?:convert|pr)/)?[^/]+"
)


def unsigned(url: str) -> str:
    """The URL without password and signature. Its query may still hold a secret of another kind."""
    url = _PASSWORD.sub(r"\1", url)
    path, _, query = url.partition("?")
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in query.split("&")]
    for proofs, own in _SIGNING_SCHEMES:
        if all(any(re.fullmatch(proof, name) for name, _ in pairs) for proof in proofs):
            pairs = [(name, pair) for name, pair in pairs if not re.fullmatch(own, name)]
            url = f"{path}?{'&'.join(pair for _, pair in pairs)}" if pairs else path
    return url


def address_of(url: str) -> str:
    """What all URLs of one file share. The Hub's tags are digests, so its revisions add nothing."""
    return _HUB_REVISION.sub(r"\1", unsigned(url))


def storable_url(url: str) -> str:
    """The URL without secrets. A digest stands for a query that may tell two files apart."""
    public, query = public_url(url), unsigned(url).partition("?")[2]
    return f"{public}?{digest(query)[:8]}" if query and "?" not in public else public


def identity(source: Source, is_sure: bool = False) -> tuple[str, int | None, str | None]:
    """Without a tag it misses an edit that keeps the size. `is_sure` then reads the whole file."""
    size, tag = source.stat()
    if is_sure and not tag:
        content = hashlib.sha256()
        with closing(source.open()) as pieces:
            for piece in pieces:
                content.update(piece)
        tag = content.hexdigest()
    return address_of(source.url), size, tag


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def stored_path(source: Source, path_for: Callable[[str], Path]) -> Path:
    """The path named after the identity. What an earlier release has stored is moved there."""
    path = path_for(digest(repr(identity(source))))
    for stat in (source.stat, source.former_stat):
        if path.parent.exists() and not path.exists():
            former = path_for(digest(repr((source.url, *stat()))))
            with suppress(OSError):
                former.rename(path)
            if former.exists():  # The cache is read-only.
                return former
    return path


def is_recorded(source: Source, record: str) -> bool:
    """Whether the record beside a download is that of this version."""
    return any(record == repr(tuple(stat())) for stat in (source.stat, source.former_stat))


def name_in_shard_cache_v1(url: str, version: Stat) -> str | None:
    """None where version 1 of the shard cache could put other bytes under the name.

    It dropped these parameters from any query, and asked other file systems for their tags apart
    from their bytes.
    """
    dropped = (
        r"(?<=[?&])(x-amz-[^=]*|x-goog-[^=]*|signature|expires|policy|key-pair-id"
        r"|sig|s[etpvr]|spr|sk[etsv]|sk[ot]id)=[^&]*"
    )
    if not re.match("(https?|hf|s3a?)://", url) or re.search(dropped, unsigned(url), re.IGNORECASE):
        return None
    address = re.sub(r"@[^/]+", "", url, count=1) if url.startswith("hf://") else url
    address = re.sub(f"(?<=://)[^/@]*@|{dropped}", "", address, flags=re.IGNORECASE)
    return f"{digest(address)[:32]}-{digest(str(version.tag))[:16]}-{version.size}"
