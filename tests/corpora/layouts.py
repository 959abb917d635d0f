"""Small look-alikes of published corpora. Each returns the keys of its samples, by split."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import image_bytes, npy_bytes, sound_bytes, tar_bytes, text_members, write_tar

JPEG, PNG = image_bytes(format="JPEG"), image_bytes()
FLAC, WAV = sound_bytes(frames=160), sound_bytes(frames=160, format="WAV")


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def _lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def _shard(path, keys, **fields):
    write_tar(path, [(f"{key}.{field}", data) for key in keys for field, data in fields.items()])
    return keys


def _numbered(prefix, count=3):
    return [f"{prefix}{number:04d}" for number in range(count)]


def cut(path, data, size, counters):
    """Writes `data` as files of `size` bytes, as `split` does, and returns their paths."""
    path.parent.mkdir(parents=True, exist_ok=True)
    starts = range(0, len(data), size)
    assert len(starts) <= len(counters)
    paths = [path.with_name(path.name + counter) for counter in counters[: len(starts)]]
    for start, volume in zip(starts, paths, strict=True):
        volume.write_bytes(data[start : start + size])
    return list(map(str, paths))


def img2dataset(folder):
    """The second shard is empty, and the tables also list what failed to download."""
    found = []
    for name, count in {"00000": 3, "00001": 0, "00002": 2}.items():
        keys = _numbered(name, count)
        found += _shard(folder / f"{name}.tar", keys, jpg=JPEG, json=b'{"width": 12}', txt=b"a cat")
        rows = [{"key": key, "status": "success", "similarity": 0.4} for key in reversed(keys)]
        rows.append({"key": f"{name}9999", "status": "failed_to_download", "similarity": 0.1})
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")
        _write(folder / f"{name}_stats.json", {"count": count + 1, "successes": count})
    return {"train": found}


def timm(folder):
    names = {"train": "pets-train-0000.tar", "validation": "pets-validation-00.tar"}
    info = {s: {"name": s, "filenames": [n], "shard_lengths": [3]} for s, n in names.items()}
    _write(folder / "_info.json", {"splits": info})
    return {s: _shard(folder / n, _numbered(s), cls=b"1", jpg=JPEG) for s, n in names.items()}


def clip_benchmark(folder):
    _write(folder / "classnames.txt", "cat\ndog\n")
    _write(folder / "zeroshot_classification_templates.txt", "a photo of a {c}.\n")
    _write(folder / "test" / "nshards.txt", "1\n")
    return {"test": _shard(folder / "test" / "0.tar", _numbered("s"), cls=b"1", png=PNG)}


def clap(folder):
    splits = {}
    for split, name in {"train": "train", "validation": "valid", "test": "test"}.items():
        _write(folder / name / "sizes.json", {"0.tar": 3})
        fields = {"flac": FLAC, "json": b'{"text": ["rain"]}'}
        splits[split] = _shard(folder / name / "0.tar", _numbered(name), **fields)
    return splits


def nemo(folder):
    rows = []
    for number in range(2):
        keys = _shard(folder / f"audio_{number}.tar", _numbered(f"utt{number}_"), wav=WAV)
        own = [{"audio_filepath": f"{key}.wav", "text": key, "shard_id": number} for key in keys]
        _write(folder / "sharded_manifests" / f"manifest_{number}.json", _lines(own))
        rows += own
    _write(folder / "tarred_audio_manifest.json", _lines(rows))
    _write(folder / "metadata.yaml", "version: 0\n")
    return {"train": [row["text"] for row in rows]}


def lhotse(folder):
    keys = _shard(folder / "recording.000000.tar", _numbered("cut"), flac=FLAC, json=b"{}")
    _shard(folder / "features.000000.tar", keys, npy=npy_bytes(np.ones((2, 4), "f4")), json=b"{}")
    cuts = _lines({"id": key, "duration": 0.01, "supervisions": [{"text": key}]} for key in keys)
    (folder / "cuts.000000.jsonl.gz").write_bytes(gzip.compress(cuts.encode()))
    return {"train": keys + keys}


def image_board(folder):
    members = {f"{n}.{'png' if n % 3 else 'jpg'}": PNG if n % 3 else JPEG for n in range(7)}
    write_tar(folder / "0000.tar", members | {"7.zip": b"PK\x05\x06" + bytes(18)})
    _write(folder / "0000.json", {"files": {"0.jpg": {"offset": 1536, "size": len(JPEG)}}})
    return {"train": list(map(str, range(8)))}


def robotics(folder):
    members = []
    for key, count in {"ep0": 12, "ep1": 4}.items():
        members += [(f"{key}.frame_{number}.jpg", JPEG) for number in range(count)]
        members.append((f"{key}.actions.npy", npy_bytes(np.zeros((count, 7), "f4"))))
    write_tar(folder / "episodes-000.tar", members)
    return {"train": ["ep0", "ep1"]}


def cut_archive(folder):
    cut(folder / "data.tar.part", tar_bytes(text_members(4)), 10_000, ["aa", "ab", "ac", "ad"])
    return {"train": [f"{number:06d}" for number in range(4)]}


LAYOUTS = [
    img2dataset,
    timm,
    clip_benchmark,
    clap,
    nemo,
    lhotse,
    image_board,
    robotics,
    cut_archive,
]
