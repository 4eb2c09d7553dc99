"""The compiled passes give what NumPy gives."""

import itertools
import math
import os
import subprocess
import sys
import sysconfig
from fractions import Fraction

import ml_dtypes
import numpy as np
import passes
import pytest
from environments import REPOSITORY
from programs import program

import pytree_nb as pt
from pytree_nb.core._analysis.block_summary import stats_json, summarize
from pytree_nb.core._kernels import compiled
from pytree_nb.core._tree import fast_flatten

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def built():
    program("cc")
    assert compiled.vectors, "Install the package again, now that there is a compiler."


@pytest.mark.parametrize("dtype", passes.DTYPES, ids=lambda x: str(np.dtype(x)))
def test_statistics(dtype):
    passes.compare_statistics(dtype)


@pytest.mark.parametrize("pair", list(itertools.product(passes.FLOATS, passes.FLOATS)), ids=str)
def test_differences(pair):
    passes.compare_differences(*pair)


def test_the_buckets_of_a_sketch():
    passes.compare_sketches()


def test_the_cells_of_a_heatmap():
    passes.compare_cells()


@pytest.mark.parametrize("vectors", [None, True])
@pytest.mark.parametrize("count", [1, 500, 2000, 500_000])
@pytest.mark.parametrize(
    ("dtype", "large"), [("f4", 1e16), ("f8", 1e16), ("f8", 1e308), ("i8", 2**62)]
)
def test_a_mean_keeps_its_digits_where_large_values_cancel(vectors, count, dtype, large):
    values = np.array([large, -large, 1], dtype)
    with passes.using(vectors):
        found = pt.stats([np.tile(values, count), np.repeat(values, count)])
    assert [x.mean for x in found.values()] == [1 / 3] * 2


@pytest.mark.parametrize("vectors", [None, True])
def test_a_mean_is_the_nearest_float_to_the_exact_one(vectors):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=20_000) * 10.0 ** rng.integers(-44, 36, 20_000)).astype("f4")
    with passes.using(vectors):
        found = pt.stats({"w": values})["w"].mean
    assert found == float(sum(map(Fraction, values.tolist())) / len(values))


@pytest.mark.parametrize("dtype", passes.FLOATS, ids=lambda x: str(np.dtype(x)))
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_block_of_the_largest_values_overflows_no_sum(dtype, sign):
    largest, count = sign * float(ml_dtypes.finfo(dtype).max), 2**23 // np.dtype(dtype).itemsize
    values = np.full(count, largest, dtype)
    values[::4] = np.linspace(0, largest, count // 4)
    wide, found = values.astype(float), stats_json(summarize(values))
    assert found["mean"] == math.fsum(wide) / count
    assert found["std"] == pytest.approx(wide.std(), rel=1e-12)


@pytest.mark.parametrize("dtype", passes.FLOATS[1:], ids=lambda x: str(np.dtype(x)))
def test_floats_of_two_bytes_keep_a_small_spread_about_a_large_mean(dtype):
    values = np.full(1_000_000, 1024, dtype)
    values[0] += 8
    assert pt.stats({"w": values})["w"].std == pytest.approx(8e-6 * 999_999**0.5, rel=1e-15, abs=0)


def test_the_modules_are_no_older_than_their_sources():
    sources = {
        compiled.passes: REPOSITORY.glob("core/_kernels/*.[ch]"),
        fast_flatten: REPOSITORY.glob("core/_tree/fast_flatten.p[xy]*"),
    }
    for module, files in sources.items():
        assert ".abi3." in module.__file__
        assert os.path.getmtime(module.__file__) >= max(map(os.path.getmtime, files))


def test_the_sanitizers_find_no_bad_access_and_no_undefined_behaviour(tmp_path):
    cc, module = program("gcc"), tmp_path / "_passes.so"
    flags = [
        "-O2",
        "-g",
        "-fsanitize=address,undefined,float-cast-overflow",
        "-fno-sanitize-recover=all",
    ]
    flags += ["-Wall", "-Werror", "-fPIC", "-shared", f"-I{sysconfig.get_paths()['include']}"]
    subprocess.run([cc, *flags, *REPOSITORY.glob("core/_kernels/*.c"), "-o", module], check=True)
    libraries = [
        subprocess.getoutput(f"{cc} -print-file-name=lib{x}.so") for x in ("asan", "stdc++")
    ]
    settings = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
    }
    subprocess.run([sys.executable, passes.__file__, module], env=os.environ | settings, check=True)
