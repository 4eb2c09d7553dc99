"""Exporting to a format of named arrays: what it cannot hold, and what it loses."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...core._analysis.text_entries import text_entries
from ...core._arrays import dispatch as arrays
from ...core._arrays.adapter import ELSEWHERE
from ...core._arrays.lazy import is_deferred, is_lazy
from ...core._arrays.read_ahead import ReadAhead
from ...core._arrays.spec import Array
from ...core._remedies import Message, Remedy
from ...core._runtime.progress import progress
from ...core._runtime.text import listing, quoted_path
from ...core._state.exact_selectors import with_advice
from ...core._state.flat import Flat
from ...core._state.selector import Where
from ...core._state.spill import Spill
from ...core._tree.branch import Branch
from ...core._tree.keys import bare_key
from ...core._tree.path_text import unquoted
from ...core._warnings import warn
from .._errors import UnstorableError, UsageError
from .._foreign.protocol import Exporter, module_of
from .._formats import Format, suffix_of

_BARE = "array"  # the key of a tree that is one array


def export(
    flat: Flat, path: str, format: Format, metadata: Mapping[str, object], where: Where
) -> None:
    """Check that `format` can hold a tree, warn of what it loses, and write the file."""
    exporter: Exporter = module_of(format)
    suffix, names = format.suffixes[0], [unquoted(text) if text else _BARE for text in flat.paths]
    otherwise = "save to a .h5 file instead"
    spill, holder = Spill(os.path.dirname(path)), f"A {suffix} file"
    if texts := text_entries(flat):
        raise UnstorableError(
            f"{holder} cannot hold {listing(list(texts), 8)} (a TensorDict's entries that are no "
            f"tensors). Take them out with its exclude(), or {otherwise}."
        )
    leaves = fitting(flat, names, spill, exporter, holder, where, otherwise)
    specs = {name: arrays.spec_of(leaf) for name, leaf in leaves.items()}
    if losses := _losses(flat) + exporter.losses(specs, metadata):
        warn(f"In a {suffix} file, {'; '.join(losses)}. A .h5 file keeps everything.")

    source = ReadAhead(leaves)

    def blocks(name: str) -> Iterator[Array]:
        for block in source.blocks(name):
            yield block
            advance(block.nbytes)

    with progress("save", sum(spec.nbytes for spec in specs.values())) as advance:
        exporter.write(path, specs, metadata, blocks)


def require_room_for_metadata(path: str | os.PathLike[str]) -> None:
    """Refuse the user's metadata if the path's format would drop it."""
    if suffix_of(os.fsdecode(path)) == ".npz":
        cause = "A .npz file cannot hold metadata. Save to a .h5 file, or "
        raise UsageError(Message(cause, Remedy("metadata", None), "."))


def _objection(leaf: Any, exporter: Exporter) -> str | None:
    """Why the format cannot hold this leaf, or None if it can."""
    if (library := arrays.library_of(leaf)) is None:
        return f"{type(leaf).__name__}, not a plain array"
    if arrays.is_abstract(leaf):
        return "abstract, with no values"
    if library == "jax" and leaf.is_deleted():
        return "deleted or donated"
    if library == "jax" and not leaf.is_fully_addressable:
        return "partly on other hosts"
    spec = arrays.spec_of(leaf)
    return f"dtype {spec.shown_dtype}" if spec.is_key or not exporter.holds(spec) else None


def fitting(
    flat: Flat,
    names: list[str],
    spill: Spill,
    exporter: Exporter,
    holder: str,
    where: Where,
    otherwise: str = "",
) -> dict[str, Any]:
    """The leaves by name, each with a known shape. Raises if the format cannot hold them.

    Args:
        where: The selector that gave `flat`, for the error's advice.
    """

    def refuse_unfit(leaves: list[Any]) -> None:
        if reasons := _objections(flat.paths, names, leaves, exporter):
            shown = listing([f"{path or '(root)'} ({why})" for path, why in reasons.items()], 8)
            cause = f"{holder} cannot hold {shown}."
            raise UnstorableError(
                with_advice(cause, reasons, flat.paths, where, otherwise=otherwise)
            )

    for path, leaf in flat.by_path.items():
        if arrays.is_partly_elsewhere(leaf):
            raise UsageError(f"Cannot read {quoted_path(path)}: {ELSEWHERE}.")
    if any(map(is_deferred, flat.leaves)):  # refuse what we can before anything is computed
        refuse_unfit([np.empty(0) if is_deferred(leaf) else leaf for leaf in flat.leaves])
    leaves = [spill.settled(leaf) for leaf in flat.leaves]
    refuse_unfit(leaves)
    return dict(zip(names, leaves, strict=True))


def _objections(
    paths: list[str], names: list[str], leaves: list[Any], exporter: Exporter
) -> dict[str, str]:
    first: dict[str, str] = {}
    reasons = {}
    last, unfit = None, None
    for path, name, leaf in zip(paths, names, leaves, strict=True):
        if not is_lazy(leaf) or leaf._spec is not last:  # alike arrays of a file share one spec
            last, unfit = leaf._spec if is_lazy(leaf) else None, _objection(leaf, exporter)
        is_text = name.isascii() or not any("\ud800" <= c <= "\udfff" for c in name)
        reason = unfit or (
            None if is_text and exporter.allows_key(name) else "its key is not allowed"
        )
        if reason is None and first.setdefault(name, path) != path:
            reason = f"it would get the same key as {first[name]}"
        if reason is not None:
            reasons[path] = reason
    return reasons


def _losses(flat: Flat) -> list[str]:
    """What a flat file cannot keep of this tree, as phrases for a warning."""
    losses, root = [], flat.root
    if type(root) is not Branch:
        losses.append(f"the array gets the key {_BARE!r}")
    elif flat.paths and any(
        type(bare_key(key)) is not str or (type(child) is Branch and child.children)
        for key, child in zip(root.keys, root.children, strict=True)
    ):
        example = unquoted(max(flat.paths, key=lambda path: path.count("/")))
        losses.append(f"the structure becomes flat keys such as {example!r}")
    if tied := [flat.paths[i] for i, first in enumerate(flat.ties) if first != i]:
        losses.append(f"ties become copies ({listing(tied, 3)})")
    if empty := [path for path in flat.empty if path]:
        losses.append(f"None and empty containers are left out ({listing(empty, 3)})")
    return losses
