import os
import pty
import signal
import subprocess
import sys
import threading
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.servers import Fault, is_shard, serve
from tests.support import text_members, write_tar

COMMAND = Path(sys.executable).with_name("webdataset-builder")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["verify", "absent.tar"], "absent.tar"),
        (["verify", "a.tar", "--num-threads", "0"], "num_threads"),
        (["verify", "a.tar", "--decoder", "txt=nonsense"], "known suffix"),
        (["verify", "a.tar", "--storage-options", "secret"], "JSON object"),
        (["verify", "a.tar", "--columns", "txet"], "txet"),
        (["convert", "a.tar", "-o", "new", "--columns", "txet"], "txet"),
        (["verify", "pipe:cat a.tar"], "shell command"),
        (["inspect", "a.tar", "--card", "--filter", "cls = 1"], "takes no --filter"),
        (["convert", "a.tar", "-o", "new", "--to", "parquet", "--shuffle"], "needs --to tar"),
        (["verify", "unknown://host/a.tar"], "unknown"),
        (["inspect", "a.tar", "--infer-samples", "many"], "infer_samples"),
        (["inspect", "a.tar", "--preview", "a.tar"], "name of an image"),
        (["inspect", "a.tar", "--preview", "a.png"], "needs images"),
        (["convert", "a.tar", "-o", "new", "--filter", "cls > 5"], "No sample is left"),
        (["convert", "a.tar", "-o", "."], "never overwritten"),
        (["convert", "a.tar", "-o", "a.tar"], "never overwritten"),
        (["convert", "a.tar", "-o", "new", "--shard-size", "big"], "500MB"),
        (["index", "http://127.0.0.1:1/a.tar?signed"], "--output"),
    ],
)
def test_a_wrong_call_exits_2_with_a_message(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_tar(tmp_path / "a.tar", text_members(2))
    result = run(*arguments)
    assert result.status == 2
    assert message in result.err
    assert "secret" not in result.err
    assert os.listdir() == ["a.tar"]


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_names_cannot_steer_the_terminal(run, tmp_path, command):
    members = {"a\x1b[2J.js\n\x9bon": b"1", "a\x1b[2J.json": b"{", "\x1b]0;title\x07": b""}
    result = run(command, write_tar(tmp_path / "\x1b[1m.tar", members))
    assert "\\x1b" in result.out
    assert all(line.isprintable() for line in (result.out + result.err).split("\n"))


def test_help_imports_nothing_heavy():
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run([COMMAND, "--help"], env=environment, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "pyarrow", "datasets", "fsspec"}


def test_progress_shows_only_on_a_terminal(run, tmp_path):
    shard = write_tar(tmp_path / "a.tar", text_members(2))
    assert run("verify", shard).err == ""
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    del environment["HF_DATASETS_DISABLE_PROGRESS_BARS"]
    subprocess.run([COMMAND, "verify", shard], stderr=terminal, env=environment, check=True)
    os.close(terminal)
    assert b"Verifying" in os.read(screen, 4096)
    os.close(screen)


@pytest.mark.parametrize(
    "call", ["inspect", "verify", "index -o out", "convert -o out", "convert -o out --to parquet"]
)
def test_ctrl_c_ends_a_command_that_waits_for_a_silent_host(run, tmp_path, monkeypatch, call):
    def fall_silent(request):
        if is_shard(request) and request.method == "GET":
            if not timer.ident:
                timer.start()
            return Fault(cut=600, stall=True)
        return None

    timer = threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    for number in range(2):
        write_tar(tmp_path / "in" / f"{number}.tar", text_members(9))
    monkeypatch.chdir(tmp_path)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with serve(tmp_path / "in") as server:
        server.faults = fall_silent
        status = run(*call.split(), "--num-threads", 2, server.url("{0,1}.tar")).status
    signal.signal(signal.SIGINT, handler)
    # A thread that had waited for its timeout would have asked again.
    asked = Counter(r.path for r in server.requests if is_shard(r) and r.method == "GET")
    assert (status, max(asked.values()), os.listdir()) == (130, 1, ["in"])


def test_the_version(run):
    assert run("--version")[:2] == (0, f"webdataset-builder {version('webdataset-builder')}\n")
