"""What the magics and the command both say of a checkpoint."""

from __future__ import annotations

import os

from ..core._runtime.text import listing, plural
from ..storage._open.checkpoint import Checkpoint
from ..storage._places.schemes import is_url
from ..storage._runs.background import under_way
from ..storage._runs.verify_run import Verified
from ..storage._save.receipt import Receipt


def verdict(read: Checkpoint | Verified, name: str) -> str:
    """What a `verify` that raised nothing has shown."""
    if isinstance(read, Checkpoint):
        checksummed, counts = read._checksummed, []
        name = name if read.step is None else f"Step {read.step} of {name}"
    else:
        parts = {"step": read.steps, "record": read.records, "tag": read.tags}
        parts["other checkpoint"] = read.others
        checksummed, counts = read.checksummed, [plural(n, x) for x, n in parts.items() if n]
    covered = f": {', '.join(counts)}" if counts else ""
    if checksummed:
        return f"{name} is sound{covered}."
    return (
        f"{name} can be read{covered}. Only that was checked: another tool's file "
        "lacks our checksums, so changed values can go unnoticed."
    )


def left_behind(checkpoint: Checkpoint, *, step: bool = True, metrics: bool = True) -> str | None:
    """A warning of what a copy of a store's step will lack, of its `step` and `metrics`."""
    parts = []
    if step and checkpoint.step is not None:
        parts.append(f"step number ({checkpoint.step})")
    if metrics and checkpoint.metrics:
        pairs = ", ".join(f"{name}={value:g}" for name, value in checkpoint.metrics.items())
        parts.append(f"metrics ({pairs})")
    return f"The copy does not keep the source's {' or '.join(parts)}." if parts else None


def left_on_disk(receipt: Receipt) -> str:
    """What an interrupted save has left."""
    # Asked first: a background save that ends after this has its commit in the receipt.
    writing = under_way()
    place = receipt.destination
    name = place if receipt.step is None else f"{place.rstrip('/')}@{receipt.step}"
    if receipt.in_background and writing and not receipt.committed:
        return f"The save of {name} goes on in the background."
    if receipt.committed is None:
        return f"The server may or may not have taken {name}. It has all of the save, or none."
    if receipt.committed:
        tags = f" It may lack the tag {listing(receipt.untagged)}." if receipt.untagged else ""
        old = " Steps that are not to be kept may remain until the next save." * receipt.unpruned
        return f"{name} is saved, whole.{tags}{old}"
    others = f" The earlier save of {listing(writing)} goes on in the background." * bool(writing)
    if not place:
        return f"Nothing was saved.{others}"
    if not is_url(place) and not os.path.exists(os.path.expanduser(place)):
        return f"Nothing was saved: there is no {place}.{others}"
    return f"Nothing was saved, and nothing in {place} was replaced or deleted.{others}"
