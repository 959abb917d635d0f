"""Draws a case from a seed: shards, the files beside them, and the options of a load."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.index_support import write_index
from tests.support import image_bytes, npy_bytes, tar_bytes

FIELDS = ("cls", "txt", "json", "png", "jpg", "npy", "bin", "note.txt.gz")
FRAMES = ("frame_10.txt", "frame_2.txt", "frame_1.txt")
COLUMNS = {
    **{name: name for name in FIELDS},
    "label": "cls",
    "image": "jpg;png",
    "words": "note.txt.gz;txt",
    "score": "json.score",
    "number": "json.size.w;json.count",
    "frames": "frame_*.txt",
}
# These are also suffixes, so a side tar gives the same columns as a side table.
SIDE_COLUMNS = ("id", "transcript")
COMPRESSORS = {
    ".gz": lambda data: gzip.compress(data, 1),
    ".bz2": lambda data: bz2.compress(data, 1),
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".lz4": lz4.frame.compress,
}
IMAGES = {
    "png": [image_bytes(seed) for seed in range(20)],
    "jpg": [image_bytes(seed, format="JPEG") for seed in range(20)],
}
BAD_MEMBERS = {
    "json": b'{"score": ',
    "txt": b"\xff\xfe\xfd",
    "npy": b"\x93NUMPY",
    "png": b"\x89PNG",
}


@dataclass
class Case:
    seed: int
    host: str = "local"
    compression: str = ""
    sidecars: str = "none"
    join: str = "none"
    damage: str = "none"
    has_bad_samples: bool = False
    options: dict = field(default_factory=dict)
    """The options of the load that name no file."""
    has_shard_cache: bool = False
    is_expression: bool = False
    """Whether the filter is passed as an expression of `pyarrow.compute`."""
    epoch: int = 0
    sizes: dict = field(default_factory=dict)
    tars: dict = field(default_factory=dict, repr=False)
    """The bytes of each shard before compression, by its file's name."""
    side_rows: dict = field(default_factory=dict, repr=False)
    side_files: list = field(default_factory=list, repr=False)
    index_files: list = field(default_factory=list, repr=False)


def draw(seed: int, folder: Path) -> Case:
    """Writes the files of the case to `folder`."""
    rng, case = random.Random(seed), Case(seed)
    case.host = rng.choice(["local", "local", "local", "http", "http", "hub"])
    case.compression = rng.choice(["", "", "", "", ".gz", rng.choice(list(COMPRESSORS))])
    indexes = [] if case.compression else ["v1.2", "v1.2", "v1.1", "elsewhere", "both"]
    case.sidecars = rng.choice(["none", "none", "counts", *indexes])
    case.join = rng.choice(["none"] * 7 + ["parquet", "jsonl", "tar", "one file", "table"])
    # An index saves reading most headers, so a flipped bit in one of them need not be noticed.
    flaw = "cut" if case.sidecars in indexes else "checksum"
    case.damage = rng.choice(["none"] * 6 + ["cut", "cut", flaw])
    case.has_bad_samples = rng.random() < 0.3
    part = rng.choice([1 << 13, 1 << 15, 1 << 16, 1 << 23])
    case.sizes = {
        **dict.fromkeys(["first_part", "part", "smallest_part"], part),
        "step": rng.choice([1 << 12, 1 << 25]),
        "bundled_shard": rng.choice([0, 1 << 18]),
    }
    shards = _draw_shards(rng, case)
    _write_shards(rng, case, shards, folder)
    if case.join != "none":
        _write_sides(rng, case, shards, folder)
    _draw_options(rng, case, [key for shard in shards for key in shard])
    return case


def _draw_shards(rng, case):
    """For each shard, the members of each key. The very first sample is sound and has all."""
    shares = {name: rng.choice([1, 1, 1, 0.9, 0.6]) for name in (*FIELDS, *FRAMES)}
    long_folder = "" if case.sidecars == "v1.1" else "é" * 60 + "/"
    prefix = rng.choice(["", "", "d.x/", long_folder])
    padding = rng.choice([10, 10, 3000, 3000, 150_000])
    most = 4 if padding > 100_000 else 14
    shards, number = [], 0
    for _ in range(rng.choice([1, 2, 3, 4, 5])):
        shards.append(shard := {})
        for _ in range(rng.randint(0, most) if number else rng.randint(2, most)):
            names = [name for name, share in shares.items() if not number or rng.random() < share]
            rng.shuffle(names)
            members = [(name, _member(rng, name, number, padding)) for name in names or ["cls"]]
            if case.has_bad_samples and number and rng.random() < 0.15:
                bad = rng.choice(list(BAD_MEMBERS))
                members = [(n, BAD_MEMBERS[n] if n == bad else data) for n, data in members]
            shard[f"{prefix}{number:04d}"] = members
            number += 1
    return shards


def _member(rng, name, number, padding):
    if name in IMAGES:
        return rng.choice(IMAGES[name])
    if name == "json":
        whole = {"score": rng.randrange(10) / 10, "size": {"w": number % 7}, "count": -number}
        value = {k: v for k, v in whole.items() if not number or rng.random() < 0.85}
        return json.dumps(value | {"score": None} if number % 9 == 8 else value).encode()
    if name == "npy":
        return npy_bytes(np.arange(number, number + 6, dtype="i2").reshape(2, 3))
    if name == "bin":
        return rng.randbytes(rng.randrange(10)) * (padding // 5)
    text = b"%d" % number if name == "cls" else f"{name} of {number} é".encode()
    return gzip.compress(text, mtime=0) if name.endswith(".gz") else text


def _write_shards(rng, case, shards, folder):
    dialect = rng.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.GNU_FORMAT])
    damaged = rng.choice([n for n, shard in enumerate(shards) if len(shard) > 1])
    for number, shard in enumerate(shards):
        path = folder / f"{number}.tar{case.compression}"
        members = [(f"{key}.{name}", data) for key in shard for name, data in shard[key]]
        path.write_bytes(data := tar_bytes(members, dialect))
        if case.sidecars == "elsewhere":
            case.index_files.append(write_index(path, path=folder / f"indexes/{number}.idx"))
        elif case.sidecars in ("v1.1", "v1.2", "both"):
            write_index(path, "v1.1" if case.sidecars == "v1.1" else "v1.2")
        if case.damage != "none" and number == damaged:
            data = _damaged(rng, data, case.damage, spared=len(next(iter(shard.values()))) + 1)
        path.write_bytes(COMPRESSORS[case.compression](data) if case.compression else data)
        case.tars[path.name] = data
    if case.sidecars in ("counts", "both"):
        counts = dict(zip(case.tars, map(len, shards), strict=True))
        (folder / "sizes.json").write_text(json.dumps(counts))


def _damaged(rng, data, damage, spared):
    """Damages a member after the first `spared` ones, so that the first sample stays whole."""
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        members = tar.getmembers()
    if len(members) == spared:
        return data[: members[-1].offset_data]
    member = rng.choice(members[spared:])
    if damage == "cut":
        in_header = rng.randrange(member.offset, member.offset_data)
        in_data = member.offset_data + rng.randrange(member.size + 1)
        return data[: rng.choice([member.offset, in_header, in_data, in_data])]
    at = member.offset_data - tarfile.BLOCKSIZE + 1
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def _write_sides(rng, case, shards, folder):
    """Some samples get no side row, and some side rows have no sample."""
    share, groups = rng.choice([1, 0.8]), []
    for number, shard in enumerate(shards):
        keys = [key for n, key in enumerate(shard) if not n or rng.random() < share]
        keys.append(f"failed-{number}")
        rng.shuffle(keys)
        groups.append([{"key": k, "id": rng.randrange(9), "transcript": f"of {k}"} for k in keys])
    rows = [row for group in groups for row in group]
    case.side_rows = {row["key"]: {name: row[name] for name in SIDE_COLUMNS} for row in rows}
    suffix = {"one file": "parquet", "table": None}.get(case.join, case.join)
    (folder / "sides").mkdir()
    for number, group in enumerate([rows] if case.join == "one file" else groups if suffix else []):
        case.side_files.append(name := f"sides/{number}.{suffix}")
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(group), folder / name)
        elif suffix == "jsonl":
            (folder / name).write_text("".join(json.dumps(row) + "\n" for row in group))
        else:
            members = {f"{r['key']}.{n}": str(r[n]).encode() for r in group for n in SIDE_COLUMNS}
            (folder / name).write_bytes(tar_bytes(members))


def _draw_options(rng, case, keys):
    def sometimes(chance, name, *values):
        if rng.random() < chance:
            case.options[name] = rng.choice(values)

    has_problems = case.has_bad_samples or case.damage != "none"
    offered = COLUMNS | ({"rank": "id", "id": "id"} if case.side_rows else {})
    chosen = dict(rng.sample(list(offered.items()), rng.randint(1, 4)))
    sometimes(0.7, "columns", chosen, chosen, list(dict.fromkeys(rng.sample(FIELDS, 2))))
    sometimes(0.4, "missing", "skip", "skip", "skip", "raise")
    sometimes(0.8 if has_problems else 0.1, "on_error", "skip")
    sometimes(0.4, "filters", _draw_filter(rng, case, keys))
    sometimes(0 if case.compression else 0.25, "media", "reference")
    sometimes(0.6, "infer_samples", 1, 1, 5, "all")
    sometimes(0.3, "num_threads", 1, 3)
    sometimes(0.4, "mmap", False, True)
    sometimes(0.7, "streaming", True)
    case.is_expression = rng.random() < 0.3
    case.has_shard_cache = case.host != "local" and rng.random() < 0.4
    if case.options.get("streaming"):
        sometimes(0.5, "shuffle", 2, 10, 1000)
        sometimes(0.5, "seed", 1, 2, 3)
        sometimes(0.4, "world_size", 2, 2, 3, 5)
        sometimes(0.6, "remainder", "keep", "drop")
        case.epoch = rng.choice([0, 0, 1, 2])


def _draw_filter(rng, case, keys):
    terms = [
        ("cls", rng.choice(["<", ">=", "!="]), rng.randrange(len(keys))),
        ("json.score", rng.choice([">", "<="]), 0.3),
        ("json.size.w", rng.choice(["in", "not in"]), [0, 2, 3]),
        ("txt", "!=", "txt of 1 é"),
        ("__key__", rng.choice(["in", "not in"]), rng.sample(keys, len(keys) // 2)),
        *[("id", ">", 2)] * (3 if case.side_rows else 0),
    ]
    return [rng.sample(terms, rng.randint(1, 2)) for _ in range(rng.randint(1, 2))]
