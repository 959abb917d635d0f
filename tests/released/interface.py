"""Describes the public interface of whichever `webdataset_builder` is imported."""

import dataclasses
import inspect
import re
from contextlib import redirect_stdout, suppress
from io import StringIO

import datasets

import webdataset_builder

COMMANDS = ("inspect", "verify", "index", "convert")


def names():
    public = {name: getattr(webdataset_builder, name) for name in webdataset_builder.__all__}
    public["ray.read_webdataset"] = webdataset_builder.ray.read_webdataset
    return {name: _described(value) for name, value in public.items()}


def _described(value):
    bases = value.__mro__ if inspect.isclass(value) else ()
    named = dict(inspect.signature(value).parameters)
    if bases and "arguments" in named:  # A feature passes these on to the class of `datasets`.
        named = {**inspect.signature(getattr(datasets, value.__name__)).parameters, **named}
    parameters = [p for p in named.values() if p.name[0] != "_"]
    return {
        "positional": [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD],
        "defaults": {p.name: _default(p) for p in parameters},
        "bases": [base.__name__ for base in bases if _is_public(base)],
    }


def _default(parameter):
    if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
        return "any number"
    return "required" if parameter.default is parameter.empty else repr(parameter.default)


def _is_public(cls):
    is_ours = cls.__module__.startswith("webdataset_builder")
    return not is_ours or cls.__name__ in webdataset_builder.__all__


def options():
    config = webdataset_builder.WebDatasetConfig()
    names = [field.name for field in dataclasses.fields(config) if field.name[0] != "_"]
    return {name: repr(getattr(config, name)) for name in names}


def flags(main):
    """By command, each flag in `--help` with its choices."""
    found = {}
    for command in COMMANDS:
        with redirect_stdout(StringIO()) as text, suppress(SystemExit):
            main([command, "--help"])
        heads = re.findall(r"^  (-\S.*?)(?:  |$)", text.getvalue(), re.MULTILINE)
        found[command] = {
            flag: re.findall(r"[{,](\w+)(?=[,}])", head)
            for head in heads
            for flag in re.findall(r"(?<!\S)--?[\w-]+", head)
        }
    return found
