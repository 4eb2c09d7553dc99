"""What the views show of quantized models."""

import gguf
import numpy as np

import pytree_nb as pt
from pytree_nb._explorer.explorer import Explorer
from pytree_nb._explorer.subjects import open_saved


def rows_of(*sources):
    explorer = Explorer(*map(open_saved, sources))
    return explorer.rows({**explorer.first_request(), "work": True})["rows"]


def test_views_show_the_stored_type_and_bytes_of_a_gguf_array(tmp_path):
    kind, writer = gguf.GGMLQuantizationType.Q8_0, gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    blocks = gguf.quantize(np.full((2, 64), 0.5, "f4"), kind)
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (shown,), (row,) = pt.show(tmp_path).records(), rows_of(tmp_path / "m.gguf")
    assert (shown["dtype"], shown["shape"], shown["nbytes"]) == ("Q8_0", (2, 64), blocks.nbytes)
    assert (row["dtype"], row["size"], row["bytes"]) == ("Q8_0", 128, blocks.nbytes)
    assert abs(row["mean"] - 0.5) < 1e-3


def test_a_comparison_gives_codes_no_error_and_names_the_remedy(tmp_path):
    pt.save({"fc.weight": np.array([[0.5, -0.3]], "f4")}, tmp_path / "a.h5")
    codes = {"fc.weight": np.array([[127, -76]], "i1"), "fc.SCB": np.array([0.5], "f4")}
    pt.save(codes, tmp_path / "b.h5")
    (row,) = [x for x in rows_of(tmp_path / "a.h5", tmp_path / "b.h5") if x["path"] == "fc.weight"]
    assert row["change"] is None
    assert "codes of bitsandbytes int8" in row["detail"]
    assert "pt.dequantize" in row["detail"]
