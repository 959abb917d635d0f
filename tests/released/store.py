"""Runs under the released package, and records what it stores: `store.py FOLDER PORT`."""

import pickle
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import datasets
import fsspec

import webdataset_builder
from tests.released import interface, programs


def main(site):
    release = site.folder / "release"
    assert Path(webdataset_builder.__file__).is_relative_to(release)
    datasets.config.USE_PARQUET_EXPORT = False
    datasets.config.TORCHCODEC_AVAILABLE = (
        False  # The samples are the same, and its import is slow.
    )
    # The installed entry points are today's, and may name modules that the release lacks.
    project = tomllib.loads((release / "pyproject.toml").read_text())["project"]
    file_system = _loaded(project["entry-points"]["fsspec.specs"]["wdsref"])
    fsspec.register_implementation("wdsref", file_system, clobber=True)
    command = _loaded(project["scripts"]["webdataset-builder"])
    assert command(["index", str(site.shards / "indexed")]) == 0
    record = {
        "names": interface.names(),
        "options": interface.options(),
        "flags": interface.flags(command),
        "caches": {case: _cache(site, *case) for case in programs.CACHE_CASES},
        "exports": {name: _export(site, name) for name in programs.EXPORTED},
        "indexes": {remote: _indexes(site, remote) for remote in (False, True)},
        "streams": {name: _stream(site, stream) for name, stream in programs.STREAMS.items()},
    }
    (site.folder / "record.pickle").write_bytes(pickle.dumps(record))


def _loaded(entry_point):
    return EntryPoint("", entry_point, "").load()


def _cache(site, name, remote):
    dataset = programs.CACHES[name](site, remote)
    return {"contents": programs.contents(dataset), "files": programs.cache_files(dataset)}


def _export(site, name):
    dataset = programs.CACHES[name](site, False)
    dataset.save_to_disk(site.folder / f"{name}-saved")
    dataset.to_parquet(site.folder / f"{name}.parquet")
    return programs.contents(dataset)


def _indexes(site, remote):
    rows = [programs.digest(row) for row in programs.indexed(site, remote)]
    return {"rows": rows, "files": programs.index_files(site, remote)}


def _stream(site, stream):
    opened, rows, states = stream.open(site), [], {}
    for row in stream.rows(opened):
        rows.append(row)
        if len(rows) in programs.STOPS:
            states[len(rows)] = pickle.dumps(opened.state_dict())
    return {"rows": rows, "states": dict(list(states.items())[-3:])}


if __name__ == "__main__":
    main(programs.Site(Path(sys.argv[1]), int(sys.argv[2])))
