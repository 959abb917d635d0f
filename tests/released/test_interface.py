"""Every released name, parameter, option and flag is still there. Additions are allowed."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from tests.released import interface
from tests.released.site import RELEASES, record

# The changelog has an upgrade step for each.
CHANGED_DEFAULTS = ("mmap", "on_unknown_field")


def unchanged(defaults):
    return {name: d for name, d in defaults.items() if name not in CHANGED_DEFAULTS}.items()


@pytest.fixture(params=RELEASES)
def released(request):
    return record(request.param)


def test_names_keep_their_signatures_and_bases(released):
    today = interface.names()
    assert len(released["names"]) >= 14
    for name, then in released["names"].items():
        now = today[name]
        # The manual has always passed options by keyword.
        positional = [each for each in then["positional"] if name != "WebDatasetConfig"]
        assert now["positional"][: len(positional)] == positional, name
        assert now["defaults"].keys() >= then["defaults"].keys(), name
        assert now["defaults"].items() >= unchanged(then["defaults"]), name
        added = now["defaults"].keys() - then["defaults"].keys()
        assert not [each for each in added if now["defaults"][each] == "required"], name
        assert set(now["bases"]) >= set(then["bases"]), name


def test_options_keep_their_defaults(released):
    assert released["options"]["remainder"] == "'pad'"
    assert interface.options().items() >= unchanged(released["options"])


def test_commands_keep_their_flags_and_choices(released):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    today = interface.flags(EntryPoint("", project["scripts"]["webdataset-builder"], "").load())
    assert released["flags"]["convert"]["--to"] == ["tar", "parquet"]
    for command, flags in released["flags"].items():
        for flag, choices in flags.items():
            assert set(today[command][flag]) >= set(choices), (command, flag)
