"""Starts a job of several processes on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def torchrun(processes, folder, *arguments):
    """On leaving, it kills all that still runs."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"--nproc-per-node {processes} --master-addr 127.0.0.1 --master-port {port}".split()
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, pipesize=4096
    ) as launcher:
        try:
            yield launcher
        finally:
            launcher.terminate()  # It kills the ranks and their workers, which handle no signal.
            launcher.wait()
