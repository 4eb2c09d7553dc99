"""Public functions that read runs, whichever tool wrote them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from .._verbs.options import RENAMING
from .._verbs.verb import Verb
from ..core._analysis.table import Table
from ..core._state.selector import Where
from ..storage._errors import UsageError
from ..storage._run import Run
from ..storage._runs import history as _history
from ..storage._runs import log as _log
from ..storage._runs.arguments import checked_best
from ..storage._runs.protocol import BaseRun
from ..storage._source.source import is_path, resolve
from ..storage._sweep.table import Sweep, sweep_of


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
            manager or of PyTorch's distributed checkpoints. A folder of numbered files, or of
            TensorBoard's logs. A pattern with `*`, a list of checkpoints, or a dict of them by
            step. A Hub repository with a revision for each step.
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
    run = resolve(source, storage_options).require_run()
    run.best_asked = checked_best(best)
    return Run(run, storage_options)


@Verb(
    {"runs": "RUN..."},
    "the steps, metrics, tags and sizes of runs",
    "runs/exp",
    gives="view",
    more=("--plot",),
    without=RENAMING,
)
def log(runs: object, *, storage_options: Mapping[str, object] | None = None) -> Table:
    """The steps of one or more runs, with their metrics, sizes and tags.

    Each step that has a checkpoint, a record or a metric gets a row, which has the key `run`.

    Args:
        runs: A run, a list of runs, or a dict of them by name. Each is what `open_run` takes.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> _ = pt.save({"w": np.ones(2)}, "runs/logged", step=10, metrics={"loss": 0.3})
    >>> [(row["step"], row["loss"]) for row in pt.log("runs/logged")]
    [(10, 0.3)]
    """
    return _log.logs(_runs_by_name(runs, storage_options))


@Verb(
    {"runs": "RUN..."},
    "each array's statistics at each step",
    "runs/exp --where grads/*bias",
    gives="view",
    without=RENAMING,
)
def history(
    runs: object, where: Where = None, *, storage_options: Mapping[str, object] | None = None
) -> Table:
    """Each array's statistics at each step of one or more runs. Every record has the key `run`.

    Args:
        runs: A run, a list of runs, or a dict of them by name. Each is what `open_run` takes.
        where: A selector for the leaves.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> for name, value in [("slow", 1.0), ("fast", 3.0)]:
    ...     _ = pt.Store(name).save({"w": np.full(2, value)}, 10)
    >>> [(row["run"], row["step"], row["mean"]) for row in pt.history(["slow", "fast"])]
    [('slow', 10, 1.0), ('fast', 10, 3.0)]
    """
    return _history.histories(_runs_by_name(runs, storage_options), where)


@Verb(
    {"folder": "RUNS..."},
    "the runs below a folder: their size, health, metrics and settings",
    "runs --best loss=min",
    gives="view",
    more=("--plot", "--distances"),
    without=RENAMING,
)
def runs(
    folder: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    best: tuple[str, str] | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Sweep:
    """A row for each run below a folder, of any tool. No weights are read.

    A row has `run`, `steps`, `last_step`, `disk_bytes`, `health`, `best_step`, the best and the
    latest metrics, and the settings in which the runs differ. `.plot()` draws their curves,
    and `.distances()` compares their weights.

    Args:
        folder: On a disk or in a bucket. A pattern such as "runs/lr*", or a list, names several.
        best: Rank the runs by a metric, as `("loss", "min")`. The name may be a pattern, such as
            `"*val*loss"`, where the runs call it differently.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> for lr, loss in [(0.1, 0.5), (0.01, 0.2)]:
    ...     options = {"metrics": {"loss": loss}, "metadata": {"lr": lr}}
    ...     _ = pt.save({"w": np.ones(2)}, f"sweep/lr{lr}", step=10, **options)
    >>> [(row["lr"], row["best_loss"]) for row in pt.runs("sweep", best=("loss", "min"))]
    [(0.01, 0.2), (0.1, 0.5)]
    """
    given: Sequence[object] = folder if isinstance(folder, list | tuple) and folder else [folder]
    paths = [os.fsdecode(x) for x in given if is_path(x)]
    if wrong := [type(x).__name__ for x in given if not is_path(x)]:
        raise UsageError(f"Expected the path of a folder of runs; got a {wrong[0]}.")
    return sweep_of(paths, storage_options, checked_best(best))


def _runs_by_name(runs: object, storage_options: Mapping[str, object] | None) -> dict[str, BaseRun]:
    given = [*runs.values()] if isinstance(runs, Mapping) else runs
    sources = [
        resolve(x, storage_options) for x in (given if isinstance(given, list | tuple) else [given])
    ]
    opened = [source.require_run() for source in sources]
    own = (str(run) if x.text is None else x.name for x, run in zip(sources, opened, strict=True))
    named = list(zip(map(str, runs if isinstance(runs, Mapping) else own), opened, strict=True))
    if not named or len(dict(named)) < len(named):
        raise UsageError(
            "Give one or more runs, each with its own name. In Python, pass a dict of them."
        )
    return dict(named)
