"""The reservoir's kernels against its plain form in float64, which tests/models/reservoir holds to the equations."""

import copy

import pytest
import torch

from tests.contract.models import gradients
from tests.kernels.checks import assert_near
from tests.models.reservoir.models import GROUPS, VARIANTS, build, sequences

FORMS = {name: VARIANTS[name] for name in ("default", "separate", "no_attention", "groups")}
FORMS["odd_groups"] = GROUPS | {"num_units": 9, "group_size": 3, "max_gap": 7, "pooling": "shares", "num_thresholds": 3}
FORMS["odd_groups"] |= {"updates_per_gap": 2}
every_form = pytest.mark.parametrize("settings", FORMS.values(), ids=FORMS)


@every_form
def test_outputs_and_every_gradient_across_a_cache(settings, loops_run):
    def results(model):
        inputs = values.to(model.dtype, copy=True).requires_grad_()
        first = model(inputs[:, :5], torch.arange(5) <= torch.arange(19)[:, None] % 5)  # the rows fall out of step
        outputs = torch.cat((first.last_hidden_state, model(inputs[:, 5:], cache=first.cache).last_hidden_state), dim=1)
        found = gradients(model, (outputs * upstream).sum())
        return outputs, inputs.grad, *found.values()

    model = build(settings).model.train()
    values, upstream = sequences(model, 19, 24), torch.randn(19, 24, model.config.hidden_size)
    expected = results(copy.deepcopy(model).double())
    assert not loops_run
    assert_near(results(model), expected, 5e-5)
    assert [name for name in loops_run if name.startswith("reservoir")].count("reservoir._retreat") == 2


@pytest.mark.parametrize("name", ["groups", "odd_groups"])
@pytest.mark.parametrize("threads", [1, 3])
@torch.no_grad()
def test_shares_in_one_pass_for_series_of_any_length(name, threads, loops_run, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    model = build(FORMS[name]).model
    values, mask = sequences(model, 35, 37), torch.arange(37) < torch.arange(35)[:, None] * 11 % 38
    found = model(values, mask, use_cache=False, pooled_only=True).pooler_output
    assert len(loops_run) == 1
    assert_near([found], [model.double()(values.double(), mask).pooler_output], 2e-5)
