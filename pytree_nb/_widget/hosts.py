"""Whether the page is a notebook that its viewer edits, or an app for visitors."""

from __future__ import annotations

import os
import sys

from IPython import get_ipython
from IPython.core.interactiveshell import InteractiveShell


def viewer_can_run_code() -> bool:
    """Only the hosts that are known to run the viewer's own cells count.

    Shiny and Panel show widgets with no shell, and Solara with an imitation of one. Voilà has a
    real shell, but passes on no cell from the page.
    """
    if (marimo := sys.modules.get("marimo")) is not None and marimo.running_in_notebook():
        return bool(marimo.app_meta().mode == "edit")
    return isinstance(get_ipython(), InteractiveShell) and "VOILA_BASE_URL" not in os.environ
