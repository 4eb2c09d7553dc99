"""Two rules on imports that import-linter cannot state.

1. Importing `core` needs only NumPy and ml_dtypes.
2. A package imports only those modules of another that the other's docstring names.
"""

import ast
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path

FOLDERS = ("core", "storage", "pytree_nb")
CORE_NEEDS = {"pytree_nb", "numpy", "ml_dtypes", *sys.stdlib_module_names}


def module_name(file: Path) -> str:
    return ".".join(["pytree_nb", *file.with_suffix("").parts]).replace("nb.pytree_nb", "nb")


def imported(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return [f"{module}.{alias.name}" for alias in node.names]
    return []


def faults(root: Path) -> Iterator[str]:
    files = {
        file.relative_to(root): ast.parse(file.read_bytes())
        for folder in FOLDERS
        for file in sorted((root / folder).rglob("*.py"))
    }
    offered = {
        module_name(file.parent): set(re.findall(r"`(\w+)", ast.get_docstring(module) or ""))
        for file, module in files.items()
        if file.name == "__init__.py" and file.parent.name.startswith("_")
    }
    for file, module in files.items():
        package = module_name(file).rpartition(".")[0]
        for node in ast.walk(module):
            for name in imported(node, package):
                place = f"{file}:{getattr(node, 'lineno', 0)}: imports {name}"
                at_import = file.parts[0] == "core" and node in module.body
                if at_import and name.partition(".")[0] not in CORE_NEEDS:
                    yield f"{place}, which core must not need"
                for other, modules in offered.items():
                    inside = f"{package}.".startswith(f"{other}.") or file.name == "__init__.py"
                    part = name.removeprefix(f"{other}.").partition(".")[0]
                    if name.startswith(f"{other}.") and not inside and part not in modules:
                        yield f"{place}, but the docstring of {other} does not offer `{part}`"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1] if sys.argv[1:] else "."))) or 0)
