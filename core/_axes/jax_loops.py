"""The loops for JAX arrays. Each is one `lax.scan`, so that nothing unrolls under `jax.jit`.

Only flat lists cross into JAX. Leaves that are not mapped stay in closures, and so may be of
any type.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._libraries.jax_private import run_jaxpr
from .._tree.functions import tree_flatten
from .._tree.treedef import PyTreeDef, leaves_like
from .array_ops import NativeArray
from .collect_results import resized, result_axes, shape_error
from .mapped_axes import MappedTree, leaf_name

OfArrays = Callable[[Sequence[object]], object]
"""The user's function, given the mapped leaves or pieces of them."""


def _abstract(fun: Callable[..., object], *args: object) -> tuple[list[NativeArray], PyTreeDef]:
    """The shapes and dtypes of the leaves of a result, and its structure. Nothing is computed."""
    import jax

    seen = []

    def flat(*xs: object) -> list[object]:
        leaves, treedef = tree_flatten(fun(*xs))
        seen.append(treedef)
        return leaves

    return jax.eval_shape(flat, *args), seen[0]


def _compiled(run: Callable[[], list[object]]) -> list[object]:
    """Run as one program, in which the outputs are filled in place even outside `jax.jit`.

    All that `run` closes over is passed as arguments: `jit` alone would embed it as constants.
    """
    import jax

    closed = jax.make_jaxpr(run)()
    program = jax.jit(lambda consts: run_jaxpr(closed, consts), inline=True)
    return list(program(closed.consts))


def _check_constant(
    fun: OfArrays, shard: Sequence[NativeArray], axes: Sequence[int | None], result: object
) -> None:
    """Refuse an unmapped result that depends on the shard, as `vmap` does."""
    import jax

    doubled = [jax.ShapeDtypeStruct((2, *x.shape), x.dtype) for x in shard]
    for i in (i for i, axis in enumerate(axes) if axis is None):
        leaf = jax.vmap(lambda xs, i=i: tree_flatten(fun(xs))[0][i], out_axes=None)
        try:
            jax.eval_shape(leaf, doubled)
        except ValueError as error:
            raise ValueError(
                f"out_axes is None for {leaf_name('result', result, i)}, "
                "but it differs among calls."
            ) from error


def apply_in_shards(fun: OfArrays, mapped: MappedTree, step: int, out_axes: object) -> object:
    import jax
    import jax.numpy as jnp
    from jax import lax

    arrays = [jnp.asarray(x) for x in mapped.arrays]
    whole, rest = divmod(mapped.size, step)

    def cut(start: int, length: int) -> list[NativeArray]:
        pairs = zip(arrays, mapped.axes, strict=True)
        return [lax.dynamic_slice_in_dim(x, start, length, axis) for x, axis in pairs]

    shard = jax.eval_shape(lambda: cut(0, step))
    firsts, treedef = _abstract(fun, shard)
    result = treedef.unflatten(firsts)
    axes = result_axes(result, firsts, out_axes, added=0)
    _check_constant(fun, shard, axes, result)

    def call(start: int, length: int) -> list[NativeArray]:
        leaves = leaves_like(treedef, fun(cut(start, length)), "result")
        return [jnp.asarray(leaf) for leaf in leaves]

    def write(
        outputs: Sequence[NativeArray], pieces: Sequence[Any], index: int
    ) -> list[NativeArray]:
        written = []
        for out, piece, first, axis in zip(outputs, pieces, firsts, axes, strict=True):
            piece = piece.astype(out.dtype)
            if axis is not None:
                piece = lax.dynamic_update_slice_in_dim(out, piece, index * first.shape[axis], axis)
            written.append(piece)
        return written

    def allocate(i: int, last: NativeArray | None) -> Any:
        shape, axis = firsts[i].shape, axes[i]
        if last is None:
            length = 0
        elif last.ndim != len(shape) or last.shape != (
            shape if axis is None else resized(shape, axis, last.shape[axis])
        ):
            raise shape_error(leaf_name("result", result, i), shape, last.shape)
        else:
            length = 0 if axis is None else last.shape[axis]
        full = shape if axis is None else resized(shape, axis, whole * shape[axis] + length)
        same = last is None or last.dtype == firsts[i].dtype
        return jnp.zeros(full, firsts[i].dtype if same else jnp.result_type(firsts[i], last))

    def run() -> list[object]:
        lasts = call(whole * step, rest) if rest else [None] * len(firsts)
        outputs = [allocate(i, last) for i, last in enumerate(lasts)]
        if rest:
            outputs = write(outputs, lasts, whole)
        outputs, _ = lax.scan(
            lambda outs, i: (write(outs, call(i * step, step), i), None), outputs, jnp.arange(whole)
        )
        return list(outputs)

    return treedef.unflatten(_compiled(run))


def map_elements(fun: OfArrays, mapped: MappedTree) -> object:
    from jax import lax

    seen = []

    def body(_: None, xs: list[object]) -> tuple[None, list[object]]:
        leaves, treedef = tree_flatten(fun(xs))
        seen.append(treedef)
        return None, leaves

    _, stacked = lax.scan(body, None, mapped.arrays)
    return seen[0].unflatten(stacked)


def scan_elements(
    fn: Callable[[object, object], object], mapped: MappedTree, initializer: object, reverse: bool
) -> object:
    import jax
    import jax.numpy as jnp
    from jax import lax

    arrays = [jnp.asarray(x) for x in mapped.arrays]
    element = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype, weak_type=x.weak_type) for x in arrays]
    heads: list[list[NativeArray]] = []  # the carries that are computed before the loop

    def take() -> list[NativeArray]:
        return [x[-1 - len(heads) if reverse else len(heads)] for x in arrays]

    if initializer is not None:
        carry, treedef = tree_flatten(initializer)
    elif not mapped.size:
        return mapped.holding(arrays)
    else:
        carry, treedef = take(), mapped.treedef
        heads.append(carry)

    def step(carry: Sequence[object], xs: Sequence[object]) -> list[object]:
        return leaves_like(treedef, fn(treedef.unflatten(carry), mapped.holding(xs)), "carry")

    # lax.scan needs a carry of one shape and dtype, but the first step often widens it: from
    # 0 to a vector, or from integers to floats. Such a step is taken outside the loop.
    after = jax.eval_shape(step, carry, element)
    if [(x.shape, x.dtype) for x in after] != [(jnp.shape(x), jnp.result_type(x)) for x in carry]:
        if not mapped.size:
            return treedef.unflatten([jnp.zeros((0, *x.shape), x.dtype) for x in after])
        if len(heads) < mapped.size:
            carry = [jnp.asarray(x) for x in step(carry, take())]
            heads.append(carry)

    def body(carry: list[NativeArray], xs: list[NativeArray]) -> tuple[list[object], list[object]]:
        new = step(carry, xs)
        for i, (old, leaf) in enumerate(zip(carry, new, strict=True)):
            if jnp.shape(leaf) != old.shape:
                name = leaf_name("carry", treedef.unflatten(carry), i)
                raise shape_error(name, old.shape, jnp.shape(leaf))
        return new, new

    parts = [[jnp.expand_dims(x, 0) for x in head] for head in heads]
    for i, (first, last) in enumerate(zip(heads[0], heads[-1], strict=True) if heads else ()):
        if first.shape != last.shape:
            name = leaf_name("carry", treedef.unflatten(carry), i)
            raise shape_error(name, first.shape, last.shape)
    if not heads or len(heads) < mapped.size:
        others = slice(mapped.size - len(heads)) if reverse else slice(len(heads), None)
        parts.append(lax.scan(body, carry, [x[others] for x in arrays], reverse=reverse)[1])
    columns = zip(*(parts[::-1] if reverse else parts), strict=True)
    return treedef.unflatten([jnp.concatenate(column) for column in columns])
