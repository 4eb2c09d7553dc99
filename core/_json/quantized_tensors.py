"""PyTorch's quantized tensors. Each is one leaf in a live tree, and a node of arrays in a file."""

from __future__ import annotations

import sys
from typing import Any

from .._arrays import torch_adapter
from .._libraries.torch_private import quantized_tensor
from .._tree.branch import Branch
from .._tree.node_types import build_dict, dict_keys, node_type_with_keys

CLASS = "torch:quantized"
"""The class name under which a file records a quantized tensor."""

_DTYPES = {"int8": "qint8", "uint8": "quint8", "int32": "qint32"}


def is_quantized(leaf: Any) -> bool:
    """Whether `leaf` is a quantized tensor that can be stored.

    Types of less than a byte do not count, as PyTorch cannot make them from their codes.
    """
    if not torch_adapter.is_tensor(leaf) or not leaf.is_quantized:
        return False
    return str(leaf.dtype).removeprefix("torch.") in _DTYPES.values()


def _split(tensor: Any) -> tuple[list[object], tuple[str, ...]]:
    torch = sys.modules["torch"]
    parts = {"codes": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        parts |= {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    else:
        parts["scale"] = tensor.q_per_channel_scales()
        parts["zero_point"] = tensor.q_per_channel_zero_points()
        parts["axis"] = tensor.q_per_channel_axis()
    return list(parts.values()), tuple(parts)


def _build(names: tuple[str, ...], children: list[object]) -> object:
    """The tensor with these parts, or a dict of them if they are incomplete or not PyTorch's."""
    parts = build_dict(names, children)
    if not torch_adapter.owns(parts.get("codes")) or any(x is None for x in children):
        return parts
    return quantized_tensor(*children)


class QuantizedTensor:
    """The class whose name is displayed for such a node. It has no instances."""


QUANTIZED = node_type_with_keys(
    "quantized", _split, lambda names, _: dict_keys(names), _build, QuantizedTensor
)


def opened(node: object) -> Any:
    """`node` with a Branch in the place of each quantized tensor."""
    if type(node) is Branch:
        return node.holding([opened(child) for child in node.children])
    if not is_quantized(node):
        return node
    keys, children, names = QUANTIZED.keyed(node)
    return Branch(QUANTIZED, names, keys, list(children))
