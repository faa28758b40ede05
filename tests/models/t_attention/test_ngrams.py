"""Embeddings of the last few tokens."""

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.models.common.temporal import ngram_keys
from tests.contract.models import ADDITIONS, SIZES, build, tokens


def test_each_token_adds_the_rows_of_its_ngrams():
    model, ids = build(ADDITIONS, dtype=torch.float64).model, [40, 0, 7, 7, 7]
    expected = model.embed_tokens.weight[ids].detach()
    for t in range(len(ids)):
        key = ids[t] + 1
        for lag in (1, 2):
            key = (key * 1_000_003 + (ids[t - lag] + 1 if t >= lag else 0) + 1) % (2**31 - 1)
            expected[t] += model.embed_ngrams.weight[key * 48_271 % (2**31 - 1) % 97].detach()
    assert_close(model(torch.tensor([ids]), output_hidden_states=True).hidden_states[0][0], expected)


def test_a_new_model_is_the_same_with_or_without_the_additions():
    plain, added = (TAttentionForCausalLM(TAttentionConfig(**SIZES, **fields)) for fields in ({}, ADDITIONS))
    new = added.load_state_dict(plain.state_dict(), strict=False).missing_keys
    assert len(new) == 2 + 2 * 2
    assert_close(added(tokens(2, 9)).logits, plain(tokens(2, 9)).logits)


def test_the_rows_are_used_evenly():
    table = build(ADDITIONS, vocab_size=1024, ngram_rows=4096).model.embed_ngrams
    table(tokens(64, 512)[..., None] + 1).sum().backward()
    assert (~table.weight.grad.any(dim=1)).sum() < 15  # at random, these 27,000 n-grams would leave 5 rows out


def test_a_reserved_row_serves_the_first_ngram_that_asks_for_it_also_after_saving(tmp_path):
    model, pairs = build(ADDITIONS, ngram_length=2, ngram_rows=1), torch.tensor([[1, 2], [3, 4], [5, 6]])[..., None]
    model.model.embed_ngrams.reserve(ngram_keys(pairs[:2], 2)[:, 1, 0], 1)
    model.save_pretrained(tmp_path)
    table = TAttentionForCausalLM.from_pretrained(tmp_path).model.embed_ngrams
    assert_close(table(pairs)[:, 1], torch.tensor([[1], [0], [0]]) * table.weight)
    table.reserve(torch.zeros(0, dtype=torch.long), 1)
    assert not table(pairs).any()


def new_model():
    return TAttentionForCausalLM(TAttentionConfig(**SIZES, ngram_length=3))


def owners_after_counting(examples, epochs, **options):
    model = new_model()
    model.count_ngrams(examples, epochs, **options)
    return set(model.model.embed_ngrams.owners.tolist()) - {-2}


def keys_of(*ngrams):
    return {int(ngram_keys(torch.tensor(ids)[None, :, None] + 1, len(ids))[0, -1, -1]) for ids in ngrams}


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_table_trains_only_once_it_is_counted(is_saved, tmp_path):
    def reloaded(model):
        model.save_pretrained(tmp_path)
        return TAttentionForCausalLM.from_pretrained(tmp_path).train() if is_saved else model

    model, ids = reloaded(new_model()), torch.tensor([[1, 2] * 8])
    with pytest.raises(RuntimeError, match=r"n-grams .*count_ngrams"):
        model(ids).logits.sum().backward()
    model.count_ngrams(ids, 1, overlap=1)
    model = reloaded(model)
    model(ids, labels=ids).loss.backward()
    assert model.model.embed_ngrams.weight.grad.any()
    before = model.model.embed_ngrams.owners.clone()
    model.count_ngrams(ids + 5, 1)  # as a script that also fine-tunes would
    assert torch.equal(model.model.embed_ngrams.owners, before)


@pytest.mark.parametrize("field", ["labels", "attention_mask", "completion_mask", "assistant_masks"])
def test_no_row_spells_out_a_token_that_is_not_learned(field):
    ids, is_learned = [5, 6, 7, 1, 2, 8, 9], [0, 0, 0, 1, 1, 0, 0]
    marks = [token if learned else -100 for token, learned in zip(ids, is_learned, strict=True)]
    examples = Dataset.from_list([{"input_ids": ids, field: marks if field == "labels" else is_learned}] * 9)
    assert owners_after_counting(examples, 1) == keys_of([1, 2])


def test_more_passes_need_more_frequent_ngrams(tmp_path):
    examples = [[0, 1]] * 10 + [[2, 3]] * 5 + [[4, 5]] * 2
    by_steps = TrainingArguments(tmp_path, max_steps=17, per_device_train_batch_size=2, use_cpu=True)
    for epochs, count in ((1, 2), (2, 1), (by_steps, 1), (TrainingArguments(tmp_path, use_cpu=True), 0)):
        model = TAttentionForCausalLM(TAttentionConfig(**SIZES, ngram_length=2, ngram_rows=1000))
        model.count_ngrams(examples, epochs)
        assert set(model.model.embed_ngrams.owners.tolist()) & keys_of([0, 1], [2, 3], [4, 5]) == keys_of(
            *[[0, 1], [2, 3]][:count]
        )


def test_overlapping_windows_do_not_make_rare_ngrams_frequent():
    text = tokens(1, 3000)[0]
    assert len(owners_after_counting(text.unfold(0, 64, 8), 1, overlap=1)) > 1000
    assert not owners_after_counting(text.unfold(0, 64, 8), 1)
    assert not owners_after_counting(text.unfold(0, 64, 64), 8)  # the same training, without the overlap


@pytest.mark.parametrize("examples", [[], iter([[1]]), ["some text"], [{"text": "a"}], {"input_ids": [[1]]}])
def test_counting_needs_tokenized_examples(examples):
    with pytest.raises(ValueError, match="count_ngrams"):
        new_model().count_ngrams(examples, 1)


def test_counting_after_the_refusal_trains_each_row_by_its_own_gradient():
    def gradient(is_refused_first):
        torch.manual_seed(0)
        model, ids = new_model(), torch.tensor([[1, 2, 3] * 8])
        optimizer, loss = torch.optim.SGD(model.parameters(), lr=1), model(ids, labels=ids).loss
        if is_refused_first:
            with pytest.raises(RuntimeError, match="count_ngrams"):
                loss.backward()
        else:
            del loss
        model.count_ngrams(ids, 1, overlap=1)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        return model.model.embed_ngrams.weight

    assert gradient(False).any()
    assert_close(gradient(True), gradient(False))


def test_a_resumed_run_takes_the_table_of_its_checkpoint(tmp_path):
    examples, first, second = [{"input_ids": [1, 2] * 8, "labels": [1, 2] * 8}], new_model(), new_model()
    first.count_ngrams(examples, 1)
    for model, steps in ((first, 1), (second, 2)):
        args = TrainingArguments(tmp_path, max_steps=steps, lr_scheduler_type="constant", use_cpu=True)
        Trainer(model, args, train_dataset=examples).train(resume_from_checkpoint=model is second)
    saved = TAttentionForCausalLM.from_pretrained(tmp_path / "checkpoint-2").model.embed_ngrams
    assert torch.equal(saved.owners, first.model.embed_ngrams.owners)
    assert not torch.equal(saved.weight, first.model.embed_ngrams.weight)


@pytest.mark.parametrize("labels", [1, 0.5, [0.0, 1.0, 0.0]])
def test_the_labels_of_a_classifier_hide_no_token(labels):
    examples = Dataset.from_list([{"input_ids": [1, 2], "labels": labels}] * 9).with_format("torch")
    assert owners_after_counting(examples, 1) == owners_after_counting([[1, 2]] * 9, 1) != set()
