import gzip
import itertools
import json
import os
import random
import shutil
import signal
import time
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, Trainer, pipeline

from tests.support.command import TINY, assert_refused, contents, run, train, weights
from tests.support.forks import running
from tests.support.jobs import script

ONLY_AT_THE_END = "training.eval_strategy=no", "training.save_steps=9999"


def test_training_learns_and_reports(trained):
    folder, outcome = trained
    metrics = json.loads(outcome.out)
    assert metrics["bits_per_byte"] < 0.3
    assert metrics == json.loads((folder / "metrics.json").read_text())
    assert "step 150: validation loss" in outcome.err
    assert "150/150" in outcome.err
    assert "running eagerly: on a CPU" in outcome.err
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert not [*folder.glob("*.bin"), *folder.glob("*.pt")], "the model itself holds no pickle"


def test_the_output_works_with_the_stock_api(trained):
    folder, _ = trained
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert model.config.use_cache
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id
    generate = pipeline("text-generation", model=str(folder), device="cpu")
    tokenizer.padding_side = generate.tokenizer.padding_side = "left"
    first, second = generate(["the cat sat", "a café"], batch_size=2, max_new_tokens=10, do_sample=False)
    assert first[0]["generated_text"].startswith("the cat sat on the")
    assert second[0]["generated_text"].startswith("a café sells")


@pytest.mark.parametrize(("choice", "name"), [("library", "standard library"), ("reference", "language reference")])
def test_the_default_corpus_needs_no_download(tmp_path, monkeypatch, choice, name):
    (tmp_path / "one.py").write_bytes("# coding: latin-1\ncafé = 1\n".encode("latin-1") * 50)
    monkeypatch.setattr("tattention_runtime.data.text.default_corpus.sysconfig", Mock(get_path=lambda _: tmp_path))
    options = "--output", tmp_path / "out", "--max-steps", 1, *TINY, f"data.default_corpus={choice}"
    outcome = run("train", "lm", "--recipe", "demo", *options)
    assert outcome.status == 0
    assert f"Python's {name}" in outcome.err
    assert f"Python's {name}" in (tmp_path / "out" / "README.md").read_text()


def test_tables_an_eval_file_and_a_character_tokenizer(corpus, tmp_path):
    lines = corpus.read_text(encoding="utf-8").splitlines()
    rows = "\n".join(json.dumps({"title": "x", "line": line}) for line in lines)
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(rows.encode()))
    (tmp_path / "eval.txt").write_text("the café", encoding="utf-8")
    options = "--eval", tmp_path / "eval.txt", "--column", "line", "--tokenizer", "char", "--json"
    metrics = json.loads(train(tmp_path / "rows.jsonl.gz", tmp_path / "out", *options).out)
    assert (metrics["tokens"], metrics["bytes"]) == (8, 9)


def test_an_existing_tokenizer_is_kept(corpus, trained, tmp_path):
    assert train(corpus, tmp_path, "--tokenizer", trained[0]).status == 0
    assert AutoTokenizer.from_pretrained(tmp_path).get_vocab() == AutoTokenizer.from_pretrained(trained[0]).get_vocab()


def test_flags_override_a_recipe_and_epochs_replace_the_default_steps(corpus, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("model: {basis: haar, num_basis: 5}\ntraining: {num_train_epochs: 1, eval_strategy: no}")
    options = "--recipe", recipe, *TINY, "model.basis=fourier", "model.mixers=[t_attention,dot_product]"
    assert run("train", "lm", "--train", corpus, "--output", tmp_path, *options).status == 0
    config = AutoConfig.from_pretrained(tmp_path)
    assert (config.basis, config.num_basis, config.mixers) == ("fourier", 5, ["t_attention", "dot_product"])
    assert max(json.loads(path.read_text())["epoch"] for path in tmp_path.glob("*/trainer_state.json")) == 1


def test_the_default_run_is_six_passes_over_a_small_text(corpus, tmp_path):
    outcome = run("train", "lm", "--train", corpus, "--output", tmp_path, *TINY, *ONLY_AT_THE_END)
    state = max((json.loads(path.read_text()) for path in tmp_path.glob("*/*state.json")), key=lambda s: s["epoch"])
    assert (outcome.status, state["epoch"]) == (0, 6)


def test_the_saved_recipe_repeats_the_run(corpus, tmp_path):
    train(corpus, tmp_path / "first")
    run("train", "lm", "--recipe", tmp_path / "first" / "training_recipe.yaml", "--output", tmp_path / "second")
    assert_close(weights(tmp_path / "second"), weights(tmp_path / "first"), atol=0, rtol=0)


def test_fine_tuning_starts_from_the_model_and_may_replace_it(corpus, trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "model")
    options = "--model", folder, "--output", folder, "--overwrite", "--max-steps", 3, "--json"
    assert json.loads(run("train", "lm", "--train", corpus, *options).out)["bits_per_byte"] < 0.3
    change = (weights(folder)["model.norm.weight"] - weights(trained[0])["model.norm.weight"]).abs().max()
    assert 0 < change < 2e-3


def test_other_architectures_can_be_fine_tuned(corpus, trained, tmp_path):
    config = GPT2Config(vocab_size=262, n_embd=8, n_layer=1, n_head=1, n_positions=8, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    options = "--model", tmp_path / "gpt2", "--tokenizer", trained[0], "--output", tmp_path / "out", "--max-steps", 2
    assert run("train", "lm", "--train", corpus, *options).status == 0
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path / "out")) is GPT2LMHeadModel


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["model.hidden_size=31"], "hidden_size (31) must be a multiple of num_attention_heads (2)"),
        (["--max-time", "10"], "must be a time with its unit"),
        (["training.max_time=-1"], "training.max_time must be positive"),
        (["training.eval_strategy=no", "--patience", "2"], "training.patience counts validations"),
        (["model.basis=taylor"], "unknown basis 'taylor'"),
        (["model.num_bases=2"], "unknown option model.num_bases; did you mean 'num_basis'?"),
        (["model.num_basis=many"], "model.num_basis must be of type int, not 'many'"),
        (["model.vocab_size=100"], "vocab_size 100 is too small"),
        (["model.position_embedding=learned", "model.max_position_embeddings=8"], "does not fit the model's 8"),
        (["training.lr=1"], "unknown option training.lr"),
        (["training.learning_rate=-1"], "training.learning_rate must be at least 0"),
        (["training.per_device_train_batch_size=0"], "must be at least 1"),
        (["training.optim=best"], "best"),
        (["training.report_to=comet_ml"], "training.report_to=comet_ml: "),
        pytest.param(
            ["training.report_to=mlflow"],
            "training.report_to=mlflow: ",
            marks=pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
        ),
        (["training.lr_scheduler_type=cosine_with_min_lr"], "min_lr"),
        (["training.metric_for_best_model=accuracy"], "must be loss"),
        (["model.eos_token_id=5"], "comes from the tokenizer"),
        (["model.hidden_size=100_000_000"], "out of memory"),
        (["data.holdout=0.2", "--eval", "other.txt"], "cannot be used with --eval"),
        (["training.output_dir=elsewhere"], "set by --output"),
        (["data.context_length=1"], "data.context_length must be at least 2"),
        (["data.holdout=1.5"], "between 0 and 1"),
        (["data.context_length=100000"], "too short"),
        (["optimizer.lr=1"], "unknown section 'optimizer'"),
        (["basis"], "section.field=value"),
        (["--max-steps", "0"], "must be at least 1"),
        (["--recipe", "nope"], "no such file or recipe"),
        (["--preset", "huge"], "no such preset"),
        (["--epochs", "3"], "unrecognized arguments: --epochs"),
        (["--resume"], "no checkpoint to resume from"),
        (["--resume", "--overwrite"], "not allowed with"),
        (["--model", "./nowhere"], "no such file or folder"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(corpus, tmp_path, options, cause):
    assert_refused(train(corpus, tmp_path / "out", *options), cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("text", "cause"), [(None, "no such file"), (" \n", "holds no text"), ("to be", "too short")])
def test_a_missing_empty_or_short_corpus(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "text.txt").write_text(text)
    assert_refused(train(tmp_path / "text.txt", tmp_path / "out"), cause)


def test_weights_that_do_not_fit_the_changed_config_are_refused(corpus, trained, tmp_path):
    assert_refused(train(corpus, tmp_path, "model.num_basis=5", "--model", trained[0]), "do not fit")


def test_a_model_is_overwritten_only_when_asked_and_when_all_is_well(corpus, trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "model")
    (folder / "model_best.safetensors").write_text("mine")
    before = contents(folder)
    assert_refused(train(corpus, folder), "--overwrite")
    assert_refused(train(tmp_path / "missing.txt", folder, "--overwrite"), "no such file")
    assert_refused(train(corpus, folder, "--overwrite", "--model", folder / "checkpoint-150"), "would be deleted")
    assert contents(folder) == before

    assert train(corpus, folder, "model.basis=haar", "model.num_basis=5", "--overwrite").status == 0
    assert AutoConfig.from_pretrained(folder).basis == "haar"
    assert {path.name for path in folder.glob("checkpoint-*")} == {"checkpoint-3", "checkpoint-4"}
    assert (folder / "model_best.safetensors").read_text() == "mine"


def test_resuming_after_ctrl_c_ends_with_the_weights_of_an_unbroken_run(corpus, tmp_path, ctrl_c_in_step, monkeypatch):
    options = "model.hidden_dropout=0.1", "training.per_device_train_batch_size=32", "training.save_steps=5"
    options += ("training.eval_steps=5",)
    train(corpus, tmp_path / "whole", *options, steps=12)
    training_step = Trainer.training_step
    for step in (1, 7, 12):
        ctrl_c_in_step(step)
        stopped = train(corpus, broken := tmp_path / f"broken-{step}", *options, steps=12)
        monkeypatch.setattr(Trainer, "training_step", training_step)
        assert stopped.status == 130
        assert f"stopped at step {step} of 12" in stopped.err
        (broken / "checkpoint-99").mkdir()  # a save that never finished

        assert run("train", "lm", "--output", broken, "--resume").status == 0
        assert_close(weights(broken), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_resuming_refuses_another_model_or_text_but_takes_more_steps(corpus, tmp_path):
    train(corpus, tmp_path / "run")
    (tmp_path / "other.txt").write_text("other text " * 100)
    assert_refused(train(tmp_path / "other.txt", tmp_path / "run", "--resume"), "the text is not what the run began")
    assert_refused(train(corpus, tmp_path / "run", "model.basis=haar", "--resume"), "model.basis is not")
    assert_refused(train(corpus, tmp_path / "run", "training.learning_rate=1e-5", "--resume"), "learning_rate is not")
    assert_refused(train(corpus, tmp_path / "run", "--resume", steps=3), "already at step 4")
    assert "step 6: validation loss" in train(corpus, tmp_path / "run", "--resume", steps=6).err


def test_a_run_resumes_from_another_working_directory(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(corpus.parent)
    train(corpus.name, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert "step 5: validation loss" in run("train", "lm", "--output", ".", "--resume", "--max-steps", 5).err


def test_fine_tuning_on_longer_windows_records_the_new_context(corpus, trained, tmp_path):
    options = "--set", "data.context_length=32", "training.lr_scheduler_kwargs={decay_type: cosine}"
    run("train", "lm", "--train", corpus, "--model", trained[0], "--output", tmp_path, "--max-steps", 2, *options)
    assert AutoConfig.from_pretrained(tmp_path).sliding_window == 32


@pytest.mark.parametrize(("version", "length"), [(3, 256), (2, 128)])
def test_a_new_model_learns_all_positions_unless_its_recipe_is_older(corpus, tmp_path, monkeypatch, version, length):
    recipe = f"format_version: {version}\nmodel: {{max_position_embeddings: 256, hidden_size: 16}}"
    (tmp_path / "recipe.yaml").write_text(recipe)
    monkeypatch.setattr("modeling_tattention.tasks.lm.setup.lm_trainer", trainer := Mock(side_effect=KeyboardInterrupt))
    run("train", "lm", "--train", corpus, "--recipe", tmp_path / "recipe.yaml", "--output", tmp_path / "run")
    assert trainer.call_args.args[3].length == length


def test_a_run_that_diverges_stops_without_saving(corpus, tmp_path):
    outcome = train(corpus, tmp_path, "training.learning_rate=1e30", "training.save_steps=50", steps=50)
    assert outcome.status == 1
    assert "training diverged" in outcome.err.splitlines()[-1]
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no signal that can be sent to one process")
def test_a_real_ctrl_c(corpus, tmp_path):
    options = "--train", corpus, "--output", tmp_path / "run", "--max-steps", 10**6, *TINY, "training.eval_steps=3"
    (log := tmp_path / "stderr").touch()
    with running(("-m", "modeling_tattention", "train", "lm", *options), tmp_path, None, dict(os.environ)) as process:
        while process.is_alive() and b"validation loss" not in log.read_bytes():
            time.sleep(0.02)
        os.kill(process.pid, signal.SIGINT)
        process.join(900)
    said = log.read_text(encoding="utf-8")
    assert process.exitcode == 130
    assert "Traceback" not in said
    assert said.endswith("run again with --resume\n")
    steps = int(said.partition("stopped at step ")[2].split()[0]) + 2
    assert "saved the model" in run("train", "lm", "--output", tmp_path / "run", "--resume", "--max-steps", steps).err


@pytest.mark.slow
def test_a_compiled_run_agrees_with_an_eager_one(corpus, tmp_path, needs_compiler):
    options = "model.num_hidden_layers=2", "training.optim=sgd", "training.learning_rate=0.5"
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert (
            "compiling the model" in train(corpus, tmp_path / "compiled", *options, "training.torch_compile=true").err
        )
    train(corpus, tmp_path / "eager", *options)
    assert_close(weights(tmp_path / "compiled"), weights(tmp_path / "eager"))
    resumed = run("train", "lm", "--output", tmp_path / "compiled", "--resume", "--max-steps", 6).err
    assert "compiling the model" in resumed
    assert "saved the model" in resumed


@pytest.mark.parametrize("start", [("--learning-rate", 3e-3, "--shampoo"), ("--preset", "quick")])
def test_the_finetuning_script_lowers_the_perplexity_of_new_text(start, trained, tmp_path):
    lines = (f"{''.join(order)}\n" for order in itertools.permutations("XYZWVU"))  # which matches cannot just copy
    (tmp_path / "new.txt").write_text("".join(random.Random(0).sample(list(lines), 300)))
    options = "--max-steps", 30, *start
    said = script("finetune_lm.py", trained[0], tmp_path / "new.txt", tmp_path / "out", *options)
    *_, before, _, after, _ = said.split()
    assert float(after) < float(before) / 2
    assert run("generate", tmp_path / "out", "--max-new-tokens", 8).status == 0


def test_only_frequent_ngrams_get_a_row(tmp_path):
    (tmp_path / "text.txt").write_text("ab" * 200 + "xyz" + "ab" * 200)
    assert train(tmp_path / "text.txt", tmp_path / "run", "--tokenizer", "char").status == 0
    model, tokenizer = (kind.from_pretrained(tmp_path / "run") for kind in (AutoModelForCausalLM, AutoTokenizer))
    rows = model.model.embed_ngrams(tokenizer("abxyzab", return_tensors="pt").input_ids[..., None] + 1)
    assert rows[0].any(dim=1).tolist() == [False, True, False, False, False, False, True]
    assert model.config.ngram_rows == 1 + 3 * len(["ab", "ba", "aba", "bab"])
