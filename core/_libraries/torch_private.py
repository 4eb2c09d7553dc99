"""Every private call of PyTorch."""

from __future__ import annotations

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from .lookup import private, warn_of_lost_registry
from .torch_types import Tensor


class Registration(Protocol):
    flatten_fn: Callable[[object], tuple[Sequence[object], object]]
    flatten_with_keys_fn: Callable[[object], tuple[Iterable[tuple[object, object]], object]] | None
    unflatten_fn: Callable[[list[object], object], object]


def registration(cls: type) -> Registration | None:
    """How PyTorch opens and builds the nodes of `cls`, if it is registered there."""
    table = private("torch.utils._pytree", "SUPPORTED_NODES")
    if isinstance(table, dict):
        return table.get(cls)
    warn_of_lost_registry("torch", cls)
    return None


def storage_id(storage: Any) -> int:
    """A number that identifies a tensor's storage, also on the meta device."""
    return int(storage._cdata)


def local_tensor(dtensor: Any) -> Tensor:
    """This process's shard of a DTensor. `to_local` would give a view that autograd tracks."""
    local: Tensor = dtensor._local_tensor
    return local


def split_factor(placement: Any) -> int | None:
    """The split factor of a strided shard, as FSDP puts over tensor parallelism. Else None."""
    return int(placement.split_factor) if type(placement).__name__ == "_StridedShard" else None


def quantized_tensor(codes: object, scale: object, zero_point: object, *axis: object) -> object:
    """A tensor with exactly these codes. The public calls would round floats to get them."""
    torch = sys.modules["torch"]
    if axis:
        return torch._make_per_channel_quantized_tensor(codes, scale, zero_point, *axis)
    return torch._make_per_tensor_quantized_tensor(codes, scale, zero_point)


def rebuilder(kind: str) -> Callable[..., object]:
    """The function that a pickle names to make a tensor of this kind, such as "qtensor"."""
    home = sys.modules["torch._tensor" if kind.startswith("from_type") else "torch._utils"]
    function: Callable[..., object] = getattr(home, f"_rebuild_{kind}")
    return function


def typed_storage(untyped: object, dtype: object) -> object:
    """A storage as `torch.load` gives it."""
    return sys.modules["torch"].TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def loading_method(cls: Any) -> Callable[..., object]:
    """The method with which a class of modules loads its own entries of a state dict."""
    method: Callable[..., object] = cls._load_from_state_dict
    return method


def has_loading_hooks(module: Any) -> bool:
    return bool(module._load_state_dict_pre_hooks)


def has_hooks_after_loading(module: Any) -> bool:
    return bool(module._load_state_dict_post_hooks)


def is_in_backward_pass() -> bool:
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def is_transforming() -> bool:
    """Whether tensors may be stand-ins without values, as in `vmap` or while tracing."""
    torch = sys.modules["torch"]
    return bool(torch._C._are_functorch_transforms_active() or torch.jit.is_tracing())


def compiled_frames() -> int:
    """A number that grows whenever `torch.compile` meets a new function."""
    return int(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def persistent_buffers(model: Any) -> Iterator[tuple[str, Any]]:
    """The buffers that a state dict would have. Making one may gather shards."""
    for path, layer in model.named_modules():
        for name, x in layer.named_buffers(path, recurse=False):
            if name.rpartition(".")[2] not in layer._non_persistent_buffers_set:
                yield name, x


class _Without:
    """Methods for one of a module's dicts of hooks, which leave out some of them.

    Copies and pickles ask `__reduce_ex__`, and TorchScript `values`. A module's call asks neither.
    """

    def __init__(self, hooks: Any) -> None:
        self._hooks, self.ids = hooks, set[int]()

    def _others(self) -> OrderedDict[int, object]:
        return OrderedDict(x for x in self._hooks.items() if x[0] not in self.ids)

    def __call__(self, protocol: int) -> tuple[object, ...]:
        return OrderedDict, ([*self._others().items()],)

    def values(self) -> Iterable[object]:
        return self._others().values()


@contextmanager
def left_out_of_copies(handle: Any) -> Iterator[None]:
    """Keep a module's hook out of the copies, pickles and scripts that are made of the module."""
    tables = [handle.hooks_dict_ref(), *(reference() for reference in handle.extra_dict_ref)]
    for table in tables:
        methods = vars(table).setdefault("__reduce_ex__", _Without(table))
        methods.ids.add(handle.id)
        table.values = methods.values
    try:
        yield
    finally:
        for table in tables:
            table.__reduce_ex__.ids.discard(handle.id)
            if not table.__reduce_ex__.ids:
                del table.__reduce_ex__, table.values


def is_flat_shard(parameter: object) -> bool:
    """Whether FSDP 1 or ZeRO-3 has replaced the parameter's data by a piece of a flat buffer."""
    return getattr(parameter, "_fsdp_flattened", False) or hasattr(parameter, "ds_tensor")


class KeyValueStore(Protocol):
    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...
    def delete_key(self, key: str) -> bool: ...


def default_store() -> KeyValueStore:
    """The key-value store that `torch.distributed.init_process_group` connected to."""
    store: KeyValueStore = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
    return store


def is_inner_step(optimizer: Any) -> bool:
    """Whether a step hook was called for a subclass's `super().step()`, which runs hooks again."""
    wrapper = getattr(type(optimizer).step, "__code__", None)
    frames = (x for x, _ in traceback.walk_stack(sys._getframe()) if x.f_code is wrapper)
    return sum(x.f_locals.get("self") is optimizer for x in frames) > 1


def observing_operators(observe: Callable[[str, Sequence[Any], Any], None]) -> Any:
    """A context that calls `observe(name, arguments, result)` after each of ATen's operators."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            observe(func.overloadpacket.__name__, args, result)
            return result

    return Mode()


def device_generators() -> dict[str, Any]:
    """The global generator of the CPU, and of each accelerator that is in use, by device."""
    torch = sys.modules["torch"]
    found = [torch.default_generator]
    for devices in (torch.cuda, torch.xpu):
        found += devices.default_generators if devices.is_initialized() else ()
    if torch.backends.mps.is_available():
        found.append(torch.mps._get_default_mps_generator())
    return {str(x.device): x for x in found}


def has_iterator(loader: Any) -> bool:
    """Whether a DataLoader's next pass would use an iterator that is running already."""
    waiting = getattr(loader, "_initial_iter_for_state_dict", False)  # torchdata's
    return loader._iterator is not None and bool(waiting or loader.persistent_workers)


def drop_iterator(loader: Any) -> None:
    """Make a DataLoader's next pass start new workers."""
    loader._iterator = None
    if hasattr(loader, "_initial_iter_for_state_dict"):
        loader._initial_iter_for_state_dict = False


def abandon_scaled_step(scaler: Any) -> None:
    """Make a GradScaler forget a step that was interrupted before its `update()`."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def bucket_order(ddp: Any) -> list[Any] | None:
    """The parameters of a DistributedDataParallel, in the order of its buckets of gradients.

    It sorts them once, as its first backward pass gave them. None until then. All ranks must call.
    """
    ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()
    if not ddp._has_rebuilt_buckets:
        return None
    return [x for bucket in ddp.reducer._get_zeros_like_grad_buckets() for x in bucket.parameters()]


def sort_buckets(ddp: Any, order: Sequence[Any]) -> None:
    """Give a new DistributedDataParallel this `bucket_order`, by a backward pass of zeros."""
    if bucket_order(ddp) is not None:
        return
    gradients = [x.grad for x in order]
    for x in order:
        x.grad = None
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    # Autograd starts with what was computed last.
    sys.modules["torch"].autograd.backward([x.sum() * 0 for x in reversed(order)])
    bucket_order(ddp)
    for x, gradient in zip(order, gradients, strict=True):
        x.grad = gradient
