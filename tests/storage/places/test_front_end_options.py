"""A bucket's settings, given to the magics and the command."""

import json

import pytest
from magic_shell import open_notebook

from pytree_nb._cli import main


@pytest.fixture
def nb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_notebook(tmp_path / "ipython") as notebook:
        yield notebook


def test_storage_options_reach_every_verb(nb, s3, capsys):
    options = {k: x for k, x in s3.direct["storage_options"].items() if k != "retry_config"}
    typed = [f"{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in options.items()]
    words = [word for pair in typed for word in ("--storage-option", pair)]
    nb["options"] = options
    flags = " ".join(f"--storage-option {key}=(options[{key!r}])" for key in options)
    run = f"{s3.url}/run"
    nb.run(f"%pytree save params {run} {flags}")
    for line in ("show", "stats", "log", "history", "check", "verify", "plan"):
        assert main([line, run, *words]) in (0, 1), capsys.readouterr().err
        nb.run(f"%pytree {line} {run} {flags}")
    for line in (f"select {run} head", f"map np.abs {run}", f"restore {run}", f"average {run}"):
        nb.run(f"%pytree {line} {flags} -o made")
        assert "head" in str(nb["made"].keys())
    browser = nb.run(f"x = %pytree browse {run} {flags}\nx").value
    code = browser._notebook.explorer.main.code
    assert nb.run(f"len(pt.open({code}))").value == 3
    browser.close()
