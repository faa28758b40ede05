"""Gradients, and the stock Trainer."""

import pytest
import torch
from torch.testing import assert_close
from transformers import Trainer

from modeling_tattention import (
    TAttentionForCausalLM,
    TAttentionForSequenceClassification,
    TAttentionForTokenClassification,
)
from tests.contract.models import build, every_model, every_variant, gradients, tokens
from tests.support.contract import arguments

IDS = tokens(8, 7)
MASK = (torch.arange(7) < torch.tensor([7, 3, 5, 2, 7, 6, 4, 7])[:, None]).long()
SCORES = torch.randn(8, 3, generator=torch.Generator().manual_seed(3))
TASKS = {
    "language_model": (TAttentionForCausalLM, {}, IDS.masked_fill(MASK == 0, -100)),
    "tokens": (TAttentionForTokenClassification, {"num_labels": 3}, (IDS % 3).masked_fill(MASK == 0, -100)),
    "single_label": (TAttentionForSequenceClassification, {"num_labels": 3}, SCORES.argmax(1)),
    "multi_label": (TAttentionForSequenceClassification, {"num_labels": 3}, (SCORES > 0).float()),
    "regression": (TAttentionForSequenceClassification, {"num_labels": 1}, SCORES[:, 0]),
    "vector_regression": (TAttentionForSequenceClassification, {"num_labels": 3, "problem_type": "regression"}, SCORES),
}
every_task = pytest.mark.parametrize(("head", "fields", "labels"), TASKS.values(), ids=TASKS)


def examples(labels):
    return [{"input_ids": i, "attention_mask": m, "labels": y} for i, m, y in zip(IDS, MASK, labels, strict=True)]


@every_model
@every_task
def test_accumulation_equals_one_large_batch(settings, head, fields, labels, tmp_path):
    def after_one_step(batch, accumulation):
        model = build(settings, head, **fields)
        # Plain SGD without clipping: Adam or clipping would hide a gradient of the wrong size.
        options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "max_steps": 1}
        options |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        Trainer(model, arguments(tmp_path, **options), train_dataset=examples(labels)).train()
        return model.state_dict()

    whole = after_one_step(8, 1)
    assert not torch.allclose(whole["model.norm.weight"], build(settings, head, **fields).model.norm.weight)
    assert_close(after_one_step(2, 4), whole)
    assert_close(after_one_step(3, 3), whole)


@every_model
@every_task
def test_trainer_evaluates_and_predicts_with_the_cache_on(settings, head, fields, labels, tmp_path):
    model = build(settings, head, **fields)
    expected = model(IDS, MASK, labels=labels)
    trainer = Trainer(
        model,
        arguments(tmp_path, per_device_eval_batch_size=8, use_cache=True),
        compute_metrics=lambda result: {"mean_logit": float(result.predictions.mean())},
    )
    metrics = trainer.evaluate(examples(labels))
    assert model.config.use_cache
    assert metrics["eval_loss"] == pytest.approx(expected.loss.item(), abs=1e-5)
    assert metrics["eval_mean_logit"] == pytest.approx(expected.logits.mean().item(), abs=1e-5)
    assert_close(torch.from_numpy(trainer.predict(examples(labels)).predictions), expected.logits)


@every_model
def test_label_smoothing_predicts_the_next_token(settings, tmp_path):
    class Subclass(TAttentionForCausalLM):
        pass

    model, labels = build(settings, Subclass), TASKS["language_model"][2]
    logits = model(IDS, MASK).logits[:, :-1].transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, labels[:, 1:], label_smoothing=0.1)
    trainer = Trainer(model, arguments(tmp_path, label_smoothing_factor=0.1))
    assert_close(trainer.compute_loss(model, {"input_ids": IDS, "attention_mask": MASK, "labels": labels}), expected)


@every_model
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(settings, use_reentrant):
    model = build(settings).train()
    expected = gradients(model, model(IDS, MASK, labels=IDS).loss)
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    calls = []
    model.model.layers[0].mixer.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(gradients(model, model(IDS, MASK, labels=IDS).loss), expected)
    assert len(calls) == 2, "the block must run again in the backward pass"


@every_model
def test_backward_works_through_the_cache(settings):
    model = build(settings).train()
    expected = gradients(model, model(IDS, use_cache=False).logits.square().mean())
    first = model(IDS[:, :3], use_cache=True)
    logits = torch.cat((first.logits, model(IDS[:, 3:], cache=first.cache).logits), dim=1)
    assert_close(gradients(model, logits.square().mean()), expected)


@every_variant
def test_every_trainable_parameter_gets_a_gradient(settings):
    model = build(settings).train()
    for name, gradient in gradients(model, model(IDS, labels=IDS, use_cache=True).loss).items():
        assert gradient is not None, name
        assert gradient.abs().max() > 0, name
