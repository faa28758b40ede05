"""The state-space mixers as layers: what they compute, how they start, their cache, and the presets."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, Mamba2Config, StaticCache, Trainer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.configuration.recipe import load_preset
from modeling_tattention.models.common.mixing import MixerContext
from modeling_tattention.models.common.temporal import SHORTEST_CONVOLUTION, temporal_convolution
from tests.contract.models import MODELS, SIZES, build, gradients, tokens
from tests.models.t_attention.reference import temporal_kernel_reference

every_mixer = pytest.mark.parametrize("name", ["ssm", "selective_ssm"])
CONTEXT = MixerContext(torch.arange(11)[None])


def test_the_selective_mixer_gives_mamba2s_output_and_gradients_with_its_weights():
    ours = build(MODELS["selective_ssm"]).model.layers[0].mixer
    sizes = {"hidden_size": 32, "num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8}
    peer = Mamba2Mixer(Mamba2Config(**sizes, layer_norm_epsilon=1e-6), layer_idx=0)
    weights = {"in_proj.weight": ours.in_proj.weight, "out_proj.weight": ours.out_proj.weight, "D": ours.skip}
    weights |= {"conv1d.weight": ours.kernel_weight.flip(0).T[:, None], "conv1d.bias": ours.kernel_bias}
    weights |= {"dt_bias": ours.step_bias, "A_log": ours.log_rate_bias, "norm.weight": ours.output_norm}
    assert weights.keys() == peer.state_dict().keys()
    inputs = torch.randn(2, 11, 32, requires_grad=True)
    outputs = ours(inputs, CONTEXT)[0], torch.func.functional_call(peer, weights, inputs)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.square().mean(), [inputs, *ours.parameters()]) for output in outputs))


def test_the_ssm_mixer_follows_its_equations():
    mixer = build(MODELS["ssm"], dtype=torch.float64).model.layers[0].mixer
    inputs = torch.randn(2, 11, 32, dtype=torch.float64)
    gate, x = mixer.in_proj(inputs).chunk(2, dim=-1)
    x = F.silu(sum(w * F.pad(x, (0, 0, lag, -lag)) for lag, w in enumerate(mixer.kernel_weight)) + mixer.kernel_bias)
    step = F.softplus(mixer.step_bias)[:, None]
    transition = torch.exp(step * torch.complex(-mixer.log_rate_bias.exp(), mixer.frequency_bias))
    state, outputs = 0, []
    for x_t in x.unbind(1):
        state = transition * state + step * x_t[..., None]
        outputs.append((torch.view_as_complex(mixer.readout).conj() * state).real.sum(-1) + mixer.skip * x_t)
    expected = mixer.out_proj(F.rms_norm(torch.stack(outputs, 1) * F.silu(gate), [32], mixer.output_norm, 1e-6))
    assert_close(mixer(inputs, CONTEXT)[0], expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("kernel_size", [1, 4])
@pytest.mark.parametrize("real_share", [1, 0.6])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
def test_the_grouped_convolution_equals_the_kernel_token_by_token(kernel_size, real_share, dtype, tolerance):
    torch.manual_seed(0)
    past, length = kernel_size - 1, SHORTEST_CONVOLUTION + 3
    shapes = (2, past + length, 5), (kernel_size, 5), (5,)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    is_real = torch.rand(2, length) < real_share
    with_history = F.pad(is_real, (past, 0), value=True)
    expected = temporal_kernel_reference(*leaves[:2], with_history, torch.zeros_like(with_history)) + leaves[2]
    timeline, weight, bias = (leaf.to(dtype) for leaf in leaves)
    actual = temporal_convolution(
        timeline[:, past:], weight, bias, timeline[:, :past], None if real_share == 1 else is_real
    )
    outputs = actual[is_real].double(), expected[:, past:][is_real]
    assert_close(*((x, torch.autograd.grad(x.sin().sum(), leaves)) for x in outputs), atol=tolerance, rtol=0)


@every_mixer
@pytest.mark.parametrize("layout", ["plain", "padded", "packed"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_segments_change_no_logit_gradient_or_state(name, layout, use_cache, monkeypatch):
    torch.manual_seed(0)
    model, ids = build({"mixers": name}, num_hidden_layers=1, dtype=torch.float64).train(), tokens(2, 513)
    mask = torch.rand(ids.shape) < (0.7 if layout == "padded" else 1)
    positions = (torch.arange(513) % 255)[None] if layout == "packed" else None
    mixer, calls = model.model.layers[0].mixer, []
    mixer.in_proj.register_forward_hook(lambda *_: calls.append(1))

    def results(segment_tokens):
        monkeypatch.setattr(type(mixer), "segment_tokens", segment_tokens)
        output = model(ids, mask, positions, use_cache=use_cache)
        states = [output.cache.layers[0].conv_states, output.cache.layers[0].recurrent_states] if use_cache else []
        return output.logits[mask], gradients(model, output.logits[mask].square().mean()), states

    assert_close(results(512), results(10**6), atol=1e-10, rtol=0)
    assert len(calls) == 3 + 1


@every_mixer
def test_steps_start_log_uniform_and_survive_loading_in_half_precision(name, tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "num_hidden_layers": 1, "selective_ssm_num_heads": 256}
    model = TAttentionForCausalLM(TAttentionConfig(**sizes, mixers=name))
    step_bias = model.model.layers[0].mixer.step_bias.detach()
    quartiles = F.softplus(step_bias).log10().quantile(torch.linspace(0, 1, 5))
    assert_close(quartiles, torch.linspace(-3, -1, 5), atol=0.2, rtol=0)
    model.save_pretrained(tmp_path)
    half = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert torch.equal(half.model.layers[0].mixer.step_bias, step_bias)
    output = half(tokens(1, 5) % 8)
    assert (output.logits.dtype, output.cache.layers[0].recurrent_states[0].dtype) == (torch.bfloat16, torch.float32)


def test_weight_decay_spares_the_time_scales():
    decayed = {name.rpartition(".")[2] for name in Trainer.get_decay_parameter_names(None, build(MODELS["hybrid"]))}
    assert "kernel_weight" in decayed
    assert not decayed & {"step_bias", "log_rate_bias", "frequency_bias", "output_norm"}


@every_mixer
@torch.no_grad()
def test_work_grows_linearly_and_a_decoding_step_not_at_all(name):
    model = build({"mixers": name})

    def cost(ids, cache=None):
        with FlopCounterMode(display=False) as counter:
            cache = model(ids, cache=cache).cache
        return counter.get_total_flops(), cache

    def held_bytes(cache):
        states = [x[0] for layer in cache.layers for x in (layer.conv_states, layer.recurrent_states)]
        return sum(state.untyped_storage().nbytes() for state in states)

    (short, short_cache), (middle, _), (long, long_cache) = (cost(tokens(1, n)) for n in (128, 256, 2048))
    assert long - short == 15 * (middle - short) > 0
    assert held_bytes(short_cache) == held_bytes(long_cache)
    assert cost(tokens(1, 1), short_cache)[0] == cost(tokens(1, 1), long_cache)[0]


@pytest.mark.parametrize("name", ["ssm", "selective_ssm", "hybrid"])
@torch.no_grad()
def test_a_static_cache_can_be_reset(name):
    model, ids = build(MODELS[name]), tokens(2, 6)
    cache = StaticCache(model.config, max_cache_len=8)
    model(tokens(2, 5, seed=2), cache=cache)
    cache.reset()
    assert_close(model(ids, cache=cache).logits, model(ids).logits)


@every_mixer
def test_misuse_of_a_cache_names_its_cause(name):
    model = build({"mixers": name, "temporal_kernel": 1})
    with pytest.raises(ValueError, match="no room for a state-space mixer's state"):
        model(tokens(1, 3), cache=DynamicCache(config=LlamaConfig(**SIZES)))
    cache = model(tokens(1, 3)).cache
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1)
    cache.activate_past_recording()
    model(tokens(1, 2), cache=cache)
    with pytest.raises(ValueError, match="cannot crop 3 tokens: the cache has recorded 2"):
        cache.crop(-3)


@pytest.mark.parametrize(
    ("preset", "millions"), [("base", 124), ("selective-ssm-base", 125), ("hybrid-base", 124), ("hybrid-small", 29)]
)
def test_a_preset_has_the_size_that_it_states(preset, millions):
    with torch.device("meta"):
        model = TAttentionForCausalLM(TAttentionConfig(**load_preset(preset, "t_attention")))
    assert round(model.num_parameters() / 1e6) == millions
