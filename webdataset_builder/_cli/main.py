"""Parses the command line, runs the command, and turns its result into output and an exit status.

It imports nothing heavy, so that `--help` comes at once.
"""

import argparse
import ast
import io
import json
import logging
import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.metadata import version
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeAlias

from .._errors import WebDatasetError, logger
from .._options import CHOICES, OPTION_NAMES, parse_size

CLEAN, PROBLEMS, WRONG_CALL, INTERRUPTED = 0, 1, 2, 130


class Result(NamedTuple):
    facts: dict[str, Any]
    """For `--json`."""
    lines: list[str]
    is_clean: bool = True


class _Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        result = _run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except (ValueError, OSError, ImportError) as error:
        message = in_flags(str(error), arguments)
        complain(f"error: {message}")
        if arguments.json:
            _print(json.dumps({"error": message}))
        return WRONG_CALL if _is_callers_mistake(error) else PROBLEMS
    _print(json.dumps(result.facts) if arguments.json else "\n".join(map(printable, result.lines)))
    return CLEAN if result.is_clean else PROBLEMS


def _run(arguments: Namespace) -> Result:
    command = import_module(f".{arguments.command}", __package__)
    warned = []

    def show(message: object, *_: object, **__: object) -> None:
        warned.append(in_flags(str(message), arguments))
        complain(f"warning: {warned[-1]}")

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = show
        logger.addHandler(handler := _Complaints())
        stack.callback(logger.removeHandler, handler)
        result: Result = command.run(arguments)
    return result._replace(facts={**result.facts, "warnings": warned})


def _is_callers_mistake(error: Exception) -> bool:
    if isinstance(error, OSError):  # As opposed to a full disk, or a host that is down.
        paths = FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError
        return isinstance(error, (*paths, PermissionError))
    return not isinstance(error, WebDatasetError)


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


# The grammar

Condition: TypeAlias = tuple[str, str, Any]
Choices: TypeAlias = list[list[Condition]]
"""A sample passes if it meets all the conditions of any one list."""

_VALUE = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w.+/-]+"""
_LIST = rf"[\[(]\s*(?:(?:{_VALUE})\s*(?:,\s*(?:{_VALUE})\s*)*(?:,\s*)?)?[\])]"
_CONDITION = re.compile(
    rf"\s*(?P<name>[^\s=!<>()'\"]+)"
    rf"(?:\s*(?P<comparison>[=!<>]=|[=<>])\s*(?P<value>{_VALUE})"
    rf"|\s+(?P<in>in|not in)\s*(?P<list>{_LIST}))"
    r"(?:\s+(?P<link>and|or)\s|\s*\Z)"
)
_WORDS = {"True": True, "False": False, "None": None}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def parser() -> argparse.ArgumentParser:
    main = _Parser(
        prog="webdataset-builder",
        description="Look into, check, index and convert WebDataset shards.",
        epilog="Exit status: 0 when all is well, 1 for problems in the data, 2 for a wrong call.",
    )
    release = f"%(prog)s {version('webdataset-builder')}"
    main.add_argument("--version", action="version", version=release)
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, decodes: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        added.add_argument("shards", nargs="+", help="a folder or Hub id; paths, patterns or URLs")
        added.add_argument("--json", action="store_true", help="print the result as JSON")
        _add_reader_options(added, decodes)
        return added

    inspect = command("inspect", "show the splits and fields, and the call that loads them")
    inspect.add_argument("--preview", type=Path, metavar="PNG", help="draw a contact sheet")
    inspect.add_argument(
        "--card", action="store_true", help="read everything, and print a dataset card"
    )
    inspect.add_argument(
        "--infer-samples", type=_count_or_all, metavar="N|all", help="samples to take types from"
    )

    verify = command("verify", "read everything and list every problem")
    verify.add_argument("--decode", action="store_true", help="also decode images, sound and video")

    index = command("index", "write x.idx for each x.tar", decodes=False)
    index.add_argument(
        "-o", "--output", type=Path, metavar="FOLDER", help="instead of beside each shard"
    )

    convert = command("convert", "turn shards, tables or any folder into clean shards")
    convert.add_argument(
        "-o", "--output", required=True, metavar="FOLDER", help="a new or empty folder"
    )
    convert.add_argument("--to", choices=("tar", "parquet"), default="tar", help="default: tar")
    convert.add_argument(
        "--shard-size", type=_size, default="500MB", metavar="SIZE", help="default: 500MB"
    )
    # This is not the reader's option of the same name, which orders a stream.
    convert.add_argument(
        "--shuffle", dest="shuffles", action="store_true", help="write each split in a random order"
    )
    convert.add_argument(
        "--on-error", choices=CHOICES["on_error"], help="skip: leave out, and list, what is damaged"
    )
    convert.add_argument(
        "--unclosed",
        action="store_true",
        help="take a tar with no end marker for unclosed, not cut, and keep its last sample",
    )
    return main


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in OPTION_NAMES}
    given["decoders"] = given["decoders"] and dict(given["decoders"])
    given["filters"] = given["filters"] and all_of(given["filters"])
    return {name: value for name, value in given.items() if value is not None}


def _add_reader_options(command: argparse.ArgumentParser, decodes: bool) -> None:
    add = command.add_argument_group("reading, as in load_dataset").add_argument
    add("--key-rule", choices=CHOICES["key_rule"], help="default: first_dot")
    add("--storage-options", type=_object, default={}, metavar="JSON", help="for fsspec")
    add("--shard-cache", metavar="FOLDER", help="keeps remote shards as they are read")
    add("--shard-cache-size", type=_size, metavar="SIZE", help="its limit; default: none")
    add("--num-threads", type=int, metavar="N", help="default: the cores, up to 8")
    if not decodes:
        return
    add("--columns", type=_columns, metavar="A,B", help="such as txt,json or 'image=jpg;png,cls'")
    add("--missing", choices=CHOICES["missing"], help="for a sample that lacks a column")
    add(
        "--filter",
        dest="filters",
        type=parse_filter,
        action="append",
        metavar="TEXT",
        help="keep samples such as 'json.score > 0.3'; may be repeated, and all must hold",
    )
    add("--join", metavar="PATTERN", help="side files: one for each shard, or one for all")
    add("--join-on", metavar="COLUMN", help="their column of keys; default: __key__, else key")
    add(
        "--decoder",
        dest="decoders",
        type=_pair,
        action="append",
        metavar="FIELD=AS",
        help="a known suffix, a NumPy dtype or 'bytes'; may be repeated",
    )
    add(
        "--ignore-case",
        dest="case_sensitive",
        action="store_const",
        const=False,
        help="lower-case field names",
    )
    add("--index-files", metavar="PATTERN", help="one index per shard; default: beside them")
    add("--max-member-size", type=_size, metavar="SIZE", help="default: 2 GiB")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count_or_all(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not value:
        raise argparse.ArgumentTypeError(f"expected a pair such as cap=txt, not {text!r}")
    return name, value


def _columns(text: str) -> list[str] | dict[str, str]:
    entries = text.split(",")
    if "=" not in text:
        return entries
    return dict(_pair(entry) if "=" in entry else (entry, entry) for entry in entries)


def _object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError):
        # The text may hold a secret, so it is not repeated.
        raise argparse.ArgumentTypeError('expected a JSON object such as {"anon": true}') from None


def parse_filter(text: str) -> Choices:
    """Nothing in the text is ever evaluated. `and` binds tighter than `or`."""
    choices: Choices = [[]]
    at = 0
    while match := _CONDITION.match(text, at):
        if match["comparison"]:
            choices[-1].append((match["name"], match["comparison"], _value(match["value"])))
        else:
            values = list(map(_value, re.findall(_VALUE, match["list"])))
            choices[-1].append((match["name"], match["in"], values))
        if not match["link"]:
            return choices
        choices += [[]] if match["link"] == "or" else []
        at = match.end()
    raise argparse.ArgumentTypeError(
        "expected conditions such as 'json.score > 0.3' or 'cls in [1, 2]', joined by 'and' or "
        f"'or', not {text[at:]!r}"
    )


def all_of(filters: list[Choices]) -> Choices | list[Condition]:
    choices = [list(chain(*lists)) for lists in product(*filters)]
    return choices[0] if len(choices) == 1 else choices


def _value(text: str) -> Any:
    """A bare word that is no JSON, such as `en` or `000012`, is a string."""
    if text[0] in "'\"":
        try:
            return ast.literal_eval(text)
        except SyntaxError:
            raise argparse.ArgumentTypeError(f"{text} is not a valid string") from None
    with suppress(ValueError):
        return json.loads(re.sub(r"\A(-?)\.(?=\d)", r"\g<1>0.", text))
    return _WORDS.get(text, text)


# What is printed. Names come from strangers' files, so nothing reaches the terminal unescaped.


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def complain(message: object) -> None:
    print(printable(str(message)), file=sys.stderr)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def size_text(size: float) -> str:
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_flags(message: str, arguments: Namespace) -> str:
    """Remedies name the options of `load_dataset`. Those that this command has are flags."""
    message = re.sub(r"decoders=\{'([^']+)': '(\w+)'\}", r"--decoder \1=\2", message)
    return re.sub(
        r"\b(on_error|key_rule|missing)='(\w+)'",
        lambda m: f"--{m[1].replace('_', '-')} {m[2]}" if m[1] in arguments else m[0],
        message,
    )


def problem_lines(problems: Iterable[WebDatasetError], arguments: Namespace) -> list[str]:
    return [in_flags(str(problem), arguments) for problem in problems]


def problem_facts(
    problems: Iterable[WebDatasetError], arguments: Namespace
) -> list[dict[str, Any]]:
    names = "shard", "key", "member", "offset", "cause"
    return [
        {name: getattr(problem, name) for name in names}
        | {"remedy": in_flags(problem.remedy, arguments)}
        for problem in problems
    ]
