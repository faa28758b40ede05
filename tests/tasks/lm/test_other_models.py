"""Tokenizers and models that are not like our own: with a BOS token, in Python, composite, or with a vast context."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import ByT5Tokenizer, Gemma3Config, Gemma3ForConditionalGeneration, TokenizersBackend

from modeling_tattention import TAttentionForCausalLM
from modeling_tattention.tasks.lm import evaluate
from modeling_tattention.tasks.lm.generate import ModelReader
from tattention_runtime.data.text.windows import EvaluationWindows
from tattention_runtime.generation.continuation import Continuation
from tests.contract.models import build
from tests.support.command import run, train

BOS, EOS, A, B, C = 0, 1, 3, 4, 5
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.5, "pad_token_id": 0, "eos_token_id": 0}


@pytest.fixture
def with_bos(tmp_path):
    words = Tokenizer(models.WordLevel({"<s>": BOS, "</s>": EOS, "?": 2, "a": A, "b": B, "c": C}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    model = build({"vocab_size": 6, "max_position_embeddings": 8})
    model.generation_config.suppress_tokens = [BOS, EOS]
    for part in (model, TokenizersBackend(tokenizer_object=words, bos_token="<s>", eos_token="</s>")):
        part.save_pretrained(tmp_path / "model")
    return model, tmp_path / "model"


@pytest.fixture
def inputs(monkeypatch):
    forward, seen = TAttentionForCausalLM.forward, []

    def watched(self, input_ids=None, attention_mask=None, position_ids=None, **others):
        seen.extend(input_ids.tolist())
        return forward(self, input_ids, attention_mask, position_ids, **others)

    monkeypatch.setattr(TAttentionForCausalLM, "forward", watched)
    return seen


def test_each_text_is_scored_behind_bos_which_is_not_scored(with_bos, tmp_path):
    (tmp_path / "texts.jsonl").write_text('{"text": "a b c"}\n{"text": "b a"}')
    metrics = json.loads(run("evaluate", with_bos[1], "--data", tmp_path / "texts.jsonl", "--json").out)
    ids, labels = torch.tensor([[BOS, A, B, C], [BOS, B, A, EOS]]), torch.tensor([[-100, A, B, C], [-100, B, A, -100]])
    assert (metrics["tokens"], metrics["loss"]) == (5, pytest.approx(with_bos[0](ids, labels=labels).loss.item()))


def test_generation_keeps_bos_in_front_when_the_context_is_full(with_bos, inputs):
    outcome = run("generate", with_bos[1], "--prompt", "a b", "--max-new-tokens", 20)
    first, *restarts = [ids for ids in inputs if len(ids) > 1]
    assert first == [BOS, A, B]
    assert {ids[0] for ids in restarts} == {BOS}
    assert len(outcome.out.split()) == 22


@pytest.mark.parametrize("bos", ["null", "false"])
def test_training_shows_bos_unless_told_not_to_and_evaluate_follows_it(with_bos, tmp_path, inputs, bos):
    (tmp_path / "text.txt").write_text("a b c " * 40)
    data = "--eval", tmp_path / "text.txt", "--tokenizer", with_bos[1], "--json"
    (tmp_path / "train.txt").write_text("c b a " * 40)
    trained = train(
        tmp_path / "train.txt", tmp_path / "run", f"data.bos={bos}", *data, "--recipe", "lm-no-memory", steps=1
    )
    assert {BOS in ids[:2] for ids in inputs} == {bos == "null"}
    assert run("evaluate", tmp_path / "run", "--data", tmp_path / "text.txt", "--json").out == trained.out


def test_byt5s_tokenizer_streams_whole_characters():
    tokenizer = ByT5Tokenizer()
    text = Continuation(tokenizer, [], tokenizer.encode("é", add_special_tokens=False), 99, 99, ())
    assert list(filter(None, map(text.add, tokenizer.encode("a 茶茶茶茶 .")))) == list("a 茶茶茶茶 .")


def test_a_composite_config_with_byt5s_tokenizer(tmp_path):
    text = SIZES | {"vocab_size": 384, "max_position_embeddings": 12}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=text, vision_config=vision | {"image_size": 16}, mm_tokens_per_image=1)
    for part in (Gemma3ForConditionalGeneration(config), ByT5Tokenizer()):
        part.save_pretrained(tmp_path / "start")
    (data := tmp_path / "text.txt").write_text("a café " * 30, encoding="utf-8")
    options = "--model", tmp_path / "start", "--output", tmp_path / "run", "--max-steps", 1, "--json"
    (tmp_path / "train.txt").write_text("a tea " * 30)
    trained = run("train", "lm", "--train", tmp_path / "train.txt", "--eval", data, *options)
    assert json.loads(trained.out)["tokens"] == 240
    assert run("evaluate", tmp_path / "run", "--data", data, "--json").out == trained.out
    assert "sees only the last 12" in run("generate", tmp_path / "run", "--prompt", "a" * 13, "--max-new-tokens", 2).err


@pytest.mark.parametrize("kind", ["ours", "curves", "Gemma2", "Cohere", "Mamba", "headless"])
def test_a_long_window_is_scored_without_holding_its_logits(kind, monkeypatch):
    """Gemma 2 caps its logits, and Cohere scales them."""
    if kind in ("Gemma2", "Cohere", "Mamba"):
        config = getattr(transformers, f"{kind}Config")(**SIZES, vocab_size=20, final_logit_softcapping=1.0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    else:
        model = build({"vocab_size": 20} | ({"update": "time", "num_harmonics": 1} if kind == "curves" else {}))
    tokens = torch.cat([torch.zeros(1), torch.randint(1, 20, (23,)), torch.zeros(1)]).long()
    expected = F.cross_entropy(model(tokens[None, :-2]).logits[0], tokens[1:-1]).item()
    held = []
    model.get_output_embeddings().register_forward_hook(lambda *call: held.append(call[-1].shape[1]))
    if kind == "headless":
        monkeypatch.setattr(model, "get_output_embeddings", lambda: None)
    monkeypatch.setattr(evaluate, "LOGITS_PER_BATCH", 5 * 20)
    windows = EvaluationWindows(tokens.numpy(), length=100, separator=0)
    assert evaluate.score_windows(model, windows, 23)["loss"] == pytest.approx(expected, rel=1e-5)
    assert max(held) == (23 if kind == "headless" else 5)


def test_a_context_too_large_for_memory_is_taken_only_when_asked_for(with_bos, tmp_path, monkeypatch, inputs):
    (tmp_path / "text.txt").write_text("a b c " * 4)
    monkeypatch.setattr(evaluate, "STATES_PER_WINDOW", 4 * with_bos[0].config.hidden_size)
    command = "evaluate", with_bos[1], "--data", tmp_path / "text.txt", "--json"
    outcome = run(*command)
    assert (set(map(len, inputs)), json.loads(outcome.out)["tokens"]) == ({4}, 12)
    assert "windows of 4 tokens to save memory; --context-length 8" in outcome.err
    assert "memory" not in run(*command, "--context-length", 8).err
    assert len(inputs[-1]) == 8


@pytest.mark.parametrize(
    ("options", "length"), [({}, 1 << 17), ({"sliding_window": 512}, 8192), ({"attn_implementation": "eager"}, 8192)]
)
def test_a_model_that_holds_every_pair_of_tokens_gets_shorter_windows(options, length):
    config = transformers.MistralConfig(vocab_size=8, **SIZES, **{"sliding_window": None} | options)
    model = transformers.MistralForCausalLM(config)
    assert evaluate._default_length(model, 1 << 20) == length


@pytest.mark.parametrize("kind", ["Llama", "GPT2", "Mamba", "OpenAIGPT"])
def test_any_models_state_can_be_continued_in_several_ways(kind):
    """OpenAI GPT has no cache."""
    config = getattr(transformers, f"{kind}Config")(**SIZES, vocab_size=20)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    start = (reader := ModelReader(model)).read([3, 4, 5])
    for token in (6, 7):
        expected = model(torch.tensor([[3, 4, 5, token]])).logits[0, -1].detach()
        torch.testing.assert_close(torch.from_numpy(reader.advance(start, [token]).logits), expected, atol=1e-4, rtol=0)
