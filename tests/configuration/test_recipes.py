from pathlib import Path

import pytest
import torch

from modeling_tattention import ReservoirAttentionConfig, TAttentionConfig, WienerConfig
from modeling_tattention.configuration import recipe as recipe_module
from modeling_tattention.configuration.recipe import Recipe, load_preset, load_recipe
from modeling_tattention.tasks.classification.data import ClassificationData
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.tasks.translation.data import TranslationData
from modeling_tattention.training.arguments import training_arguments
from modeling_tattention.training.options import checked_options
from modeling_tattention.training.run import complete_recipe
from modeling_tattention.training.stopping import UNLIMITED_STEPS, Stopping
from tattention_runtime.errors import InputError

BUNDLED = Path(recipe_module.__file__).parent


@pytest.mark.parametrize("name", sorted(path.stem for path in BUNDLED.glob("recipes/*.yaml")))
def test_bundled_recipes_name_only_real_options(name, tmp_path):
    recipe = complete_recipe(load_recipe(name).task, load_recipe(name))
    data, config = {
        "classifier": (ClassificationData, ReservoirAttentionConfig),
        "convert": (TextData, TAttentionConfig),
        "lm": (TextData, TAttentionConfig),
        "translation": (TranslationData, WienerConfig),
    }[recipe.task]
    args = training_arguments(recipe.training, tmp_path, torch.device("cpu"), steps=100)
    assert args.weight_decay == recipe.training.get("weight_decay", 0)
    assert checked_options("data", recipe.data, data) == recipe.data
    assert checked_options("model", recipe.model, config) == recipe.model


@pytest.mark.parametrize("name", sorted(path.stem for path in BUNDLED.glob("presets/*.yaml")))
def test_bundled_presets_build(name):
    config = {"wiener": WienerConfig, "reservoir": ReservoirAttentionConfig}.get(name.split("-")[0], TAttentionConfig)
    preset = checked_options("model", load_preset(name, config.model_type), config)
    built = config(**preset)
    assert {field: getattr(built, field) for field in preset} == preset


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("3e-4", 3e-4), ("1.5", 1.5), ("10_000", 10_000), ("true", True), ("False", False), ("None", None)],
        *[("no", "no"), ("010", "010"), ("2024-01-01", "2024-01-01"), ("'1e3'", "1e3"), ("café", "café")],
        *[("[a, b]", ["a", "b"]), ("{dot_product: 3}", {"dot_product": 3}), ('{"a":1}', {"a": 1})],
    ],
)
def test_values_mean_what_they_say_and_survive_saving(text, value, tmp_path):
    recipe = Recipe().with_settings([f"training.field={text}"])
    assert recipe.training["field"] == value
    assert type(recipe.training["field"]) is type(value)
    recipe.save(tmp_path / "saved.yaml")
    assert load_recipe(tmp_path / "saved.yaml") == recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it(encoding, tmp_path):
    (tmp_path / "my.yaml").write_bytes("data:\r\n  train: C:\\données\\a b.txt\r\nmodel:\r\n".encode(encoding))
    assert load_recipe(tmp_path / "my.yaml") == Recipe(data={"train": "C:\\données\\a b.txt"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format_version: 4\nnew: 1", "format version 4"),
        ("trainng: {}", "did you mean 'training'"),
        ("model: tiny", "model must be a mapping"),
        ("model: {a: 1}\nmodel: {b: 2}", "'model' is given twice"),
        ("model: [", "not valid YAML"),
        ("", "must hold a mapping"),
    ],
)
def test_a_bad_recipe_gets_one_line(text, cause, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=cause) as error:
        load_recipe(tmp_path / "bad.yaml")
    assert "\n" not in str(error.value)


def test_a_hub_token_is_never_saved(tmp_path):
    Recipe(training={"hub_token": "secret"}).save(tmp_path / "saved.yaml")
    assert "secret" not in (tmp_path / "saved.yaml").read_text()


@pytest.mark.parametrize(
    ("task", "requested", "preset", "optimizer", "rate"),
    [
        ("lm", Recipe(), "quick", "shampoo", 4e-3),
        ("lm", Recipe(base="lm", training={"optim": "sgd"}), "quick", "sgd", 4e-3),
        ("lm", load_recipe("lm-adamw"), "tiny", None, 3e-3),
        ("lm", Recipe(training={"optim": "adamw_torch"}), "tiny", "adamw_torch", 3e-3),
        ("lm", Recipe(base="lm", pretrained="someone/model"), None, None, 3e-4),
        ("translation", Recipe(), "wiener-quick", "shampoo", 5e-3),
        ("translation", Recipe(training={"optim": "sgd"}), "wiener-tiny", "sgd", 3e-3),
        ("translation", Recipe(pretrained="someone/model"), None, None, None),  # the model settles it
    ],
)
def test_which_defaults_lie_under_a_recipe(task, requested, preset, optimizer, rate, tmp_path):
    recipe = complete_recipe(task, requested)
    assert (recipe.preset, *map(recipe.training.get, ("optim", "learning_rate"))) == (preset, optimizer, rate)
    assert bool(recipe.model) == (preset == "quick")
    assert "holdout_from" not in recipe.data
    assert Stopping.among(recipe.training).keep_best == (task == "lm")
    assert Stopping.among({**recipe.training, "patience": 2}).keep_best
    recipe.save(tmp_path / "saved.yaml")
    assert complete_recipe(task, load_recipe(tmp_path / "saved.yaml")) == recipe


@pytest.mark.parametrize(
    ("name", "setting", "lengths"),
    [
        ("lm", "seed=1", {"default_steps": 2000}),
        ("lm", "max_steps=9", {"max_steps": 9}),
        ("lm", "max_time=9", {"max_steps": UNLIMITED_STEPS}),
        ("shakespeare-char", "max_time=9", {"max_steps": 2000}),
        ("shakespeare-char", "num_train_epochs=2", {}),
    ],
)
def test_a_length_that_is_named_replaces_the_default(name, setting, lengths):
    training = complete_recipe("lm", load_recipe(name).with_settings(f"training.{setting}")).training
    assert {name: training[name] for name in training.keys() & {"default_steps", "max_steps"}} == lengths


@pytest.mark.parametrize(
    ("task", "text", "meant"),
    [
        ("lm", "preset: quick", {"base": "lm-adamw", "ngram_length": 1, "keep_best": None, "bf16": None}),
        ("lm", "format_version: 1", {"default_corpus": "reference", "holdout_from": "end"}),
        (
            "lm",
            "format_version: 2",
            {"base": "lm-no-memory", "holdout_from": "end", "keep_best": True, "ngram_length": 3},
        ),
        ("translation", "format_version: 1", {"preset": "wiener-tiny"}),
        (
            "translation",
            "format_version: 2\ntraining: {lr_scheduler_kwargs: {num_decay_steps: 9}}",
            {"preset": "wiener-quick", "lr_scheduler_type": "warmup_stable_decay"},
        ),
        ("translation", "format_version: 2\npretrained: someone/t5", {"learning_rate": 3e-4, "bf16": None}),
        ("classifier", "format_version: 2\ndata_fingerprint: a", {"holdout_with_copies": False}),
        ("classifier", "model: {min_leak: 0.5}", {"group_size": None}),
        ("classifier", "model: {pooling: shares}\ntraining: {max_steps: 9}", {"preset": "reservoir"}),
    ],
)
def test_an_older_recipe_keeps_its_meaning(task, text, meant, tmp_path):
    (tmp_path / "old.yaml").write_text(text)
    recipe = complete_recipe(task, load_recipe(tmp_path / "old.yaml", task))
    entries = {**vars(recipe), **recipe.data, **recipe.model, **recipe.training}
    assert {name: entries[name] for name in meant} == meant
