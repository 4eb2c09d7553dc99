"""Mutated manifests with valid checksums. PYTREE_NB_FUZZ=20000 sets the number of examples."""

import argparse
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import functools
import json
import operator
import os
import pathlib
import re
import types
import uuid
import warnings

import ml_dtypes
import numpy as np
import pytest
from changes import FORMATS
from crafted import compact, displayed, listed, manifest_of, put_manifest, refusals, value
from damage import small_chunks
from forks import cap, isolated
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import pytree_nb as pt

EXAMPLES = int(os.environ.get("PYTREE_NB_FUZZ", 120))
PER_PROCESS = 500
pytestmark = [pytest.mark.slow, pytest.mark.timeout(300 + EXAMPLES)]

Point = collections.namedtuple("Point", "x y")
Mode = enum.Flag("Mode", "READ WRITE", module=__name__)


@dataclasses.dataclass(frozen=True)
class Layer:
    kernel: object
    activation: object


def arrays():
    tied = np.linspace(-1, 1, 1200, dtype="float32").reshape(40, 30)
    odd = [np.ones((0, 3)), np.array(2j), np.array(["ab"]), np.zeros(2, "i2,(2,)f4")]
    return {"big": tied, "tied": tied, "half": np.ones(3, ml_dtypes.bfloat16), "odd": odd}


def nodes():
    return {
        (1, "a"): Point(np.arange(2), None),
        Mode.READ: Layer(1.5, len),
        0: collections.defaultdict(list, a=collections.deque([1], 3)),
        None: collections.OrderedDict(a=collections.UserDict(b=())),
        b"k": [types.SimpleNamespace(a=1), argparse.Namespace(b=True)],
        "treedef": pt.core.tree_structure({"a": [0, Point(0, 0)]}),
    }


def values():
    return [
        *(2**70, float("nan"), "\ud800", 1j, b"x", {1}, range(3), slice(2), Mode.READ | Mode.WRITE),
        *(pathlib.Path("a"), dt.datetime(2020, 1, 2, tzinfo=dt.UTC), uuid.UUID(int=1), int),
        *(decimal.Decimal("1.5"), fractions.Fraction(1, 3), re.compile("a+"), np.float16(1)),
        *(np.dtype("i2,f4"), np.float32, np.str_("a"), np.random.default_rng(0)),
        np.array(["a"], np.dtypes.StringDType()),
    ]


TREES = {"arrays": arrays, "nodes": nodes, "values": values}
NUMBERS = [0, 1, -1, 2, 255, 2**31, 2**40, 2**61, 2**62, 2**64, 10**400, 0.5, 1e308, float("nan")]
TEXTS = [
    *("", "..", "/", "a/b", "\0", "\x1b[2J", "\ud800", "é", "x" * 300, "os:system", "__dict__"),
    *("O", "|V0", "<U0", "|S1", "|V999999999", "<M8", "<M8[0s]", "<f16", "bool", ">bfloat16"),
    *("array", "leaf", "inline", "scalar", "value", "enum", "opaque", "registered", "treedef"),
    *("dict", "list", "deque", "mapping", "dataclass", "namedtuple", "custom", "blosc", "deflate"),
    *("Decimal", "sNaN", "Fraction", "range", "set", "bytearray", "numpy.dtype", "ZoneInfo"),
]
OTHERS = [
    *(None, True, [], {}, [[]], [0], [2**40], [2**61, 2**61], [0, 2**61], [1] * 65),
    *(listed(), value("int", hex(10**5000)), value("range", listed(0, 2**53, 1))),
    *(value("Decimal", "sNaN"), {"type": "array", "index": 0}),
    {"base": "int8", "shape": [2**30]},
]
FIELDS = ["traits", "aliases", "codec", "extents", "offset", "static", "holder", "children", "bits"]


def places(node, above=()):
    """The keys that lead to each part of a document. A long list counts by its start."""
    keys = node if isinstance(node, dict) else range(len(node))[:24] if type(node) is list else ()
    for key in list(keys)[: 2 if above[-1:] == ("counts",) else None]:
        yield (*above, key)
        yield from places(node[key], (*above, key))


def mutated(text, chance):
    document = json.loads(text)
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        every = list(places(document))
        *above, key = chance.choice(every)
        parent = functools.reduce(operator.getitem, above, document)
        kin = [x for x in every if x[-1] == key] if chance.random() < 0.7 else every
        borrowed = functools.reduce(operator.getitem, chance.choice(kin), document)
        alike = {int: NUMBERS, float: NUMBERS, str: TEXTS}.get(type(parent[key]), OTHERS)
        choices = chance.choice([alike, alike, [borrowed], NUMBERS + TEXTS + OTHERS])
        new = json.loads(compact(chance.choice(choices)))
        match chance.randrange(10):
            case 0:
                del parent[key]
            case 1 if isinstance(parent, list):
                parent.insert(key, new)
            case 1:
                parent[chance.choice(FIELDS)] = new
            case _:
                parent[key] = new
    text = compact(document)
    if chance.randrange(20) == 19:
        at = chance.randrange(len(text))
        text = text[:at] + chance.choice(["", *'[]{}",:\\-e.9é']) + text[at + chance.randrange(3) :]
    return text


def seeds(folder, format):
    """For each tree, plain and compressed: a store, the path of its step, and its manifest."""
    for name, compress in [*((name, False) for name in TREES), ("arrays", True)]:
        store = pt.Store(folder / f"{name}-{compress}", format=format, best=("loss", "min"))
        notes = {"note": [1, np.arange(2)]} if name == "values" else None
        store.save(TREES[name](), metrics={"loss": 0.5}, metadata=notes, compress=compress)
        path = next(pathlib.Path(store.directory).glob("step-*"))
        yield store, path, compact(manifest_of(path))


def read_every_way(store):
    """Gives whether it restored."""
    with warnings.catch_warnings(action="ignore"):
        shown = displayed(store.log())
    refused = refusals(f"{store.directory}@best")
    assert "\x1b" not in shown[0] + "".join(refused.values())
    assert all(len(message) < 5000 for message in refused.values())
    return "restore" not in refused


def _fuzz(folder, format, number, count):
    small_chunks()
    originals, outcomes = list(seeds(folder, format)), set()
    assert all(read_every_way(store) for store, _, _ in originals)

    @seed(number)
    @settings(
        max_examples=count, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.sampled_from(originals), st.randoms(use_true_random=True))
    def run(original, chance):
        store, path, text = original
        put_manifest(path, mutated(text, chance))  # after a crash, it is still there
        cap(megabytes=300, seconds=10)
        outcomes.add(read_every_way(store))

    run()
    return outcomes


@pytest.mark.parametrize("format", FORMATS)
def test_a_mutated_manifest_is_read_or_refused_in_little_time_and_memory(format, tmp_path):
    outcomes = set()
    for start in range(0, EXAMPLES, PER_PROCESS):
        number, count = start + FORMATS.index(format), min(PER_PROCESS, EXAMPLES - start)
        outcomes |= isolated(_fuzz, tmp_path / str(start), format, number, count)
    assert outcomes == {True, False}
