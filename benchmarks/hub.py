"""A model on the Hub: the bytes that a listing moves, and a restore beside a download and a load.

python benchmarks/hub.py
"""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import psutil
from measuring import interleaved, remove, report

import pytree_nb as pt

MODEL = "google/flan-t5-base"


def received() -> int:
    """All that this machine has received, so it should be doing nothing else."""
    counters = psutil.net_io_counters(pernic=True)
    return sum(x.bytes_recv for x in counters.values())


def main(cache: Path) -> None:
    os.environ["HF_HUB_CACHE"] = str(cache)  # before the library is imported
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    print(f"hf://{MODEL}, with nothing cached")
    before = received()
    pt.show(f"hf://{MODEL}")
    report("received for a listing", (received() - before) / 1e6, 2, "MB")
    ours, theirs = interleaved(
        {
            "pt.restore": lambda: pt.restore(f"hf://{MODEL}"),
            "hf_hub_download and load_file": lambda: load_file(
                hf_hub_download(MODEL, "model.safetensors")
            ),
        },
        rounds=3,
        before=lambda _: remove(cache),
    ).values()
    report("a restore against a download and a load", ours / theirs, 1.2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "hub"))
