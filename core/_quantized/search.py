"""Finding the quantized weights of a tree, and replacing them by their decoded values."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from .._arrays.dispatch import is_array
from .._arrays.lazy import packing_of
from .._runtime.text import listing, printable, quoted_path
from .._runtime.threads import TRANSFERS, run_all
from .._state.flat import Flat
from .._state.prune import with_items
from .._tree.branch import Branch, assemble
from .._tree.keys import bare_key
from .._tree.node_types import dict_keys
from .._tree.path_text import child_path
from .._tree.state_node_types import DICT
from .._warnings import warn
from . import bitsandbytes_weights, float8_weights, other_schemes, tensor_objects
from .other_schemes import looks_like_codes as looks_like_codes
from .weights import Decoded, Quantized, SourceInfo, UndecodableError

_FINDERS = (bitsandbytes_weights.find, tensor_objects.find, float8_weights.find, other_schemes.find)
"""Codes belong to the first of these that claims them."""


class LocatedWeight(NamedTuple):
    """A quantized weight, with the paths of its codes and of its other parts.

    If the weight is a whole node, `path` is that node's. If the tree has only the scales, `path` is
    not in the tree.
    """

    weight: Quantized
    path: str
    others: list[str]


def quantized_weights(root: object) -> list[LocatedWeight]:
    """The quantized weights at or below a Branch or a leaf. No array is read."""
    return list(_search(root, ""))


def _search(node: object, path: str) -> Iterator[LocatedWeight]:
    if weight := tensor_objects.as_weight(node):
        yield LocatedWeight(weight, path, [])
    elif type(node) is Branch:
        paths = [child_path(path, text) for text, _ in node.named()]
        yield from _search_children(node, path, paths)
        for child, below in zip(node.children, paths, strict=True):
            if not is_array(child):
                yield from _search(child, below)


def _search_children(node: Branch, path: str, paths: list[str]) -> Iterator[LocatedWeight]:
    places = {k: i for i, key in enumerate(node.keys) if type(k := bare_key(key)) is str}
    siblings = {key: node.children[i] for key, i in places.items()}
    claimed: set[str] = set()
    for find in _FINDERS:
        for weight in find(siblings):
            if weight.codes not in claimed:
                claimed.add(weight.codes)
                others = [paths[places[key]] for key in weight.others if key in places]
                at = places.get(weight.codes)
                codes = child_path(path, weight.codes) if at is None else paths[at]
                yield LocatedWeight(weight, codes, others)


def dequantize(flat: Flat, info: SourceInfo, shown: str) -> object:
    """A tree like `flat`'s, with lazy values for codes and without their scales."""
    found = quantized_weights(flat.root)
    _refuse_other_schemes(found, info, shown)
    if not found:
        _require_plain_weights(flat, info, shown)
        return assemble(flat.root)
    # A weight's settings may be a tiny array, and each read of one may be a request.
    tasks = (functools.partial(_decoded, x, info, shown) for x in found)
    tied: dict[object, Decoded] = {}
    new = {
        x.path: (x.weight.name, tied.setdefault(values._origin or x.path, values))
        for x, values in zip(found, run_all(tasks, TRANSFERS), strict=True)
    }
    gone = {path for x in found for path in x.others}

    def rebuilt(node: object, path: str) -> object:
        if path in new:
            return new[path][1]
        if type(node) is not Branch:
            return node
        old = [bare_key(key) for key in node.keys]
        keys, children = [], []
        for key, (text, child) in zip(old, node.named(), strict=True):
            if (below := child_path(path, text)) not in gone:
                name = new[below][0] if below in new else None
                keys.append(name or key)
                children.append(rebuilt(child, below))
        if keys == old:
            return node.holding(children)
        if len(set(keys)) < len(keys):
            raise UndecodableError(f"{shown} holds a weight both quantized and as it is.")
        return with_items(node, keys, children) or Branch(DICT, keys, dict_keys(keys), children)

    return assemble(rebuilt(flat.root, ""))


def _decoded(found: LocatedWeight, info: SourceInfo, shown: str) -> Decoded:
    assert found.weight.decode is not None
    try:
        return found.weight.decode(info)
    except UndecodableError as error:
        what = f"{quoted_path(found.path)} of {shown} ({found.weight.scheme})"
        raise UndecodableError(printable(f"Cannot dequantize {what}: {error}.")) from None


def _refusal(shown: str, reason: str) -> UndecodableError:
    return UndecodableError(
        printable(
            f"Cannot dequantize {shown}: {reason}. pytree-nb decodes bitsandbytes, scaled float8, "
            "torchao's int8 and float8, and GGUF. Decode this with the library that made it."
        )
    )


def _method(info: SourceInfo) -> str:
    return str(info.settings().get("quant_method") or "")[:60]


def _refuse_other_schemes(found: list[LocatedWeight], info: SourceInfo, shown: str) -> None:
    if refused := [x for x in found if x.weight.decode is None]:
        schemes = "; ".join(dict.fromkeys(x.weight.scheme for x in refused))
        stated = f", and its configuration says {method!r}" if (method := _method(info)) else ""
        paths = listing([x.path for x in refused], 2)
        raise _refusal(shown, f"it holds codes of {schemes} ({paths}){stated}")


def _require_plain_weights(flat: Flat, info: SourceInfo, shown: str) -> None:
    """For a tree with no known scheme: raise if it still looks quantized, and else warn."""
    if any(map(packing_of, flat.leaves)):
        return
    if method := _method(info):
        raise _refusal(shown, f"its configuration says {method!r}, and no such codes were found")
    if bare := [path for path, leaf in flat.by_path.items() if looks_like_codes(path, leaf)]:
        raise _refusal(shown, f"it holds integer weights with no known scales ({listing(bare, 2)})")
    warn(f"No quantized weights were found in {shown}. Its leaves are given as they are.")
