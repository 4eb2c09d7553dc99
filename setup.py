"""The compiled parts, which pyproject.toml cannot describe. Both are optional."""

import os
import sysconfig

from Cython.Build import cythonize
from setuptools import Extension, setup

KERNELS = "core/_kernels"


def extensions():
    stable = {"py_limited_api": True, "define_macros": [("Py_LIMITED_API", "0x030B0000")]}
    passes = Extension(
        "pytree_nb.core._kernels._passes",
        [f"{KERNELS}/module.c", f"{KERNELS}/passes.c"],
        depends=[f"{KERNELS}/loops.h", f"{KERNELS}/passes.h"],
        # Python's own flag -fwrapv would keep loops from being vectorized.
        extra_compile_args=["/std:c11"] if os.name == "nt" else ["-O3", "-g0", "-fno-wrapv"],
        **stable,
    )
    flatten = Extension(
        "pytree_nb.core._tree.fast_flatten", ["core/_tree/fast_flatten.py"], **stable
    )
    directives = {"language_level": 3, "annotation_typing": False}
    found = [passes, *cythonize(flatten, build_dir="build", compiler_directives=directives)]
    for extension in found:
        extension.optional = True
    return found


# A Python without the GIL has no stable ABI.
if os.environ.get("PYTREE_NB_PURE") or sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup()
else:
    setup(ext_modules=extensions(), options={"bdist_wheel": {"py_limited_api": "cp311"}})
