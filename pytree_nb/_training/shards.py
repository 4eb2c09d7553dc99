"""Exact statistics of tensors that are spread over processes. Only summaries travel."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ..core._analysis.measures import Measure, measures
from ..core._arrays.torch_adapter import spans_processes
from ..core._libraries.torch_private import local_tensor


def _distributed() -> Any:
    found = sys.modules.get("torch.distributed")
    return found if found and found.is_available() and found.is_initialized() else None


def is_first_process() -> bool:
    return not (found := _distributed()) or not found.get_rank()


def own_part(tensor: Any) -> Any:
    """What this process adds to a tensor's statistics. None if others have the same values."""
    if not spans_processes(tensor):
        is_dtensor = hasattr(tensor, "placements")
        return (local_tensor(tensor) if is_dtensor else tensor) if is_first_process() else None
    tensor = _summed(tensor)
    at = tensor.device_mesh.get_coordinate()
    if at is None or any(
        i and x.is_replicate() for i, x in zip(at, tensor.placements, strict=True)
    ):
        return None
    return local_tensor(tensor)


def _summed(tensor: Any) -> Any:
    """A gradient's shards may be terms of a sum."""
    if not any(x.is_partial() for x in tensor.placements):
        return tensor
    whole = sys.modules["torch.distributed.tensor"].Replicate()
    return tensor.redistribute(
        placements=[whole if x.is_partial() else x for x in tensor.placements]
    )


def own_measures(parts: Mapping[str, object], wholes: Mapping[str, Any]) -> dict[str, Measure]:
    """Of this process's parts, each under the shape of its whole tensor."""
    return {x: y._replace(shape=tuple(wholes[x].shape)) for x, y in measures(parts).items()}


def gathered(own: dict[str, Measure] | None) -> dict[str, Measure] | None:
    """All processes' measures as one. Every process calls this, with None if it has failed."""
    every: list[dict[str, Measure] | None] = [None] * _distributed().get_world_size()
    _distributed().all_gather_object(every, own)
    found: dict[str, Measure] = {}
    for part in every:
        if part is None:
            return None
        for path, x in part.items():
            found[path] = x.joined(found[path])._replace(shape=x.shape) if path in found else x
    return found
