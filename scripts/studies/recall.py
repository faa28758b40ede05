"""Associative recall for the default mixer and its controls: 8 pairs, 2 layers, width 64, a stock Trainer.

    python scripts/studies/recall.py [--jobs N]

No example is seen twice. Chance is 1/32. Rates are chosen on one set of examples, and accuracy is reported on another.
"""

import tempfile
from functools import partial

import numpy as np
import torch
from sweep import CONTENDERS, Trial, sweep, sweep_parser
from transformers import PrinterCallback, Trainer, TrainingArguments, set_seed

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.data.recall import associative_recall, recall_accuracy

BATCH = 32
SEARCH_SEED, TEST_SEED = 1000, 1001


def run(steps: int, trial: Trial) -> dict[str, float]:
    set_seed(trial.seed)
    config = TAttentionConfig(vocab_size=64, hidden_size=64, num_hidden_layers=2, **CONTENDERS[trial.contender])
    model = TAttentionForCausalLM(config)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=256,
            learning_rate=trial.rate,
            warmup_steps=0.05,
            adam_beta2=0.95,
            seed=trial.seed,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = Trainer(model, args, train_dataset=associative_recall(steps * BATCH, seed=trial.seed))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        logits, labels, metrics = trainer.predict(
            associative_recall(2000, seed=SEARCH_SEED if trial.searching else TEST_SEED)
        )
    assert metrics is not None
    accuracy = recall_accuracy(np.asarray(logits), np.asarray(labels))
    return {"loss": metrics["test_loss"], "accuracy": accuracy, "weights": model.num_parameters()}


if __name__ == "__main__":
    args = sweep_parser(__doc__, "recall", rates=[1e-3, 3e-3, 1e-2], steps=1200).parse_args()
    sweep(partial(run, args.steps), args, "accuracy")
