"""What a GPU would wait for in training: operator calls, values that are read back, and graphs for new shapes."""

import statistics
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close
from transformers import Trainer, TrainerCallback

from modeling_tattention import Shampoo
from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.tasks.lm import setup
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.training.run import complete_recipe
from modeling_tattention.training.shapes import in_usual_lengths, usual_length
from tests.contract.models import ADDITIONS, MEMORY, build, build_seq2seq, tokens
from tests.support.command import run
from tests.support.gpus import READS, Calls, as_on_a_gpu
from tests.support.jobs import job


def test_the_default_optimizer_makes_few_calls_and_reads_nothing_also_after_loading(monkeypatch):
    """No call is of the foreach kind, so MPS makes as many as CUDA."""
    as_on_a_gpu(monkeypatch)
    model = setup.TAttentionForCausalLM(setup.lm_config(complete_recipe("lm", Recipe()), TextData(), ngram_rows=97))
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    earlier, optimizer = Shampoo(model), Shampoo(model)
    earlier.step()
    saved = earlier.state_dict()
    for state in saved["state"].values():
        state.get("step", torch.zeros(())).fill_(18)
    optimizer.load_state_dict(saved)
    optimizer.step()
    counts = {}
    for step in range(20, 40):
        with Calls() as calls:
            optimizer.step()
        counts[step] = len(calls.made)
        assert not [call for call in calls.made if call in READS or "foreach" in str(call)]
    assert max(count for step, count in counts.items() if step != 20) <= 28
    assert counts[20] <= 70  # with a new root
    assert statistics.mean(counts.values()) < 30


def test_the_optimizer_steps_on_a_device_that_has_no_values():
    model = build(ADDITIONS).to("meta")
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight)
    with Calls() as calls:
        Shampoo(model).step()
    assert torch.ops.aten._fused_adamw_ in calls.made


@pytest.mark.parametrize("task", ["lm", "translation"])
def test_no_step_of_a_resumed_run_reads_a_value_unless_it_is_logged(task, tmp_path, monkeypatch):
    """With a time limit and clipping. The model's own passes, which have tests of their own, are left out."""
    as_on_a_gpu(monkeypatch)
    quiet = (
        f"training.{name}" for name in ("logging_steps=99", "eval_strategy=no", "save_steps=99", "max_grad_norm=1")
    )
    arguments = *job(task, tmp_path, steps=2), *quiet, "--output", tmp_path / "run", "--max-time", "9h"
    assert run(*arguments).status == 0
    calls, marks, training_step, train = Calls(), [], Trainer.training_step, Trainer.train

    def unwatched(*args, **kwargs):
        before, loss = len(calls.made), training_step(*args, **kwargs)
        del calls.made[before:]
        return loss

    class Mark(TrainerCallback):
        def on_step_begin(self, *_, **__):
            marks.append(len(calls.made))

        def on_epoch_end(self, *_, **__):
            marks.append(None)  # a sampler reads its seed, on the host

    def watched(trainer, **options):
        trainer.add_callback(Mark)
        with calls:
            return train(trainer, **options)

    monkeypatch.setattr(Trainer, "training_step", unwatched)
    monkeypatch.setattr(Trainer, "train", watched)
    assert run(*arguments, "--resume", "--max-steps", 6).status == 0
    steps = [calls.made[start:stop] for start, stop in pairwise(marks) if None not in (start, stop)]
    assert steps
    assert all(torch.ops.aten._fused_adamw_ in step and READS.isdisjoint(step) for step in steps)


def test_a_few_lengths_cover_all_and_none_passes_the_limit():
    lengths = {length: usual_length(length, 500) for length in range(1, 513)}
    assert len({usual for usual in lengths.values() if usual <= 500}) == 20
    assert all(length <= usual <= max(length + 7, 1.25 * length) for length, usual in lengths.items())
    assert (lengths[449], lengths[501]) == (500, 501)


@pytest.mark.parametrize("kind", ["lm", "translation"])
def test_padding_to_a_usual_length_changes_no_loss(kind):
    ids = tokens(2, 11)
    if kind == "lm":
        model, batch = build(ADDITIONS | MEMORY), {"input_ids": ids, "labels": ids, "shift_labels": ids.roll(-1, 1)}
    else:
        model, batch = build_seq2seq({}), {"input_ids": ids, "attention_mask": ids * 0 + 1, "labels": ids[:, :5]}
    padded = in_usual_lengths(batch, model.config)
    assert {value.shape[1] % 8 for value in padded.values()} == {0}
    assert_close(model.eval()(**padded).loss, model(**batch).loss)
