"""Real jobs of several processes: the example of docs/training.md, and three trainers."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.order.shards import write_shards
from tests.order.torchrun import torchrun
from tests.support import image_bytes, write_tar

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"
# Long keys soon fill the pipe, so the job cannot run far ahead of the test.
FOLDER = "x" * 400


def test_a_job_killed_on_three_ranks_finishes_on_two(tmp_path):
    for shard, numbers in enumerate([range(40), range(40, 47), range(47, 71)]):
        content = {f"{FOLDER}/{n:02d}.png": image_bytes(n) for n in numbers}
        content |= {f"{FOLDER}/{n:02d}.cls": b"%d" % shard for n in numbers}
        write_tar(tmp_path / f"{shard}.tar", sorted(content.items()))
    arguments = EXAMPLE, "*.tar", "--batch-size=1", "--save-every=3", "--epochs=2"

    def parsed(line):
        rank, epoch, step, key, _ = line.split()[1::2]
        return int(rank), int(epoch), int(step), key

    with torchrun(3, tmp_path, *arguments) as launcher:
        before = []
        while sum(step == 8 for _, _, step, _ in before) < 3:
            before.append(parsed(launcher.stdout.readline()))
        launcher.terminate()
        before += map(parsed, launcher.stdout)
    with torchrun(2, tmp_path, *arguments, "--workers=1") as launcher:
        after = list(map(parsed, launcher.stdout))
        assert launcher.wait() == 0

    resumed_at = min(step for _, _, step, _ in after)
    assert 6 < resumed_at <= 24
    steps = [each for each in before if each[2] < resumed_at] + after
    for number, most_padding in (0, 2 + 1), (1, 1):
        keys = Counter(key for _, epoch, _, key in steps if epoch == number)
        assert len(keys) == 71 <= keys.total() <= 71 + most_padding
    assert len(set(Counter(rank for rank, *_ in after).values())) == 1


@pytest.mark.timeout(600)
def test_trainers_see_each_sample_once_an_epoch_and_resume(tmp_path):
    write_shards(tmp_path / "even", [10, 9, 0, 6, 7])
    write_shards(tmp_path / "uneven", [10, 9, 4, 6, 7])
    with torchrun(2, tmp_path, Path(__file__).with_name("trainers.py")) as launcher:
        launcher.communicate()
        assert launcher.returncode == 0
    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2)]

    def epochs(job):
        steps = list(zip(*(rank[job]["batches"] for rank in ranks), strict=True))
        halves = steps[: len(steps) // 2], steps[len(steps) // 2 :]
        return [[n for step in half for batch in step for n in batch] for half in halves]

    for job in ("dispatched", "sharded", "accelerate", "lightning"):
        first, second = epochs(job)
        assert first != second and sorted(first) == sorted(second) == list(range(32)), job
    # Each worker has 9 samples. Trainer stops at the loader's length, before the last short batch.
    first, second = map(set, epochs("uneven"))
    assert len(first) == len(second) == 36 - 2 and first != second
    for rank in ranks:
        for job in ("dispatched", "sharded", "uneven"):
            assert rank[f"{job}, resumed"]["batches"] == rank[job]["batches"][6:] != [], job
        warned = [job for job in rank if rank[job]["is_warned"]]
        assert warned == ["dispatched, ranked", "sharded, ranked"]
