"""The `ArrayAdapter` for PyTorch's dense tensors, parameters and DTensors.

`is_tensor`, `are_equal` and `trainable_like` are helpers beyond that protocol.
"""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from .._libraries import torch_private as private
from .._libraries.torch_types import DTensor, Tensor, TorchDType
from .._runtime.threads import uninterrupted
from .adapter import ELSEWHERE
from .dtypes import dtype_from_json, is_ml
from .grid import Box, Shape, box_shape, overlap, part_in, whole, within
from .lazy import Reader
from .spec import Array, DType, Spec, Traits

_COPY_LOCKS: dict[str, threading.Lock] = {}


def _is_dtensor(leaf: object) -> TypeGuard[DTensor]:
    cls = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return type(leaf) is cls


def owns(leaf: Any) -> TypeGuard[Tensor]:
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "nn"):
        return False
    if type(leaf) is not torch.Tensor and type(leaf) is not torch.nn.Parameter:
        return _is_dtensor(leaf)
    return leaf.layout is torch.strided and not leaf.is_quantized and not leaf.is_nested


def is_tensor(leaf: object) -> TypeGuard[Tensor]:
    """Whether `leaf` is a tensor of any sort, even one that `owns` rejects."""
    return isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ()))


def are_equal(a: Any, b: Any) -> bool:
    """Whether two tensors are equal, even if sparse, quantized, nested or of a subclass."""
    if (type(a), a.layout, a.dtype, a.is_nested) != (type(b), b.layout, b.dtype, b.is_nested):
        return False
    if a.is_nested:
        return a.size(0) == b.size(0) and all(map(are_equal, a.unbind(), b.unbind()))
    if a.shape != b.shape:
        return False
    if a.is_quantized:
        return bool(a.equal(b))
    if a.layout is not sys.modules["torch"].strided:
        a, b = a.to_sparse_coo().coalesce(), b.to_sparse_coo().coalesce()
        return are_equal(a.indices(), b.indices()) and are_equal(a.values(), b.values())
    return bool(_on_host(a).allclose(_on_host(b), 0, 0, equal_nan=True))


def is_abstract(leaf: Tensor) -> bool:
    return bool(leaf.is_meta)


def _name(dtype: TorchDType) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _numpy_dtype(dtype: TorchDType) -> DType | None:
    try:
        found = dtype_from_json(_name(dtype))
    except TypeError:
        return None
    # PyTorch's sub-byte integers are placeholders, and need not mean what ml_dtypes' do.
    return None if is_ml(found) and not dtype.is_floating_point else found


def _host_dtype(dtype: TorchDType) -> DType:
    found = _numpy_dtype(dtype)
    return np.dtype(f"u{dtype.itemsize}") if found is None else found


def spec(leaf: Tensor) -> Spec:
    traits: dict[str, object] = {}
    if leaf.requires_grad:
        traits["requires_grad"] = True
    if isinstance(leaf, sys.modules["torch"].nn.Parameter):
        traits["parameter"] = True
    if not leaf.is_cpu and not leaf.is_meta:
        traits["device"] = str(leaf.device)
    return described(leaf.dtype, tuple(leaf.shape), traits)


def described(dtype: TorchDType, shape: Shape, traits: Traits) -> Spec:
    """The spec of a tensor with this dtype, shape and traits."""
    if _numpy_dtype(dtype) is None:
        traits = {**traits, "torch_dtype": _name(dtype)}
    return Spec(shape, _host_dtype(dtype), "torch", traits)


def _local(leaf: Tensor) -> Tensor:
    return private.local_tensor(leaf) if _is_dtensor(leaf) else leaf


def _storage(leaf: Tensor) -> int:
    """The id of a tensor's storage. Its address would not serve: that is 0 for meta tensors."""
    return private.storage_id(_local(leaf).untyped_storage())


def tie_key(leaf: Tensor) -> Hashable:
    # The tied entries of a state dict are different objects over one storage.
    local = _local(leaf)
    place = local.storage_offset(), leaf.shape, local.stride(), local.is_conj(), local.is_neg()
    return _storage(leaf), leaf.dtype, place


def _is_cpu(tensor: Tensor) -> bool:
    return bool(tensor.is_cpu)


def _on_host(tensor: Tensor) -> Tensor:
    """A tensor's values on the CPU, once all work that was queued for its device is done.

    The device is synchronized because the tensor was made on the stream of the caller's thread, and
    this thread's stream would not wait for that. Each device has a lock, since two copies at once
    crash MPS.
    """

    def copy() -> Tensor:
        accelerator = sys.modules["torch"].accelerator
        with _COPY_LOCKS.setdefault(str(tensor.device), threading.Lock()):
            present = accelerator.current_accelerator()
            if present is not None and present.type == tensor.device.type:
                accelerator.synchronize(tensor.device)
            return tensor.cpu()

    # Not on the main thread, where a signal handler that saves could deadlock on the lock.
    return tensor if _is_cpu(tensor) else uninterrupted(copy)


def _to_numpy(tensor: Tensor) -> Array:
    dtype = _host_dtype(tensor.dtype)
    tensor = _on_host(tensor).resolve_conj().resolve_neg()
    if is_ml(dtype) or _numpy_dtype(tensor.dtype) is None:
        tensor = tensor.view(getattr(sys.modules["torch"], f"uint{8 * dtype.itemsize}"))
    # `numpy()` would forbid resizing the storage for good, and observers resize their buffers.
    array: Array = np.from_dlpack(tensor).view(dtype)
    return array


def reader(leaf: Tensor) -> Reader:
    held = whole(tuple(leaf.shape))
    if _is_dtensor(leaf):
        local, held = leaf.detach().to_local(), _shard_box(leaf, leaf.device_mesh.get_coordinate())
        if local.shape != box_shape(held) and (local.numel() or 0 not in box_shape(held)):
            raise ValueError(
                "its shards are not cut as its placements say; redistribute() it first"
            )
    else:
        local = leaf.detach()
    values = _to_numpy(local) if _is_cpu(local) else local

    def read(box: Box) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), _host_dtype(leaf.dtype))
        if overlap(box, held) != box:
            raise ValueError(ELSEWHERE)
        if isinstance(values, np.ndarray):
            return part_in(values, within(box, held))
        return _to_numpy(part_in(values, within(box, held)))

    return read


def _torch_dtype(dtype: DType, traits: Traits) -> TorchDType | None:
    import torch

    found: TorchDType = vars(torch).get(traits.get("torch_dtype", dtype.name))
    if not isinstance(found, torch.dtype) or not dtype.isnative or _name(found).startswith("q"):
        return None
    return found if _host_dtype(found) == dtype else None


def cannot_hold(dtype: DType, traits: Traits) -> str | None:
    return None if _torch_dtype(dtype, traits) is not None else f"PyTorch has no dtype {dtype}"


def _device(traits: Mapping[str, Any], like: Any) -> object:
    """The device for a new tensor: the template's, the saved one, or the nearest to that."""
    import torch

    if owns(like) and not like.is_meta:
        return like.device
    present = torch.accelerator.current_accelerator() if "device" in traits else None
    kind, _, number = traits.get("device", "cpu").partition(":")
    if present is None or present.type != kind or not torch.accelerator.is_available():
        return "cpu"
    return traits["device"] if int(number or 0) < torch.accelerator.device_count() else kind


def _tensor(array: Array, traits: Traits, like: object) -> Tensor:
    import torch

    bits = array.view(f"u{array.itemsize}") if is_ml(array.dtype) else array
    tensor = torch.from_numpy(bits).view(_torch_dtype(array.dtype, traits))
    placed: Tensor = tensor.to(_device(traits, like))
    return placed


def _with_traits(tensor: Tensor, traits: Traits, like: Any) -> Tensor:
    import torch

    if owns(like):
        traits = spec(like).traits
    differentiable = tensor.is_floating_point() or tensor.is_complex()
    needs_grad = bool(traits.get("requires_grad")) and differentiable
    if traits.get("parameter"):
        parameter: Tensor = torch.nn.Parameter(tensor, needs_grad)
        return parameter
    return tensor.requires_grad_() if needs_grad else tensor


def trainable_like(result: Any, like: Any) -> Any:
    """Detach a tensor that was computed from the parameter `like`, so that it can be trained.

    Optimizers take only leaves of autograd's graph. A scalar that summarizes a parameter, such as
    its norm, is a term of a loss and stays in the graph.
    """
    if not all(map(owns, (like, result))) or result.grad_fn is None or like.grad_fn is not None:
        return result
    is_parameter = like.requires_grad or isinstance(like, sys.modules["torch"].nn.Parameter)
    if not is_parameter or (like.shape and not result.shape):
        return result
    is_view = _storage(result) == _storage(like)
    return _with_traits(result.detach().clone() if is_view else result.detach(), {}, like)


def from_numpy(array: Array, traits: Traits, like: object) -> Tensor:
    if _is_dtensor(like):
        return from_reader(lambda box: part_in(array, box).copy(), array.shape, traits, like)
    return _with_traits(_tensor(array, traits, like), traits, like)


def from_numpy_together(parts: Sequence[tuple[Array, Traits, object]]) -> list[Tensor]:
    return [from_numpy(*part) for part in parts]


def is_sharded(traits: Traits, like: object) -> bool:
    return _is_dtensor(like)


def from_reader(read: Reader, shape: Shape, traits: Traits, like: Any) -> Tensor:
    """A DTensor laid out as `like` is, for which only this process's shard is read."""
    mesh = like.device_mesh
    local = _tensor(read(_shard_box(like, mesh.get_coordinate())), traits, like)
    tensor = type(like).from_local(
        local, mesh, like.placements, run_check=False, shape=like.shape, stride=like.stride()
    )
    return _with_traits(tensor, traits, like)


def _cuts(leaf: DTensor) -> list[tuple[int, int]]:
    """The pairs of a mesh axis and the tensor axis that it shards, in the order of the cuts."""
    cuts: list[tuple[int, int]] = []
    last, counts = list[tuple[int, int]](), leaf.device_mesh.shape
    for axis, placement in reversed([*enumerate(leaf.placements)]):
        kind, dim = type(placement).__name__, getattr(placement, "dim", None)
        later = math.prod(counts[other] for other, along in cuts + last if along == dim)
        if kind == "Shard":
            cuts.insert(0, (axis, placement.dim))
        # FSDP over tensor parallelism cuts what the later axes of the mesh have left.
        elif private.split_factor(placement) == later:
            last.append((axis, placement.dim))
        elif not placement.is_replicate():
            raise ValueError(
                f"its placement {placement!r} is no shard or replica; redistribute() it first"
            )
    return cuts + last


def _shard_box(leaf: DTensor, coordinate: Sequence[int] | None) -> Box:
    """The part of a DTensor at one place of its mesh. Shards are cut as by `torch.chunk`."""
    box = list(whole(tuple(leaf.shape)))
    if coordinate is None:
        return tuple(slice(0, 0) for _ in box)
    for axis, dim in _cuts(leaf):
        span = box[dim]
        length = -(-(span.stop - span.start) // leaf.device_mesh.shape[axis])
        start = min(span.start + coordinate[axis] * length, span.stop)
        box[dim] = slice(start, min(start + length, span.stop))
    return tuple(box)


def spans_processes(leaf: object) -> TypeGuard[DTensor]:
    return _is_dtensor(leaf) and leaf.device_mesh.size() > 1


def owners(leaf: Tensor) -> list[tuple[Box, int]] | None:
    if not spans_processes(leaf):
        return None
    ranks = leaf.device_mesh.mesh.numpy()
    return [(_shard_box(leaf, at), int(rank)) for at, rank in np.ndenumerate(ranks)]
