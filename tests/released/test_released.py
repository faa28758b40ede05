"""What earlier releases saved must open whole. These files are never regenerated: a failure means a break."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoFeatureExtractor, AutoTokenizer

import modeling_tattention
from modeling_tattention.configuration.recipe import load_recipe
from modeling_tattention.models.mixers.t_attention import BASES
from modeling_tattention.models.t_attention.configuration import MIXERS
from modeling_tattention.tasks.curves.files import load_embeddings
from tests.support.command import run

HERE = Path(__file__).parent
CHECKPOINTS = sorted((HERE / "checkpoints").iterdir())


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_a_released_checkpoint_gives_its_logits(folder):
    head = getattr(modeling_tattention, AutoConfig.from_pretrained(folder).architectures[0])
    model, report = head.from_pretrained(folder, output_loading_info=True)
    inputs = load_file(folder / "expected.safetensors")
    expected = {name: inputs.pop(name, None) for name in ("logits", "novelty")}
    assert not any(report.values())
    outputs = model(**inputs)
    assert_close({name: outputs.get(name) for name in expected}, expected)


def test_every_mixer_and_basis_has_a_released_checkpoint():
    configs = [AutoConfig.from_pretrained(folder) for folder in CHECKPOINTS]
    configs = [config for config in configs if config.model_type == "t_attention"]
    assert {mixer for config in configs for mixer in config.layer_mixers} == set(MIXERS)
    assert {config.basis for config in configs} == set(BASES)


def test_released_curves_give_their_words_and_points():
    vocabulary, matrix, curves = load_embeddings(str(HERE / "curves" / "v1"))
    expected = load_file(HERE / "curves" / "v1" / "expected.safetensors")
    assert vocabulary.ids_of("茶") == [2]
    assert_close(matrix, expected["words"])
    assert_close(curves(torch.arange(len(matrix)), 1.0), expected["at_phase_1"])


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_a_released_tokenizer_gives_its_ids(kind):
    folder = HERE / "tokenizers" / f"v1-{kind}"
    expected, tokenizer = json.loads((folder / "expected.json").read_bytes()), AutoTokenizer.from_pretrained(folder)
    assert tokenizer.encode(expected["text"]) == expected["ids"]
    assert tokenizer.decode(expected["ids"]) == expected["text"]


def test_a_released_feature_extractor_gives_its_values():
    extractor = AutoFeatureExtractor.from_pretrained(HERE / "feature_extractors" / "v1-reservoir")
    assert extractor([[3.0, 10.0], [1.0, -2.0]])["input_values"].tolist() == [[[1.0, 3.0], [0.0, 0.0]]]
    assert extractor.channel_names == ["x", "y"]


def test_a_released_recipe_still_runs(tmp_path):
    recipe = HERE / "recipes" / "v1.yaml"
    assert load_recipe(recipe).training["learning_rate"] == 3e-3
    assert run("train", "lm", "--recipe", recipe, "--output", tmp_path).status == 0
    assert AutoConfig.from_pretrained(tmp_path).basis == "fourier"
