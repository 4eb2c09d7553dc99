"""Fail unless imports run only downward: from pytree_nb/ to storage/ to core/."""

import ast
import importlib.util
import sys
from pathlib import Path

LAYERS = {"core": "pytree_nb.core", "storage": "pytree_nb.storage"}
ALLOWED = {"core": ("pytree_nb.core",), "storage": ("pytree_nb.core", "pytree_nb.storage")}
CORE_NEEDS = {"pytree_nb", "numpy", "ml_dtypes", *sys.stdlib_module_names}


def imported(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return [f"{module}.{alias.name}" for alias in node.names]
    return []


def faults(root: Path) -> list[str]:
    found = []
    for folder, top in LAYERS.items():
        for file in sorted((root / folder).rglob("*.py")):
            package = ".".join([top, *file.relative_to(root / folder).parts[:-1]])
            module = ast.parse(file.read_bytes())
            for node in ast.walk(module):
                for name in imported(node, package):
                    first = name.partition(".")[0]
                    upward = first == "pytree_nb" and not name.startswith(ALLOWED[folder])
                    heavy = folder == "core" and node in module.body and first not in CORE_NEEDS
                    if upward or heavy or first in LAYERS:
                        found.append(f"{file.relative_to(root)}:{node.lineno}: imports {name}")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1] if sys.argv[1:] else "."))) or 0)
