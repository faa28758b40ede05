"""A mask without padding still tells a backend where the tokens of a static cache end."""

import torch
from torch.testing import assert_close
from transformers import StaticCache

from modeling_tattention.models.common.mixing import build_context
from tests.contract.models import build, tokens

IDS = tokens(2, 5)
MASK = torch.ones_like(IDS)


@torch.no_grad()
def test_flash_attention_gets_the_mask_that_cuts_a_static_cache():
    model = build({})
    cache = model(IDS[:, :4], cache=StaticCache(model.config, 9)).cache
    model.config._attn_implementation = "flash_attention_2"
    mask = build_context(model.config, torch.zeros(2, 1, 32), MASK, None, cache).attention_mask
    assert_close(mask, MASK.bool())


@torch.no_grad()
def test_a_step_does_not_see_the_empty_slots_of_a_static_cache_that_records():
    model = build({})
    cache = model(IDS[:, :4], cache=StaticCache(model.config, 9)).cache
    cache.activate_past_recording()
    assert_close(model(IDS[:, 4:], MASK, cache=cache).logits, model(IDS).logits[:, 4:])
