"""Runs a command, and turns its result or its error into output and an exit status."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from .._errors import MissingShardError, WebDatasetError, logger
from .arguments import in_flags, options_from, parser
from .terminal import Result, complain, printable

CLEAN, PROBLEMS, WRONG_CALL, INTERRUPTED = 0, 1, 2, 130


class _Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    handler = _Complaints()
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            from .._reader.opening import open_shards

            options, storage_options = options_from(arguments), arguments.storage_options
            reader, shards = open_shards(arguments.shards, options, None, storage_options)
            command = import_module(f".{arguments.command}", __package__)
            result: Result = command.run(arguments, reader, shards)
        print(json.dumps(result.facts) if arguments.json else _text(result.lines), flush=True)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLEAN if result.is_clean else PROBLEMS
    except (ValueError, OSError, ImportError) as error:
        message = in_flags(str(error), arguments)
        complain(f"error: {message}")
        if arguments.json:
            print(json.dumps({"error": message}))
        is_data = isinstance(error, WebDatasetError) and not isinstance(error, MissingShardError)
        return PROBLEMS if is_data else WRONG_CALL
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        logger.removeHandler(handler)
    return CLEAN if result.is_clean else PROBLEMS


def _text(lines: list[str]) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return "\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding)
