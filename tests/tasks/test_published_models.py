"""Models as others publish them, in the commands and the scripts: with settings, limits and configs unlike ours."""

import json
import os
import runpy
import stat

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from torch.testing import assert_close
from transformers import AutoTokenizer, ByT5Tokenizer, GenerationConfig, LlamaTokenizer, MarianMTModel

from modeling_tattention.data.pair_batches import encode_pairs
from modeling_tattention.tasks.pictures import _names
from tattention_runtime.data.parallel.pairs import Pair
from tests.support import llamas
from tests.support.command import assert_refused, run, train
from tests.support.jobs import ROOT
from tests.support.pairs import write_lines

POSITIONS = 12


def saved(folder, model, tokenizer, **generation):
    """With settings that transformers would load, but not save."""
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | generation | {"_from_model_config": False}))
    return folder


def marian(folder, **generation):
    """It never ends a translation of its own accord."""
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    fields = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    fields |= {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1, "forced_eos_token_id": 1}
    fields |= {"vocab_size": 384, "max_position_embeddings": POSITIONS, "d_model": 8}
    model = MarianMTModel(transformers.MarianConfig(**fields))
    model.final_logits_bias[0, ord("x") + 3] = 30
    return saved(folder, model, ByT5Tokenizer(), **generation)


def gemma(folder, **generation):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = sizes | {"num_key_value_heads": 1, "head_dim": 8, "vocab_size": 257, "max_position_embeddings": POSITIONS}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 16}, mm_tokens_per_image=1
    )
    return saved(folder, transformers.Gemma3ForConditionalGeneration(config), llamas.new_tokenizer(), **generation)


def script(task, *arguments, monkeypatch):
    monkeypatch.setattr("sys.argv", ["script", *map(str, arguments), "--max-steps", "2"])
    names = runpy.run_path(str(ROOT / "scripts" / f"finetune_{task}.py"))
    modes = {stat.S_IMODE(path.stat().st_mode) for path in arguments[-1].iterdir()}
    assert len(modes) == 1 or os.name == "nt"
    return names


@pytest.fixture
def lines(tmp_path):
    return write_lines(tmp_path / "lines.txt", ["a cat", "a dog", "a bird"])


def test_a_translation_that_the_decoders_last_position_cuts_off_is_refused(lines, tmp_path):
    model = marian(tmp_path / "start", max_new_tokens=99)
    assert_refused(run("translate", model, lines), f"line 1 does not end within the model's {POSITIONS} positions")

    data = "--train", lines, "--train-target", lines, "--max-steps", 1, "--set", "training.save_strategy=no"
    assert (
        run("train", "translation", "--model", marian(tmp_path / "b"), *data, "--output", tmp_path / "run").status == 0
    )
    code = ModelCard.load(tmp_path / "run" / "README.md").text.split("```")[1].removeprefix("python\n")
    exec(code, names := {"NAME": str(tmp_path / "run")})
    assert code.startswith("import modeling_tattention")
    with pytest.raises(ValueError, match="does not end within"):
        names["run"]("a cat", num_beams=1)


def test_a_search_that_cannot_run_is_refused_before_training(lines, tmp_path):
    model = marian(tmp_path / "start", num_beams=4, num_beam_groups=2, diversity_penalty=1.0)
    data = "--train", lines, "--train-target", write_lines(tmp_path / "b.txt", "abc"), "--output", tmp_path / "run"
    assert_refused(run("train", "translation", "--model", model, *data), "generation settings: Group Beam Search")
    assert not (tmp_path / "run").exists()


def test_generate_gives_one_text_whatever_the_settings_and_ends_at_a_stop_string(tmp_path):
    greedy, llama = ("--prompt", "a", "--temperature", 0, "--max-new-tokens", 40), llamas.new_llama()
    llama.generation_config = GenerationConfig(suppress_tokens=[token for token in range(257) if token != ord("b") + 1])
    odd = {"num_beams": 2, "num_return_sequences": 2, "return_dict_in_generate": True}
    assert run("generate", saved(tmp_path, llama, llamas.new_tokenizer(), **odd), *greedy).out == "a" + "b" * 40 + "\n"
    assert run("generate", saved(tmp_path, llama, llamas.new_tokenizer(), stop_strings="bbb"), *greedy).out == "abbb\n"


def test_a_marian_from_the_translation_script_can_be_loaded_and_saved_again(lines, tmp_path, monkeypatch):
    start = marian(tmp_path / "start", temperature=0.5, pad_token_id=5)
    model = script("translation", start, lines, lines, tmp_path / "out", monkeypatch=monkeypatch)["model"]
    MarianMTModel.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "again")
    assert_close(MarianMTModel.from_pretrained(tmp_path / "again").state_dict(), model.state_dict(), rtol=0, atol=0)
    assert GenerationConfig.from_pretrained(tmp_path / "out").temperature == 0.5


def test_the_language_script_opens_each_window_of_a_composite_model_with_bos(tmp_path, monkeypatch):
    start, text = gemma(tmp_path / "start", temperature=0.5), write_lines(tmp_path / "text.txt", ["abcdefghij"] * 3)
    names = script("lm", start, text, tmp_path / "out", monkeypatch=monkeypatch)
    windows = [example["input_ids"].tolist() for example in names["held_out"] + names["train"]]
    assert windows == [llamas.new_tokenizer().encode("abcdefghij\n")] * 3
    assert windows[0][0] == 0


def test_a_classifier_with_a_composite_config_classifies(tmp_path):
    data = write_lines(tmp_path / "texts.csv", ["text,label", "a cat,yes", "a dog,no"])
    options = "--train", data, "--output", tmp_path / "run", "--max-steps", 1, "--json"
    scores = json.loads(run("train", "classifier", "--model", gemma(tmp_path / "start"), *options).out)
    assert json.loads(run("evaluate", tmp_path / "run", "--data", data, "--json").out)["loss"] == scores["loss"]


def test_without_bos_the_saved_tokenizer_adds_none(corpus, tmp_path):
    """So that a checkpoint, an upload and a pipeline, which have no recipe, read as the model was trained."""
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *"▁thecasom"])}
    LlamaTokenizer(vocabulary, [], add_bos_token=True).save_pretrained(tmp_path / "words")
    assert AutoTokenizer.from_pretrained(tmp_path / "words").encode("a") == [1, 3, 8]
    assert train(corpus, tmp_path / "run", "data.bos=false", "--tokenizer", tmp_path / "words", steps=1).status == 0
    for folder in (tmp_path / "run", tmp_path / "run" / "checkpoint-1"):
        assert AutoTokenizer.from_pretrained(folder).encode("a") == [3, 8]


@pytest.mark.parametrize("tokenizer", [ByT5Tokenizer(), llamas.new_tokenizer()], ids=["ByT5", "char"])
def test_a_character_of_several_tokens_labels_the_last_of_them(tokenizer):
    ids = torch.tensor([tokenizer.encode("a茶é", add_special_tokens=False)])
    assert _names(tokenizer, ids) == ["a", "…", "…", "茶", "…", "é"]


def test_a_model_without_attention_has_none_to_draw(tmp_path):
    config = transformers.MambaConfig(vocab_size=384, hidden_size=8, num_hidden_layers=1, state_size=2)
    model = saved(tmp_path, transformers.MambaForCausalLM(config), ByT5Tokenizer())
    assert_refused(run("plot", "attention", model, "--text", "a", "--output", tmp_path / "a.png"), "no layer with")


def test_a_vast_pair_is_left_out_without_being_tokenized(caplog):
    def tokenizer(sources, text_target, **_):
        assert sources == ["a", "long"]
        return {"input_ids": [[1], [1] * 4], "labels": [[2], [2]]}

    pairs = [Pair("a", "b"), Pair("a", "b" * 10**6), Pair("long", "b")]
    assert encode_pairs("pairs", pairs, tokenizer, 3) == [{"input_ids": [1], "labels": [2]}]
    assert "left out 2 pair(s) of over 3 tokens" in caplog.text
