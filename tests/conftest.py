import gc
import importlib
import itertools
import os
import signal
import sys
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
from fast_suite import confined, mark_slow
from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["KERAS_BACKEND"] = "jax"
os.environ["OMP_NUM_THREADS"] = "1"  # or idle threads spin on the other worker's core
# Loading a model, or importing bitsandbytes as peft does, would ask the Hub for compiled code.
os.environ["USE_HUB_KERNELS"] = "0"
sys.modules["kernels"] = None
# It is optional to jsonschema, which nbformat imports, and takes three seconds to import.
sys.modules["rfc3987_syntax"] = None
# A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hide the frameworks' objects from the garbage collector, which takes a second over them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def slow():
    """A costly fixture requests this one, and then every test that uses it is marked `slow`."""


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    mark_slow(items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    is_fast = not any(map(item.get_closest_marker, ("slow", "gpu")))
    with confined() if is_fast else nullcontext():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["PYTREE_NB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries of a request, which are noted and not made."""
    from pytree_nb.storage._places import http_client

    monkeypatch.setattr(http_client, "time", SimpleNamespace(sleep=(pauses := []).append))
    return pauses


@pytest.fixture
def site(waits):
    from web import Site

    with closing(Site()) as server:
        yield server


@pytest.fixture
def hub(waits, monkeypatch, tmp_path):
    """A mock of the Hub, at which huggingface_hub is pointed, with an empty cache and no token."""
    from huggingface_hub import constants, file_download
    from web import Hub

    with closing(Hub()) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # Older releases keep a copy of it there.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("PYTREE_NB_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server


_numbers = itertools.count()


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
