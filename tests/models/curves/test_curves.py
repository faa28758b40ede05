"""Time-aware embeddings, and the time update."""

import copy
import math
import re
import socket

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

from modeling_tattention import (
    TAttentionForSequenceClassification,
    TAttentionForTokenClassification,
    TAttentionModel,
    TimeAwareEmbedding,
)
from modeling_tattention.models.curves import grouping
from modeling_tattention.models.curves.fourier import curve_points
from modeling_tattention.models.mixers.t_attention import BASES
from tests.contract.models import VOCAB, build, tokens
from tests.models.t_attention.test_ops import _seeded, assert_same_with_gradients, normal  # noqa: F401

TIME = {"update": "time"}


def curve_points_reference(coefficients, phases):
    t = phases.repeat_interleave(coefficients.shape[-1] // phases.shape[-1], dim=-1)
    points = coefficients[..., 0, :] + 0 * t
    for index in range(1, coefficients.shape[-2]):
        wave = torch.cos if index % 2 else torch.sin
        points = points + coefficients[..., index, :] * wave((index + 1) // 2 * t)
    return points


def every_word(curves):
    return curves(torch.arange(curves.num_embeddings))


def interpolated(words, phases, num_harmonics=None):
    """The curve through `words` [n, d] at `phases` [..., d], by the FFT."""
    size = len(words)
    frequencies = torch.fft.fftfreq(size, 1 / size, dtype=torch.float64)[:, None]
    spectrum = torch.fft.fft(words, dim=0) / size * (frequencies.abs() <= (num_harmonics or size))
    return (spectrum * torch.exp(1j * frequencies * phases[..., None, :])).sum(-2).real


@pytest.mark.parametrize("count", [1, 2, 5, 8])
@pytest.mark.parametrize("num_phases", [1, 2, 6])
def test_curve_points_match_the_reference(count, num_phases):
    inputs = [normal(3, count, 6), normal(3, num_phases)]
    assert_same_with_gradients(curve_points(*inputs) + 0 * inputs[1].sum(), curve_points_reference(*inputs), inputs)


@pytest.mark.parametrize("rows", [1, 2, 7, 8, 9, 10, 101])
@pytest.mark.parametrize("words_per_curve", [1, 2, 3, 8, 13])
def test_exact_curves_pass_through_any_matrix(rows, words_per_curve):
    matrix, ids = torch.randn(rows, 5), torch.arange(rows)
    curves = TimeAwareEmbedding.from_vectors(matrix, words_per_curve=words_per_curve)
    assert torch.equal(curves(ids), matrix)
    assert curves.weight.data_ptr() != matrix.data_ptr()
    for turns in (0, 1):
        assert_close(curves(ids, curves.phase_of(ids) + 2 * math.pi * turns), matrix, atol=1e-5, rtol=1e-5)
    assert curves.num_curves == math.ceil(rows / words_per_curve)


@pytest.mark.parametrize(("size", "num_harmonics"), [(7, None), (8, None), (8, 2), (9, 1), (5, 2)])
def test_a_curve_is_the_fourier_series_of_its_words(size, num_harmonics):
    matrix, phases = torch.randn(size, 6).double(), 9 * torch.randn(4, 6).double()
    curves = TimeAwareEmbedding.from_vectors(matrix, size, num_harmonics)
    order = curves.words_on_curve(0)
    assert_close(curves.phase_of(order), 2 * math.pi / size * torch.arange(size).double())
    expected = interpolated(matrix[order], phases, num_harmonics)
    assert_close(curves(torch.tensor(0), phases, per_channel=True), expected)
    assert len(curves.weight) == min(size, 2 * (num_harmonics or size) + 1)


def test_similar_words_share_a_curve_in_the_order_of_a_short_tour():
    angles = 2 * math.pi / 8 * torch.arange(8.0)
    rings = 9 * torch.randn(5, 1, 12) + torch.stack((angles.cos(), angles.sin()), 1) @ torch.eye(12)[:2]
    shuffle = torch.randperm(40)
    matrix = rings.flatten(0, 1)[shuffle]
    curves = TimeAwareEmbedding.from_vectors(matrix, 8, num_harmonics=1)
    assert all(len(set((shuffle[curves.words_on_curve(word)] // 8).tolist())) == 1 for word in range(40))
    assert_close(every_word(curves), matrix, atol=1e-4, rtol=0)  # a ring in order needs one harmonic


@pytest.mark.parametrize("matrix", [torch.ones(203, 4), torch.zeros(203, 4), torch.randn(203, 4) * 1e30])
def test_grouping_by_halves_places_every_word_once(matrix, monkeypatch):
    monkeypatch.setattr(grouping, "MAX_BLOCK", 50)
    curves = TimeAwareEmbedding.from_vectors(matrix)
    assert len(curves.slots.unique()) == 203
    assert sorted(curves.sizes.tolist()) == [3] + [8] * 25


def test_own_groups_get_curves_to_themselves():
    matrix = np.random.default_rng(0).normal(size=(20, 4))
    curves = TimeAwareEmbedding.from_vectors(matrix, 4, groups=[[3, 9, 17], [5]])
    assert sorted(curves.words_on_curve(9).tolist()) == [3, 9, 17]
    assert curves.words_on_curve(5).tolist() == [5]
    assert_close(every_word(curves), torch.tensor(matrix))


def test_nearest_words_change_along_the_curve():
    curves = TimeAwareEmbedding.from_vectors(torch.randn(30, 64), 6)
    order = curves.words_on_curve(7)
    cosines, ids = curves.nearest(curves(torch.tensor(7), curves.phase_of(order) + 0.1), count=2)
    assert ids[:, 0].tolist() == order.tolist()
    assert cosines[:, 0].min() > 0.9 > cosines[:, 1].max()


@pytest.mark.parametrize("num_harmonics", [None, 1])
def test_saved_curves_load_whole(num_harmonics, tmp_path):
    curves = TimeAwareEmbedding.from_vectors(torch.randn(21, 4), 5, num_harmonics, groups=[[0, 1]])
    curves.save(tmp_path)
    loaded = TimeAwareEmbedding.load(tmp_path)
    assert repr(loaded) == repr(curves)
    assert_close(loaded.state_dict(), curves.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((torch.ones(3),), r"\[words, width\]"),
        ((torch.tensor([[1.0], [math.nan]]),), "row 1"),
        ((torch.ones(3, 2), 0), "words_per_curve must be positive"),
        ((torch.ones(3, 2), 2, -1), "num_harmonics"),
        ((torch.ones(3, 2), 2, None, [[0, 1, 2]]), "group 0 has 3 words"),
        ((torch.ones(3, 2), 2, None, [[0], [0]]), "in group 0 and again in group 1"),
        ((torch.ones(3, 2), 2, None, [[-1]]), "has id -1"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        TimeAwareEmbedding.from_vectors(*arguments)


@pytest.mark.parametrize("num_phases", [1, 4, None])
def test_without_the_mlp_the_hidden_state_is_the_curve_at_the_new_phase(num_phases):
    """The paper's equation 6, with the steps taken from the mixers and the curves from the FFT."""
    model = build(TIME, TAttentionModel, dtype=torch.float64, num_phases=num_phases, vocab_size=48, num_hidden_layers=3)
    steps, states, ids, share = [], [], tokens(1, 9), 32 // (num_phases or 32)
    for layer in model.layers:
        nn.init.zeros_(layer.mlp.down_proj.weight)
        layer.mixer.register_forward_hook(lambda _, __, output: steps.append(output[0][0]))
        layer.register_forward_hook(lambda _, __, output: states.append(output[0][0]))
    returned = model(ids, output_phases=True).phases

    phases = (2 * math.pi / 8 * (ids[0] % 8).double())[:, None].expand(-1, 32)
    words = model.embed_tokens.weight.view(6, 8, 32)[ids[0] // 8]
    assert_close(returned[0][0], phases[:, ::share])
    for step, state, reported in zip(steps, states, returned[1:], strict=True):
        assert step.abs().mean() > 0.1
        phases = phases + step.view(9, -1, share).sum(-1).repeat_interleave(share, -1) / share**0.5
        assert_close(state, torch.stack([interpolated(*pair) for pair in zip(words, phases, strict=True)]))
        assert_close(reported[0], phases[:, ::share])


@pytest.mark.parametrize("basis", BASES)
@torch.no_grad()
def test_every_basis_gives_the_same_phases_through_the_cache(basis):
    model, ids = build(TIME, basis=basis, dtype=torch.float64), tokens(2, 6)
    whole, cache = model(ids, output_phases=True), model(ids[:, :5], use_cache=True).cache
    last = model(ids[:, 5:], cache=cache, output_phases=True)
    assert_close(last.logits, whole.logits[:, 5:])
    assert_close(last.phases, tuple(phases[:, 5:] for phases in whole.phases))


@pytest.mark.parametrize("head", [TAttentionForSequenceClassification, TAttentionForTokenClassification])
def test_phases_come_from_every_head_and_only_t_attention_moves_them(head):
    model = build(TIME, head, mixers=["dot_product", "t_attention"], num_phases=2)
    start, after_dot_product, after_t_attention = model(tokens(2, 5), output_phases=True).phases
    assert start.shape == (2, 5, 2)
    assert torch.equal(start, after_dot_product)
    assert (start != after_t_attention).all()
    assert model(tokens(2, 5)).phases is None
    with pytest.raises(ValueError, match="update='time'"):
        build({}, head)(tokens(2, 5), output_phases=True)


@pytest.mark.parametrize("num_harmonics", [None, 1])
def test_embeddings_without_ids_travel_like_their_words(num_harmonics):
    model, ids = build(TIME, num_harmonics=num_harmonics), tokens(2, 9)
    assert_close(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, model(ids).logits)


@pytest.mark.parametrize("num_harmonics", [None, 1])
@pytest.mark.parametrize("added", [1, 2])
def test_a_word_alone_on_its_curve_still_sees_its_context(num_harmonics, added):
    model = build(TIME, num_harmonics=num_harmonics)
    model.resize_token_embeddings(VOCAB + added, mean_resizing=False)
    first, second = model(torch.tensor([[1, 2, VOCAB], [3, 4, VOCAB]])).logits[:, -1]
    assert (first - second).abs().max() > 0.01


@pytest.mark.parametrize("num_harmonics", [None, 1])
def test_new_words_that_start_at_the_mean_see_their_context(num_harmonics):
    model = build(TIME, num_harmonics=num_harmonics)
    mean = every_word(model.get_input_embeddings()).mean(0)
    assert_close(every_word(model.resize_token_embeddings(VOCAB + 3))[VOCAB:], mean.expand(3, -1), atol=1e-4, rtol=0)
    first, second = model(torch.tensor([[1, 2, VOCAB], [3, 4, VOCAB]])).logits[:, -1]
    assert (first - second).abs().max() > 0.01


def test_curves_of_two_words_get_their_sine():
    curves = TimeAwareEmbedding.from_vectors(torch.tensor([[3.0, 0], [1, 0], [0, 5]]), 2, groups=[[0, 1]])
    assert_close(curves(torch.tensor([0, 2]), math.pi / 2), torch.tensor([[2.0, 1], [5, 5]]))


def test_a_hook_on_the_embedding_acts_once():
    model, ids = build(TIME), tokens(2, 5)
    noise, embedding = 0.01 * torch.randn(2, 5, 32), model.get_input_embeddings()
    expected = model(inputs_embeds=embedding(ids) + noise).logits
    embedding.register_forward_hook(lambda _, __, output: output + noise)
    assert_close(model(ids).logits, expected)


def test_the_time_update_runs_sharded_by_its_fsdp_plan(monkeypatch):
    model, ids = build(TIME, tie_word_embeddings=False), tokens(2, 5)
    expected = model(ids).logits
    (gradient,) = torch.autograd.grad(expected.square().mean(), model.model.embed_tokens.weight)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        for name, module in list(model.named_modules()):
            if rule := model.fsdp_plan.get(re.sub(r"\d+", "*", name)):
                fully_shard(module, mesh=mesh, reshard_after_forward=rule == "free_full_weight")
        logits = fully_shard(model, mesh=mesh)(ids).logits
        logits.square().mean().backward()
        assert_close((logits, model.model.embed_tokens.weight.grad.full_tensor()), (expected, gradient))
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("num_harmonics", [None, 2])
@pytest.mark.parametrize("tied", [True, False])
def test_fitted_curves_go_into_a_model_and_survive_saving_and_shrinking(num_harmonics, tied, tmp_path):
    model, ids = build({}, tie_word_embeddings=tied), tokens(2, 7) % 30
    expected = copy.deepcopy(model)
    curves = TimeAwareEmbedding.from_vectors(model.get_input_embeddings().weight, 7, num_harmonics, groups=[[1, 40]])
    expected.get_input_embeddings().weight.data.copy_(every_word(curves))
    model.set_input_embeddings(curves)
    for size in (VOCAB, 30):
        model.resize_token_embeddings(size)
        model.save_pretrained(tmp_path)
        for ours in (model, copy.deepcopy(model), AutoModelForCausalLM.from_pretrained(tmp_path)):
            assert_close(ours(ids).logits, expected(ids).logits[..., :size])
            assert (ours.lm_head.weight is ours.get_input_embeddings().weight) == tied
    assert_close(AutoModel.from_pretrained(tmp_path).embed_tokens.slots, model.model.embed_tokens.slots)


def test_a_tied_head_on_fewer_harmonics_scores_against_the_words():
    model = build({"words_per_curve": 6, "num_harmonics": 1}, dtype=torch.float64)
    curves = model.get_input_embeddings()
    for states in (normal(1, 2, 32), normal(2, 40, 32)):  # few tokens and many take different paths
        assert_same_with_gradients(model.lm_head(states), states @ every_word(curves).T, [states, curves.weight])


@pytest.mark.parametrize(
    ("embedding", "cause"),
    [
        (lambda: nn.Embedding(VOCAB, 32), "needs curves"),
        (lambda: TimeAwareEmbedding(VOCAB + 1, 32), "42 words of width 32"),
        (lambda: TimeAwareEmbedding(VOCAB, 32, num_harmonics=0), "cannot move"),
    ],
)
def test_an_embedding_that_does_not_fit_changes_nothing(embedding, cause):
    model = build(TIME)
    before = model.config.to_dict(), model.get_input_embeddings()
    with pytest.raises(ValueError, match=cause):
        model.set_input_embeddings(embedding())
    assert (model.config.to_dict(), model.get_input_embeddings()) == before


def test_an_ordinary_checkpoint_loads_onto_curves(tmp_path):
    model = build({})
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, words_per_curve=4)
    assert loaded.get_input_embeddings().words_on_curve(5).tolist() == [4, 5, 6, 7]
    assert_close(loaded(tokens(2, 7)).logits, model(tokens(2, 7)).logits)


def test_saved_curves_refuse_another_length(tmp_path):
    build({"words_per_curve": 7, "num_curves": 6}).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path, words_per_curve=8)
