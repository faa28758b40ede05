"""Associative recall for the default mixer and its controls: 8 pairs, 2 layers, width 64, a stock Trainer.

    python scripts/studies/recall.py [--jobs N]

No example is seen twice. Chance is 1/32. Rates are chosen on one set of examples, and accuracy is reported on another.
"""

import math
import tempfile
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from recall_task import associative_recall, recall_accuracy
from runs import Result
from sweep import CONTENDERS, Trial, sweep, sweep_parser
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from modeling_tattention import Shampoo, TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.models.common.temporal import ANY

SEARCH_SEED, TEST_SEED = 1000, 1001
CHECK_EVERY = 50
# As `train lm` has it. Here every n-gram is noise, and gets a row all the same.
AS_THE_COMMAND = {
    "t_attention, gate, n-grams and Shampoo": {"gate_and_path": True, "ngram_length": 3, "ngram_rows": 1024}
}


class Task(NamedTuple):
    pairs: int = 8
    length: int = 36
    vocab_size: int = 64
    batch: int = 32
    examples: int = 2000  # that are scored
    solved_at: float = math.inf  # training stops once the search's examples reach this accuracy

    def sample(self, count: int, seed: int) -> Any:
        return associative_recall(count, self.pairs, self.vocab_size, self.length - 4 * self.pairs, seed)


class _StopOnceSolved(TrainerCallback):
    def __init__(self, task: Task) -> None:
        self.examples = task.sample(2 * task.batch, SEARCH_SEED).with_format("torch")[:]
        self.solved_at, self.accuracy = task.solved_at, 0.0

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if state.global_step % CHECK_EVERY == 0:
            logits = model(self.examples["input_ids"].to(model.device)).logits.cpu().numpy()
            self.accuracy = recall_accuracy(logits, self.examples["labels"].numpy())
            control.should_training_stop |= self.accuracy >= self.solved_at


def learn_recall(fields: dict[str, Any], task: Task, steps: int, rate: float, seed: int, scored_seed: int) -> Result:
    set_seed(seed)
    config = TAttentionConfig(vocab_size=task.vocab_size, hidden_size=64, num_hidden_layers=2, **fields)
    model: Any = TAttentionForCausalLM(config)
    if config.ngram_length > 1:
        model.model.embed_ngrams.owners.fill_(ANY)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=task.batch,
            per_device_eval_batch_size=2 * task.batch,
            learning_rate=rate,
            warmup_steps=0.05,
            adam_beta2=0.95,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = Trainer(model, args, train_dataset=task.sample(steps * task.batch, seed))
        trainer.optimizer_cls_and_kwargs = Shampoo.for_trainer(args) if fields in AS_THE_COMMAND.values() else None
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(check := _StopOnceSolved(task))
        trained = trainer.train().global_step
        logits, labels, metrics = trainer.predict(task.sample(task.examples, scored_seed))
    assert metrics is not None
    accuracy = recall_accuracy(np.asarray(logits), np.asarray(labels))
    scores = {"loss": metrics["test_loss"], "accuracy": accuracy, "search_accuracy": check.accuracy}
    return scores | {"weights": model.num_parameters(), "steps": trained}


def run(steps: int, trial: Trial) -> Result:
    scored_seed = SEARCH_SEED if trial.searching else TEST_SEED
    return learn_recall(
        (CONTENDERS | AS_THE_COMMAND)[trial.contender], Task(), steps, trial.rate, trial.seed, scored_seed
    )


if __name__ == "__main__":
    args = sweep_parser(__doc__, "recall", rates=[1e-3, 3e-3, 1e-2], steps=1200).parse_args()
    sweep(partial(run, args.steps), args, "accuracy", CONTENDERS | AS_THE_COMMAND, extra_rates=1)
