"""The limits of a test that is not marked `slow`: no program but Python, and no download."""

import socket
import sysconfig
from contextlib import contextmanager

import pytest

LOOPBACK = (None, "127.0.0.1", "::1", "localhost")
_confined = False


def require_slow(need):
    """Fail the current test, unless it is marked `slow`."""
    if _confined:
        pytest.fail(f"This test needs {need}, so mark it `slow`: see docs/developing.md")


@contextmanager
def confined():
    """Within it, PATH has only the environment's own scripts, and only loopback is looked up."""
    look_up = socket.getaddrinfo

    def look_up_loopback(host, *args, **options):
        if host not in LOOPBACK:
            require_slow(f"the host {host}")
        return look_up(host, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "_confined", True)
        patch.setenv("PATH", sysconfig.get_path("scripts"))
        patch.setattr(socket, "getaddrinfo", look_up_loopback)
        yield
