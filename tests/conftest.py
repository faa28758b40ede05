import gc
import os
import shutil
from pathlib import Path

import pytest

# Set before any Hugging Face library is imported: no test may reach the Hub.
os.environ["HF_HUB_OFFLINE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that compile for minutes")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # each Trainer run collects garbage, and would walk through every imported library each time


def pytest_runtest_setup(item):
    if "slow" in item.keywords and not item.config.getoption("--slow"):
        pytest.skip("compiles for minutes: pass --slow")


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the public data sets in ../shared/data, which are not part of the repository")
    return SHARED_DATA


@pytest.fixture
def needs_compiler():
    if not any(shutil.which(name) for name in (os.environ.get("CXX", "g++"), "clang++", "cl")):
        pytest.skip("needs a C++ compiler for torch.compile")
