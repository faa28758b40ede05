"""How the command sets a model's window and matches, and scores with them."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.models.t_attention.configuration import ANY_LENGTH
from modeling_tattention.tasks.lm import setup
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.tasks.lm.evaluate import evaluate_lm
from modeling_tattention.training.run import complete_recipe
from tests.support.command import run


@pytest.mark.parametrize(
    ("settings", "length", "window", "positions"),
    [
        ([], 128, 128, ANY_LENGTH),
        (["data.context_length=64"], 64, 64, ANY_LENGTH),
        (["model.sliding_window=512"], 512, 512, ANY_LENGTH),
        (["model.max_position_embeddings=256"], 256, 256, 256),
        (["model.max_position_embeddings=2048", "data.context_length=128"], 128, 128, 2048),
        (["model.position_embedding=learned"], 128, None, 128),
    ],
)
def test_a_new_model_attends_as_far_as_it_trains(settings, length, window, positions):
    recipe = complete_recipe("lm", Recipe().with_settings(settings))
    config = setup.lm_config(recipe, data := TextData(**recipe.data))
    assert (setup.window_length(recipe, data), config.sliding_window) == (length, window)
    assert config.max_position_embeddings == positions


def test_fine_tuning_on_chats_keeps_the_memory_and_lets_a_reply_match_its_prompt(trained, tmp_path):
    rows = [{"prompt": f"the cat {number}", "completion": "sat"} for number in range(20)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "old.yaml").write_text("format_version: 2\ntraining: {max_steps: 1}")
    options = "--recipe", tmp_path / "old.yaml", "--output", tmp_path / "run", "--device", "cpu"
    outcome = run("train", "lm", "--model", trained[0], "--train", tmp_path / "chats.jsonl", *options)
    assert outcome.status == 0, outcome.err
    before, after = (AutoConfig.from_pretrained(folder) for folder in (trained[0], tmp_path / "run"))
    assert (before.separator_token_id, after.separator_token_id) == (before.eos_token_id, None)
    assert (after.sliding_window, after.match_reach) == (512, before.match_reach)


def test_a_model_without_a_window_is_scored_with_its_matches(trained, tmp_path):
    """With its attention silenced, the model reads only a few tokens and its matches, so windows lose nothing."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(trained[0]), AutoTokenizer.from_pretrained(trained[0])
    with torch.no_grad():
        model.model.layers[0].mixer.projection.gain.zero_()
    (tmp_path / "text.txt").write_text("Zyx 7 quarks, 81 jaws and one vow. " * 4)
    scores = []
    for window, positions in (16, ANY_LENGTH), (None, 16):
        model.config.sliding_window, model.config.max_position_embeddings = window, positions
        for part in model, tokenizer:
            part.save_pretrained(tmp_path / "model")
        scores.append(evaluate_lm(str(tmp_path / "model"), str(tmp_path / "text.txt"), device="cpu")["loss"])
    assert scores[1] == pytest.approx(scores[0], rel=1e-4)
