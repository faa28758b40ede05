"""Multi30k English to French with the command's defaults, against Marian and against the recipe `translation-adamw`.

    python scripts/studies/multi30k.py FOLDER [--contenders NAME ...] [--jobs N]

FOLDER holds the raw train, val and test_2016_flickr files. Rates are chosen by BLEU on val; the test set is reported.
Marian has our tokenizer, layers, width and number of weights, and no dropout. With AdamW, its gradients are clipped.
Minutes are those of the whole command but its start, with the tokenizer's training and the translation of val.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from runs import Runs, spread, table
from sweep import Trial, sweep_parser, tuned_runs
from transformers import AutoModelForSeq2SeqLM, MarianConfig, MarianMTModel, set_seed

from modeling_tattention.configuration.recipe import Recipe, default_recipe, load_preset
from modeling_tattention.data.tokenizer import end_every_text, train_tokenizer
from modeling_tattention.tasks.translation.predict import evaluate_translation
from modeling_tattention.tasks.translation.train import DEFAULT_BEAMS, train_translation
from modeling_tattention.training.devices import clock
from tattention_runtime.data.parallel.pairs import read_parallel
from tattention_runtime.data.text.corpus import Corpus

TEST_SPLIT = "test_2016_flickr"
DEFAULTS = default_recipe("translation")
CONTENDERS = {
    "Wiener": Recipe(),
    "Dot product": Recipe(model={"similarity": "dot_product"}),
    "Marian": Recipe(training=DEFAULTS.training),
    "Marian, AdamW": Recipe(training={**DEFAULTS.training, "optim": "adamw_torch_fused", "max_grad_norm": 1}),
    "Wiener, first recipe": Recipe(base="translation-adamw"),
    "Dot product, first recipe": Recipe(base="translation-adamw", model={"similarity": "dot_product"}),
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


def save_new_marian(folder: Path, output: str) -> None:
    size = load_preset(str(DEFAULTS.preset), "wiener")
    text = Corpus.from_texts("train", (side for pair in read_parallel(*sides(folder, "train")) for side in pair))
    tokenizer = end_every_text(train_tokenizer(text, "bpe", size["vocab_size"]))
    fields = {"vocab_size": len(tokenizer), "d_model": size["hidden_size"], "dropout": 0.0, "scale_embedding": True}
    fields |= dict.fromkeys(("pad_token_id", "decoder_start_token_id"), tokenizer.pad_token_id)
    fields |= {"eos_token_id": tokenizer.eos_token_id, "forced_eos_token_id": None, "activation_function": "swish"}
    for side in ("encoder", "decoder"):
        fields[f"{side}_layers"] = size[f"{side}_layers"]
        fields[f"{side}_attention_heads"] = size["num_attention_heads"]
        fields[f"{side}_ffn_dim"] = size["intermediate_size"] * 3 // 2  # two matrices, where SwiGLU has three
    model = MarianMTModel(MarianConfig(**fields, init_std=(3 * size["hidden_size"]) ** -0.5))
    model.generation_config.num_beams = DEFAULT_BEAMS
    for part in (model, tokenizer):
        part.save_pretrained(output)


def run(folder: Path, steps: int, trial: Trial) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output, tempfile.TemporaryDirectory() as untrained:
        start, recipe = clock(), CONTENDERS[trial.contender]
        if trial.contender.startswith("Marian"):
            set_seed(trial.seed)
            save_new_marian(folder, untrained)
            recipe = replace(recipe, pretrained=untrained)
        validation = train(recipe, folder, steps, trial.rate, trial.seed, output)["bleu"]
        result = {"loss": -validation, "validation_bleu": validation, "minutes": (clock() - start) / 60}
        if not trial.searching:
            result |= scores_on_test(folder, output)
        return result | {"weights": AutoModelForSeq2SeqLM.from_pretrained(output).num_parameters(only_trainable=True)}


def main() -> None:
    parser = sweep_parser(__doc__, "multi30k", rates=[2.5e-3, 5e-3, 1e-2], steps=DEFAULTS.training["default_steps"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[:4])
    args = parser.parse_args()
    runs, run_trial = Runs(args, steps=args.steps), partial(run, args.folder, args.steps)
    rows = [
        (name, f"{own[0]['rate']:g}", *(spread((one[k] for one in own), 1) for k in ("bleu", "chrf", "minutes")))
        for name, own in tuned_runs(runs, run_trial, args.contenders, args.rates, args.seeds).items()
    ]
    print(table(("Model", "Rate", "BLEU", "chrF", "Minutes"), rows))


if __name__ == "__main__":
    main()
