"""What the magics and the command both say of a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..core._runtime.text import listing, plural
from ..core._warnings import warn
from ..storage._places.schemes import is_url
from ..storage._runs.background import under_way
from ..storage._runs.verify_run import Verified
from ..storage._save.receipt import Receipt
from ..storage._source.locations import Location
from ..storage._source.source import Source


def verdict(read: Verified, name: str) -> str:
    """The message for a `verify` that found no damage."""
    name = name if read.step is None else f"Step {read.step} of {name}"
    parts = {"step": read.steps, "record": read.records, "tag": read.tags}
    counts = [plural(n, x) for x, n in (parts | {"other checkpoint": read.others}).items() if n]
    covered = f": {', '.join(counts)}" if counts else ""
    if read.checksummed:
        return f"{name} is sound{covered}."
    return (
        f"{name} can be read{covered}. Only that was checked: another tool's file "
        "lacks our checksums, so changed values can go unnoticed."
    )


def warn_of_left_behind(
    source: Source, target: Source, step: int | None, arguments: Mapping[str, Any]
) -> None:
    """Warn if a save has dropped its source's step number or metrics.

    `arguments` are those of the `save`, and `step` is its result.
    """
    if (saved := source.checkpoint) is None:
        return
    parts = []
    if step is None and saved.step is not None:
        parts.append(f"step number ({saved.step})")
    kept = {}
    if step is not None and saved.metrics and not arguments.get("background"):
        kept = target.require_run().contents(step).metrics
    if not kept and not arguments.get("metrics") and saved.metrics:
        pairs = ", ".join(f"{name}={value:g}" for name, value in saved.metrics.items())
        parts.append(f"metrics ({pairs})")
    if parts:
        warn(f"The copy does not keep the source's {' or '.join(parts)}.")


def pruned(receipt: Receipt) -> str:
    """The steps that a save has deleted, as in "steps 3, 4"."""
    noun = "step" if len(receipt.deleted) == 1 else "steps"
    return f"{noun} {listing([*map(str, receipt.deleted)], 50)}"


def tagged(verb: str, name: str, step: int) -> str:
    """What `tag` or `untag` has done."""
    return f"Step {step} {'now has' if verb == 'tag' else 'no longer has'} the tag {name}."


def left_on_disk(receipt: Receipt) -> str:
    """The message that says what an interrupted save has left on disk."""
    # Asked first: a background save that ends after this has its commit in the receipt.
    writing = under_way()
    place = receipt.destination
    name = Location(place, ref=receipt.step)
    if receipt.in_background and writing and not receipt.committed:
        return f"The save of {name} goes on in the background."
    if receipt.committed is None:
        return f"The server may or may not have taken {name}. It has all of the save, or none."
    if receipt.committed:
        tags = f" It may lack the tag {listing(receipt.untagged)}." if receipt.untagged else ""
        old = " Steps that are not to be kept may remain until the next save."
        return f"{name} is saved, whole.{tags}{old if receipt.unpruned else ''}"
    others = ""
    if writing:
        others = f" The earlier save of {listing(writing)} goes on in the background."
    if not place:
        return f"Nothing was saved.{others}"
    if not is_url(place) and not os.path.exists(os.path.expanduser(place)):
        return f"Nothing was saved: there is no {place}.{others}"
    return f"Nothing was saved, and nothing in {place} was replaced or deleted.{others}"
