"""Public functions that read runs, whichever tool wrote them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from ..core._analysis.table import Table
from ..core._state.selector import Where
from ..core._url_secrets import without_secrets
from ..storage._errors import UsageError
from ..storage._run import Run
from ..storage._runs import history as _history
from ..storage._runs import log as _log
from ..storage._runs import protocol
from ..storage._runs.arguments import checked_best
from ..storage._sources import is_path, require_run


def open_run(
    source: object,
    *,
    best: tuple[str, str] | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Run:
    """A training run, to read: its steps, their metrics, and each array's history.

    Nothing is written in the run's folder.

    Args:
        source: A store. The output folder of Hugging Face's Trainer, of Lightning, of an Orbax
            manager or of PyTorch's distributed checkpoints. A pattern with `*`, a list of
            checkpoints, or a dict of them by step. A Hub repository with a revision for each step.
        best: The metric that "best" goes by, as `("loss", "min")`, in place of the run's choice.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> for step, value in [(100, 1.0), (200, np.nan)]:
    ...     np.savez(f"weights-{step}.npz", w=np.full(3, value))
    >>> run = pt.open_run("weights-*.npz")
    >>> run.steps(), run.first_nonfinite()
    ([100, 200], (200, ['w']))
    """
    if isinstance(source, Run) and best is None:
        return source
    if isinstance(source, Run):
        raise UsageError("To choose the best step anew, open the run from its path.")
    run = require_run(source, storage_options)
    run.best_asked = checked_best(best)
    return Run(run)


def history(
    runs: object, where: Where = None, *, storage_options: Mapping[str, object] | None = None
) -> Table:
    """Each array's statistics at each step of several runs. Every record has the key `run`.

    Args:
        runs: A list of runs, or a dict of them by name. Each is what `open_run` takes.
        where: A selector for the leaves.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> for name, value in [("slow", 1.0), ("fast", 3.0)]:
    ...     _ = pt.Store(name).save({"w": np.full(2, value)}, 10)
    >>> [(row["run"], row["step"], row["mean"]) for row in pt.history(["slow", "fast"])]
    [('slow', 10, 1.0), ('fast', 10, 3.0)]
    """
    return _history.histories(_named(runs, storage_options), where)


def log_of(runs: Sequence[object]) -> Table:
    """For the magic and the command. Only with several runs do the records name theirs."""
    return _log.log(require_run(runs[0])) if len(runs) == 1 else _log.logs(_named(runs, None))


def history_of(runs: Sequence[object], where: Where) -> Table:
    """As `log_of`."""
    return _history.history(require_run(runs[0]), where) if len(runs) == 1 else history(runs, where)


def _named(runs: object, storage_options: Mapping[str, object] | None) -> dict[str, protocol.Run]:
    if isinstance(runs, Mapping):
        named = [(str(name), require_run(x, storage_options)) for name, x in runs.items()]
    else:
        given = runs if isinstance(runs, list | tuple) else [runs]
        opened = [require_run(x, storage_options) for x in given]
        names = [
            without_secrets(os.fsdecode(x)) if is_path(x) else str(run)
            for x, run in zip(given, opened, strict=True)
        ]
        named = list(zip(names, opened, strict=True))
    if not named or len(dict(named)) < len(named):
        raise UsageError(
            "Give one or more runs, each with its own name. In Python, pass a dict of them."
        )
    return dict(named)
