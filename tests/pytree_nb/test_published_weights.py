"""Published weights go through the magics bit for bit, as safetensors itself reads them."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def published():
    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    return path, load_file(path)


def bits(tree):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in tree.items()}


@pytest.mark.parametrize("suffix", ["h5", "zarr"])
def test_minilm_is_shown_mapped_saved_and_restored_bit_for_bit(nb, published, suffix):
    nb["path"], weights = published
    nb.run("%pytree restore {path} -o weights")
    assert bits(nb["weights"]) == bits(weights)

    text = nb.run("%pytree weights -o view").text
    assert f"104 leaves · {sum(x.size for x in weights.values()):,} values" in text
    assert "0–5 ×6" in text
    assert len(text.splitlines()) < 45
    for row in nb["view"].records():
        values = weights[row["path"]]
        assert (row["min"], row["max"]) == (values.min(), values.max())
        assert row["std"] == pytest.approx(values.std(dtype=float), rel=1e-6)

    nb.run(f"""
        half = %pytree map (lambda x: x.astype("float16")) weights --where *dense.weight
        %pytree save weights half both.{suffix}
        back = %pytree restore both.{suffix}
    """)
    half = {
        k: x.astype(np.float16) if k.endswith("dense.weight") else x for k, x in weights.items()
    }
    assert bits(nb["back"]["weights"]) == bits(weights)
    assert bits(nb["back"]["half"]) == bits(half) != bits(weights)
