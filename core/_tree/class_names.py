"""Names for classes and functions, and finding a class that is already loaded."""

from __future__ import annotations

import functools
import inspect
import sys
from types import MappingProxyType, MethodType, ModuleType
from typing import Any, TypeGuard
from weakref import WeakValueDictionary

from .._released import own_class, present_modules, stored_name
from .registry import REGISTERED

# Classes that this process saved and that no module lists, such as those made in a function.
_UNLISTED: WeakValueDictionary[str, type] = WeakValueDictionary()


def _qualified(thing: Any) -> str:
    name = getattr(thing, "__qualname__", None) or thing.__name__
    module = getattr(thing, "__module__", None) or type(thing).__module__
    return stored_name(str(module), name)


def class_id(cls: type) -> str:
    """The name under which a file knows `cls`."""
    name = _qualified(cls)
    if _listed(name) is None:
        _UNLISTED[name] = cls
    return name


def _is_class(thing: object) -> TypeGuard[type]:
    return issubclass(type(thing), type)  # isinstance() would ask a proxy for its __class__


def _listed(name: str) -> type | None:
    """The class that a loaded module holds under this stored name, or None."""
    homes = present_modules(name.partition(":")[0])
    found = (_listed_in(sys.modules.get(home), name) for home in homes)
    return next((x for x in found if x is not None), None)


def _listed_in(module: object, name: str) -> type | None:
    if not issubclass(type(module), ModuleType):
        return None
    # Only tables are read. Attribute access could make a lazy module import something.
    table = object.__getattribute__(module, "__dict__")
    found: Any = None
    for part in name.partition(":")[2].split("."):
        found = table.get(part)
        if not _is_class(found):
            return None
        table = vars(found)
    return found if _qualified(found) == name else None


def find_class(name: str) -> type | None:
    """The loaded class of that name, or one of ours. Nothing else is imported or called."""
    for known in (MappingProxyType, own_class(name)):
        if _is_class(known) and _qualified(known) == name:
            return known
    found = _listed(name) or _UNLISTED.get(name) or _aliased(name)
    # A class with a finalizer is refused, since making an instance would run its code.
    return None if found is None or any("__del__" in vars(c) for c in found.__mro__) else found


def _aliased(name: str) -> type | None:
    """A registered class, or one bound to another name, as in `P = namedtuple("Point", ...)`."""
    module = sys.modules.get(name.partition(":")[0])
    table = object.__getattribute__(module, "__dict__") if type(module) is ModuleType else {}
    candidates = [*reversed(REGISTERED), *table.values()]
    return next((x for x in candidates if _is_class(x) and _qualified(x) == name), None)


def function_id(thing: object) -> str | None:
    """The name of a function, a class or a wrapper of one. None for anything else."""
    if isinstance(thing, functools.partial):
        return f"partial({function_id(thing.func) or _qualified(type(thing.func))})"
    if callable(thing) and isinstance(getattr(thing, "__name__", None), str):
        return _qualified(thing)
    # The copy of a function that JAX has compiled has no name.
    return _qualified(type(thing)) if inspect.isroutine(thing) else None


def is_uncalled(leaf: object) -> bool:
    """Whether `leaf` is a method such as `model.state_dict`, which the user forgot to call."""
    names = "state_dict", "parameters", "named_parameters", "get_weights"
    return type(leaf) is MethodType and getattr(leaf, "__name__", None) in names
