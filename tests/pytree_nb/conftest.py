import pytest
from magic_shell import open_notebook


@pytest.fixture
def nb(tmp_path, tmp_path_factory, monkeypatch):
    """A shell that works in `tmp_path`, with the variables `params` and `state`."""
    monkeypatch.chdir(tmp_path)
    with open_notebook(tmp_path_factory.mktemp("ipython")) as notebook:
        yield notebook
