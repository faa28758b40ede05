"""The hot operations in few ONNX nodes, since a small model's decoding step is bound by their number."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from modeling_tattention.kernels import choice
from modeling_tattention.models.common.mixing import EXPORTED_ATTENTION, eager_attention
from modeling_tattention.models.common.temporal import scaled
from modeling_tattention.models.mixers.t_attention import BASES, BUILT_IN, function_projection, projection_weights
from modeling_tattention.models.t_attention.bases import BasisSettings
from modeling_tattention.tasks.export.stream_cache import StreamCache

HEAD_MULTIPLE = 8  # of the widths that the runtime's fused attention takes


@contextmanager
def exported_operators(config: Any) -> Iterator[None]:
    AttentionInterface.register(EXPORTED_ATTENTION, _attend)
    before, config._attn_implementation = config._attn_implementation, EXPORTED_ATTENTION
    choice.exported_forms |= {"qkv": _project_qkv, "rotation": _rotate}
    try:
        yield
    finally:
        config._attn_implementation = before
        choice.exported_forms.clear()


def last_steps(states: Tensor, count: Tensor, axis: int = 1) -> Tensor:
    """Keeps at most `count` steps. The tracer is told of no change in size, as it cannot follow one that may vary."""
    bounds = -count[None], torch.tensor([torch.iinfo(torch.long).max]), torch.tensor([axis])
    return torch.onnx.ops.symbolic("Slice", [states, *bounds], dtype=states.dtype, shape=states.shape)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, stream: Any = None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Given the `stream` and a set to note their names in, keys and values that stay may be extended in place."""
    names = [f"{role}_{getattr(module, 'layer_idx', None)}" for role in ("keys", "values")]
    cache: StreamCache | None = stream and stream[0]
    width = query.shape[-1]
    is_cached = cache is not None and names[0] in cache.before and cache.after[names[0]] is key
    if cache is None or not is_cached or value.shape[-1] != width or width % HEAD_MULTIPLE:
        return eager_attention(module, query, key, value, mask, **options)
    rows = [heads.transpose(1, 2).flatten(2) for heads in (query, *(cache.added[name] for name in names))]
    settings = {"num_heads": query.shape[1], "kv_num_heads": key.shape[1], "scale": options["scaling"]}
    if cache.window is None:
        total = (cache.position + query.shape[2]).int()
        stream[1].update(names)
    else:
        total = (cache.position.clamp(max=cache.window - 1) + query.shape[2]).int()
        settings["local_window_size"] = cache.window
    output, cache.after[names[0]], cache.after[names[1]] = torch.onnx.ops.symbolic_multi_out(
        "com.microsoft::GroupQueryAttention",
        [*rows, *(cache.before[name] for name in names), total[None] - 1, total],
        settings,
        dtypes=[query.dtype] * 3,
        shapes=[rows[0].shape, key.shape, value.shape],
        version=1,
    )
    return output.unflatten(-1, (-1, width)), None


def _rotate(heads: Tensor, table: Tensor) -> Tensor:
    return _rotate_rows(heads.flatten(2), *table.unbind()).view(heads.shape)


def _rotate_rows(rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.onnx.ops.rotary_embedding(rows, cos, sin, num_heads=rows.shape[-1] // (2 * cos.shape[-1]))


def _project_qkv(
    inputs: Tensor,
    history: Tensor | None,
    is_real: None,
    reach: None,
    table: Tensor | None,
    basis: BasisSettings,
    kernel: Tensor,
    *projection: Tensor,
) -> tuple[Tensor, ...]:
    """All taps and roles at once."""
    timeline = inputs if history is None else torch.cat((history, inputs), dim=1)  # only a kernel of 1 has none
    steps = torch.arange(inputs.shape[1])[:, None, None] + torch.arange(len(kernel) - 1, -1, -1)[:, None]
    taps = torch.onnx.ops.symbolic(  # [1, time, taps, 1, channels]; indexing would transpose there and back
        "Gather", [timeline, steps], {"axis": 1}, dtype=inputs.dtype, shape=[1, *steps.shape, inputs.shape[2]]
    )
    weights = projection_weights(*projection)
    slope, bias, coefficients = weights[0], weights[1], weights[2:]
    z = (taps * scaled(kernel)).sum((0, 2))  # [time, roles, channels]
    if BASES[basis.name] is BUILT_IN["polynomial"]:  # by Horner's rule
        squashed, series = z / (1 + z.abs()), coefficients[-1]
        for coefficient in (*coefficients.unbind()[-2::-1], bias):
            series = series * squashed + coefficient
        projected = series + slope * z
    else:
        projected = function_projection(z, weights, basis)
    if table is not None:  # with the roles as a sequence, in which the value is turned by no angle
        is_turned = torch.tensor([1.0, 1.0, 0.0])[:, None]
        cos, sin = table[0, 0, :, None] * is_turned + (1 - is_turned), table[1, 0, :, None] * is_turned
        projected = _rotate_rows(projected, cos, sin)
    return projected.reshape(1, -1, 3 * inputs.shape[2]).chunk(3, dim=2)
