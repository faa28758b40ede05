"""nanoGPT's CPU benchmark (the shakespeare-char recipe) for the default mixer and its controls, in fp32.

    python scripts/studies/shakespeare.py input.txt [--jobs N]

Rates are chosen on the last tenth of the training part. The reported loss is on the last tenth of the whole text.
It ends with the time in which t_attention reaches the final loss of dot_product.

The text is Andrej Karpathy's compilation, from char-rnn. The published step times are of plain PyTorch.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from language import Budget
from runs import Result, Runs
from step_times import time_steps, timing_of
from steps_to_loss import share_of_steps, time_to_loss
from sweep import CONTENDERS, Trial, sweep, sweep_parser
from transformers import AutoModelForCausalLM

from modeling_tattention.configuration.recipe import Recipe, load_preset, load_recipe
from modeling_tattention.tasks.lm.train import train_lm

RECIPE, VOCAB_SIZE = "shakespeare-char", 257
PAIR = "t_attention", "dot_product"
DEFAULT_CONTENDERS = [name for name in CONTENDERS if "update" not in CONTENDERS[name]]


def run(text_file: Path, steps: int, trial: Trial) -> dict[str, float]:
    text = text_file.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        corpus, output = Path(folder, "text.txt"), Path(folder, "model")
        corpus.write_text(text[: int(0.9 * len(text))] if trial.searching else text, encoding="utf-8")
        training: dict[str, Any] = {"learning_rate": trial.rate, "seed": trial.seed, "max_steps": steps, "bf16": False}
        training |= {"eval_strategy": "no", "save_strategy": "no", "disable_tqdm": True}
        changes = Recipe(data={"train": str(corpus)}, model=CONTENDERS[trial.contender], training=training)
        metrics = train_lm(load_recipe(RECIPE).overridden_by(changes), output)
        return {"loss": metrics["loss"], "weights": AutoModelForCausalLM.from_pretrained(output).num_parameters()}


def time_against_control(args: argparse.Namespace, final: dict[str, list[Result]]) -> str:
    runs, recipe = Runs(args, steps=args.steps), load_recipe(RECIPE)
    share = share_of_steps(runs, partial(run, args.text), args.steps, *(final[name] for name in PAIR))
    fields = {name: load_preset(str(recipe.preset), "t_attention") | CONTENDERS[name] for name in PAIR}
    budget = Budget(None, recipe.training["per_device_train_batch_size"], recipe.data["context_length"], VOCAB_SIZE)
    (timing,) = runs.complete(partial(time_steps, fields, budget), [timing_of(PAIR, "dot_product")])
    return time_to_loss(share, timing)


if __name__ == "__main__":
    parser = sweep_parser(__doc__, "shakespeare", rates=[1.5e-3, 3e-3, 6e-3], steps=2000)
    parser.add_argument("text", type=Path, help="tiny Shakespeare's input.txt")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=DEFAULT_CONTENDERS)
    args = parser.parse_args()
    final = sweep(partial(run, args.text, args.steps), args, "loss", args.contenders, extra_rates=1)
    if set(PAIR) <= final.keys():
        print(f"\n{time_against_control(args, final)}")
