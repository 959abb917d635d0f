"""Runs a command, and turns its result or its error into output and an exit status."""

import io
import json
import logging
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module

from .._errors import WebDatasetError, logger
from .arguments import parser
from .terminal import Result, complain, in_flags, printable

CLEAN, PROBLEMS, WRONG_CALL, INTERRUPTED = 0, 1, 2, 130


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
