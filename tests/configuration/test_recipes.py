from dataclasses import replace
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
from modeling_tattention.training.folder import RunFolder
from modeling_tattention.training.options import checked_options
from modeling_tattention.training.run import complete_recipe
from tattention_runtime.errors import InputError

BUNDLED = Path(recipe_module.__file__).parent


@pytest.mark.parametrize("name", sorted(path.stem for path in BUNDLED.glob("recipes/*.yaml")))
def test_bundled_recipes_name_only_real_options(name, tmp_path):
    recipe = complete_recipe(load_recipe(name).task, load_recipe(name), None)
    data, config = {
        "classifier": (ClassificationData, ReservoirAttentionConfig),
        "lm": (TextData, TAttentionConfig),
        "translation": (TranslationData, WienerConfig),
    }[recipe.task]
    args = training_arguments(recipe.training, RunFolder(tmp_path), torch.device("cpu"), steps=100)
    assert args.learning_rate == recipe.training["learning_rate"]
    assert checked_options("data", recipe.data, data) == recipe.data
    assert checked_options("model", recipe.model, config) == recipe.model


@pytest.mark.parametrize("name", sorted(path.stem for path in BUNDLED.glob("presets/*.yaml")))
def test_bundled_presets_build(name):
    config = WienerConfig if name.startswith("wiener") else TAttentionConfig
    preset = checked_options("model", load_preset(name, config.model_type), config)
    assert config(**preset).hidden_size == preset["hidden_size"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("3e-4", 3e-4), ("1.5", 1.5), ("10_000", 10_000), ("true", True), ("False", False), ("None", None)],
        *[("no", "no"), ("010", "010"), ("2024-01-01", "2024-01-01"), ("'1e3'", "1e3"), ("café", "café")],
        *[("[a, b]", ["a", "b"]), ("{dot_product: 3}", {"dot_product": 3}), ('{"a":1}', {"a": 1})],
    ],
)
def test_values_mean_what_they_say_and_survive_saving(text, value, tmp_path):
    recipe = Recipe().with_assignments([f"training.field={text}"])
    assert recipe.training["field"] == value
    assert type(recipe.training["field"]) is type(value)
    recipe.save(tmp_path / "saved.yaml")
    assert load_recipe(tmp_path / "saved.yaml") == replace(recipe, format_version=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it(encoding, tmp_path):
    (tmp_path / "my.yaml").write_bytes("data:\r\n  train: C:\\données\\a b.txt\r\nmodel:\r\n".encode(encoding))
    assert load_recipe(tmp_path / "my.yaml") == Recipe(data={"train": "C:\\données\\a b.txt"}, format_version=1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format_version: 3\nnew: 1", "format version 3"),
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


def test_a_recipe_cannot_be_changed():
    fields = {"basis": "haar"}
    recipe = Recipe(model=fields)
    fields["basis"] = "fourier"
    assert recipe.with_assignments(["model.basis=legendre"]).model == {"basis": "legendre"}
    with pytest.raises(TypeError):
        recipe.model["basis"] = "fourier"
    with pytest.raises(AttributeError):
        recipe.preset = "tiny"
    assert recipe == Recipe(model={"basis": "haar"})


def test_a_hub_token_is_never_saved(tmp_path):
    Recipe(training={"hub_token": "secret"}).save(tmp_path / "saved.yaml")
    assert "secret" not in (tmp_path / "saved.yaml").read_text()


@pytest.mark.parametrize(
    ("requested", "optimizer"),
    [
        (Recipe(), "shampoo"),
        (Recipe(format_version=2, training={"optim": "sgd"}), "sgd"),
        (Recipe(format_version=1), None),
        (Recipe(training={"optim": "adamw_torch"}), "adamw_torch"),
        (Recipe(pretrained="someone/model"), None),
    ],
)
def test_which_defaults_lie_under_a_recipe(requested, optimizer, tmp_path):
    recipe = complete_recipe("lm", requested, None)
    assert recipe.training.get("optim") == optimizer
    if optimizer not in ("shampoo", "sgd"):
        assert not recipe.model
        assert recipe.preset == (None if requested.pretrained else "tiny")
        assert recipe.training["learning_rate"] == (3e-4 if requested.pretrained else 3e-3)
    assert recipe.training.get("keep_best", False) == (requested.format_version != 1)
    recipe.save(tmp_path / "saved.yaml")
    assert complete_recipe("lm", load_recipe(tmp_path / "saved.yaml"), None) == recipe
    assert complete_recipe("lm", requested.with_assignments(["training.patience=2"]), None).training["keep_best"]


@pytest.mark.parametrize(
    ("requested", "preset", "optimizer", "schedule"),
    [
        (Recipe(), "wiener-quick", "shampoo", "linear"),
        (Recipe(format_version=1), "wiener-tiny", None, "warmup_stable_decay"),
        (Recipe(training={"optim": "sgd"}), "wiener-tiny", "sgd", "warmup_stable_decay"),
        (Recipe(pretrained="someone/model"), None, None, "warmup_stable_decay"),
        (
            Recipe(training={"lr_scheduler_kwargs": {"num_decay_steps": 9}}),
            "wiener-quick",
            "shampoo",
            "warmup_stable_decay",
        ),
    ],
)
def test_which_defaults_lie_under_a_translation_recipe(requested, preset, optimizer, schedule):
    recipe = complete_recipe("translation", requested, None)
    assert (recipe.preset, recipe.training.get("optim")) == (preset, optimizer)
    assert recipe.training["lr_scheduler_type"] == schedule
    assert recipe.training["label_smoothing_factor"] == (0 if optimizer == "shampoo" else 0.1)
