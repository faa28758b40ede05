"""The sliding window and the matches: against their definitions, and on inputs longer than either reaches."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, StaticCache

from modeling_tattention import TAttentionConfig, TAttentionForSequenceClassification
from modeling_tattention.kernels import matches as kernel
from modeling_tattention.models.common import mixing
from modeling_tattention.models.t_attention import matches
from tests.contract.models import MODELS, VARIANTS, VOCAB, build, gradients

REMEMBERING = {name: fields for name, fields in (MODELS | VARIANTS).items() if name.startswith("memory")}
remembering = pytest.mark.parametrize("settings", REMEMBERING.values(), ids=REMEMBERING)


def text(batch, length, seed=0, letters=3):
    """So few letters that there are matches of every length."""
    return torch.randint(1, letters + 1, (batch, length), generator=torch.Generator().manual_seed(seed))


def defined_matches(tokens, own, first, reach, separator, count):
    """Returns the followers of one place, each with its evidence."""
    first = max([first, *(place + 1 for place in range(own + 1) if tokens[place] in (0, separator))])
    places = {}
    for place in range(max(first, own - reach), own):
        agreeing = (n for n in range(1, 17) if place - n + 1 >= first)
        lengths = [n for n in agreeing if tokens[place - n + 1 : place + 1] == tokens[own - n + 1 : own + 1]]
        if lengths:
            places.setdefault(tokens[place + 1] - 1, []).append((max(lengths), place - own))

    def counts(found):
        return [sum(length >= n for length, _ in found) for n in (1, 2, 3, 4)]

    order = sorted(places, key=lambda f: (sum(length**3 for length, _ in places[f]), max(places[f])[1]), reverse=True)
    totals = counts([match for found in places.values() for match in found])
    return [
        (f, [max(places[f])[0], -max(places[f])[1], *counts(places[f]), *totals, max(places[order[0]])[0]])
        for f in order[:count]
    ]


@pytest.mark.parametrize(
    ("letters", "reach", "separator"), [(1, 30, 0), (2, 1 << 20, 0), (3, 7, 0), (9, 50, 4), (2, 40, 2)]
)
def test_every_form_finds_the_matches_of_the_definition(letters, reach, separator, monkeypatch):
    monkeypatch.setattr(matches, "PAIRS_ON_HOST", 3000)
    monkeypatch.setattr(matches, "PAIRS_ON_DEVICE", 3000)
    tokens = text(3, 110, letters, letters).int()
    tokens[0, 70:100], tokens[1, :45] = tokens[0, 35:65].clone(), 0
    firsts = torch.zeros(3, 70, dtype=torch.long)
    firsts[2, :30], firsts[2, 30:] = 20, 70
    arguments = tokens, firsts, reach, separator, 9, 3
    assert kernel.takes(*arguments)
    followers, evidence = kernel.forward(*arguments)[0]
    assert_close(matches.find_matches.__wrapped__(*arguments), (followers, evidence))
    monkeypatch.setattr(matches, "is_on_host", lambda _: False)  # all pairs, as on another device
    assert_close(matches.find_matches.__wrapped__(*arguments), (followers, evidence))
    for row, query in np.ndindex(3, 70):
        expected = defined_matches(tokens[row].tolist(), 40 + query, int(firsts[row, query]), reach, separator, 3)
        found = list(zip(followers[row, query].tolist(), evidence[row, query].tolist(), strict=True))
        assert found == expected + [(0, [0] * matches.EVIDENCE)] * (3 - len(expected))


@pytest.mark.parametrize("is_host", [True, False])
@pytest.mark.parametrize(("batch", "earlier", "length", "reach"), [(40, 200, 2, 200), (1, 0, 900, 4)])
def test_no_tensor_grows_with_the_batch_or_the_document(is_host, batch, earlier, length, reach, monkeypatch):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    for name in ("PAIRS_ON_HOST", "PAIRS_ON_DEVICE"):
        monkeypatch.setattr(matches, name, 30_000)
    monkeypatch.setattr(matches, "is_on_host", lambda _: is_host)
    arguments = text(batch, earlier + length, letters=20).int(), torch.zeros(batch, length).long(), reach, 0, 20, 2
    sizes, expected = [], kernel.forward(*arguments)[0]
    with Sizes():
        assert_close(matches.find_matches.__wrapped__(*arguments), expected)
    assert max(sizes) <= 30_000


def test_a_compiler_is_given_blocks_too(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(matches, "PAIRS_ON_DEVICE", 2000)
    graphs = []
    compiled = torch.compile(matches.find_matches, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    arguments = text(1, 40).int(), torch.zeros(1, 40, dtype=torch.long), 20, 0, 3, 2
    assert_close(compiled(*arguments), kernel.forward(*arguments)[0])
    assert [node.target for node in graphs[0].graph.nodes].count("topk") == 2


def test_all_pairs_compile_to_one_graph_for_any_length():
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        matches._all_pairs, dynamic=True, fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    for size, length in (30, 7), (50, 41):
        arguments = text(2, size), torch.zeros(2, length, dtype=torch.long), 20, 4
        assert_close(compiled(*arguments), matches._all_pairs(*arguments))
    assert len(graphs) == 1


def test_the_kernels_blocks_join_up_and_it_leaves_wrong_ids_alone():
    arguments = (
        text(2, 2 * kernel.BLOCK + 50, letters=5).int(),
        torch.zeros(2, 2 * kernel.BLOCK + 9).long(),
        300,
        0,
        5,
        4,
    )
    assert_close(kernel.forward(*arguments)[0], matches.find_matches.__wrapped__(*arguments))
    assert not kernel.takes(arguments[0] + 1, *arguments[1:])


def test_weighted_rows_equal_their_float64_form():
    torch.manual_seed(0)
    table, weights, ids = torch.randn(7, 21), torch.randn(2, 5, 3), torch.randint(7, (2, 5, 3))
    results = []
    for dtype, operation in (torch.float32, matches.weighted_rows), (torch.float64, matches.weighted_rows.__wrapped__):
        inputs = [x.to(dtype).detach().requires_grad_() for x in (table, weights)]
        sums = operation(*inputs, ids)
        results.append([x.float() for x in (sums, *torch.autograd.grad(sums.sin().sum(), inputs))])
    assert_close(*results)


@remembering
def test_blocks_of_queries_equal_a_dense_mask_in_float64(settings, monkeypatch):
    monkeypatch.setattr(mixing, "QUERY_BLOCK", 4)
    model, exact = build(settings, sliding_window=5), build(settings, sliding_window=5, dtype=torch.float64)
    ids, mask, positions = text(3, 31), torch.ones(3, 31, dtype=torch.long), torch.arange(31).repeat(3, 1)
    mask[0, :6] = mask[0, 12:19] = mask[1, 25:] = 0
    positions[0], positions[2] = mask[0].cumsum(0) - 1, positions[2] % 17
    exact.set_attn_implementation("eager")
    for inputs in {}, {"attention_mask": mask, "position_ids": positions}:
        labels = ids.masked_fill(mask == 0, -100)
        actual, expected = (one(ids, labels=labels, **inputs) for one in (model, exact))
        assert_close(actual.logits[mask > 0], expected.logits[mask > 0].float(), atol=1e-4, rtol=1e-4)
        assert_close(
            gradients(model, actual.loss), gradients(exact, expected.loss), atol=1e-4, rtol=1e-3, check_dtype=False
        )
    assert_close(actual.logits[0, mask[0] > 0], model(ids[:1, mask[0] > 0]).logits[0], atol=1e-4, rtol=1e-4)
    assert_close(actual.logits[2, 17:], model(ids[2:, 17:]).logits[0], atol=1e-4, rtol=1e-4)


@remembering
@pytest.mark.parametrize("kind", ["dynamic", "recording", "static"])
@pytest.mark.parametrize("is_padded", [False, True])
@torch.no_grad()
def test_pieces_through_a_cache_equal_the_whole(settings, kind, is_padded, monkeypatch):
    monkeypatch.setattr(mixing, "QUERY_BLOCK", 4)
    model, ids, mask = build(settings), text(2, 90, letters=2), torch.ones(2, 90, dtype=torch.long)
    if is_padded:
        mask[0, :3] = mask[0, 28:33] = mask[1, 47:56] = 0
    expected = model(ids, mask).logits
    cache = StaticCache(model.config, 95) if kind == "static" else DynamicCache(config=model.config)
    if kind == "recording":
        cache.activate_past_recording()
    start = 0
    for stop in 30, 31, 32, 50, 51, 54, 80, 81, 82, 83:
        drafted = stop + 4 * (kind == "recording")
        logits = model(ids[:, start:drafted], mask[:, :drafted], cache=cache).logits
        is_real = mask[:, start:drafted] > 0
        assert_close(logits[is_real], expected[:, start:drafted][is_real], atol=1e-4, rtol=1e-4)
        if kind == "recording":
            cache.crop(-4)
        start = stop
    assert cache.get_seq_length() == 83


@remembering
@torch.no_grad()
def test_a_cache_stops_growing(settings):
    def stored_bytes(length):
        cache = model(text(1, length), use_cache=True).cache
        for token in text(1, 3).T:
            model(token[None], cache=cache)
        held = [x for layer in cache.layers for x in (layer.keys, layer.values, *layer.conv_states.values())]
        return sum(x.untyped_storage().nbytes() for x in held if x is not None)

    model = build(settings)
    assert stored_bytes(100) == stored_bytes(700)


@torch.no_grad()
def test_a_crop_past_the_window_is_refused():
    model = build({"mixers": "dot_product", "sliding_window": 4})
    cache = model(text(1, 9)).cache
    cache.activate_past_recording()
    with pytest.raises(ValueError, match="the sliding window has moved past"):
        cache.crop(-1)


@torch.no_grad()
def test_attention_sees_just_its_window_also_under_a_4d_mask():
    model, ids = build({"mixers": "dot_product", "sliding_window": 5, "num_hidden_layers": 1}), text(1, 200, letters=30)
    logits = model(ids).logits
    model.config.sliding_window = None
    assert_close(logits[:, -1], model(ids[:, -5:]).logits[:, -1], atol=1e-5, rtol=1e-4)
    model.config.sliding_window, causal = 5, torch.ones(1, 1, 200, 200).tril()
    for mask in causal.bool(), causal.log():
        assert_close(model(ids, mask).logits, logits)


@torch.no_grad()
def test_matches_see_neither_the_future_nor_another_document():
    model, ids = build(MODELS["memory"], match_reach=99, separator_token_id=7), text(1, 60)
    logits, changed = model(ids).logits, ids.clone()
    changed[:, 40:] = text(1, 20, seed=1)
    assert_close(model(changed).logits[:, :40], logits[:, :40])
    changed = torch.cat((text(1, 20, seed=1), ids[:, 20:]), dim=1)
    assert not torch.allclose(model(changed).logits[:, 45:], logits[:, 45:], atol=1e-3)
    ids[:, 20] = changed[:, 20] = 7  # from there, attention and the kernels reach ten tokens
    assert_close(model(changed).logits[:, 31:], model(ids).logits[:, 31:])


@torch.no_grad()
def test_earlier_ids_give_a_window_the_matches_of_the_whole():
    model, ids = build(MODELS["memory"], match_reach=99, pad_token_id=0), text(2, 60)
    expected, none = model(ids).logits[:, 45:], torch.full((2, 5), -1)
    for earlier in ids[:, :30], torch.cat((none, ids[:, :30]), dim=1), torch.cat((ids[:, :30], none), dim=1):
        assert_close(model(ids[:, 30:], earlier_ids=earlier).logits[:, 15:], expected, atol=1e-5, rtol=1e-4)
    continued = model.generate(ids[:, 30:], earlier_ids=ids[:, :30], max_new_tokens=9)
    assert torch.equal(continued, model.generate(ids, max_new_tokens=9)[:, 30:])
    with pytest.raises(ValueError, match="earlier_ids must be"):
        model(ids, earlier_ids=ids[0])


@torch.no_grad()
def test_a_large_vocabulary_gives_the_same_matches(monkeypatch):
    model, ids = build(MODELS["memory"], match_reach=99, separator_token_id=21), 7 * text(2, 60, letters=5)
    expected = model(ids).logits
    monkeypatch.setattr(matches, "LARGE_VOCABULARY", 0)
    assert_close(model(ids).logits, expected)


def test_a_classifier_sees_its_whole_text():
    config = TAttentionConfig.from_preset("quick", vocab_size=VOCAB)
    for positions, context in (config.max_position_embeddings, 128), (512, 512):
        config.max_position_embeddings = positions
        own = TAttentionForSequenceClassification(config).config
        assert (own.sliding_window, own.max_position_embeddings, config.sliding_window) == (None, context, 128)


def test_a_preset_slides_over_its_context_and_older_releases_refuse_it():
    config = TAttentionConfig.from_preset("quick", vocab_size=VOCAB)
    assert (config.sliding_window, config.reads_any_length, config.format_version) == (128, True, 3)
    assert config.max_position_embeddings > 100_000
    learned = TAttentionConfig.from_preset("quick", position_embedding="learned")
    assert (learned.sliding_window, learned.max_position_embeddings) == (None, 128)
