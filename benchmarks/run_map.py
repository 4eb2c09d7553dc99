"""How soon the map of 2,000 leaves by 5,000 records shows in the served page, and how smoothly."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import report

import pytree_nb as pt

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from lab import open_page
from playwright.sync_api import expect
from served import serving

FRAMES = """async (keys) => {
    const [canvas, times] = [document.querySelector(".pt-map canvas"), []];
    for (const key of keys) {
        const start = performance.now();
        canvas.dispatchEvent(new KeyboardEvent("keydown", { key }));
        await new Promise(requestAnimationFrame);
        times.push(performance.now() - start);
    }
    return times;
}"""


def fill(folder):
    """Only its name gives a record its step, so 20 of them serve for all."""
    rng, names = (
        np.random.default_rng(0),
        [f"h.{i}.part{j}.w" for i in range(100) for j in range(20)],
    )
    for step in range(20):
        pt.Store(folder).record({x: rng.normal(size=64) for x in names}, step)
    files = sorted((folder / "records").iterdir())
    for step in range(20, 5000):
        file = files[step % 20]
        os.link(file, file.with_name(f"{step:08d}{file.name[8:]}"))


def main():
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder))
        with serving(folder) as url, open_page(width=1600, height=1000) as page:
            began = time.perf_counter()
            page.goto(f"{url}#view=map")
            page.locator(".pt-map-label").first.wait_for()
            report("the first cells", time.perf_counter() - began, unit="s")
            expect(page.locator(".pt-map")).to_have_attribute("aria-busy", "false", timeout=300_000)
            report("all cells, and the first trouble", time.perf_counter() - began, unit="s")
            frames = page.evaluate(FRAMES, ["+", *["ArrowRight", "ArrowLeft"] * 5, "-"] * 10)
            report("a frame while zooming and panning", statistics.median(frames), unit="ms")
            report("the slowest of those frames", max(frames), unit="ms")


if __name__ == "__main__":
    main()
