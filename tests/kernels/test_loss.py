"""The cross-entropy, from logits and from the hidden states."""

import pytest
import torch
from torch.testing import assert_close
from transformers.loss.loss_utils import ForCausalLMLoss

from modeling_tattention.kernels import choice, head_loss
from modeling_tattention.models.common import operations
from modeling_tattention.models.common.operations import summed_cross_entropy, summed_head_loss
from tests.contract.models import VOCAB, build, gradients, tokens
from tests.kernels.checks import TOLERANCES, assert_kernel_matches, normal, strided


def targets_for(rows, classes):
    targets = torch.randint(classes, (rows,))
    targets[1::3] = -100
    return targets


def reference(logits, targets):
    losses = logits.logsumexp(-1) - logits.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    return losses[targets >= 0].sum()


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (operations, head_loss):
        monkeypatch.setattr(module, "rows_at_once", lambda _: 4)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("rows", "classes"), [(1, 2), (7, 15), (5, 16), (9, 1001)])
@pytest.mark.parametrize("scale", [1, 40])
def test_from_logits(rows, classes, scale, dtype, loops_run):
    logits, targets = strided(normal(rows, classes, dtype=dtype, scale=scale)), targets_for(rows, classes)
    assert_kernel_matches(
        lambda x: summed_cross_entropy(x, targets), lambda x: reference(x, targets), [logits], loops_run
    )


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("rows", [1, 4, 11])
def test_from_hidden_states(rows, autocast, small_blocks, loops_run):
    targets = targets_for(rows, 37)

    def operation(hidden, weight):
        with torch.autocast("cpu", enabled=autocast):
            return summed_head_loss(hidden, weight, targets, torch.is_grad_enabled())

    inputs, tolerance = [normal(rows, 9), normal(37, 9, scale=0.3)], 0.02 if autocast else None
    assert_kernel_matches(operation, lambda x, weight: reference(x @ weight.T, targets), inputs, loops_run, tolerance)


def test_odd_logits_and_targets_act_as_in_the_plain_form():
    logits, targets = normal(2, 20), torch.tensor([3, 4])
    logits.data[:, 17] = -torch.inf
    assert_close(summed_cross_entropy(logits, targets), reference(logits, targets))
    logits.data[0, 18] = torch.nan
    assert summed_cross_entropy(logits, targets).isnan()
    for wrong in (20, -1):
        with pytest.raises(IndexError, match="out of bounds"):
            summed_cross_entropy(logits, torch.tensor([3, wrong]))


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 50}, {"shift_labels": tokens(3, 9, seed=2)}], ids=list)
def test_a_model_that_skips_its_logits_has_the_stock_loss(options, has_kernels, small_blocks, monkeypatch):
    if not has_kernels:
        monkeypatch.setattr(choice, "failed", {choice.LAUNCH})
    model, ids, kept = build({}), tokens(3, 9), []
    labels = ids.masked_fill(ids < 8, -100)
    stock = ForCausalLMLoss(model(ids).logits, labels, VOCAB, **options)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        output = model(ids, labels=labels, skip_logits=True, **options)
    assert output.logits is None
    assert not [shape for shape in kept if shape[-1:] == (VOCAB,)]
    assert_close((output.loss, gradients(model, output.loss)), (stock, gradients(model, stock)))
    assert_close(model(ids, labels=labels, **options).loss, stock)


def test_a_hook_on_the_head_still_acts_when_logits_are_skipped():
    model, ids = build({}), tokens(2, 5)
    model.lm_head.register_forward_hook(lambda _, __, logits: 0 * logits)
    assert_close(model(ids, labels=ids, skip_logits=True).loss, torch.tensor(float(VOCAB)).log())
