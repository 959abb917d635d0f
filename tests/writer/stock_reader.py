"""Loads folders with the builder that ships in `datasets`, in a process that never imports ours."""

import pickle
import sys

import datasets

datasets.config.USE_PARQUET_EXPORT = False


def read(folder, streaming):
    try:
        splits = datasets.load_dataset(folder, streaming=streaming, cache_dir=f"{folder}-cache")
        return {name: list(split) for name, split in splits.items()}
    except Exception as error:
        return f"{error!r} from {error.__cause__!r}"


if __name__ == "__main__":
    results = [[read(folder, streaming) for streaming in (False, True)] for folder in sys.argv[1:]]
    assert "webdataset_builder" not in sys.modules
    sys.stdout.buffer.write(pickle.dumps(results))
