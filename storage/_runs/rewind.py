"""Taking a store back to one of its steps."""

from __future__ import annotations

from .._native.manifest import About
from .._native.record_folder import Cut, visible
from .._native.store_files import Rewind
from .native import NativeRun
from .refs import resolve_any
from .step_index import forget_index


def rewind(run: NativeRun, ref: object) -> None:
    """Under the lock, delete what is both numbered above `ref` and written after it."""
    step, steps = resolve_any(run, ref), run.steps()
    if step in steps:
        about = run.abouts([step]).get(step)
        if not isinstance(about, About):
            run.contents(step)  # raises, and says why it cannot be read
        assert isinstance(about, About)
        last, cut = step, Cut(about.lineage.monitor_step or step, about.lineage.stamp)
    else:
        stamp = min(x.stamp for x in visible(run.files.record_entries()) if x.step == step)
        higher = run.abouts([x for x in steps if x > step])
        earlier = [n for n, x in higher.items() if isinstance(x, str) or x.lineage.stamp < stamp]
        last, cut = max(earlier, default=step), Cut(step, stamp)
    forget_index(run)
    run.files.rewind(Rewind(last, cut), run.layout)
    run.use.monitor_step = None
