"""Which tests are slow, and what the others may not use."""

import shutil
import socket

import pytest
from environments import uv
from hypothesis import given
from hypothesis import strategies as st
from programs import program


@pytest.fixture
def costly(slow):
    pass


@pytest.mark.parametrize(
    "use",
    [lambda: program("sh"), lambda: uv("--version"), lambda: socket.getaddrinfo("127.0.0.2", 80)],
    ids=["program", "package", "host"],
)
def test_a_fast_test_fails_when_it_needs_more_than_python(use):
    with pytest.raises(pytest.fail.Exception, match="mark it `slow`"):
        use()


def test_a_fast_test_finds_no_program_of_the_system():
    assert shutil.which("sh") is None


def test_a_costly_fixture_makes_a_test_slow_and_lifts_the_limits(costly, request):
    assert request.node.get_closest_marker("slow")
    assert program("sh") == shutil.which("sh")


@given(st.none())
def test_a_property_test_is_slow(request, _):
    assert request.node.get_closest_marker("slow")
