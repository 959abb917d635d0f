"""The example of docs/training.md, as a job of two processes that is killed and resumed."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from torch.utils.data import DataLoader

from tests.order.shards import stream
from tests.support import image_bytes, keys, write_tar

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"
# Long keys soon fill the pipe, so the job cannot run far ahead of the test.
FOLDER = "x" * 400


@contextmanager
def job(folder):
    """Gives the steps that the ranks report, and on leaving kills all that still runs."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    options = ["*.tar", "--batch-size=1", "--save-every=3", "--epochs=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, EXAMPLE, *options]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, pipesize=4096
    ) as launcher:
        try:
            yield launcher, (line.split()[1::2] for line in launcher.stdout)
        finally:
            launcher.terminate()  # It kills the ranks and their workers, which handle no signal.
            launcher.wait()


def test_a_killed_job_goes_on_from_its_checkpoint(tmp_path):
    paths = []
    for shard, numbers in enumerate([range(40), range(40, 47), range(47, 71)]):
        content = {f"{FOLDER}/{n:02d}.png": image_bytes(n) for n in numbers}
        content |= {f"{FOLDER}/{n:02d}.cls": b"%d" % shard for n in numbers}
        paths.append(write_tar(tmp_path / f"{shard}.tar", sorted(content.items())))

    with job(tmp_path) as (_, steps):
        before = []
        while sum(step[2] == "8" for step in before) < 2:
            before.append(next(steps))
    with job(tmp_path) as (launcher, steps):
        after = list(steps)
        assert launcher.wait() == 0

    resumed_at = int(after[0][2])
    assert 6 < resumed_at <= 36
    for rank in range(2):
        expected = []
        for epoch in range(2):
            dataset = stream(paths, shuffle=10_000, rank=rank, world_size=2, columns=["cls"])
            dataset.set_epoch(epoch)
            expected += keys(DataLoader(dataset, None, num_workers=2))
        first, second = ([s for s in steps if s[0] == str(rank)] for steps in (before, after))
        assert [step[3] for step in first] == expected[: len(first)]
        assert [step[3] for step in second] == expected[resumed_at - 1 :]
        assert len(expected) == 72
