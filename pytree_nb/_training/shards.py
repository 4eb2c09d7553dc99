"""Exact statistics of tensors that are spread over processes. Only summaries travel."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any

from ..core._analysis.block_summary import Summary
from ..core._analysis.measures import Measure, measures
from ..core._arrays.torch_adapter import spans_processes
from ..core._libraries.torch_private import local_tensor


def _distributed() -> Any:
    found = sys.modules.get("torch.distributed")
    return found if found and found.is_available() and found.is_initialized() else None


def is_distributed() -> bool:
    return _distributed() is not None


def is_first_process() -> bool:
    return not (found := _distributed()) or not found.get_rank()


def own_part(tensor: Any, *, replicas: bool) -> Any:
    """What this process adds to a tensor's statistics. None if others have the same values.

    `replicas` says whether this is the rank that measures the replicated tensors.
    """
    if not spans_processes(tensor):
        is_dtensor = hasattr(tensor, "placements")
        return (local_tensor(tensor) if is_dtensor else tensor) if replicas else None
    tensor = _summed(tensor)
    at = tensor.device_mesh.get_coordinate()
    if at is None or any(
        i and x.is_replicate() for i, x in zip(at, tensor.placements, strict=True)
    ):
        return None
    return local_tensor(tensor)


def _summed(tensor: Any) -> Any:
    """A tensor with its partial placements reduced. A gradient's shards may be terms of a sum."""
    if not any(x.is_partial() for x in tensor.placements):
        return tensor
    whole = sys.modules["torch.distributed.tensor"].Replicate()
    return tensor.redistribute(
        placements=[whole if x.is_partial() else x for x in tensor.placements]
    )


def own_measures(parts: Mapping[str, object], wholes: Mapping[str, Any]) -> dict[str, Measure]:
    """The statistics of this rank's parts, each with the shape of its whole tensor."""
    return {x: y._replace(shape=tuple(wholes[x].shape)) for x, y in measures(parts).items()}


def _all_gather(text: str, device: object) -> list[str]:
    """All-gather a text. PyTorch's own call for objects would pickle them."""
    torch, processes = sys.modules["torch"], _distributed()

    def gather(own: Any) -> list[Any]:
        every = [torch.empty_like(own) for _ in range(processes.get_world_size())]
        processes.all_gather(every, own)
        return every

    data = text.encode()
    longest = max(map(int, gather(torch.tensor([len(data)], device=device))))
    own = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8).to(device)
    return [x.cpu().numpy().tobytes().decode() for x in gather(own)]


def gathered(own: dict[str, Measure] | None, sharded: Any) -> dict[str, Measure] | None:
    """All processes' measures as one. Every process calls this, with None if it has failed.

    They travel on the kind of device that the tensor `sharded` uses.
    """
    rows = {path: [x.dtype, x.shape, x.summary.to_json()] for path, x in (own or {}).items()}
    found: dict[str, Measure] = {}
    for text in _all_gather(
        json.dumps(None if own is None else rows), sharded.device_mesh.device_type
    ):
        if (part := json.loads(text)) is None:
            return None
        for path, (dtype, shape, summary) in part.items():
            x = Measure(dtype, tuple(shape), Summary.from_json(summary))
            found[path] = x.joined(found[path])._replace(shape=x.shape) if path in found else x
    return found
