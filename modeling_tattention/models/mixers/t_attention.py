"""T-Attention: attention whose Q, K, V and output matrices are learned functions of each channel.

Each of q, k and v has weights of its own for the first two lines. All products are taken channel by channel.

    z_t = Σ_s w_s ⊙ x_{t-s}                          the temporal kernel
    q_t = g ⊙ z_t + b + Σ_k c_k ⊙ φ_k(z_t)           function projection, on a fixed basis φ; likewise k_t and v_t
    y = gain ⊙ softmax(q kᵀ / √head) v               heads are slices of the channels; positions rotate q and k
    out_t = y_t ⊙ (1 + γ ⊙ x_t) + Σ_s p_s ⊙ x_{t-s}  the gate and path, if the layer has them

The layer comes first, then its projection, which takes q, k and v together on an axis of roles. Last is the mixer that
gives the layer a model's config and caches.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedConfig
from transformers import initialization as init
from transformers.utils.generic import maybe_autocast

from ..common.cache import KernelCacheLayer, TapLayout, cached_layout, extend_cache
from ..common.mixing import AttentionMixer, MixerContext, check_heads, check_layer, layer_context, softmax_attention
from ..common.operations import (
    SINUSOID_BASE,
    at_least_fp32,
    call_with_adapters,
    constant,
    has_kernel,
    is_bare,
    is_eager,
    kept,
    may_recompute,
    position_table,
    rotate,
    weighted_sum,
)
from ..common.pretrained import init_if_standalone
from ..common.temporal import (
    CHANNEL_SCALE,
    GateAndPath,
    TemporalKernel,
    apply_kernels,
    by_role,
    gated_with_path,
    of_roles,
    scaled,
    temporal_taps,
)
from ..t_attention.bases import OTHER_BASES, Basis, BasisSettings

# In our models, the layer's output is added to embeddings that start at 0.02. Under the time update, it is in radians.
INITIAL_GAIN = {"function": 0.02, "time": 0.3}


class TAttention(nn.Module):
    """T-Attention as a layer for any PyTorch model. It maps [batch, time, width] to the same shape.

    It has no matrix, so it moves information only along the sequence. Follow it with an MLP, and normalise its input.

    Args:
        width, heads: The channels, and the attention heads that they are split into.
        causal: False lets each token attend to later ones too. The temporal kernel always looks back.
        positions: Whether queries and keys get rotary positions.
        temporal_kernel: How many tokens the per-channel convolution spans.
        basis, num_basis: The family of functions, as in `TAttentionConfig`, and how many of them each channel has.
        gate_and_path: Whether the output is gated by the input, and the last tokens are added to it.
        projection_size: The width, over all heads, that queries and keys are resampled to. None: `width`.
        dropout: On the attention weights.
        gain: The scale at which the output starts.
    """

    config: Any = None  # read by the attention backends, as is the next
    num_key_value_groups = 1
    roles = "qkv"
    is_causal: bool
    kernel_size: int
    attention_dropout: float

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        causal: bool = True,
        positions: bool = True,
        temporal_kernel: int = 3,
        basis: str | BasisSettings = "polynomial",
        num_basis: int = 3,
        gate_and_path: bool = False,
        projection_size: int | None = None,
        dropout: float = 0.0,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        basis = BasisSettings(basis, num_basis) if isinstance(basis, str) else basis
        if basis.name not in BASES:
            raise ValueError(f"unknown basis {basis.name!r}: choose from {', '.join(BASES)}")
        sizes = {"temporal_kernel": temporal_kernel, "num_basis": basis.size, "projection_size": projection_size}
        check_layer(width, heads, dropout, **sizes)
        self.score_width, remainder = divmod(projection_size or width, heads)
        if remainder or (positions and self.score_width % 2):
            raise ValueError(
                f"{projection_size or width} channels must split into {heads} heads, "
                "whose width must be even unless positions=False"
            )
        self.width, self.num_heads, self.kernel_size = width, heads, temporal_kernel
        self.is_causal, self.has_positions, self.attention_dropout = causal, positions, dropout
        self.resamples = projection_size is not None
        self.kernel = TemporalKernel(self.roles, temporal_kernel, width)
        self.projection = FunctionProjection(self.roles, basis, width, gain)
        self.gate_and_path = GateAndPath(temporal_kernel, width) if gate_and_path else None

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`attention_mask` [batch, time] is 1 or True on real tokens. Padding may stand anywhere and hold anything."""
        x, context = layer_context(x, attention_mask, self.width, self.is_causal)
        if self.has_positions:
            table = position_table(context.position_ids, self.score_width, SINUSOID_BASE, x.dtype)
            context.rotations[self.score_width] = table
        layout = None, context.is_real, None
        query, key, value = self.project(x, context.rotations, layout)
        mixed, _ = softmax_attention(self, query, key, value, context.attention_mask)
        return gated_with_path(self.gate_and_path, mixed.flatten(2), x, layout)

    def project(self, x: Tensor, rotations: dict[int, Tensor], layout: TapLayout) -> list[Tensor]:
        """Returns q, k and v, each [batch, heads, time, head width]. The output's gain is already in v."""
        if not self._is_bare():
            return self._project_stepwise(temporal_taps(x, self.kernel_size, *layout), "qkv", rotations)
        table = None if self.resamples else rotations.get(self.score_width)
        fused: Any = project_qkv
        if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled() and may_recompute():
            # Left to itself, the compiler keeps z for each role. Computing it again is quicker than storing it.
            fused = partial(checkpoint, project_qkv, use_reentrant=False)
        projected = fused(x, *layout, table, *self._weights())
        return self._heads(projected, "qkv", {} if table is not None else rotations, x.dtype)

    def _project_stepwise(self, taps: Sequence[Tensor], roles: str, rotations: dict[int, Tensor]) -> list[Tensor]:
        """Calls the two modules, as hooks, adapters and offloading need. `project_qkv` does the same in one pass."""
        z = call_with_adapters(self.kernel, taps, roles)
        return self._heads(call_with_adapters(self.projection, z, roles), roles, rotations, taps[0].dtype)

    def _heads(
        self, projected: Sequence[Tensor], roles: str, rotations: dict[int, Tensor], dtype: torch.dtype
    ) -> list[Tensor]:
        heads = [torch.unflatten(channels, -1, (self.num_heads, -1)) for channels in projected]
        if (count := len(roles.removesuffix("v"))) and (rotations or self.resamples):  # q and k share their calls
            scoring = resample_channels(torch.cat(heads[:count], dim=2), self.score_width)
            heads[:count] = (rotate(scoring, rotations[self.score_width]) if rotations else scoring).chunk(count, dim=2)
        # A kernel may give autocast's narrower dtype, which stays.
        return [(x.to(dtype) if x.dtype.itemsize > dtype.itemsize else x).transpose(1, 2) for x in heads]

    def _is_bare(self) -> bool:
        return is_bare(self.kernel, TemporalKernel) and is_bare(self.projection, FunctionProjection)

    def _weights(self) -> tuple[Any, ...]:
        """Returns the last arguments of `project_qkv`."""
        own = self.projection
        return own.basis, self.kernel.weight, own.slope, own.bias, own.coefficients, own.gain


class FunctionProjection(nn.Module):
    """f(z) = g ⊙ z + b + Σ_k c_k ⊙ φ_k(z), once for each role; the value is also multiplied by the output gain.

    The gain belongs after the attention, but it commutes with it, and folding it into the value's weights saves a pass
    over the output.
    """

    def __init__(self, roles: str, basis: BasisSettings, channels: int, initial_gain: float) -> None:
        super().__init__()
        self.roles, self.basis, self.initial_gain = roles, basis, initial_gain
        self.slope = nn.Parameter(torch.empty(len(roles), channels))
        self.bias = nn.Parameter(torch.empty(len(roles), channels))
        self.coefficients = nn.Parameter(torch.empty(basis.size, len(roles), channels))
        self.gain = nn.Parameter(torch.empty(channels))
        init_if_standalone(self)

    def reset_parameters(self) -> None:
        init.constant_(self.slope, 1 / CHANNEL_SCALE)
        init.zeros_(self.bias)
        init.zeros_(self.coefficients)
        init.constant_(self.gain, self.initial_gain / CHANNEL_SCALE)

    def forward(self, inputs: Sequence[Tensor], roles: str) -> list[Tensor]:
        """`inputs` and the results hold one [batch, time, channels] tensor for each of `roles`."""
        weights = of_roles(projection_weights(self.slope, self.bias, self.coefficients, self.gain), self.roles, roles)
        return by_role(function_projection(torch.stack(tuple(inputs), dim=-2), weights, self.basis))

    def extra_repr(self) -> str:
        return f"roles={self.roles}, basis={self.basis.name}, num_basis={self.basis.size}, channels={len(self.gain)}"


def polynomial(z: Tensor, settings: BasisSettings) -> Iterator[Tensor]:
    """u, u², u³ … of u = z / (1 + |z|), which lies in (-1, 1) and so keeps any degree finite."""
    squashed = power = z / (1 + z.abs())
    yield power
    for _ in range(1, settings.size):
        power = power * squashed
        yield power


BUILT_IN = {"polynomial": Basis(polynomial), **OTHER_BASES}
BASES = dict(BUILT_IN)  # users add theirs here


def function_projection(z: Tensor, weights: Tensor, basis: BasisSettings) -> Tensor:
    """f(z) = g ⊙ z + b + Σ_k c_k ⊙ φ_k(z), for z [..., roles, channels] and weights from `projection_weights`."""

    def terms() -> Iterator[Tensor]:
        yield z
        yield constant((1.0,), z).expand_as(z)
        yield from BASES[basis.name].terms(z, basis)

    return weighted_sum(terms(), weights)


def projection_weights(slope: Tensor, bias: Tensor, coefficients: Tensor, gain: Tensor) -> Tensor:
    """Returns g, b and each c_k at their true scale, [2 + basis.size, roles, channels]. The last role has the gain."""
    scales = F.pad(CHANNEL_SCALE**2 * at_least_fp32(gain)[None], (0, 0, len(slope) - 1, 0), value=CHANNEL_SCALE)
    return scales * torch.cat((slope[None], bias[None], coefficients))


def resample_channels(heads: Tensor, size: int) -> Tensor:
    """[..., width] → [..., size]: linear interpolation upwards, window means downwards, so no channel is dropped."""
    width = heads.shape[-1]
    if size == width:
        return heads
    with maybe_autocast(heads.device.type, enabled=False):
        return heads @ kept(_resampling, heads, width, size, heads.dtype)


def _resampling(width: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a matrix [width, size], as CUDA interpolates row after row, and MPS refuses to pool to uneven sizes."""
    exact = torch.promote_types(dtype, torch.float32)
    old, new = (torch.arange(count, dtype=exact, device=device) for count in (width, size))
    if size > width:
        places = ((new + 0.5) * (width / size) - 0.5).clamp(0, width - 1)
        return (1 - (places - old[:, None]).abs()).relu().to(dtype)
    offsets = size * old[:, None] - width * new
    windows = ((offsets > -size) & (offsets < width)).to(exact)  # those of adaptive pooling
    # A mean of r independent channels has 1/r of their variance; restore it, or attention starts out flat.
    return (windows * (math.sqrt(width / size) / windows.sum(0))).to(dtype)


@has_kernel("qkv")
def project_qkv(
    inputs: Tensor,
    history: Tensor | None,
    is_real: Tensor | None,
    reach: Tensor | None,
    table: Tensor | None,
    basis: BasisSettings,
    kernel: Tensor,
    *projection: Tensor,
) -> tuple[Tensor, ...]:
    """The temporal kernel, function projection and rotation as one operation, which a compiled kernel can replace.

    It returns q, k and v, each [batch, time, channels] in at least fp32. A kernel may round them as attention would.

    inputs, history, is_real, reach: as for `temporal_taps`.
    table: the rotary table that turns each head of q and k, or None.
    kernel, projection: the stored weights of a `TemporalKernel`, and of a `FunctionProjection` in their order there.
    """
    z = apply_kernels(temporal_taps(inputs, len(kernel), history, is_real, reach), scaled(kernel))
    projected = function_projection(z, projection_weights(*projection), basis)  # [batch, time, 3, channels]
    if table is None:
        return projected.unbind(2)
    scoring, value = projected.split((2, 1), dim=2)
    turned = rotate(scoring.flatten(2).unflatten(2, (-1, 2 * table.shape[-1])), table)
    return *turned.flatten(2).chunk(2, dim=2), value.squeeze(2)


class TAttentionMixer(AttentionMixer, TAttention):
    """`TAttention` in our backbone. With `t_attention_attends=False` it is the control out = gain ⊙ v."""

    name = "t_attention"
    default_temporal_kernel = 3

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        self.attends, self.roles = config.t_attention_attends, "qkv" if config.t_attention_attends else "v"
        super().__init__(
            config,
            layer_idx,
            width=config.hidden_size,
            heads=config.num_attention_heads,
            positions=config.position_embedding == "rotary",
            temporal_kernel=self.temporal_kernel(config),
            basis=BasisSettings(config.basis, config.num_basis, config.gaussian_mean, config.gaussian_variance),
            gate_and_path=config.gate_and_path,
            projection_size=config.projection_size,
            gain=INITIAL_GAIN[str(config.update)],
        )
        self.rotary_width, self.caches_input = self.score_width, self._caches_input(config)

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        if cache is not None and self.caches_input:
            return self._with_input_cache(hidden_states, context, cache, **kwargs)

        layout = cached_layout(hidden_states, self.kernel_size, context, cache, self.layer_idx)
        if cache is not None and (room := self._room_for_a_step(hidden_states, context, cache)):
            table = context.rotations.get(self.score_width)
            output, weights = attend_from_token(hidden_states, layout[0], *room, table, *self._weights()), None
        elif self.attends:
            query, key, value = self.project(hidden_states, context.rotations, layout)
            if cache is not None:
                key, value = extend_cache(cache, key, value, self.layer_idx)
            output, weights = self.attend(query, key, value, context, **kwargs)
        else:
            (value,) = self._project_stepwise(temporal_taps(hidden_states, self.kernel_size, *layout), "v", {})
            if cache is not None:  # it keeps one number a token, from which it tells its length
                extend_cache(cache, value[:, :1, :, :1], value[:, :1, :, :1], self.layer_idx)
            output, weights = value.transpose(1, 2).flatten(2), None
        return gated_with_path(self.gate_and_path, output, hidden_states, layout), weights

    @staticmethod
    def _caches_input(config: PreTrainedConfig) -> bool:
        return config.t_attention_cache == "input" and config.t_attention_attends

    @classmethod
    def cache_layer_type(cls, config: PreTrainedConfig) -> str:
        return "full_attention" if cls._caches_input(config) else super().cache_layer_type(config)

    @classmethod
    def has_plain_cache(cls, config: PreTrainedConfig) -> bool:
        keeps_heads = config.t_attention_attends and config.projection_size in (None, config.hidden_size)
        return keeps_heads and not cls._caches_input(config) and super().has_plain_cache(config)

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        check_heads("hidden_size", config, rotated=config.projection_size is None)
        if config.projection_size is not None:
            check_heads("projection_size", config, rotated=True)

    def _room_for_a_step(
        self, inputs: Tensor, context: MixerContext, cache: Cache
    ) -> tuple[Tensor, Tensor, int] | None:
        """Makes room in the cache if this is a plain decoding step on a CPU, which is quickest as a single call."""
        if torch.is_grad_enabled() or not is_eager() or inputs.shape[1] != 1 or self.training or self.resamples:
            return None
        is_plain = context.mask is None and context.is_real is None and context.reach is None
        if not (is_plain and self.attends and inputs.is_cpu and inputs.dtype == torch.float32 and self._is_bare()):
            return None
        layer = cache.layers[self.layer_idx]
        is_stock = type(layer) is KernelCacheLayer and self.config._attn_implementation == "sdpa"
        return cast(KernelCacheLayer, layer).room_for(inputs) if is_stock else None

    def _with_input_cache(
        self, inputs: Tensor, context: MixerContext, cache: Cache, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Decodes from a cache of the mixer's inputs alone, which halves the memory and recomputes keys and values.

        The cache's slot for values holds two integers a token: its position, and its reach into its document, with
        the bits inverted (so negative) for padding.
        """
        batch, length, _ = inputs.shape
        forgotten = cache.get_mask_sizes(length, self.layer_idx)[1]
        slots = torch.arange(length, device=inputs.device) + cache.get_seq_length(self.layer_idx) - forgotten
        positions = context.position_ids.expand(batch, -1)
        reach = context.reach if context.reach is not None else torch.full_like(positions, self.kernel_size)
        if context.is_real is not None:
            reach = torch.where(context.is_real, reach, ~reach)
        layout = torch.stack((positions, reach), dim=-1).to(torch.int32)
        all_inputs, layout = extend_cache(cache, inputs[:, None], layout[:, None], self.layer_idx)

        positions, reach = layout[:, 0].unbind(-1)
        all_inputs, is_real, reach = all_inputs[:, 0], reach >= 0, torch.maximum(reach, ~reach)
        rotations = {}
        if context.rotations:
            table = position_table(positions, self.score_width, self.config.rope_theta, inputs.dtype)
            rotations = {self.score_width: table}
        if self._is_bare():
            query, key, value = self.project(all_inputs, rotations, (None, is_real, reach))
            query = query[:, :, slots]
        else:
            taps = temporal_taps(all_inputs, self.kernel_size, None, is_real, reach)
            (query,) = self._project_stepwise([tap[:, slots] for tap in taps], "q", context.rotations)
            key, value = self._project_stepwise(taps, "kv", rotations)
        output, weights = self.attend(query, key, value, context, **kwargs)
        if self.gate_and_path is not None:
            in_place = output.new_zeros(all_inputs.shape).index_copy(1, slots, output)
            output = gated_with_path(self.gate_and_path, in_place, all_inputs, (None, is_real, reach))[:, slots]
        return output, weights


@has_kernel("decoding")
def attend_from_token(
    inputs: Tensor,
    history: Tensor | None,
    keys: Tensor,
    values: Tensor,
    slot: int,
    table: Tensor | None,
    basis: BasisSettings,
    *weights: Tensor,
) -> Tensor:
    """A decoding step without gradients, from `project_qkv` to the attention's output [batch, 1, channels].

    The token's key and value are written at `slot` of `keys` and `values`, [batch, heads, room, width] each.
    """
    roles = project_qkv(inputs, history, None, None, table, basis, *weights)
    query, keys[:, :, slot], values[:, :, slot] = (role.reshape_as(keys[:, :, 0]) for role in roles)
    output = F.scaled_dot_product_attention(query[:, :, None], keys[:, :, : slot + 1], values[:, :, : slot + 1])
    return output.reshape(inputs.shape)
