"""The runner for PyTorch."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._training.capture import uncompiled
from .._training.jax_layers import Place
from ..core._arrays import dispatch as arrays
from ..core._arrays import torch_adapter
from ..core._arrays.dtypes import number_kind
from ..core._arrays.spec import Array
from ..core._state.torch_parameters import plain_name
from ..storage._errors import UsageError
from .runner import Around, Call, Runner, Slot, Weights, is_weight, wide


class TorchRunner(Runner):
    library = "torch"

    def __init__(self, model: Any, args: object, *, widen: bool) -> None:
        super().__init__(args, widen=widen)
        self._torch = torch = sys.modules["torch"]
        if any(isinstance(x, torch.jit.ScriptModule) for x in model.modules()):
            raise UsageError("The layers of TorchScript cannot be watched. Pass the plain module.")
        if any(x.is_meta for x in (*model.parameters(), *model.buffers())):
            raise UsageError("A model on the meta device cannot run. Build it on a real one.")
        # weight_norm leaves a computed tensor on its layer, which deepcopy would refuse.
        held = (x for layer in model.modules() for x in vars(layer).values() if torch.is_tensor(x))
        self.model = copy.deepcopy(model, {id(x): x.detach().clone() for x in held}).eval()
        for x in (*self.model.parameters(), *self.model.buffers()) if widen else ():
            if x.is_floating_point() and x.itemsize < 4:
                x.data = x.data.float()
        state = self.model.state_dict(keep_vars=True)
        self._tensors = {path: x for path, x in state.items() if is_weight(x)}
        self.adopt(self.model)
        self.own = {path: _host(x) for path, x in self._values.items()}
        first: dict[int, str] = {}
        self.ties = {path: first.setdefault(id(x), path) for path, x in self._tensors.items()}
        self._around: Around | None = None
        for name, layer in self.model.named_modules():
            if "parametrizations" not in name.split(".") and not name.endswith("_orig_mod"):
                self._watch(plain_name(name), layer)

    def adopt(self, model: object) -> None:
        self._values = {path: x.data for path, x in self._tensors.items()}

    def _tensor(self, values: Array, like: Any) -> Any:
        return self._torch.from_numpy(values).to(like.device, like.dtype)

    def _native(self, array: Array, *, is_foreign: bool) -> object:
        like = next(iter(self._tensors.values()), self._torch.empty(0))
        tensor: Any = torch_adapter.from_numpy(array, {}, None)
        if is_foreign and tensor.is_floating_point():
            tensor = tensor.to(like.dtype)
        elif array.dtype.itemsize == 4 and number_kind(array.dtype) == "i":
            tensor = tensor.long()  # JAX's integers are PyTorch's indices
        return tensor.to(like.device)

    def _set(self, path: str, values: Array) -> None:
        tied = [x for x, first in self.ties.items() if first == self.ties[path]]
        self._values |= dict.fromkeys(tied, self._tensor(values.copy(), self._tensors[path]))
        self._tensors[path].data = self._values[path]

    def _slots(self, name: str) -> list[Slot]:
        above = f"{name}." if name else ""
        return [Slot(path) for path in self._tensors if plain_name(path).startswith(above)]

    def _call(self, name: str, slots: list[Slot], given: object, run: Callable[[], Any]) -> Any:
        def with_weights(weights: Weights) -> object:
            for slot in slots:
                tensor, values = self._tensors[slot.path], weights.get(slot)
                own = self._values[slot.path]
                tensor.data = own if values is None else self._tensor(values, tensor)
            with self._watched(None if weights else self._around):
                return run()

        if self._around is None:
            return run()
        return self._around(Call(self, Place(name), slots, given, with_weights))

    def _watch(self, name: str, layer: Any) -> None:
        forward, slots = layer.forward, self._slots(name)
        self._note_heads(layer)
        if type(layer).forward is self._torch.nn.MultiheadAttention.forward:
            forward = partial(self._attend, name, layer, forward)
        layer.forward = lambda *args, **kwargs: self._call(
            name, slots, (args, kwargs), partial(forward, *args, **kwargs)
        )

    def _attend(self, name: str, layer: Any, forward: Any, *args: Any, **kwargs: Any) -> object:
        """MultiheadAttention calls no layer. Here its two projections are calls of their own."""
        if self._around is None:
            return forward(*args, **kwargs)
        torch, above = self._torch, f"{name}." if name else ""
        given = [*inspect.signature(forward).bind(*args, **kwargs).arguments.values()][:3]
        linear, out = torch.nn.functional.linear, layer.out_proj

        def joined(parts: list[Any]) -> object:
            fit = len({x.shape for x in parts}) == 1
            return torch.cat([x if fit else x.flatten() for x in parts], -1)

        def project() -> list[Any]:
            weights = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)
            weights = weights if layer.in_proj_weight is None else layer.in_proj_weight.chunk(3)
            biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
            q, k, v = map(linear, given, weights, biases)
            return [*map(joined, ([q, k, v], [q, k], [k, v])), q, k, v]

        inner = [x for x in self._slots(name) if x.path.endswith(("_proj_weight", "_proj_bias"))]
        self._call(f"{above}in_proj", inner, given, project)
        # With the identity for its last projection, the layer gives that projection's input.
        out.weight.data = torch.eye(len(out.weight)).to(out.weight)
        if out.bias is not None:
            out.bias.data = torch.zeros_like(out.bias)
        mixed, attention = forward(*args, **kwargs)
        return out(mixed), attention

    @contextmanager
    def _watched(self, around: Around | None) -> Iterator[None]:
        before, self._around = self._around, around
        try:
            yield
        finally:
            self._around = before

    def _forward(self, args: tuple[Any, ...], kwargs: Any, around: Around | None) -> object:
        for path, tensor in self._tensors.items():
            tensor.data = self._values[path]
        backends = self._torch.backends
        was_fast = backends.mha.get_fastpath_enabled()
        backends.mha.set_fastpath_enabled(False)  # it would pass by an encoder's layers
        try:
            # cuDNN would round float32 to TF32.
            with self._torch.no_grad(), uncompiled(), backends.cudnn.flags(), self._watched(around):
                return self.model(*args, **kwargs)
        finally:
            backends.mha.set_fastpath_enabled(was_fast)


def _host(tensor: object) -> Array:
    values = arrays.to_numpy(tensor)
    return values.astype(wide(values.dtype), copy=False)
