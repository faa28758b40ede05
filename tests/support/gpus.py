"""Plays a GPU, and counts what it would wait for."""

import torch
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
READS = {
    aten._local_scalar_dense,
    aten.is_nonzero,
    aten.nonzero,
    aten.equal,
    aten._linalg_check_errors,
    aten._linalg_eigh,
}


class Calls(TorchDispatchMode):
    """Lists the operator calls that are no views."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or func.overloadpacket is aten._unsafe_view or func.namespace == "profiler"):
            self.made.append(func.overloadpacket)
        return func(*args, **(kwargs or {}))


def as_on_a_gpu(monkeypatch):
    """Makes Shampoo treat the CPU's tensors as it treats a GPU's."""
    monkeypatch.setattr("modeling_tattention.training.whitening.is_on_host", lambda _: False)


def pretend(monkeypatch, kind, count=1, version=torch.__version__):
    """Shows the package a GPU of that kind, or none. Trainer is not deceived."""
    accelerator = {"current_accelerator": lambda **_: kind and torch.device(kind), "device_count": lambda: count}
    seen = _Overlaid(
        torch,
        accelerator=_Overlaid(torch.accelerator, **accelerator, synchronize=lambda _: None),
        cuda=_Overlaid(torch.cuda, is_bf16_supported=lambda **_: False, get_device_name=lambda _: "a GPU"),
        __version__=TorchVersion(version),
    )
    monkeypatch.setattr("modeling_tattention.training.devices.torch", seen)


class _Overlaid:
    def __init__(self, module, **names):
        vars(self).update(names, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)
