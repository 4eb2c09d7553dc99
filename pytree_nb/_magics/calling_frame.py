"""What the line that called a magic does with its result."""

from __future__ import annotations

import dis
import sys
from types import FrameType

_DISPATCHERS = ("run_line_magic", "run_cell_magic")


def calling_frame(frame: FrameType | None = None) -> FrameType | None:
    """The frame of the line that invoked the nearest magic at or above `frame`."""
    frame = frame or sys._getframe()
    while frame is not None and frame.f_code.co_name not in _DISPATCHERS:
        frame = frame.f_back
    while frame is not None and frame.f_code.co_name in _DISPATCHERS:
        frame = frame.f_back
    return frame


def uses_result(frame: FrameType | None) -> bool:
    """Whether the result is assigned or passed on, rather than dropped or put in `Out[]`.

    IPython turns both `%pytree ...` and `x = %pytree ...` into the same call, so only the
    instruction that follows the call tells them apart.
    """
    while frame is not None and frame.f_code.co_filename == "<timed eval>":
        frame = calling_frame(frame)  # %time hands the result on to its own caller
    if frame is None:
        return True
    after = next(x for x in dis.get_instructions(frame.f_code) if x.offset > frame.f_lasti)
    return after.opname not in ("POP_TOP", "PRINT_EXPR") and after.argrepr != "INTRINSIC_PRINT"
