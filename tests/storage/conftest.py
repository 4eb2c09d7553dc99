import gc
import importlib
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


def _server(module, name):
    @pytest.fixture(scope="session")
    def running(tmp_path_factory):
        kind = getattr(importlib.import_module(module), name)  # needs the extra "cloud"
        server = kind(tmp_path_factory.mktemp(module))
        yield server
        server.close()

    return running


minio, azurite, gcs = _server("s3", "Server"), _server("azurite", "Azurite"), _server("gcs", "Gcs")


def _fresh(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server.requests.clear()
    server.behave()
    server.prefix = f"test{next(_numbers)}"
    server.url = f"{server.root}/{server.prefix}"
    server.direct = {"storage_options": server.options()}
    server.watched = {"storage_options": server.options(watched=True)}
    # The proxy is a thread of this process. A collection there may free an h5py object, and so
    # wait for h5py's lock, which the test holds while it waits for the proxy's answer.
    gc.disable()
    yield server
    gc.enable()


@pytest.fixture
def s3(slow, minio, monkeypatch):
    yield from _fresh(minio, monkeypatch)


@pytest.fixture(
    params=[
        pytest.param("minio", marks=pytest.mark.slow),
        pytest.param("azurite", marks=pytest.mark.slow),
        "gcs",  # a mock in this process
    ]
)
def bucket(request, monkeypatch):
    yield from _fresh(request.getfixturevalue(request.param), monkeypatch)
