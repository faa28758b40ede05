import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from modeling_tattention import TAttentionForCausalLM
from modeling_tattention.tasks.lm.generate import load_writer
from tattention_runtime.generation import Continuation
from tests.support.command import assert_refused, run
from tests.support.llamas import new_tokenizer


@pytest.fixture
def folder(trained):
    return trained[0]


@pytest.mark.parametrize("context", [None, 5])
def test_perplexity_and_bits_per_byte_by_hand(folder, tmp_path, context):
    text = "a café sat on the 茶.\nthe cat sells <|endoftext|> by the cup."
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.eos_token_id, *tokenizer.encode(text, split_special_tokens=True)])
    length, nats = context or 16, 0.0
    for start in range(0, len(ids) - 1, length):
        window = ids[None, start : start + length + 1]
        nats += model(window, labels=window).loss.item() * (window.shape[1] - 1)

    options = ["--context-length", context] if context else []
    metrics = json.loads(run("evaluate", folder, "--data", tmp_path / "text.txt", "--json", *options).out)
    assert metrics["perplexity"] == pytest.approx(math.exp(nats / (len(ids) - 1)), rel=1e-4)
    assert metrics["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-4)


def test_generation_streams_whole_characters_far_beyond_the_context(folder, monkeypatch):
    forward, furthest, pieces = TAttentionForCausalLM.forward, [], []

    def watched(self, input_ids=None, position_ids=None, attention_mask=None, **inputs):
        furthest.append((int(position_ids.max()), len(pieces)))
        return forward(self, input_ids, attention_mask, position_ids, **inputs)

    monkeypatch.setattr(TAttentionForCausalLM, "forward", watched)
    load_writer(str(folder), "cpu", False, 120, temperature=0, top_k=0, top_p=1.0, seed=0)("a café", pieces.append)
    lines = "".join(["a café", *pieces]).splitlines()
    assert lines[0] == "a café sells 茶 by the cup."
    assert set(lines[:-1]) <= {"a café sells 茶 by the cup.", "the cat sat on the mat."}
    assert len(furthest) == 120
    assert max(position for position, _ in furthest) == 15
    assert furthest[10][1] > 5, "text must be written while the model is still generating"


def test_a_stray_byte_after_a_character_of_byte_tokens_is_replaced():
    tokenizer = new_tokenizer(starts_with_bos=False)
    text, stray = (
        Continuation(tokenizer, [], tokenizer.encode("a"), 99, 99, ()),
        tokenizer.convert_tokens_to_ids("<0xFF>"),
    )
    assert "".join(map(text.add, [*tokenizer.encode("é"), stray, *tokenizer.encode(". é!")])) == "é\ufffd. é!"


def test_a_seed_repeats_a_sample(folder):
    first, again, other = (run("generate", folder, "--temperature", 2, "--seed", seed).out for seed in (1, 1, 2))
    assert first == again != other


def test_a_prompt_longer_than_the_context_is_printed_whole_with_a_warning(folder):
    prompt = "the cat sat on the mat.\n" * 5 + "the cat"
    outcome = run("generate", folder, "--prompt", prompt, "--temperature", 0, "--max-new-tokens", 8)
    assert outcome.out.startswith(prompt + " sat")
    assert "sees only the last 16" in outcome.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--temperature", "-1"], "at least 0"), (["--top-p", "2"], "between 0 and 1"), (["--prompt", "\udcff"], "text")],
)
def test_bad_generation_options(folder, options, cause):
    assert_refused(run("generate", folder, *options), cause)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("config.json", lambda data: data.replace(b'"format_version": 2', b'"format_version": 9'), "format version 9"),
        ("config.json", lambda data: data[:40], "not a valid JSON"),
        ("config.json", lambda data: data.replace(b'"num_hidden_layers": 1', b'"num_hidden_layers": 2'), "do not fit"),
        ("config.json", None, "no config.json"),
        ("model.safetensors", lambda data: data[:-100], "cannot load the model"),
        ("model.safetensors", None, "model.safetensors"),
    ],
)
def test_a_damaged_model_gets_one_line(folder, corpus, tmp_path, name, damage, cause):
    path = shutil.copytree(folder, tmp_path / "model") / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert_refused(run("evaluate", path.parent, "--data", corpus), cause)
    assert_refused(run("generate", path.parent), cause)
