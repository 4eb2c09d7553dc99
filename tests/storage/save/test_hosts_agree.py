"""Which calls of several processes count as one save, also across a restart of the job."""

import os
import subprocess
import sys

import numpy as np
import pytest
from bucket_server import free_port
from environments import REPOSITORY

import pytree_nb as pt
from pytree_nb.storage._save.agree_on_call import SaveCall, refusals
from pytree_nb.storage._save.process_group import Failure

JOB = REPOSITORY / "tests" / "support" / "restarted_job.py"


@pytest.mark.slow
def test_after_torchrun_restarts_a_job_no_message_of_a_dead_attempt_is_believed(tmp_path):
    pt.Store(tmp_path / "run").save({"w": np.zeros(4)}, 1)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    command += ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    # Gloo's own keys go stale too, and would fail the restart first.
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_GLOO_LAZY_INIT": "1"}
    done = subprocess.run([*command, JOB, tmp_path], env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    store = pt.Store(tmp_path / "run")
    assert store.steps() == [2]
    assert store.restore(to="numpy")["w"].tolist() == [10, 10, 11, 11]


def call(name="run", step=None, **rest):
    return SaveCall(f"/{name}", name, step, **{"failed": []} | rest)


@pytest.mark.parametrize(
    ("calls", "refused"),
    [
        ([call(step=1)] * 3, []),
        ([call(step=1), SaveCall("/mount/run", "run", 1)], []),
        ([call(step=2), call(step=1), call(step=3), call(step=3)], [0, 1]),
        ([call(step=1), call(step=1), call()], [0, 1, 2]),
        ([call(step=1), call("other", 2), call(step=1)], [0, 1, 2]),
        ([call("b", failed=["/a"]), call("c", failed=["/b"]), call("b", failed=["/a"])], [0, 2]),
        ([call("b", failed=["/a"]), call("a", failed=["/b"])], [0, 1]),
        ([call("a", failed=["/a"]), call("a", failed=["/a"])], []),
        ([call(step=2), call(step=2), call(step=2, failure=Failure("bad"))], [0, 1, 2]),
        ([call(step=2), call(step=1, failure=Failure("bad"))], [1]),
        ([call(), call(), call(structure="other")], [0, 1, 2]),
    ],
)
def test_those_behind_fail_alone_and_any_other_disagreement_fails_all(calls, refused):
    assert sorted(refusals(dict(enumerate(calls)))) == refused
