"""The release knew a file on the Hub by its ETag at the CDN. What it stored still opens."""

import json
import os
import subprocess
import sys

import pytest

from tests.released.conftest import unpack_release
from tests.servers import serve_hub
from tests.support import image_bytes, keys, write_tar
from webdataset_builder import ShardError

PROGRAM = """
import itertools, webdataset_builder

def load(folder, **options):
    url = "hf://datasets/org/repo/a.tar"
    return webdataset_builder.load(url, split="train", cache_dir=f"{folder}/cache", **options)

def store(folder):
    stream = load(folder, streaming=True, shuffle=4)
    list(itertools.islice(stream, 5))
    return stream.state_dict(), load(folder, media="reference").cache_files
"""


def write_shard(folder, seed):
    members = [(f"{n:02d}.png", image_bytes(seed + n)) for n in range(20)]
    write_tar(folder / "org/repo/a.tar", members)


def test_references_indexes_and_states_of_the_hub(tmp_path):
    unpack_release(release := tmp_path / "release")
    write_shard(tmp_path, seed=0)
    exec(PROGRAM, program := {})
    with serve_hub(tmp_path) as hub:
        call = f"import json; print(json.dumps(store({str(tmp_path)!r})))"
        settings = {"PYTHONPATH": str(release), "HF_ENDPOINT": hub.origin, "USE_TORCH": "0"}
        printed = subprocess.check_output(
            [sys.executable, "-c", PROGRAM + call], cwd=tmp_path, env=os.environ | settings
        )
        state, cache_files = json.loads(printed)
        indexes = list(tmp_path.glob("cache/webdataset_indexes/*/*.arrow"))
        assert indexes

        dataset = program["load"](tmp_path, media="reference")
        assert dataset.cache_files == cache_files
        assert [row["png"].size for row in dataset] == [(12, 8)] * 20
        stream, resumed = (program["load"](tmp_path, streaming=True, shuffle=4) for _ in range(2))
        resumed.load_state_dict(state)
        assert keys(resumed) == keys(stream)[5:]
        assert list(tmp_path.glob("cache/webdataset_indexes/*/*.arrow")) == indexes

        write_shard(tmp_path, seed=100)
        with pytest.raises(ShardError, match="changed"):
            dataset[0]
