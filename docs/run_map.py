"""Makes docs/run-map.png: the map of a small GPT-2 in which one layer starts to diverge.

Needs the `test` extra and Chromium.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

import pytree_nb as pt

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests" / "support"))
from lab import open_page  # noqa: E402
from playwright.sync_api import expect  # noqa: E402
from served import serving  # noqa: E402


def train(run, slip_at=None):
    """On the bytes of this manual. From `slip_at`, one layer's weight decay has the wrong sign."""
    torch.manual_seed(0)
    text = torch.tensor(list((DOCS / "safety.md").read_bytes()))
    sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 48, "n_layer": 8, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    own = model.transformer.h[5].mlp.c_fc.weight
    groups = [{"params": [x for x in model.parameters() if x is not own]}, {"params": [own]}]
    optimizer = torch.optim.AdamW(groups, lr=0.001)
    with pt.monitor(model, optimizer, run, every=4, where="!*.bias") as monitor:
        for step in range(1, 401):
            if step == slip_at:
                optimizer.param_groups[1]["weight_decay"] = -60
            tokens = text[torch.randint(len(text) - 32, (8, 1)) + torch.arange(32)]
            with torch.autocast("cpu", torch.float16):
                loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            monitor.log(loss=loss)


def main():
    with tempfile.TemporaryDirectory() as folder:
        train(f"{folder}/runs/exp", slip_at=260)
        with serving("runs/exp", cwd=folder) as url, open_page(height=720, scale=1.5) as page:
            page.goto(f"{url}#view=map&step=320")
            expect(page.locator(".pt-trouble")).to_be_visible()
            expect(page.locator(".pt-browser")).to_have_attribute("data-pending", "0")
            page.screenshot(path=DOCS / "run-map.png")


if __name__ == "__main__":
    main()
