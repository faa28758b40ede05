"""Multi30k English to French by the command: Wiener attention against its control, Marian and other forms.

    python scripts/studies/multi30k.py FOLDER [--contenders NAME ...] [--jobs N]

FOLDER holds the raw train, val and test_2016_flickr files. Rates are chosen by BLEU on val; the test set is reported.
A contender trains with AdamW, by the recipe translation-v1, unless its name says shampoo: that is the default recipe.
Marian has our sizes and tokenizer, and an MLP 1.5 times as wide, for equal weights.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from runs import clock
from sweep import Trial, sweep, sweep_parser
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, MarianConfig, MarianMTModel, set_seed

from modeling_tattention.configuration.recipe import Recipe, default_recipe
from modeling_tattention.tasks.translation.predict import evaluate_translation
from modeling_tattention.tasks.translation.train import train_translation

TEST_SPLIT = "test_2016_flickr"
CONTENDERS = {
    "wiener": Recipe(),
    "dot_product": Recipe(model={"similarity": "dot_product"}),
    "no_smoothing": Recipe(training={"label_smoothing_factor": 0}),  # the control of the rest
    "literal": Recipe(preset="wiener-literal", training={"label_smoothing_factor": 0}),
    "both_losses": Recipe(model={"objective": "both"}),
    "wiener_loss": Recipe(model={"objective": "wiener"}),
    "wiener, shampoo": Recipe(format_version=2),
    "marian": Recipe(format_version=1),
    "marian, shampoo": Recipe(format_version=2),
}


def sides(folder: Path, split: str) -> list[str]:
    """The English and the French file."""
    return [str(min(folder.glob(f"{split}.{language}*"))) for language in ("en", "fr")]


def train(recipe: Recipe, folder: Path, steps: int, rate: float, seed: int, output: str) -> dict[str, Any]:
    """Saves a model in `output`, as the command would, and gives its scores on val."""
    files = sides(folder, "train") + sides(folder, "val")
    data = dict(zip(("train", "train_target", "eval", "eval_target"), files, strict=True))
    training: dict[str, Any] = {"learning_rate": rate, "seed": seed, "max_steps": steps}
    training |= {"eval_strategy": "no", "save_strategy": "no", "disable_tqdm": True}
    changes = Recipe(data=data, training=training, format_version=recipe.format_version or 1)
    return train_translation(recipe.overridden_by(changes), output)


def as_marian(recipe: Recipe, folder: Path, seed: int, start: str) -> Recipe:
    """Saves a new Marian in `start`, with the tokenizer that a step of our own model makes."""
    train(replace(recipe, training={"generation_num_beams": 1}), folder, 1, 0.0, seed, start)
    ours, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(start).config, AutoTokenizer.from_pretrained(start)
    fields = {
        name: getattr(ours, name) for name in ("vocab_size", "pad_token_id", "eos_token_id", "decoder_start_token_id")
    }
    fields |= {"d_model": ours.hidden_size, "dropout": ours.hidden_dropout, "activation_function": "swish"}
    for side in ("encoder", "decoder"):
        fields[f"{side}_layers"] = getattr(ours, f"{side}_layers")
        fields[f"{side}_attention_heads"] = ours.num_attention_heads
        fields[f"{side}_ffn_dim"] = ours.intermediate_size * 3 // 2
    set_seed(seed)
    model = MarianMTModel(MarianConfig(**fields, scale_embedding=True, forced_eos_token_id=None))
    model.generation_config.num_beams = 4
    for part in (model, tokenizer):
        part.save_pretrained(f"{start}/marian")
    return Recipe(pretrained=f"{start}/marian", training=default_recipe("translation", recipe.format_version).training)


def scores_on_test(folder: Path, output: str) -> dict[str, float]:
    source, target = sides(folder, TEST_SPLIT)
    scores = evaluate_translation(output, source, target, None)
    return {"bleu": scores["bleu"], "chrf": scores["chrf"]}


def run(folder: Path, steps: int, trial: Trial) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output, tempfile.TemporaryDirectory() as starting_point:
        recipe = CONTENDERS[trial.contender]
        if trial.contender.startswith("marian"):
            recipe = as_marian(recipe, folder, trial.seed, starting_point)
        start = clock()
        validation = train(recipe, folder, steps, trial.rate, trial.seed, output)["bleu"]
        result = {"loss": -validation, "validation_bleu": validation, "minutes": (clock() - start) / 60}
        if not trial.searching:
            result |= scores_on_test(folder, output)
        return result | {"weights": AutoModelForSeq2SeqLM.from_pretrained(output).num_parameters()}


if __name__ == "__main__":
    parser = sweep_parser(__doc__, "multi30k", rates=[1.5e-3, 3e-3, 6e-3], steps=3000)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["wiener", "dot_product"])
    args = parser.parse_args()
    sweep(partial(run, args.folder, args.steps), args, "bleu", args.contenders)
