"""Which tests are slow, and the limits of the others: no program but Python, and no download."""

import socket
import sysconfig
from collections import defaultdict
from contextlib import contextmanager

import pytest
from hypothesis import is_hypothesis_test

LOOPBACK = (None, "127.0.0.1", "::1", "localhost")
_confined = False


def mark_slow(items):
    """Mark property tests, users of costly fixtures, and all but two cases of any other test."""
    fast_cases = defaultdict(list)
    for item in items:
        if "slow" in item.fixturenames or is_hypothesis_test(item.obj):
            item.add_marker("slow")
        elif not any(map(item.get_closest_marker, ("slow", "gpu", "every_case"))):
            fast_cases[item.parent, item.originalname].append(item)
    for cases in fast_cases.values():
        for item in cases[1:-1]:
            item.add_marker("slow")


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
