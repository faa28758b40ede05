"""Fine-tunes a classifier on JSON Lines, with the stock APIs of transformers and evaluate.

    python scripts/finetune_classifier.py runs/classifier my.jsonl runs/tuned

Each line is {"series": [[channel 1, channel 2], ...], "label": "walk"}, or has "text" for a model of text.
"""

import argparse
import json
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoFeatureExtractor,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    EvalPrediction,
    Trainer,
    TrainingArguments,
)

from modeling_tattention import load_metric  # the import also registers the models with the Auto classes

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a folder or a Hub id")
parser.add_argument("data", type=argparse.FileType(encoding="utf-8-sig"), help="JSON Lines, with the model's labels")
parser.add_argument("output", type=Path, help="a new folder")
parser.add_argument("--max-steps", type=int, default=200)
parser.add_argument("--learning-rate", type=float, default=1e-4)
args = parser.parse_args()
if args.output.exists() and any(args.output.iterdir()):
    parser.exit(1, f"{args.output} is not empty\n")

model = AutoModelForSequenceClassification.from_pretrained(args.model, dtype=torch.float32)
is_text = model.config.get_text_config().vocab_size is not None
preprocessor = (AutoTokenizer if is_text else AutoFeatureExtractor).from_pretrained(args.model)
examples = []
for number, line in enumerate(args.data, 1):
    if not line.strip():
        continue
    try:
        record = json.loads(line)
        batch = preprocessor([record["text" if is_text else "series"]])
        label = model.config.label2id[str(record["label"])]
    except (KeyError, TypeError, ValueError) as error:
        cause = f"a field is missing, or the label is unknown: {error}" if isinstance(error, KeyError) else error
        parser.exit(1, f"{args.data.name}, line {number}: {cause}\n")
    examples.append({name: rows[0] for name, rows in batch.items()} | {"labels": label})
if len(examples) < 2:
    parser.exit(1, f"{args.data.name}: at least 2 examples are needed\n")
held_out = max(1, len(examples) // 10)
random.Random(0).shuffle(examples)
validation: Any = examples[:held_out]
train: Any = examples[held_out:]
metric = load_metric("classification")  # or, with a network, evaluate.load("accuracy")


def compute_metrics(result: EvalPrediction) -> dict[str, float]:
    return metric.compute(predictions=np.argmax(result.predictions, axis=1), references=result.label_ids)


# A reservoir's fast kernel is for the CPU.
use_cpu = model.config.model_type == "reservoir_attention" or not torch.accelerator.is_available()
training = TrainingArguments(
    str(args.output),
    max_steps=args.max_steps,
    per_device_train_batch_size=32,
    learning_rate=args.learning_rate,
    warmup_steps=0.1,
    logging_steps=0.1,
    save_strategy="no",
    use_cpu=use_cpu,  # without it, each CPU rank of torchrun would train alone
    dataloader_pin_memory=torch.cuda.is_available() and not use_cpu,
    logging_nan_inf_filter=False,  # it makes each step wait for the GPU
)
if training.n_gpu > 1:  # Trainer would multiply the batch, and leave out autocast
    print(f"training on one of {training.n_gpu} GPUs; to use them all, start this with torchrun", file=sys.stderr)
    training._n_gpu = 1
trainer = Trainer(
    model,
    training,
    data_collator=DataCollatorWithPadding(preprocessor),
    train_dataset=train,
    eval_dataset=validation,
    processing_class=preprocessor,
    compute_metrics=compute_metrics,
)
before = trainer.evaluate()["eval_accuracy"]
trainer.train()
model.config.use_cache = True  # Trainer switched it off
trainer.save_model()
for weights in args.output.glob("*.safetensors"):  # safetensors leaves them readable by their owner alone
    weights.chmod((args.output / "config.json").stat().st_mode)
print(f"held-out accuracy: {before:.3f} before, {trainer.evaluate()['eval_accuracy']:.3f} after")
