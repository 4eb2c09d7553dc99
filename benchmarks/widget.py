"""How soon the browser shows, how many rows it puts in the page, and how much a heatmap sends.

It drives JupyterLab in Chromium, and writes a 2 GiB checkpoint to a temporary folder.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from lab import open_lab
from playwright.sync_api import expect

SETUP = """
import numpy as np
import pytree_nb as pt

rng = np.random.default_rng(0)
small = rng.normal(size=(100_000, 16)).astype("float32")
supply = iter(small)
nested = {f"block{i}": {f"layer{j}": {"w": next(supply), "b": next(supply)} for j in range(500)}
          for i in range(100)}
dotted = {f"h.{i // 100}.part{i % 100}.weight": x for i, x in enumerate(small)}
wide = {f"w{i}": x for i, x in enumerate(small)}
block = rng.standard_normal((8192, 4096), "float32")
pt.save({f"layers.{i}.weight": block[:] for i in range(16)}, "large.h5")
"""
SOURCES = {
    "100,000 leaves, nested": "nested",
    "100,000 leaves, dotted keys": "dotted",
    "100,000 leaves in one dict": "wide",
    "2 GiB checkpoint": "'large.h5'",
}
# The page's own clock, so that the time to drive it is not counted.
TIMER = """() => {
    window.began = performance.now();
    new MutationObserver((_, observer) => {
        if (!document.querySelector(".pt-row[data-id]")) return;
        window.took = performance.now() - window.began;
        observer.disconnect();
    }).observe(document.body, { childList: true, subtree: true });
}"""


def first_screen(lab, source):
    """The seconds from running the cell to rows in the page."""
    lab.run("if 'widget' in globals(): widget.close()")
    expect(lab.page.locator(".pt-browser")).to_have_count(0)
    lab.page.evaluate(TIMER)
    lab.start_cell(f"widget = pt.browse({source})\nwidget")
    lab.page.locator(".pt-row[data-id]").first.wait_for()
    return lab.page.evaluate("window.took") / 1000


def report(what, figure, target=""):
    print(f"{what:<62}{figure:>10}   {target}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder, open_lab(folder, width=1920) as lab:
        lab.run(SETUP)
        browser = lab.page.locator(".pt-browser")
        report("first screen, a kernel's first widget", f"{first_screen(lab, 'small[0]'):.2f} s")
        for what, source in SOURCES.items():
            seconds = statistics.median(first_screen(lab, source) for _ in range(3))
            report(f"first screen, {what}", f"{seconds:.2f} s", "target: under 1 s")
            began = time.perf_counter()
            expect(browser).to_have_attribute("data-pending", "0", timeout=300_000)
            report("  then all statistics", f"{time.perf_counter() - began:.1f} s")
            report(
                "  rows in the page", browser.locator(".pt-row").count(), "target: those in view"
            )

        lab.run(
            """
            sizes, send = [], widget.send
            def counted(content, buffers=None):
                if buffers:
                    sizes.append(len(str(content)) + len(buffers[0]))
                send(content, buffers)
            widget.send = counted
            """
        )
        began = time.perf_counter()
        browser.locator(".pt-row:not(.pt-group)").first.click()
        expect(browser.locator(".pt-heatmap")).to_have_attribute("aria-busy", "false")
        report("heatmap of 8192 × 4096 on disk", f"{time.perf_counter() - began:.2f} s")
        for _ in range(10):
            browser.get_by_label("Zoom in").click()
            expect(browser.locator(".pt-heatmap")).to_have_attribute("aria-busy", "false")
        largest = f"{lab.value('max(sizes)') / 1e6:.2f} MB"
        report("  largest view sent while zooming to single values", largest, "target: about 1 MB")


if __name__ == "__main__":
    main()
