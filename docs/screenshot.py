"""Makes docs/browser.png: GPT-2 in JupyterLab, with one NaN put in to be found.

Needs the `test` extra and Chromium, and takes GPT-2's weights from the Hugging Face Hub.
"""

import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests" / "support"))
from lab import open_lab  # noqa: E402
from playwright.sync_api import expect  # noqa: E402

MOST_BYTES = 400_000
SETUP = """
import numpy as np
import pytree_nb as pt
%load_ext pytree_nb
gpt2 = dict(sorted(pt.restore({file!r}, where="!*.attn.bias", to="numpy").items(), reverse=True))
gpt2 = {{"lm_head.weight": gpt2["wte.weight"]}} | gpt2
gpt2["h.0.attn.c_attn.weight"][500, 1900] = np.nan
"""


def main():
    file = hf_hub_download("openai-community/gpt2", "model.safetensors")
    with tempfile.TemporaryDirectory() as folder, open_lab(folder, width=1200, scale=1.5) as lab:
        lab.run(SETUP.format(file=file))
        browser = lab.show("%pytree browse gpt2")
        expect(browser).to_have_attribute("data-pending", "0")
        for row in (".ln_f", ".h.0", ".h.0.attn", ".h.0.attn.c_attn"):
            group = browser.locator(f'.pt-row[data-id="{row}"]')
            wanted = str(row != ".ln_f").lower()
            if group.get_attribute("aria-expanded") != wanted:
                group.click()
            expect(group).to_have_attribute("aria-expanded", wanted)
        browser.locator('[data-id="=h.0.attn.c_attn.weight"]').click()
        expect(browser.locator(".pt-heatmap")).to_have_attribute("aria-busy", "false")
        lab.page.mouse.move(0, 0)
        size = len(browser.screenshot(path=(target := DOCS / "browser.png")))
    print(f"{target}: {size:,} bytes")
    if size > MOST_BYTES:
        sys.exit(f"That is over the limit of {MOST_BYTES:,}.")


if __name__ == "__main__":
    main()
