"""GPT-2 through rules, beside a script of plain NumPy; and finding the rules of three models.

python benchmarks/porting.py
"""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from measuring import MIB, growth, in_new_process, interleaved, report
from safetensors.numpy import load_file

import pytree_nb as pt

RULES = """
    h.{i}.attn.bias          =>
    h.{i}.attn.c_attn.weight => attn/{p:q,k,v}/kernel | d (p h k) -> i d h k, h=12
    h.{i}.attn.c_attn.bias   => attn/{p:q,k,v}/bias   | (p h k) -> i h k, h=12
    h.{i}.mlp.{name}.weight  => mlp/{name}/kernel     | a b -> i b a
    h.{i}.{rest*}            => rest/{rest}
"""


def by_hand(file: str) -> dict[str, Any]:
    old = load_file(file)
    new = {key: x for key, x in old.items() if not key.startswith("h.")}
    for name in {key.split(".", 2)[2] for key in old if key.startswith("h.")} - {"attn.bias"}:
        layers = [old[f"h.{i}.{name}"] for i in range(12)]
        if name.startswith("attn.c_attn"):
            for n, part in enumerate("qkv"):
                cut = [
                    x[..., 768 * n : 768 * (n + 1)].reshape(*x.shape[:-1], 12, 64) for x in layers
                ]
                new[f"attn/{part}/{'kernel' if 'weight' in name else 'bias'}"] = np.stack(cut)
        elif name.startswith("mlp") and name.endswith("weight"):
            # Without `out`, NumPy would keep the transposed order in memory and move nothing.
            out = np.empty((12, *layers[0].shape[::-1]), "f4")
            new[f"mlp/{name.split('.')[1]}/kernel"] = np.stack([x.T for x in layers], out=out)
        else:
            new[f"rest/{name}"] = np.stack(layers)
    return new


def memory_of_save(file: str, suffix: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return growth(lambda: pt.save(file, Path(folder, f"m{suffix}"), rename=pt.Rules(RULES)))


def finding_rules(name: str) -> tuple[float, float]:
    """The seconds and MiB for one of the ports in the notebook."""
    import jax
    import torch
    import transformers
    from flax import nnx

    sys.path.append(str(Path(__file__).parents[1] / "notebooks"))
    from models import gpt2, resnet, whisper

    torch.manual_seed(0)
    if "gpt2" in name:
        reference = transformers.AutoModelForCausalLM.from_pretrained(name)
        target = nnx.eval_shape(lambda: gpt2.GPT2(nnx.Rngs(0)))
        ours = theirs = torch.randint(50_000, (1, 12))
    elif "whisper" in name:
        reference = transformers.WhisperModel.from_pretrained(name).encoder
        target, theirs = whisper.AudioEncoder(jax.random.key(0)), torch.randn(1, 80, 3000)
        ours = theirs[0]
    else:
        reference = transformers.AutoModelForImageClassification.from_pretrained(name)
        target = nnx.eval_shape(lambda: resnet.ResNet50(nnx.Rngs(0)))
        ours = (theirs := torch.randn(1, 3, 96, 96)).permute(0, 2, 3, 1)
    start = time.perf_counter()
    used = growth(lambda: pt.find_rules(reference, target, (theirs,), (ours,)))
    return time.perf_counter() - start, used


def main() -> None:
    print("GPT-2 from its safetensors file into stacks of layers")
    file = hf_hub_download("openai-community/gpt2", "model.safetensors")
    ported = pt.remap(file, pt.Rules(RULES))
    assert not pt.diff(ported, by_hand(file))
    ours, theirs = interleaved(
        {
            "pt.restore with rules": lambda: pt.restore(file, rename=pt.Rules(RULES)),
            "load_file and NumPy": lambda: by_hand(file),
        },
        rounds=7,
    ).values()
    report("against the script", ours / theirs, 1.2)
    limit = round(3 * max(leaf.nbytes for leaf in ported.values()) / MIB + 256)
    for suffix in (".h5", ".safetensors"):
        used = in_new_process(memory_of_save, Path(file), suffix)
        report(f"memory to save it as {suffix}", used, limit, "MiB")
    print("find_rules, from transformers into JAX")
    for name in ("distilbert/distilgpt2", "openai/whisper-tiny", "microsoft/resnet-50"):
        seconds, used = in_new_process(finding_rules, name)
        report(name, seconds, 60, "s")
        report("  its memory", used, unit="MiB")


if __name__ == "__main__":
    main()
