"""The checks that `make gpu` runs, through scripts/gpu.py, on whatever devices the build offers."""

import os

import pytest

from support import small
from tokenglass.engine import Engine


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return small.write(tmp_path_factory.mktemp("small") / "small.gguf")


@pytest.fixture
def on_device():
    """Opens an engine that offloads as it does by default, and fails the test if that is to no device."""

    def open_engine(model, **values):
        usual = {"threads": 1, "temperature": 0, "max_tokens": 6, "ignore_eos": True, "stop_loops": False}
        engine = Engine(model=model, rpc=os.environ.get("GPU_CHECK_RPC"), **usual | values)
        assert engine.load().offload.layers, "nothing was offloaded"
        return engine

    return open_engine
