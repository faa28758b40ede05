"""What each mixer computes."""

import pytest
import torch
from scripts.studies.recall_task import associative_recall, recall_accuracy
from torch.testing import assert_close
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.models.mixers.t_attention import BASES
from tests.contract.models import SIZES, build, tokens
from tests.models.t_attention.reference import assert_mixer_matches_reference


@pytest.mark.parametrize(
    "settings",
    [{"basis": name} for name in BASES] + [{"temporal_kernel": 1}, {"projection_size": 24}, {"projection_size": 80}],
    ids=str,
)
def test_t_attention_follows_its_equations(settings):
    assert_mixer_matches_reference(settings, tolerance=1e-10)


@pytest.mark.parametrize("key_value_heads", [1, 2, 4])
def test_dot_product_gives_llamas_logits_with_llamas_weights(key_value_heads):
    sizes = SIZES | {"num_key_value_heads": key_value_heads, "intermediate_size": 40, "tie_word_embeddings": False}
    torch.manual_seed(0)
    llama = LlamaForCausalLM(LlamaConfig(**sizes, initializer_range=0.2)).eval()
    ours = build(sizes, mixers="dot_product")
    ours.load_state_dict({name.replace("self_attn", "mixer"): value for name, value in llama.state_dict().items()})
    ids, mask = tokens(2, 9), torch.tensor([[1] * 9, [0] * 3 + [1] * 6]).bool()
    assert_close(ours(ids, mask).logits[mask], llama(ids, mask).logits[mask])


def test_a_new_mixer_starts_as_the_design_says():
    torch.manual_seed(0)
    mixer = TAttentionForCausalLM(TAttentionConfig(vocab_size=8, num_hidden_layers=1)).model.layers[0].mixer
    kernel = 5 * mixer.kernel.weight.detach()  # [lag, role, channel]
    assert_close(kernel.mean(-1), torch.tensor([[1.0, 0, 1], [0, 1, 0], [0, 0, 0]]), atol=0.05, rtol=0)
    assert_close(kernel.std(-1), torch.full((3, 3), 0.2), atol=0.03, rtol=0)
    z = torch.randn(1, 2, 256)
    assert_close(mixer.projection([z, z, z], "qkv"), [z, z, 0.02 * z])


def test_the_input_cache_holds_half_the_bytes_and_two_integers_a_token():
    def bytes_per_token(**settings):
        layer = build(settings)(tokens(1, 10)).cache.layers[0]
        return (layer.keys.nbytes + layer.values.nbytes) / 10

    assert bytes_per_token(t_attention_cache="input") == bytes_per_token(mixers="dot_product") / 2 + 8


def test_a_cache_made_for_another_model_is_refused():
    with pytest.raises(ValueError, match="no room for the temporal kernel"):
        build({})(tokens(1, 3), cache=DynamicCache(config=LlamaConfig(**SIZES)))


@pytest.mark.parametrize(
    ("attends", "steps", "lowest", "highest"),
    [(True, 200, 0.99, 1.0), pytest.param(False, 600, 0.0, 0.06, marks=pytest.mark.slow)],
)
def test_a_stock_trainer_teaches_recall_only_with_attention(attends, steps, lowest, highest, tmp_path):
    set_seed(0)
    config = TAttentionConfig(vocab_size=64, hidden_size=64, num_hidden_layers=2, t_attention_attends=attends)
    options = {"learning_rate": 3e-3, "adam_beta2": 0.95, "warmup_steps": 0.05, "per_device_train_batch_size": 32}
    args = TrainingArguments(tmp_path, max_steps=steps, use_cpu=True, save_strategy="no", disable_tqdm=True, **options)
    trainer = Trainer(TAttentionForCausalLM(config), args, train_dataset=associative_recall(steps * 32))
    trainer.train()
    result = trainer.predict(associative_recall(400, seed=1))
    assert lowest <= recall_accuracy(result.predictions, result.label_ids) <= highest
