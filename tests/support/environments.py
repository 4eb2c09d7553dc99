"""Fresh virtual environments that hold this package and only what it depends on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from fast_suite import require_slow

REPOSITORY = Path(__file__).parents[2]


def run(*command, **options):
    """Run a program that must succeed, and give what it printed."""
    settings = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {"UV_NATIVE_TLS": "1"}
    options = {"env": settings, "capture_output": True, "text": True} | options
    done = subprocess.run([str(part) for part in command], check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*arguments, **options):
    require_slow("a package index")
    return run(sys.executable, "-m", "uv", "--quiet", *arguments, **options)


def copy_of_source(folder):
    """What a clone has, less the links, which a clone on Windows lacks too."""
    for name in ("pytree_nb", "core", "storage"):
        ignore = shutil.ignore_patterns("__pycache__", "*.so", "core", "storage")
        shutil.copytree(REPOSITORY / name, folder / name, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "setup.py"):
        shutil.copy(REPOSITORY / name, folder)
    return folder


def python_with(requirement, folder):
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", folder, requirement)
    return folder / "bin" / "python"
