"""A real IPython shell with the extension loaded, driven a cell at a time."""

import atexit
import sys
import textwrap
from contextlib import contextmanager
from dataclasses import dataclass

from IPython.core.completer import provisionalcompleter
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from pytree_nb._display import progress_bars

PRELUDE = """
import numpy as np
import pytree_nb as pt
%load_ext pytree_nb
params = {
    "dense": {"kernel": np.arange(6, dtype="float32").reshape(2, 3), "bias": np.ones(3, "float32")},
    "head": {"kernel": np.full((3, 1), 0.5, "float32")},
}
state = {"params": params, "step": 7}
"""


@dataclass
class Cell:
    """What one cell did. `text` is what it printed, followed by what it displayed."""

    text: str
    stderr: str
    displayed: list
    error: BaseException | None
    value: object


class Notebook:
    def __init__(self, shell):
        self.shell = shell

    def __getitem__(self, name):
        return self.shell.user_ns[name]

    def __setitem__(self, name, value):
        self.shell.user_ns[name] = value

    def __contains__(self, name):
        return name in self.shell.user_ns

    def attempt(self, code, *, silent=False):
        with capture_output(display=False) as streams, self._displays() as shown:
            result = self.shell.run_cell(textwrap.dedent(code).strip("\n"), not silent, silent)
        text = streams.stdout + "".join(data["text/plain"] + "\n" for data in shown)
        error = result.error_before_exec or result.error_in_exec
        return Cell(text, streams.stderr, shown, error, result.result)

    @contextmanager
    def _displays(self):
        shown = []
        self.shell.display_pub.publish = lambda data, *args, **kwargs: shown.append(data)
        yield shown
        del self.shell.display_pub.publish

    def run(self, code, *, silent=False):
        """If `silent`, nothing hears of the cell's end, as when a thread makes a change."""
        cell = self.attempt(code, silent=silent)
        assert cell.error is None, cell.text + cell.stderr
        return cell

    def mistake(self, code):
        """The message of a cell that must fail, and with no traceback."""
        cell = self.attempt(code)
        assert type(cell.error) is UsageError, cell.text + cell.stderr
        assert "Traceback" not in cell.text + cell.stderr
        assert str(cell.error) in cell.stderr
        return str(cell.error)

    def complete(self, line):
        """The lines that Tab at the end of `line` offers."""
        with provisionalcompleter():
            found = list(self.shell.Completer.completions(line, len(line)))
        return {line[: x.start] + x.text for x in found}


@contextmanager
def open_notebook(folder):
    """`folder` takes IPython's own files."""
    config = Config()
    config.HistoryManager.enabled = False
    config.Completer.use_jedi = False  # it takes seconds to start
    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(config=config, ipython_dir=str(folder))
    shell.display_formatter.active_types = shell.display_formatter.format_types
    # Or what a cell prints would depend on how busy the machine is.
    delay, progress_bars.DELAY = progress_bars.DELAY, 3600
    try:
        notebook = Notebook(shell)
        notebook.run(PRELUDE)
        yield notebook
    finally:
        progress_bars.DELAY = delay
        with capture_output(display=False):
            shell.extension_manager.unload_extension("pytree_nb")
        shell.user_ns.clear()
        atexit.unregister(shell.atexit_operations)  # for each shell, it would collect garbage
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = main
