"""h5py holds its global lock all through a loop over `items()`, and our threads use h5py too."""

import subprocess
import sys

SCRIPT = """
import h5py, numpy as np, pytree_nb as pt

tree = {f"w{i}": np.full(1000, i) for i in range(20)}
pt.save(tree, "m.h5")
with h5py.File("m.h5") as file:
    for _ in file.items():
        pt.verify("m.h5")
        pt.save(tree, "packed.h5", compress=True)
        store = pt.Store("run", format="hdf5")
        store.save(pt.restore("packed.h5"), background=True)
        print(store.restore()["w7"].sum())
        break
"""


def test_checkpoints_work_within_a_loop_over_an_h5py_file(tmp_path):
    # In a process of its own, since a deadlock here would not yield to a signal.
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout == "7000\n", done.stderr
