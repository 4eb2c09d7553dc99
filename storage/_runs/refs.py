"""Finding and opening the step that a ref means: a number, "latest", "best" or a tag."""

from __future__ import annotations

import dataclasses
import re

from ...core._remedies import Message, Remedy
from ...core._runtime.text import did_you_mean, listing
from .._errors import MissingError, ReplacedError, UsageError
from .._open.checkpoint import Checkpoint
from .arguments import whole_number
from .protocol import BaseRun
from .records import Records

Ref = int | str


def step_number(text: str) -> int | None:
    """The step that `text` spells, also as `2,600` or `2_600`."""
    spelt = re.fullmatch(r"[0-9]{1,30}|[0-9]{1,3}([,_][0-9]{3}){1,9}", text)
    return int(text.replace(",", "")) if spelt else None


def resolve_ref(run: BaseRun, ref: object) -> int:
    """The number of the step that `ref` means."""
    steps = run.steps()
    if isinstance(ref, str) and re.fullmatch(r"-?[0-9]{1,30}", ref):
        ref = int(ref)
    elif isinstance(ref, str) and (number := step_number(ref)) is not None:
        ref = ref if ref in run.named_refs() else number  # a tag may be called "2,600"
    if not isinstance(ref, str | float) and not hasattr(ref, "__index__"):
        raise UsageError(
            Message(
                f"Expected a step, 'latest', 'best' or a tag; got a {type(ref).__name__}. "
                "To restore into a template, pass it as ",
                Remedy("like"),
                ".",
            )
        )
    step = _named_step(run, ref, steps) if isinstance(ref, str) else whole_number(ref, "A step")
    if step is not None and (step in steps or step in run.steps()):
        return step
    if not steps:
        raise MissingError(run.why_empty())
    if isinstance(ref, str):
        known = ["latest", *run.named_refs()]
        meant = did_you_mean(ref, known)
        raise MissingError(f"{run} has no tag {ref!r}. It has {listing(known)}.{meant}")
    near = sorted(sorted(steps, key=lambda other: abs(other - (step or 0)))[:5])
    raise MissingError(f"{run} has no step {step}. The nearest are {listing([*map(str, near)])}.")


def resolve_with_records(run: BaseRun, ref: object) -> int:
    """Like `resolve_ref`, but a number or "latest" with no checkpoint may name a record."""
    try:
        return resolve_ref(run, ref)
    except MissingError:
        if (step := _recorded_step(run.records(), ref)) is None:
            raise
        return step


def _recorded_step(records: Records, ref: object) -> int | None:
    if ref == "latest":
        return max(records.with_statistics, default=None)
    return step if (step := step_number(str(ref))) in records.keys else None


def _named_step(run: BaseRun, ref: str, steps: list[int]) -> int | None:
    if ref == "latest" or not steps:
        return run.latest_step(steps)
    return run.best_step(steps) if ref == "best" else run.tagged(ref)


def open_step(run: BaseRun, ref: Ref) -> Checkpoint:
    """The checkpoint that `ref` means. Raises `ReplacedError` if it is deleted meanwhile."""
    step = resolve_ref(run, ref)
    try:
        return open_listed(run, step)
    except MissingError as error:
        raise ReplacedError(str(error)) from None


def open_record(run: BaseRun, ref: Ref) -> Checkpoint:
    """The record that `ref` means: a step whose arrays have statistics and no values."""
    records = run.records()
    if (step := _recorded_step(records, ref)) is None or step not in records.with_statistics:
        raise MissingError(f"{run} has no record of step {ref}.")
    return Checkpoint(records.contents(step))


def open_listed(run: BaseRun, step: int) -> Checkpoint:
    """A step that was just listed. Raises `MissingError` if it is gone."""
    return Checkpoint(dataclasses.replace(run.contents(step), step=step))
