"""The exceptions that fusewright raises of its own. What NumPy rejects keeps NumPy's exception type."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.support.text import printable


class _Printable(Exception):
    """An error or a warning whose message is safe to show on a terminal, whatever names are in it."""

    def __str__(self) -> str:
        return printable(super().__str__())


class SourceLine(NamedTuple):
    """A place in the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line}")


class Error(_Printable):
    """The base of fusewright's own errors."""


class UnsupportedError(Error):
    """Valid code that cannot be compiled."""

    def __init__(self, reason: str, where: SourceLine | None = None) -> None:
        super().__init__(reason, where)
        self.reason, self.where = reason, where

    def __str__(self) -> str:
        return printable(f"{self.where}: {self.reason}" if self.where else self.reason)


class FallbackWarning(_Printable, UserWarning):
    """Part of a jitted function ran in plain NumPy. The result is right, but no faster."""


class RetraceWarning(_Printable, UserWarning):
    """A jitted function is traced on most of its calls. Its results are right, but each call pays for the tracing."""


class DefinitionError(Error):
    """An op or a rule that is declared wrongly."""


class LayoutError(Error, ValueError):
    """A layout that cannot be understood, or that does not fit an array or another layout."""


class VerificationError(Error):
    """A graph that breaks the rules of the IR: a fault in a pass or in a rule."""


class Inaccurate(Exception):
    """A speculation failed, so the run has to be repeated without any."""


class WrongAssumption(Exception):
    """What a model's code took for granted of its data is not so. The run has to be repeated with general code."""


class DeviceError(Error):
    """A GPU that cannot be used, or arrays that are not all on the same device."""

    def __str__(self) -> str:
        """It may quote a compiler's log, whose lines stay apart."""
        return "\n".join(map(printable, Exception.__str__(self).split("\n")))


class SettingError(Error):
    """An environment variable whose value cannot be understood."""


class ModelError(Error):
    """A model that cannot be read, or an option that does not fit it."""


class InputError(Error, ValueError):
    """What was fed to a model does not fit it."""


class MismatchError(Error):
    """An optimized model that gave other answers than the original."""


class NotCheckedWarning(_Printable, UserWarning):
    """The original model could not be run, or a branch was not reached, so the optimized one is not wholly checked."""


def not_current(device: int, current: int | None) -> DeviceError:
    return DeviceError(
        f"the arrays are on GPU {device}, but GPU {current} is current: call inside `with array.device:`"
    )
