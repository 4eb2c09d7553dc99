"""`pytree-nb browse` in a process of its own."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

COMMAND = [str(Path(sys.executable).with_name("pytree-nb")), "browse"]


def _heed_ctrl_c():
    """A shell's background job, as the tests may be, passes on that it ignores it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def serving(*arguments, cwd=None, browser=None):
    """Gives the URL. The server must end on Ctrl-C, and must have complained of nothing.

    `browser` is a program that it takes for the user's web browser.
    """
    command = [*COMMAND, *map(str, arguments), *([] if browser else ["--no-open"])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    pipes["env"] = os.environ | {"BROWSER": str(browser)}
    with subprocess.Popen(command, cwd=cwd, text=True, preexec_fn=_heed_ctrl_c, **pipes) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            yield url
            process.send_signal(signal.SIGINT)
            assert (*process.communicate(timeout=60), process.returncode) == ("", "", 130)
        finally:
            process.kill()
