"""The `fusewright` command. Whatever goes wrong ends in one line, and an exit status that tells its kind."""

from __future__ import annotations

import argparse
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from fusewright import __version__
from fusewright.cli import optimize
from fusewright.cli.text import printable
from fusewright.errors import Error, MismatchError

FAILED, MISUSED, MISMATCH, INTERRUPTED = 1, 2, 3, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"error: {printable(message)} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="fusewright", description="An optimizing tensor compiler.")
    parser.add_argument("--version", action="version", version=f"fusewright {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    optimize.add_to(commands)
    given = parser.parse_args(arguments)
    logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)  # we report what it warns of
    gc.set_threshold(100_000)  # or it keeps revisiting the nodes of a large graph
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
    try:
        given.run(given)
        sys.stdout.flush()
        return 0
    except KeyboardInterrupt:
        message, status = "interrupted", INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except Error as error:
        message, status = str(error), MISMATCH if isinstance(error, MismatchError) else FAILED
    except OSError as error:
        message, status = f"{error.strerror or error}: {error.filename or 'in the folder for temporary files'}", FAILED
    except MemoryError:
        message, status = "out of memory", FAILED
    except Exception as error:
        if os.environ.get("FUSEWRIGHT_DEBUG"):
            raise
        message, status = f"a fault in fusewright: {error!r} (FUSEWRIGHT_DEBUG=verify shows where)", FAILED
    finally:
        signal.signal(signal.SIGTERM, handler)
    print(f"error: {printable(message)}", file=sys.stderr)
    if given.json:
        print(json.dumps({"error": message}))
    return status
