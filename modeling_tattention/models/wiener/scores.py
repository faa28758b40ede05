"""How attention compares queries with keys: by the Wiener metric, or by the dot product that is its control."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers import initialization as init
from transformers.utils.generic import maybe_autocast

from ..common.configuration import VersionedConfig
from ..common.mixing import EXPORTED_ATTENTION, apply_mask, causal_pairs, softmax_attention
from ..common.operations import at_least_fp32
from .features import (
    MAX_MATRIX_DFT,
    ROUNDINGS,
    UNIFORM,
    circular_features,
    filter_length,
    gaussian_penalty,
    join_features,
    key_features,
    query_features,
    safe_root,
    spectrum,
    whitened,
    width_multiple,
)
from .tiles import (
    POSITION_DIGITS,
    distance_slopes,
    penalised_errors,
    position_digits,
    single_query_attention,
    tiled_attention,
)

# Default scales, per channel of a head: 200 and 100 at width 32. They give scores about the spread of a dot product's.
SCALE_PER_CHANNEL = {"squared": 6.25, "plain": 3.125}
DEFAULT_SERIES = (1.0, 0.5)


class WienerScoresConfig(VersionedConfig):
    """The fields that choose the form of Wiener attention. The default form learns best, and runs on stock SDPA.

    Args:
        wiener_metric: "squared", which runs on SDPA, or "plain", which runs in tiles of queries.
        wiener_filter_scale: 1 is a circular filter; 2 pads with zeros to 2 · head width − 1 taps.
        wiener_eps: The whitening factor. None: the head width, which is a normalised key's mean power.
        wiener_normalize: Whether queries and keys are RMS-normalised first.
        wiener_scale: What the metric is multiplied by. None: 6.25 · head width, or half of that for the plain metric.
        wiener_learn_scale: Whether each head learns its scale, from that start.
        wiener_penalty: The weights W over a filter's lags: "uniform", "cosine", "gaussian" or "learned". The last two
            need a filter for each pair of tokens, which is far slower.
        wiener_cosine_series: The c_r of the cosine penalty W²(τ) = Σ_r c_r cos(2πrτ / taps). None: [1, 0.5].
        wiener_penalty_std: The width of the Gaussian penalty, with the lags scaled to [-1, 1].
    """

    wiener_metric: str = "squared"
    wiener_filter_scale: float | int = 1
    wiener_eps: float | int | None = None
    wiener_normalize: bool = True
    wiener_scale: float | int | None = None
    wiener_learn_scale: bool = True
    wiener_penalty: str = "uniform"
    wiener_cosine_series: list[float | int] | None = None
    wiener_penalty_std: float | int = 0.3

    @classmethod
    def of_layer(cls, width: int, heads: int, dropout: float, chosen: Mapping[str, Any]) -> Self:
        """Returns the settings of a stand-alone layer."""
        for name in chosen.keys() - {field.name for field in fields(cls) if field.name.startswith("wiener_")}:
            raise ValueError(f"{name!r} is none of the `wiener_` fields of {cls.__name__}")
        own: Any = {"hidden_size": width, "num_attention_heads": heads, "attention_dropout": dropout}
        return cls(**own | {"rms_norm_eps": 1e-6, "attn_implementation": "sdpa"}, **chosen)

    def validate_architecture(self) -> None:
        self._require_choice("wiener_metric", self.wiener_metric, ("squared", "plain"))
        self._require_choice("wiener_penalty", self.wiener_penalty, ("uniform", "cosine", "gaussian", "learned"))
        self._require_positive("wiener_eps", "wiener_scale", "wiener_penalty_std")
        if not 1 <= self.wiener_filter_scale < math.inf:
            raise ValueError(f"wiener_filter_scale must be at least 1, not {self.wiener_filter_scale}")
        if (series := self.wiener_cosine_series) is not None:
            if self.wiener_penalty != "cosine":
                raise ValueError(f"wiener_cosine_series is set, but wiener_penalty is {self.wiener_penalty!r}")
            squares = [sum(c * math.cos(r * step * math.pi / 360) for r, c in enumerate(series)) for step in range(361)]
            if not (series and 0 < series[0] < math.inf and all(square >= -1e-9 for square in squares)):
                raise ValueError(f"wiener_cosine_series {series} is a squared weight, so it must not go below zero")


class DotScores(nn.Module):
    """scores = scale · q·k / √width, with q and k RMS-normalised and a learned scale for each head.

    Queries, keys and values are [batch, heads, tokens, width]. What `keys` returns is what a cache holds.
    """

    num_key_value_groups = 1  # read by the attention backends, as is `is_causal`

    def __init__(self, config: PreTrainedConfig, causal: bool) -> None:
        super().__init__()
        self.config, self.is_causal, self.attention_dropout = config, causal, config.attention_dropout
        self.num_heads = config.num_attention_heads
        self.width = getattr(config, "head_width", None) or config.hidden_size // self.num_heads
        self.norm_eps = config.rms_norm_eps if config.wiener_normalize else None
        self.initial_scale = 1.0
        self.log_scale = nn.Parameter(torch.zeros(self.num_heads)) if config.wiener_learn_scale else None

    def reset_parameters(self) -> None:
        if self.log_scale is not None:
            init.zeros_(self.log_scale)

    def keys(self, key: Tensor, position_ids: Tensor | None = None) -> Tensor:
        return self._normalised(key).to(key.dtype)

    def forward(
        self, query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Returns [batch, Tq, heads, width], and the weights under the eager backend."""
        query = self._normalised(query)
        scaled = query * self._scale(query)[:, None, None]
        return softmax_attention(self, scaled.to(keys.dtype), keys, value, mask, 1.0, **kwargs)

    def _normalised(self, heads: Tensor) -> Tensor:
        heads = at_least_fp32(heads)
        return heads if self.norm_eps is None else F.rms_norm(heads, (self.width,), eps=self.norm_eps)

    def _scale(self, like: Tensor, times: float = 1.0) -> Tensor:
        """Returns times · scale / √width, for each head."""
        log_scale = self.log_scale
        learned = like.new_ones(self.num_heads) if log_scale is None else log_scale.to(like.dtype).exp()
        return learned * (times * self.initial_scale * self.width**-0.5)


class WienerScores(DotScores):
    """scores = −scale · WSM² / √width, or −scale · WSM / √width for the plain metric; see features.py.

    | penalty            | squared metric       | plain metric       |
    | uniform, cosine    | features, stock SDPA | features, in tiles |
    | gaussian, learned  | filters, in tiles    | filters, in tiles  |

    With `distance_bias`, keys also carry their position, and each head prefers near ones by a fixed slope.
    """

    def __init__(self, config: PreTrainedConfig, causal: bool, distance_bias: bool = False) -> None:
        super().__init__(config, causal)
        self.distance_bias = distance_bias
        self.squared = config.wiener_metric == "squared"
        self.initial_scale = config.wiener_scale or SCALE_PER_CHANNEL[config.wiener_metric] * self.width
        self.length = filter_length(self.width, config.wiener_filter_scale)
        self.eps = config.wiener_eps or self.width
        self.series = (
            tuple(config.wiener_cosine_series or DEFAULT_SERIES) if config.wiener_penalty == "cosine" else UNIFORM
        )
        self.factorises = config.wiener_penalty in ("uniform", "cosine")
        self.is_inner_product = self.squared and self.factorises
        self.is_circular = (
            self.is_inner_product and self.series == UNIFORM and self.length == self.width <= MAX_MATRIX_DFT
        )
        is_learned = config.wiener_penalty == "learned"
        self.log_penalty = nn.Parameter(torch.zeros(self.num_heads, self.length)) if is_learned else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.log_penalty is not None:
            init.zeros_(self.log_penalty)

    def keys(self, key: Tensor, position_ids: Tensor | None = None) -> Tensor:
        rows = at_least_fp32(key.transpose(1, 2))  # as it lies in memory, which spares the DFT a copy
        digits = None
        if self.distance_bias and position_ids is not None:
            digits = position_digits(position_ids, rows)[:, :, None]
        if self.is_circular:
            return self._circular(rows, self._scale(rows, -0.25), digits, key)
        with maybe_autocast(key.device.type, enabled=False):
            factor = self._factor(rows)[..., 0]
            rows = self._normalised(rows)
            if self.factorises:
                parts = key_features(rows, self.length, self.eps, self.series, -factor if self.squared else factor)
            else:
                parts = whitened(rows, self.length, self.eps)
            return self._joined(parts, digits, key)

    def forward(
        self, query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        features = self._queries(at_least_fp32(query.transpose(1, 2)), keys)
        if not self.is_inner_product:
            return self._attend_in_tiles(features, keys, value, mask, kwargs.get("is_causal") is False)
        if self.config._attn_implementation == EXPORTED_ATTENTION:
            return softmax_attention(self, features, keys, value, mask, 1.0, **kwargs)
        if query.shape[2] > 1:  # SDPA fuses only equal widths; for one query, padding the cache would cost more
            value = F.pad(value.transpose(1, 2), (0, keys.shape[-1] - self.width)).transpose(1, 2)
        elif self._sdpa_would_not_fuse(keys):
            return single_query_attention(features, keys, value, mask), None
        output, weights = softmax_attention(self, features, keys, value, mask, 1.0, **kwargs)
        return output[..., : self.width], weights

    def _queries(self, rows: Tensor, keys: Tensor) -> Tensor:
        slopes = distance_slopes(self.num_heads, rows) if self.distance_bias and self.is_inner_product else None
        if self.is_circular:
            return self._circular(rows, None, slopes, keys)
        with maybe_autocast(rows.device.type, enabled=False):
            rows = self._normalised(rows)
            if self.factorises:
                return self._joined(query_features(rows, self.length, self.series), slopes, keys)
            return self._joined([spectrum(rows, self.length).flatten(-2)], slopes, keys)

    def _circular(self, rows: Tensor, factor: Tensor | None, first: Tensor | None, like: Tensor) -> Tensor:
        features = circular_features(rows, factor, first, self.eps, self.norm_eps)
        return (features if features.dtype == like.dtype else features.to(like.dtype)).transpose(1, 2)

    def _sdpa_would_not_fuse(self, keys: Tensor) -> bool:
        """For unequal widths a CPU has only SDPA's reference code, which plain products replace at full precision."""
        is_exact = keys.dtype.itemsize >= 4 and not torch.is_autocast_enabled("cpu")
        drops = self.training and self.attention_dropout > 0
        return keys.is_cpu and is_exact and not drops and self.config._attn_implementation == "sdpa"

    def _joined(self, parts: list[Tensor], first: Tensor | None, like: Tensor) -> Tensor:
        """Joins `first`, if any, and parts of [batch, tokens, heads, ·] into [batch, heads, tokens, features]."""
        if not self.is_inner_product:  # a root magnifies the rounding of 16 bits, so these features stay wide
            return join_features(parts, first, parts[0].dtype, 1).transpose(1, 2)
        return join_features(parts, first, like.dtype, width_multiple(like)).transpose(1, 2)

    def _attend_in_tiles(
        self, query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None, looks_ahead: bool
    ) -> tuple[Tensor, Tensor | None]:
        factor, key_bias = self._factor(query), None
        if self.distance_bias:
            key_bias = (keys[..., :POSITION_DIGITS] * distance_slopes(self.num_heads, query)[:, None]).sum(-1)
            keys = keys[..., POSITION_DIGITS:]
        dropout = self.attention_dropout if self.training else 0.0
        keep_weights = self.config._attn_implementation == "eager"
        floor = factor.detach() * (ROUNDINGS * torch.finfo(query.dtype).eps * sum(map(abs, self.series)))

        def score(tile: Tensor, seen: Tensor) -> Tensor:
            if self.factorises:
                scores = -safe_root(tile @ seen.mT, floor)
            else:
                errors = factor * penalised_errors(tile, seen, self._penalty(tile))
                scores = -errors if self.squared else -safe_root(errors, floor)
            return scores if key_bias is None else scores + key_bias[:, :, None, : seen.shape[2]]

        if self.config._attn_implementation == EXPORTED_ATTENTION:  # whose runtime cuts a long input up itself
            scores = score(query, keys)
            scores = apply_mask(scores, causal_pairs(scores) if mask is None else mask) if self.is_causal else scores
            return (scores.softmax(-1) @ value).transpose(1, 2), None
        causal = self.is_causal and not looks_ahead and mask is None and query.shape[2] > 1
        cost = 1 if self.factorises else self.length
        return tiled_attention(score, query, keys, value, mask, causal, dropout, cost, keep_weights)

    def _factor(self, like: Tensor) -> Tensor:
        """Returns the factor from ‖W ⊙ (v − δ)‖² = 4·WSM² to minus the score, or to the plain score's square."""
        return (self._scale(like, 0.25) if self.squared else self._scale(like, 0.5).square())[:, None, None]

    def _penalty(self, like: Tensor) -> Tensor:
        if self.log_penalty is not None:
            return self.log_penalty.to(like.dtype).exp()
        return gaussian_penalty(self.length, self.config.wiener_penalty_std, like)[None]
