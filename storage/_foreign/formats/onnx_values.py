"""The ways in which ONNX encodes an array's values, each as the plain bytes that they stand for."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....core._arrays.memory import as_bytes, as_opaque
from ....core._arrays.spec import Array, Spec
from ..._errors import Damage
from ..byte_runs import Bytes, Fetch
from ..strided_array import Strided
from .onnx_wire import varints

MISFIT = "its shape does not fit its size"


@dataclass(frozen=True)
class Held:
    """Bytes that were scattered over the file, and are now in memory."""

    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def fetcher(self) -> Fetch:
        return lambda start, size: np.frombuffer(self.data, np.uint8, size, start).copy()


def _decoded_once(decode: Callable[[], Array]) -> Fetch:
    """A fetcher for an encoding in which no part can be found without the rest."""
    lock, whole = threading.Lock(), functools.cache(decode)

    def fetch(start: int, size: int) -> Array:
        with lock:
            data = as_bytes(whole())
        return data[start : start + size].copy()

    return fetch


@dataclass(frozen=True)
class Varints:
    """Numbers of `width` bytes, each stored as a varint."""

    stored: Bytes
    width: int
    size: int

    def fetcher(self) -> Fetch:
        return _decoded_once(self._decode)

    def _decode(self) -> Array:
        values = varints(self.stored.fetcher()(0, self.stored.size), np.dtype(f"<u{self.width}"))
        if values.nbytes != self.size:
            raise Damage(MISFIT)
        return values


@dataclass(frozen=True)
class Bits:
    """`size` values of under a byte, packed from the lowest bit up. Each becomes one byte."""

    stored: Bytes
    bits: int
    size: int

    def fetcher(self) -> Fetch:
        stored = self.stored.fetcher()
        group = 8 // math.gcd(8, self.bits)  # values that fill whole bytes
        width = group * self.bits // 8

        def fetch(start: int, size: int) -> Array:
            first, groups = start // group * width, -(-(start % group + size) // group)
            packed = np.zeros(groups * width, np.uint8)
            data = stored(first, min(len(packed), self.stored.size - first))
            packed[: len(data)] = data
            words = sum(packed[i::width].astype(np.uint32) << 8 * i for i in range(width))
            out = np.empty(groups * group, np.uint8)
            for i in range(group):
                out[i::group] = words >> i * self.bits & (1 << self.bits) - 1
            return out[start % group :][:size]

        return fetch


@dataclass(frozen=True)
class Scattered:
    """A sparse array. `indices` has a row of coordinates, or a flat index, for each value."""

    values: Strided
    indices: Strided
    spec: Spec

    @property
    def size(self) -> int:
        return self.spec.nbytes

    def fetcher(self) -> Fetch:
        return _decoded_once(self._decode)

    def _decode(self) -> Array:
        indices, out = np.asarray(self.indices), np.zeros(self.spec.size, self.spec.dtype)
        if indices.ndim == 2:
            indices = np.ravel_multi_index(tuple(indices.T), self.spec.shape)
        if indices.shape != self.values.shape or indices.min(initial=0) < 0:
            raise Damage("its indices do not fit its values")
        as_opaque(out)[indices] = as_opaque(np.asarray(self.values))
        return out
