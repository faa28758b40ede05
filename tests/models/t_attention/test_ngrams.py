"""Embeddings of the last few tokens."""

import torch
from torch.testing import assert_close

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.models.t_attention.ngrams import ngram_keys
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
    model.model.embed_ngrams.reserve(ngram_keys(pairs[:2], 2)[:, 1, 0])
    model.save_pretrained(tmp_path)
    table = TAttentionForCausalLM.from_pretrained(tmp_path).model.embed_ngrams
    assert_close(table(pairs)[:, 1], torch.tensor([[1], [0], [0]]) * table.weight)
    table.reserve(torch.zeros(0, dtype=torch.long))
    assert not table(pairs).any()
