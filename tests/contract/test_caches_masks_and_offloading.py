"""Caches, masks and tools that fit a plain Transformer: each gives the right logits here, or is refused by name."""

import copy

import accelerate
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import DataCollatorWithFlattening, DynamicCache, QuantizedCache, StaticCache

from modeling_tattention import ReservoirAttentionClassifier, ReservoirAttentionConfig
from tests.contract.models import MODELS, VARIANTS, build, build_seq2seq, shallow, tokens

IDS, CAUSAL = tokens(2, 7), torch.ones(1, 1, 7, 7).tril().bool()
KERNELS = {"kernel": {}, "ngrams_alone": VARIANTS["additions_without_kernel"]}
LOOKING_BACK = KERNELS | {"input_cache": MODELS["input_cache"], "scan": MODELS["ssm"] | {"temporal_kernel": 1}}
FAMILIES = {
    "hybrid": lambda: (build(VARIANTS["additions_hybrid"]), {"input_ids": IDS}),
    "curves": lambda: (build(MODELS["time_update_compressed_hybrid"]), {"input_ids": IDS}),
    "translation": lambda: (build_seq2seq({"objective": "wiener"}), {"input_ids": IDS, "decoder_input_ids": IDS}),
    "reservoir": lambda: (reservoir(), {"input_ids": IDS}),
}


def reservoir():
    torch.manual_seed(0)
    return ReservoirAttentionClassifier(ReservoirAttentionConfig(vocab_size=41, num_units=4, unit_size=4)).eval()


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def test_a_step_without_a_mask_sees_no_empty_slot_of_a_static_cache():
    model = build({})
    cache = StaticCache(model.config, 12)
    cache.activate_past_recording()  # as assisted decoding does
    model(IDS[:, :6], cache=cache)
    assert_close(model(IDS[:, 6:], cache=cache).logits, model(IDS).logits[:, 6:])
    looking_ahead = model(IDS, cache=StaticCache(model.config, 12), is_causal=False)
    assert_close(looking_ahead.logits, model(IDS, is_causal=False).logits)


@pytest.mark.parametrize("settings", KERNELS.values(), ids=KERNELS)
def test_a_cache_that_has_lost_a_kernels_history_is_refused(settings):
    model = build(settings)
    caches = [DynamicCache(config=model.config), StaticCache(model.config, 12)]
    for cache in caches:
        cache.activate_past_recording()
        model(IDS, cache=cache)
        cache.crop(-1)
        cache.crop(-2)
    for cache in (*caches, DynamicCache(list(model(IDS[:, :4]).cache), config=model.config)):
        with pytest.raises(ValueError, match="cropped beyond what it had recorded, or built from keys"):
            model(IDS[:, 4:], cache=cache)


@pytest.mark.parametrize("name", [*LOOKING_BACK, "dot_product"])
def test_a_tree_of_branches_needs_plain_attention(name):
    model, tree = build((LOOKING_BACK | MODELS)[name]), CAUSAL.clone()
    tree[..., 5:, 3:5] = False
    inputs = IDS, tree, torch.tensor([[0, 1, 2, 3, 4, 3, 4]])
    if name == "dot_product":
        assert_close(model(*inputs).logits[:, 5:], model(IDS[:, [0, 1, 2, 5, 6]]).logits[:, 3:])
        return
    with pytest.raises(ValueError, match="as a tree of branches"):
        model(*inputs)


def test_a_mask_may_hide_tokens_that_no_kernel_reaches():
    model, with_sink = build({}), CAUSAL & ~CAUSAL.tril(-3)
    with_sink[..., 0] = True
    other = IDS.index_fill(1, torch.tensor([1]), 3)
    model.config.num_hidden_layers = 1  # then the last token reads tokens 2 to 6, through its keys' kernel, and 0
    assert_close(model(IDS, with_sink).logits[:, 6], model(other, with_sink).logits[:, 6])


def test_documents_that_look_both_ways_stay_apart():
    model, documents = build({}), torch.tensor([0, 0, 0, 1, 1, 1, 1])
    packed = model(IDS, (documents[:, None] == documents)[None, None]).logits
    assert_close(packed[:, 3:], model(IDS[:, 3:], is_causal=False).logits)


def test_what_cannot_work_is_refused_by_name():
    model, wiener, translator = build({}), build(MODELS["wiener"]), build_seq2seq({})
    flatten = DataCollatorWithFlattening(return_position_ids=False, return_seq_idx=True)
    for call, name in (
        (lambda: model(**flatten([{"input_ids": row} for row in IDS.tolist()])), "need position_ids"),
        (lambda: model(IDS, cache=tuple(model(IDS).cache)), "not a tuple"),
        (lambda: model.generate(IDS, max_new_tokens=1, cache_implementation="offloaded"), "offloaded cache"),
        (lambda: wiener(IDS, cache=QuantizedCache("fp8", wiener.config)), "quantized cache .* wiener"),
        (lambda: wiener.generate_batch(IDS.tolist()), "continuous batching"),
        (lambda: build({"attn_implementation": "paged|eager"})(IDS), "paged"),
        (lambda: translator.generate(IDS, max_new_tokens=1, prefill_chunk_size=2), "prefill_chunk_size"),
        (lambda: translator.generate(IDS, max_new_tokens=1, guidance_scale=2.0), "guidance_scale"),
        (lambda: reservoir()(IDS, is_causal=False), "is_causal=False"),
        (lambda: reservoir()(IDS, position_ids=torch.arange(7)[None] % 4), "packed"),
        (lambda: reservoir()(IDS, cache=DynamicCache()), "not a DynamicCache"),
    ):
        with pytest.raises((ValueError, NotImplementedError), match=name):
            call()


@pytest.mark.parametrize("family", ["hybrid", "translation"])
def test_checkpointing_refuses_a_cache_that_it_would_drop(family):
    model, inputs = FAMILIES[family]()
    cache = model(**inputs).cache
    model.train().activation_checkpointing_enable()
    with torch.enable_grad(), pytest.raises(ValueError, match="activation checkpointing"):
        model(**inputs, cache=cache)


@pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)")
@pytest.mark.parametrize("family", FAMILIES)
def test_weights_may_be_offloaded_or_quantized_and_results_be_tuples(family):
    model, inputs = FAMILIES[family]()
    expected = model(**inputs).logits
    assert_close(accelerate.cpu_offload(copy.deepcopy(model), "cpu")(**inputs).logits, expected)
    quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})(**inputs).logits
    assert (quantized - expected).norm() < 0.1 * expected.norm()
    model.config.return_dict = False
    assert_close(model(**inputs)[0], expected)


@pytest.mark.parametrize("family", ["hybrid", "translation"])
def test_logits_to_keep_may_be_numpys(family):
    model, inputs = FAMILIES[family]()
    assert_close(model(**inputs, logits_to_keep=np.int64(2)).logits, model(**inputs).logits[:, -2:])


def test_a_scans_step_is_not_exported_with_its_length_as_a_constant():
    model = build(shallow(MODELS["ssm"]))
    cache = model(IDS).cache

    class Step(torch.nn.Module):
        def forward(self, ids):
            return model(ids, cache=cache).logits

    with pytest.raises(NotImplementedError, match="only with a static cache"):
        torch.export.export(Step(), (IDS[:, :1],))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ssm", "selective_ssm", "wiener_plain"])
@pytest.mark.parametrize("rows", [1, 2, "any"])
def test_an_exported_program_takes_any_length(name, rows):
    model = build(shallow((MODELS | VARIANTS)[name]), use_cache=False)
    free = {1: torch.export.Dim("time", max=512)} | ({0: torch.export.Dim("batch", max=64)} if rows == "any" else {})
    program = torch.export.export(model, (IDS[: 1 if rows == 1 else 2],), dynamic_shapes=(free,)).module()
    for batch, length in (3, 3), (2, 21):
        ids = tokens(batch if rows == "any" else rows, length)
        assert_close(program(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mixer", ["t_attention", "wiener", "ssm", "selective_ssm"])
def test_shapes_can_be_found_without_weights(mixer):
    model = build(MODELS[mixer])
    assert copy.deepcopy(model).to("meta")(IDS.to("meta")).logits.shape == model(IDS).logits.shape
