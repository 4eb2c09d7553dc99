"""Extracting an adapter beside a loop of torch.linalg.svd, and the memory that explaining takes.

python benchmarks/changes.py
"""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

import torch
from measuring import growth, in_new_process, interleaved, report
from safetensors.torch import load_file, save_file

import pytree_nb as pt

RANK = 16
SIZES = {
    "two blocks of GPT-2": [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 2,
    "a matrix of 4,096 by 4,096": [(4096, 4096)],
}


def write(folder: Path, shapes: list[tuple[int, int]], dtype: torch.dtype) -> None:
    """A change whose singular values fall slowly, over noise."""
    torch.manual_seed(0)
    base = {f"h.{i}.q_proj.weight": torch.randn(x) / 50 for i, x in enumerate(shapes)}
    falling = torch.arange(1, 257) ** -0.5

    def change(rows: int, columns: int) -> torch.Tensor:
        return (torch.randn(rows, 256) * falling) @ torch.randn(256, columns) + torch.randn(
            rows, columns
        )

    tuned = {name: x + change(*x.shape) / 1000 for name, x in base.items()}
    for name, tree in {"base": base, "tuned": tuned}.items():
        save_file({k: x.to(dtype) for k, x in tree.items()}, folder / f"{name}.safetensors")


def extraction(folder: Path, name: str) -> None:
    print(f"An adapter of rank {RANK} for {name}")
    write(folder, SIZES[name], torch.float32)
    files, shares = [folder / f"{x}.safetensors" for x in ("base", "tuned")], {}

    def ours() -> None:
        rows = pt.extract_lora(*files, folder / "adapter", rank=RANK, overwrite=True)
        shares["ours"] = {row["path"]: row["captured"] for row in rows}

    def loop() -> None:
        (base, tuned), factors, shares["loop"] = map(load_file, files), {}, {}
        for path in base:
            u, s, v = torch.linalg.svd(tuned[path] - base[path], full_matrices=False)
            factors |= {
                f"{path}.A": v[:RANK].contiguous(),
                f"{path}.B": (u[:, :RANK] * s[:RANK]).contiguous(),
            }
            shares["loop"][path] = float(s[:RANK].square().sum() / s.square().sum())
        save_file(factors, folder / "loop.safetensors")

    times = interleaved({"pt.extract_lora": ours, "torch.linalg.svd": loop}, rounds=3)
    report("against the loop", times["pt.extract_lora"] / times["torch.linalg.svd"], 0.5)
    gaps = (abs(x / shares["loop"][path] - 1) for path, x in shares["ours"].items())
    report("largest gap in the captured share", 1e6 * max(gaps), 1000, "ppm")


def peak(folder: str, job: str) -> float:
    base, tuned = (f"{folder}/{x}.safetensors" for x in ("base", "tuned"))
    jobs = {
        "diff": lambda: pt.diff(base, tuned).by("role"),
        "diff by index": lambda: pt.diff(base, tuned, axis=0, center=True),
        "spectrum": lambda: pt.spectrum(tuned, base=base),
        "extract_lora": lambda: pt.extract_lora(base, tuned, f"{folder}/lora", rank=64),
    }
    pt.diff({}, {})
    return growth(jobs[job])


def memory(folder: Path) -> None:
    for rows, columns in ((2048, 2048), (14336, 4096)):
        print(f"Memory for 3 matrices of {rows:,} by {columns:,} in bfloat16")
        write(folder, [(rows, columns)] * 3, torch.bfloat16)
        for job in ("diff", "diff by index", "spectrum", "extract_lora"):
            report(job, in_new_process(peak, folder, job), 6 * rows * columns / 2**20 + 256, "MiB")
        shutil.rmtree(folder / "lora")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for size in SIZES:
            extraction(Path(temporary), size)
        memory(Path(temporary))
