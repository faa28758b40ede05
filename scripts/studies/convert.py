"""SmolLM2 with 0, 4 and 8 of its layers swapped to t_attention, against removing the attention of those 8.

    python scripts/studies/convert.py FOLDER [--stages exactness perplexity long_perplexity speed]

FOLDER holds WikiText-2's train, valid and test files. Layers are chosen and distilled on train; test is only scored.
Each result is saved as it comes, and a rerun goes on from there. Leave the machine idle for the speed stage.

Every row has the same fit and distillation, under bf16 autocast. The rate was the better of 3e-4 and 1.5e-3 on valid,
for t_attention and for the control, which keeps a function of each channel and mixes no tokens. Perplexity is on the
first 20,000 tokens in windows of 512, and the long one on 8,192 in windows of 2,048. Cache and speed are in fp32, for a
prompt of 512 tokens and 16 new ones. The published times are of one thread of an AMD EPYC (Zen 4).
"""

import argparse
import json
import logging
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from modeling_tattention.tasks.conversion.convert import convert_model
from modeling_tattention.tasks.conversion.distillation import WindowBatches
from modeling_tattention.tasks.conversion.selection import cheapest_layers
from modeling_tattention.tasks.conversion.swap import DEFAULT_CONTEXT_LENGTH, SELECTION_TOKENS
from modeling_tattention.tasks.lm.evaluate import score_windows
from tattention_runtime.data.text.corpus import read_corpus
from tattention_runtime.data.text.encoding import encode_corpus, separator_id
from tattention_runtime.data.text.windows import EvaluationWindows

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from measure import environment

# The first so many test tokens, in windows of such a length. The second are longer than those of the distillation.
PERPLEXITIES = {"perplexity": (20_000, DEFAULT_CONTEXT_LENGTH), "long_perplexity": (8192, 2048)}
NEW_TOKENS, SPEED_ROUNDS = 16, 3
CPU = torch.device("cpu")
# The number of layers swapped, and the settings.
ROWS: dict[str, tuple[int, dict[str, Any]]] = {
    "original": (0, {}),
    "t_attention-8": (8, {}),
    "removed-8": (8, {"model.t_attention_attends": False, "model.temporal_kernel": 1}),  # no token sees another
    "t_attention-4": (4, {}),
}


class Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.tokenizer = args, AutoTokenizer.from_pretrained(args.model)
        conditions = environment(CPU) | {"model": args.model, "steps": args.steps}
        self.saved: dict[str, Any] = json.loads(args.json.read_text()) if args.json.exists() else {}
        if self.saved.setdefault("conditions", conditions) != conditions:
            raise SystemExit(f"{args.json} holds results from other conditions: choose another --json and --models")

    def once(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self.saved:
            self.saved[name] = measure()
            self.args.json.parent.mkdir(parents=True, exist_ok=True)
            lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in self.saved.items())
            draft = self.args.json.with_suffix(".tmp")
            draft.write_text(f"{{\n{lines}\n}}\n")
            draft.replace(self.args.json)
        return self.saved[name]

    def text(self, split: str) -> str:
        return str(min(self.args.folder.glob(f"*{split}*")))

    def tokens(self, split: str) -> np.ndarray:
        return encode_corpus(read_corpus(self.text(split)), self.tokenizer)

    def model(self, row: str) -> Any:
        self.once(f"conversion of {row}", partial(self.convert, row))
        return AutoModelForCausalLM.from_pretrained(self.args.models / row, dtype=torch.float32)

    def choose_layers(self) -> dict[str, Any]:
        """As `--cheapest` does. The search is greedy, so one run serves every row."""
        model = self.model("original")
        windows = WindowBatches(self.tokenizer, DEFAULT_CONTEXT_LENGTH).inputs(self.tokens("train"), SELECTION_TOKENS)
        start = time.process_time()
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            order = cheapest_layers(model, windows, max(count for count, _ in ROWS.values()))
        return {"order": order, "cpu_minutes": (time.process_time() - start) / 60}

    def convert(self, row: str) -> dict[str, Any]:
        """A distillation that was cut off starts again, so that its CPU time is that of one whole run."""
        count, settings = ROWS[row]
        swap: dict[str, Any] = {}
        if count:
            training = {"use_cpu": True, "bf16": True, "eval_strategy": "no", "save_strategy": "no"}
            settings = settings | {f"training.{name}": value for name, value in training.items()}
            swap = {"train": self.text("train"), "max_steps": self.args.steps}
            swap["layers"] = self.once("choice", self.choose_layers)["order"][:count]
            swap["settings"] = settings | {"data.eval": self.text("valid")}
        start = time.process_time()
        result = convert_model(self.args.model, self.args.models / row, overwrite=True, **swap)
        return result | {"cpu_minutes": (time.process_time() - start) / 60}

    @torch.no_grad()
    def exactness(self) -> dict[str, Any]:
        models = AutoModelForCausalLM.from_pretrained(self.args.model, dtype=torch.float32), self.model("original")
        ids = torch.from_numpy(self.tokens("test")[None, 1:1025].astype(np.int64))
        theirs, ours = (model(ids, use_cache=False).logits for model in models)
        chat = [{"role": "user", "content": "Explain in a few sentences why the sky is blue."}]
        texts = []
        for model in models:
            tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
            prompt: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            texts.append(model.generate(**prompt, max_new_tokens=64, do_sample=False)[0].tolist())
        return {
            "tokens": ids.numel(),
            "largest_logit_difference": float((theirs - ours).abs().max()),
            "greedy_tokens": len(texts[0]) - prompt["input_ids"].numel(),
            "same_greedy_text": texts[0] == texts[1],
        }

    def perplexity(self, row: str, count: int, length: int) -> float:
        model, separator = self.model(row), separator_id(self.tokenizer)
        tokens = np.append(self.tokens("test")[: count + 1], separator)
        with torch.autocast("cpu", torch.bfloat16):
            return score_windows(model, EvaluationWindows(tokens, length, separator), 1)["perplexity"]

    @torch.no_grad()
    def speed(self) -> dict[str, dict[str, float]]:
        """The models take turns, so that a change in the machine's load hits them all."""
        models = {row: self.model(row) for row in ROWS}
        prompt = torch.from_numpy(self.tokens("valid")[None, :DEFAULT_CONTEXT_LENGTH].astype(np.int64))
        rounds = [{row: _read_and_write(model, prompt) for row, model in models.items()} for _ in range(SPEED_ROUNDS)]
        return {
            row: {name: statistics.median(each[row][name] for each in rounds) for name in figures}
            for row, figures in rounds[0].items()
        }


def _read_and_write(model: Any, prompt: torch.Tensor) -> dict[str, float]:
    start = time.perf_counter()
    output = model(prompt, use_cache=True, logits_to_keep=1)
    read = time.perf_counter()
    cache_bytes = _bytes_in([vars(layer) for layer in output.cache.layers])
    for _ in range(NEW_TOKENS):
        output = model(output.logits.argmax(-1), cache=output.cache)
    return {
        "cache_bytes": cache_bytes,
        "prompt_tokens_per_second": prompt.numel() / (read - start),
        "new_tokens_per_second": NEW_TOKENS / (time.perf_counter() - read),
    }


def _bytes_in(held: Any) -> int:
    if isinstance(held, dict | list):
        return sum(map(_bytes_in, held.values() if isinstance(held, dict) else held))
    return held.nbytes if isinstance(held, torch.Tensor) else 0


def print_table(saved: dict[str, Any]) -> None:
    """A figure that has not been measured yet is left blank."""
    print("| Model | Perplexity | At 2,048 | Weights | Cache | Prompt tokens/s | New tokens/s | CPU minutes |")
    print("|---" * 8 + "|")
    for row in ROWS:
        cells = []
        for name in PERPLEXITIES:
            value = saved.get(f"{name} of {row}")
            cells.append(f"{value:.2f} ({value / saved[f'{name} of original'] - 1:+.1%})" if value else "")
        conversion, speed = saved.get(f"conversion of {row}"), saved.get("speed", {}).get(row)
        cells.append(f"{conversion['weights'] / 1e6:.1f}M" if conversion else "")
        cells.append(f"{speed['cache_bytes'] / 2**20:.1f} MiB" if speed else "")
        cells += [f"{speed[f'{kind}_tokens_per_second']:.1f}" if speed else "" for kind in ("prompt", "new")]
        cells.append(f"{conversion['cpu_minutes']:.1f}" if conversion else "")
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    stages = ["exactness", *PERPLEXITIES, "speed"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--models", type=Path, default=Path("runs/convert"), help="for the models, which it overwrites")
    parser.add_argument("--json", type=Path, default=Path("runs/convert.json"), help="results; a rerun resumes from it")
    study = Study(parser.parse_args())
    logging.basicConfig(format="%(message)s")
    logging.getLogger("modeling_tattention").setLevel(logging.INFO)
    if "exactness" in study.args.stages:
        print(study.once("exactness", study.exactness))
    for stage, sizes in PERPLEXITIES.items():
        for row in ROWS if stage in study.args.stages else ():
            study.once(f"{stage} of {row}", partial(study.perplexity, row, *sizes))
    if "speed" in study.args.stages:
        study.once("speed", study.speed)
    print_table(study.saved)
