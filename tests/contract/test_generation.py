"""`generate` gives the same scores with any cache as without one."""

import pytest
import torch
from torch.testing import assert_close
from transformers import CompileConfig, DynamicCache

from tests.contract.models import build, every_model, shallow, tokens
from tests.support.contract import STRATEGIES, assert_same_generation, generate

pytestmark = every_model

MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
PROMPT = tokens(2, 6) * MASK


@pytest.fixture
def model(settings):
    # Untied: a random tied model repeats its last token whatever came before.
    return build(settings, pad_token_id=0, tie_word_embeddings=False)


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
@pytest.mark.parametrize("cache_implementation", ["dynamic", "static"])
def test_cached_scores_equal_uncached(model, strategy, cache_implementation):
    options = {"attention_mask": MASK, "output_scores": True, **strategy}
    cached = generate(model, PROMPT, cache_implementation=cache_implementation, **options)
    assert cached.cache.get_seq_length() == 13
    assert_same_generation(cached, generate(model, PROMPT, use_cache=False, **options))


@pytest.mark.parametrize("cache_implementation", ["dynamic", "static"])
@pytest.mark.parametrize("prefill_chunk_size", [None, 1, 4])
def test_a_padded_row_generates_as_it_does_alone(model, cache_implementation, prefill_chunk_size):
    options = {"cache_implementation": cache_implementation, "prefill_chunk_size": prefill_chunk_size}
    batched, alone = generate(model, PROMPT, attention_mask=MASK, **options), generate(model, PROMPT[1:, 2:], **options)
    assert_close(torch.stack(batched.logits)[:, 1:], torch.stack(alone.logits))


@pytest.mark.parametrize("draft", ["other_model", "similar_model", "prompt_lookup", "early_exit"])
def test_assisted_decoding_equals_greedy(model, settings, draft):
    prompt = tokens(1, 4).repeat(1, 3)
    if draft == "prompt_lookup":
        options = {"prompt_lookup_num_tokens": 3}
    elif draft == "early_exit":
        options = {"assistant_early_exit": 1}
    else:
        assistant = build(settings, seed=int(draft == "other_model"), pad_token_id=0, tie_word_embeddings=False)
        with torch.no_grad():  # so that the similar model's drafts are accepted in part
            assistant.lm_head.weight.add_(0.04 * torch.randn_like(assistant.lm_head.weight))
        assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
        options = {"assistant_model": assistant}
    assert_same_generation(generate(model, prompt, **options), generate(model, prompt, use_cache=False))


def test_generation_with_a_static_cache_compiles_once(settings):
    torch.compiler.reset()
    model, graphs = build(shallow(settings), pad_token_id=0, tie_word_embeddings=False), []
    compiled = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled._compile_all_devices = True  # as on a GPU
    actual = generate(model, PROMPT, attention_mask=MASK, cache_implementation="static", compile_config=compiled)
    assert len(graphs) == 1
    assert_same_generation(actual, generate(model, PROMPT, attention_mask=MASK, use_cache=False))


def test_generation_from_embeddings(model):
    from_embeddings = generate(model, inputs_embeds=model.get_input_embeddings()(PROMPT), attention_mask=MASK)
    assert_same_generation(from_embeddings, generate(model, PROMPT, attention_mask=MASK))


def test_generation_goes_on_from_a_prompt_cache(model):
    prompt, cache = tokens(2, 6), DynamicCache()
    with torch.no_grad():
        model(prompt[:, :4], cache=cache)
    mask = torch.ones_like(prompt)
    assert_same_generation(generate(model, prompt, attention_mask=mask, cache=cache), generate(model, prompt))


def test_the_old_name_of_the_cache_is_accepted(model):
    ids = tokens(2, 6)
    cache = model(ids[:, :4]).cache
    assert_close(model(ids[:, 4:], past_key_values=cache).logits, model(ids).logits[:, 4:])


def test_cache_rows_can_be_repeated_and_selected(model):
    ids = tokens(2, 6)
    cache = model(ids[:, :4], cache=DynamicCache(config=model.config)).cache
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0]))
    assert_close(model(ids.flip(0)[:, 4:], cache=cache).logits, model(ids.flip(0)).logits[:, 4:])


@pytest.mark.parametrize("kept", [0, 1, 4])
def test_a_recording_cache_can_be_cropped(model, kept):
    cache = DynamicCache(config=model.config)
    cache.activate_past_recording()
    expected = model(PROMPT, MASK, cache=cache).logits
    cache.crop(kept - 6)
    assert_close(model(PROMPT[:, kept:], MASK, cache=cache).logits, expected[:, kept:])
