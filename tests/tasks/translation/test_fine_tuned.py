"""What a fine-tuned translation model keeps: its prefix, its languages and every weight."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, ByT5Tokenizer, Trainer, pipeline

from modeling_tattention.models.wiener.pipeline import apply_prefix
from tattention_runtime.errors import InputError
from tests.support.command import assert_refused, run
from tests.support.pairs import write_pairs

SIZES = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
LIKE_BART = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIZES.items()}
LIKE_T5 = {"num_layers": 1, "num_heads": 1, "d_kv": 8, "d_ff": 8}


def new_model(kind, **fields):
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1, "vocab_size": 384, "d_model": 8}
    fields = ids | (LIKE_T5 if "t5" in kind else LIKE_BART) | fields
    return AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(kind, **fields))


@pytest.fixture
def files(tmp_path):
    return write_pairs(tmp_path, [("a", "b"), ("c", "d")] * 2)


@pytest.fixture
def fine_tune(files, tmp_path, monkeypatch):
    """Trains the model in `start` into `tuned`, and returns the outcome and the Trainer."""
    trainers, train = [None], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda own, **options: trainers.append(own) or train(own, **options))
    monkeypatch.setattr("modeling_tattention.training.trainer.save_loss_plot", lambda _, path: path.touch())

    def fine_tune(*options):
        data = "--train", files[0], "--train-target", files[1], "--max-steps", 2, "--set", "training.warmup_steps=0"
        folders = "--model", tmp_path / "start", "--output", tmp_path / "tuned"
        return run("train", "translation", *folders, *data, *options), trainers[-1]

    return fine_tune


def save(folder, model, tokenizer=None):
    for part in (model, tokenizer or ByT5Tokenizer()):
        part.save_pretrained(folder)


def test_t5_is_refused_without_a_prefix_and_then_keeps_it(files, fine_tune, tmp_path, monkeypatch):
    start, tuned = tmp_path / "start", tmp_path / "tuned"
    save(start, new_model("t5"))
    assert_refused(run("translate", start, files[0]), "--prefix")
    assert_refused(run("evaluate", start, "--data", files[0], "--data-target", files[1]), "--prefix")
    assert_refused(fine_tune()[0], "--prefix")
    with pytest.raises(ValueError, match="prefix="):
        pipeline("text-translation", str(start), device="cpu")("a")

    trainer = fine_tune("data.prefix=go")[1]
    examples = [trainer.train_dataset[0], trainer.eval_dataset[0]]
    assert all(ByT5Tokenizer().decode(example["input_ids"]).startswith("go ") for example in examples)

    def echo(_, inputs=None, input_ids=None, **__):
        return torch.nn.functional.pad(input_ids if inputs is None else inputs, (1, 0))

    monkeypatch.setattr(transformers.T5ForConditionalGeneration, "generate", echo)
    for folder in (tuned, tuned / "checkpoint-2"):
        assert run("translate", folder, files[0]).out.startswith("go a\ngo c\n")
    assert run("translate", start, files[0], "--prefix", "do:").out.startswith("do: a\n")
    assert run("translate", tuned, files[0], "--prefix", "").out.startswith("a\n")
    translate = pipeline("text-translation", str(tuned), device="cpu")
    assert translate("a") + translate("a", prefix="do") == [{"translation_text": text} for text in ("go a", "do a")]


def test_a_t5_that_an_earlier_release_fine_tuned_needs_no_prefix():
    model = new_model("t5")
    model.generation_config.max_length = 257
    assert apply_prefix(model, ByT5Tokenizer(model_max_length=1024)) == ""


def test_a_marian_with_several_target_languages_needs_one():
    tokenizer = ByT5Tokenizer()
    tokenizer.supported_language_codes = [">>fra<<", ">>spa<<"]
    with pytest.raises(InputError, match=r"--prefix.*>>fra<<"):
        apply_prefix(new_model("marian"), tokenizer)


@pytest.mark.parametrize(
    ("kind", "name", "source", "target", "setting"),
    [
        ("m2m_100", "NllbTokenizer", "deu_Latn", "fra_Latn", "forced_bos_token_id"),
        ("mbart", "MBart50Tokenizer", "de_DE", "fr_XX", "forced_bos_token_id"),
        ("mbart", "MBartTokenizer", "de_DE", "fr_XX", "decoder_start_token_id"),
    ],
)
def test_a_multilingual_model_takes_two_language_codes(kind, name, source, target, setting, files, fine_tune, tmp_path):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *"▁abcd"]
    vocabulary = {token: i for i, token in enumerate(tokens)} if kind == "m2m_100" else [(t, 0.0) for t in tokens]
    save(tmp_path / "start", new_model(kind, pad_token_id=1, eos_token_id=2), getattr(transformers, name)(vocabulary))
    assert_refused(run("translate", tmp_path / "start", files[0]), "--prefix")
    assert_refused(run("translate", tmp_path / "start", files[0], "--prefix", "German French"), "codes of the source")
    outcome, trainer = fine_tune(f"data.prefix={source} {target}")
    assert outcome.status == 0, outcome.err
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    source_id, target_id = tokenizer.convert_tokens_to_ids([source, target])
    assert source_id in trainer.train_dataset[0]["input_ids"]
    assert target_id in trainer.train_dataset[0]["labels"]
    assert source_id in tokenizer.encode("a")
    assert getattr(transformers.GenerationConfig.from_pretrained(tmp_path / "tuned"), setting) == target_id


@pytest.mark.parametrize(
    ("kind", "fields"), [("marian", {}), ("pegasus", {}), ("t5", {"tie_word_embeddings": False})], ids=str
)
def test_it_stays_the_same_when_it_is_loaded_and_saved_again(kind, fields, fine_tune, tmp_path):
    save(tmp_path / "start", new_model(kind, **fields).half())
    trained = fine_tune("data.prefix=go")[1].model.state_dict()
    for folder in (tmp_path / "tuned", tmp_path / "tuned" / "checkpoint-2"):
        AutoModelForSeq2SeqLM.from_pretrained(folder).save_pretrained(tmp_path / "again")
        assert_close(AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "again").state_dict(), trained, rtol=0, atol=0)


def test_a_marian_whose_positions_were_trained_before_keeps_them(fine_tune, tmp_path):
    model, name = new_model("marian"), "model.encoder.embed_positions.weight"
    model._keys_to_ignore_on_save = set()
    model.get_parameter(name).data += 1
    save(tmp_path / "start", model)
    trained = fine_tune()[1].model.state_dict()
    assert_close(trained[name], model.get_parameter(name), rtol=0, atol=0.01)
    assert_close(AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "tuned").state_dict(), trained, rtol=0, atol=0)
