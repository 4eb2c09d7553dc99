"""How long a run's log of a million values takes to open, from each source.

python benchmarks/timelines.py
"""

from __future__ import annotations

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from measuring import interleaved, report
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

import pytree_nb as pt

POINTS = 1_000_000
Rows = list[dict[str, float]]


def trainer(folder: Path, rows: Rows) -> None:
    pt.save({"w": np.ones(2)}, (step := folder / f"checkpoint-{len(rows)}") / "model.safetensors")
    history = [row | {"step": step} for step, row in enumerate(rows, 1)]
    (step / "trainer_state.json").write_text(json.dumps({"log_history": history}, indent=2))


def lightning(folder: Path, rows: Rows) -> None:
    (folder / "checkpoints").mkdir(parents=True)
    torch.save({"global_step": 1, "state_dict": {}}, folder / "checkpoints/epoch=0-step=1.ckpt")
    lines = (",".join(map(str, [*row.values(), step])) for step, row in enumerate(rows))
    (folder / "metrics.csv").write_text("\n".join([",".join([*rows[0], "step"]), *lines, ""]))


def tensorboard(folder: Path, rows: Rows) -> None:
    folder.mkdir()
    with (folder / "events.out.tfevents.1.host").open("wb") as file:
        writer = RecordWriter(file)
        for step, row in enumerate(rows):
            for tag, value in row.items():
                event = Event(wall_time=1e9 + step, step=step)
                event.summary.value.add(tag=tag, simple_value=value)
                writer.write(event.SerializeToString())


def store(folder: Path, rows: Rows) -> None:
    trainer(original := folder.with_suffix(".original"), rows)
    pt.copy(original, f"{folder}/")


def main() -> None:
    for metrics in (4, 1):
        print(f"{POINTS // metrics:,} steps with {metrics} values each: pt.log")
        values = np.random.default_rng(0).random((POINTS // metrics, metrics)).tolist()
        rows = [{f"loss{i}": x for i, x in enumerate(row)} for row in values]
        with tempfile.TemporaryDirectory() as scratch:
            calls = {}
            for write in (trainer, lightning, tensorboard, store):
                write(folder := Path(scratch, write.__name__), rows)
                calls[write.__name__] = functools.partial(pt.log, folder)
            del rows, values
            for name, seconds in interleaved(calls, 3).items():
                report(name, seconds, 2, "s")


if __name__ == "__main__":
    main()
