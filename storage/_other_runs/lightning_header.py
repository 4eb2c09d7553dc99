"""What one of Lightning's checkpoints records of its step, its scores and its callbacks."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...core._arrays.lazy import is_lazy
from ...core._tree.branch import Branch
from .._errors import CheckpointError


class NotLightningError(CheckpointError):
    """A sound file of another tool, which is no step of the run."""


class Callback(NamedTuple):
    """A ModelCheckpoint that has a metric, with the best file and score that it had seen."""

    metric: str
    mode: str
    best: str
    score: float | None


class Header(NamedTuple):
    """The step, metrics and callbacks that one file records. They are cached as JSON.

    Attributes:
        logged: Whether the loggers' steps match `step`. With several optimizers they do not.
    """

    step: int
    metrics: dict[str, float]
    logged: bool
    callbacks: list[Callback]


def ends_in(path: str, key: str) -> bool:
    """Whether a path that Lightning recorded is that of the checkpoint with this key."""
    return f"/{path}".replace("\\", "/").rstrip("/").endswith(f"/{key}")


def _entries(node: object) -> dict[str, object]:
    """The entries of a dict in an opened tree, by the text of their keys."""
    if type(node) is not Branch:
        return {}
    return {
        str(getattr(key, "key", key)): x for key, x in zip(node.keys, node.children, strict=True)
    }


def _score(leaf: object) -> float | None:
    return float(leaf) if is_lazy(leaf) and leaf.shape == () else None


def header_in(tree: object, name: str, is_sharded: bool) -> Header:
    top = _entries(tree)
    step, epoch = top.get("global_step"), top.get("epoch")
    if type(step) is not int or step < 0 or not (is_sharded or "state_dict" in top):
        raise NotLightningError("it lacks the global_step and state_dict that Lightning writes.")
    metrics: dict[str, float] = {"epoch": epoch} if type(epoch) is int else {}
    callbacks = []
    for key, node in _entries(top.get("callbacks")).items():
        state = _entries(node)
        metric, best = state.get("monitor"), state.get("best_model_path")
        if isinstance(metric, str) and isinstance(best, str) and best:
            mode = re.search(r"'mode': '(min|max)'", key)
            top_score = _score(state.get("best_model_score"))
            callbacks.append(Callback(metric, mode[1] if mode else "", best, top_score))
            # Its `current_score` is that of the last file that it kept, which may be an older one.
            for path, score in _entries(state.get("best_k_models")).items():
                if ends_in(path, name) and (own := _score(score)) is not None:
                    metrics[metric] = own
    loop = _entries(_entries(top.get("loops")).get("fit_loop"))
    batches = _entries(loop.get("epoch_loop.state_dict")).get("_batches_that_stepped")
    return Header(step, metrics, type(batches) is int and 0 <= step - batches <= 1, callbacks)
