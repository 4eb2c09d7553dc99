"""The steps that a user names: by refs, by ranges such as "100..500", or as "all"."""

from __future__ import annotations

from collections.abc import Iterable

from .._errors import MissingError
from .._runs.protocol import BaseRun
from .._runs.refs import Ref, resolve_ref, step_number

Refs = Ref | Iterable[Ref]


def named_steps(run: BaseRun, refs: Refs) -> list[int]:
    """The steps in rising order. A range includes both ends, and either may be left out."""
    steps, found = run.steps(), set[int]()
    listed = set(steps)
    is_one = isinstance(refs, str) or not isinstance(refs, Iterable) or getattr(refs, "ndim", 1) < 1
    for ref in [refs] if is_one else refs:  # type: ignore[union-attr]
        is_range = isinstance(ref, str) and (ref == "all" or ".." in ref) and ref not in run.tags()
        if type(ref) is int and ref in listed:  # listing again for each would be quadratic
            found.add(ref)
        elif not is_range:
            found.add(resolve_ref(run, ref))
        elif within := _within(run, ".." if ref == "all" else str(ref), steps):
            found.update(within)
        else:
            raise MissingError(f"{run} has no step in {ref}." if steps else run.why_empty())
    return sorted(found)


def _within(run: BaseRun, span: str, steps: list[int]) -> list[int]:
    def end(text: str) -> int:
        return resolve_ref(run, text) if (number := step_number(text)) is None else number

    first, _, last = span.partition("..")
    low, high = end(first) if first else 0, end(last) if last else max(steps, default=0)
    return [step for step in steps if low <= step <= high]
