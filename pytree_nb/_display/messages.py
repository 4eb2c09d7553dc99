"""What the magics and the command both say of a checkpoint."""

from __future__ import annotations

from ..storage._open.checkpoint import Checkpoint


def verified(checkpoint: Checkpoint, name: str) -> str:
    """What a `verify` that raised nothing has shown."""
    if checkpoint._checksummed:
        return f"{name} is sound."
    return (
        f"{name} can be read. Only that was checked: it is another tool's file, "
        "without our checksums, so changed values can go unnoticed."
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
