"""Quantized weights that are one object: torchao's tensors and PyTorch's own.

Such a tensor is a leaf while it is live, a node in a .pt file or one of ours, and a few siblings
with a record in the metadata once torchao has flattened it for safetensors.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays import torch_adapter
from .._arrays.dispatch import is_array, spec_of
from .._json.quantized_tensors import QUANTIZED, is_quantized, opened
from .._tree.branch import Branch, assemble, children_by_key
from .._tree.stand_ins import STAND_IN
from .weights import (
    BlockScaled,
    Decoded,
    Quantized,
    Siblings,
    SourceInfo,
    UndecodableError,
    array_in,
    dtype_name,
)

_TORCHAO_CODES = {
    "Int8Tensor": "int8",
    "IntxUnpackedToInt8Tensor": "int8",
    "Float8Tensor": "float8",
}
"""The classes that we decode, each with the start of its codes' dtype name."""
_TORCHAO_PARTS = ("qdata", "scale", "zero_point", "act_pre_scale")
_FLATTENED = re.compile(r"(.*\.)_([^.]+)_qdata")
_LIBRARIES = ("torchao", "bitsandbytes", "optimum", "quanto", "hqq")


def _class_of(node: Any) -> str:
    """The qualified name of a leaf's class, or of the one that a node stands in for."""
    if type(node) is not Branch:
        return f"{type(node).__module__}.{type(node).__name__}"
    return str(node.aux.record.get("class")) if node.kind is STAND_IN else ""


def as_weight(node: Any) -> Quantized | None:
    """The weight for a leaf or node that is a quantized tensor by itself, or None."""
    if type(node) is Branch:
        if node.kind.name == QUANTIZED.name:
            return Quantized("PyTorch quantized", "", (), functools.partial(_decode_pytorch, node))
        if node.kind is not STAND_IN:
            return None
    elif not torch_adapter.is_tensor(node) or torch_adapter.owns(node):
        return None
    elif is_quantized(node):
        return as_weight(opened(node))
    elif node.is_quantized:
        return Quantized(f"PyTorch {str(node.dtype).removeprefix('torch.')}", "")
    words = re.split("[.:]", _class_of(node))
    library, name = words[0], words[-1]
    if library == "torchao" and name in _TORCHAO_CODES:
        return Quantized(
            f"torchao {name}", "", (), lambda _: _decode_torchao(name, _attributes(node))
        )
    if library == "torchao" and (parts := _older_int8(name, node)):
        return Quantized(f"torchao {name}", "", (), lambda _: _decode_torchao("Int8Tensor", parts))
    if library == "bitsandbytes" and name in ("Params4bit", "Int8Params"):
        return Quantized(f"bitsandbytes {name}", "", (), _refuse_parameter)
    is_tensor = type(node) is not Branch or "Tensor" in name  # and not a class of settings
    return Quantized(f"{library} {name}", "") if library in _LIBRARIES and is_tensor else None


def _refuse_parameter(info: SourceInfo) -> Decoded:
    raise UndecodableError("it is a bare parameter. Pass the model, or its state_dict()")


def _decode_pytorch(node: Branch, info: SourceInfo) -> Decoded:
    parts = {k: x if is_array(x) else np.asarray(x) for k, x in children_by_key(node).items()}
    inputs = [array_in(parts, key) for key in ("codes", "scale", "zero_point")]
    block = [max(n, 1) for n in spec_of(inputs[0]).shape]
    if (axis := children_by_key(node).get("axis")) is not None:
        if type(axis) is not int or not 0 <= axis < len(block):
            raise UndecodableError("its axis is malformed")
        block[axis] = 1
    return Decoded(f"scaled {dtype_name(inputs[0])}", BlockScaled(tuple(block)), inputs)


def _attributes(node: object) -> Siblings:
    return children_by_key(node) if type(node) is Branch else getattr(node, "__dict__", {})


def _older_int8(name: str, node: object) -> Siblings | None:
    """The attributes of torchao's older int8 classes, under the names that Int8Tensor uses."""
    if name == "LinearActivationQuantizedTensor":
        node = _attributes(node).get("original_weight_tensor")
    elif name != "AffineQuantizedTensor":
        return None
    inner = _attributes(_attributes(node).get("tensor_impl"))
    codes, zero_point = inner.get("int_data"), assemble(inner.get("zero_point"))
    # Other layouts pack their codes, and a zero point that is a float is applied in another way.
    is_plain = _class_of(_attributes(node).get("tensor_impl")).endswith("PlainAQTTensorImpl")
    if not is_plain or dtype_name(codes) != "int8":
        return None
    if zero_point is not None and not dtype_name(zero_point).startswith("int"):
        return None
    return {**inner, "qdata": codes, "block_size": _attributes(node).get("block_size")}


def _decode_torchao(name: str, parts: Siblings) -> Decoded:
    attributes = {key: assemble(parts.get(key)) for key in (*_TORCHAO_PARTS, "block_size")}
    if attributes.get("act_pre_scale") is not None:
        raise UndecodableError(
            "it was rescaled before it was quantized, as by SmoothQuant or AWQ, which is not undone"
        )
    keys = _TORCHAO_PARTS[: 2 if attributes.get("zero_point") is None else 3]
    inputs = [array_in(attributes, key) for key in keys]
    if not (dtype := dtype_name(inputs[0])).startswith(_TORCHAO_CODES[name]):
        raise UndecodableError(f"its codes are of {dtype}")
    block = attributes.get("block_size")
    if not isinstance(block, list | tuple) or any(type(n) is not int for n in block):
        raise UndecodableError("its block_size is missing")
    return Decoded(f"scaled {dtype}", BlockScaled(tuple(block)), inputs)


def find(siblings: Siblings) -> Iterator[Quantized]:
    """The tensors that torchao has flattened: `fc.weight` is `fc._weight_qdata` and others."""
    for key in siblings:
        if key.endswith("_qdata") and (found := _FLATTENED.fullmatch(key)):
            name, start = found[1] + found[2], key.removesuffix("qdata")
            parts = {part: siblings.get(start + part) for part in _TORCHAO_PARTS}
            others = [start + part for part in _TORCHAO_PARTS[1:]]
            yield Quantized(
                "torchao", key, others, functools.partial(_decode_flattened, name, parts), name
            )


def _decode_flattened(name: str, parts: Siblings, info: SourceInfo) -> Decoded:
    try:
        record = json.loads(info.metadata[name])
        kind, attributes = str(record["_type"]), {**record["_data"], **parts}
        lacking = [x for x in record.get("_tensor_data_names", ()) if parts.get(x, x) is None]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise UndecodableError(
            "the metadata that torchao wrote for it is missing. Pass the safetensors file itself"
        ) from None
    if kind not in _TORCHAO_CODES:
        raise UndecodableError(f"it is a torchao {kind[:60]}, which is not decoded")
    if lacking:
        raise UndecodableError(f"its array {lacking[0]!r} is missing")
    return _decode_torchao(kind, attributes)
