"""Each kernel beside its equations in float64. A case returns an operation, its reference, and their inputs."""

import torch
import torch.nn.functional as F

from modeling_tattention.models.common.operations import position_table
from modeling_tattention.models.common.temporal import filter_in_time
from modeling_tattention.models.mixers.t_attention import project_qkv
from modeling_tattention.models.t_attention.bases import BasisSettings
from modeling_tattention.models.wiener.features import circular_features
from tests.kernels.checks import assert_near, normal, strided
from tests.kernels.cuda.conftest import DEVICE
from tests.models.t_attention.reference import (
    function_projection_reference,
    rotate_reference,
    temporal_kernel_reference,
)
from tests.models.wiener.reference import wiener_filter_reference

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
BATCH, DEFAULT = 3, BasisSettings("polynomial", 3)


def on_device(*tensors):
    return [None if x is None else x.to(DEVICE) for x in tensors]


class Layout:
    """Random padding, documents and history, as `kinds` names them."""

    def __init__(self, kinds, length, taps, channels, dtype):
        self.past = taps - 1 if "history" in kinds else 0
        self.history = torch.randn(BATCH, self.past, channels).to(dtype)
        self.is_real = torch.rand(BATCH, length) >= 0.3 * ("padded" in kinds)
        self.is_real[1:2] &= "padded" not in kinds  # a row of padding alone
        self.starts = self.is_real & (torch.rand(BATCH, length) < 0.3 * ("packed" in kinds))
        rank = self.past + self.is_real.cumsum(1) - 1
        every = {
            "history": self.history,
            "padded": self.is_real,
            "packed": rank - (rank * self.starts).cummax(1).values,
        }
        self.arguments = on_device(*(x if kind in kinds else None for kind, x in every.items()))

    def filtered(self, x, weight):
        flags = F.pad(self.is_real, (self.past, 0), value=True), F.pad(self.starts, (self.past, 0))
        return temporal_kernel_reference(torch.cat((self.history.double(), x), 1), 5 * weight, *flags)[:, self.past :]

    def real(self, x):
        return x * self.is_real[..., None].to(x.device)


def qkv(dtype=torch.float32, basis=DEFAULT, taps=3, length=5, heads=2, width=6, kinds="", rows=1):
    """`rows` is the rotary table's; 0 for none."""
    channels, positions = heads * width, torch.randint(20, (rows, length))
    layout = Layout(kinds, length, taps, channels, dtype)
    table = position_table(positions, width, 100.0, dtype).to(DEVICE) if rows else None

    def operation(x, *weights):
        return layout.real(torch.stack(project_qkv(x, *layout.arguments, table, basis, *weights)))

    def reference(x, kernel, slope, bias, coefficients, gain):
        roles = []
        for role in range(3):
            z = layout.filtered(x, kernel[:, role])
            f = function_projection_reference(z, 5 * slope[role], 5 * bias[role], 5 * coefficients[:, role], basis)
            if role < 2 and rows:
                f = rotate_reference(f.unflatten(-1, (heads, width)), positions, 100.0).flatten(-2)
            roles.append(5 * gain * f if role == 2 else f)
        return layout.real(torch.stack(roles))

    shapes = (taps, 3, channels), (3, channels), (3, channels), (basis.size, 3, channels), (channels,)
    weights = [normal(*shape, dtype=dtype, scale=0.2) for shape in shapes]
    return operation, reference, [strided(normal(BATCH, length, channels, dtype=dtype)), *weights]


def temporal(dtype=torch.float32, taps=3, length=5, channels=7, kinds="", is_gated=True):
    layout = Layout(kinds, length, taps, channels, dtype)

    def operation(x, weight, mixed=None, gate=None):
        return layout.real(filter_in_time(x, *layout.arguments, weight, mixed, gate))

    def reference(x, weight, mixed=0, gate=0):
        return layout.real(layout.filtered(x, weight) + mixed * (1 + 5 * gate * x))

    shapes = [(BATCH, length, channels), (taps, channels), (BATCH, length, channels), (channels,)]
    return operation, reference, [normal(*shape, dtype=dtype) for shape in shapes[: 4 if is_gated else 2]]


def wiener(dtype=torch.float32, size=7, norm_eps=0.1, length=3, has_first=True):
    """Queries lead with numbers for each head, and keys with numbers for each token, as under the bias by distance."""
    of_heads, of_keys = torch.randn(2, 3).to(dtype), torch.randn(1, length + 1, 1, 3).to(dtype)
    query, key = strided(normal(2, length, 2, size, dtype=dtype)), normal(2, length + 1, 2, size, dtype=dtype)
    query.data[0, 0] = key.data[0, 1] = 0

    def operation(query, key, factor):
        firsts = on_device(of_heads, of_keys) if has_first else (None, None)
        sides = zip((query, key), (None, factor), firsts, strict=True)
        features = [circular_features(*side, 0.3, norm_eps).float() for side in sides]
        assert features[0].shape[-1] % 8 == 0
        return torch.einsum("bqhf,bkhf->bqkh", *features)

    def reference(query, key, factor):
        if norm_eps is not None:
            query, key = (x / (x.square().mean(-1, keepdim=True) + norm_eps).sqrt() for x in (query, key))
        errors = wiener_filter_reference(query[:, :, None], key[:, None], size, 0.3) - torch.eye(size)[0]
        return factor * errors.square().sum(-1) + has_first * (of_heads.double() * of_keys).sum(-1)

    return operation, reference, [query, key, normal(2, dtype=dtype)]


def assert_follows(case, launched):
    """In its output, and in the gradient of each input."""
    operation, reference, given = case
    exact, inputs = ([x.detach().to(to).requires_grad_() for x in given] for to in (torch.float64, DEVICE))
    actual, expected = operation(*inputs), reference(*exact)
    upstream = torch.randn(actual.shape).to(actual.dtype)
    gradients = torch.autograd.grad(actual, inputs, upstream.to(DEVICE))
    assert {kernel.__name__ for kernel, *_ in launched} == {"_forward", "_backward"}
    exact_gradients = torch.autograd.grad(expected, exact, upstream.double(), materialize_grads=True)
    assert_near([x.cpu() for x in (actual, *gradients)], (expected, *exact_gradients), TOLERANCES[given[0].dtype])
