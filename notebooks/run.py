"""Run a notebook in a real kernel of this interpreter, and print each cell's text output.

python notebooks/run.py notebooks/tour.ipynb
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

WIDGET = "application/vnd.jupyter.widget-view+json"


def text_of(cell: Any) -> str:
    """What a cell printed and displayed."""
    parts = []
    for output in cell.get("outputs", ()):
        if output.output_type == "stream":
            # A progress bar redraws its line; only what is left of it counts.
            parts.append(re.sub(r"[^\n]*\r(?!\n)", "", output.text))
        elif output.output_type == "error":
            parts.append(f"{output.ename}: {output.evalue}\n")
        elif WIDGET in output.data:
            parts.append("(an interactive widget: open the notebook in JupyterLab to use it)\n")
        else:
            parts.append(output.data.get("text/plain", "") + "\n")
    return "".join(parts)


def execute(notebook: Any, after_cell: Callable[[Any], object] = lambda cell: None) -> None:
    """Fill in `notebook`'s outputs. The kernel starts in an empty, temporary folder."""
    with tempfile.TemporaryDirectory() as scratch:
        # A kernel installed for the user may belong to another interpreter, so bring our own.
        spec = Path(scratch, "kernels", "here")
        spec.mkdir(parents=True)
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        argv.append("--log-level=ERROR")
        # As in Jupyter, a notebook can import the modules that lie beside it.
        paths = filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")])
        kernel = {"argv": argv, "language": "python", "env": {"PYTHONPATH": os.pathsep.join(paths)}}
        (spec / "kernel.json").write_text(json.dumps(kernel))
        specs = KernelSpecManager(kernel_dirs=[str(spec.parent)])
        (folder := Path(scratch, "work")).mkdir()
        client = NotebookClient(
            notebook,
            km=AsyncKernelManager(kernel_name="here", kernel_spec_manager=specs, ip="127.0.0.1"),
            timeout=600,
            record_timing=False,
            store_widget_state=False,
            on_cell_executed=lambda cell, **_: after_cell(cell),
        )
        client.execute(cwd=str(folder), cleanup_kc=True)


def print_cell(cell: Any) -> None:
    first, *others = cell.source.splitlines()
    prompt = f"In [{cell.execution_count}]: "
    lines = [prompt + first, *("...: ".rjust(len(prompt)) + line for line in others)]
    print(*lines, text_of(cell), sep="\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebook", type=Path)
    options = parser.parse_args()
    notebook = nbformat.read(options.notebook, as_version=4)  # type: ignore[no-untyped-call]
    try:
        execute(notebook, print_cell)
    except CellExecutionError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
