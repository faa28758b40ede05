"""Saving, precision, embeddings, outputs and compilation."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    StaticCache,
)

import modeling_tattention as ours
from modeling_tattention.kernels import qkv
from tests.contract.models import MODELS, VOCAB, build, every_model, every_variant, gradients, shallow, tokens

HEADS = {
    AutoModel: ours.TAttentionModel,
    AutoModelForCausalLM: ours.TAttentionForCausalLM,
    AutoModelForSequenceClassification: ours.TAttentionForSequenceClassification,
    AutoModelForTokenClassification: ours.TAttentionForTokenClassification,
}
MASK = torch.tensor([[1, 1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 1, 0]])


@every_variant
@pytest.mark.parametrize("auto_class", HEADS)
def test_save_and_load_restore_everything(settings, auto_class, tmp_path):
    model, ids = build(settings, HEADS[auto_class]), tokens(2, 7)
    model.save_pretrained(tmp_path)
    backend = model.config._attn_implementation
    loaded, report = auto_class.from_pretrained(tmp_path, output_loading_info=True, attn_implementation=backend)
    assert type(loaded) is type(model)
    assert not any(report.values())
    assert_close(dict(loaded.named_parameters()), dict(model.named_parameters()), atol=0, rtol=0)
    assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()), atol=0, rtol=0)
    assert torch.equal(loaded(ids)[0], model(ids)[0])


@pytest.fixture
def one_kernel_for_a_variant(settings, monkeypatch):
    """T-Attention's kernel widens bfloat16 as it reads. Doing so just before gives the same bits, as test_qkv.py shows,
    and spares compiling each variant a second time."""

    def widened(*arguments):
        return run(*(x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for x in arguments))

    run = qkv._run
    if settings not in MODELS.values():
        monkeypatch.setattr(qkv, "_run", widened)


@every_variant
@pytest.mark.usefixtures("one_kernel_for_a_variant")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.08), (torch.float16, 0.03)])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 3e3])
def test_half_precision_stays_near_fp32(settings, dtype, tolerance, scale):
    half = build(settings, dtype=dtype)
    full = copy.deepcopy(half).float()  # the same rounded weights
    embeddings = half.get_input_embeddings()(tokens(1, 600)).detach() * scale
    embeddings[:, ::50, 0] = 4 * scale  # one channel that holds nearly the whole norm
    with torch.no_grad():
        expected, actual = full(inputs_embeds=embeddings.float()).logits, half(inputs_embeds=embeddings).logits
    assert actual.dtype == dtype
    assert actual.isfinite().all()
    assert (actual - expected).norm() / expected.norm() < tolerance


@every_model
def test_autocast_trains_and_generates(settings):
    model, ids = build(settings), tokens(2, 7)
    expected = model(ids, MASK, labels=ids).loss
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(ids, MASK, labels=ids).loss
        assert model.generate(ids, max_new_tokens=3, cache_implementation="static").shape == (2, 10)
    assert_close(loss, expected, atol=0.02, rtol=0)
    assert all(gradient.isfinite().all() for gradient in gradients(model, loss).values())


@every_model
@pytest.mark.parametrize("tied", [True, False])
def test_resize_token_embeddings(settings, tied, tmp_path):
    model, ids = build(settings, tie_word_embeddings=tied), tokens(2, 7)
    before = model(ids).logits
    model.resize_token_embeddings(VOCAB + 5, mean_resizing=False)
    model.save_pretrained(tmp_path)
    for resized in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert (resized.lm_head.weight is resized.get_input_embeddings().weight) == tied
        assert_close(resized(ids).logits[..., :VOCAB], before)
        output = resized(ids + 5, labels=ids + 5)
        assert output.logits.shape[-1] == VOCAB + 5
        assert output.loss.isfinite()


@every_model
def test_hidden_states_run_from_the_embeddings_to_the_head(settings):
    model, ids = build(settings), tokens(2, 7)
    recalled = []
    if model.config.match_reach:
        model.model.matches.projection.register_forward_hook(lambda *call: recalled.append(call[-1]))
    output = model(ids, output_hidden_states=True)
    assert len(output.hidden_states) == model.config.num_hidden_layers + 1
    ngrams = model.model.embed_ngrams(ids[..., None] + 1) if model.config.ngram_length > 1 else 0
    assert_close(output.hidden_states[0], model.get_input_embeddings()(ids) + ngrams + sum(recalled))
    assert_close(model.lm_head(output.hidden_states[-1]), output.logits)


@every_model
def test_attentions_are_causal_distributions_over_real_tokens(settings):
    model, ids, is_real = build(settings), tokens(2, 7), MASK.bool()
    expected = model(ids, MASK).logits
    model.set_attn_implementation("eager")
    output = model(ids, MASK, output_attentions=True)
    assert_close(output.logits[is_real], expected[is_real])
    assert len(output.attentions) == sum(kind != "linear_attention" for kind in model.config.layer_types)
    allowed = is_real[:, None].expand(-1, 7, -1).tril()[is_real]  # [real queries, keys]
    allowed &= allowed.flip(1).cumsum(1).flip(1) <= (model.config.sliding_window or 7)
    for weights in output.attentions:
        by_query = weights.transpose(1, 2)[is_real]  # [real queries, heads, keys]
        assert_close(by_query.sum(-1), torch.ones(by_query.shape[:2]))
        assert torch.equal(by_query > 0, allowed[:, None].expand_as(by_query))


@pytest.fixture
def trace():
    """Traces the forward and backward graphs whole. The generated code is tested in test_compiled.py."""
    torch.compiler.reset()
    return lambda model: torch.compile(model, fullgraph=True, backend="aot_eager")


# Other models have every part of these: "memory" has the gate and n-grams.
COVERED = {"gate_and_ngrams", *(name for name in MODELS if "hybrid" in name)}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in COVERED)) for name in MODELS])
@pytest.mark.parametrize(
    "layout",
    [{}, {"attention_mask": MASK, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), "use_cache": False}],
    ids=["plain", "padded_and_packed"],
)
def test_a_training_step_traces_whole_and_agrees_with_eager(name, layout, trace):
    assert_traced_training_agrees(MODELS[name], layout, trace)


@pytest.mark.slow
@every_model
@pytest.mark.parametrize("layout", [{"attention_mask": MASK}, {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]])}])
def test_padding_alone_and_packing_alone_trace_whole(settings, layout, trace):
    assert_traced_training_agrees(settings, layout, trace)


def assert_traced_training_agrees(settings, layout, trace):
    model, ids = build(shallow(settings)).train(), tokens(2, 7)
    expected, actual = model(ids, labels=ids, **layout), trace(model)(ids, labels=ids, **layout)
    assert_close(actual.logits, expected.logits)
    assert_close(gradients(model, actual.loss), gradients(model, expected.loss))


@pytest.mark.slow  # test_generation.py asserts the same through generate()
@every_model
@torch.no_grad()
def test_decoding_with_a_static_cache_traces_once(settings, trace):
    model, ids = build(shallow(settings)), tokens(2, 7)
    cache, traced = StaticCache(model.config, max_cache_len=9), trace(model)
    logits = [model(ids[:, :3], cache=cache).logits, traced(ids[:, 3:4].clone(), cache=cache).logits]
    with torch.compiler.set_stance("fail_on_recompile"):
        logits += [traced(ids[:, step : step + 1].clone(), cache=cache).logits for step in range(4, 7)]
    assert_close(torch.cat(logits, dim=1), model(ids).logits)
