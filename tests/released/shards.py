"""The shards that the release reads. They are large enough to be read in several parts."""

import gzip
import json
import tarfile

import numpy as np

from tests.support import image_bytes, npy_bytes, sound_bytes, tar_bytes, text_members, write_tar

COUNTS = [40, 23, 1, 57, 31]


def write_shards(folder):
    start = 0
    for number, count in enumerate(COUNTS):
        write_tar(folder / f"text-{number}.tar", text_members(count, start))
        write_tar(folder / f"flawed-{number}.tar", _flawed(count, start))
        write_tar(folder / f"other-{number}.tar", text_members(count // 2 + 1, 1000 + start))
        for name in "indexed", "counted":
            write_tar(folder / f"{name}/{number}.tar", text_members(count, start))
        start += count
    sizes = {f"{number}.tar": count for number, count in enumerate(COUNTS)}
    (folder / "counted/sizes.json").write_text(json.dumps(sizes))
    damaged = folder / "flawed-3.tar"
    damaged.write_bytes(damaged.read_bytes()[:200_000])
    for number in range(80):
        write_tar(folder / f"tiny-{number:02d}.tar", text_members(1 + number % 3, 3 * number))
    for number in range(2):
        write_tar(folder / f"media-{number}.tar", _media(12, 12 * number))
        write_tar(folder / f"repo/{('train', 'test')[number]}/0.tar", _media(3, 3 * number))
        packed = gzip.compress(tar_bytes(text_members(60, 60 * number)), 1)
        (folder / f"packed-{number}.tar.gz").write_bytes(packed)
    images = [(f"{n:02d}.png", image_bytes(n)[: 50 if n % 5 == 2 else None]) for n in range(40)]
    write_tar(folder / "corrupt.tar", images)
    write_tar(folder / "folders.tar", [(f"{n}/a.txt", b"%d" % n) for n in range(5)])
    for number in range(4):
        _write_sparse(folder / f"large-{number}.tar", 300 * number, 300, 120_000)
    _write_sparse(folder / "long.tar", 0, 4500, 5000)
    (folder / "long.tar.gz").write_bytes(gzip.compress((folder / "long.tar").read_bytes(), 1))


def _flawed(count, start):
    for number in range(start, start + count):
        yield f"{number:06d}.cls", b"%d" % number if number % 11 != 5 else b""
        if number % 7 != 3:
            yield f"{number:06d}.txt", b"sample %d" % number


def _media(count, start):
    for number in range(start, start + count):
        yield f"{number:03d}.cls", b"%d" % number
        yield f"{number:03d}.flac", sound_bytes(number, frames=200)
        mixed = [number, "text", None, 0.1 + number, {"deep": 2**60}][number % 5]
        yield f"{number:03d}.json", json.dumps({"mixed": mixed, "score": number / 3}).encode()
        yield f"{number:03d}.npy", npy_bytes(np.arange(6, dtype="f4").reshape(2, 3) + number)
        yield f"{number:03d}.png", image_bytes(number)
        yield f"{number:03d}.Raw", bytes([number]) * 4
        if number % 3:
            yield f"{number:03d}.txt", b"caption %d" % number


def _write_sparse(path, start, count, size):
    """Each `bin` member is its number and then a hole in the file, which takes no disk."""
    with path.open("wb") as file:
        for number in range(start, start + count):
            for field, length in ("bin", size + number % 5 * 700), ("cls", len(str(number))):
                info = tarfile.TarInfo(f"{number:06d}.{field}")
                info.size = length
                file.write(info.tobuf(tarfile.USTAR_FORMAT))
                end = file.tell() + length + -length % tarfile.BLOCKSIZE
                file.write(b"%d" % number)
                file.seek(end)
        file.write(bytes(2 * tarfile.BLOCKSIZE))
