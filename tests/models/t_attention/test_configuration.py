import copy
import json

import pytest
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModelForCausalLM

from modeling_tattention import TAttentionConfig, WienerConfig
from modeling_tattention.configuration.recipe import Recipe, default_recipe
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.tasks.lm.setup import lm_config
from tests.contract.models import build


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": 30}, r"hidden_size \(30\) must be a multiple of num_attention_heads \(4\)"),
        ({"hidden_size": 12}, "rotary positions need an even head width"),
        ({"hidden_size": 0}, "hidden_size must be positive, not 0"),
        ({"num_attention_heads": 0}, "num_attention_heads must be positive"),
        ({"num_hidden_layers": -1}, "num_hidden_layers must be positive"),
        ({"num_basis": 0}, "num_basis must be positive"),
        ({"gaussian_variance": float("nan")}, "gaussian_variance must be positive"),
        ({"gaussian_mean": float("inf")}, "gaussian_mean must be finite"),
        ({"projection_size": 10}, r"projection_size \(10\) must be a multiple"),
        ({"projection_size": 12}, r"even head width, but projection_size \(12\)"),
        ({"mixers": "dot_product", "num_key_value_heads": 3}, r"multiple of num_key_value_heads \(3\)"),
        ({"mixers": ["t_attention", "lstm"]}, "unknown mixer 'lstm': choose from t_attention, dot_product"),
        ({"mixers": "ssm", "ssm_state_size": 5}, "ssm_state_size must be even"),
        ({"mixers": "ssm", "ssm_chunk_size": 24}, "ssm_chunk_size must be a power of two, not 24"),
        ({"ssm_expand": 0}, "ssm_expand must be positive"),
        ({"selective_ssm_chunk_size": 0}, "selective_ssm_chunk_size must be positive"),
        ({"mixers": "selective_ssm", "selective_ssm_num_heads": 5}, r"\(512\) must be a multiple of .*heads \(5\)"),
        ({"mixers": "selective_ssm", "num_attention_heads": 3}, r"\(6, by default .* num_attention_heads\)"),
        ({"mixers": []}, "mixers is empty"),
        ({"basis": "taylor"}, "unknown basis 'taylor'"),
        ({"position_embedding": "alibi"}, "unknown position_embedding"),
        ({"t_attention_cache": "none"}, "unknown t_attention_cache"),
        ({"update": "other"}, "unknown update 'other'"),
        ({"words_per_curve": 0}, "words_per_curve must be positive"),
        ({"num_harmonics": 2}, "need curves"),
        ({"num_phases": 2}, "needs update='time'"),
        ({"update": "time", "num_phases": 3}, r"multiple of num_phases \(3\)"),
        ({"update": "time", "num_harmonics": 0}, "cannot move along a point"),
        ({"update": "time", "mixers": "dot_product"}, "needs a t_attention layer"),
        ({"update": "time", "num_curves": 2}, "do not fit num_curves"),
        ({"temporal_kernel": 0}, "temporal_kernel must be at least 1"),
        ({"temporal_kernel": {"t_atention": 2}}, "unknown mixer in temporal_kernel"),
        ({"hidden_dropout": 1}, "hidden_dropout must be at least 0 and below 1"),
        ({"format_version": 4}, "format version 4"),
    ],
)
def test_an_impossible_config_gets_one_line(fields, message):
    with pytest.raises(ValueError, match=message) as error:
        TAttentionConfig(**fields)
    assert "\n" not in str(error.value)


def test_a_field_of_the_wrong_type_is_refused():
    with pytest.raises(StrictDataclassError, match="'num_basis' expected int, got str"):
        TAttentionConfig(num_basis="3")


def test_a_misspelled_field_is_refused_unless_it_was_stored(tmp_path):
    with pytest.raises(ValueError, match="did you mean 'num_basis'"):
        TAttentionConfig(num_bases=4)
    with pytest.raises(ValueError, match="no field 'depth'"):
        TAttentionConfig.from_preset("quick", depth=4)
    config = TAttentionConfig.from_preset("quick", num_labels=3, attn_implementation="eager")
    config.num_bases = 4
    config.save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).num_bases == TAttentionConfig.from_pretrained(tmp_path).num_bases == 4


def test_sizes_that_are_left_out_follow_the_width():
    assert [TAttentionConfig(hidden_size=width).intermediate_size for width in (128, 256)] == [344, 688]


@pytest.mark.parametrize(
    ("temporal_kernel", "expected"), [(None, [3, 1, 3]), (2, [2, 2, 2]), ({"dot_product": 4}, [3, 4, 3])]
)
def test_mixers_repeat_over_the_layers_with_their_kernels(temporal_kernel, expected):
    model = build({"mixers": ["t_attention", "dot_product"]}, num_hidden_layers=3, temporal_kernel=temporal_kernel)
    assert [layer.mixer.name for layer in model.model.layers] == ["t_attention", "dot_product", "t_attention"]
    assert [layer.mixer.kernel_size for layer in model.model.layers] == expected


def test_overrides_on_loading_are_followed_and_checked(tmp_path):
    build({}).save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path, num_hidden_layers=3).layer_types == ["hybrid"] * 3
    with pytest.raises(ValueError, match="unknown basis"):
        AutoModelForCausalLM.from_pretrained(tmp_path, basis="taylor")


def test_a_newer_format_is_refused_before_its_fields_are_read(tmp_path):
    saved = TAttentionConfig().to_dict() | {"format_version": 4, "basis": {"q": "fourier"}}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    with pytest.raises(ValueError, match=r"format version 4, .* up to 3: upgrade tattention"):
        AutoConfig.from_pretrained(tmp_path)


@pytest.mark.parametrize(("fields", "version"), [({}, 1), ({"gate_and_path": True}, 2), ({"ngram_length": 2}, 2)])
def test_a_model_that_the_first_release_would_misread_has_a_newer_format(tmp_path, fields, version):
    TAttentionConfig().save_pretrained(tmp_path)
    for config in (TAttentionConfig(**fields), AutoConfig.from_pretrained(tmp_path, **fields)):
        config.save_pretrained(tmp_path)
        assert json.loads((tmp_path / "config.json").read_text())["format_version"] == version


def test_update_is_both_our_field_and_transformers_method():
    original = TAttentionConfig()
    config = copy.deepcopy(original)
    config.update({"num_basis": 5})
    assert (config.num_basis, original.num_basis) == (5, 3)
    assert config.update == json.loads(config.to_json_string())["update"] == "function"


def test_a_preset_gives_its_fields_and_takes_others():
    config = TAttentionConfig.from_preset("paper", num_hidden_layers=1, vocab_size=7)
    assert (config.hidden_size, config.num_attention_heads) == (256, 2)
    assert (config.num_hidden_layers, config.vocab_size) == (1, 7)
    assert WienerConfig.from_preset("quick") == WienerConfig.from_preset("wiener-quick")
    for name, cause in (("papers", "no such preset"), ("wiener-quick", "for wiener models")):
        with pytest.raises(ValueError, match=cause):
            TAttentionConfig.from_preset(name)


@pytest.mark.parametrize("name", ["quick", "tiny", "paper", "base", "hybrid-tiny", "ssm-tiny"])
def test_a_preset_is_the_model_that_the_command_builds_from_it(name):
    recipe = default_recipe("lm").overridden_by(Recipe(preset=name))
    assert TAttentionConfig.from_preset(name) == lm_config(recipe, TextData(train="corpus.txt"))
