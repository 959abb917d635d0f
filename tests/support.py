"""Shards built in memory, and the two builders under one signature."""

import io
import json
import tarfile

import datasets
import numpy as np
import PIL.Image
import soundfile

import webdataset_builder


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """`members` are `(name, bytes)` pairs, a dict of them, or `TarInfo`s without data."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as tar:
        for member in members.items() if isinstance(members, dict) else members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size, info.mtime = len(member[1]), 1_700_000_000.25
                tar.addfile(info, io.BytesIO(member[1]))
    return out.getvalue()


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members, format))
    return str(path)


def text_members(count, start=0):
    for number in range(start, start + count):
        yield f"{number:06d}.cls", b"%d" % number
        yield f"{number:06d}.json", json.dumps({"half": number / 2, "tags": ["a"]}).encode()
        yield f"{number:06d}.txt", b"sample %d" % number


def image_bytes(seed=0, size=(12, 8), format="PNG", mode="RGB", **save_options):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    out = io.BytesIO()
    PIL.Image.fromarray(pixels).convert(mode).save(out, format, **save_options)
    return out.getvalue()


def sound_bytes(seed=0, frames=1600, rate=16_000, channels=1, format="FLAC"):
    out = io.BytesIO()
    wave = np.random.default_rng(seed).uniform(-0.5, 0.5, (frames, channels))
    soundfile.write(out, wave, rate, format=format)
    return out.getvalue()


def npy_bytes(array):
    out = io.BytesIO()
    np.save(out, array)
    return out.getvalue()


def ours(data_files, **options):
    return webdataset_builder.load(data_files, **{"split": "train", **options})


def stock(data_files, **options):
    webdataset_builder.unregister()
    options = {"split": "train", **options}
    return datasets.load_dataset("webdataset", data_files=data_files, **options)


def keys(rows):
    return [row["__key__"] for row in rows]
