"""Cheap looks at a tensor's values."""

from __future__ import annotations

import math
import sys
from typing import Any

import xxhash

from ..core._libraries.torch_private import is_flat_shard, local_tensor
from ..core._state.torch_parameters import is_uninitialized

_SAMPLE = 1024


def local(tensor: Any) -> Any:
    """The values that this process has of a tensor."""
    return (local_tensor(tensor) if hasattr(tensor, "placements") else tensor).detach()


def sample(tensor: Any) -> Any:
    """A copy on the CPU of about a thousand of a tensor's values, always from the same places."""
    flat = local(tensor).flatten()
    stride = len(flat) // _SAMPLE + 1
    while len(flat) and math.gcd(stride, len(flat)) > 1:  # else it might keep to one column
        stride += 1
    return flat[::stride].to("cpu", copy=True)


def is_dense(value: Any) -> bool:
    """Whether something is a tensor whose values can be sampled."""
    torch = sys.modules["torch"]
    if not isinstance(value, torch.Tensor) or is_flat_shard(value) or is_uninitialized(value):
        return False
    if hasattr(value, "__tensor_flatten__") and not hasattr(value, "placements"):
        return False  # a quantized tensor, say, which has few operators
    return bool(value.layout == torch.strided and not value.is_meta and not value.is_nested)


def is_plain(value: Any) -> bool:
    """Whether something is a dense tensor of floats, of 16 bits or more."""
    return is_dense(value) and bool(value.is_floating_point() and value.element_size() > 1)


def digest(values: Any) -> str:
    as_bytes = values.cpu().flatten().contiguous().view(sys.modules["torch"].uint8)
    return xxhash.xxh3_64_hexdigest(as_bytes.numpy())
