"""A token's logits depend on the real tokens before it in its own document, and on nothing else."""

import itertools

import pytest
import torch
from transformers import DynamicCache, StaticCache

from tests.contract.models import VOCAB, build, every_variant, tokens
from tests.support.contract import assert_same, padded_batch

pytestmark = every_variant

DOCUMENTS = [4, 1, 2, 5]


@pytest.fixture(scope="module")
def built():
    return {}


@pytest.fixture
def model(settings, built):
    """In float64, so that a small leak cannot hide behind a tolerance. Tests share it, and must not change it."""
    if str(settings) not in built:
        built[str(settings)] = build(settings, dtype=torch.float64)
    with torch.no_grad():
        yield built[str(settings)]


def new_caches(model):
    return DynamicCache(config=model.config), DynamicCache(), StaticCache(model.config, max_cache_len=15)


def in_chunks(model, cache, cuts, input_ids, attention_mask=None, position_ids=None):
    logits = []
    for start, end in itertools.pairwise([0, *cuts, input_ids.shape[1]]):
        mask = None if attention_mask is None else attention_mask[:, :end]
        positions = None if position_ids is None else position_ids[:, start:end]
        logits.append(model(input_ids[:, start:end], mask, positions, cache=cache).logits)
    assert cache.get_seq_length() == input_ids.shape[1]
    return torch.cat(logits, dim=1)


def packed_batch(model):
    ids = tokens(2, sum(DOCUMENTS))
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS]).expand(2, -1)
    return ids, positions, torch.cat([model(document).logits for document in ids.split(DOCUMENTS, dim=1)], dim=1)


def test_a_later_token_never_changes_an_earlier_logit(model):
    ids = tokens(2, 9)
    before = model(ids).logits
    for step in range(1, 8):
        changed = ids.clone()
        changed[:, step] = (changed[:, step] + 1) % VOCAB
        after = model(changed).logits
        assert_same(after[:, :step], before[:, :step])
        assert (after[:, step + 1] - before[:, step + 1]).abs().max() > 1e-3, "the mixer must carry a token forward"


def test_one_row_never_changes_another(model):
    ids = tokens(3, 9)
    assert_same(model(ids).logits, torch.cat([model(row[None]).logits for row in ids]))


def test_one_pass_equals_any_split_with_a_warm_cache(model):
    ids = tokens(2, 8)
    whole = model(ids, use_cache=False).logits
    for cuts in [range(1, 8), *([cut] for cut in range(1, 8))]:
        for cache in new_caches(model):
            assert_same(in_chunks(model, cache, cuts, ids), whole)


@pytest.mark.parametrize("filler", [0, 7, -100])
def test_padding_changes_nothing(model, filler):
    text, padded, mask = padded_batch(filler)
    expected = model(text).logits
    assert_same(model(padded, mask).logits[mask.bool()], expected.flatten(0, 1))
    for row in range(len(mask)):
        assert_same(model(padded[row, None], mask[row, None]).logits[0, mask[row].bool()], expected[row])


def test_padded_embeddings_may_hold_nan(model):
    text, padded, mask = padded_batch(0)
    embeddings = model.get_input_embeddings()(padded).masked_fill(mask[..., None] == 0, torch.nan)
    logits = model(inputs_embeds=embeddings, attention_mask=mask).logits
    assert_same(logits[mask.bool()], model(text).logits.flatten(0, 1))


def test_a_cache_skips_padded_steps(model):
    text, padded, mask = padded_batch(3)
    expected = model(text).logits.flatten(0, 1)
    for cuts in (range(1, 10), [2], [5], [6, 7]):
        for cache in new_caches(model):
            assert_same(in_chunks(model, cache, cuts, padded, mask)[mask.bool()], expected)


def test_a_fully_padded_row_gives_no_nan(settings):
    model, ids = build(settings), tokens(2, 5)
    logits = model(ids, torch.tensor([[0] * 5, [1] * 5])).logits
    logits[1].sum().backward()
    assert logits.isfinite().all()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("with_mask", [False, True])
def test_packed_documents_do_not_see_each_other(model, use_cache, with_mask):
    ids, positions, expected = packed_batch(model)
    mask = torch.ones_like(ids) if with_mask else None
    assert_same(model(ids, mask, positions, use_cache=use_cache).logits, expected)


def test_packed_documents_stay_apart_across_a_cache(model):
    ids, positions, expected = packed_batch(model)
    for cuts in (range(1, 12), [4], [3, 8]):
        for cache in new_caches(model):
            assert_same(in_chunks(model, cache, cuts, ids, position_ids=positions), expected)


def test_positions_that_skip_ahead_stay_one_document(model):
    ids, positions = tokens(1, 6), torch.tensor([[0, 1, 2, 10, 11, 12]])
    assert_same(in_chunks(model, DynamicCache(), [3], ids, None, positions), model(ids, None, positions).logits)


def test_packing_and_padding_together(model):
    ids, positions, expected = packed_batch(model)
    is_real = torch.tensor([[0, 1, 1, 0, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 0]] * 2).bool()
    padded, positions = (torch.zeros(is_real.shape).long().masked_scatter(is_real, x) for x in (ids, positions))
    assert_same(model(padded, is_real, positions).logits[is_real], expected.flatten(0, 1))


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_over_pairs_marks_padding_and_documents(model, additive):
    ids, positions, expected = packed_batch(model)
    document = (positions == 0).cumsum(1)
    allowed = (document[:, :, None] == document[:, None]).tril()
    text, padded, mask = padded_batch(3)
    padded_allowed = mask.bool()[:, None].expand(-1, mask.shape[1], -1).tril()

    def as_mask(pairs):
        lowest = torch.finfo(torch.float64).min
        return torch.zeros(pairs.shape).double().masked_fill(~pairs, lowest)[:, None] if additive else pairs[:, None]

    assert_same(model(ids, as_mask(allowed), positions).logits, expected)
    assert_same(model(padded, as_mask(padded_allowed)).logits[mask.bool()], model(text).logits.flatten(0, 1))
