"""The public `Run`, which reads checkpoints by step, whichever tool wrote them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from ..core._state.selector import Where
from ._look_again import look_again
from ._open.checkpoint import Checkpoint
from ._places.protocol import Options
from ._restore.match import Request
from ._restore.restore import restore
from ._runs import history as _history
from ._runs import log as _log
from ._runs.average import average
from ._runs.protocol import BaseRun, HasRun
from ._runs.refs import Ref, open_step, resolve_ref
from ._source.source import resolve

if TYPE_CHECKING:
    from ..core._analysis.table import Table


class Run(HasRun):
    """Checkpoints by step, to read. `pt.open_run` gives one, and a `pt.Store` is one.

    Methods that take a `ref` accept a step's number, "latest", "best" or a tag. A store records its
    statistics as it saves, so `log`, `history` and `first_nonfinite` read no weights. For another
    tool's run they read each step once, and cache what they find.
    """

    __module__ = "pytree_nb"

    def __init__(self, run: BaseRun, options: Options = None) -> None:
        self._run, self._options = run, options

    def __repr__(self) -> str:
        return f"<Run {self._run}: {self._run.title}>"

    @property
    def _settled(self) -> BaseRun:
        """The run, once any background save to it has ended."""
        self._run.wait()
        return self._run

    def steps(self) -> list[int]:
        """The steps, in rising order."""
        return self._settled.steps()

    def latest_step(self) -> int | None:
        """The highest step, or None if there is none."""
        return self._run.latest_step(self.steps())

    def resolve(self, ref: Ref) -> int:
        """The number of the step that `ref` means."""
        return resolve_ref(self._settled, ref)

    def _checkpoint(self, ref: Ref) -> Checkpoint:
        return open_step(self._settled, ref)

    def open(self, ref: Ref = "latest") -> Checkpoint:
        """Open one step, with lazy arrays. See `pt.open`."""
        return look_again(lambda: self._checkpoint(ref))._validated()

    def restore(self, ref: Ref = "latest", like: object = None, **restore_options: Any) -> Any:
        """Read one step's tree. The options are those of `pt.restore`."""
        if unknown := restore_options.keys() - {field.name for field in fields(Request)}:
            hint = " The step is its first argument: restore(1200)." if "step" in unknown else ""
            raise TypeError(f"{type(self).__name__}.restore() has no option {min(unknown)}=.{hint}")
        request = Request(like, **restore_options)
        return look_again(lambda: restore(self._checkpoint(ref), request))

    def tags(self) -> dict[str, int]:
        """A dict from each tag to its step."""
        return self._settled.tags()

    def log(self) -> Table:
        """A table with one record for each step that has a checkpoint, statistics or a metric."""
        return _log.log(self._settled)

    def history(self, where: Where = None) -> Table:
        """A table of each array's statistics at each step."""
        return _history.history(self._settled, where)

    def first_nonfinite(self, where: Where = None) -> tuple[int, list[str]] | None:
        """The first step that holds NaN or Inf, and the paths that do.

        Raises `CheckpointError` if a step that cannot be read leaves the answer open.
        """
        return _history.first_nonfinite(self._settled, where)

    def average(self, refs: Iterable[Ref], *, strict: bool = True) -> Any:
        """A tree of lazy arrays with the mean of some steps, to pass to `save` or `restore`.

        Floats are summed in higher precision. Integers, random keys, step counters and leaves that
        are not arrays come from the highest of the steps. The factors of a LoRA adapter are
        refused, unless `strict` is False.
        """
        mean, highest = average(self._settled, refs, strict=strict)
        return resolve(highest).derive(mean)
