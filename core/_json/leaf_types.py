"""The leaves, other than arrays and JSON's own, that can be stored."""

from __future__ import annotations

import base64
import collections
import datetime as dt
import decimal
import fractions
import functools
import operator
import os
import pathlib
import random
import re
import struct
import sys
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._arrays.dtypes import dtype_from_json, dtype_to_json
from .._tree.registry import JAX_BUILTINS, REGISTERED_LEAVES

MAX_INT_BITS = 1 << 20
MAX_COLLISIONS = 1000

_T = TypeVar("_T")


class LeafForm(NamedTuple):
    """How one type is stored: `encode` gives simpler values, and `decode` takes them back."""

    name: str
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]


DECODERS: dict[str, Callable[[Any], object]] = {}
"""The decode functions given to `register_leaf`, by name."""


def register_leaf(
    cls: type, name: str, encode: Callable[[Any], object], decode: Callable[[Any], object]
) -> None:
    """Let `save` and `restore` handle the instances of a class as leaves.

    `encode` turns an instance into anything that can be stored, and `decode` turns that back.
    The file holds `name`, so register the same name in the program that restores. The encoded
    value goes into the manifest: make a class that holds large arrays a node instead.

    >>> import pytree_nb as pt
    >>> class Vocabulary:
    ...     def __init__(self, words): self.words = words
    >>> pt.register_leaf(Vocabulary, "vocabulary", lambda v: v.words, Vocabulary)
    >>> pt.save(Vocabulary(["a", "b"]), "vocabulary.h5")
    >>> pt.restore("vocabulary.h5").words
    ['a', 'b']
    """
    if not (isinstance(cls, type) and isinstance(name, str) and name):
        raise TypeError("register_leaf() takes a class, then a name that is not empty.")
    if not (callable(encode) and callable(decode)):
        raise TypeError("register_leaf() takes two functions, encode and decode, after the name.")
    if cls in JAX_BUILTINS or cls in _FORMS:
        raise ValueError(f"{cls.__name__} is stored exactly as it is, and cannot be registered.")
    for other, (taken, _) in REGISTERED_LEAVES.items():
        # A class of the same name is the same class, from a cell that was run again.
        if taken == name and repr(other) != repr(cls):
            raise ValueError(f"The name {name!r} is already registered, for {other!r}.")
    REGISTERED_LEAVES[cls] = name, encode
    DECODERS[name] = decode


def to_base64(data: Any) -> str:
    return base64.b64encode(data).decode("ascii")


def from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _bounded(number: int) -> int:
    if number.bit_length() > MAX_INT_BITS:
        raise ValueError(f"an integer has more than the limit of {MAX_INT_BITS:,} bits")
    return number


def _require_cheap(value: Any) -> Any:
    """Return `value`, or raise if it holds something that is small in a file but huge to iterate.

    Examples are a range, and an array that has several axes or items of zero bytes.
    """
    cls = type(value)
    if cls in (list, tuple, dict):
        for part in value.values() if cls is dict else value:
            _require_cheap(part)
    elif cls is range or (hasattr(value, "ndim") and value.ndim > (1 if value.itemsize else 0)):
        raise TypeError(f"a value cannot hold this {cls.__name__}")
    return value


def require_list(value: list[_T]) -> list[_T]:
    if type(value) is not list:
        raise TypeError(f"expected a list, found {type(value).__name__}")
    return value


def require_few_collisions(items: Sequence[_T]) -> Sequence[_T]:
    """Refuse keys with many equal hashes, since building a dict of them takes quadratic time."""
    if len(items) > MAX_COLLISIONS and {*map(type, items)} != {str}:  # text has a keyed hash
        (_, most), *_ = collections.Counter(map(hash, items)).most_common(1)
        if most > MAX_COLLISIONS:
            raise ValueError(f"more than the limit of {MAX_COLLISIONS:,} keys have the same hash")
    return items


def _members(value: Iterable[_T]) -> Sequence[_T]:
    return require_few_collisions(sorted(value, key=repr))


def _pattern(parts: tuple[str, int]) -> re.Pattern[str]:
    try:
        return re.compile(parts[0], parts[1] & 378)
    except re.error:  # such as the syntax of a newer Python
        raise LookupError(parts[0]) from None


@functools.cache
def _zone_names() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()


def _zone(key: str) -> dt.tzinfo:
    import zoneinfo

    if key not in _zone_names():
        raise LookupError(key)
    return zoneinfo.ZoneInfo(key)


def _path_form(cls: type, pure: type) -> LeafForm:
    native = (cls is pathlib.WindowsPath) == (os.name == "nt")
    return LeafForm(cls.__name__, str, cls if native else pure)


def _fields(*names: str) -> Callable[[object], list[object]]:
    return lambda value: [getattr(value, name) for name in names]


_DAY, _CLOCK = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")
_SEEDS = ("entropy", "spawn_key", "pool_size", "n_children_spawned")
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def _python_random(state: tuple[object, ...]) -> random.Random:
    generator = random.Random(0)
    generator.setstate(state)
    return generator


def _seed_sequence(fields: list[Any]) -> np.random.SeedSequence:
    entropy = (
        _require_cheap(fields)[0] if type(fields[0]) in (list, tuple, np.ndarray) else [fields[0]]
    )
    words = sum(1 + operator.index(x).bit_length() // 32 for x in (*entropy, *fields[1]))
    if fields[2] > 256 or words > 4096:
        raise ValueError("a SeedSequence is too large")
    return np.random.SeedSequence(**dict(zip(_SEEDS, fields, strict=True)))


def _bit_generator(parts: list[object]) -> np.random.BitGenerator:
    state, seeds = _require_cheap(parts)
    if seeds is not None and type(seeds) is not np.random.SeedSequence:
        raise LookupError(seeds)
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise LookupError(state["bit_generator"])
    # NumPy indexes its buffers with these and does not check them.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a random generator's position is out of range")
    generator: np.random.BitGenerator = getattr(np.random, state["bit_generator"])(seeds or 0)
    generator.state = state
    return generator


def _random_state(state: dict[str, object]) -> np.random.RandomState:
    generator = np.random.RandomState(_bit_generator([state, None]))
    generator.set_state(state)
    return generator


def _torch_attribute(name: str, kind: str) -> object:
    torch = sys.modules["torch"]
    if not isinstance(vars(torch).get(name), getattr(torch, kind)):
        raise LookupError(name)
    return vars(torch)[name]


def _torch_generator(parts: list[object]) -> object:
    torch = sys.modules["torch"]
    try:
        generator = torch.Generator(parts[0])
    except RuntimeError:
        raise LookupError(parts[0]) from None
    return generator.set_state(torch.from_numpy(parts[1]))


def _strings(parts: tuple[list[int], list[str]]) -> object:
    texts = [*map(str.__str__, require_list(parts[1]))]
    return np.array(texts, np.dtypes.StringDType()).reshape(require_list(parts[0]))


_FORMS: dict[type, LeafForm] = {
    int: LeafForm("int", lambda x: hex(_bounded(x)), lambda x: _bounded(int(x, 16))),
    float: LeafForm(
        "float",
        lambda x: struct.pack(">d", x).hex(),
        lambda x: struct.unpack(">d", bytes.fromhex(x))[0],
    ),
    # Only for text with surrogates, which JSON would join into other characters.
    str: LeafForm(
        "str", lambda x: [ord(c) for c in x], lambda x: "".join(map(chr, require_list(x)))
    ),
    complex: LeafForm("complex", _fields("real", "imag"), lambda x: complex(*require_list(x))),
    bytes: LeafForm("bytes", to_base64, from_base64),
    bytearray: LeafForm("bytearray", to_base64, lambda x: bytearray(from_base64(x))),
    set: LeafForm("set", _members, lambda x: set(_members(require_list(x)))),
    frozenset: LeafForm("frozenset", _members, lambda x: frozenset(_members(require_list(x)))),
    range: LeafForm("range", _fields("start", "stop", "step"), lambda x: range(*require_list(x))),
    slice: LeafForm("slice", _fields("start", "stop", "step"), lambda x: slice(*require_list(x))),
    type(...): LeafForm("ellipsis", lambda _: None, lambda _: ...),
    pathlib.PurePosixPath: LeafForm("PurePosixPath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: LeafForm("PureWindowsPath", str, pathlib.PureWindowsPath),
    pathlib.PosixPath: _path_form(pathlib.PosixPath, pathlib.PurePosixPath),
    pathlib.WindowsPath: _path_form(pathlib.WindowsPath, pathlib.PureWindowsPath),
    dt.date: LeafForm("date", _fields(*_DAY), lambda x: dt.date(*require_list(x))),
    dt.time: LeafForm(
        "time", _fields(*_CLOCK, "fold"), lambda x: dt.time(*x[:5]).replace(fold=x[5])
    ),
    dt.datetime: LeafForm(
        "datetime",
        _fields(*_DAY, *_CLOCK, "fold"),
        lambda x: dt.datetime(*x[:8]).replace(fold=x[8]),
    ),
    dt.timedelta: LeafForm(
        "timedelta",
        _fields("days", "seconds", "microseconds"),
        lambda x: dt.timedelta(*require_list(x)),
    ),
    dt.timezone: LeafForm(
        "timezone", lambda x: [*x.__getinitargs__()], lambda x: dt.timezone(*require_list(x))
    ),
    decimal.Decimal: LeafForm("Decimal", str, decimal.Decimal),
    fractions.Fraction: LeafForm(
        "Fraction",
        _fields("numerator", "denominator"),
        lambda x: fractions.Fraction(operator.index(x[0]), x[1]),
    ),
    uuid.UUID: LeafForm("UUID", str, uuid.UUID),
    re.Pattern: LeafForm("Pattern", _fields("pattern", "flags"), _pattern),
    random.Random: LeafForm("Random", random.Random.getstate, _python_random),
    np.str_: LeafForm("numpy.str_", str.__str__, lambda x: np.str_(str.__str__(x))),
    np.bytes_: LeafForm("numpy.bytes_", to_base64, lambda x: np.bytes_(from_base64(x))),
}

# Types whose modules are slow to import, by top-level package and class name.
_BITS = LeafForm("numpy.BitGenerator", _fields("state", "seed_seq"), _bit_generator)
_LATE_FORMS: dict[tuple[str, str], LeafForm] = {
    ("zoneinfo", "ZoneInfo"): LeafForm("ZoneInfo", lambda x: str.__str__(x.key), _zone),
    ("numpy", "SeedSequence"): LeafForm("numpy.SeedSequence", _fields(*_SEEDS), _seed_sequence),
    **{("numpy", name): _BITS for name in _BIT_GENERATORS},
    ("numpy", "Generator"): LeafForm(
        "numpy.Generator", lambda x: x.bit_generator, lambda x: np.random.Generator(x)
    ),
    ("numpy", "RandomState"): LeafForm(
        "numpy.RandomState", lambda x: x.get_state(legacy=False), _random_state
    ),
    ("torch", "dtype"): LeafForm(
        "torch.dtype", lambda x: str(x).split(".")[1], lambda x: _torch_attribute(x, "dtype")
    ),
    ("torch", "device"): LeafForm("torch.device", str, lambda x: sys.modules["torch"].device(x)),
    ("torch", "Size"): LeafForm(
        "torch.Size", list, lambda x: sys.modules["torch"].Size(require_list(x))
    ),
    ("torch", "Generator"): LeafForm(
        "torch.Generator", lambda x: [str(x.device), x.get_state().numpy()], _torch_generator
    ),
    ("jax", "_ScalarMeta"): LeafForm(
        "jax.scalar_type",
        lambda x: dtype_to_json(x.dtype),
        lambda x: vars(sys.modules["jax.numpy"])[dtype_from_json(x).name.replace("bool", "bool_")],
    ),
    ("jax", "P"): LeafForm(
        "jax.PartitionSpec",
        list,
        lambda x: sys.modules["jax.sharding"].PartitionSpec(*require_list(x)),
    ),
}
_LATE_FORMS["jax", "PartitionSpec"] = _LATE_FORMS["jax", "P"]

_PLAIN_TYPES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        *(bool, int, float, complex, str, bytes, tuple, list, dict, set, frozenset),
        *(collections.Counter, collections.OrderedDict, collections.deque),
    )
}
_TYPE = LeafForm("type", lambda x: x.__name__, _PLAIN_TYPES.__getitem__)
_DTYPE = LeafForm("numpy.dtype", dtype_to_json, dtype_from_json)
_SCALAR_TYPE = LeafForm(
    "numpy.scalar_type", lambda x: dtype_to_json(np.dtype(x)), lambda x: dtype_from_json(x).type
)
_STRINGS = LeafForm("numpy.strings", lambda x: [list(x.shape), x.ravel().tolist()], _strings)

FORMS_BY_NAME = {
    form.name: form
    for form in (*_FORMS.values(), *_LATE_FORMS.values(), _TYPE, _DTYPE, _SCALAR_TYPE, _STRINGS)
}


def form_of(value: Any) -> LeafForm | None:
    """How `value` is stored, or None if its type has no built-in form."""
    cls = type(value)
    package = cls.__module__.partition(".")[0].removesuffix("lib")  # jaxlib counts as jax
    if form := _FORMS.get(cls) or _LATE_FORMS.get((package, cls.__name__)):
        return form
    if isinstance(value, np.dtype):
        return _DTYPE
    if cls is np.ndarray and value.dtype.kind == "T" and value.dtype == np.dtypes.StringDType():
        return _STRINGS
    if isinstance(value, type):
        if _PLAIN_TYPES.get(value.__name__) is value:
            return _TYPE
        if issubclass(value, np.generic) and not value.__subclasses__() and value is not np.object_:
            return _SCALAR_TYPE
    return None
