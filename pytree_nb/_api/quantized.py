"""The public function for quantized models."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ..core._quantized import search
from ..core._quantized.weights import Records, UndecodableError
from ..core._state.flat import Flat
from ..core._state.live_inputs import with_inputs_pinned
from ..storage._errors import UsageError
from ..storage._foreign.model_config import config_beside
from ..storage._open.checkpoint import Checkpoint
from ..storage._sources import reading


def dequantize(source: object, *, storage_options: Mapping[str, object] | None = None) -> Any:
    """A tree with lazy float32 weights, under their original names, for codes and their scales.

    It decodes bitsandbytes (NF4, FP4 and int8), scaled float8, torchao's int8 and float8, and
    PyTorch's quantized tensors. Other leaves stay as they are, and a model gives a state dict.
    Any other scheme is an error that names it. If nothing is quantized, there is a warning.

    Args:
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> state = {"fc.weight": np.array([[127, -127, 0]], "int8"), "fc.SCB": np.array([0.5])}
    >>> weights = pt.dequantize(state)
    >>> list(weights), weights["fc.weight"][0]
    (['fc.weight'], array([ 0.5, -0.5,  0. ], dtype=float32))
    """
    try:
        return with_inputs_pinned(reading(source, _dequantized, storage_options))
    except UndecodableError as error:
        raise UsageError(str(error)) from None


def _dequantized(tree: object) -> object:
    @functools.cache
    def config() -> Mapping[str, Any]:
        if isinstance(tree, Checkpoint):
            return config_beside(tree._contents.place)
        own = getattr(tree, "config", None)  # as a model of transformers has
        return {key: getattr(own, key, None) for key in ("model_type", "quantization_config")}

    if not isinstance(tree, Checkpoint):
        return search.dequantize(Flat.of(tree), Records({}, config), "the tree")
    metadata = tree.metadata if isinstance(tree.metadata, Mapping) else {}
    return search.dequantize(Flat(tree), Records(metadata, config), str(tree._contents.place))
