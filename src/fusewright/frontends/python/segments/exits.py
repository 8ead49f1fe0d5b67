"""What a segment hands back to the residual function: the number of an `Exit`, and then the values of its variables."""

from __future__ import annotations

from fusewright.support.records import immutable

RESULT = "_fw_result"
"""Among an exit's variables: what the function returns."""
RAISED = "_fw_raised"
"""Among those that a nest hands back: the error to raise once they are assigned."""
GLOBALS = "_fw_module"
"""Among a frame's variables: its globals."""
NOT_RUN = (-1,)


class GiveUp(Exception):
    """NumPy may have an error or a warning to give. Nothing has been changed, so Python can run the steps instead."""


@immutable
class Exit:
    """One way in which a segment can end. One that declines ends where it began."""

    end: int
    """The first step that it has not done."""
    resume: int
    """The first step at which another segment may begin."""
    names: tuple[str, ...] = ()
    dead: tuple[str, ...] = ()
    """The variables that it assigns, and that nothing reads again."""
    returns: bool = False
    is_error: bool = False
    """Python is about to raise, so this says nothing of what other calls will find."""
