import gc
import itertools
import os

import pytest

import pytree_nb as pt

_numbers = itertools.count()


@pytest.fixture(params=[".h5", ".zarr"])
def saved(request, tmp_path):
    def save(tree, **options):
        pt.save(tree, path := tmp_path / f"saved{request.param}", overwrite=True, **options)
        return path

    return save


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    from s3 import Server  # needs the extra "cloud"

    server = Server(tmp_path_factory.mktemp("minio"))
    yield server
    server.close()


@pytest.fixture
def s3(minio, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    minio.requests.clear()
    minio.before = minio.fault = None
    minio.prefix = f"test{next(_numbers)}"
    minio.url = f"s3://bucket/{minio.prefix}"
    minio.direct = {"storage_options": minio.options()}
    minio.watched = {"storage_options": minio.options(watched=True)}
    # The proxy is a thread of this process. A collection there may free an h5py object, and so
    # wait for h5py's lock, which the test holds while it waits for the proxy's answer.
    gc.disable()
    yield minio
    gc.enable()
