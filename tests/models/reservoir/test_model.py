"""The model against its equations, and the lines of the shared model test that apply to a classifier."""

import math
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForSequenceClassification, Trainer

from modeling_tattention import ReservoirAttentionClassifier, ReservoirAttentionConfig
from modeling_tattention.models.reservoir import stream as stream_module
from modeling_tattention.models.reservoir.wiring import draw_groups, draw_route
from tests.contract.models import gradients
from tests.models.reservoir.models import GROUPS, VARIANTS, build, every_variant, sequences
from tests.models.reservoir.reference import pool, reservoir_outputs
from tests.support.contract import arguments


@pytest.mark.parametrize(("units", "size", "labels"), [(16, 20, 9), (3, 7, 2)])
@pytest.mark.parametrize(("pooling", "width"), [("last", 1), ("mean", 1), ("stats", 4)])
def test_the_trainable_parameters_are_the_posters(units, size, labels, pooling, width):
    model = build({"num_units": units, "unit_size": size, "num_labels": labels, "pooling": pooling, "num_scales": 1})
    expected = 11 * size**2 * units + width * units * size * labels + 8 * size * units + labels
    assert model.num_parameters(only_trainable=True) == expected


def test_fixed_and_shared_weights_are_fewer_even_after_loading(tmp_path):
    whole = build({}).num_parameters(only_trainable=True)
    build({"fixed_query_key": True, "num_memories": 1}).save_pretrained(tmp_path)
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert whole - loaded.num_parameters(only_trainable=True) == 4 * 2 * (25 + 5) + 3 * (8 * 25 + 5 * 5)


@pytest.mark.parametrize(("inputs", "fraction", "filled"), [(1, 0.5, 20), (12, 0.01, 12), (40, 0.5, 40), (7, 1, 40)])
def test_the_route_has_every_input_and_no_output_twice(inputs, fraction, filled):
    fields = {"input_size": inputs, "input_fraction": fraction, "num_units": 4, "unit_size": 10}
    route = draw_route(ReservoirAttentionConfig(**fields))
    assert set(route[route < inputs].tolist()) == set(range(inputs))
    assert (route < inputs).view(4, 10).sum(1).tolist() == [filled // 4] * 4
    assert len(route[route >= inputs].unique()) == 40 - filled
    assert torch.equal(route, draw_route(ReservoirAttentionConfig(**fields)))
    assert not torch.equal(route, draw_route(ReservoirAttentionConfig(**fields, wiring_seed=1)))


@pytest.mark.parametrize("channels", [1, 5, 96])
def test_a_group_hears_itself_and_delayed_inputs_and_no_channel_is_left_out(channels):
    fields = {"num_units": 24, "unit_size": 4, "group_size": 4, "max_gap": 32, "max_delay": 3, "num_scales": 6}
    config = ReservoirAttentionConfig(input_size=channels, **fields)
    route, delay = (part.view(6, 16) for part in draw_groups(config))
    is_input = route < config.routed_size
    assert (config.gaps, config.format_version) == ((1, 2, 4, 8, 16, 32), 2)
    assert set((route[is_input] % channels).tolist()) == set(range(channels))
    for group, gap in enumerate(config.gaps):
        assert ((route[group][~is_input[group]] - config.routed_size) // 16 == group).all()
        assert {0} < set(delay[group].tolist()) <= {0, gap, 2 * gap, 3 * gap}
        assert ((route[group][is_input[group]] < channels) == config.sees_values[group]).all()


@every_variant
def test_outputs_and_gradients_follow_the_equations(settings):
    backbone = build(settings, torch.float64, output_per_step=False).model
    inputs, lengths = sequences(backbone, 2, 7), torch.tensor([7, 3])
    mask, tilt = torch.arange(7) < lengths[:, None], torch.linspace(-1, 2, backbone.config.pooled_size).double()
    result = backbone(inputs, mask)
    values = backbone.embed_tokens(inputs) if backbone.config.vocab_size else inputs
    expected = [reservoir_outputs(backbone, row[:length]) for row, length in zip(values, lengths, strict=True)]
    poolings = torch.stack([pool(outputs, backbone) for outputs in expected])
    assert_close(result.last_hidden_state[mask], torch.cat(expected))
    assert_close(result.pooler_output, poolings)
    found = gradients(backbone, (result.pooler_output @ tilt).sum())
    assert_close(found, gradients(backbone, (poolings @ tilt).sum()))
    assert all(gradient.abs().max() > 0 for gradient in found.values())


@every_variant
@pytest.mark.parametrize("context_length", [3, 6])
@torch.no_grad()
def test_outputs_without_gradients_follow_the_equations(settings, context_length, monkeypatch):
    backbone = build(settings, torch.float64, output_per_step=False, context_length=context_length).model
    inputs, lengths = sequences(backbone, 3, 9), torch.tensor([9, 3, 6])
    mask = torch.arange(9) < lengths[:, None]
    monkeypatch.setattr(stream_module, "CHUNK_STEPS", (4, 4))
    monkeypatch.setattr("modeling_tattention.models.reservoir.shares.PLAIN_TERMS", 1)
    result = backbone(inputs, mask)
    values = backbone.embed_tokens(inputs) if backbone.config.vocab_size else inputs
    expected = [reservoir_outputs(backbone, row[:length]) for row, length in zip(values, lengths, strict=True)]
    assert_close(result.last_hidden_state[mask], torch.cat(expected))
    assert_close(result.pooler_output, torch.stack([pool(outputs, backbone) for outputs in expected]))
    assert_close(backbone(inputs, mask, use_cache=False, pooled_only=True).pooler_output, result.pooler_output)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = backbone.float()(inputs if backbone.config.vocab_size else inputs.float(), mask)
    assert_close(mixed.pooler_output, result.pooler_output.float())


@every_variant
def test_a_later_step_or_another_row_changes_nothing(settings):
    model = build(settings, output_per_step=True)
    inputs = sequences(model, 3, 8)
    changed = sequences(model, 3, 8, seed=2)
    changed[0, :5] = inputs[0, :5]
    before, after = model(inputs).logits, model(changed).logits
    assert_close(after[0, :5], before[0, :5])
    assert not torch.allclose(after[0, 5], before[0, 5])


@every_variant
@pytest.mark.parametrize("chunks", [[1] * 13, [2, 7, 1, 3]], ids=["steps", "chunks"])
def test_a_stream_equals_one_pass_in_constant_memory(settings, chunks):
    model = build(settings, torch.float64)
    inputs, mask = sequences(model, 3, 13), torch.rand(3, 13, generator=torch.Generator().manual_seed(0)) > 0.3
    if inputs.is_floating_point():
        inputs[torch.rand(inputs.shape) < 0.2] = math.nan
    mask[0, :4] = False
    for whole_mask in (mask, None):
        cache, shapes, logits, end = None, set(), [], 0
        for chunk in inputs.split(chunks, dim=1):
            end += chunk.shape[1]
            result = model(chunk, None if whole_mask is None else mask[:, :end], cache=cache)
            cache = result.cache
            logits.append(result.logits)
            shapes.add(tuple(tensor.shape for tensor in cache))
        whole = model(inputs, whole_mask).logits
        assert_close(torch.cat(logits, dim=1) if model.config.output_per_step else logits[-1], whole)
        assert len(shapes) == 1
        assert not any(tensor.requires_grad for tensor in cache)


@pytest.mark.parametrize("pooling", ["last", "mean", "stats", "shares"])
def test_each_steps_output_is_that_of_the_sequence_so_far(pooling, monkeypatch):
    model, per_step = build({"pooling": pooling}), build({"pooling": pooling, "output_per_step": True})
    inputs = sequences(model, 2, 7)
    expected = torch.stack([model(inputs[:, : end + 1]).logits for end in range(7)], dim=1)
    monkeypatch.setattr(stream_module, "CHUNK_STEPS", (3, 3))
    assert_close(per_step(inputs).logits, expected)


@pytest.mark.parametrize("variant", ["closed_form", "groups", "tokens"])
@torch.no_grad()
def test_a_stream_with_a_window_forgets(variant):
    model, cache = build(VARIANTS[variant]), None
    inputs, mask = sequences(model, 2, 17), torch.arange(17) % torch.tensor([[99], [3]]) != 1
    for start, end in pairwise([0, 2, 3, 11, 13, 17]):
        result = model(inputs[:, start:end], mask[:, start:end], cache=cache, window=5)
        cache, last = result.cache, [inputs[row, :end][mask[row, :end]][None, -5:] for row in range(2)]
        assert_close(result.logits, torch.cat([model(steps).logits for steps in last]))
        assert [tensor.shape[:2] for tensor in cache] == [(2, 5)] * 2
    for wrong in ({"cache": cache}, {"cache": cache, "window": 6}, {"cache": model(inputs).cache, "window": 5}):
        with pytest.raises(ValueError, match="window"):
            model(inputs, **wrong)


def test_a_cache_can_be_used_twice_and_fits_only_its_batch():
    model = build(VARIANTS["closed_form"])
    inputs = sequences(model, 2, 6)
    cache = model(inputs).cache
    assert_close(model(inputs, cache=cache).logits, model(inputs, cache=cache).logits, rtol=0, atol=0)
    with pytest.raises(ValueError, match="a batch of 1"):
        model(inputs[:1], cache=cache)
    with pytest.raises(TypeError, match="passed as `cache`"):
        model(inputs, state=cache)


@torch.no_grad()
def test_a_step_still_counts_after_a_billion():
    model = build({}).model
    inputs = sequences(model, 1, 4)
    cache = model(inputs).cache
    old = cache._replace(steps=cache.steps * 250_000_000, total=cache.total * 250_000_000)
    result = model(inputs, cache=old)
    assert_close(result.cache.total - old.total, result.last_hidden_state.sum(1).double(), atol=1e-5, rtol=0)
    assert_close(result.pooler_output, (cache.total / 4).float())


@every_variant
@pytest.mark.parametrize("pattern", ["0001111", "1111000", "1001011", "0000000"])
def test_padding_changes_nothing_whatever_it_holds(settings, pattern):
    model, mask = build(settings).train(), torch.tensor([[int(digit) for digit in pattern]])
    inputs = sequences(model, 1, 7)
    inputs[mask == 0] = math.inf if inputs.is_floating_point() else -5
    logits = model(inputs, mask).logits
    found = gradients(model, (logits[mask == 1] if model.config.output_per_step else logits).sum())
    assert all(tensor.isfinite().all() for tensor in (logits, *found.values()))
    if mask.any():
        expected = model(inputs[mask == 1][None]).logits
        assert_close(logits[mask == 1][None] if model.config.output_per_step else logits, expected)
        assert_close(found, gradients(model, expected.sum()))


def test_a_missing_value_repeats_the_last_one():
    model, nan = build(VARIANTS["closed_form"]), math.nan
    gappy, filled = [[nan, 1], [2, nan], [nan, nan], [3, 4]], [[0.0, 1], [2, 1], [2, 1], [3, 4]]
    assert_close(model(torch.tensor([gappy])).logits, model(torch.tensor([filled])).logits)


@every_variant
def test_saving_restores_everything(settings, tmp_path):
    model = build(settings)
    model.save_pretrained(tmp_path)
    loaded, inputs = AutoModelForSequenceClassification.from_pretrained(tmp_path), sequences(model, 2, 5)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(inputs).logits, model(inputs).logits)
    assert torch.equal(AutoModel.from_pretrained(tmp_path)(inputs).pooler_output, model.model(inputs).pooler_output)


def test_a_backbone_gets_a_working_head(tmp_path):
    backbone = build({}).model
    backbone.save_pretrained(tmp_path)
    model = ReservoirAttentionClassifier.from_pretrained(tmp_path)
    assert_close(model.model.state_dict(), backbone.state_dict())
    assert_close(model.feature_norm(torch.arange(20.0)), torch.arange(20.0))


SCORES = torch.randn(8, 6, 3, generator=torch.Generator().manual_seed(3))
MASK = (torch.arange(6) < torch.tensor([6, 3, 5, 2, 6, 1, 4, 6])[:, None]).long()
PER_STEP = {"output_per_step": True}
TASKS = {
    "single_label": ({}, SCORES[:, 0].argmax(1), torch.nn.functional.cross_entropy),
    "multi_label": ({}, (SCORES[:, 0] > 0).float(), torch.nn.functional.binary_cross_entropy_with_logits),
    "regression": ({"num_labels": 1}, SCORES[:, 0, 0], lambda x, y: (x[:, 0] - y).square().mean()),
    "vector_regression": ({"problem_type": "regression"}, SCORES[:, 0], torch.nn.functional.mse_loss),
    "class_per_step": (PER_STEP, SCORES.argmax(2).masked_fill(MASK == 0, -100), torch.nn.functional.cross_entropy),
    "vector_per_step": (
        PER_STEP | {"problem_type": "regression"},
        SCORES.masked_fill(MASK[..., None] == 0, -100),
        torch.nn.functional.mse_loss,
    ),
}


@pytest.mark.parametrize(("fields", "labels", "measure"), TASKS.values(), ids=TASKS)
def test_trainer_accumulates_evaluates_and_predicts(fields, labels, measure, tmp_path):
    model = build(fields)
    inputs = sequences(model, 8, 6)
    rows = [{"input_values": x, "attention_mask": m, "labels": y} for x, m, y in zip(inputs, MASK, labels, strict=True)]
    expected = model(inputs, MASK, labels=labels)
    scored = MASK == 1 if model.config.output_per_step else slice(None)
    assert_close(expected.loss, measure(expected.logits[scored], labels[scored]))
    prediction = Trainer(model, arguments(tmp_path, use_cache=True)).predict(rows)
    assert_close(torch.from_numpy(prediction.predictions), expected.logits)
    assert prediction.metrics["test_loss"] == pytest.approx(expected.loss.item(), abs=1e-5)

    def after_one_step(batch, accumulation):
        options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "max_steps": 1}
        options |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        trainer = Trainer(build(fields), arguments(tmp_path, **options), train_dataset=rows)
        trainer.train()
        return trainer.model.state_dict()

    whole = after_one_step(8, 1)
    assert not torch.allclose(whole["model.units.in_weight"], model.model.units.in_weight)
    assert_close(after_one_step(2, 4), whole)


@every_variant
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_and_the_cache_keep_the_gradients(settings, use_reentrant):
    model = build(settings, truncation_length=None, output_per_step=False).train()
    inputs = sequences(model, 2, 7)
    expected = gradients(model, model(inputs).logits.square().sum())
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    calls = []
    model.model.input_norm.register_forward_pre_hook(lambda *_: calls.append(1))
    logits = model(inputs[:, 3:], cache=model(inputs[:, :3]).cache).logits
    assert_close(gradients(model, logits.square().sum()), expected)
    assert len(calls) == 4, "each chunk must run again in the backward pass"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_finite_and_near(dtype):
    model = build({"pooling": "stats"})
    inputs = sequences(model, 2, 300)
    inputs[0, 100] = 6e4
    expected = model(inputs).logits
    with torch.autocast("cpu", dtype):
        mixed = model(inputs, labels=torch.tensor([0, 1]))
    assert all(gradient.isfinite().all() for gradient in gradients(model, mixed.loss).values())
    for logits in (mixed.logits, model.to(dtype)(inputs.to(dtype)).logits):
        assert_close(logits.float(), expected, atol=0.05, rtol=0)


def test_weights_of_one_half_precision_run_under_autocast_to_the_other():
    model = build({}, torch.float16)
    inputs = sequences(model, 2, 9)
    with torch.autocast("cpu", torch.bfloat16):
        actual = model.model(inputs).pooler_output
    assert_close(actual, model.model(inputs).pooler_output)


def test_extreme_values_stay_finite():
    model = build(VARIANTS["closed_form"])
    assert model(3e38 * sequences(model, 2, 9).sign()).logits.isfinite().all()


def test_embeddings_resize_and_attention_can_be_seen():
    model = build(VARIANTS["tokens"])
    ids = sequences(model, 2, 5)
    result = model(input_ids=ids, output_attentions=True, output_hidden_states=True)
    (weights,) = result.attentions
    assert_close(weights.sum(-1), torch.ones(2, 4, 5))
    assert weights[:, :, 0, -1].eq(1).all(), "the first step has only itself"
    assert_close(result.hidden_states[-1], model.model(ids).last_hidden_state)
    assert_close(model(inputs_embeds=result.hidden_states[0]).logits, result.logits)
    model.resize_token_embeddings(15, mean_resizing=False)
    assert_close(model(ids).logits, result.logits)
    assert model(ids + 4).logits.isfinite().all()


def test_it_compiles_as_one_graph():
    model = build(VARIANTS["closed_form"])
    inputs, mask = sequences(model, 2, 2), torch.tensor([[0, 1], [1, 1]])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(inputs, mask).logits, model(inputs, mask).logits)


@pytest.mark.parametrize("variant", ["default", "groups"])
def test_an_exported_program_takes_any_batch(variant):
    model = build(VARIANTS[variant])
    example, other = ({"input_values": sequences(model, batch, 3), "use_cache": False} for batch in (2, 7))
    free = {"input_values": {0: torch.export.Dim("batch", max=4096)}, "use_cache": None}
    program = torch.export.export(model, (), example, dynamic_shapes=free).module()
    assert_close(program(**other).logits, model(**other).logits)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input_size": 21}, "needs 21 slots"),
        ({"num_scales": 5}, "needs 22 slots"),
        ({"pooling": "max"}, "unknown pooling"),
        ({"min_leak": 0.5, "max_leak": 0.2}, "min_leak"),
        ({"num_attention_only_units": 3, "num_memory_only_units": 2}, "at most num_units"),
        ({"num_memories": 5}, "more than the 4 units"),
        ({"context_length": 0}, "must be positive"),
        ({"group_size": 3}, "a multiple of group_size"),
        ({"max_gap": 2}, "give a group_size"),
        (GROUPS | {"max_delay": 10**6}, "span at most"),
        (GROUPS | {"working_memory": "block"}, "max_gap must be 1"),
    ],
)
def test_an_impossible_config_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        build(fields)


@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 5), (2, 0, 2)])
def test_an_input_of_the_wrong_shape_is_refused(shape):
    with pytest.raises(ValueError, match="with input_size 2"):
        build({})(torch.zeros(shape))
