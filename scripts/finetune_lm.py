"""Trains a causal language model on a text file, with the stock APIs of transformers and evaluate.

    python scripts/finetune_lm.py runs/demo my_text.txt runs/tuned
    python scripts/finetune_lm.py runs/demo my_text.txt runs/new --preset quick

The first fine-tunes a model. The second takes only its tokenizer, and trains a new model as well as the command does.
"""

import argparse
import copy
import math
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    EvalPrediction,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

# This import also registers the models with the Auto classes.
from modeling_tattention import Shampoo, TAttentionConfig, TAttentionForCausalLM, load_metric

PASSES = 6  # over the text, at most, for a new model

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a folder or a Hub id")
parser.add_argument("text", type=Path, help="a UTF-8 text file; a tenth is held out, in pieces from all over it")
parser.add_argument("output", type=Path, help="a new folder")
parser.add_argument("--preset", help="train a new model of this size, such as quick, with the tokenizer of `model`")
parser.add_argument("--max-steps", type=int, help="default: 300, or up to 2000 for a new model")
parser.add_argument("--learning-rate", type=float, help="default: 3e-4, or 4e-3 for a new model")
parser.add_argument("--shampoo", action="store_true", help="in place of AdamW; for long runs on much new text")
args = parser.parse_args()
if args.output.exists() and any(args.output.iterdir()):
    parser.exit(1, f"{args.output} is not empty\n")
if not args.text.is_file():
    parser.exit(1, f"{args.text}: no such file\n")

tokenizer = AutoTokenizer.from_pretrained(args.model)
set_seed(42)
model: Any
if args.preset:
    model = TAttentionForCausalLM(TAttentionConfig.from_preset(args.preset, vocab_size=len(tokenizer)))
else:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

# If the tokenizer opens a text with a token such as BOS, the model rests its attention there: so each window gets it.
opening = [first] if (first := tokenizer.encode("a")[0]) != tokenizer.encode("a", add_special_tokens=False)[0] else []
config = model.config.get_text_config()
context = getattr(config, "attention_span", None) or getattr(config, "max_position_embeddings", 512)
length = min(context, 512) - len(opening)
text = args.text.read_text(encoding="utf-8-sig")
ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
if len(ids) < 2 * length:
    parser.exit(1, f"{args.text} is too short: it has {len(ids)} tokens, and two windows need {2 * length}\n")


# Our models look for matches in the text before a window, so that comes along. -1 stands for no token.
memory = getattr(config, "match_reach", None) or 0
padded = torch.tensor([-1] * memory + ids)


def dataset(starts: Iterable[int]) -> Any:
    windows = {start: torch.tensor(opening + ids[start : start + length]) for start in starts}
    return [
        {"input_ids": window, "labels": window} | ({"earlier_ids": padded[start : start + memory]} if memory else {})
        for start, window in windows.items()
    ]


# Every tenth window is held out. Between those, a new model's windows overlap, so that each pass is cut elsewhere.
stride, end = max(1, length // PASSES) if args.preset else length, len(ids) - length + 1
held_out = dataset(range(0, end, 10 * length))
stretches = (range(first, min(end, first + 8 * length + 1), stride) for first in range(length, end, 10 * length))
train = dataset(chain.from_iterable(stretches))
metric = load_metric("classification")  # or, with a network, evaluate.load("accuracy")


def compute_metrics(result: EvalPrediction) -> dict[str, float]:
    guesses: Any = result.predictions
    labels: Any = result.label_ids
    return metric.compute(predictions=guesses[:, :-1].flatten(), references=labels[:, 1:].flatten())


training = TrainingArguments(
    str(args.output),
    max_steps=args.max_steps or (min(2000, math.ceil(len(train) / 12)) if args.preset else 300),
    per_device_train_batch_size=12 if args.preset else 8,
    learning_rate=args.learning_rate or (4e-3 if args.preset else 3e-4),
    warmup_steps=0.05,
    adam_beta2=0.999 if args.preset else 0.95,
    weight_decay=0.15 if args.preset else 0.0,
    logging_steps=0.1,
    save_strategy="no",
    use_cpu=not torch.accelerator.is_available(),  # or each CPU rank of torchrun would train alone
    dataloader_pin_memory=torch.cuda.is_available(),
    logging_nan_inf_filter=False,  # it makes each step wait for the GPU
)
if training.n_gpu > 1:  # Trainer would multiply the batch, and leave out autocast
    print(f"training on one of {training.n_gpu} GPUs; to use them all, start this with torchrun", file=sys.stderr)
    training._n_gpu = 1
if args.preset:
    model.count_ngrams(train, training)
trainer = Trainer(
    model,
    training,
    data_collator=default_data_collator,
    train_dataset=train,
    eval_dataset=held_out,
    processing_class=tokenizer,
    compute_metrics=compute_metrics,
    preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
    optimizer_cls_and_kwargs=Shampoo.for_trainer(training) if args.shampoo or args.preset else None,
)
published = copy.deepcopy(model.generation_config)  # once Trainer has changed them, some cannot be saved
before = trainer.evaluate()
trainer.train()
model.config.use_cache = True  # Trainer switched it off
model.generation_config = published
trainer.save_model()
for weights in args.output.glob("*.safetensors"):  # safetensors leaves them readable by their owner alone
    weights.chmod((args.output / "config.json").stat().st_mode)
after = trainer.evaluate()
print(f"next tokens right: {before['eval_accuracy']:.3f} before, {after['eval_accuracy']:.3f} after")
print(f"held-out perplexity: {math.exp(before['eval_loss']):.2f} before, {math.exp(after['eval_loss']):.2f} after")
