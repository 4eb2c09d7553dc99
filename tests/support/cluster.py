"""A Dask cluster of two worker processes that listens on loopback only."""

import contextlib
import logging
import os
import tempfile
from unittest import mock

import dask
from distributed import Client, LocalCluster, Nanny


class _NoDashboard(Nanny):
    """LocalCluster turns on a worker's dashboard whenever its HTTP server is given an address."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options | {"dashboard": False})


@contextlib.contextmanager
def dask_cluster():
    """Gives a `distributed.Client`; its `get_executor()` is a `concurrent.futures.Executor`."""
    loopback = "127.0.0.1:0"
    with (
        mock.patch.dict(os.environ),  # Dask sets OMP_NUM_THREADS and more in this process
        tempfile.TemporaryDirectory() as scratch,
        dask.config.set({"temporary-directory": scratch}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            protocol="tcp://",
            scheduler_port=0,
            # The scheduler serves HTTP even without a dashboard, by default on every interface.
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": loopback},
            worker_dashboard_address=loopback,
            worker_class=_NoDashboard,
            memory_limit=0,
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
