"""The placement of JAX arrays: describing it, restoring it, and copying from devices."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import numpy as np

from .._libraries import jax_private as private
from .._libraries.jax_types import Device, JaxArray, NamedSharding, Shard, Sharding
from .grid import Box, Shape, box_shape, part_in, whole
from .lazy import Reader
from .spec import Array, Traits


def _is_named(sharding: Sharding) -> TypeGuard[NamedSharding]:
    return isinstance(sharding, sys.modules["jax"].sharding.NamedSharding)


def placement(array: JaxArray) -> dict[str, object]:
    """The traits that describe a concrete array's devices and memory."""
    sharding, traits = array.sharding, dict[str, object]()
    if _is_named(sharding):
        if private.is_unreduced(sharding):  # it is never saved
            return {}
        mesh = sharding.mesh
        traits["mesh"] = {
            "platform": mesh.devices.flat[0].platform,
            "ids": [device.id for device in mesh.devices.flat],
            "axes": [[str(name), size] for name, size in mesh.shape.items()],
            "axis_types": private.axis_types(mesh),
            "spec": [list(axis) if isinstance(axis, tuple) else axis for axis in sharding.spec],
        }
    elif array.committed and len(sharding.device_set) == 1:
        (device,) = sharding.device_set
        traits["device"] = f"{device.platform}:{device.id}"
    else:
        return {}
    # The name of the default memory differs among platforms and releases.
    if sharding.memory_kind != _default_memory(sharding):
        traits["memory_kind"] = sharding.memory_kind
    return traits


def _local_device(sharding: Sharding) -> Device | None:
    return next(iter(sharding.addressable_devices), None)


def _default_memory(sharding: Sharding) -> str:
    device = _local_device(sharding)
    return str(sharding.memory_kind if device is None else device.default_memory().kind)


def asked_sharding(asked: Sharding, traits: Traits) -> Sharding | None:
    """A template's sharding on real devices. That of `jax.eval_shape` may have no devices."""
    shardings = sys.modules["jax"].sharding
    if not _is_named(asked) or not isinstance(asked.mesh, shardings.AbstractMesh):
        return asked
    saved = saved_sharding(traits)
    if "Explicit" not in private.axis_types(asked.mesh):  # only explicit axes carry a layout
        return saved
    for mesh in (private.current_mesh(), getattr(saved, "mesh", None)):
        if mesh is not None and mesh.shape_tuple == asked.mesh.shape_tuple:
            same = getattr(saved, "mesh", None) == mesh
            kind = saved.memory_kind if saved is not None and same else None
            found: Sharding = shardings.NamedSharding(mesh, asked.spec, memory_kind=kind)
            return found
    raise ValueError(
        f"The template is laid out on {asked.mesh}, which names no devices. "
        "Restore under jax.set_mesh with that mesh."
    )


def saved_sharding(traits: Traits) -> Sharding | None:
    """The placement that was saved, as far as this process has those devices and that memory."""
    sharding = _saved_devices(traits) if traits else None
    if sharding is None or "memory_kind" not in traits:
        return sharding
    device, kind = _local_device(sharding), str(traits["memory_kind"])
    present = device is not None and any(x.kind == kind for x in device.addressable_memories())
    return sharding.with_memory_kind(kind) if present else sharding


def _saved_devices(traits: Mapping[str, Any]) -> Sharding | None:
    import jax

    try:
        if "device" in traits:
            platform, number = traits["device"].split(":")
            device = {d.id: d for d in jax.local_devices(backend=platform)}[int(number)]
            return private.on_one_device(device)
        if "mesh" in traits:
            saved = traits["mesh"]
            present = {d.id: d for d in jax.devices(saved["platform"])}
            names, sizes = zip(*saved["axes"], strict=True)
            devices = np.array([present[i] for i in saved["ids"]]).reshape(sizes)
            axes = [tuple(axis) if isinstance(axis, list) else axis for axis in saved["spec"]]
            mesh = private.make_mesh(devices, names, saved["axis_types"])
            found: Sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
            return found
    except (KeyError, RuntimeError, ValueError):
        pass
    return None


def _is_cpu(device: Device) -> bool:
    return device.platform == "cpu"


def shard_reader(shard: Shard) -> Reader:
    """A reader of one addressable shard. Only the box asked for leaves an accelerator."""
    data = shard.data
    if _is_cpu(shard.device):
        return functools.partial(part_in, np.asarray(data))  # NumPy sees it in place
    if data.sharding.memory_kind != _default_memory(data.sharding):  # XLA cannot slice there
        return functools.partial(part_in, _to_host(data))

    def read(box: Box) -> Array:
        if box == whole(data.shape):
            return _to_host(data)
        with private.own_settings():
            corner = [np.int64(span.start) for span in box]
            bits: Array = np.asarray(_slicer()(data, corner, box_shape(box))).view(data.dtype)
        return bits

    return read


def _to_host(data: JaxArray) -> Array:
    """A copy of an array in host memory, which JAX does not cache.

    JAX keeps a host copy for as long as its array lives, so the copy is made from a temporary
    second handle.
    """
    jax = sys.modules["jax"]
    with private.own_settings():
        handle = jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])
        return np.asarray(handle)


@functools.cache
def _slicer() -> Callable[[JaxArray, list[np.int64], Shape], JaxArray]:
    """A function that cuts a box out of an array, compiled once for each shape of box."""
    jax = sys.modules["jax"]

    def cut(data: JaxArray, corner: list[np.int64], shape: Shape) -> object:
        width = 8 * data.dtype.itemsize
        is_float = jax.dtypes.issubdtype(data.dtype, np.floating)
        if is_float and jax.numpy.finfo(data.dtype).bits == width < 32:
            # XLA may widen such floats to move them, which changes the bits of a NaN.
            data = jax.lax.bitcast_convert_type(data, np.dtype(f"uint{width}"))
        return jax.lax.dynamic_slice(data, corner, shape)

    compiled: Callable[..., JaxArray] = jax.jit(cut, static_argnums=2)
    return compiled


def as_keys(data: JaxArray, kind: object) -> JaxArray:
    return _on_same_devices(lambda x: sys.modules["jax"].random.wrap_key_data(x, impl=kind), data)


def as_weak(data: JaxArray) -> JaxArray:
    return _on_same_devices(private.weakly_typed, data)


def _on_same_devices(retype: Callable[[JaxArray], JaxArray], data: JaxArray) -> JaxArray:
    """`retype(data)`, on the same devices and in the same memory."""
    if private.is_tracer(data):
        return retype(data)
    put: Callable[[JaxArray, Sharding], JaxArray] = sys.modules["jax"].device_put
    home = data.sharding
    with private.own_settings():
        if home.memory_kind == (usual := _default_memory(home)):
            return retype(data)
        return put(retype(put(data, home.with_memory_kind(usual))), home)
