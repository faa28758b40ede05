import io
import itertools
import json
import pickle
import sys

import pytest
import sacrebleu
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    ByT5Tokenizer,
    T5GemmaConfig,
    T5GemmaForConditionalGeneration,
    pipeline,
)

from modeling_tattention import WienerConfig, WienerSeq2Seq
from modeling_tattention.configuration.recipe import load_preset
from modeling_tattention.tasks.translation.data import TranslationData
from tattention_runtime.data.sources import as_source
from tests.support.command import assert_refused, run, weights
from tests.support.jobs import script
from tests.support.pairs import PAIRS, SMALL, write_lines, write_pairs


def train(files, output, *arguments, steps=3):
    sides = ["--train", files[0], *(["--train-target", files[1]] if files[1:] else [])]
    return run("train", "translation", *sides, "--output", output, "--max-steps", steps, *SMALL, *arguments)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"), PAIRS)


@pytest.fixture(scope="module")
def translator(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("translator")
    options = "model.hidden_dropout=0", "model.max_position_embeddings=40", "training.learning_rate=1e-2", "--json"
    outcome = train(files, folder, *options, steps=400)
    assert outcome.status == 0, outcome.err
    assert json.loads(outcome.out)["bleu"] > 95, "on sentences that it has not seen"
    return folder


def test_each_line_gets_one_line_and_empty_lines_keep_their_place(translator, tmp_path, monkeypatch):
    lines = ["", PAIRS[0][0], "  ", "a red\u2028cat", PAIRS[1][0], ""]
    output = run("translate", translator, write_lines(tmp_path / "in.txt", lines)).out
    first, second, third, odd, fifth, sixth = output.split("\n")[:-1]
    assert [first, second, third, fifth, sixth] == ["", PAIRS[0][1], "", PAIRS[1][1], ""]
    assert odd
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join([*lines, ""]).encode())))
    assert run("translate", translator).out == output


def test_an_over_long_line_is_refused_by_number(translator, tmp_path):
    path = write_lines(tmp_path / "in.txt", [PAIRS[0][0], "a red cat " * 30])
    assert_refused(run("translate", translator, path), "line 2 has")
    with pytest.raises(ValueError, match="the model takes 40"):
        pipeline("text-translation", str(translator))("a red cat " * 30)


def test_a_line_of_megabytes_is_refused_without_being_tokenized(translator, tmp_path):
    path = write_lines(tmp_path / "in.txt", ["a red cat. " * 500_000])
    assert_refused(run("translate", translator, path), "line 1 has 5,499,999 characters")


def test_a_paragraph_is_translated_sentence_by_sentence(translator, tmp_path):
    sentences = [f"{source}." for source, _ in PAIRS[:6]]  # more than the model takes at once
    *alone, empty, together = run(
        "translate", translator, write_lines(tmp_path / "in.txt", [*sentences, "", " ".join(sentences)])
    ).out.splitlines()
    assert len(set(alone)) == 6
    assert (empty, together) == ("", " ".join(alone))
    assert_refused(run("translate", translator, tmp_path / "in.txt", "--whole-lines"), "line 8 has")
    translate, texts = pipeline("text-translation", str(translator), device="cpu"), [" ".join(sentences), sentences[0]]
    assert translate(texts, batch_size=4) == [{"translation_text": text} for text in (together, alone[0])]
    with pytest.raises(ValueError, match="the model takes 40"):
        translate(texts, whole_lines=True)


def test_both_sentences_come_through_every_door(translator, tmp_path):
    (first, one), (second, other) = PAIRS[:2]
    lines, both = [f"{first}; {second}", f"{first}\t{second}"], f"{one} {other}"
    source, target = write_pairs(tmp_path, [(line, both) for line in lines])
    assert run("translate", translator, source).out.splitlines() == [both] * 2
    scores = run("evaluate", translator, "--data", source, "--data-target", target, "--json")
    assert json.loads(scores.out)["bleu"] == pytest.approx(100)
    translate = pipeline("text-translation", str(translator), device="cpu")
    assert translate(f"{first}\n{second}") == [{"translation_text": f"{one}\n{other}"}]


def test_a_data_set_in_memory_is_parallel_text():
    rows = Dataset.from_list([{"translation": {"en": source, "fr": target}} for source, target in PAIRS])
    pairs = TranslationData(train=as_source(rows, "train"), source_column="en").read()
    assert sorted(pairs.train + pairs.validation) == sorted(PAIRS)
    assert pairs.validation == PAIRS[3::10], "held out from all over the data"


@pytest.mark.parametrize(("place", "held_out"), [("everywhere", PAIRS[21::30]), ("start", PAIRS[7:48:10])])
def test_a_streamed_file_is_sampled_all_over(files, monkeypatch, place, held_out):
    monkeypatch.setattr("modeling_tattention.tasks.translation.data.STREAM_SAMPLE", 48)
    data = TranslationData(train=str(files[0]), train_target=str(files[1]), streaming=True, sample_from=place)
    assert data.read().validation == held_out


def test_byt5s_tokenizer_and_a_composite_config(tmp_path):
    files, sizes = write_pairs(tmp_path, [("a", "b"), ("c", "d")] * 2), {"hidden_size": 8, "intermediate_size": 8}
    sizes |= {"vocab_size": 384, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    part = sizes | {"head_dim": 8, "max_position_embeddings": 12}
    for saved in (
        ByT5Tokenizer(),
        T5GemmaForConditionalGeneration(T5GemmaConfig(encoder=part, decoder=part, vocab_size=384)),
    ):
        saved.save_pretrained(tmp_path / "start")
    quick = "training.generation_num_beams=1", "--tokenizer", tmp_path / "start"
    assert train(files, tmp_path / "new", *quick, steps=1).status == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "new").encode("é") == [0xC3 + 3, 0xA9 + 3, 1]
    data = "--train", files[0], "--train-target", files[1], "--max-steps", 1, "--set", "data.prefix=a"
    outcome = run("train", "translation", *data, "--model", tmp_path / "start", "--output", tmp_path / "tuned")
    assert outcome.status == 0, outcome.err
    assert_refused(run("translate", tmp_path / "tuned", write_lines(tmp_path / "long", ["a" * 12])), "takes 12")


def test_a_stream_and_its_collator_can_be_sent_to_a_spawned_worker(files, tmp_path, monkeypatch):
    def first_batches(trainer, *_, **__):
        sent = pickle.loads(pickle.dumps((trainer.train_dataset, trainer.data_collator)))
        assert sent[1].model.device.type == "meta"
        for stream, collate in (sent, (trainer.train_dataset, trainer.data_collator)):
            batches.append(dict(collate(list(itertools.islice(stream, 16)))))
        raise KeyboardInterrupt

    batches = []
    monkeypatch.setattr("transformers.Trainer.train", first_batches)
    train(files, tmp_path, "data.streaming=true", "training.dataloader_num_workers=1")
    assert "decoder_input_ids" in batches[0]
    assert_close(*batches)


def test_a_translation_that_never_ends_is_reported(files, tmp_path):
    train(files, tmp_path, "training.learning_rate=0", steps=1)
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    model.generation_config.min_length = 1000
    model.save_pretrained(tmp_path)
    assert "ran on without an end" in run("translate", tmp_path, write_lines(tmp_path / "in.txt", ["a cat"])).err


def test_scores_are_sacrebleus(translator, tmp_path):
    references = [PAIRS[0][1], "un thé vert voit", PAIRS[2][1] + " ici"]
    source, target = write_pairs(tmp_path, zip([pair[0] for pair in PAIRS[:3]], references, strict=True))
    metrics = json.loads(run("evaluate", translator, "--data", source, "--data-target", target, "--json").out)
    translations = [pair[1] for pair in PAIRS[:3]]
    assert metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(translations, [references]).score)
    assert metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(translations, [references]).score)
    assert metrics["bleu_signature"].startswith("nrefs:1|case:mixed|eff:no|tok:13a")


def test_the_pipeline_and_the_stock_api(translator, tmp_path):
    translate, (first, second) = pipeline("text-translation", str(translator), device="cpu"), PAIRS[:2]
    assert translate(first[0]) == [{"translation_text": first[1]}]
    best, runner_up = translate(first[0], num_return_sequences=2)
    assert best["translation_text"] == first[1] != runner_up["translation_text"]
    translate.save_pretrained(tmp_path)
    assert pipeline("text-translation", str(tmp_path), trust_remote_code=False)([]) == []
    batch = translate([first[0], "", second[0]], batch_size=3)
    assert [result["translation_text"] for result in batch] == [first[1], "", second[1]]
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(translator), AutoTokenizer.from_pretrained(translator)
    output = model.generate(**tokenizer(first[0], return_tensors="pt"))
    assert model.generation_config.max_length == 41
    assert tokenizer.decode(output[0], skip_special_tokens=True) == first[1]


def test_unequal_files_are_refused_with_both_counts(files, tmp_path):
    outcome = train([files[0], write_lines(tmp_path / "short.fr", ["un chat"] * 7)], tmp_path / "out")
    assert_refused(outcome, "144")
    assert " 7" in outcome.err


def test_pairs_that_are_left_out_are_counted(tmp_path):
    files = write_pairs(tmp_path, [("a cat " * 50, "un chat"), ("a dog", ""), *PAIRS])
    said = train(files, tmp_path / "out", "data.max_length=30").err
    assert "left out 1 pair(s) of over 30 tokens" in said
    assert "left out 1 pair(s) with an empty side" in said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["model.similarity=cosine"], "unknown similarity"),
        (["model.wiener_penalty=cosine", "model.wiener_cosine_series=[1,2]"], "must not go below zero"),
        (["model.objective=both", "training.label_smoothing_factor=0.1"], "would replace the objective"),
        (["data.max_length=2"], "no training pair"),
        (["model.decoder_start_token_id=999"], "must be below vocab_size"),
        (["--source-column", "fr"], "swap the files"),
        (["--preset", "tiny"], "is for t_attention models"),
        (["--recipe", "demo"], "for the task 'lm'"),
    ],
)
def test_a_mistake_gets_one_line(files, tmp_path, options, cause):
    assert_refused(train(files, tmp_path / "out", *options), cause)


def test_a_model_of_the_other_kind_is_refused(translator, trained, files):
    assert_refused(run("generate", translator), "a translation model")
    assert_refused(run("translate", trained[0], files[0]), "a language model")
    assert_refused(run("evaluate", trained[0], "--data", files[0], "--num-beams", 2), "--num-beams does not apply")


@pytest.mark.parametrize(("streaming", "optimizer"), [("false", "shampoo"), ("true", "adamw_torch")])
def test_resuming_ends_with_the_weights_of_an_unbroken_run(files, tmp_path, ctrl_c_in_step, streaming, optimizer):
    options = f"data.streaming={streaming}", "model.objective=both", f"training.optim={optimizer}"
    train(files, tmp_path / "whole", *options, steps=14)
    state = torch.load(tmp_path / "whole" / "checkpoint-14" / "optimizer.pt")["state"]
    assert ("root" in state[0]) == (optimizer == "shampoo")
    ctrl_c_in_step(11)
    assert train(files, tmp_path / "broken", *options, steps=14).status == 130
    assert run("train", "translation", "--output", tmp_path / "broken", "--resume").status == 0
    assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_the_wmt_recipe_streams_a_translation_column(tmp_path):
    table = write_lines(
        tmp_path / "pairs.jsonl", (json.dumps({"translation": {"fr": fr, "en": en}}) for en, fr in PAIRS)
    )
    outcome = train([table], tmp_path / "out", "model.intermediate_size=32", "--recipe", "wmt14-en-fr", steps=1)
    assert "a stream of pairs" in outcome.err
    assert AutoConfig.from_pretrained(tmp_path / "out").intermediate_size == 32
    with torch.device("meta"):
        assert round(WienerSeq2Seq(WienerConfig(**load_preset("wiener-base", "wiener"))).num_parameters() / 1e6) == 65


def test_fine_tuning_and_a_language_models_tokenizer(files, translator, trained, tmp_path):
    options = "--train", files[0], "--train-target", files[1], "--max-steps", 2, "--json"
    tuned = run("train", "translation", *options, "--model", translator, "--output", tmp_path / "tuned")
    assert json.loads(tuned.out)["bleu"] > 95
    start, end = weights(translator), weights(tmp_path / "tuned")
    assert 0 < max((end[name] - start[name]).abs().max() for name in start) < 2e-3
    train(files, tmp_path / "new", "--tokenizer", trained[0])
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (trained[0], tmp_path / "new"))
    assert after.encode("a cat") == [*before.encode("a cat"), before.eos_token_id]
    run(
        "train",
        "translation",
        *options,
        "--model",
        translator,
        "--tokenizer",
        trained[0],
        "--output",
        tmp_path / "other",
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "other").encode("a cat") == after.encode("a cat")


def test_the_finetuning_script_learns_a_new_word(translator, tmp_path):
    files = write_pairs(tmp_path, [(source, target.replace("voit", "vert")) for source, target in PAIRS])
    options = [translator, *files, tmp_path / "out", "--max-steps", "60", "--learning-rate", "3e-3"]
    said = script("finetune_translation.py", *options)
    *_, before, _, after, _ = said.split()
    assert float(before) < 50 < 90 < float(after)
