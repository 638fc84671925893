import gc
import os

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("KERAS_X64_MODE", "explicit_x64")
os.environ.setdefault("MPLBACKEND", "Agg")
# Each worker has one core, and libraries that take them all only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

import keras
import pytest


def pytest_addoption(parser):
    parser.addoption("--first-cases", action="store_true", help="run one case of each test")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A sweep's first case is among the quick tests, and its others among the slow ones."""
    begun = set()
    for item in items:
        if item.get_closest_marker("sweep") or config.getoption("--first-cases"):
            if item.function in begun:
                item.add_marker("slow")
            begun.add(item.function)
    gc.freeze()  # Or each collection walks all that importing TensorFlow made.


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def verdicts_only(monkeypatch):
    """Finding the layer at fault takes as long again as the check that failed."""
    target = "keras_rectifiers_export.check.layers.first_wrong"
    monkeypatch.setattr(target, lambda *_: None)
