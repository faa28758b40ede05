"""The eager decoding step, and the cache that grows in place."""

import copy
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from modeling_tattention.models.common import cache as kernel_cache
from tests.contract.models import NUM_BASIS, build, tokens

IDS = tokens(2, 12)
FORMS = {name: {"basis": name, "num_basis": size} for name, size in NUM_BASIS.items()} | {
    "kernel_1": {"temporal_kernel": 1},
    "kernel_4": {"temporal_kernel": 4, "projection_size": 48},
    "sinusoidal": {"position_embedding": "sinusoidal"},
    "time_update": {"update": "time"},
}


@pytest.fixture(autouse=True)
def _little_room(monkeypatch):
    monkeypatch.setattr(kernel_cache, "SPARE_TOKENS", 2)


def decode(model, ids, cache, mask=None):
    """The logits of `ids`, fed one by one after what `cache` holds."""
    steps = []
    for token in ids.split(1, dim=1):
        seen = None if mask is None else mask[:, : cache.get_seq_length() + 1]
        steps.append(model(token, seen, cache=cache).logits)
    return torch.cat(steps, dim=1)


@torch.no_grad()
@pytest.mark.parametrize("settings", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("padding", [0, 2])
def test_steps_equal_one_plain_pass_in_float64(settings, padding, loops_run):
    mask = torch.ones_like(IDS)
    mask[1, :padding] = 0
    expected = build(settings, dtype=torch.float64)(IDS, mask).logits[:, 3:]
    for dtype, tolerance in ((torch.float64, 1e-10), (torch.float32, 1e-4)):
        model = build(settings, dtype=dtype)
        actual = decode(model, IDS[:, 3:], model(IDS[:, :3], mask[:, :3]).cache, mask)
        assert_close(actual.double(), expected, atol=tolerance, rtol=0)
    loops, layers = [name.split(".")[0] for name in loops_run], model.config.num_hidden_layers
    is_fused = not padding and model.config.basis == "polynomial" and "temporal_kernel" not in settings
    assert (loops.count("qkv"), loops.count("decoding")) == ((layers, 9 * layers) if is_fused else (10 * layers, 0))


@torch.no_grad()
@pytest.mark.parametrize("width", [2, 34, 70])
def test_the_fused_step_at_awkward_sizes(width, loops_run):
    settings, ids = {"hidden_size": 3 * width, "num_attention_heads": 3, "gate_and_path": True}, tokens(2, 35)
    model, expected = build(settings), build(settings, dtype=torch.float64)(ids).logits[:, 14:]
    assert_close(decode(model, ids[:, 14:], model(ids[:, :14]).cache).double(), expected, atol=1e-4, rtol=0)
    assert any(name.startswith("decoding") for name in loops_run)


@torch.no_grad()
@pytest.mark.parametrize(
    ("weights", "autocast"), [(torch.bfloat16, False), (torch.float16, False), (torch.float32, True)]
)
def test_steps_run_in_half_precision(weights, autocast):
    model, expected = build({}, dtype=weights), build({})(IDS).logits[:, 3:]
    with torch.autocast("cpu", enabled=autocast):
        actual = decode(model, IDS[:, 3:], model(IDS[:, :3]).cache)
    assert (actual - expected).norm() < 0.03 * expected.norm()


@torch.no_grad()
def test_the_cache_moves_only_when_its_room_is_used_up():
    model = build({})
    cache, keys = model(IDS[:, :3]).cache, []
    for step in range(3, 9):
        model(IDS[:, step : step + 1], cache=cache)
        keys.append(cache.layers[0].keys)
    places = [tensor.data_ptr() for tensor in keys]
    assert places == [places[0]] * 3 + [places[3]] * 3
    assert [tensor.shape[2] for tensor in keys] == [4, 5, 6, 7, 8, 9]


@torch.no_grad()
@pytest.mark.parametrize("deep", [True, False])
def test_copies_of_a_cache_go_their_own_ways(deep):
    model, other = build({}), torch.cat((IDS[:, :4], tokens(2, 8, seed=5)), dim=1)
    cache = model(IDS[:, :3]).cache
    model(IDS[:, 3:4], cache=cache)
    twin = copy.deepcopy(cache)
    if not deep:  # keys and values, and the room behind them, are shared
        for own, source in zip(twin.layers, cache.layers, strict=True):
            own.keys, own.values, own.rooms = source.keys, source.values, source.rooms
    for step in range(4, 8):
        for ids, own in ((IDS, cache), (other, twin)):
            assert_close(model(ids[:, step : step + 1], cache=own).logits[:, 0], model(ids).logits[:, step])


def test_keys_that_were_given_out_never_change():
    model = build({})
    with torch.no_grad():
        cache = model(IDS[:, :3]).cache
        cache.activate_past_recording()
        decode(model, IDS[:, 3:5], cache)
    keys, probe = cache.layers[0].keys, torch.ones((), requires_grad=True)
    before, loss = keys.clone(), (keys * probe).sum()
    with torch.no_grad():
        model(IDS[:, 5:6], cache=cache)
        cache.crop(-2)
        decode(model, IDS[:, 8:11], cache)
    assert torch.equal(keys, before)
    assert_close(torch.autograd.grad(loss, probe)[0], before.sum())


def test_steps_may_change_between_gradient_modes():
    model, logits = build({}), []
    cache = model(IDS[:, :3]).cache
    modes = (
        torch.no_grad,
        torch.enable_grad,
        torch.inference_mode,
        torch.no_grad,
        torch.inference_mode,
        torch.enable_grad,
    )
    for step, mode in enumerate(modes, start=3):
        with mode():
            logits.append(model(IDS[:, step : step + 1], cache=cache).logits.detach())
    assert_close(torch.cat(logits, dim=1), model(IDS).logits[:, 3:9])


@torch.no_grad()
def test_a_step_with_other_rows_is_refused():
    model = build({})
    cache = model(IDS[:, :3]).cache
    model(IDS[:, 3:4], cache=cache)
    with pytest.raises(RuntimeError, match="must match"):
        model(IDS[:1, 4:5], cache=cache)


@torch.no_grad()
def test_reordered_rows_leave_no_second_copy_behind():
    model = build({})
    cache = model(IDS[:, :3]).cache
    model(IDS[:, 3:4], cache=cache)
    storage = weakref.ref(cache.layers[0].keys.untyped_storage())
    assert storage() is not None
    cache.reorder_cache(torch.tensor([1, 0]))
    assert storage() is None


@torch.no_grad()
def test_forward_derivatives_pass_through_the_cache():
    model = build({"attn_implementation": "eager"}, dtype=torch.float64)
    embeddings = model.get_input_embeddings()(IDS[:, :4])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(embeddings, torch.randn_like(embeddings))
        step = model(inputs_embeds=dual[:, 3:], cache=model(inputs_embeds=dual[:, :3]).cache).logits
        whole = model(inputs_embeds=dual).logits[:, 3:]
        assert_close(forward_ad.unpack_dual(step).tangent, forward_ad.unpack_dual(whole).tangent)
