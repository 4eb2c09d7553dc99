"""The objects that only PyTorch or their own class can make, and so are read on opening.

They are sparse, quantized, nested and meta tensors, and what the user has allowed with
`torch.serialization.add_safe_globals`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ....core._libraries.torch_private import rebuilder
from ....core._runtime.text import printable
from ....core._warnings import warn
from .torch_pickle import Budget, Made, Name
from .torch_stand_ins import attributes, instance, stand_in, with_names
from .torch_tensors import FROM_TYPE, PARAMETER, REBUILD, Tensors, counts_of, quietly, strided_view
from .torch_walk import Mode, Recipe, RecipeMismatch

_WRAPPER = f"{REBUILD}wrapper_subclass"


def allowed_globals() -> dict[str, Any]:
    """What the user, or a library that they imported, has told PyTorch that a file may call."""
    listed = sys.modules["torch"].serialization.get_safe_globals()
    pairs = (x if isinstance(x, tuple) else (x, f"{x.__module__}.{x.__qualname__}") for x in listed)
    found = {name: thing for thing, name in pairs}
    # PyTorch allows its DTensor, but one cannot be used outside a job.
    distributed = sys.modules["torch"].distributed
    if distributed.is_available() and distributed.is_initialized():
        return found
    return {name: x for name, x in found.items() if not name.startswith("torch.distributed.")}


def _trying(name: str, make: Callable[..., object], *parts: object) -> Recipe:
    def finish(values: list[Any]) -> object:
        try:
            with quietly():
                return make(*values)
        except MemoryError:
            raise
        except Exception as error:  # other people's code raises every type there is
            reason = str(error).partition("\n")[0][:200]
            what = f"Rebuilding {name} failed with {type(error).__name__}: {reason}"
            warn(printable(f"{what}; it is a stand-in."))
            raise RecipeMismatch from None

    return Recipe(parts, finish, Mode.REAL, picky=True)


def _sparse(layout: object, data: tuple[Any, ...]) -> object:
    """PyTorch's own function leaves the check of the indices to `torch.load`."""
    torch = sys.modules["torch"]
    if layout is not torch.sparse_coo:
        return torch.sparse_compressed_tensor(*data, layout=layout, check_invariants=True)
    coalesced = data[3] if len(data) > 3 else None
    return torch.sparse_coo_tensor(*data[:3], check_invariants=True, is_coalesced=coalesced)


def _quantized(*args: Any) -> object:
    """PyTorch would grow a storage that is too short, and leave the new bytes as they were."""
    storage = args[0].untyped()
    size = storage.nbytes()
    tensor = rebuilder("qtensor")(*args)
    if storage.nbytes() != size:
        raise ValueError("it needs more bytes than its storage has")
    return tensor


def _from_host(data: Any, dtype: object, device: object, requires_grad: bool) -> object:
    torch = sys.modules["torch"]
    tensor = data if torch.is_tensor(data) else torch.from_numpy(data)
    return tensor.to(dtype=dtype).requires_grad_(requires_grad)


_MAKERS: dict[str, Callable[..., object]] = {
    "sparse_tensor": _sparse,
    "nested_tensor": lambda *args: rebuilder("nested_tensor")(*args),
    "meta_tensor_no_storage": lambda *args: rebuilder("meta_tensor_no_storage")(*args),
    "device_tensor_from_numpy": _from_host,
    "device_tensor_from_cpu_tensor": _from_host,
}


def special_tensor(node: Made, mode: Mode, tensors: Tensors) -> Iterator[Recipe]:
    kind = node.name.removeprefix(REBUILD) if node.name.startswith(REBUILD) else ""
    if kind == "meta_tensor_no_storage" and mode is Mode.INSIDE:  # it could not be saved
        described = zip(("dtype", "shape"), node.args, strict=False)
        yield stand_in(instance("torch:Tensor"), [("device", "meta"), *described])
    elif kind in _MAKERS:
        yield _trying("a tensor", _MAKERS[kind], *node.args)
    elif kind == "qtensor" and len(node.args) > 4 and (view := strided_view(*node.args[:4])):
        tensors.declare(view, reach=True)
        yield _trying("a quantized tensor", _quantized, *node.args)
    elif node.name in PARAMETER and len(node.args) > 1:
        needs_grad = node.args[1] is True

        def parameter(parts: list[Any]) -> object:
            try:
                return sys.modules["torch"].nn.Parameter(parts[0], needs_grad)
            except (AttributeError, RuntimeError, TypeError):
                raise RecipeMismatch from None

        if mode is not Mode.INSIDE:
            yield Recipe(node.args[:1], parameter, Mode.REAL, picky=True)
        yield Recipe(node.args[:1], lambda parts: parts[0], Mode.INSIDE)


def tensor_subclass(node: Made, allowed: Mapping[str, Any], budget: Budget) -> Iterator[Recipe]:
    """The real tensor if its class is allowed. Else a stand-in that holds its attributes."""
    args = node.args
    if node.name == _WRAPPER and args:
        args = node.callee, args[0], args, None
    elif node.name not in FROM_TYPE:
        return
    if len(args) != 4 or type(args[1]) is not Name or type(args[2]) is not tuple:
        return
    name, base, state = args[1], Made(args[0], args[2]), args[3]
    wraps = base.name == _WRAPPER
    if wraps and (len(base.args) != 8 or counts_of(base.args[2]) is None):
        return
    if name == Name("torch", "Tensor") and not wraps:  # as a sparse one with attributes is
        yield Recipe([base], lambda parts: parts[0], Mode.INSIDE)
    if (cls := allowed.get(name.dotted)) is not None:

        def make(held: Any, state: object) -> object:
            if wraps:
                held = rebuilder("wrapper_subclass")(cls, *held[:5], "cpu", held[5])
            return rebuilder("from_type_v2")(lambda: held, cls, (), state)

        yield _trying(name.dotted, make, (*base.args[1:6], base.args[7]) if wraps else base, state)
    own = attributes(state, budget)
    if wraps:
        about = {"dtype": base.args[1], "shape": Made(Name("torch", "Size"), base.args[2:3])}
        entries = with_names([], (own | {k: x for k, x in about.items() if k not in own}).items())
    else:
        entries = with_names([("data", base)], own.items())
    yield stand_in(instance(name.id), entries)


def allowed_object(node: Made, callee: Any) -> Recipe:
    """Follows the pickle as Python would, for a class or function that the user allowed."""

    def make(args: Any, keywords: Any, items: list[object], pairs: list[Any], state: Any) -> object:
        keywords = keywords or {}
        made = callee.__new__(callee, *args, **keywords) if node.new else callee(*args)
        for item in items:
            made.append(item)
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            made[key] = value
        if state is not None and hasattr(made, "__setstate__"):
            made.__setstate__(state)
        elif state is not None:
            table, slots = state if type(state) is tuple else (state, None)
            if table:
                vars(made).update(table)
            for slot, value in (slots or {}).items():
                setattr(made, slot, value)
        return made

    parts = node.args, node.keywords, node.items or [], node.pairs or [], node.state
    return _trying(node.name, make, *parts)
