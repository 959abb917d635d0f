"""Fuzzes the parsers that we wrote: `python fuzz/fuzz_parsers.py TARGET [libFuzzer's arguments]`.

A parser may refuse its input, with its own kind of error. Any other exception is a finding, and so
is a difference between a fast path and the plain one, or between our reader and NumPy's.
"""

import io
import struct
import sys
import tarfile
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["webdataset_builder._tar", "webdataset_builder._columns"]):
    from webdataset_builder._columns.arrays import read_npy, read_tenbin
    from webdataset_builder._errors import ShardError
    from webdataset_builder._tar.buffers import Ranges
    from webdataset_builder._tar.bulk import find_members
    from webdataset_builder._tar.header import CHKSUM, MAGIC, pax_records, read_member
    from webdataset_builder._tar.links import resolve_links
    from webdataset_builder._tar.members import BLOCK
    from webdataset_builder._tar.samples import Naming, group, regroup
    from webdataset_builder._tar.scanner import Scanner


def fuzz_tar(data):
    data = with_checksums_repaired(data)
    if len(data) >= BLOCK:
        compare_bulk_with_plain(data)
    window, scanner = np.frombuffer(data, np.uint8), Scanner()
    members = scanner.feed(window)
    scanner.finish(len(data), window[scanner.position :])
    assert scanner.damage or (members.end <= len(data)).all()
    regroup(group(resolve_links(members, len(data)), Naming(case_sensitive=False))[0])


def fuzz_pax(data):
    with suppress(ShardError):
        pax_records(data, 0)
    extended = tarfile.TarInfo("pax")
    extended.type, extended.size = tarfile.XHDTYPE, len(data)
    padding = bytes(-len(data) % BLOCK)
    compare_bulk_with_plain(extended.tobuf() + data + padding + tarfile.TarInfo("a.txt").tobuf())


def fuzz_tenbin(data):
    with suppress(ValueError):
        assert sum(array.nbytes for array in read_tenbin(memoryview(data))) <= len(data)


def fuzz_npy(data):
    try:
        ours = read_npy(memoryview(data))
    except ValueError:
        return
    try:
        theirs = np.load(io.BytesIO(data))
    except Exception:  # NumPy is stricter about the header's layout.
        return
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert ours.dtype.names or ours.tobytes() == theirs.tobytes()


def compare_bulk_with_plain(data):
    found = find_members(np.frombuffer(data, np.uint8), Ranges(*np.array([[0], [len(data)]])))
    for row, start in enumerate(found.start.tolist()):
        bulk = found.names[row].as_py(), start, found.offset[row], found.size[row], found.kind[row]
        assert read_member(memoryview(data)[start:], start) == (*bulk, b"")


def with_checksums_repaired(data):
    """Otherwise nearly every mutation would stop at the checksum."""
    data = bytearray(data)
    for start in range(0, len(data) - BLOCK + 1, BLOCK):
        header = memoryview(data)[start : start + BLOCK]
        if header[MAGIC.start] and header[CHKSUM.stop - 1] == ord(" "):
            header[CHKSUM] = b" " * 8
            header[CHKSUM] = b"%06o\0 " % sum(header)
    return bytes(data)


def tar_seeds():
    for dialect in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        for name in ("a.txt", "folder/" * 16 + "é.txt"):
            file, link = tarfile.TarInfo(name), tarfile.TarInfo("b.txt")
            file.size, file.mtime = 5, 0.5
            link.type, link.linkname = tarfile.SYMTYPE, "a.txt"
            payload = b"hello".ljust(BLOCK, b"\0")
            yield file.tobuf(dialect) + payload + link.tobuf(dialect) + bytes(2 * BLOCK)


def pax_seeds():
    yield b"22 mtime=1700000000.5\n14 path=a.txt\n12 uid=1000\n"
    yield b"110 path=" + b"x" * 100 + b"\n10 size=0\n21 GNU.sparse.name=b\n"


def tenbin_seeds():
    for shape in ((), (3,), (2, 0), (2, 3)):
        header = struct.pack(f"<8s8sq{len(shape)}q", b"f4", b"", len(shape), *shape)
        yield b"".join(
            b"~TenBin~" + struct.pack("<q", len(chunk)) + chunk + bytes(-len(chunk) % 64)
            for chunk in (header, np.ones(shape, "<f4").tobytes())
        )


def npy_seeds():
    for dtype in ("<f2", ">i8", "?", "<U2", "<M8[s]", "i1,f4"):
        for shape in ((), (0, 2), (2, 3)):
            file = io.BytesIO()
            np.save(file, np.ones(shape, dtype, order="F"))
            yield file.getvalue()


TARGETS = {
    "tar": (fuzz_tar, tar_seeds),
    "pax": (fuzz_pax, pax_seeds),
    "tenbin": (fuzz_tenbin, tenbin_seeds),
    "npy": (fuzz_npy, npy_seeds),
}


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"usage: {sys.argv[0]} {{{','.join(TARGETS)}}} [libFuzzer's arguments]")
    fuzz, seeds = TARGETS[sys.argv[1]]
    corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{sys.argv[1]}-"))
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    warnings.simplefilter("ignore")
    # Files among the arguments are findings to replay, and libFuzzer takes no folder with them.
    is_replay = any(Path(argument).is_file() for argument in sys.argv[2:])
    folders = [] if is_replay else [f"-artifact_prefix={corpus}/", str(corpus)]
    # Under instrumentation, and only there, each run of the bulk parser keeps about 5 kB.
    limits = ["-timeout=20", "-rss_limit_mb=8192"]
    atheris.Setup([sys.argv[0], *limits, *sys.argv[2:], *folders], fuzz)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
