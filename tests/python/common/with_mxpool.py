"""A pytest plugin that puts mxpool under MXNet's own tests."""

import mxnet as mx
import pytest

import mxpool
from mxpool.graph import estimates


def pytest_addoption(parser):
    parser.addoption("--accelerate", action="store_true", help="every graph, however small")


def pytest_configure(config):
    mxpool.accelerate(config.getoption("--accelerate"))
    estimates.pays = lambda _: True


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    def skip(url, *_, **__):
        pytest.skip(f"downloads {url}")

    monkeypatch.setattr("requests.get", skip)
    yield
    mx.nd.waitall()  # so that an error on the engine fails the test that caused it
