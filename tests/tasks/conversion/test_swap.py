"""Choosing, swapping and distilling layers."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from modeling_tattention.models.t_attention.configuration import MIXERS
from modeling_tattention.tasks.conversion import fitting as convert_fitting
from modeling_tattention.tasks.conversion import swap as convert_swap
from modeling_tattention.tasks.conversion.convert import convert_model
from modeling_tattention.tasks.conversion.distillation import WindowBatches, compare
from modeling_tattention.tasks.conversion.llama import load_llama, read_llama_config
from modeling_tattention.tasks.conversion.selection import cheapest_layers
from modeling_tattention.tasks.conversion.student import build_student, swapped_config
from tests.support.command import assert_refused, contents, run
from tests.support.llamas import CHAT_TEMPLATE, edited, load, new_llama, new_tokenizer, save

QUICK = {"training.use_cpu": True, "training.eval_strategy": "no", "training.save_strategy": "no"}
IDS = torch.randint(1, 257, (4, 48), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    for name in ("SELECTION_TOKENS", "FITTING_TOKENS", "VALIDATION_TOKENS"):
        monkeypatch.setattr(convert_swap, name, 192)
    monkeypatch.setattr(convert_fitting, "MIXER_STEPS", 16)
    monkeypatch.setattr("modeling_tattention.training.trainer.save_loss_plot", lambda *_: None)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its layer 1 has the faintest attention, and its generation config has flags that contradict each other."""
    model, folder = new_llama(tie_word_embeddings=True), tmp_path_factory.mktemp("llama")
    with torch.no_grad():
        model.model.layers[1].self_attn.o_proj.weight.mul_(0.05)
    return edited(save(model, folder / "saved"), folder / "llama", "generation_config.json", temperature=0.6)


def teacher_of(folder):
    return load_llama(str(folder), read_llama_config(str(folder))).requires_grad_(False)


@pytest.mark.parametrize("mixer", sorted(set(MIXERS) - {"dot_product"}))
def test_any_mixer_is_swapped_in_and_the_other_mixers_stay_as_they_were(llama, corpus, mixer, tmp_path):
    result = convert_model(llama, tmp_path, layers=[2, 0], mixer=mixer, train=corpus, max_steps=2, settings=QUICK)
    model, teacher = load(tmp_path), teacher_of(llama)
    assert model.config.layer_mixers == [mixer, "dot_product", mixer]
    assert (result["layers"], result["weights"]) == ([0, 2], model.num_parameters())
    changing = ("model.layers.0.", "model.layers.1.mlp.down_proj", "model.layers.2.")
    for name, weight in teacher.state_dict().items():
        if not (name.startswith(changing) and ".mixer." in name):
            assert torch.equal(model.state_dict()[name], weight) != name.startswith(changing), name
    assert (model.generation_config.eos_token_id, model.generation_config.temperature) == ([0, 7], 0.6)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == CHAT_TEMPLATE
    cached, plain = (model.generate(IDS[:1, :5], max_new_tokens=4, use_cache=cache) for cache in (True, False))
    assert torch.equal(cached, plain)


@pytest.mark.parametrize("mixer", sorted(set(MIXERS) - {"dot_product"}))
def test_fitting_brings_the_student_closer_and_spares_the_teacher(llama, mixer):
    teacher = teacher_of(llama)
    student = build_student(teacher, swapped_config(teacher.config, [0, 2], mixer, {}), [0, 2])
    assert student.lm_head.weight is student.model.embed_tokens.weight is teacher.lm_head.weight
    batches = [{"input_ids": IDS, "shift_labels": IDS}]
    before = compare(teacher, student, batches)
    convert_fitting.fit_layers(teacher, student, [0, 2], IDS)
    after = compare(teacher, student, batches)
    assert after["divergence"] < 0.7 * before["divergence"]
    assert after["original_perplexity"] == before["original_perplexity"]


def test_distillation_goes_on_from_the_fit_whatever_the_accumulation(llama, corpus, tmp_path):
    def divergence(name, **training):
        settings = QUICK | {f"training.{key}": value for key, value in training.items()}
        settings |= {"training.optim": "sgd", "training.max_grad_norm": 0}  # so that the loss's scale shows
        settings |= {"data.holdout_from": "end"}  # the text on which the rate below was chosen
        result = convert_model(llama, tmp_path / name, layers=[0], train=corpus, max_steps=10, settings=settings)
        return result["divergence"]

    whole = divergence("whole", learning_rate=0.1, per_device_train_batch_size=2)
    assert whole < 0.9 * divergence("fitted", learning_rate=0)
    assert divergence("halves", learning_rate=0.1, gradient_accumulation_steps=2) == pytest.approx(whole, rel=1e-3)


def test_scores_agree_with_the_models_own_losses(llama):
    teacher = teacher_of(llama)
    student = build_student(teacher, swapped_config(teacher.config, [0], "t_attention", {}), [0])
    labels = IDS.masked_fill(IDS < 50, -100)
    scores = compare(teacher, student, [{"input_ids": IDS[:, :-1], "shift_labels": labels[:, 1:]}])
    original, changed = (model(IDS, labels=labels) for model in (teacher, student))
    pair = (torch.distributions.Categorical(logits=output.logits[:, :-1]) for output in (original, changed))
    divergences = torch.distributions.kl_divergence(*pair)[labels[:, 1:] != -100]
    expected = [math.exp(changed.loss.item()), math.exp(original.loss), divergences.mean().item(), len(divergences)]
    assert list(scores.values()) == pytest.approx(expected, rel=1e-4)


def test_the_cheapest_layers_are_chosen_in_order(tmp_path):
    model = new_llama(num_hidden_layers=5)
    with torch.no_grad():
        for layer, scale in {3: 0.001, 0: 0.01, 4: 0.2}.items():
            model.model.layers[layer].self_attn.o_proj.weight.mul_(scale)
    assert cheapest_layers(teacher_of(save(model, tmp_path)), IDS, 3) == [3, 0, 4]


@pytest.mark.parametrize("starts_with_bos", [True, False])
def test_samples_are_whole_windows_that_start_as_the_tokenizers_texts_do(starts_with_bos):
    tokens = np.array([0, *range(1, 40), 0])
    windows = WindowBatches(new_tokenizer(starts_with_bos), 8).inputs(tokens, 1000)
    expected = torch.arange(32).view(4, 8)
    expected[:, 0] *= not starts_with_bos
    assert torch.equal(windows, expected)


def test_the_command_chooses_distils_and_resumes_to_the_same_weights(llama, corpus, tmp_path):
    settings = "model.temporal_kernel=2", "training.use_cpu=true", "training.save_total_limit=4", "training.bf16=true"
    options = "--cheapest", 1, "--train", corpus, "--max-steps", 4, "--set", *settings, "--json"
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    outcome = run("convert", llama, "--output", whole, *options)
    assert outcome.status == 0, outcome.err
    assert json.loads(outcome.out) == json.loads((whole / "metrics.json").read_text())
    assert json.loads(outcome.out)["layers"] == [1]
    assert load(whole).config.temporal_kernel == {"t_attention": 2}
    assert run("generate", whole / "checkpoint-2", "--max-new-tokens", 2).status == 0

    shutil.copytree(whole / "checkpoint-2", cut / "checkpoint-2")
    shutil.copy(whole / "training_recipe.yaml", cut)
    assert_refused(run("convert", llama, "--output", cut, *options), "--resume")
    assert_refused(run("convert", llama, "--output", cut, "--resume", "--layers", 0), "data.layers")
    assert_refused(run("train", "lm", "--output", cut, "--resume"), "'convert'")
    assert run("convert", llama, "--output", cut, "--resume", "--json").out == outcome.out
    assert (cut / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--layers 3", "0 to 2"),
        ("--layers 1 1", "twice"),
        ("--cheapest 4", "only 3 layers"),
        ("--layers 1 --cheapest 1", "cannot be used together"),
        ("", "add --layers or --cheapest"),
        ("--layers 1 --mixer lstm", "unknown mixer 'lstm'"),
        ("--layers 1 --mixer dot_product", "has already"),
        ("--layers 1 --set model.hidden_size=64", "model.hidden_size"),
        ("--layers 1 --set model.ngram_length=3", "model.ngram_length cannot be set"),
        ("--layers 1 --set model.basis=nope", "unknown basis"),
        ("--layers 1 --set model.temporal_kernel={'dot_product':2}", "layers that are kept"),
        ("--layers 1 --set data.layers=[0]", "unknown option data.layers"),
        ("--layers 1 --set data.tokenizer=char", "keeps its own"),
        ("--layers 1 --set data.context_length=100000", "too short"),
        ("--layers 1 --set training.label_smoothing_factor=0.1", "does not apply"),
        ("--layers 1 --eval missing.txt", "no such file"),
        ("--resume", "no checkpoint"),
    ],
)
def test_mistakes_are_refused_before_the_weights_are_read(llama, corpus, options, cause, tmp_path):
    original = shutil.copytree(llama, tmp_path / "llama", ignore=shutil.ignore_patterns("*.safetensors"))
    before = contents(tmp_path)
    flags = options.split()
    assert_refused(run("convert", original, "--output", tmp_path / "ours", "--train", corpus, *flags), cause)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": [1]}, "--train"),
        ({"layers": 2}, "must list the indices"),
        ({"layers": []}, "must list the indices"),
        ({"layers": [-1]}, "0 to 2"),
        ({"cheapest": 0}, "from 1"),
        ({"cheapest": 1, "settings": {"basis": "fourier"}}, "section.field"),
        ({"resume": True, "overwrite": True}, "cannot be used together"),
    ],
)
def test_mistakes_from_python_are_value_errors(llama, options, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        convert_model(llama, tmp_path, **options)
