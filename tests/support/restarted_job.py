"""A job for torchrun whose first attempt dies in a save, and leaves its messages behind."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from patches import patch
from torch.distributed.tensor import DTensor, Shard

import pytree_nb as pt
from pytree_nb.storage._save import agree_on_call, shard_assignment


def after(owner, name, action):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args: (real(*args), action())[0])


def wait_for(mark):
    while not mark.exists():
        time.sleep(0.01)


def main(folder, attempt, rank):
    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    shard = torch.full((2,), 10.0 * attempt + rank)
    state = {"w": DTensor.from_local(shard, mesh, [Shard(0)], run_check=False)}
    mark = folder / f"mark-{attempt}"
    if (attempt, rank) == (0, 0):  # it dies after the other has reported
        patch(
            shard_assignment,
            "collect",
            lambda *_: (wait_for(mark), os.kill(os.getpid(), signal.SIGKILL)),
        )
    elif (attempt, rank) == (0, 1):
        after(shard_assignment, "report", mark.touch)
    elif rank == 0:  # it comes first, and finds the report of a dead process
        after(agree_on_call._Handshake, "_put", mark.touch)
    else:
        wait_for(mark)
    pt.Store(folder / "run", keep_last=1).save(state, 2, timeout=60)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"]))
