"""The `fusewright` command. Whatever goes wrong ends in one line, and an exit status that tells its kind.

Each subcommand is a module with an `add_to`, and imports the compiler only when it runs, so that --help is quick. They
share `text`, which parses and prints, and `feeds`, which finds a model's inputs. `onnxsim` has that tool's flags.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from typing import NoReturn

from fusewright import __version__
from fusewright.cli import bench, cache, explain, optimize, run
from fusewright.errors import Error, MismatchError
from fusewright.support.text import printable

FAILED, MISUSED, MISMATCH, INTERRUPTED = 1, 2, 3, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"error: {printable(message)} (see {self.prog} --help)\n")


def _parsed(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="fusewright", description="An optimizing tensor compiler.")
    parser.add_argument("--version", action="version", version=f"fusewright {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in optimize, run, bench, explain, cache:
        command.add_to(commands)
    # Only a command's own parser can take `IN --no-check OUT`, and that way of parsing would lose a `--`.
    if arguments and arguments[0] in commands.choices and "--" not in arguments:
        return commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parsed(sys.argv[1:] if arguments is None else arguments)
    gc.set_threshold(100_000)  # or it keeps revisiting the nodes of a large graph
    signals: list[int] = []

    def interrupt(number: int, frame: object) -> NoReturn:
        signals.append(number)
        raise KeyboardInterrupt

    handlers = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        given.run(given, lambda: interrupt(0, None) if signals else None)
        message, status = "", 0
    except BrokenPipeError:
        message, status = "", 0
    except (Exception, KeyboardInterrupt) as error:
        # An extension module turns an interruption into an error of its own.
        message, status = ("interrupted", INTERRUPTED) if signals else _described(error)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if status:
        print(f"error: {printable(message)}", file=sys.stderr)
    try:
        print(json.dumps({"error": message}) + "\n" if status and given.json else "", end="", flush=True)
    except OSError:  # Python would try again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status


def _described(error: BaseException) -> tuple[str, int]:
    if isinstance(error, Error):
        return str(error), MISMATCH if isinstance(error, MismatchError) else FAILED
    if isinstance(error, OSError):
        return f"{error.strerror or error}: {error.filename or tempfile.gettempdir()}", FAILED
    if isinstance(error, MemoryError | KeyboardInterrupt):
        return ("out of memory", FAILED) if isinstance(error, MemoryError) else ("interrupted", INTERRUPTED)
    if os.environ.get("FUSEWRIGHT_DEBUG"):
        raise error
    return f"a fault in fusewright: {error!r} (FUSEWRIGHT_DEBUG=verify shows where)", FAILED
