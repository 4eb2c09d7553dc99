"""Every call of JAX that is private, or that differs among the releases that we support."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from .jax_types import JaxArray, Mesh, Sharding
from .lookup import private, warn_of_lost_registry


class Registration(NamedTuple):
    """The functions with which JAX opens and builds the nodes of one class."""

    flatten: Callable[[object], tuple[Sequence[object], object]]
    flatten_with_keys: Callable[[object], tuple[Sequence[tuple[object, object]], object]]
    unflatten: Callable[[object, list[object]], object]


def is_registered(cls: type) -> bool:
    """Whether someone registered `cls` with JAX. A plain namedtuple does not count."""
    registry: Any = private("jax.tree_util", "default_registry")
    if hasattr(registry, "flatten_one_level_with_keys"):
        if isinstance(table := _table(), dict):
            return cls in table
        util = sys.modules["jax.tree_util"]
        if hasattr(util, "is_tree_node") and hasattr(util.PyTreeDef, "from_node_data_and_children"):
            named = issubclass(cls, tuple) and hasattr(cls, "_fields")
            return util.is_tree_node(cls) and (not named or _keeps_static_data(cls))
    warn_of_lost_registry("jax", cls)
    return False


def _table() -> object | None:
    """JAX's private table of registered classes, in the releases that have one.

    Those releases need it, since their treedefs build even a registered namedtuple as a plain one.
    """
    return private("jax._src.tree_util", "_registry")


def _treedef(cls: type, aux: object, count: int) -> Any:
    util = sys.modules["jax.tree_util"]
    leaves = [util.tree_structure(0)] * count
    return util.PyTreeDef.from_node_data_and_children(util.default_registry, (cls, aux), leaves)


def _keeps_static_data(cls: type) -> bool:
    """Whether JAX keeps static data for a namedtuple, as it does only for a registered one."""
    return _treedef(cls, (cls,), 0).node_data()[1] is not None


def registration(cls: type) -> Registration:
    """How JAX opens and builds the nodes of a class that `is_registered`."""
    registry, table = sys.modules["jax.tree_util"].default_registry, _table()

    def unflatten(aux: object, children: list[object]) -> object:
        if isinstance(table, dict):
            return table[cls].from_iter(aux, tuple(children))
        return _treedef(cls, aux, len(children)).unflatten(children)

    return Registration(registry.flatten_one_level, registry.flatten_one_level_with_keys, unflatten)


def is_tracer(value: object) -> bool:
    return isinstance(value, sys.modules["jax"].core.Tracer)


def is_jax_array(value: object) -> bool:
    """Whether this is an array or a tracer of one."""
    return isinstance(cls := private("jax", "Array"), type) and isinstance(value, cls)


def is_jax_module(value: object) -> bool:
    found = (private(library, "Module") for library in ("flax.nnx", "equinox"))
    return isinstance(value, tuple(x for x in found if isinstance(x, type)))


def value_of(array: Any) -> Any:
    """The values behind a tracer of `vmap` or `grad`, or None. Mapped axes come first."""
    if not is_tracer(array):
        return array
    if not hasattr(array, "batch_dim"):
        return value_of(array.primal) if hasattr(array, "primal") else None
    if (whole := value_of(array.val)) is None or array.batch_dim is None:
        return whole
    outer = whole.ndim - array.val.ndim
    return sys.modules["jax"].numpy.moveaxis(whole, outer + array.batch_dim, outer)


def run_jaxpr(closed: Any, consts: Sequence[object]) -> list[object]:
    """Run the jaxpr of a function without arguments, with `consts` as its constants."""
    from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

    return list(jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, list(consts)))())


def weakly_typed(array: JaxArray) -> JaxArray:
    convert = sys.modules["jax"].lax.convert_element_type_p
    weak: JaxArray = convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
    return weak


def _has_axis_types() -> bool:
    """Whether meshes have axis types. Those came in 0.5.3, as did setting a thread's mesh."""
    return hasattr(sys.modules["jax"].sharding, "AxisType")


def axis_types(mesh: Any) -> list[str]:
    if not _has_axis_types():
        return ["Auto"] * len(mesh.axis_names)
    return [kind.name for kind in mesh.axis_types]


def make_mesh(devices: object, names: Sequence[str], types: Sequence[str]) -> object:
    sharding = sys.modules["jax"].sharding
    if not _has_axis_types():
        return sharding.Mesh(devices, names)
    return sharding.Mesh(devices, names, axis_types=tuple(sharding.AxisType[x] for x in types))


def is_unreduced(sharding: object) -> bool:
    """Whether the shards are partial sums that have not been added up yet."""
    return bool(getattr(getattr(sharding, "spec", None), "unreduced", None))


@contextmanager
def own_settings() -> Iterator[None]:
    """A context in which JAX moves an array's bits unchanged, whatever the caller has set.

    A current mesh would refuse an array on other devices, a thread without x64 would truncate it,
    and the NaN checks would keep a diverged state from being saved.
    """
    import jax.experimental

    home = jax if hasattr(jax, "enable_x64") else jax.experimental  # it moved in 0.8
    with (
        jax.core.eval_context(),
        _no_mesh(),
        home.enable_x64(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


def _no_mesh() -> AbstractContextManager[object]:
    jax = sys.modules["jax"]
    if not _has_axis_types():
        return nullcontext()
    enter = jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh  # before 0.7.1
    context: AbstractContextManager[object] = enter(jax.sharding.Mesh(np.empty((), object), ()))
    return context


def current_mesh() -> Mesh | None:
    """The mesh of `jax.set_mesh`; an empty one or None if there is none."""
    mesh: Mesh | None = sys.modules["jax._src.mesh"].get_concrete_mesh()
    return mesh


def on_one_device(device: object) -> Sharding:
    sharding = sys.modules["jax"].sharding
    make: Callable[[object], Sharding] = (
        sharding.make_single_device_sharding
        if hasattr(sharding, "make_single_device_sharding")  # 0.12 deprecates the class
        else sharding.SingleDeviceSharding
    )
    return make(device)


class CoordinationClient(Protocol):
    def key_value_set(self, key: str, value: str, allow_overwrite: bool = ...) -> None: ...
    def key_value_try_get(self, key: str) -> str: ...
    def key_value_delete(self, key: str) -> None: ...


def coordination_client() -> CoordinationClient:
    """The key-value store that `jax.distributed.initialize` connected to."""
    client: CoordinationClient = sys.modules["jax._src.distributed"].global_state.client
    return client
