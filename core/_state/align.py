"""Which leaf of one tree stands for which leaf of another.

Restore, map, average, diff and the browser all pair paths by this one rule:

1. Equal paths pair.
2. Of the rest, two pair if they read the same without quotes and no third one does. So the flat
   key `"a/w"` pairs with `a/w`, and the text `"0"` with the position `0`.
3. Of the rest, two pair if they also read the same with a `.` for each `/`, and no third one does.
   So the nested `a/w` pairs with `a.w`, its name in a state dict.
4. Of the rest, the array in a variable of Flax NNX, `w/value`, pairs as if it stood at `w`.
5. A weight that a model uses under two names may be in the other tree under just one of them.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from .._arrays.dispatch import is_array, spec_of
from .._arrays.lazy import has_loose_keys, is_lazy
from .._tree.branch import Branch, BranchSource
from .._tree.keys import DictKey
from .._tree.path_text import child_path, dotted, heads, parents, parse_path, unquoted
from .._tree.stand_ins import STAND_IN
from .flat import Flat
from .torch_parameters import is_optimizer

_Spelling = Callable[[str], str]
# A key may be a whole path with quotes of its own, as `select` makes them.
_WITHOUT_QUOTES: list[tuple[_Spelling, _Spelling]] = [
    (unquoted, str),
    (str, unquoted),
    (unquoted, unquoted),
]


def _unambiguous(paths: Iterable[str], spell: _Spelling) -> dict[str, str]:
    spelled = {path: spell(path) for path in paths}
    counts = Counter(spelled.values())
    return {text: path for path, text in spelled.items() if counts[text] == 1}


def respelled(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """The pairs of rules 2 and 3, from our path to theirs. Pass sets or dicts, for speed."""
    spare_ours = [path for path in ours if path not in theirs]
    spare_theirs = [path for path in theirs if path not in ours] if spare_ours else []
    pairs: dict[str, str] = {}
    if not spare_theirs:
        return pairs
    has_quotes = any('"' in path for path in (*spare_ours, *spare_theirs))
    for spell_ours, spell_theirs in [*(_WITHOUT_QUOTES if has_quotes else ()), (dotted, dotted)]:
        taken = set(pairs.values())
        first = _unambiguous((path for path in spare_ours if path not in pairs), spell_ours)
        second = _unambiguous((path for path in spare_theirs if path not in taken), spell_theirs)
        pairs |= {path: second[text] for text, path in first.items() if text in second}
    return pairs


def variable_paths(root: object) -> dict[str, str]:
    """For the array in each variable of Flax NNX, the path of that variable, without `/value`."""
    nnx = vars(sys.modules.get("flax.nnx", sys))
    # Before Flax 0.11, a State held its arrays in a class of their own.
    variable = tuple(nnx[name] for name in ("Variable", "VariableState") if name in nnx)

    def is_variable(node: Branch) -> bool:
        if node.kind is STAND_IN:  # a saved one, where Flax is not imported
            is_of_nnx = node.aux.record["class"].startswith("flax.nnx.")
            return bool(is_of_nnx and node.aux.keys == ("value",))
        return len(node.children) == 1 and issubclass(node.kind.cls or object, variable)

    if type(root) is not Branch or Branch not in map(type, root.children):
        return {}
    return {
        child_path(path, text): path
        for path, node in Flat(root).nodes.items()
        if type(node) is Branch and path and is_variable(node)
        for text, child in node.named()
        if type(child) is not Branch
    }


def _through_variables(
    ours: Collection[str],
    theirs: Collection[str],
    roots: tuple[object, object],
    spelled: Mapping[str, str],
) -> dict[str, str]:
    """The pairs of rule 4, given those of rules 2 and 3."""
    taken = set(spelled.values())
    spare_ours = [path for path in ours if path not in theirs and path not in spelled]
    spare_theirs = [x for x in theirs if x not in ours and x not in taken] if spare_ours else []
    if not spare_theirs or not any(variables := [variable_paths(root) for root in roots]):
        return {}
    first = {variables[0].get(path, path): path for path in spare_ours}
    second = {variables[1].get(path, path): path for path in spare_theirs}
    pairs = {path: path for path in first if path in second} | respelled(first, second)
    return {first[p]: second[q] for p, q in pairs.items()}


def namesakes(ours: Flat, theirs: Flat) -> dict[str, str]:
    """The pairs of rules 2 to 4, from our path to theirs."""
    spelled = respelled(ours.by_path, theirs.by_path)
    roots = ours.root, theirs.root
    return spelled | _through_variables(ours.by_path, theirs.by_path, roots, spelled)


def by_spelling(paths: Collection[str]) -> dict[str, list[str]]:
    """For each way to type a path, the paths that it may mean. Several make it ambiguous."""
    found: dict[str, list[str]] = {}
    for path in paths:
        found.setdefault(unquoted(path), []).append(path)
    return found | {path: [path] for path in paths}


def through_ties(
    ties: Mapping[str, Hashable], theirs: Collection[str], spelled: Mapping[str, str]
) -> dict[str, str]:
    """The pairs of rule 5, given our `state_dict_ties` and the `namesakes`."""
    partners = {path: spelled.get(path, path) for path in ties}
    present = {ties[path]: found for path, found in reversed(partners.items()) if found in theirs}
    lacking = (path for path, found in partners.items() if found not in theirs)
    return {path: present[ties[path]] for path in lacking if ties[path] in present}


def partners(ours: Flat, theirs: Flat) -> dict[str, str]:
    """For each of our leaves that has a partner under another path, that path."""
    spelled = namesakes(ours, theirs)
    return spelled | through_ties(state_dict_ties(ours), theirs.by_path, spelled)


TreeKind = Literal["loose file", "exact file", "model", "plain tree"]


def tree_kind(tree: object, flat: Flat) -> TreeKind:
    """Classify a tree for `align`.

    A loose file's format drops the types of keys, empty nodes and perhaps tied names. A tree whose
    arrays all come from such files, as after a lazy map, counts as one too.
    """
    if isinstance(tree, BranchSource) and not isinstance(tree, Flat):
        return "loose file" if tree._loose_keys else "exact file"
    arrays = (leaf for leaf in flat.leaves if is_array(leaf) and not isinstance(leaf, np.generic))
    loose = map(has_loose_keys, arrays)
    if next(loose, False) and all(loose):
        return "loose file"
    return "model" if flat.holders else "plain tree"


class ComparedTree(NamedTuple):
    """One of two trees that are compared. Only the nodes of `root` matter, and not its leaves."""

    root: object
    paths: Collection[str]
    ties: Mapping[str, Hashable]
    kind: TreeKind


class Alignment(NamedTuple):
    """For each path to report, the path of its leaf in either tree.

    Attributes:
        borrowed: The reported paths that one tree has only under another name of a tie.
    """

    first: dict[str, str]
    second: dict[str, str]
    borrowed: list[str]


def align(a: ComparedTree, b: ComparedTree) -> Alignment:
    """Pair two trees to compare them.

    A comparison must not hide what a tree is known to say. So unless one is a loose file, the
    dict keys `0` and `"0"` differ, as do a variable and a bare array. And a missing name of a tie
    counts as missing, unless the tree that lacks it is a loose file, or is a plain tree that is
    compared with a live model.
    """
    spelled = respelled(a.paths, b.paths)
    if "loose file" in (a.kind, b.kind):
        spelled |= _through_variables(a.paths, b.paths, (a.root, b.root), spelled)
    elif spelled and any(typed := (_typed_keys(a), _typed_keys(b))):
        spelled = {p: q for p, q in spelled.items() if not _retyped(p, q, *typed)}
    back = {q: p for p, q in spelled.items()}

    def shown(p: str, q: str) -> str:
        if "loose file" in (a.kind, b.kind):
            return p if b.kind == "loose file" else q
        return min(p, q, key=len)

    first = {shown(p, spelled[p]) if p in spelled else p: p for p in a.paths}
    second = {shown(back[q], q) if q in back else q: q for q in b.paths}
    for_second = through_ties(a.ties, b.paths, spelled) if _may_lack_ties(b, a) else {}
    for_first = through_ties(b.ties, a.paths, back) if _may_lack_ties(a, b) else {}
    return Alignment(first | for_first, second | for_second, [*for_first, *for_second])


def _may_lack_ties(side: ComparedTree, other: ComparedTree) -> bool:
    return side.kind == "loose file" or (side.kind, other.kind) == ("plain tree", "model")


def _typed_keys(side: ComparedTree) -> set[str]:
    """The paths of the mapping items whose keys are not strings."""
    found = set()
    for path, node in Flat(side.root).nodes.items() if type(side.root) is Branch else ():
        if type(node) is Branch:
            for key, (text, _) in zip(node.keys, node.named(), strict=True):
                if type(key) is DictKey and not isinstance(key.key, str):
                    found.add(child_path(path, text))
    return found


def _retyped(p: str, q: str, typed_p: set[str], typed_q: set[str]) -> bool:
    """Whether two paths have equally many keys, and a key is a string in only one of them."""
    if len(parse_path(p)) != len(parse_path(q)):
        return False
    return (typed_p & {*heads(p)}) != (typed_q & {*heads(q)})


def model_ties(flat: Flat) -> dict[str, Hashable]:
    """Map each path of a weight that a model uses twice to a key that its other paths share.

    A tree that only repeats an array, as `{"params": p, "ema": p}` does, has no such tie.
    """
    found: dict[str, Hashable] = {}
    for first, members in _groups(flat).items():
        paths, spec = [flat.paths[i] for i in members], spec_of(flat.leaves[first])
        distinct = len({id(flat.leaves[i]) for i in members}) > 1  # as a state dict's ties are
        if distinct or spec.traits.get("parameter"):
            found |= dict.fromkeys(paths, first)
            continue
        for path in paths:
            owners = [x.origin for x in _above(flat, path) if x.stateful or _is_variable(x.origin)]
            if owners and not is_optimizer(owners[-1]):
                found[path] = first, id(owners[-1])
    return found


def state_dict_ties(flat: Flat) -> dict[str, Hashable]:
    """The `model_ties` within one state dict, of which a file may keep only one name.

    The same model under two keys is no such tie. A checkpoint does not record its modules, so there
    PyTorch tensors with dotted keys are taken to be a state dict.
    """
    ties = model_ties(flat)
    for first, members in _groups(flat).items():
        if is_lazy(flat.leaves[first]) and spec_of(flat.leaves[first]).library == "torch":
            paths = [flat.paths[i] for i in members]
            ties |= {path: first for path in paths if "." in path.rpartition("/")[2]}
    return {path: (key, id(_above(flat, path)[-1])) for path, key in ties.items()}


def _groups(flat: Flat) -> dict[int, list[int]]:
    """The indices of each group of tied leaves, keyed by the first index."""
    groups: dict[int, list[int]] = {}
    for i, first in enumerate(flat.ties):
        if first != i:
            groups.setdefault(first, [first]).append(i)
    return groups


def _is_variable(node: object) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _above(flat: Flat, path: str) -> list[Branch]:
    return [node for p in ("", *parents(path)) if type(node := flat.nodes.get(p)) is Branch]
