"""The work for each leaf, on a mixture of experts with 46,080 tiny arrays in 60 safetensors shards.

python benchmarks/experts.py
"""

from __future__ import annotations

import itertools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from measuring import interleaved, remove, report
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import pytree_nb as pt

LAYERS, EXPERTS, SHAPE = 60, 256, (16, 16)
STACK = "model.layers.{i}.mlp.experts.{e}.{name}.weight => layers/{i}/{name} | a b -> e a b"

Calls = dict[str, tuple[Callable[[], object], float]]


def write_model(folder: Path, seed: int) -> Path:
    folder.mkdir()
    random, files = np.random.default_rng(seed), {}
    for layer in range(LAYERS):
        file = f"model-{layer + 1:05}-of-{LAYERS:05}.safetensors"
        arrays = {
            f"model.layers.{layer}.mlp.experts.{n}.{name}_proj.weight": x
            for n, name in itertools.product(range(EXPERTS), ("gate", "up", "down"))
            for x in [random.standard_normal(SHAPE, "f4")]
        }
        save_file(arrays, folder / file)
        files |= dict.fromkeys(arrays, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps({"model_type": "experts"}))
    return folder


def list_shapes(folder: Path) -> dict[str, list[int]]:
    shapes = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "numpy") as opened:
            names = opened.keys()
            shapes |= {name: opened.get_slice(name).get_shape() for name in names}
    return shapes


def load_all(folder: Path) -> list[object]:
    return [load_file(file) for file in folder.glob("*.safetensors")]


def without_values(model: Path) -> Calls:
    return {
        "open": (lambda: len(pt.open(model)), 5),
        "show without statistics": (lambda: repr(pt.show(model, stats=False)), 10),
        "remap that stacks the experts": (lambda: pt.remap(model, pt.Rules(STACK)), 10),
    }


def with_values(model: Path, other: Path, out: Path) -> Calls:
    return {
        "restore": (lambda: pt.restore(model), 4),
        "show": (lambda: repr(pt.show(model)), 6),
        "diff, in which every leaf has changed": (lambda: repr(pt.diff(model, other)), 12),
        "export": (lambda: pt.export(model, out), 6),
    }


def compare(name: str, unit: Callable[[], object], calls: Calls, out: Path) -> None:
    print(f"Processor time, over safetensors' {name}")
    every = {name: unit} | {key: call for key, (call, _) in calls.items()}
    times = interleaved(every, rounds=9, before=lambda _: remove(out), clock=time.process_time)
    for key, (_, target) in calls.items():
        report(key, times[key] / times[name], target)


def other_work(model: Path, folder: Path) -> None:
    print("Processor time of other work")
    pt.save(model, saved := folder / "model.h5")
    pt.save(model, part := folder / "part.h5", where=[f"model.layers.{n}.*" for n in range(16)])
    too_many = {f"w{n}": x for n, x in enumerate(np.zeros((1_000_001, 1), "f4"))}

    def refuse() -> None:
        try:
            pt.save(too_many, folder / "never.h5")
        except pt.CheckpointError:
            return
        raise AssertionError("it was saved")

    refusal = "refusing a tree of 1,000,001 arrays"
    calls = {
        "restore with the experts stacked": lambda: pt.restore(model, rename=pt.Rules(STACK)),
        "restore from HDF5": lambda: pt.restore(saved),
        "show of HDF5": lambda: repr(pt.show(saved)),
        "report of 12,288 leaves": lambda: pt.report(part, folder / "r.html", overwrite=True),
        refusal: refuse,
    }
    report(refusal, interleaved(calls, rounds=3, clock=time.process_time)[refusal], 1, "s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, other = (write_model(Path(folder, f"model{n}"), n) for n in range(2))
        out = Path(folder, "out")
        compare("listing of shapes", lambda: list_shapes(model), without_values(model), out)
        compare("load_file", lambda: load_all(model), with_values(model, other, out), out)
        other_work(model, Path(folder))


if __name__ == "__main__":
    main()
