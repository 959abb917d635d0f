"""Start and stop the harness's helpers: a worker per contender, and the HTTP server."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parent.parent
BESIDE = "beside"  # the contender that is this package at another revision

# Ray probes cloud metadata addresses as it starts, so it gets a network with nothing but loopback.
LOOPBACK_ONLY = [
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]


def environment(scratch: Path) -> dict[str, str]:
    """Every cache goes under `scratch`, and nothing reports to another host."""
    return {
        **os.environ,
        "HF_HOME": str(scratch / "huggingface"),
        "HF_DATASETS_CACHE": str(scratch / "huggingface" / "datasets"),
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "JAX_PLATFORMS": "cpu",
        "no_proxy": "127.0.0.1",
    }


class Processes(contextlib.ExitStack):
    """Each helper starts on first use, answers a line with a line, and ends with its input."""

    def __init__(self, scratch: Path, dali_python: Path | None, *, verbose: bool) -> None:
        super().__init__()
        self._environment = environment(scratch)
        self._dali_python = dali_python
        self._verbose = verbose
        self._running: dict[tuple[object, ...], subprocess.Popen[str]] = {}
        self._revision = CHECKOUT

    def unpack(self, revision: str) -> None:
        """The revision brings its own tasks, since some of them call the package's internals."""
        git = ["git", "archive", "--end-of-options", revision]
        archive = subprocess.run(git, cwd=CHECKOUT, stdout=subprocess.PIPE)
        if archive.returncode:
            sys.exit(f"Cannot unpack the revision {revision!r}.")
        self._revision = Path(self.enter_context(tempfile.TemporaryDirectory()))
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(self._revision, filter="data")
        if (build := self._revision / "hatch_build.py").exists():
            subprocess.run([sys.executable, build], check=True)

    def ask_worker(self, contender: str, request: dict[str, Any]) -> dict[str, Any]:
        python = self._dali_python if contender == "dali" else sys.executable
        prefix = LOOPBACK_ONLY if contender == "ray" else []
        code, module = (self._revision, "ours") if contender == BESIDE else (CHECKOUT, contender)
        command = *prefix, str(python), "-m", "benchmarks.worker", module
        try:
            return self._ask(command, code, request)
        except OSError as error:
            return {"error": str(error)}

    def ask_server(self, folder: Path) -> dict[str, Any]:
        """The server's `url`, and the `requests` and `bytes` served since it was last asked."""
        return self._ask((sys.executable, "-m", "benchmarks.server", str(folder)), CHECKOUT, {})

    def _ask(self, command: tuple[str, ...], code: Path, request: dict[str, Any]) -> dict[str, Any]:
        if (command, code) not in self._running:
            self._running[command, code] = self.enter_context(self._start(command, code))
        process = self._running[command, code]
        assert process.stdin is not None
        assert process.stdout is not None
        if process.poll() is None:
            print(json.dumps(request), file=process.stdin, flush=True)
        if line := process.stdout.readline():
            return dict(json.loads(line))
        raise ChildProcessError(f"`{' '.join(command)}` ended early; --verbose shows why")

    def _start(self, command: tuple[str, ...], code: Path) -> subprocess.Popen[str]:
        return subprocess.Popen(
            command,
            cwd=code,
            env=self._environment | {"PYTHONPATH": str(code)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if self._verbose else subprocess.DEVNULL,
            text=True,
        )
