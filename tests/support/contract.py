"""Inputs and checks that the tests of several models share."""

import torch
from torch.testing import assert_close
from transformers import TrainingArguments

from tests.contract.models import tokens

STRATEGIES = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "beams": {"num_beams": 3},
    "several_samples": {"do_sample": True, "num_return_sequences": 3},
    "several_beams": {"num_beams": 3, "num_return_sequences": 2},
}
PADDINGS = {
    "left": [0, 0, 0, 1, 1, 1, 1, 1, 1, 1],
    "right": [1, 1, 1, 1, 1, 1, 1, 0, 0, 0],
    "interior": [1, 0, 1, 1, 0, 0, 1, 1, 1, 1],
    "mixed": [0, 1, 1, 1, 1, 1, 0, 1, 1, 0],
}


def generate(model, *prompt, **options):
    torch.manual_seed(2)
    return model.generate(*prompt, max_new_tokens=8, return_dict_in_generate=True, output_logits=True, **options)


def assert_same_generation(actual, expected):
    assert torch.equal(actual.sequences[:, -8:], expected.sequences[:, -8:])
    assert_close(actual.logits, expected.logits)
    if "sequences_scores" in expected:
        assert_close(actual.sequences_scores, expected.sequences_scores)


def assert_same(actual, expected):
    assert_close(actual, expected, atol=1e-9, rtol=0)


def padded_batch(filler):
    text, mask = tokens(len(PADDINGS), 7), torch.tensor(list(PADDINGS.values()))
    return text, torch.full(mask.shape, filler).masked_scatter(mask.bool(), text), mask


def arguments(folder, **options):
    return TrainingArguments(folder, use_cpu=True, save_strategy="no", disable_tqdm=True, **options)
