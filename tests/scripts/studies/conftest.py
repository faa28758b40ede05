import os
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest

# The studies are scripts, and import each other by their bare names.
sys.path.insert(0, str(Path(__file__).parents[3] / "scripts" / "studies"))


@pytest.fixture
def trials_run(monkeypatch):
    """Runs a study's trials in this process, since a worker takes seconds to start, and lists them."""
    trials = []

    class Pool:
        def __init__(self, *_):
            pass

        def shutdown(self):
            pass

        def submit(self, run, trial):
            trials.append(trial)
            future = Future()
            future.set_result(run(trial))
            return future

    monkeypatch.setattr("runs.ProcessPoolExecutor", Pool)
    monkeypatch.setenv("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))  # or a study sets it for good
    return trials
