"""The gradients that PyTorch keeps on a tree's tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._arrays.torch_adapter import is_tensor
from .._tree.path_text import unquoted
from .flat import Flat
from .torch_parameters import real_parameters


def gradient_of(tensor: Any) -> Any:
    """A tensor's gradient, detached and dense, or None. It may share memory with `tensor.grad`."""
    # PyTorch warns if it is asked about a tensor that keeps no gradient.
    if not (tensor.is_leaf or tensor.retains_grad) or tensor.grad is None:
        return None
    return tensor.grad.detach().to_dense() if tensor.grad.is_sparse else tensor.grad.detach()


def gradients(flat: Flat, chosen: Iterable[int]) -> dict[str, Any]:
    """The gradients of the chosen leaves, by path. A tied parameter counts once."""
    tensors = [i for i in chosen if is_tensor(flat.leaves[i])]
    real = real_parameters(flat.holders.values()) if tensors else {}
    firsts: dict[int, tuple[str, object]] = {}
    for i in tensors:
        tensor = real.get(id(flat.leaves[i]), flat.leaves[i])
        firsts.setdefault(id(tensor), (unquoted(flat.paths[i]), tensor))
    return {path: found for path, x in firsts.values() if (found := gradient_of(x)) is not None}
