"""t5-small with Wiener scores, beside T5 itself: as `tattention convert` leaves it, exported, and fine-tuned.

    python scripts/studies/pretrained_wiener.py WMT14 MULTI30K [--parts NAME ...] [--minutes N]

WMT14 holds newstest2013 and newstest2014, and MULTI30K the raw train, val and test_2016_flickr files, in .en and .fr.
Models and translations are kept in --work, so a stopped run goes on. Times are by the clock: run nothing else.

gains   Reads the references of random sentences of newstest2013, for each pair of gains a and c. "Scores" is the RMS
        difference between the Wiener scores and q·k, as a share of q·k's own spread, with each query's mean taken from
        both. "Attention" is the share of a query's attention that goes to other keys. Both are means over all heads.
news    newstest2014 with four beams, cut into sentences as by `tattention evaluate`. The interval holds 95% of
        the differences from T5 over resampled test sets.
speed   Random sentences of newstest2014, one at a time and with four beams, through each contender in turn.
        For one thread, set OMP_NUM_THREADS=1.
tuned   `train translation --model --max-time` with its defaults. T5 then takes as many steps on the same batches, in
        the same precision, and without dropout, as the converted model has none. Both are scored on test_2016_flickr
        with four beams. The BLEU that a training reports is by the model's own search, which for T5 is greedy.
"""

import json
import random
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from kept_search import BEAMS, check_search, translate_checkpoint, translate_export
from multi30k import TEST_SPLIT, sides
from runs import study_parser, table
from sacrebleu.metrics import BLEU
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, TrainerState

from modeling_tattention import convert_model, train
from modeling_tattention.tasks.conversion.gains import carriers, log_probabilities
from modeling_tattention.tasks.export.export import export_model
from modeling_tattention.tasks.translation.predict import search_batch
from modeling_tattention.training.folder import RunFolder
from modeling_tattention.training.stopping import validation_losses
from tattention_runtime import ExportedModel
from tattention_runtime.data.parallel.pairs import Pair, read_parallel
from tattention_runtime.data.parallel.scores import translation_scores
from tattention_runtime.sentences import T5_PREFIX

ORIGINAL, T5, WIENER, INT8 = "google-t5/t5-small", "T5", "Wiener", "Wiener, exported in int8"
CONTENDERS = [T5, WIENER, INT8]
GAINS = [(1, 0.03), (1, 0.1), (2, 0.1), (1, 0.15), (1, 0.2), (1.5, 0.2), (1, 0.3), (1, 0.5)]
GAIN_SENTENCES, BATCH, TIMED_SENTENCES, RESAMPLES = 160, 16, 100, 1000


class Study:
    def __init__(self, args: Any) -> None:
        self.args, self.work = args, args.work
        self.results = json.loads(args.json.read_text()) if args.json.exists() else {}

    def result(self, part: str, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if name not in self.results.get(part, {}):
            self.work.mkdir(parents=True, exist_ok=True)
            found = {key: float(f"{x:.5g}") if isinstance(x, float) else x for key, x in measure().items()}
            self.results.setdefault(part, {})[name] = found
            self.args.json.write_text(json.dumps(self.results, indent=1) + "\n")
        return self.results[part][name]

    def source(self, name: str) -> str:
        """Returns where a contender lies, and makes it if need be."""
        if name == T5:
            return ORIGINAL
        folder = self.work / {WIENER: "converted", INT8: "int8"}[name]
        if not folder.exists():
            self.results.get("made", {}).pop(name, None)
            if name == WIENER:
                self.result("made", name, partial(timed, convert_model, ORIGINAL, folder, prefix=T5_PREFIX))
            else:
                self.result("made", name, partial(timed, export_model, self.source(WIENER), str(folder), int8=True))
        return str(folder)

    def gains(self) -> str:
        def measure(gains: tuple[float, float]) -> dict[str, float]:
            model = load(self.source(WIENER))[0]
            model.config.wiener_carrier = list(gains)
            return predictions(model, self.news_batches) | score_distances(model, self.news_batches[::3])

        found = {f"{a:g}, {c:g}": partial(measure, (a, c)) for a, c in GAINS}
        rows = [
            (
                name,
                f"{x['loss'] / x['t5_loss'] - 1:+.2%}",
                f"{x['divergence']:.4f}",
                f"{x['scores']:.0%}",
                f"{x['attention']:.1%}",
            )
            for name, x in ((name, self.result("gains", name, found[name])) for name in found)
        ]
        return table(("a, c", "Loss", "Divergence", "Scores", "Attention"), rows)

    def news(self) -> str:
        def measure(name: str) -> dict[str, Any]:
            pairs = self.pairs("newstest2014")
            own, of_t5 = (self.translations(self.source(one), one, pairs) for one in (name, T5))
            return compared(own, of_t5, pairs)

        return scores_table({name: self.result("news", name, partial(measure, name)) for name in self.args.contenders})

    def speed(self) -> str:
        def measure() -> dict[str, float]:
            exported = ExportedModel(self.source(INT8))
            runs = {name: partial(generate_one, *load(self.source(name))) for name in (T5, WIENER)}
            turns: dict[str, Any] = runs | {INT8: lambda line: exported.translate([line], whole_lines=True)}
            seconds: dict[str, float] = {}
            for number, pair in enumerate(random.Random(0).sample(self.pairs("newstest2014"), 1 + TIMED_SENTENCES)):
                for name, run in turns.items():
                    start = time.perf_counter()
                    run(pair.source)
                    seconds[name] = seconds.get(name, 0.0) + (time.perf_counter() - start) * bool(number)  # warm
            return {name: total / TIMED_SENTENCES for name, total in seconds.items()}

        seconds = self.result("speed", "seconds", measure)
        rows = [(name, f"{own:.2f}", f"{own / seconds[T5]:.2f}") for name, own in seconds.items()]
        return table(("Model", "Seconds a sentence", "In T5's time"), rows)

    def tuned(self) -> str:
        part = f"{self.args.minutes:g} minutes"
        folders = {name: self.work / f"{name}, {part}" for name in (T5, WIENER)}

        def fine_tune(name: str, **how: Any) -> dict[str, Any]:
            for key, split in (("train", "train"), ("eval", "val")):
                how[key], how[f"{key}_target"] = sides(self.args.multi30k, split)
            how |= {"model": self.source(name), "output": folders[name], "prefix": T5_PREFIX, "overwrite": True}
            return timed(train, "translation", **how) | record_of(folders[name])

        def measure(name: str) -> dict[str, Any]:
            pairs = list(read_parallel(*sides(self.args.multi30k, TEST_SPLIT)))
            own, of_t5 = (self.translations(str(folders[one]), folders[one].name, pairs) for one in (name, T5))
            return compared(own, of_t5, pairs)

        ours = self.result(part, f"{WIENER}, training", partial(fine_tune, WIENER, max_time=60 * self.args.minutes))
        alike = {"model.dropout_rate": 0.0, "training.bf16": ours["bf16"]}
        self.result(part, f"{T5}, training", partial(fine_tune, T5, max_steps=ours["steps"], settings=alike))
        return scores_table({name: self.result(part, name, partial(measure, name)) for name in folders})

    def pairs(self, name: str) -> list[Pair]:
        return list(read_parallel(*sides(self.args.wmt14, name)))

    def translations(self, source: str, name: str, pairs: list[Pair]) -> list[str]:
        lines, file = [pair.source for pair in pairs], self.work / f"{name}.jsonl"
        if name == INT8:
            return translate_export(ExportedModel(source), lines, file)
        model, tokenizer = load(source)
        if not file.exists():
            check_search(model, tokenizer, [tokenizer.encode(T5_PREFIX + line) for line in lines[:4]])
        return translate_checkpoint(model, tokenizer, lines, T5_PREFIX, file)

    @cached_property
    def news_batches(self) -> list[tuple[dict[str, Any], Any, Any]]:
        """Holds the inputs, the labels and T5's log-probabilities of each batch."""
        (t5, tokenizer), batches = load(ORIGINAL), []
        pairs = sorted(random.Random(0).sample(self.pairs("newstest2013"), GAIN_SENTENCES), key=lambda x: len(x.target))
        for start in range(0, len(pairs), BATCH):
            sources, targets = zip(*pairs[start : start + BATCH], strict=True)
            texts = [T5_PREFIX + source for source in sources]
            batch = dict(tokenizer(texts, text_target=list(targets), padding=True, return_tensors="pt"))
            is_real = (labels := batch.pop("labels")) != tokenizer.pad_token_id
            batch["decoder_input_ids"] = t5.prepare_decoder_input_ids_from_labels(labels)
            batch["decoder_attention_mask"] = is_real.long()
            batches.append((batch, labels[is_real], log_probabilities(t5, batch)))
        return batches


def load(source: str) -> tuple[Any, Any]:
    model = AutoModelForSeq2SeqLM.from_pretrained(source).requires_grad_(False)
    return model, AutoTokenizer.from_pretrained(source)


def timed(function: Callable[..., dict[str, Any]], *arguments: Any, **options: Any) -> dict[str, Any]:
    start = time.perf_counter()
    return function(*arguments, **options) | {"seconds": time.perf_counter() - start}


def record_of(folder: Path) -> dict[str, Any]:
    """Returns the steps, the precision and the last validation loss of a finished run."""
    run = RunFolder(folder)
    checkpoint, steps = run.last_checkpoint()
    losses = validation_losses(TrainerState.load_from_json(f"{checkpoint}/trainer_state.json"))
    return {"steps": steps, "bf16": run.saved_recipe().training.get("bf16", False), "loss": losses[steps]}


def generate_one(model: Any, tokenizer: Any, line: str) -> str:
    ids = torch.tensor([tokenizer.encode(T5_PREFIX + line)])
    return tokenizer.decode(search_batch(model, tokenizer, ids, BEAMS)[0], skip_special_tokens=True)


def predictions(model: Any, batches: list[Any]) -> dict[str, float]:
    """Returns means over the tokens, in nats."""
    sums = torch.zeros(3)
    for batch, labels, expected in batches:
        actual = log_probabilities(model, batch)
        losses = [-logs.gather(1, labels[:, None]).sum() for logs in (actual, expected)]
        sums += torch.stack([*losses, (expected.exp() * (expected - actual)).sum()])
    means = (sums / sum(len(labels) for _, labels, _ in batches)).tolist()
    return dict(zip(("loss", "t5_loss", "divergence"), means, strict=True))


def score_distances(model: Any, batches: list[Any]) -> dict[str, float]:
    """Compares each head's Wiener scores with the dot products of the same queries and keys."""
    keys: dict[Any, torch.Tensor] = {}
    found = []

    def compare(layer: Any, scores: Any, inputs: Any) -> None:
        query, features, _, mask = inputs
        key = keys[layer.k_proj].unflatten(-1, (-1, scores.width)).transpose(1, 2)
        wiener, dot = scores._queries(query.transpose(1, 2), features) @ features.mT, query @ key.mT
        bias = torch.zeros(()) if mask is None else mask if mask.is_floating_point() else torch.where(mask, 0, -1e30)
        seen = (bias > -1e9).expand_as(dot)

        def spread(x: torch.Tensor) -> torch.Tensor:
            mean = (x * seen).sum(-1, keepdim=True) / seen.sum(-1, keepdim=True)
            return ((x - mean) * seen).square().sum((0, 2, 3)).sqrt()

        moved = ((wiener + bias).softmax(-1) - (dot + bias).softmax(-1)).abs().sum(-1) / 2
        found.append([float((spread(wiener - dot) / spread(dot)).mean()), float(moved.mean())])

    for layer in carriers(model):
        layer.k_proj.register_forward_hook(lambda module, _, output: keys.update({module: output}))
        layer.scores.register_forward_pre_hook(partial(compare, layer))
    for batch, _, _ in batches:
        for row in range(0, BATCH, 4):  # alone, so that no padding counts
            source, target = (batch[f"{side}attention_mask"][row].bool() for side in ("", "decoder_"))
            ids = batch["input_ids"][row, source][None], batch["decoder_input_ids"][row, target][None]
            model.model(ids[0], decoder_input_ids=ids[1], use_cache=False)
    return dict(zip(("scores", "attention"), np.mean(found, axis=0).tolist(), strict=True))


def compared(translations: list[str], of_t5: list[str], pairs: list[Pair]) -> dict[str, Any]:
    references, bleu = [pair.target for pair in pairs], BLEU(force=True)
    counts = [np.array(bleu._extract_corpus_statistics(texts, [references])) for texts in (translations, of_t5)]
    gaps = []
    for rows in np.random.default_rng(0).integers(len(pairs), size=(RESAMPLES, len(pairs))):
        ours, theirs = (bleu._compute_score_from_stats(own[rows].sum(0).tolist()).score for own in counts)
        gaps.append(ours - theirs)
    low, high = np.percentile(gaps, [2.5, 97.5]).tolist()
    equal = [one.replace(" ", "") == other.replace(" ", "") for one, other in zip(translations, of_t5, strict=True)]
    return translation_scores(translations, references) | {"low": low, "high": high, "equal": float(np.mean(equal))}


def scores_table(results: dict[str, dict[str, Any]]) -> str:
    rows = []
    for name, x in results.items():
        gap = f"{x['bleu'] - results[T5]['bleu']:+.2f} ({x['low']:+.2f} to {x['high']:+.2f})", f"{x['equal']:.0%}"
        rows.append((name, f"{x['bleu']:.2f}", f"{x['chrf']:.2f}", *(("", "") if name == T5 else gap)))
    return table(("Model", "BLEU", "chrF", "BLEU beside T5's", "Lines equal to T5's"), rows)


def main() -> None:
    parts, parser = ["gains", "news", "speed", "tuned"], study_parser(__doc__, "pretrained_wiener")
    parser.add_argument("wmt14", type=Path)
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="on news, with T5")
    parser.add_argument("--minutes", type=float, default=12, help="of fine-tuning")
    parser.add_argument("--work", type=Path, default=Path("runs/pretrained_wiener"), help="for models and translations")
    study = Study(args := parser.parse_args())
    for part in args.parts:
        print(getattr(study, part)(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
