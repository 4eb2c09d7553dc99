"""A notebook that is run again, in kernels that really are restarted."""

import pytest
from real_kernel import open_kernel

import pytree_nb as pt

pytestmark = pytest.mark.slow
CELLS = [
    "import numpy as np\n%load_ext pytree_nb",
    "state = {'w': np.random.rand(2), 'step': 0}",
    "%pytree watch state watched --keep-last 1",
    "%pytree save state saved --keep-last 2",
]
TRAIN = "state = {'w': state['w'] + 1, 'step': state['step'] + STEPS}\n" + CELLS[-1]


def test_no_restart_and_no_run_all_prunes_the_trained_step(tmp_path):
    (folder := tmp_path / "work").mkdir()
    for runs in ([300, 1], [1], [1]):
        with open_kernel(folder) as kernel:
            for steps in runs:
                for cell in (*CELLS, *[TRAIN.replace("STEPS", str(steps))] * 2):
                    kernel.run(cell)
    for name, kept in [("watched", [600, 2, 2, 2]), ("saved", [300, 600, *[1, 2] * 3])]:
        store = pt.Store(folder / name)
        assert [store.open(step)["step"] for step in store.steps()] == kept
