"""Whether two trees are the same in every respect, judged without the code under test."""

import dataclasses
import struct
import sys
from collections import deque
from collections.abc import Mapping

import numpy as np


def bits(array):
    if array.dtype.names:
        return [bits(array[name]) for name in array.dtype.names]
    return array.tolist() if array.dtype.kind == "T" else array.tobytes()


def assert_same(found, expected, path=""):
    assert type(found) is type(expected), f"{path}: {type(found)} is not {type(expected)}"
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        assert bits(found) == bits(expected), path
    elif torch and isinstance(expected, torch.Tensor):
        described = [(x.dtype, x.shape, x.requires_grad, x.device) for x in (found, expected)]
        assert described[0] == described[1], path
        raw = [x.detach().contiguous().reshape(-1).view(torch.uint8) for x in (found, expected)]
        assert torch.equal(*raw), path
    elif jax and isinstance(expected, jax.Array):
        assert found.aval == expected.aval, path
        keyed = jax.dtypes.issubdtype(expected.dtype, jax.dtypes.prng_key)
        raw = [np.asarray(jax.random.key_data(x) if keyed else x) for x in (found, expected)]
        assert_same(*raw, path)
    elif isinstance(expected, Mapping):
        assert_same(list(found), list(expected), f"{path} keys")
        for key, a, b in zip(expected, found.values(), expected.values(), strict=True):
            assert_same(a, b, f"{path}/{key!r}")
    elif isinstance(expected, list | tuple | deque):
        assert len(found) == len(expected), path
        for i, (a, b) in enumerate(zip(found, expected, strict=True)):
            assert_same(a, b, f"{path}/{i}")
    elif dataclasses.is_dataclass(expected) and not isinstance(expected, type):
        for field in dataclasses.fields(expected):
            name = field.name
            assert_same(getattr(found, name), getattr(expected, name), f"{path}/{name}")
    elif isinstance(expected, float):
        assert struct.pack("d", found) == struct.pack("d", expected), path
    elif isinstance(expected, complex):
        assert_same([found.real, found.imag], [expected.real, expected.imag], path)
    else:
        assert found == expected, path
