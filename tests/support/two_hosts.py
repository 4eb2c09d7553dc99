"""Two real processes of JAX or PyTorch on loopback, which run scenarios together.

A scenario is a function of a `Host` in `host_scenarios`. What it returns, or raises, is reported.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np


class JaxHost:
    """Each process has two devices, so that the mesh has two dimensions."""

    def __init__(self, rank, size, folder, port):
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
        collectives = "jax_cpu_collectives_implementation"
        if jax.config.values[collectives] == "gloo":  # it would listen elsewhere
            jax.config.update(collectives, None)
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            size,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        self.rank, self.folder, self.jax = rank, folder, jax
        self.mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(size, 2), ("hosts", "local"))

    def sharding(self, layout):
        axes = {
            "rows": ["hosts"],
            "columns": [None, "hosts"],
            "grid": ["hosts", "local"],
            "replicated": [],
        }[layout]
        return self.jax.sharding.NamedSharding(self.mesh, self.jax.sharding.PartitionSpec(*axes))

    def spread(self, values, layout):
        sharding = self.sharding(layout)
        return self.jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    def template(self, values, layout):
        return self.jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=self.sharding(layout))

    def holds(self, array, values, layout):
        shards = array.addressable_shards
        return array.sharding == self.sharding(layout) and all(
            np.array_equal(shard.data, values[shard.index]) for shard in shards
        )


class TorchHost:
    def __init__(self, rank, size, folder, port):
        import torch
        import torch.distributed.tensor

        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/rendezvous-{port}", timedelta(seconds=120), size, rank
        )
        self.rank, self.folder, self.torch = rank, folder, torch
        self.mesh = torch.distributed.init_device_mesh("cpu", (size, 1))

    def spread(self, values, layout):
        tensors = self.torch.distributed.tensor
        rows, columns, everywhere = tensors.Shard(0), tensors.Shard(1), tensors.Replicate()
        placements = {
            "rows": [rows, everywhere],
            "columns": [columns, everywhere],
            "grid": [rows, columns],
            "replicated": [everywhere, everywhere],
        }[layout]
        whole = self.torch.from_numpy(values)
        return tensors.distribute_tensor(whole, self.mesh, placements, src_data_rank=None)

    def template(self, values, layout):
        return self.spread(np.zeros_like(values), layout)

    def holds(self, array, values, layout):
        expected = self.spread(values, layout)
        same_layout = (array.placements, array.shape) == (expected.placements, expected.shape)
        return same_layout and self.torch.equal(array.to_local(), expected.to_local())


def run_together(engine, folder, scenarios, size=2, module="host_scenarios", path=()):
    """For each process, its outcome of each scenario that it lived through."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    settings["AWS_EC2_METADATA_DISABLED"] = "true"
    settings["PYTHONPATH"] = os.pathsep.join(map(str, path))
    outputs = [Path(folder, f"{port}-{rank}.log") for rank in range(size)]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, output in enumerate(outputs):
            words = sys.executable, __file__, engine, rank, size, folder, port, module, *scenarios
            log = stack.enter_context(output.open("w"))
            processes.append(
                subprocess.Popen(map(str, words), stdout=log, stderr=log, env=settings)
            )
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        for process in processes:
            process.wait(250)
    reports = [output.with_suffix(".json") for output in outputs]
    assert all(map(Path.exists, reports)), [output.read_text() for output in outputs]
    return [json.loads(report.read_text()) for report in reports]


def _main(engine, rank, size, folder, port, module, *scenarios):
    host = {"jax": JaxHost, "torch": TorchHost}[engine](int(rank), int(size), Path(folder), port)
    outcomes = {}
    for name in scenarios:
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                outcome = {"value": getattr(__import__(module), name)(host)}
            except Exception as error:
                outcome = {"error": f"{type(error).__name__}: {error}"}
        ours = [str(x.message) for x in caught if "process" in str(x.message)]
        outcomes[name] = outcome | ({"warnings": ours} if ours else {})
        Path(folder, f"{port}-{rank}.json").write_text(json.dumps(outcomes))
    if host.rank == 0:  # JAX ends a process whose coordinator has gone
        time.sleep(0.5)
    os._exit(0)  # a clean shutdown would wait for a process that a scenario killed


if __name__ == "__main__":
    _main(*sys.argv[1:])
