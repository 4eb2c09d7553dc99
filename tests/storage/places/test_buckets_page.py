"""The example that leads docs/buckets.md runs."""

import re

import numpy as np
from environments import REPOSITORY

import pytree_nb as pt


def test_the_manuals_example_runs(s3, monkeypatch):
    for name, value in s3.options().items():
        if name != "retry_config":
            monkeypatch.setenv(f"AWS_{name.upper()}", value)
    page = (REPOSITORY / "docs" / "buckets.md").read_text("utf-8")
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    state = {"params": {"body": {"weight": np.eye(4)}}}
    exec(code.replace("s3://my-bucket", s3.url), {"pt": pt, "state": state})
    for saved in ("models/a.zarr", "runs/exp@100"):
        assert not pt.diff(f"{s3.url}/{saved}", state)
