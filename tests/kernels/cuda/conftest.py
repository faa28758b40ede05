"""The Triton kernels run on a GPU where there is one, and otherwise on CPU tensors in Triton's interpreter."""

from importlib.util import find_spec

import pytest
import torch

from modeling_tattention.kernels import choice

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _needs_triton():
    if find_spec("triton") is None:
        pytest.skip("needs Triton, which the dev extra installs on Linux")


@pytest.fixture
def launched(monkeypatch):
    """Gives `DEVICE` the Triton kernels, and lists their launches as (kernel, arguments, constants).

    They skip their own check, which would hide a fault behind the plain form. `checking` turns it back on.
    """
    from modeling_tattention.kernels.cuda import check, launch, wiener_features
    from modeling_tattention.models.wiener import features

    def listed(kernel, programs, *arguments, **constants):
        launches.append((kernel, arguments, constants))
        launch.launch(kernel, programs, *arguments, **constants)

    launches = []
    monkeypatch.setitem(choice.FOLDERS, DEVICE, choice.CUDA)
    monkeypatch.setattr(choice, "failed", set())
    monkeypatch.setattr(check, "passed", Everything())
    for name in choice.IN_TRITON:
        monkeypatch.setattr(choice._load(choice.CUDA + name), "launch", listed)
    for module in (features, wiener_features):
        monkeypatch.setattr(module, "width_multiple", lambda _: 8)
    yield launches
    assert not choice.failed


@pytest.fixture
def checking(launched, monkeypatch):
    monkeypatch.setattr(choice._load("cuda.check"), "passed", set())


class Everything(set):
    def __contains__(self, _):
        return True
