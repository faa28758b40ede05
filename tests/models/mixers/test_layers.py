"""`TAttention` and `WienerAttention`, as layers of someone else's model."""

import copy

import pytest
import torch
from torch.testing import assert_close

from modeling_tattention import TAttention, WienerAttention
from tests.contract.models import build, build_seq2seq
from tests.models.t_attention.reference import reference_mixer

both = pytest.mark.parametrize("kind", [TAttention, WienerAttention])


def layer_of(kind, **options):
    torch.manual_seed(0)
    layer = kind(32, 4, **options).double()
    for weight in layer.parameters():
        weight.data += 0.08 * torch.randn_like(weight)
    return layer


def inputs(batch=2, length=7):
    return torch.randn(batch, length, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(length))


def reference_wiener(layer, x, source=None, causal=False, positions=False):
    roles = (layer.q_proj, x), *((one, x if source is None else source) for one in (layer.k_proj, layer.v_proj))
    query, key, value = (one(rows).unflatten(-1, (4, 8)).transpose(1, 2) for one, rows in roles)
    query, key = (heads * (heads.square().mean(-1, keepdim=True) + 1e-6).rsqrt() for heads in (query, key))
    q, k = torch.fft.fft(query)[:, :, :, None], torch.fft.fft(key)[:, :, None]
    errors = torch.fft.ifft((k * q.conj() + 8) / (k.abs().square() + 8)).real - torch.eye(8)[0]
    scores = -(6.25 * 8 / 8**0.5) * layer.scores.log_scale.exp()[:, None, None] * errors.square().sum(-1) / 4
    distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
    if positions:
        scores = scores - 4.0 ** -torch.arange(1, 5)[:, None, None] * distance.abs()
    if causal:
        scores = scores.masked_fill(distance < 0, -torch.inf)
    return layer.o_proj((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


def assert_agrees_in_fp32(layer, run, reference):
    """Compares the output and every gradient of the fast path with the reference's in float64."""

    def results(forward, module, x):
        output = forward(module, x.requires_grad_())
        return output, *torch.autograd.grad(output, [x, *module.parameters()], inputs(3)[1:].to(output))

    actual, expected = results(run, copy.deepcopy(layer).float(), inputs().float()), results(reference, layer, inputs())
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours - exact).norm() < 1e-4 * exact.norm()


def test_t_attention_follows_its_equations_on_its_kernel(loops_run):
    layer = layer_of(TAttention)

    def reference(layer, x):
        mixer = copy.copy(layer)
        mixer.config = build({}).config
        return reference_mixer(mixer, x)

    assert_agrees_in_fp32(layer, lambda layer, x: layer(x), reference)
    assert {name.split(".")[0] for name in loops_run} == {"qkv"}


@pytest.mark.parametrize("options", [{"causal": c, "positions": p} for c in (True, False) for p in (True, False)])
def test_wiener_attention_follows_its_equations_on_its_kernel(options, loops_run):
    layer, source = layer_of(WienerAttention, **options), inputs(length=4)
    assert_agrees_in_fp32(layer, lambda layer, x: layer(x), lambda layer, x: reference_wiener(layer, x, **options))
    assert_agrees_in_fp32(
        layer, lambda layer, x: layer(x, source.float()), lambda *both: reference_wiener(*both, source)
    )
    assert any(name.startswith("wiener_features") for name in loops_run)


@both
@pytest.mark.parametrize("causal", [True, False])
def test_only_a_layer_that_is_not_causal_sees_later_tokens(kind, causal):
    layer, x = layer_of(kind, causal=causal), inputs()
    assert torch.allclose(layer(x)[:, :4], layer(x[:, :4])) == causal


@both
@pytest.mark.parametrize("positions", [True, False])
def test_only_positions_tell_the_order_of_earlier_tokens(kind, positions):
    layer, x = layer_of(kind, positions=positions, temporal_kernel=1), inputs()
    assert torch.allclose(layer(x)[:, -1], layer(x[:, [5, 4, 3, 2, 1, 0, 6]])[:, -1]) != positions


@both
@pytest.mark.parametrize("options", [{}, {"causal": False}, {"temporal_kernel": 3, "gate_and_path": True}])
def test_padding_may_stand_anywhere_and_hold_anything(kind, options):
    layer, mask = layer_of(kind, **options), torch.tensor([[0, 1, 1, 0, 1, 1, 0], [0] * 7])
    x = inputs().masked_fill(mask[..., None] == 0, torch.nan)
    output = layer(x, attention_mask=mask)
    assert_close(output[:1, mask[0] == 1], layer(x[:1, mask[0] == 1]))
    output.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())


@pytest.mark.parametrize("scores", [None, {"wiener_metric": "plain"}])
def test_a_padded_source_counts_as_it_does_alone(scores):
    layer, mask = layer_of(WienerAttention, scores=scores), torch.tensor([[True, False, True, True]])
    x, source = inputs(1), inputs(1, 4).masked_fill(~mask[..., None], torch.nan)
    assert_close(layer(x, source, source_mask=mask), layer(x, source[:, mask[0]]))
    assert_close(layer(x[:, :1], source, source_mask=mask), layer(x, source[:, mask[0]])[:, :1])


@both
def test_dropout_acts_only_in_training(kind):
    layer, x = layer_of(kind, dropout=0.5), inputs()
    assert not torch.allclose(layer(x), layer(x))
    assert_close(layer.eval()(x), layer_of(kind)(x))


@both
@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda kind: kind(30, 4), "multiple of heads"),
        (lambda kind: kind(32, 4, dropout=1), "dropout"),
        (lambda kind: kind(32, 4, temporal_kernel=0), "temporal_kernel must be positive"),
        (lambda kind: kind(32, 4)(torch.ones(0, 5, 32)), "not empty"),
        (lambda kind: kind(32, 4)(torch.ones(5, 32)), r"\[batch, time, 32\]"),
        (lambda kind: kind(32, 4)(torch.ones(1, 5, 32), attention_mask=torch.zeros(1, 5)), "booleans or integers"),
        (lambda kind: kind(32, 4, **{"basis": "x"} if kind is TAttention else {"scores": {"x": 1}}), "'x'"),
    ],
)
def test_a_mistake_names_its_cause(kind, use, cause):
    with pytest.raises(ValueError, match=cause):
        use(kind)


def test_a_source_may_not_have_more_rows_than_the_input():
    with pytest.raises(ValueError, match="3 rows"):
        layer_of(WienerAttention)(inputs(1), inputs(3))


def test_our_models_are_built_on_the_layers():
    first, second = build({"mixers": ["t_attention", "wiener"]}).model.layers
    decoder = build_seq2seq({}).model.decoder.layers[0]
    assert isinstance(first.mixer, TAttention)
    for layer in (second.mixer, decoder.self_attn, decoder.cross_attn):
        assert isinstance(layer, WienerAttention)
        WienerAttention(32, 4).load_state_dict(layer.state_dict())
