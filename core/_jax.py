"""JAX arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ._grid import Box, Shape, box_shape, overlap, view, within
from ._lazy import Reader
from ._spec import Array, DType, Spec


def owns(leaf: Any) -> bool:
    jax: Any = sys.modules.get("jax")
    return hasattr(jax, "ShapeDtypeStruct") and isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct))


def is_abstract(leaf: Any) -> bool:
    jax = sys.modules["jax"]
    return isinstance(leaf, (jax.ShapeDtypeStruct, jax.core.Tracer))


def _is_key(leaf: Any) -> bool:
    return not isinstance(leaf.dtype, np.dtype)


def spec(leaf: Any) -> Spec:
    jax = sys.modules["jax"]
    traits = {} if is_abstract(leaf) else _placement(leaf)
    if _is_key(leaf):
        names: list[Any] = []

        def data_of(key: Any) -> Any:
            names.append(jax.random.key_impl(key))
            return jax.random.key_data(key)

        data = jax.eval_shape(data_of, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
        traits |= {"key_impl": str(names[0]), "key_rank": leaf.ndim}
        return Spec(tuple(data.shape), data.dtype, "jax", traits)
    if leaf.weak_type:
        traits["weak_type"] = True
    return Spec(tuple(leaf.shape), leaf.dtype, "jax", traits)


def _placement(leaf: Any) -> dict[str, Any]:
    sharding = leaf.sharding
    if isinstance(sharding, sys.modules["jax"].sharding.NamedSharding):
        mesh = sharding.mesh
        return {
            "mesh": {
                "platform": mesh.devices.flat[0].platform,
                "ids": [device.id for device in mesh.devices.flat],
                "axes": [[str(name), size] for name, size in mesh.shape.items()],
                "axis_types": [kind.name for kind in mesh.axis_types],
                "spec": [list(axis) if isinstance(axis, tuple) else axis for axis in sharding.spec],
            }
        }
    if leaf.committed and len(sharding.device_set) == 1:
        (device,) = sharding.device_set
        return {"device": f"{device.platform}:{device.id}"}
    return {}


def _saved_sharding(traits: Mapping[str, Any]) -> Any:
    """The placement that was saved, if this process has those devices."""
    if not traits:
        return None
    import jax

    try:
        if "device" in traits:
            platform, number = traits["device"].split(":")
            device = {d.id: d for d in jax.local_devices(backend=platform)}[int(number)]
            return jax.sharding.SingleDeviceSharding(device)
        if "mesh" in traits:
            saved = traits["mesh"]
            present = {d.id: d for d in jax.devices(saved["platform"])}
            names, sizes = zip(*saved["axes"], strict=True)
            devices = np.array([present[i] for i in saved["ids"]]).reshape(sizes)
            kinds = tuple(jax.sharding.AxisType[name] for name in saved["axis_types"])
            axes = [tuple(axis) if isinstance(axis, list) else axis for axis in saved["spec"]]
            mesh = jax.sharding.Mesh(devices, names, axis_types=kinds)
            return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
    except (KeyError, RuntimeError, ValueError):
        pass
    return None


def _target_sharding(traits: Mapping[str, Any], like: Any) -> Any:
    if not owns(like) or like.sharding is None:
        return _saved_sharding(traits)
    return like.sharding if is_abstract(like) or like.committed else None


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    padded = (*index, *[slice(None)] * (len(shape) - len(index)))
    return tuple(slice(*s.indices(n)[:2]) for s, n in zip(padded, shape, strict=True))


def reader(leaf: Any) -> Reader:
    if leaf.is_deleted():
        raise ValueError("its buffer was deleted or donated")
    data = sys.modules["jax"].random.key_data(leaf) if _is_key(leaf) else leaf
    # On the CPU, NumPy sees a shard in place. Elsewhere only the box asked for leaves the device.
    shards = [
        (_box(s.index, data.shape), np.asarray(s.data) if s.device.platform == "cpu" else s.data)
        for s in {str(s.index): s for s in data.addressable_shards}.values()
    ]

    def read(box: Box) -> Array:
        parts = [
            (both, at, shard) for at, shard in shards if (both := overlap(box, at)) is not None
        ]
        if len(parts) == 1 and parts[0][0] == box:
            return np.asarray(view(parts[0][2], within(box, parts[0][1])))
        out: Array = np.empty(box_shape(box), data.dtype)
        if sum(np.prod(box_shape(part)) for part, _, _ in parts) < out.size:
            raise ValueError("part of it is on other hosts")
        for part, at, shard in parts:
            out[within(part, box)] = np.asarray(shard[within(part, at)])
        return out

    return read


def cannot_hold(dtype: DType, traits: Mapping[str, Any]) -> str | None:
    """Why JAX would not keep an array of this dtype as it is, if so."""
    import jax

    try:
        kept = jax.dtypes.canonicalize_dtype(dtype)
        jax.dtypes.result_type(kept)  # raises for strings, dates and the like
    except TypeError:
        return f"JAX has no dtype {dtype}"
    if not dtype.isnative:
        return f"JAX has no dtype {dtype}"
    if kept != dtype:
        return (
            f"JAX would truncate {dtype} to {kept}; "
            "call jax.config.update('jax_enable_x64', True) first"
        )
    if "key_impl" in traits:
        try:
            jax.eval_shape(lambda: jax.random.key(0, impl=traits["key_impl"]))
        except ValueError:
            return f"this JAX has no random keys of the kind {traits['key_impl']}"
        if dtype != np.uint32:
            return f"JAX has no random keys made of {dtype}"
    return None


def _finish(data: Any, traits: Mapping[str, Any]) -> Any:
    import jax

    if "key_impl" in traits:
        return jax.random.wrap_key_data(data, impl=traits["key_impl"])
    if traits.get("weak_type"):
        convert = jax.lax.convert_element_type_p
        return convert.bind(data, new_dtype=data.dtype, weak_type=True, sharding=None)
    return data


def from_numpy(array: Array, traits: Mapping[str, Any], like: Any) -> Any:
    import jax

    sharding = _target_sharding(traits, like)
    if sharding is None or len(sharding.device_set) == 1:
        return _finish(jax.device_put(array, sharding), traits)
    return from_reader(lambda box: view(array, box), array.shape, traits, like)


def from_numpy_together(parts: list[tuple[Array, Mapping[str, Any], Any]]) -> list[Any]:
    """As `from_numpy`, for arrays that each go to one device. One call is twice as quick."""
    import jax

    places = [_target_sharding(traits, like) for _, traits, like in parts]
    made = jax.device_put([array for array, _, _ in parts], places)
    return [_finish(data, traits) for data, (_, traits, _) in zip(made, parts, strict=True)]


def is_sharded(traits: Mapping[str, Any], like: Any) -> bool:
    """Whether the array to be made lies on several devices."""
    sharding = _target_sharding(traits, like)
    return sharding is not None and len(sharding.device_set) > 1


def from_reader(
    read: Callable[[Box], Array], shape: Shape, traits: Mapping[str, Any], like: Any
) -> Any:
    """A sharded array, for which only this process's shards are read, each once."""
    import jax

    loaded: dict[str, Array] = {}

    def shard(index: tuple[slice, ...]) -> Array:
        if str(index) not in loaded:
            loaded[str(index)] = read(_box(index, shape))
        return loaded[str(index)]

    return _finish(
        jax.make_array_from_callback(shape, _target_sharding(traits, like), shard), traits
    )


def spans_processes(leaf: Any) -> bool:
    return owns(leaf) and not is_abstract(leaf) and not leaf.is_fully_addressable


def owners(leaf: Any) -> list[tuple[Box, int]] | None:
    """For an array that spans processes: every shard's box, and a process that holds it."""
    if not spans_processes(leaf):
        return None
    shape = spec(leaf).shape
    places = leaf.sharding.devices_indices_map(leaf.shape)
    return [(_box(index, shape), device.process_index) for device, index in places.items()]
