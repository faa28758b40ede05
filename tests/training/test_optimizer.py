"""Shampoo against its equations, and in the hands of Trainer."""

import copy
import itertools

import numpy as np
import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from modeling_tattention import Shampoo, lora_config
from modeling_tattention.training import whitening
from modeling_tattention.training.callbacks import SparseRows
from tests.contract.models import ADDITIONS, build, build_seq2seq, tokens
from tests.support.gpus import as_on_a_gpu

RATE, DECAY = 0.004, 0.05


def trained(model, folder, batch=4, steps=3, callbacks=(), **options):
    options |= {"learning_rate": RATE, "weight_decay": DECAY, "max_grad_norm": 0, "max_steps": steps, "use_cpu": True}
    args = TrainingArguments(
        folder, per_device_train_batch_size=batch, save_strategy="no", disable_tqdm=True, **options
    )
    examples = [{"input_ids": ids, "labels": ids} for ids in tokens(4, 24)]
    chosen = Shampoo.for_trainer(args)
    Trainer(model, args, train_dataset=examples, callbacks=list(callbacks), optimizer_cls_and_kwargs=chosen).train()
    return model.state_dict()


def following_the_equations(weight):
    """A generator that is sent gradients, and yields the matrix after each."""
    shape, side = weight.shape, min(weight.shape)
    momentum, covariance = np.zeros(shape), np.zeros((side, side))
    for step in itertools.count(1):
        gradient = yield weight
        momentum = 0.9 * momentum + 0.1 * gradient
        ahead = 0.9 * momentum + 0.1 * gradient
        ahead = ahead.T if shape[0] > shape[1] else ahead
        if step <= 20 or step % 2 == 0:
            covariance = 0.9 * covariance + ahead @ ahead.T
        if step <= 4 or step % 20 == 0:
            vectors, values, _ = np.linalg.svd(covariance + 1e-3 * np.trace(covariance) / side * np.eye(side))
            root = vectors @ np.diag(values**-0.5) @ vectors.T
        update = root @ ahead
        update *= np.sqrt(side / shape[1]) / np.linalg.norm(update, axis=0)
        weight = weight * (1 - 2 * RATE * DECAY) - 2 * RATE * (update.T if shape[0] > shape[1] else update)


@pytest.mark.parametrize("device", ["cpu", "gpu", "cpu with small bundles"])
def test_each_matrix_follows_the_equations(device, monkeypatch):
    """Also one that is stored transposed, one that sits out some steps, and all after loading their state."""
    if device == "gpu":
        as_on_a_gpu(monkeypatch)
    elif device != "cpu":
        monkeypatch.setattr(whitening, "CPU_BUNDLE", 100)
    torch.manual_seed(0)
    shapes = (5, 12), (12, 5), (6, 6), (5, 12), (5, 5), (12, 5), (7, 9)
    layers = torch.nn.ModuleList(torch.nn.Linear(*shape[::-1], bias=False) for shape in shapes)
    layers[-1].weight.data = layers[-1].weight.data.T.contiguous().T
    optimizer, weights = Shampoo(layers, RATE), list(layers.parameters())
    references = [following_the_equations(weight.detach().double().numpy()) for weight in weights]
    expected = list(map(next, references))
    for step in range(1, 46):
        for index, weight in enumerate(weights):
            weight.grad = None
            if index != 3 or step % 7:
                weight.grad = torch.randn(weight.shape) * torch.arange(1, weight.shape[1] + 1)
                expected[index] = references[index].send(weight.grad.double().numpy())
        optimizer.step()
        if step == 30:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_close([weight.detach().double() for weight in weights], list(map(torch.tensor, expected)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("rank", [0, 1, 5, 300])
def test_the_iteration_finds_the_root_of_a_covariance_of_any_rank(rank, monkeypatch):
    as_on_a_gpu(monkeypatch)
    torch.manual_seed(0)
    momentum = torch.randn(2, 128, rank, dtype=torch.float64) / torch.arange(1, rank + 1)
    values, vectors = torch.linalg.eigh(covariance := momentum @ momentum.mT)
    values = (values / values.mean(1, keepdim=True)).nan_to_num()
    exact, root = vectors * (values[:, None] + 1e-3).rsqrt() @ vectors.mT, whitening.inverse_root(covariance.float())
    assert (root / root.norm() - exact / exact.norm()).norm() < 2e-3  # eigh in fp32 is off by as much


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_weights_of_another_precision_take_the_same_steps(dtype, monkeypatch):
    as_on_a_gpu(monkeypatch)
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 16)
    twin, before = copy.deepcopy(layer).to(dtype), layer.weight.detach().clone()
    for model in (layer, twin):
        optimizer = Shampoo(model, 0.1)
        torch.manual_seed(1)
        for _ in range(3):
            for weight in model.parameters():
                weight.grad = torch.randn(weight.shape).to(weight.dtype)
            optimizer.step()
    assert (twin.weight - layer.weight).norm() < 0.03 * (layer.weight - before).norm()


@pytest.mark.parametrize("fused", [("cpu",), ()], ids=["fused", "unfused"])
def test_the_table_gets_adagrad_and_the_rest_adamw(fused, monkeypatch):
    monkeypatch.setattr("modeling_tattention.training.optimizer.FUSED_DEVICES", fused)
    model = build(ADDITIONS, dtype=torch.float64)
    twin, optimizer = copy.deepcopy(model), Shampoo(model, RATE)
    plain = {name: w for name, w in twin.named_parameters() if "_proj" not in name and "ngrams" not in name}
    groups = [{"params": [w], "weight_decay": DECAY * ("embed" in name)} for name, w in plain.items()]
    adamw, table, squares = torch.optim.AdamW(groups, RATE, (0.9, 0.95)), twin.model.embed_ngrams.weight.detach(), 0
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            ours.grad = theirs.grad = torch.randn_like(ours)
        gradient = twin.model.embed_ngrams.weight.grad
        squares += gradient.square().mean(1, keepdim=True)
        table -= 5 * RATE * gradient / squares.sqrt()
        optimizer.step()
        adamw.step()
    expected = plain | {"model.embed_ngrams.weight": table}
    assert_close({name: model.get_parameter(name) for name in expected}, expected)


def test_accumulation_and_sparse_rows_change_nothing(tmp_path):
    whole, model = trained(build(ADDITIONS), tmp_path), build(ADDITIONS)
    assert (whole["model.embed_ngrams.weight"] - model.model.embed_ngrams.weight).abs().max() > 0.01
    callbacks = [SparseRows(model.model.embed_ngrams)]
    assert_close(trained(model, tmp_path, 2, 3, callbacks, gradient_accumulation_steps=2), whole, atol=2e-5, rtol=0)
    model(tokens(1, 4), labels=tokens(1, 4)).loss.backward()
    assert not model.model.embed_ngrams.weight.grad.is_sparse


@pytest.mark.parametrize("kind", ["lora", "translation"])
def test_it_trains_all_that_is_not_frozen(kind, tmp_path):
    model = build_seq2seq({}) if kind == "translation" else build(ADDITIONS)
    model = peft.get_peft_model(model, lora_config(model)) if kind == "lora" else model
    before, ids = copy.deepcopy(model), tokens(4, 24)
    after = trained(model, tmp_path, steps=8)
    assert model.eval()(input_ids=ids, labels=ids).loss < before(input_ids=ids, labels=ids).loss - 0.1
    for name, weight in before.named_parameters():
        assert torch.equal(after[name], weight) != weight.requires_grad, name


def test_a_covariance_that_has_faded_has_a_finite_root(monkeypatch):
    """As that of a matrix which no longer gets gradients."""
    as_on_a_gpu(monkeypatch)
    momentum = torch.randn(1, 16, 16, generator=torch.Generator().manual_seed(0))
    covariance = momentum @ momentum.mT
    for _ in range(1200):
        covariance *= whitening.COVARIANCE_DECAY
    assert whitening.inverse_root(covariance).isfinite().all()


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_step_under_autocast_is_the_same(device, monkeypatch):
    if device == "gpu":
        as_on_a_gpu(monkeypatch)
    layer, gradient = torch.nn.Linear(8, 6, bias=False), torch.randn(6, 8)
    for model, is_autocast in (twin := copy.deepcopy(layer), False), (layer, True):
        model.weight.grad = gradient
        with torch.autocast("cpu", enabled=is_autocast):
            Shampoo(model).step()
    assert torch.equal(layer.weight, twin.weight)


def test_the_setting_for_tf32_is_left_as_it_was():
    layer, products = torch.nn.Linear(4, 4, bias=False), torch.backends.cuda.matmul
    layer.weight.grad, before = torch.eye(4), products.fp32_precision
    with torch.backends.flags(fp32_precision="tf32"):
        Shampoo(layer).step()
        assert products.fp32_precision == "tf32"
    assert products.fp32_precision == before


def test_a_gradient_of_zero_or_nan_raises_nothing():
    layer = torch.nn.Linear(4, 6, bias=False)
    optimizer, before = Shampoo(layer, weight_decay=0), layer.weight.clone()
    layer.weight.grad = torch.zeros(6, 4)
    optimizer.step()
    assert torch.equal(layer.weight, before)
    layer.weight.grad = torch.full((6, 4), torch.nan)
    optimizer.step()
    assert layer.weight.isnan().all()
    with pytest.raises(TypeError, match="takes the model"):
        Shampoo(layer.parameters())
