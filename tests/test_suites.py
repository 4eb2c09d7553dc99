"""Which tests are slow, and what the others may not use."""

import re
import shutil
import socket
import sys
from pathlib import Path

import pytest
from environments import run, uv
from hypothesis import given
from hypothesis import strategies as st
from programs import program

CASES = """
import pytest

@pytest.mark.parametrize("n", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_a(n): ...

@pytest.mark.every_case
@pytest.mark.parametrize("n", [1, 2, 3])
def test_b(n): ...
"""


@pytest.fixture
def costly(slow):
    pass


@pytest.mark.every_case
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


def test_of_the_unmarked_cases_only_the_first_and_the_last_are_fast(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "from fast_suite import mark_slow as pytest_collection_modifyitems"
    )
    (tmp_path / "test_cases.py").write_text(CASES)
    support = Path(__file__).with_name("support").as_posix()
    options = "--collect-only", "-q", "-o", f"pythonpath='{support}'", "-m", "not slow"
    listed = run(sys.executable, "-m", "pytest", *options, cwd=tmp_path)
    assert re.findall(r"::test_(\w+\[\d\])", listed) == ["a[1]", "a[3]", "b[1]", "b[2]", "b[3]"]
