"""Registering the magic, its completer and its hooks with a shell, and running one line."""

from __future__ import annotations

import dis
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

from .._display.progress_bars import progress_bars
from .._namespace import undo
from .._namespace.variables import provide_library
from ..core._remedies import message_of
from ..storage._open.store_use import leave_attempts
from ..storage._runs.background import take_failures
from .call import Call, say
from .completion import CompleterPatch
from .evaluate import Scope
from .grammar import magics, parse
from .shell import Shell
from .short_errors import (
    in_magic_words,
    noting_what_is_left,
    release,
    short_message,
    without_traceback,
)
from .verbs import change, ls_help, read, save
from .verbs.watch import Watcher

_ATTRIBUTE = "_pytree_nb_extension"
_DISPATCHERS = ("run_line_magic", "run_cell_magic")


class _Extension:
    """What the extension keeps for one shell."""

    def __init__(self, shell: Shell) -> None:
        self.shell, self.watcher = shell, Watcher()
        self.completer_patch = CompleterPatch(shell)
        # These do more than their declarations say, such as recording a step for undo.
        self.verbs: dict[str, Callable[[Call], object]] = {
            "browse": read.browse,
            "plan": read.plan,
            "verify": read.verify,
            "tag": read.tag,
            "untag": read.tag,
            "map": change.map_,
            "remap": change.remap,
            "select": change.select,
            "restore": change.restore,
            "save": save.save,
            "undo": change.undo,
            "ls": ls_help.ls,
            "help": ls_help.help_,
            "watch": self.watcher.watch,
            "unwatch": self.watcher.unwatch,
        }

    def run(self, line: str, body: str | None) -> object:
        # IPython keeps the last error's frames. This one holds no values, and the error is
        # raised outside the handler so that it does not refer to the original one.
        failure: BaseException
        try:
            return self._run(line, body)
        except KeyboardInterrupt as error:
            release(error)
            failure = without_traceback(error)
        except Exception as error:
            message = short_message(error)
            release(error)
            if message is None:
                raise
            failure = UsageError(message)
        raise failure

    def _run(self, line: str, body: str | None) -> object:
        frame, names = _calling_frame(), self.shell.user_ns
        if frame is not None and frame.f_globals is self.shell.user_global_ns:
            # One dict, since a lambda sees globals only. At the top level it is the live one.
            local = frame.f_locals
            names = names if local is frame.f_globals else {**frame.f_globals, **local}
        command = parse(line, body, names)
        scope = Scope(names, magics() if command.implied else ())
        call = Call(command, scope, self.shell, _uses_result(frame))
        call.target  # noqa: B018 - a bad name must fail before the work, not after it
        with noting_what_is_left(call), _short_warnings(), progress_bars(sys.stdout):
            result = self.verbs.get(command.name, read.as_declared)(call)
        return result if call.wanted else None

    def before_cell(self, info: object = None) -> None:
        self.watcher.in_cell = True

    def after_cell(self, result: object = None) -> None:
        self.watcher.in_cell = False
        if self.watcher:
            with _short_warnings(), progress_bars(sys.stdout):
                self.watcher.save_changes()
        for line in save.background_deletions():
            say(line)
        for failure in take_failures():
            print(f"pytree: {short_message(failure)}", file=sys.stderr)
            self.watcher.doubt_background_saves()


@contextmanager
def _short_warnings() -> Iterator[None]:
    """Warnings show once for each use of the magic, without a line of the library's source."""
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    finally:
        spelled = ((in_magic_words(message_of(x.message)), x.category) for x in caught)
        for text, category in dict.fromkeys(spelled):
            warnings.showwarning(category(text), category, "%pytree", 1)


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext pytree_nb`."""
    unload_ipython_extension(shell)
    extension = _Extension(shell)
    provide_library(shell.user_ns)  # messages show lines of Python that start with it

    @no_var_expand  # type: ignore[untyped-decorator]
    def pytree(line: str, cell: str | None = None) -> object:
        """See, change, compare, save and restore model state. `%pytree help` lists the verbs."""
        return extension.run(line, cell)

    shell.register_magic_function(pytree, "line_cell", "pytree")
    extension.completer_patch.install()
    shell.events.register("pre_run_cell", extension.before_cell)
    shell.events.register("post_run_cell", extension.after_cell)
    setattr(shell, _ATTRIBUTE, extension)


def unload_ipython_extension(shell: Any) -> None:
    """Called by `%unload_ext` and `%reload_ext`. Watches end, and undo forgets its steps."""
    extension = vars(shell).pop(_ATTRIBUTE, None)
    if extension is None:
        return
    shell.events.unregister("post_run_cell", extension.after_cell)
    shell.events.unregister("pre_run_cell", extension.before_cell)
    extension.completer_patch.remove()
    for table in shell.magics_manager.magics.values():
        table.pop("pytree", None)
    vars(shell.magics_manager.user_magics).pop("pytree", None)
    extension.watcher.stop([])
    undo.forget()
    leave_attempts()


def _calling_frame(frame: FrameType | None = None) -> FrameType | None:
    """The frame of the line that invoked the nearest magic at or above `frame`."""
    frame = frame or sys._getframe()
    while frame is not None and frame.f_code.co_name not in _DISPATCHERS:
        frame = frame.f_back
    while frame is not None and frame.f_code.co_name in _DISPATCHERS:
        frame = frame.f_back
    return frame


def _uses_result(frame: FrameType | None) -> bool:
    """Whether the result is assigned or passed on, rather than dropped or put in `Out[]`.

    IPython turns both `%pytree ...` and `x = %pytree ...` into the same call, so only the
    instruction that follows the call tells them apart.
    """
    while frame is not None and frame.f_code.co_filename == "<timed eval>":
        frame = _calling_frame(frame)  # %time hands the result on to its own caller
    if frame is None:
        return True
    after = next(x for x in dis.get_instructions(frame.f_code) if x.offset > frame.f_lasti)
    return after.opname not in ("POP_TOP", "PRINT_EXPR") and after.argrepr != "INTRINSIC_PRINT"
