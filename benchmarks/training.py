"""What a record and a monitor cost, and how fast a long run's history is read.

python benchmarks/training.py
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import torch
import transformers
from measuring import interleaved, published, report, small_leaves

import pytree_nb as pt


def recording(folder: Path) -> None:
    for name, tree in {"GPT-2": published(), "500 small leaves": small_leaves(500)}.items():
        print(f"A record of {name}")
        store = pt.Store(folder / name)
        calls = {
            "store.record": lambda store=store, tree=tree: store.record(tree, 1),
            "pt.stats": lambda tree=tree: pt.stats(tree),
        }
        ours, plain = interleaved(calls, rounds=11).values()
        report("against pt.stats", ours / plain, 1.2)
        size = next((folder / name / "records").iterdir()).stat().st_size
        report("size of a leaf", size / len(tree), 400, "B")


def reading(folder: Path) -> None:
    print("5,000 records of 500 leaves")
    pt.Store(folder).record(small_leaves(500), 1)
    (first,) = (folder / "records").iterdir()
    # Only its name gives a record its step.
    for step in range(2, 5001):
        first.with_name(f"{step:08d}{first.name[8:]}").write_bytes(first.read_bytes())
    assert len(pt.Store(folder).history("w250")) == 5000
    calls = {
        "one leaf's history": lambda: pt.Store(folder).history("w250"),
        "log": lambda: pt.Store(folder).log(),
        "check": lambda: pt.check(folder),
    }
    report("one leaf's history", interleaved(calls)["one leaf's history"], 1, "s")


def monitoring(folder: Path) -> None:
    print("Training a GPT-2 of 4 layers and width 128, on 8 sequences of 64 tokens")
    config = transformers.GPT2Config(n_layer=4, n_head=4, n_embd=128, vocab_size=1000)
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters())

    def train() -> None:
        tokens = torch.randint(1000, (8, 64))
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    step = interleaved({"a step": train}, rounds=21)["a step"]
    for name, activations in {"a recorded step": False, "with activations": True}.items():
        with pt.monitor(model, optimizer, folder / name, every=1, activations=activations):
            interleaved({name: train}, rounds=21)

    # The hooks cost less than a step's time varies, so they are timed on the same layers made tiny.
    config = transformers.GPT2Config(
        n_layer=4, n_head=1, n_embd=2, vocab_size=4, bos_token_id=0, eos_token_id=0
    )
    tiny = transformers.GPT2LMHeadModel(config)
    stepper = torch.optim.SGD(tiny.parameters(), foreach=True)

    def idle(watched: bool) -> None:
        monitor = pt.monitor(tiny, stepper, folder / "idle", every=10**9) if watched else None
        for _ in range(500):
            stepper.zero_grad()
            batch = torch.randint(4, (1, 16))
            (loss := tiny(batch, labels=batch).loss).backward()
            stepper.step()
            if monitor:
                monitor.log(loss=loss)
        if monitor:
            monitor.close()

    calls = {"500 tiny steps": lambda: idle(False), "monitored and logged": lambda: idle(True)}
    plain, watched = interleaved(calls, rounds=9).values()
    report("added to a step that is not recorded", (watched - plain) / 500 * 1e6, unit="µs")
    report("as a share of a step", 100 * (watched - plain) / 500 / step, 1, "%")


if __name__ == "__main__":
    for measure in (recording, reading, monitoring):
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name))
