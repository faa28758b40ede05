"""The temporal kernel with a gate, against a loop over tokens."""

import pytest
import torch

from modeling_tattention.models.common.temporal import filter_in_time
from tests.kernels.checks import assert_kernel_matches, normal


@pytest.mark.parametrize(
    ("channels", "taps", "is_gated", "layout", "dtype"),
    [
        (7, 3, True, "plain", torch.float32),
        (270, 3, False, "plain", torch.float32),
        (270, 4, True, "history", torch.float32),
        (33, 1, True, "plain", torch.float32),
        (33, 3, True, "padded and packed", torch.float32),
        (33, 3, True, "padded and packed", torch.bfloat16),
    ],
)
def test_the_kernel_matches_a_loop(channels, taps, is_gated, layout, dtype, loops_run):
    torch.manual_seed(0)
    batch, length, is_real, reach = 3, 9, None, None
    if layout == "padded and packed":
        is_real, reach = torch.rand(batch, length) < 0.7, torch.randint(3, (batch, length))
    shapes = {"x": (batch, length, channels), "weight": (taps, channels)}
    shapes |= {"mixed": shapes["x"], "gate": (channels,)} if is_gated else {}
    shapes |= {"history": (batch, taps - 1, channels)} if layout != "plain" else {}
    counts = torch.ones(batch, length, 1) if is_real is None else is_real[..., None]

    def operation(*tensors):
        given = dict(zip(shapes, tensors, strict=True))
        others = (given.get(name) for name in ("weight", "mixed", "gate"))
        return filter_in_time(given["x"], given.get("history"), is_real, reach, *others) * counts

    def loop(*tensors):
        given, steps = dict(zip(shapes, tensors, strict=True)), []
        for b in range(batch):
            seen = list(given["history"][b]) if "history" in given else []
            for t, x in enumerate(given["x"][b]):
                recent = [x, *reversed(seen)][: taps if reach is None else reach[b, t] + 1]
                steps.append(sum(5 * w * tap for w, tap in zip(given["weight"], recent, strict=False)))
                if is_gated:
                    steps[-1] = steps[-1] + given["mixed"][b, t] * (1 + 5 * given["gate"] * x)
                seen += [x] if counts[b, t] else []
        return torch.stack(steps).view(shapes["x"]) * counts

    assert_kernel_matches(operation, loop, [normal(*shape, dtype=dtype) for shape in shapes.values()], loops_run)
