"""nanoGPT's CPU benchmark (the shakespeare-char recipe) for the default mixer and its controls, in fp32.

    python scripts/studies/shakespeare.py input.txt [--jobs N]

Rates are chosen on the last tenth of the training part. The reported loss is on the last tenth of the whole text.
It ends with the share of the steps in which t_attention reaches the final loss of dot_product.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from runs import Runs
from steps_to_loss import share_of_steps
from sweep import CONTENDERS, Trial, sweep, sweep_parser
from transformers import AutoModelForCausalLM

from modeling_tattention.configuration.recipe import Recipe, load_recipe
from modeling_tattention.tasks.lm import train_lm


def run(text_file: Path, steps: int, trial: Trial) -> dict[str, float]:
    text = text_file.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        corpus, output = Path(folder, "text.txt"), Path(folder, "model")
        corpus.write_text(text[: int(0.9 * len(text))] if trial.searching else text, encoding="utf-8")
        training: dict[str, Any] = {"learning_rate": trial.rate, "seed": trial.seed, "max_steps": steps, "bf16": False}
        training |= {"eval_strategy": "no", "save_strategy": "no", "disable_tqdm": True}
        changes = Recipe(data={"train": str(corpus)}, model=CONTENDERS[trial.contender], training=training)
        metrics = train_lm(load_recipe("shakespeare-char").overridden_by(changes), output)
        return {"loss": metrics["loss"], "weights": AutoModelForCausalLM.from_pretrained(output).num_parameters()}


if __name__ == "__main__":
    parser = sweep_parser(__doc__, "shakespeare", rates=[1.5e-3, 3e-3, 6e-3], steps=2000)
    parser.add_argument("text", type=Path, help="tiny Shakespeare's input.txt")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    args = parser.parse_args()
    final = sweep(partial(run, args.text, args.steps), args, "loss", args.contenders, extra_rates=1)
    if {"t_attention", "dot_product"} <= final.keys():
        runs, pair = Runs(args, steps=args.steps), (final["t_attention"], final["dot_product"])
        print(f"\nShare of the steps: {share_of_steps(runs, partial(run, args.text), args.steps, *pair):.2f}")
