"""The compiled passes beside NumPy's. Run as a program, it checks the build at a given path."""

import contextlib
import importlib.util
import itertools
import sys

import ml_dtypes
import numpy as np
import pytest

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("_passes", sys.argv[1])
    sys.modules["pytree_nb.core._kernels._passes"] = importlib.util.module_from_spec(spec)

import pytree_nb as pt
from pytree_nb.core._analysis.histogram_sketch import Sketch, compact
from pytree_nb.core._analysis.matrix_cells import pooled
from pytree_nb.core._kernels import compiled

FLOATS = [np.float32, ml_dtypes.bfloat16, np.float16]
DTYPES = [*FLOATS, np.float64, np.int16, np.uint16, np.int8, np.int64, bool, np.complex64]
DTYPES += [ml_dtypes.float8_e4m3fn, ">f4", ">i2"]
LENGTHS = [1, 2, 5, 15, 17, 21, 1023, 1025, 2048, 2049, 8193, 70_001]


@contextlib.contextmanager
def using(vectors):
    """None is NumPy, False the plain instructions, and True the widest."""
    before = compiled.vectors
    compiled.vectors = None if vectors is None else compiled.passes.choose(vectors)
    try:
        yield
    finally:
        compiled.passes.choose(True)
        compiled.vectors = before


def samples(dtype, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    for n in LENGTHS:
        normal = rng.normal(size=n) * 20
        holes = np.where(rng.random(n) < 0.01, rng.choice([np.nan, np.inf, -np.inf], n), normal)
        kinds = {
            "normal": normal,
            "holes": holes,
            "sparse": normal * (rng.random(n) < 0.03),  # with both zeros
            "huddled": 100 + normal / 1000,
            "constant": np.full(n, -3.0),
            "steps": np.arange(n) // 3000,
            "patchy": np.choose(np.arange(n) // 2500 % 5, [normal, holes, -0.0, normal, -np.inf]),
            "whole": np.round(normal),  # on the edges of buckets
            "tiny": normal * 1e-42,
            "vast": np.clip(normal, -34, 34) * 1e37,
        }
        with np.errstate(all="ignore"):
            yield from (((n, name), x.astype(dtype)) for name, x in kinds.items())
        if dtype.kind != "b":  # every pattern, so every payload of NaN; and not aligned
            yield (n, "bits"), np.frombuffer(rng.bytes(n * dtype.itemsize + 1), dtype, offset=1)
        with np.errstate(all="ignore"):
            yield (n, "strided"), np.repeat(normal, 3).astype(dtype)[::-3]
            yield (n, "turned"), np.stack([normal, holes]).astype(dtype).T


def same_results(work, check):
    with using(None):
        expected = work()
    for vectors in (False, True):
        with using(vectors):
            check(work(), expected)


def compare_statistics(dtype):
    tree = {str(name): x for name, x in samples(dtype)}

    def check(found, expected):
        for path, x in expected.items():
            for name in ("nan", "inf", "zeros", "min", "max", "histogram"):
                assert getattr(found[path], name) == getattr(x, name), (path, name)
            for name in ("mean", "std", "l2") if x.mean is not None else ():
                close = pytest.approx(getattr(x, name), rel=1e-12, abs=0)
                assert getattr(found[path], name) == close, (path, name)

    same_results(lambda: pt.stats(tree), check)


def compare_differences(first, second):
    a, b = ({str(k): x for k, x in samples(*own)} for own in ((first,), (second, 1)))
    near = {k: x.astype(second) if "normal" in k or "steps" in k else b[k] for k, x in a.items()}

    def check(found, expected):
        assert found.changed.keys() == expected.changed.keys()
        for path, x in expected.changed.items():
            own = found.changed[path]
            assert (own.max_abs, own.differing, own.nonfinite) == (
                x.max_abs,
                x.differing,
                x.nonfinite,
            ), path
            assert own.rel_l2 == pytest.approx(x.rel_l2, rel=1e-12, abs=0), path
            assert own.cosine == pytest.approx(x.cosine, abs=1e-12), path

    for other, limits in [
        (b, {}),
        (near, {}),
        (b, {"atol": 5, "rtol": 0.5}),
        (b, {"rtol": np.inf}),
    ]:
        same_results(lambda other=other, limits=limits: pt.diff(a, other, **limits), check)


def compare_sketches():
    def check(found, expected):
        assert found[2:] == expected[2:]
        assert [x.tobytes() for x in found[:2]] == [x.tobytes() for x in expected[:2]]

    largest = np.finfo(float).max
    for _, block in samples(np.float64):
        starts = np.sort([*block[np.isfinite(block)], -largest, largest][: block.size])
        for counts, bits in itertools.product([None, np.arange(len(starts)) + 1], [5, 6, 52]):
            sketch = Sketch(starts, counts, bits)
            same_results(lambda sketch=sketch: compact(sketch), check)


def compare_cells():
    rng = np.random.default_rng(0)

    def check(found, expected):
        for own, x, tolerance in zip(found, expected, (0, 0, 1e-12), strict=True):
            np.testing.assert_allclose(own, x, rtol=0, atol=tolerance)

    for shape, by in itertools.product(
        [(1, 1), (1, 37), (40, 1), (33, 70)], [(1, 1), (4, 9), (50, 3)]
    ):
        block = rng.normal(size=shape).astype("f4")
        block.flat[rng.integers(block.size, size=block.size // 30)] = np.nan
        block.flat[rng.integers(block.size, size=block.size // 40)] = -np.inf
        for view, skipped in itertools.product(
            [block, block.T, block[::-1]], [(0, 0), (by[0] - 1, by[1] // 2)]
        ):
            pools = np.minimum, np.maximum, np.add
            same_results(lambda v=view, b=by, s=skipped, p=pools: pooled(v, b, s, p), check)


if __name__ == "__main__":
    assert compiled.passes.__file__ == sys.argv[1]
    for dtype in DTYPES:
        compare_statistics(dtype)
    for pair in itertools.product(FLOATS, FLOATS):
        compare_differences(*pair)
    compare_sketches()
    compare_cells()
