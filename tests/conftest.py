import gc
import logging
import os
import random
import shutil
import signal
from pathlib import Path

import pytest

# Set before any Hugging Face library is imported: no test may reach the Hub.
os.environ["HF_HUB_OFFLINE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

# Importing and tracing make millions of objects that stay, so frequent collections only cost time.
gc.set_threshold(100_000)

import torch  # noqa: E402

# Triton reads this when it is imported, which transformers sees to.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("tests.support")
from tests.support.command import train  # noqa: E402
from tests.support.gpus import pretend  # noqa: E402

# torch prints every graph that it traces for any handler of this logger, and pytest would give it its own.
logging.getLogger("torch.__trace").addHandler = lambda _: None

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that compile, install or train for long")


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


def pytest_runtest_setup(item):
    if "slow" in item.keywords and not item.config.getoption("--slow"):
        pytest.skip("takes long: pass --slow")


@pytest.fixture(autouse=True, scope="session")
def _compiling_announced():
    """Or the notice would turn up in the output of whichever test first compiles a kernel."""
    from modeling_tattention.kernels.launch import announce_compiling

    announce_compiling()


@pytest.fixture(autouse=True, scope="session")
def _no_gpu_to_choose():
    """So that the commands print the same on every machine. tests/contract/test_gpu.py shows them the real one."""
    with pytest.MonkeyPatch.context() as patch:
        pretend(patch, None)
        yield


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Each Trainer run collects garbage, and would walk through every library and every traced graph each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _kernels_left_on():
    """Or the tests after this one would quietly run the plain forms, and one of those would fail in its place."""
    from modeling_tattention.kernels import choice
    from modeling_tattention.models.common import operations

    def are_on():
        return operations.is_eager() and not choice.failed

    were_on = are_on()
    yield
    assert are_on() or not were_on, "this test left kernels switched off"


@pytest.fixture(autouse=True)
def _loss_plots_not_rendered(monkeypatch):
    """That is a third of a short run. Fixtures of a wider scope, such as `trained`, and other processes render them."""
    from matplotlib.figure import Figure

    def save(figure, path, **options):
        if str(path).endswith("loss.png"):
            Path(path).write_bytes(b"not rendered")
        else:
            savefig(figure, path, **options)

    savefig = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", save)


@pytest.fixture
def loops_run(monkeypatch):
    """The names of the kernels' loops that have run, such as "norm._forward"."""
    from modeling_tattention.kernels.launch import Loop

    names, launch = [], Loop.__call__
    monkeypatch.setattr(Loop, "__call__", lambda loop, *args: names.append(loop.name) or launch(loop, *args))
    return names


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the public data sets in ../shared/data, which are not part of the repository")
    return SHARED_DATA


@pytest.fixture
def needs_compiler():
    if not any(shutil.which(name) for name in (os.environ.get("CXX", "g++"), "clang++", "cl")):
        pytest.skip("needs a C++ compiler for torch.compile")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """One bit of surprise a line, and characters of one to three bytes."""
    choices = random.Random(0).choices(["the cat sat on the mat.\n", "a café sells 茶 by the cup.\n"], k=400)
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text("".join(choices), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A model that has learned the corpus, and what its training printed. Tests must not change the folder."""
    folder = tmp_path_factory.mktemp("trained") / "my model"
    options = "training.learning_rate=1e-2", "model.vocab_size=262", "--json"
    outcome = train(corpus, folder, *options, steps=150)
    assert outcome.status == 0, outcome.err
    return folder, outcome


@pytest.fixture
def short_conversions(monkeypatch):
    """For tests of what a conversion writes, not of how well it fits."""
    for name in ("SELECTION_TOKENS", "FITTING_TOKENS", "VALIDATION_TOKENS"):
        monkeypatch.setattr(f"modeling_tattention.tasks.conversion.swap.{name}", 64)
    monkeypatch.setattr("modeling_tattention.tasks.conversion.fitting.MIXER_STEPS", 1)


@pytest.fixture
def ctrl_c_in_step(monkeypatch):
    from transformers import Trainer

    def arrange(step):
        training_step = Trainer.training_step

        def interrupted(self, *args, **kwargs):
            if self.state.global_step + 1 == step:
                signal.raise_signal(signal.SIGINT)
            return training_step(self, *args, **kwargs)

        monkeypatch.setattr(Trainer, "training_step", interrupted)

    return arrange
