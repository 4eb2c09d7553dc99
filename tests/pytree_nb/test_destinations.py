"""The function, the magics and the widget agree on whether a destination is a file or a store."""

import os

import pytest
from widget_page import Page, RefusedError

import pytree_nb as pt


@pytest.fixture(params=["magic", "widget", "function"])
def save(request, nb):
    def by_magic(path):
        if error := nb.attempt(f"%pytree save params {path}").error:
            raise RefusedError(str(error))

    def by_widget(path):
        page = Page(nb.run("w = %pytree browse params\nw").value)
        page.page()
        page.act("save", path=path)

    def by_function(path):
        try:
            pt.save(nb["params"], path)
        except pt.CheckpointError as error:
            raise RefusedError(str(error)) from None

    return {"magic": by_magic, "widget": by_widget, "function": by_function}[request.param]


@pytest.mark.parametrize("name", ["out.gguf", "m.hd5", "m.ONNX", "m.pt", "m.zar", "m.tar.gz"])
def test_a_name_that_suggests_another_format_makes_no_store(save, name):
    with pytest.raises(RefusedError, match=f"Cannot write {name}: a file's name ends in"):
        save(name)
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["run", "lr0.01", "gpt2.large", "out.gguf/"])
def test_any_other_name_is_a_store(save, name):
    save(name)
    assert pt.Store(name).steps() == [0]


@pytest.mark.parametrize("name", ["m.h5", "m.ZARR", "m.zarr/", "m.safetensors"])
def test_a_suffix_that_we_write_gives_one_checkpoint(save, name):
    save(name)
    assert pt.open(name).step is None


@pytest.mark.parametrize("name", ["out.gguf", "m.hd5", "m.h5", "m.pt"])
def test_a_store_that_has_a_file_s_name_takes_more_steps(save, name):
    pt.Store(name).save({"w": 1})
    save(name)
    assert pt.Store(name).steps() == [0, 1]
