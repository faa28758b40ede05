"""Plain conversion: exact, or refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig, LlamaTokenizer

from modeling_tattention import TAttentionForCausalLM, convert_model
from tests.support.command import assert_refused, contents, run, train
from tests.support.llamas import edited, load, new_llama, save

IDS = torch.randint(1, 257, (2, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(new_llama(), tmp_path_factory.mktemp("llama"))


def assert_same_function(original, converted):
    original, converted = load(original), load(converted)
    assert type(converted) is TAttentionForCausalLM
    assert converted.num_parameters() == original.num_parameters()
    torch.testing.assert_close(converted(IDS).logits, original(IDS).logits, rtol=0, atol=2e-5)
    mask = (torch.arange(8) >= torch.tensor([[0], [3]])).long()
    texts = [model.generate(IDS[:, :8], attention_mask=mask, max_new_tokens=12) for model in (original, converted)]
    assert torch.equal(*texts)


@pytest.mark.parametrize(
    ("fields", "dtype"),
    [
        ({}, torch.float32),
        ({"tie_word_embeddings": True, "num_key_value_heads": 1}, torch.bfloat16),
        ({"num_key_value_heads": None, "pad_token_id": 5}, torch.float16),
    ],
)
def test_the_converted_model_is_the_same_function(fields, dtype, tmp_path):
    original = save(new_llama(**fields).to(dtype), tmp_path / "llama", max_shard_size="40KB")
    outcome = run("convert", original, "--output", tmp_path / "new" / "ours", "--json")
    assert outcome.status == 0, outcome.err
    assert json.loads(outcome.out) == {"layers": [], "weights": load(original).num_parameters()}
    assert load(tmp_path / "new" / "ours", "auto").dtype == dtype
    assert_same_function(original, tmp_path / "new" / "ours")


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_parameters": None, "rope_scaling": None, "rope_theta": 7, "pretraining_tp": 2, "head_dim": None},
        {"rope_scaling": {"type": "default"}, "rope_theta": 7.0, "rope_interleaved": False, "sliding_window": None},
        {"tie_word_embeddings": True},  # although the checkpoint has a head of its own
    ],
)
def test_older_and_odd_configs_convert_exactly(llama, fields, tmp_path):
    convert_model(edited(llama, tmp_path / "llama", **fields), tmp_path / "ours")
    assert_same_function(tmp_path / "llama", tmp_path / "ours")


def test_tokenizer_chat_template_and_generation_config_come_along(llama, tmp_path):
    original = edited(llama, tmp_path / "llama", "generation_config.json", temperature=0.6)  # at odds with greedy
    convert_model(original, tmp_path / "ours")
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (original, tmp_path / "ours"))
    assert after.encode("a café") == before.encode("a café") == [0, *after.encode("a café", add_special_tokens=False)]
    assert after.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "[user] hi\n"
    assert GenerationConfig.from_pretrained(tmp_path / "ours") == GenerationConfig.from_pretrained(original)


def test_llamas_own_tokenizer_class_survives_the_change_of_model_type(tmp_path):
    new_llama().save_pretrained(tmp_path / "llama")
    vocab = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"])}
    LlamaTokenizer(vocab=vocab, merges=[("▁", "a")], add_bos_token=True).save_pretrained(tmp_path / "llama")
    convert_model(tmp_path / "llama", tmp_path / "ours")
    assert AutoTokenizer.from_pretrained(tmp_path / "ours").encode("ab b") == [1, 6, 5, 3, 5]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"model_type": "mistral", "architectures": ["MistralForCausalLM"]}, "MistralForCausalLM"),
        ({"model_type": "gpt2", "architectures": None}, "gpt2"),
        ({"model_type": "never_heard_of"}, "never_heard_of"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        *[
            ({field: {key: kind, "factor": 2.0}}, f"rotary scaling '{kind}'")
            for field, key in (("rope_parameters", "rope_type"), ("rope_scaling", "type"))
            for kind in ("linear", "dynamic", "yarn", "longrope", "llama3")
        ],
        ({"rope_scaling": {"factor": 2.0}}, "rotary setting 'factor'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"head_dim": 16}, "head_dim"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention", "full_attention"]}, "sliding_attention"),
        ({"is_causal": False}, "bidirectional"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_from_the_config_alone(llama, fields, name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((llama / "config.json").read_text()) | fields))
    assert_refused(run("convert", tmp_path, "--output", tmp_path / "ours"), name)
    assert not (tmp_path / "ours").exists()


@pytest.mark.parametrize(
    ("name", "weight"),
    [
        ("model.layers.1.mlp.up_proj.weight", None),
        ("lm_head.weight", None),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(32)),
        ("model.norm.weight", torch.ones(31)),
    ],
)
def test_weights_that_do_not_match_the_config_are_refused_by_name(llama, name, weight, tmp_path):
    file = edited(llama, tmp_path / "llama") / "model.safetensors"
    weights = load_file(llama / file.name) | {name: weight}
    save_file({key: value for key, value in weights.items() if value is not None}, file)
    assert_refused(run("convert", file.parent, "--output", tmp_path / "ours"), name)
    assert not (tmp_path / "ours").exists()


@pytest.mark.parametrize(
    ("files", "content", "cause"),
    [
        ("model.safetensors", None, "model.safetensors"),
        ("model.safetensors", "cut off", "cannot load the model"),
        ("config.json", None, "no config.json"),
        ("config.json", "{", "cannot load the model"),
        ("config.json", "[1]", "cannot load the model"),
        ("generation_config.json", "{", "generation_config.json"),
        ("tokenizer*", None, "tokenizer"),
    ],
)
def test_a_damaged_checkpoint_is_refused(llama, files, content, cause, tmp_path):
    for path in edited(llama, tmp_path / "llama").glob(files):
        path.unlink() if content is None else path.write_text(content)
    assert_refused(run("convert", tmp_path / "llama", "--output", tmp_path / "ours"), cause)


def test_no_model_is_overwritten_unasked(llama, corpus, tmp_path):
    other = tmp_path / "other"
    train(corpus, other, steps=1)
    (other / "notes.txt").write_text("mine")
    before = contents(other)
    assert_refused(run("convert", llama, "--output", other), "--overwrite")
    assert_refused(run("convert", other, "--output", other / ".", "--overwrite"), "would replace the original")
    assert_refused(run("convert", llama, "--output", other / "notes.txt" / "ours"), "not a writable folder")
    assert contents(other) == before

    assert run("convert", llama, "--output", other, "--overwrite").status == 0
    assert_same_function(llama, other)
    convert_model(llama, tmp_path / "fresh")
    assert {path.name for path in other.iterdir()} == {"notes.txt", *map(str, contents(tmp_path / "fresh"))}


def test_weights_finer_than_the_config_says_are_not_rounded(llama, tmp_path):
    convert_model(edited(llama, tmp_path / "llama", dtype="bfloat16"), tmp_path / "ours")
    assert_same_function(llama, tmp_path / "ours")


def test_an_unmerged_adapter_is_refused(llama, tmp_path):
    folder = edited(llama, tmp_path / "llama")
    (tmp_path / "llama" / "adapter_config.json").write_text("{}")
    assert_refused(run("convert", folder, "--output", tmp_path / "ours"), "PEFT adapter")


@pytest.mark.parametrize(
    "fields", [{"dtype": "nope"}, {"quantization_config": "gptq"}, {"num_attention_heads": 0, "head_dim": None}]
)
def test_a_malformed_config_gets_one_line(llama, fields, tmp_path):
    assert_refused(
        run("convert", edited(llama, tmp_path / "llama", **fields), "--output", tmp_path / "ours"), "malformed"
    )
