"""An option or a tool either works with a model, or is refused by name."""

import re
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, GenerationConfig
from transformers.dynamic_module_utils import get_relative_imports
from transformers.integrations.executorch import convert_and_export_with_cache

from modeling_tattention import (
    ReservoirAttentionConfig,
    ReservoirAttentionFeatureExtractor,
    Shampoo,
    TAttentionConfig,
    TimeAwareEmbedding,
    WienerConfig,
    WienerLoss,
    lora_config,
)
from modeling_tattention.models.common.mixing import MixerContext
from modeling_tattention.models.common.source import save_source
from modeling_tattention.models.reservoir.units import ReservoirUnits, Standardizer, Thresholds
from modeling_tattention.models.t_attention.configuration import MIXERS
from tests.contract.models import MODELS, SEQ2SEQ_MODELS, SIZES, VARIANTS, build, build_seq2seq, shallow, tokens

EVERY = MODELS | {name: settings for name, settings in VARIANTS.items() if not name.startswith("basis_")}
PLAIN_CACHES = {"dot_product", "grouped_heads", "paper_form", "one_phase"}
WITHOUT_ATTENTION = {"ssm", "selective_ssm", "no_attention", "scans_without_kernel"}
IDS = tokens(2, 6)
OTHER_END = torch.cat((IDS[:, :-1], IDS[:, -1:] % 7 + 1), dim=1)


@torch.no_grad()
@pytest.mark.parametrize("name", EVERY)
def test_is_causal_false_lets_a_token_see_later_ones(name):
    model = build(EVERY[name], dtype=torch.float64)
    if name in WITHOUT_ATTENTION or "wiener" in model.config.layer_mixers:
        with pytest.raises(ValueError, match="is_causal=False"):
            model(IDS, is_causal=False)
        if name in WITHOUT_ATTENTION:
            return
    model = build(EVERY[name], dtype=torch.float64, position_embedding="sinusoidal", is_causal=False)
    logits = model(IDS).logits
    assert (logits[:, 0] - model(OTHER_END).logits[:, 0]).abs().max() > 1e-8
    padded = torch.nn.functional.pad(IDS, (0, 2))
    assert_close(model(padded, padded > 0).logits[:, :6], logits)
    assert_close(model(IDS, is_causal=True).logits[:, :-1], model(OTHER_END, is_causal=True).logits[:, :-1])
    with pytest.raises(ValueError, match=r"is_causal=False .* packed"):
        model(IDS, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]))


@torch.no_grad()
@pytest.mark.parametrize("settings", SEQ2SEQ_MODELS.values(), ids=SEQ2SEQ_MODELS)
def test_is_causal_speaks_of_the_decoder_alone(settings):
    model = build_seq2seq(settings, dtype=torch.float64)
    assert_close(*(model(IDS, decoder_input_ids=IDS, **options).logits for options in ({}, {"is_causal": True})))
    first, second = (model(IDS, decoder_input_ids=ids, is_causal=False).logits[:, 0] for ids in (IDS, OTHER_END))
    assert (first - second).abs().max() > 1e-8


@pytest.mark.parametrize("name", ["paper_form", "t_attention", "input_cache", "wiener", "additions_without_kernel"])
def test_an_export_with_a_static_cache(name):
    model = build(shallow(EVERY[name])).requires_grad_(False)
    sizes = {"batch_size": 1, "max_cache_len": 8}
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static", cache_config=sizes)
    if name not in PLAIN_CACHES:
        with pytest.raises(torch._dynamo.exc.Unsupported, match=r"static cache .* but (t_att|wiener|ngram)"):
            convert_and_export_with_cache(model)
        return
    step = convert_and_export_with_cache(model).module()
    logits = [step(input_ids=IDS[:1, [t]], cache_position=torch.tensor([t])) for t in range(6)]
    assert_close(torch.cat(logits, dim=1), model(IDS[:1]).logits)


@pytest.mark.parametrize("name", [*EVERY, "translation", "translation by dot products"])
@pytest.mark.parametrize("kind", [peft.PrefixTuningConfig, peft.PromptTuningConfig], ids=["prefix", "prompt"])
def test_a_learned_prefix_or_prompt_trains_and_generates(name, kind):
    if name in EVERY:
        model, task = build(EVERY[name]), "CAUSAL_LM"
    else:
        model, task = build_seq2seq({"similarity": "dot_product" if "dot" in name else "wiener"}), "SEQ_2_SEQ_LM"
    inputs, settings = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}, {"num_virtual_tokens": 3}
    if kind is peft.PrefixTuningConfig and name not in EVERY:
        with pytest.raises(ValueError, match="Prefix tuning"):
            peft.get_peft_model(model, kind(task_type=task, **settings))(**inputs, labels=IDS)
        settings["num_layers"] = model.config.decoder_layers
    tuned = peft.get_peft_model(model, kind(task_type=task, **settings))
    if kind is peft.PrefixTuningConfig and name not in PLAIN_CACHES and "dot products" not in name:
        with pytest.raises(ValueError, match="Prefix tuning"):
            tuned(**inputs, labels=IDS)
        return
    output = tuned(**inputs, labels=IDS)
    output.loss.backward()
    assert all(weight.grad.any() for weight in tuned.prompt_encoder.parameters())
    first = tuned.generate(**inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True).logits[0]
    assert_close(first, output.logits[:, -1 if name in EVERY else 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (TAttentionConfig, {"vocab_size": 8, "hidden_dropout": 0.5, "use_cache": False, "basis": "haar"}),
        (TAttentionConfig, {"eos_token_id": [1, 2], "mixers": ["ssm", "wiener"], "num_labels": 3}),
        (WienerConfig, {"vocab_size": 8, "wiener_penalty": "cosine", "wiener_cosine_series": [1.0, 0.25]}),
        (ReservoirAttentionConfig, {"num_units": 8}),
    ],
)
def test_numpy_values_serve_as_settings(kind, settings, tmp_path):
    config = kind(**{name: np.array(value)[()] for name, value in settings.items()})
    config.initializer_range, config.notes = np.float32(0.5), {"sizes": [np.int8(3)]}
    config.save_pretrained(tmp_path)
    expected = settings | {"initializer_range": 0.5, "notes": {"sizes": [3]}}
    loaded = AutoConfig.from_pretrained(tmp_path)
    assert {name: getattr(loaded, name) for name in expected} == expected


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("backend", [None, "eager"])
def test_a_mixer_built_alone_is_started_and_causal(name, backend):
    config = TAttentionConfig(**SIZES, mixers=name, temporal_kernel=3, attn_implementation=backend)
    torch.use_deterministic_algorithms(True)  # which fills fresh memory with NaN
    try:
        mixer, other = MIXERS[name](config, 0), MIXERS[name](config, 0)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(weight.isfinite().all() for weight in mixer.parameters())
    x, context = torch.randn(2, 5, 32), MixerContext(torch.arange(5)[None])
    output = mixer(x, context)[0]
    assert not torch.allclose(output, other(x, context)[0])
    assert_close(mixer(x[:, :3], MixerContext(torch.arange(3)[None]))[0], output[:, :3])


@pytest.mark.parametrize("family", ["t_attention", "wiener", "reservoir"])
def test_a_checkpoints_source_names_the_transformers_that_it_needs(family, monkeypatch, tmp_path):
    required = re.search(r"transformers>=[\d.]+", (Path(__file__).parents[2] / "pyproject.toml").read_text())[0]
    save_source(family, tmp_path)
    entry = tmp_path / f"{family}_modeling.py"
    # An older release copies just these from a local folder, and then looks for all that they import.
    assert {entry.stem, *get_relative_imports(entry)} == {path.stem for path in tmp_path.iterdir()}
    monkeypatch.setattr("importlib.metadata.version", lambda _: "5.15.0")
    with pytest.raises(ImportError, match=f"{required} is required"):
        exec(entry.read_text(encoding="utf-8"), {})


def test_numpy_values_serve_the_modules_too_and_are_saved(tmp_path):
    ReservoirAttentionFeatureExtractor(
        np.zeros(2), np.ones(2), np.arange(2), sampling_rate=np.int64(50)
    ).save_pretrained(tmp_path)
    extractor = ReservoirAttentionFeatureExtractor.from_pretrained(tmp_path)
    assert (extractor.channel_names, extractor.sampling_rate) == (["0", "1"], 50)
    vectors = np.random.default_rng(0).normal(size=(20, 4))[::-1]
    TimeAwareEmbedding.from_vectors(vectors, np.int64(5), np.int8(2)).save(tmp_path)
    assert_close(TimeAwareEmbedding.load(tmp_path)(torch.arange(20)), torch.tensor(vectors.copy()))
    signals, penalty = torch.randn(2, 3, 200), np.linspace(0, 1, 399)
    expected = WienerLoss(penalty=torch.tensor(penalty))(*signals)
    assert_close(WienerLoss(penalty=penalty, filter_scale=np.uint8(2))(*signals), expected)

    model = build({})
    assert model.resize_token_embeddings(np.int64(45), np.int64(8), mean_resizing=False).num_embeddings == 48
    torch.save(Shampoo(model, np.float32(0.5), np.array([0.5, 0.25])).state_dict(), tmp_path / "optimizer.pt")
    assert torch.load(tmp_path / "optimizer.pt")["param_groups"][0]["betas"] == (0.5, 0.25)
    lora_config(model, r=np.int64(2), lora_dropout=np.float32(0.5)).save_pretrained(tmp_path)
    assert peft.LoraConfig.from_pretrained(tmp_path).lora_dropout == 0.5


def test_a_reservoirs_parts_built_alone_are_started():
    config = ReservoirAttentionConfig(num_units=4, pooling="shares")
    for kind in (ReservoirUnits, Thresholds):
        torch.manual_seed(0)
        alone = kind(config)
        built = {name: tensor.clone() for name, tensor in alone.state_dict().items()}
        torch.manual_seed(0)
        alone.reset_parameters()
        assert_close(built, alone.state_dict())
    assert Standardizer(2)(torch.tensor([3.0, 4.0])).tolist() == [3, 4]
