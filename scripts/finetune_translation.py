"""Fine-tunes a translation model on two line-aligned files, with the stock APIs of transformers and evaluate.

python scripts/finetune_translation.py runs/translation my.en my.fr runs/tuned
"""

import argparse
import copy
import sys
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    EvalPrediction,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from modeling_tattention import Shampoo, load_metric  # the import also registers the models with the Auto classes

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a folder or a Hub id")
parser.add_argument("source", type=argparse.FileType(encoding="utf-8-sig"), help="a sentence on each line")
parser.add_argument("target", type=argparse.FileType(encoding="utf-8-sig"), help="their translations")
parser.add_argument("output", type=Path, help="a new folder")
parser.add_argument("--prefix", help='goes before every sentence, as in "translate English to French: " for T5')
parser.add_argument("--max-steps", type=int, default=300)
parser.add_argument("--learning-rate", type=float, default=3e-4)
parser.add_argument("--shampoo", action="store_true", help="in place of AdamW; for long runs on much new text")
args = parser.parse_args()
if args.output.exists() and any(args.output.iterdir()):
    parser.exit(1, f"{args.output} is not empty\n")
sources, targets = ([line.strip() for line in file] for file in (args.source, args.target))
if len(sources) != len(targets) or len(sources) < 2:
    parser.exit(1, f"need equally many lines, and at least 2, but the files have {len(sources)} and {len(targets)}\n")

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSeq2SeqLM.from_pretrained(args.model, dtype=torch.float32)
# Marian's class does not save its positions, so they must not be trained. They are saved, in case they once were.
for name in model._keys_to_ignore_on_save or ():
    model.get_parameter(name).requires_grad_(False)
model._keys_to_ignore_on_save = set()
prefix = getattr(model.config, "prefix", None) if args.prefix is None else args.prefix
if prefix is None and ("t5" in model.config.model_type or hasattr(model.config, "converted_from")):
    parser.exit(1, 'T5 must be told its task: pass --prefix, such as "translate English to French: "\n')
model.config.prefix = prefix  # where `tattention translate` finds it
sources = [f"{(prefix or '').strip()} {source}".strip() for source in sources]
pairs = Dataset.from_dict(dict(tokenizer(sources, text_target=targets, split_special_tokens=True)))
limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", 1024)
for number, pair in enumerate(zip(pairs["input_ids"], pairs["labels"], strict=True), 1):
    if (length := max(map(len, pair))) > limit:
        parser.exit(1, f"line {number} has {length} tokens, but the model takes {limit}\n")
data = pairs.train_test_split(min(500, max(1, len(pairs) // 10)), seed=0)
metric = load_metric("translation")  # a module of evaluate that needs no network


def compute_metrics(result: EvalPrediction) -> dict[str, float]:
    translations, references = (
        tokenizer.batch_decode(np.where(ids == -100, tokenizer.pad_token_id, ids), skip_special_tokens=True)
        for ids in (result.predictions, result.label_ids)
    )
    return {"bleu": metric.compute(predictions=translations, references=references)["bleu"]}


# Label smoothing keeps the labels from the model, which needs them for a loss of its own, or as M2M100 to shift them.
can_smooth = getattr(model.config, "objective", "cross_entropy") == "cross_entropy"
can_smooth &= hasattr(model, "prepare_decoder_input_ids_from_labels")
training = Seq2SeqTrainingArguments(
    str(args.output),
    max_steps=args.max_steps,
    per_device_train_batch_size=32,
    learning_rate=args.learning_rate,
    warmup_steps=0.1,
    label_smoothing_factor=0.1 if can_smooth else 0.0,
    predict_with_generate=True,
    generation_num_beams=4,
    generation_max_length=min(limit, 2 * max(map(len, pairs["labels"]))),
    logging_steps=0.1,
    save_strategy="no",
    use_cpu=not torch.accelerator.is_available(),  # or each CPU rank of torchrun would train alone
    dataloader_pin_memory=torch.cuda.is_available(),
    logging_nan_inf_filter=False,  # it makes each step wait for the GPU
)
if training.n_gpu > 1:  # Trainer would multiply the batch, and leave out autocast
    print(f"training on one of {training.n_gpu} GPUs; to use them all, start this with torchrun", file=sys.stderr)
    training._n_gpu = 1
trainer = Seq2SeqTrainer(
    model,
    training,
    data_collator=DataCollatorForSeq2Seq(tokenizer, model),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    compute_metrics=compute_metrics,
)
if args.shampoo:
    trainer.optimizer_cls_and_kwargs = Shampoo.for_trainer(training)
published = copy.deepcopy(model.generation_config)  # once Trainer has changed them, some cannot be saved
before = trainer.evaluate()["eval_bleu"]
trainer.train()
model.config.use_cache = True  # Trainer switched it off
model.generation_config = published
trainer.save_model()
for weights in args.output.glob("*.safetensors"):  # safetensors leaves them readable by their owner alone
    weights.chmod((args.output / "config.json").stat().st_mode)
print(f"held-out BLEU: {before:.1f} before, {trainer.evaluate()['eval_bleu']:.1f} after")
