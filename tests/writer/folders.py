"""Reading back what `write` wrote."""

import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import datasets

import webdataset_builder
from tests.hf.compare import described, listed


def load(folder, **options):
    webdataset_builder.register()
    return datasets.load_dataset(str(folder), **{"split": "train", **options})


def load_with_stock(folders):
    """For each folder, the rows by split: from a cache, and from a stream."""
    command = [sys.executable, Path(__file__).with_name("stock_reader.py"), *folders]
    return pickle.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def members_in(folder):
    members = []
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path, "r:") as tar:
            members += [(member.name, tar.extractfile(member).read()) for member in tar]
    return members


def exactly(values):
    """Tells 1 from 1.0 and True, and takes NaN for NaN. A cache hands out arrays as lists."""
    return described(listed(list(values)))
