"""The parts of JAX's objects that we use, as protocols, since JAX need not be installed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import numpy as np


class Memory(Protocol):
    kind: str


class Device(Protocol):
    id: int
    platform: str
    process_index: int

    def default_memory(self) -> Memory: ...
    def addressable_memories(self) -> Sequence[Memory]: ...


class Sharding(Protocol):
    device_set: Collection[Device]
    addressable_devices: Collection[Device]
    memory_kind: str | None

    def with_memory_kind(self, kind: str) -> Sharding: ...
    def devices_indices_map(self, shape: tuple[int, ...]) -> Mapping[Device, tuple[slice, ...]]: ...


class DeviceGrid(Protocol):
    """A NumPy array of devices."""

    flat: Sequence[Device]


class Mesh(Protocol):
    devices: DeviceGrid
    axis_names: tuple[str, ...]
    shape: Mapping[str, int]
    shape_tuple: tuple[tuple[str, int], ...]


class NamedSharding(Sharding, Protocol):
    mesh: Mesh
    spec: Sequence[object]


class Shard(Protocol):
    index: tuple[slice, ...]
    data: JaxArray
    device: Device


class JaxArray(Protocol):
    """A `jax.Array`. A tracer or a `ShapeDtypeStruct` has only the first few of these."""

    shape: tuple[int, ...]
    ndim: int
    dtype: np.dtype[np.generic]
    weak_type: bool
    sharding: Sharding
    committed: bool
    addressable_shards: Sequence[Shard]
    is_fully_addressable: bool

    def is_deleted(self) -> bool: ...
