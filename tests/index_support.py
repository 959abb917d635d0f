"""DALI indexes made with `tarfile`, as an oracle that shares no code with the package."""

import tarfile
from itertools import groupby
from pathlib import Path

from tests.support import write_tar


def entries_of(path):
    """A list of `[suffix, offset, size, name]`s for each run of files with one key."""
    with tarfile.open(path) as tar:
        files = [member for member in tar if member.isfile()]

    def suffix(member):
        return member.name.rpartition("/")[2].partition(".")[2] or member.name

    return [
        [[suffix(member), member.offset_data, member.size, member.name] for member in run]
        for _, run in groupby(files, lambda member: member.name.removesuffix(suffix(member)))
    ]


def index_text(samples, version="v1.2"):
    width = 4 if version == "v1.2" else 3
    lines = [" ".join(str(word) for entry in line for word in entry[:width]) for line in samples]
    return "".join(f"{line}\n" for line in [f"{version} {len(samples)}", *lines])


def write_index(shard, version="v1.2", samples=None, path=None):
    path = Path(path or Path(shard).with_suffix(".idx"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(index_text(entries_of(shard) if samples is None else samples, version))
    return str(path)


def indexed_tar(path, members, version="v1.2", format=tarfile.PAX_FORMAT):
    write_index(write_tar(path, members, format), version)
    return str(path)


def link(name, target, type=tarfile.LNKTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = type, target
    return info


def values(rows):
    return [{name: row[name] for name in row if name != "__url__"} for row in rows]
