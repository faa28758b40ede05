"""Multi30k English to French with the command's defaults: Wiener attention against its control, and other forms.

    python scripts/studies/multi30k.py FOLDER [--contenders NAME ...] [--jobs N]

FOLDER holds the raw train, val and test_2016_flickr files. Rates are chosen by BLEU on val; the test set is reported.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from runs import clock
from sweep import Trial, sweep, sweep_parser
from transformers import AutoModelForSeq2SeqLM

from modeling_tattention.configuration.recipe import Recipe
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
    "wiener, shampoo": Recipe(training={"optim": "shampoo", "warmup_steps": 0.05}),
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
    return train_translation(recipe.overridden_by(Recipe(data=data, training=training)), output)


def scores_on_test(folder: Path, output: str) -> dict[str, float]:
    source, target = sides(folder, TEST_SPLIT)
    scores = evaluate_translation(output, source, target, None)
    return {"bleu": scores["bleu"], "chrf": scores["chrf"]}


def run(folder: Path, steps: int, trial: Trial) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output:
        start = clock()
        validation = train(CONTENDERS[trial.contender], folder, steps, trial.rate, trial.seed, output)["bleu"]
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
