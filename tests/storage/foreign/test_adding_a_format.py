"""The file and the row in docs/adding-a-format.md are all that a new format needs."""

import re
import struct
import sys

import numpy as np
import pytest
from environments import REPOSITORY
from magic_shell import open_notebook

import pytree_nb as pt
from pytree_nb.storage import _formats
from pytree_nb.storage._foreign import formats

HEADER = b'{"w": [2, 3], "b": [1]}'
TOY = b"TOY1" + struct.pack("<I", len(HEADER)) + HEADER + struct.pack("<7f", *range(7))
TREE = {"w": np.arange(6, dtype="f4").reshape(2, 3), "b": np.full(1, 6, "f4")}


@pytest.fixture(autouse=True)
def toy_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.toy").write_bytes(TOY)


@pytest.fixture
def add_format(tmp_path_factory, monkeypatch):
    def add():
        page = (REPOSITORY / "docs" / "adding-a-format.md").read_text("utf-8")
        *code, row = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        folder = tmp_path_factory.mktemp("formats")
        (folder / "toy.py").write_text("\n\n".join(code))
        monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(folder)])
        monkeypatch.setattr(_formats, "FORMATS", (*_formats.FORMATS, eval(row, vars(_formats))))

    yield add
    sys.modules.pop(f"{formats.__name__}.toy", None)
    vars(formats).pop("toy", None)


def test_open_restore_and_show_gain_it(add_format):
    with pytest.raises(pt.CheckpointError, match="unknown format"):
        pt.open("model.toy")
    add_format()
    opened = pt.open("model.toy")
    assert (opened.format, opened["w"][1].tolist()) == ("toy", [3, 4, 5])
    restored = pt.restore("model.toy")
    assert {key: x.tolist() for key, x in restored.items()} == {
        "w": [[0, 1, 2], [3, 4, 5]],
        "b": [6],
    }
    assert {row["path"]: row["max"] for row in pt.show("model.toy").records()} == {"w": 5, "b": 6}


def test_it_notices_a_short_or_a_replaced_file(add_format, tmp_path):
    add_format()
    opened = pt.open("model.toy")
    (tmp_path / "model.toy").write_bytes(TOY[:-1])
    with pytest.raises(pt.CheckpointError, match="was replaced"):
        opened["w"][0]
    with pytest.raises(pt.CorruptCheckpointError, match="cut short"):
        pt.open("model.toy")


def test_messages_that_list_formats_or_suffixes_gain_it(add_format, tmp_path):
    (tmp_path / "notes").write_text("hello")
    add_format()
    with pytest.raises(pt.CheckpointError, match=r"pytree-nb reads .* and Toy files"):
        pt.open("notes")
    with pytest.raises(pt.CheckpointError, match=r"\.npz or \.toy to export"):
        pt.save(TREE, "model.odd")
    with pytest.raises(pt.CheckpointError, match=r"Did you mean 'model\.toy'"):
        pt.open("model")


def test_export_gains_it(add_format, tmp_path):
    add_format()
    with pytest.warns(pt.PytreeWarning, match=r"In a \.toy file, the metadata is left out"):
        pt.save(TREE, "copy.toy", metadata={"run": 1})
    assert (tmp_path / "copy.toy").read_bytes() == TOY
    with pytest.raises(pt.CheckpointError, match=r"\.toy file cannot hold n \(dtype int8\)"):
        pt.save({"n": np.ones(2, "i1")}, "other.toy")


def test_the_magic_completes_it_and_saves_to_it_as_a_file(add_format, tmp_path, tmp_path_factory):
    with open_notebook(tmp_path_factory.mktemp("ipython")) as nb:
        pt.save(TREE, "model.h5")  # where we offer nothing, IPython offers every file
        assert nb.complete("%pytree show mod") == {"%pytree show model.h5"}
        add_format()
        assert nb.complete("%pytree show mod") == {
            "%pytree show model.h5",
            "%pytree show model.toy",
        }
        nb.run("%pytree save model.toy copy.toy")
        assert (tmp_path / "copy.toy").read_bytes() == TOY
        assert ".toy to export" in nb.mistake("%pytree save params copy.toyy")
