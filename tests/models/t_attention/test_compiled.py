"""The code that torch.compile generates, against the float64 reference."""

import pytest
import torch
from torch.testing import assert_close

from tests.contract.models import MODELS, build, gradients, shallow, tokens
from tests.models.t_attention.reference import assert_mixer_matches_reference

pytestmark = pytest.mark.usefixtures("needs_compiler")


def fused(module):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True)


@pytest.mark.slow  # the fused model below holds this mixer
def test_the_fused_mixer_follows_its_equations():
    assert_mixer_matches_reference({}, tolerance=1e-4, dtype=torch.float32, prepare=fused)


@pytest.mark.parametrize(
    "name",
    [
        "t_attention",
        pytest.param("hybrid", marks=pytest.mark.slow),
        pytest.param("time_update", marks=pytest.mark.slow),
    ],
)
def test_a_fused_model_with_padding_and_packing_agrees_with_float64(name):
    inputs = {
        "input_ids": tokens(2, 7),
        "attention_mask": torch.tensor([[1, 1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 1, 0]]),
        "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 0, 1, 1, 2, 3, 3]]),
        "labels": tokens(2, 7),
    }
    model, exact = (build(shallow(MODELS[name]), dtype=dtype).train() for dtype in (torch.float32, torch.float64))
    actual, expected = fused(model)(**inputs), exact(**inputs)
    assert_close(actual.logits, expected.logits.float())
    assert_close(
        gradients(model, actual.loss), gradients(exact, expected.loss), atol=1e-5, rtol=1e-4, check_dtype=False
    )
