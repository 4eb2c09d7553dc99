"""A real Jupyter kernel on loopback, driven as a front end drives it."""

from contextlib import contextmanager
from dataclasses import dataclass

from jupyter_client import BlockingKernelClient
from jupyter_client.manager import KernelManager


@dataclass
class Kernel:
    manager: KernelManager
    client: BlockingKernelClient

    def run(self, code):
        reply = self.client.execute(code, reply=True, timeout=120)["content"]
        assert reply["status"] == "ok", reply

    def complete(self, code, cursor):
        return self.client.complete(code, cursor, reply=True, timeout=120)["content"]


@contextmanager
def open_kernel(folder):
    """A kernel that works in `folder`. Its own file goes beside that."""
    manager = KernelManager(ip="127.0.0.1", connection_file=str(folder.parent / "kernel.json"))
    manager.start_kernel(cwd=folder, extra_arguments=["--HistoryManager.enabled=False"])
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
