"""A bucket's settings, given to the magics and the command."""

import functools
import http.server
import json
import threading

import numpy as np
import pytest
from magic_shell import open_notebook

import pytree_nb as pt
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


def test_one_set_of_options_serves_a_web_source_and_a_bucket(s3, tmp_path):
    pt.save({"w": np.ones(2)}, tmp_path / "m.safetensors")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    options = s3.direct["storage_options"] | {"headers": {"X-Own": "1"}}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/m.safetensors"
        pt.save(url, f"{s3.url}/m.h5", storage_options=options)
        server.shutdown()
    assert pt.restore(f"{s3.url}/m.h5", **s3.direct)["w"].tolist() == [1, 1]


def test_a_key_with_a_line_break_is_refused(s3):
    options = s3.direct["storage_options"] | {"access_key_id": "key\r"}
    with pytest.raises(pt.CheckpointError, match="access_key_id has a space or a line break"):
        pt.open(f"{s3.url}/m.h5", storage_options=options)
