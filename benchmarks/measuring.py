"""What the benchmarks share: interleaved timing, peak memory, and the lines of a report."""

from __future__ import annotations

import gc
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

MIB = 1 << 20


def published(model: str = "openai-community/gpt2") -> dict[str, Any]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(model, "model.safetensors"))


def small_leaves(count: float, seed: int = 0) -> dict[str, Any]:
    """Leaves of 1 KiB."""
    import numpy as np

    rows = np.random.default_rng(seed).standard_normal((round(count), 256), "f4")
    return {f"w{i}": row for i, row in enumerate(rows)}


def report(name: str, value: float, target: float | None = None, unit: str = "x") -> None:
    verdict = ""
    if target is not None:
        verdict = f"at most {target:g}: {'met' if value <= target else 'MISSED'}"
    print(f"  {name:<58}{value:8.2f} {unit:<4}{verdict}".rstrip(), flush=True)


def interleaved(
    calls: Mapping[str, Callable[[], Any]],
    rounds: int = 5,
    before: Callable[[str], object] = lambda name: None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Each call's median time. Every round starts one call later, so none keeps a lucky place."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    names = list(calls)
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            before(name)
            gc.collect()
            start = clock()
            result = calls[name]()
            times[name].append(clock() - start)
            del result
    for name, found in times.items():
        spread = f"{min(found):.3f} to {max(found):.3f}"
        print(f"  {name:<57}{statistics.median(found):9.3f} s   ({spread})", flush=True)
    return {name: statistics.median(found) for name, found in times.items()}


def remove(path: Path) -> None:
    """Delete it, and let the disk finish with that before anything is timed."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    os.sync()


def each_file(path: Path, action: Callable[[int], object]) -> None:
    for file in [*path.rglob("*"), path]:
        descriptor = os.open(file, os.O_RDONLY)
        action(descriptor)
        os.close(descriptor)


def evict(path: Path) -> None:
    """Drop synced files from the page cache."""
    each_file(path, lambda descriptor: os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED))


def memory(field: str = "VmHWM") -> float:
    """This process's peak resident memory in MiB; or, for "VmRSS", its present."""
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


def growth(call: Callable[[], Any]) -> float:
    """By how many MiB the process's resident memory rises, at most, during `call`."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = memory("VmRSS")
    call()
    return memory() - before


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Where no memory that an earlier call freed lies ready. Both ways go as JSON."""
    module = Path(function.__code__.co_filename)
    call = f"{module.stem}.{function.__name__}(*json.loads(sys.argv[1]))"
    script = f"import json, sys, {module.stem}; print(json.dumps({call}))"
    command = [sys.executable, "-c", script, json.dumps(arguments, default=os.path.abspath)]
    return json.loads(subprocess.check_output(command, cwd=module.parent).splitlines()[-1])
