"""Trains the models of a comparison on the same text, and keeps each finished run in the output folder."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import set_seed

from modeling_tattention.configuration.migration import COMPARISON_VERSION, migrated_comparison
from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.tasks.comparison import ladder, report
from modeling_tattention.tasks.comparison.contenders import OURS, REFERENCE, contenders, llama
from modeling_tattention.tasks.comparison.counts import score_counts
from modeling_tattention.tasks.lm import setup
from modeling_tattention.tasks.lm.data import TextData, fingerprint
from modeling_tattention.tasks.lm.evaluate import check_context_fits, memory_of
from modeling_tattention.tasks.lm.trial import HeldOut, timed_run
from modeling_tattention.training.arguments import training_arguments
from modeling_tattention.training.devices import CPU, choose_device, clock, describe_device, tell_of_idle_gpus
from modeling_tattention.training.folder import RunFolder
from modeling_tattention.training.options import checked_options
from modeling_tattention.training.placement import Verdict, for_training
from modeling_tattention.training.starting_point import new_tokenizer
from tattention_runtime.data.text.corpus import Corpus
from tattention_runtime.data.text.encoding import opening_id, separator_id
from tattention_runtime.data.text.windows import TrainingWindows
from tattention_runtime.errors import InputError
from tattention_runtime.file_list import DRAFT
from tattention_runtime.lm_scoring import encode_enough

logger = logging.getLogger(__name__)

RESULTS_FILE, PLOT_FILE = "comparison.json", "comparison.png"
CURVE_POINTS, CURVE_TOKENS = 8, 8192
UNUSED = ("default_steps", "max_steps", "keep_best", "hub_token")  # of `training`
MOST_DEFAULT_STEPS, LEAST_DEFAULT_STEPS, MOST_DEFAULT_PASSES = 4000, 50, 3


def compare(
    ours: Recipe,
    reference: Recipe,
    output: str | Path,
    *,
    mixers: Sequence[str] = (),
    others: Sequence[str] = (),
    max_steps: int | None = None,
    seeds: int = 2,
    lengths: Sequence[float] = (),
    device: str = "auto",
) -> dict[str, Any]:
    """Returns what it saves in `output`: conditions, runs and a summary. Runs found there are not repeated.

    `ours` holds the data, which all share. `others` name recipes, and the other keywords are the command's flags.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("a comparison times one process: run it without torchrun")
    folder, chosen = RunFolder(output), choose_device(device)
    recipes = contenders(ours, reference, mixers, others)
    data = TextData(**checked_options("data", ours.data, TextData))
    for recipe in recipes.values():  # a mistake is found before any work
        check_context_fits(setup.lm_config(recipe, data), setup.window_length(recipe, data))
        training_arguments(recipe.training, folder.path, chosen, steps=1)
    with folder.locked():
        for source in filter(None, (data.train, data.eval)):
            folder.refuse_among_data(source)
        saved = _Saved(folder.path)
        data = replace(data, **saved.content["data"] | dict(ours.data))
        train_text, eval_text = data.read()
        if device == "auto" and chosen != CPU:
            chosen = _faster_device(recipes[OURS], data, max_steps or MOST_DEFAULT_STEPS, saved, chosen).announced()
        tell_of_idle_gpus(chosen, "a comparison times one process")
        conditions = {"text": fingerprint(train_text, eval_text), "hardware": describe_device(chosen)}
        conditions |= {"torch": torch.__version__, "transformers": transformers.__version__}
        conditions |= {name: str(getattr(data, name) or "default") for name in ("tokenizer", "context_length", "bos")}
        saved.require(conditions, recipes)
        trials = _Trials(recipes, data, train_text, eval_text, chosen, saved)
        steps = max_steps or trials.default_steps()
        runs = [run for seed in range(seeds) for run in _one_seed(trials, lengths, steps, seed)]
        summary = report.summarise(runs, steps, trials.counts())
        report.save_plot(runs, summary, draft := folder.path / f"{DRAFT}{PLOT_FILE}")
        saved.write(**summary)
        draft.replace(folder.path / PLOT_FILE)
    logger.info("saved %s and %s in %s", RESULTS_FILE, PLOT_FILE, folder.path)
    return {"conditions": conditions, **summary, "runs": runs}


def _faster_device(ours: Recipe, data: TextData, steps: int, saved: "_Saved", gpu: torch.device) -> Verdict:
    """All models train on one device, which ours chooses."""
    if hardware := saved.content["conditions"].get("hardware"):
        return Verdict(CPU if hardware == describe_device(CPU) else gpu, "the comparison began there")
    if "use_cpu" in ours.training:
        return Verdict(CPU if ours.training["use_cpu"] else gpu, "training.use_cpu says so")
    sizes = {"vocab_size": 257} if data.tokenizer == "char" else {}  # characters are about as many as bytes
    return for_training(*setup.stand_in(ours, data, ours.training["per_device_train_batch_size"], **sizes), steps, gpu)


def _one_seed(trials: "_Trials", lengths: Sequence[float], steps: int, seed: int) -> list[dict[str, Any]]:
    runs = [trials.run(REFERENCE, steps, seed)]
    for name in [name for name in trials.recipes if name != REFERENCE]:
        own = [trials.run(name, n, seed) for n in sorted({ladder.steps_of(share, steps) for share in lengths or [1]})]
        goal = runs[0]["bits_per_byte"]
        while not lengths and (length := ladder.next_length(report.points(own), goal, steps)):
            own.append(trials.run(name, length, seed))
        runs += own
    return runs


class _Saved:
    """The results file. A run in it counts only under the conditions and the recipe that it was made with."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / RESULTS_FILE
        self.content: Any = {"format_version": COMPARISON_VERSION}
        self.content |= {"conditions": {}, "data": {}, "recipes": {}, "is_closed": False, "counts": None, "runs": []}
        if self.path.exists() or (folder / PLOT_FILE).exists():
            try:
                found = migrated_comparison(json.loads(self.path.read_bytes()))
                self.content = {name: found[name] for name in self.content} | found
            except (OSError, ValueError, KeyError, TypeError):
                cause = "holds files of that name that no comparison wrote"
                raise InputError(f"{folder} {cause}: use another --output") from None
        self.is_closed = self.content["is_closed"]  # it can be shown, but takes no more runs

    def require(self, conditions: dict[str, Any], recipes: dict[str, Recipe]) -> None:
        """Records the conditions and recipes, and refuses a file that has others."""
        settings = {name: _settings(vars(recipe)) for name, recipe in recipes.items() if not self.is_closed}
        known = self.content["conditions"] | {name: _settings(one) for name, one in self.content["recipes"].items()}
        for name, value in json.loads(json.dumps(conditions | settings)).items():
            if known.get(name, value) != value:
                what = f"other settings for {name}" if name in settings else f"another {name}"
                raise InputError(f"{self.path.parent} holds a comparison with {what}: use another --output")
        self.content |= {"conditions": conditions, "recipes": self.content["recipes"] | settings}

    def write(self, **summary: Any) -> None:
        """An earlier summary stays, as its plot does, until there is a new one."""
        head = json.dumps({name: value for name, value in self.content.items() if name != "runs"} | summary)
        draft = self.path.with_name(f"{DRAFT}{RESULTS_FILE}")  # an interruption must not cost the finished runs
        draft.write_text(f'{head[:-1]},\n"runs": [\n' + ",\n".join(map(json.dumps, self.content["runs"])) + "\n]}\n")
        draft.replace(self.path)


def _settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """Returns those entries of a recipe on which a trial depends."""
    training = {name: value for name, value in recipe["training"].items() if name not in UNUSED and value is not None}
    return {"preset": recipe["preset"], "model": dict(recipe["model"]), "training": training}


class _Tokens(NamedTuple):
    train: np.ndarray
    validation: HeldOut
    fields: dict[str, Any]  # of a config


class _Trials:
    def __init__(
        self,
        recipes: dict[str, Recipe],
        data: TextData,
        train_text: Corpus,
        eval_text: Corpus,
        device: torch.device,
        saved: _Saved,
    ) -> None:
        self.recipes, self.data, self.device, self.saved = recipes, data, device, saved
        self.windowed = {
            name: replace(data, context_length=self._own_length(recipe)) for name, recipe in recipes.items()
        }
        self.configs = {name: setup.lm_config(recipe, self.windowed[name]) for name, recipe in recipes.items()}
        by_size: dict[int, _Tokens] = {}
        for name, config in self.configs.items():
            if config.vocab_size not in by_size:
                tokenizer = new_tokenizer(data.tokenizer, train_text, config.vocab_size, recipes[name].model)
                opener = None if data.bos is False else opening_id(tokenizer)
                train = encode_enough(train_text, tokenizer, opener, at_least=max(map(self.length, recipes)) + 1)
                held_out = encode_enough(eval_text, tokenizer, opener, at_least=1)
                validation = HeldOut(held_out, eval_text.num_bytes, separator_id(tokenizer), opener)
                by_size[config.vocab_size] = _Tokens(
                    train, validation, setup.text_fields(tokenizer, recipes[name].model)
                )
                sizes = f"{len(train):,} tokens to train on, {len(held_out):,} to validate on"
                logger.info("%s: %s, of a vocabulary of %s", train_text.name, sizes, f"{len(tokenizer):,}")
        self.tokens = {name: by_size[config.vocab_size] for name, config in self.configs.items()}

    def length(self, name: str) -> int:
        return setup.window_length(self.recipes[name], self.windowed[name])

    def _own_length(self, recipe: Recipe) -> int:
        """A model's own context goes before the one that all share."""
        own, ours = (one.model.get("max_position_embeddings") for one in (recipe, self.recipes[OURS]))
        return setup.window_length(recipe, self.data) if own in (None, ours) else own

    def default_steps(self) -> int:
        """More passes over a small text would overfit, and a reference that has overfitted is easy to beat."""
        batch = self.recipes[REFERENCE].training["per_device_train_batch_size"]
        windows = MOST_DEFAULT_PASSES * len(self.tokens[REFERENCE].train) // self.length(REFERENCE)
        return min(MOST_DEFAULT_STEPS, max(LEAST_DEFAULT_STEPS, windows // batch))

    def counts(self) -> dict[str, float] | None:
        """Returns the score and the time of plain counts, on our model's tokens."""
        if self.saved.content["counts"] is None and not self.saved.is_closed:
            train, held_out, fields = self.tokens[OURS]
            self.saved.content["counts"] = score_counts(train, held_out, fields["vocab_size"])
        return self.saved.content["counts"]

    def run(self, name: str, steps: int, seed: int) -> dict[str, Any]:
        trial = {"model": name, "steps": steps, "seed": seed}
        run = next((run for run in self.saved.content["runs"] if trial.items() <= run.items()), None)
        if run is None and self.saved.is_closed:
            cause = "holds a comparison that was scored in separate windows, with which new runs cannot be compared"
            raise InputError(f"{self.saved.path.parent} {cause}: use another --output")
        if run is None:
            logger.info("training %s for %s steps, seed %d", name, f"{steps:,}", seed)
            self.saved.content["runs"].append(run := trial | self._train(name, steps, seed))
            self.saved.write()
        logger.info(
            "%s, %s steps, seed %d: %.3f bits per byte in %.0f s",
            name,
            f"{steps:,}",
            seed,
            run["bits_per_byte"],
            run["seconds"],
        )
        return run

    def _train(self, name: str, steps: int, seed: int) -> dict[str, Any]:
        recipe, (tokens, text, fields) = self.recipes[name], self.tokens[name]
        length, memory = self.length(name), memory_of(self.configs[name])
        options = {**recipe.training, "max_steps": steps, "seed": seed}
        args = training_arguments(options, self.saved.path.parent, self.device)
        windows = TrainingWindows(tokens, length, args.train_batch_size, text.opener, memory)
        set_seed(seed)
        started = clock(self.device)
        if name == REFERENCE:
            model = llama(setup.lm_config(recipe, self.windowed[name], **fields))
        else:
            model = setup.new_model(recipe, self.windowed[name], fields, args, windows, steps)
        building = clock(self.device) - started  # which includes counting the n-grams

        def sampled_score() -> float:
            return round(text.bits_per_byte(text.loss(model, length, CURVE_TOKENS)), 4)

        timing = timed_run(model, options, windows, self.device, sampled_score, CURVE_POINTS)
        table = getattr(model.base_model, "embed_ngrams", None)
        return {
            "bits_per_byte": round(text.score(model, length)["bits_per_byte"], 4),
            "seconds": round(building + timing.seconds, 3),
            "tokens": steps * args.train_batch_size * args.gradient_accumulation_steps * length,
            "weights": model.num_parameters(),
            "table_weights": 0 if table is None else table.weight.numel(),
            "bf16": timing.bf16,
            "curve": [[step, round(building + seconds, 3), value] for step, seconds, value in timing.curve],
        }
