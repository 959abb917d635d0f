"""Input past a limit is refused, in a process whose memory and processor time are capped."""

import gzip
import io
import multiprocessing
import sys
import tarfile
from pathlib import Path

import cbor2
import numpy as np
import pytest
import torch

from tests.support import npy_bytes, ours, tar_bytes, text_members, write_tar
from webdataset_builder import WebDatasetError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")

MORE_MEMORY = 600 << 20
SECONDS = 20


def claim(size, type=tarfile.REGTYPE):
    info = tarfile.TarInfo("a.bin")
    info.size, info.type = size, type
    return info.tobuf(tarfile.GNU_FORMAT) + b"x" * (1 << 20)


def many(names):
    return tar_bytes([(name, b"") for name in names], tarfile.USTAR_FORMAT)


def saved_by_torch(value):
    torch.save(value, file := io.BytesIO())
    return tar_bytes({"a.pth": file.getvalue()})


def as_cbor(value, **options):
    return tar_bytes({"a.cbor": cbor2.dumps(value, **options)})


def shared_lists(depth):
    return [shared_lists(depth - 1)] * 9 if depth else 0


CASES = {
    "expanded tensor": (lambda: saved_by_torch(torch.ones(1).expand(1 << 28)), "a.pth.*limit"),
    "shared lists": (lambda: saved_by_torch(shared_lists(30)), "a.pth.*limit"),
    "empty rows": (lambda: tar_bytes({"a.npy": npy_bytes(np.ones((1 << 30, 0)))}), "a.npy.*limit"),
    "terabytes": (lambda: claim(5 << 40), "a.bin.*cut inside a member"),
    "just under the limit": (lambda: claim(2**31 - 9), "a.bin.*cut inside a member"),
    "impossible size": (lambda: claim(1 << 80), "a.bin.*impossible size"),
    "pax record": (lambda: claim(1 << 33, tarfile.XHDTYPE), "offset 0.*limit"),
    "long name": (lambda: claim(1 << 33, tarfile.GNUTYPE_LONGNAME), "offset 0.*limit"),
    "endless pax headers": (lambda: claim(0, tarfile.XHDTYPE)[:512] * 3000, "offset 0.*limit"),
    "inflates past 2 GB": (
        lambda: tar_bytes({"a.txt.gz": gzip.compress(bytes(1 << 22)) * 513}),
        "a.txt.gz.*max_member_size",
    ),
    "deep json": (lambda: tar_bytes({"a.json": b'{"a":' * 10**6}), "a.json.*limit of 256"),
    "deep msgpack": (lambda: tar_bytes({"a.mp": b"\x91" * 10**6}), "a.mp.*decoded"),
    "deep cbor": (lambda: tar_bytes({"a.cbor": b"\x81" * 10**6}), "a.cbor.*decoded"),
    "long msgpack": (lambda: tar_bytes({"a.mp": b"\xdd\x7f\xff\xff\xff"}), "a.mp.*decoded"),
    "shared cbor": (lambda: as_cbor(shared_lists(30), value_sharing=True), "a.cbor.*shared"),
    "cbor strings": (lambda: as_cbor(["a" * 10**6] * 9999, string_referencing=True), "cbor.*limit"),
    "long cbor": (lambda: tar_bytes({"a.cbor": b"\x9a\x7f\xff\xff\xff"}), "a.cbor.*decoded"),
    "fields": (lambda: many(f"a.{n}" for n in range(4097)), "limit is 4096"),
}


def capped(folder, function, *arguments):
    # Whatever a load sets up once is set up before the caps apply.
    list(ours(write_tar(folder / "first.tar", text_members(1)), streaming=True))
    process = multiprocessing.get_context("fork").Process(target=run, args=(function, arguments))
    process.start()
    process.join()
    assert process.exitcode == 0


def run(function, arguments):
    import resource

    (used,) = (s for s in Path("/proc/self/status").read_text().splitlines() if "VmData" in s)
    memory = int(used.split()[1]) * 1024 + MORE_MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    function(*arguments)


def refuse(urls, message, options):
    for url, streaming in urls:
        with pytest.raises(WebDatasetError, match=message) as caught:
            list(ours(url, streaming=streaming, num_threads=1, **options))
        assert "MemoryError" not in str(caught.value)


@pytest.mark.parametrize(("make", "message"), CASES.values(), ids=CASES)
def test_refused_within_the_caps(tmp_path, make, message):
    plain, compressed, shard = tmp_path / "a.tar", tmp_path / "a.tgz", make()
    plain.write_bytes(shard)
    compressed.write_bytes(gzip.compress(shard, 1))
    urls = [(str(plain), False), (str(compressed), True)]
    capped(tmp_path, refuse, urls, message, {})


def count_rows(url, count, options):
    assert sum(1 for _ in ours(url, streaming=True, **options)) == count


@pytest.mark.parametrize("field", ["npz", "npy", "pth"])
def test_small_members_of_large_values_are_read_within_the_caps(tmp_path, field):
    file = io.BytesIO()
    if field == "npz":
        np.savez_compressed(file, mask=np.zeros(1 << 23, np.uint8))
    elif field == "npy":
        np.save(file, np.ones((1 << 20, 0)))
    else:
        torch.save(torch.ones(1).expand(1 << 21), file)
    url = write_tar(tmp_path / "a.tar", {f"{n}.{field}": file.getvalue() for n in range(100)})
    capped(tmp_path, count_rows, url, 100, {"infer_samples": 1})


@pytest.mark.parametrize(
    ("start", "repeated", "message"),
    [
        (b'{"key": "a", "n": 1}', b"\n", None),
        (b"", b'{"key": "a"}\n', "the key 'a' twice"),
        (b'{"key": "', b"a", "longer than the limit"),
        (b'[{"key": "', b"a", "longer than the limit"),
        (b"", b"{}\n", "no column"),
    ],
)
def test_a_small_side_file_of_much_text(tmp_path, start, repeated, message):
    piece = repeated * ((1 << 20) // len(repeated))
    (side := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(start) + gzip.compress(piece) * 32)
    url, options = write_tar(tmp_path / "a.tar", {"a.txt": b""}), {"join": side}
    if message:
        capped(tmp_path, refuse, [(url, True)], message, options)
    else:
        capped(tmp_path, count_rows, url, 1, options)


@pytest.mark.parametrize("start", [b"v1.2 1\n", b"\0"])
def test_an_index_of_gigabytes_is_not_read(tmp_path, start):
    url, options = write_tar(tmp_path / "a.tar", {"a.txt": b""}), {"shuffle": 2}
    with open(tmp_path / "a.idx", "wb") as file:
        file.write(start)
        file.truncate(3 << 30)
    if start == b"\0":  # Energon's indexes have the same name.
        capped(tmp_path, count_rows, url, 1, options)
    else:
        capped(tmp_path, refuse, [(url, True)], "larger than the shard itself", options)


def test_a_member_over_2_gb_names_the_option_that_loads_it(tmp_path, streaming):
    with open(tmp_path / "a.tar", "wb") as file:
        file.write(claim(3 << 30))
        file.seek(512 + (3 << 30))
        file.write(tar_bytes({"b.bin": b"b"}))
    url = str(tmp_path / "a.tar")
    with pytest.raises(WebDatasetError, match=r"a\.bin.*media='reference'"):
        list(ours(url, streaming=streaming))
    assert [row["bin"] for row in ours(url, streaming=streaming, on_error="skip")] == [b"b"]


@pytest.mark.parametrize("kind", ["links", "compressed"])
def test_tables_are_cut_by_bytes(tmp_path, use_sizes, kind):
    use_sizes(largest_part=50_000)
    payload, field = bytes(20_000), "bin" if kind == "links" else "bin.gz"
    members = [(f"{n}.{field}", gzip.compress(payload)) for n in range(30)]
    if kind == "links":
        members = [("0.bin", payload), *(tarfile.TarInfo(f"{n}.bin") for n in range(1, 30))]
        for link in members[1:]:
            link.type, link.linkname = tarfile.LNKTYPE, "0.bin"
    column = ours(write_tar(tmp_path / "a.tar", members)).data.column(field)
    assert column.to_pylist() == [payload] * 30
    assert max(map(len, column.chunks)) <= 3
