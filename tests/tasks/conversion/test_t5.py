"""A T5 becomes a WienerSeq2Seq: the same function near the limit, and a translator that keeps its prefix."""

import json
import shutil
from functools import wraps
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from torch.testing import assert_close
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, Trainer, pipeline
from transformers.models.t5.modeling_t5 import T5Attention

from modeling_tattention import convert_model, lora_config
from modeling_tattention.models.wiener.carrier import CarrierScores
from modeling_tattention.models.wiener.modeling import WienerEncoder
from modeling_tattention.models.wiener.relative_bias import bucket_table
from modeling_tattention.tasks.conversion import gains
from tattention_runtime import ExportedModel
from tattention_runtime.errors import InputError
from tests.support import llamas
from tests.support.command import assert_refused, contents, run
from tests.support.exports import export
from tests.support.jobs import python
from tests.support.pairs import write_lines, write_pairs
from tests.support.t5s import KINDS, PREFIX, new_t5, new_tokenizer, save_t5

SOURCE, TARGET = torch.randint(3, 78, (2, 2, 30), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(30) < torch.tensor([[30], [17]])).long()
load = AutoModelForSeq2SeqLM.from_pretrained


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return save_t5(new_t5(), tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="module")
def converted(t5, tmp_path_factory):
    outcome = run("convert", t5, "--output", folder := tmp_path_factory.mktemp("ours"), "--prefix", PREFIX, "--json")
    assert outcome.status == 0, outcome.err
    assert json.loads(outcome.out)["wiener_layers"] == 5
    return folder


@pytest.fixture
def sources_read(monkeypatch):
    """The texts that reach the encoder, without their padding."""
    texts, encode = [], WienerEncoder.forward

    @wraps(encode)
    def record(encoder, input_ids, attention_mask=None, *others, **options):
        rows = zip(input_ids, input_ids != 0 if attention_mask is None else attention_mask.bool(), strict=True)
        texts.extend(new_tokenizer().decode(row[is_real], skip_special_tokens=True) for row, is_real in rows)
        return encode(encoder, input_ids, attention_mask, *others, **options)

    monkeypatch.setattr(WienerEncoder, "forward", record)
    return texts


@pytest.mark.parametrize("kind", KINDS)
def test_in_float64_and_near_the_limit_it_gives_t5s_logits_and_gradients(kind, tmp_path, monkeypatch):
    convert_model(save_t5(new_t5(kind), tmp_path / "t5"), tmp_path / "ours")
    # T5's own norm rounds to fp32, whatever its dtype.
    exact_norm = lambda own, x: torch.rms_norm(x, x.shape[-1:], own.weight, own.variance_epsilon)  # noqa: E731
    original, ours = load(tmp_path / "t5", dtype=torch.float64), load(tmp_path / "ours", dtype=torch.float64)
    monkeypatch.setattr(type(original.encoder.final_layer_norm), "forward", exact_norm)
    assert {type(layer.scores) for layer in gains.carriers(ours)} == {CarrierScores}

    def results(model):
        logits = model(SOURCE, MASK, TARGET).logits
        return logits, torch.autograd.grad(logits.square().mean(), model.get_input_embeddings().weight)

    assert (results(ours)[0] - results(original)[0]).abs().max() > 1e-3  # as converted, it is not at the limit
    ours.config.wiener_carrier = [1, 1e-12]
    assert_close(results(ours), results(original), atol=1e-9, rtol=0)
    search = {"attention_mask": MASK, "num_beams": 3, "max_length": 9}
    assert torch.equal(ours.generate(SOURCE, **search), original.generate(SOURCE, use_cache=False, **search))


@pytest.mark.parametrize(("count", "reach"), [(32, 128), (64, 256), (6, 5), (33, 100)])
@pytest.mark.parametrize("causal", [False, True])
def test_the_buckets_are_t5s(count, reach, causal):
    offsets = torch.arange(-2 * reach, 2 * reach)
    expected = T5Attention._relative_position_bucket(offsets, not causal, count, reach)
    assert torch.equal(bucket_table(count, reach, causal)[offsets.clamp(-reach, reach) + reach], expected)


def test_how_t5_shares_the_size_between_q_and_k_does_not_matter(converted, tmp_path):
    lopsided = new_t5()
    for name, weight in lopsided.named_parameters():
        weight.data *= {"q": 1 / 16, "k": 16}.get(name.split(".")[-2], 1)
    convert_model(save_t5(lopsided, tmp_path / "t5"), tmp_path / "ours", prefix=PREFIX)
    assert_close(*(load(folder)(SOURCE, MASK, TARGET).logits for folder in (tmp_path / "ours", converted)))


def test_a_model_that_the_usual_gains_would_harm_gets_a_smaller_one(t5, tmp_path, monkeypatch):
    monkeypatch.setattr(gains, "MOST_DIVERGENCE", 1e-6)
    report = convert_model(t5, tmp_path)
    assert report["divergence"] <= 1e-6
    assert load(tmp_path).config.wiener_carrier[1] == report["key_gain"] < gains.GAINS[1]


def test_the_prefix_comes_once_before_each_source_whoever_asks(converted, sources_read, tmp_path):
    files, model, tokenizer = write_pairs(tmp_path, [("a cat", "a dog")]), load(converted), new_tokenizer()
    assert run("translate", converted, files[0], "--whole-lines").status == 0
    assert run("evaluate", converted, "--data", files[0], "--data-target", files[1], "--whole-lines").status == 0
    translate = pipeline("text-translation", str(converted), device="cpu")
    translate("a cat", max_new_tokens=1, whole_lines=True)
    translate(f"{PREFIX}a cat", max_new_tokens=1, whole_lines=True)
    translate(f"{PREFIX.upper().strip()}a cat", max_new_tokens=1, whole_lines=True)
    adapted = peft.get_peft_model(load(converted), lora_config(model))
    for side, generator in (("left", model), ("right", adapted)):
        batch = tokenizer(["a cat", f"{PREFIX}a cat"], padding=True, padding_side=side, return_tensors="pt")
        found = generator.generate(**batch, max_new_tokens=4)
        assert torch.equal(found[0], found[1])
    model.generate(batch["input_ids"], max_new_tokens=1)
    assert sources_read == [f"{PREFIX}a cat"] * 11

    sources_read.clear()
    assert run("translate", converted, files[0], "--whole-lines", "--prefix", "in red:").status == 0
    translate("a cat", prefix="", max_new_tokens=1, whole_lines=True)
    model.generate(batch["input_ids"][:1], max_new_tokens=1, add_prefix=False)
    model.config.prefix = "another"
    model.generate(batch["input_ids"][:1], max_new_tokens=1)
    assert sources_read == ["in red: a cat", *["a cat"] * 3]


def test_training_on_sources_without_the_prefix_is_warned_of(converted, monkeypatch):
    monkeypatch.setattr("modeling_tattention.models.wiener.modeling.logger.warning", (warnings := []).append)
    for text in (f"{PREFIX}a cat", "a cat"):
        model, batch = load(converted).train(), new_tokenizer()(text, text_target="a", return_tensors="pt")
        assert model(**batch).loss == model(**batch).loss
        assert len(warnings) == (text == "a cat")


def test_without_a_prefix_it_must_be_told_its_task_unless_the_original_has_one(t5, tmp_path):
    text = write_lines(tmp_path / "in.en", ["a cat"])
    assert "--prefix" in run("convert", t5, "--output", tmp_path / "bare").err
    assert_refused(run("translate", tmp_path / "bare", text), "--prefix")
    convert_model(llamas.edited(t5, tmp_path / "tuned", prefix="in red: "), tmp_path / "ours")
    assert load(tmp_path / "ours").config.prefix == "in red: "


def test_fine_tuning_reads_the_prefix_and_keeps_a_new_one(converted, sources_read, tmp_path, monkeypatch):
    trainers, train = [], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda own, **options: trainers.append(own) or train(own, **options))
    source, target = write_pairs(tmp_path, [("a cat", "the red dog and a cat in the dog"), ("a dog", "a cat")] * 2)
    data = "--train", source, "--train-target", target, "--max-steps", 2, "--set", "training.save_strategy=no"
    for start, output, flags in ((converted, "one", ()), (tmp_path / "one", "two", ("--prefix", "in red:"))):
        outcome = run("train", "translation", "--model", start, "--output", tmp_path / output, *data, *flags)
        assert outcome.status == 0, outcome.err
    first = [new_tokenizer().decode(trainer.train_dataset[0]["input_ids"])[:7] for trainer in trainers]
    assert first == [PREFIX[:7], "in red:"]
    assert (trainers[0].args.label_smoothing_factor, trainers[0].args.metric_for_best_model) == (0, "loss")
    before, tuned = load(converted).state_dict(), load(tmp_path / "two")
    assert all(not torch.equal(before[name], weight) for name, weight in tuned.named_parameters())
    tuned.generate(**new_tokenizer()("a cat", return_tensors="pt"), max_new_tokens=1)
    assert sources_read[-1] == "in red: a cat"
    assert f"knowledge of {tuned.config.converted_from}" in ModelCard.load(tmp_path / "two" / "README.md").text


def test_fine_tuning_names_the_characters_that_the_model_cannot_write(converted, tmp_path):
    def fine_tune(*targets):
        source, target = write_pairs(tmp_path, [(f"a cat {index}", text) for index, text in enumerate(targets)])
        data = "--train", source, "--train-target", target, "--max-steps", 1, "--set", "training.save_strategy=no"
        return run("train", "translation", "--model", converted, "--output", tmp_path / "tuned", *data)

    assert_refused(fine_tune("茶 茶", "茶", "a 猫"), "such as 茶")
    outcome = fine_tune(*["Muñoz and the red cat in the Sierra Nevada"] * 3)
    assert outcome.status == 0
    assert "such as ñ" in outcome.err


def test_the_folder_is_complete_and_says_whose_knowledge_it_is(t5, converted):
    model, card = load(converted), ModelCard.load(converted / "README.md")
    assert (model.config.format_version, model.generation_config.num_beams) == (2, 4)
    assert AutoTokenizer.from_pretrained(converted).model_max_length == model.generation_config.max_length == 512
    assert "knowledge is the original's" in card.text
    assert not any(str(t5.parent).encode() in content for content in contents(converted).values())
    assert_refused(run("convert", t5, "--output", converted), "--overwrite")


def test_an_overflow_of_float16_is_named(converted):
    model = load(converted, dtype=torch.float16)
    assert model(SOURCE, MASK, TARGET).logits.isfinite().all()
    model.model.encoder.layers[0].mlp.down_proj.weight.data *= 5e4
    with pytest.raises(ValueError, match="overflow float16"):
        model(SOURCE, MASK, TARGET)
    with pytest.raises(ValueError, match="overflow float16"), torch.autocast("cpu", torch.float16):
        model.float()(SOURCE, MASK, TARGET)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"model_type": "umt5", "architectures": ["UMT5ForConditionalGeneration"]}, "UMT5ForConditionalGeneration"),
        ({"model_type": "longt5", "architectures": None}, "longt5"),
        ({"architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
        ({"feed_forward_proj": "gelu"}, "feed_forward_proj='gelu'"),
        ({"dense_act_fn": "tanh"}, "dense_act_fn"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"auto_map": {"AutoModelForSeq2SeqLM": "own.Model"}}, "auto_map"),
        ({"num_decoder_layers": 3}, "lacks the weight decoder.block.2"),
        ({"d_kv": "wide"}, "d_kv"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(t5, fields, name, tmp_path):
    assert_refused(run("convert", llamas.edited(t5, tmp_path / "t5", **fields), "--output", tmp_path / "ours"), name)
    assert not (tmp_path / "ours").exists()


def test_each_architecture_refuses_the_others_flags(t5, tmp_path):
    for flags in (("--layers", 0), ("--mixer", "wiener"), ("--resume",), ("--set", "model.mlp=relu")):
        assert_refused(run("convert", t5, "--output", tmp_path / "ours", *flags), "converted whole")
    llamas.new_llama().config.save_pretrained(tmp_path / "llama")
    assert_refused(run("convert", tmp_path / "llama", "--output", tmp_path / "ours", "--prefix", "a"), "is for a T5")


@pytest.mark.slow
def test_its_export_translates_as_it_does(tmp_path):
    source, output, lines = tmp_path / "ours", tmp_path / "exported", ["a red cat", "", "the ñ in " * 9]
    convert_model(save_t5(new_t5("flan", num_decoder_layers=1), tmp_path / "t5"), source)
    assert export(source, output)["logit_error"] < 1e-4
    expected = run("translate", source, write_lines(tmp_path / "in.en", lines), "--prefix", PREFIX, "--whole-lines")
    assert ExportedModel(output).translate(lines, whole_lines=True, prefix=PREFIX) == expected.out.splitlines()
    with pytest.raises(InputError, match="prefix="):
        ExportedModel(output).translate(lines)


@pytest.mark.slow
def test_the_real_t5_small_converts_exports_and_translates(tmp_path):
    """It needs the Hub, which the other tests are kept from. It has only a spiece.model here, as mT5 has there."""
    name, files = "google-t5/t5-small", ["config.json", "model.safetensors", "spiece.model"]
    fetch = f"""
from huggingface_hub import snapshot_download
try:
    print(snapshot_download({name!r}, allow_patterns={files!r}))
except Exception:
    print()
"""
    if not (cached := python("-c", fetch, HF_HUB_OFFLINE="0").strip()):
        pytest.skip(f"needs {name} from the Hub")
    (original := tmp_path / "t5").mkdir()
    for file in files:
        shutil.copy(Path(cached, file), original)
    report = convert_model(original, tmp_path / "ours", prefix="translate English to French: ")
    assert (report["wiener_layers"], report["key_gain"]) == (18, gains.GAINS[1])
    text, expected = "Mr Muñoz lives in a small house.", "M. Muñoz vit dans une petite maison."
    for dtype in (torch.float32, torch.bfloat16):
        translate = pipeline("text-translation", str(tmp_path / "ours"), device="cpu", dtype=dtype)
        assert translate(text) == [{"translation_text": expected}]
    export(tmp_path / "ours", tmp_path / "int8", "--int8")
    assert ExportedModel(tmp_path / "int8").translate([text]) == [expected]
