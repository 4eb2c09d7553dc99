"""The `ArrayAdapter` for JAX's arrays, tracers and `ShapeDtypeStruct`s."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from typing import TypeGuard

import numpy as np

from .._libraries import jax_private as private
from .._libraries.jax_types import JaxArray, Sharding
from .adapter import ELSEWHERE
from .grid import Box, Shape, box_shape, overlap, part_in, within
from .jax_devices import as_keys, as_weak, asked_sharding, placement, saved_sharding, shard_reader
from .lazy import Reader
from .spec import Array, DType, Spec, Traits


def owns(leaf: object) -> TypeGuard[JaxArray]:
    jax = sys.modules.get("jax")  # it lacks these while it is being imported
    return isinstance(leaf, (getattr(jax, "Array", ()), getattr(jax, "ShapeDtypeStruct", ())))


def is_abstract(leaf: JaxArray) -> bool:
    return isinstance(leaf, sys.modules["jax"].ShapeDtypeStruct) or private.is_tracer(leaf)


def _is_key(leaf: JaxArray) -> bool:
    return not isinstance(leaf.dtype, np.dtype)


def spec(leaf: JaxArray) -> Spec:
    jax = sys.modules["jax"]
    traits = {} if is_abstract(leaf) else placement(leaf)
    if _is_key(leaf):
        names: list[object] = []

        def data_of(key: object) -> object:
            names.append(jax.random.key_impl(key))
            return jax.random.key_data(key)

        data = jax.eval_shape(data_of, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
        traits |= {"key_impl": str(names[0]), "key_rank": leaf.ndim}
        return Spec(tuple(data.shape), data.dtype, "jax", traits)
    if leaf.weak_type:
        traits["weak_type"] = True
    return Spec(tuple(leaf.shape), leaf.dtype, "jax", traits)


def tie_key(leaf: JaxArray) -> Hashable:
    return id(leaf)


def _target_sharding(traits: Traits, like: object) -> Sharding | None:
    if not owns(like) or private.is_tracer(like) or like.sharding is None:
        return saved_sharding(traits)
    if is_abstract(like):
        return asked_sharding(like.sharding, traits)
    return like.sharding if like.committed else None


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    padded = (*index, *[slice(None)] * (len(shape) - len(index)))
    return tuple(slice(*s.indices(n)[:2]) for s, n in zip(padded, shape, strict=True))


def reader(leaf: JaxArray) -> Reader:
    if leaf.is_deleted():
        raise ValueError("its buffer was deleted or donated")
    if private.is_unreduced(leaf.sharding):
        raise ValueError("its shards are terms of a sum; reshard() it to take the sum first")
    data = leaf
    if _is_key(leaf):
        with private.own_settings():
            data = sys.modules["jax"].random.key_data(leaf)
    shards = [
        (_box(shard.index, data.shape), shard_reader(shard))
        for shard in {str(shard.index): shard for shard in data.addressable_shards}.values()
    ]

    def read(box: Box) -> Array:
        parts = [(both, at, get) for at, get in shards if (both := overlap(box, at)) is not None]
        if len(parts) == 1 and parts[0][0] == box:
            return parts[0][2](within(box, parts[0][1]))
        out: Array = np.empty(box_shape(box), data.dtype)
        if sum(np.prod(box_shape(part)) for part, _, _ in parts) < out.size:
            raise ValueError(ELSEWHERE)
        for part, at, get in parts:
            out[within(part, box)] = get(within(part, at))
        return out

    return read


def cannot_hold(dtype: DType, traits: Traits) -> str | None:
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


def _with_traits(data: JaxArray, traits: Traits) -> JaxArray:
    if "key_impl" in traits:
        return as_keys(data, traits["key_impl"])
    return as_weak(data) if traits.get("weak_type") else data


def from_numpy(array: Array, traits: Traits, like: object) -> JaxArray:
    import jax

    sharding = _target_sharding(traits, like)
    if sharding is None or len(sharding.device_set) == 1:
        return _with_traits(jax.device_put(array, sharding), traits)
    return from_reader(lambda box: part_in(array, box), array.shape, traits, like)


def from_numpy_together(parts: Sequence[tuple[Array, Traits, object]]) -> list[JaxArray]:
    """`from_numpy` for arrays that each go to one device. One `device_put` is twice as fast."""
    import jax

    places = [_target_sharding(traits, like) for _, traits, like in parts]
    made = jax.device_put([array for array, _, _ in parts], places)
    return [_with_traits(data, traits) for data, (_, traits, _) in zip(made, parts, strict=True)]


def is_sharded(traits: Traits, like: object) -> bool:
    """Whether the array to be made is placed on several devices."""
    sharding = _target_sharding(traits, like)
    return sharding is not None and len(sharding.device_set) > 1


def from_reader(read: Reader, shape: Shape, traits: Traits, like: object) -> JaxArray:
    """A sharded array, for which only this process's shards are read, each once."""
    import jax

    loaded: dict[str, Array] = {}

    def shard(index: tuple[slice, ...]) -> Array:
        if str(index) not in loaded:
            loaded[str(index)] = read(_box(index, shape))
        return loaded[str(index)]

    return _with_traits(
        jax.make_array_from_callback(shape, _target_sharding(traits, like), shard), traits
    )


def spans_processes(leaf: object) -> bool:
    return owns(leaf) and not is_abstract(leaf) and not leaf.is_fully_addressable


def owners(leaf: JaxArray) -> list[tuple[Box, int]] | None:
    if not spans_processes(leaf):
        return None
    shape = spec(leaf).shape
    places = leaf.sharding.devices_indices_map(leaf.shape)
    return [(_box(index, shape), device.process_index) for device, index in places.items()]
