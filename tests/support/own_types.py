"""The classes and functions of pytree-nb that a user's tree can hold, for tests/frozen/.

The released code wrote `own_types.h5` and `own_types.pickle` with
`python tests/support/own_types.py tests/frozen/v1`. They are never made again.
"""

import inspect
import pathlib
import pickle
import sys

import numpy as np

import pytree_nb as pt
from pytree_nb import core


def instances():
    tree = {"w": np.array([1.0, 2.0, np.nan])}
    return {
        "keys": [
            *(core.DictKey("w"), core.SequenceKey(1)),
            *(core.GetAttrKey("mu"), core.FlattenedIndexKey(2)),
        ],
        "stats": pt.stats(tree)["w"],
        "change": pt.diff({"w": np.ones(2)}, {"w": np.zeros(2)}).changed["w"],
        "finding": pt.check(tree)[0],
        "all_stats": pt.stats(tree),
    }


def functions(names=None):
    """Each public function as the static part of a node, which a file records by name."""
    found = {
        f"{module.__name__}.{name}": core.Partial(function, np.ones(1))
        for module in (pt, core)
        for name in dir(module)
        if not name.startswith("_") and inspect.isfunction(function := getattr(module, name))
    }
    return {name: found[name] for name in names or found}


def pickled():
    tree = {"w": np.array([1.0, np.nan])}
    return {
        **instances(),
        "treedef": core.tree_structure({"a": (1, None), "f": core.Partial(core.tree_map, 1)}),
        "unravel": core.ravel_pytree([np.ones(2)])[1],
        "tables": [pt.stats(tree), pt.check(tree), pt.diff(tree, {"v": 1})],
    }


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    pt.save({"instances": instances(), "functions": functions()}, folder / "own_types.h5")
    (folder / "own_types.pickle").write_bytes(pickle.dumps(pickled(), protocol=2))
