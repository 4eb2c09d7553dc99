"""The package as users install it, far from this checkout."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from environments import REPOSITORY, copy_of_source, python_with, run, uv

pytestmark = pytest.mark.slow
MAIN_JOB = """
import numpy as np, core, storage
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance(user_ns={"params": {"w": np.arange(6.0).reshape(2, 3)}})
for line in [
    "%load_ext pytree_nb",
    "%pytree params",
    "half = %pytree map (lambda x: x.astype('float16')) params",
    "%pytree save half model.h5",
    "%pytree save half model.zarr",
    "%pytree restore model.h5 -o first",
    "%pytree restore model.zarr -o second",
    "%pytree browse params -o widget",
]:
    shell.run_cell(line).raise_error()
found = shell.user_ns
assert (core.OWNER, storage.OWNER) == ("user", "user")
assert "export default" in found["widget"]._esm
print(__import__("pytree_nb").__file__)
print(found["first"]["w"].dtype, found["second"]["w"].tolist())
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_of_source(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, so that this is tested too."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, source)
    return next(folder.glob("*.whl"))


@pytest.fixture
def git_url(tmp_path):
    folder = copy_of_source(tmp_path / "repository")
    for name in ("core", "storage"):
        (folder / "pytree_nb" / name).symlink_to(f"../{name}")
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
        run(*git, *command)
    return f"git+{folder.as_uri()}"


def test_the_wheel_holds_every_source_file_under_one_package(wheel, source):
    names = {x for x in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in x}
    expected = {
        f"pytree_nb/{file.relative_to(source).as_posix().removeprefix('pytree_nb/')}"
        for folder in ("pytree_nb", "core", "storage")
        for file in (source / folder).rglob("*.*")
    }
    built = {f"pytree_nb/core/{x}.abi3.so" for x in ("_kernels/_passes", "_tree/fast_flatten")}
    assert (names, "-cp311-abi3-" in wheel.name) == (expected | built, True)


def test_without_a_compiler_it_installs_and_works_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    python = python_with(copy_of_source(tmp_path / "source"), tmp_path / "environment")
    about = json.loads(run(python.with_name("pytree-nb"), "about", "--json", cwd=tmp_path))
    assert (about["statistics"], about["trees"]) == ("NumPy, since none was compiled", "Python")
    job = "import numpy, pytree_nb as pt; tree = pt.core.tree_map(max, {'w': [1]}, {'w': [3]})"
    job += "; print(tree, pt.stats([numpy.arange(4.0)])['0'].mean)"
    assert run(python, "-c", job, cwd=tmp_path).strip() == "{'w': [3]} 1.5"


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_the_main_job_runs_beside_a_user_s_own_core_and_storage(origin, request, tmp_path):
    python = python_with(request.getfixturevalue(origin), tmp_path / "environment")
    for name in ("core.py", "storage.py"):
        (tmp_path / name).write_text("OWNER = 'user'")
    (tmp_path / "job.py").write_text(MAIN_JOB)
    *_, home, result = run(python, "job.py", cwd=tmp_path).splitlines()
    assert home.startswith(str(tmp_path / "environment"))
    assert result == "float16 [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]"
    shown = run(python.with_name("pytree-nb"), "show", "model.h5", "--json", cwd=tmp_path)
    assert json.loads(shown)[0]["max"] == 5


@pytest.mark.parametrize(
    ("code", "needed"),
    [
        ("", []),
        ("pt.save({'w': np.ones(2)}, 'x.zarr'); pt.restore('x.zarr'); pt.stats('x.zarr')", []),
        ("pt.save({'w': np.ones(2)}, 'x.h5')", ["h5py"]),
    ],
)
def test_slow_libraries_are_imported_only_when_needed(code, needed, tmp_path):
    slow = ["h5py", "zarr", "IPython", "jax", "torch", "ml_dtypes", "obstore"]
    report = f"print(json.dumps([name for name in {slow} if name in sys.modules]))"
    script = f"import json, sys, numpy as np, pytree_nb as pt\n{code}\n{report}"
    assert json.loads(run(sys.executable, "-c", script, cwd=tmp_path)) == needed


@pytest.mark.parametrize(
    ("file", "line", "complaint"),
    [
        ("core/_state/bad.py", "from ...storage import _errors", "downward BROKEN"),
        ("core/_tree/bad.py", "from .._state import flat", "Core imports downward BROKEN"),
        ("storage/_places/local_files.py", "def f():\n    from . import local", "cycle BROKEN"),
        ("pytree_nb/_explorer/bad.py", "import IPython", "no notebook BROKEN"),
        ("core/_tree/bad.py", "import h5py", "which core must not need"),
        ("storage/_save/bad.py", "from .._places import bucket", "does not offer `bucket`"),
    ],
)
def test_the_checks_of_imports_fail_for_one_that_breaks_the_order(file, line, complaint, tmp_path):
    folder = copy_of_source(tmp_path)
    with open(folder / file, "a") as module:
        module.write(f"\n{line}\n")
    for name in ("core", "storage"):
        (folder / "pytree_nb" / name).symlink_to(f"../{name}")
    commands = [
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"],
        [sys.executable, REPOSITORY / ".ci" / "check_imports.py"],
    ]
    done = [subprocess.run(x, cwd=folder, capture_output=True, text=True) for x in commands]
    assert any(x.returncode == 1 and complaint in x.stdout + x.stderr for x in done)
