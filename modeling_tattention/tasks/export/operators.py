"""The hot operations in few ONNX nodes, since a small model's decoding step is bound by their number."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from modeling_tattention.models.common import dispatch
from modeling_tattention.models.common.attention import EXPORTED_ATTENTION, eager_attention
from modeling_tattention.models.common.stream_cache import StreamCache
from modeling_tattention.models.t_attention.bases import BasisSettings
from modeling_tattention.models.t_attention.channel_weights import in_use, weights_by_role
from modeling_tattention.models.t_attention.projection import function_projection

HEAD_MULTIPLE = 8  # of the widths that the runtime's fused attention takes


@contextmanager
def exported_operators(config: Any) -> Iterator[None]:
    AttentionInterface.register(EXPORTED_ATTENTION, _attend)
    before, config._attn_implementation = config._attn_implementation, EXPORTED_ATTENTION
    dispatch.exported_forms |= {"qkv": _project_qkv, "rotation": _rotate}
    try:
        yield
    finally:
        config._attn_implementation = before
        dispatch.exported_forms.clear()


def last_steps(states: Tensor, count: Tensor) -> Tensor:
    """states[:, -count:]. The tracer is told of no change in size, since it cannot follow one that depends on data."""
    bounds = -count[None], torch.tensor([torch.iinfo(torch.long).max]), torch.tensor([1])
    return torch.onnx.ops.symbolic("Slice", [states, *bounds], dtype=states.dtype, shape=states.shape)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, stream: Any = None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Given the `stream` and a set to note their names in, keys and values may be extended in place."""
    names = [f"{role}_{getattr(module, 'layer_idx', None)}" for role in ("keys", "values")]
    cache: StreamCache | None = stream and stream[0]
    width = query.shape[-1]
    is_cached = cache is not None and names[0] in cache.before and cache.after[names[0]] is key
    if cache is None or not is_cached or value.shape[-1] != width or width % HEAD_MULTIPLE:
        return eager_attention(module, query, key, value, mask, **options)
    rows = [heads.transpose(1, 2).flatten(2) for heads in (query, *(cache.added[name] for name in names))]
    total = (cache.position + query.shape[2]).int()
    output, cache.after[names[0]], cache.after[names[1]] = torch.onnx.ops.symbolic_multi_out(
        "com.microsoft::GroupQueryAttention",
        [*rows, *(cache.before[name] for name in names), total[None] - 1, total],
        {"num_heads": query.shape[1], "kv_num_heads": key.shape[1], "scale": options["scaling"]},
        dtypes=[query.dtype] * 3,
        shapes=[rows[0].shape, key.shape, value.shape],
        version=1,
    )
    stream[1].update(names)
    return output.unflatten(-1, (-1, width)), None


def _rotate(heads: Tensor, table: Tensor) -> Tensor:
    return _rotate_rows(heads.flatten(2), table).view(heads.shape)


def _rotate_rows(rows: Tensor, table: Tensor) -> Tensor:
    return torch.onnx.ops.rotary_embedding(rows, *table.unbind(), num_heads=rows.shape[-1] // (2 * table.shape[-1]))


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
    timeline = inputs if history is None else torch.cat((history, inputs), dim=1)
    steps = torch.arange(inputs.shape[1])[:, None, None] + torch.arange(len(kernel) - 1, -1, -1)[:, None]
    taps = torch.onnx.ops.symbolic(  # [batch, time, taps, 1, channels]; indexing would transpose there and back
        "Gather", [timeline, steps], {"axis": 1}, dtype=inputs.dtype, shape=[1, *steps.shape, inputs.shape[2]]
    )
    slope, bias, coefficients = (
        torch.stack(roles, dim=-2) for roles in zip(*weights_by_role(*projection), strict=True)
    )
    projected = function_projection((taps * in_use(kernel)).sum(2), slope, bias, coefficients, basis)
    query, key, value = projected.flatten(2).chunk(3, dim=2)
    return (query, key, value) if table is None else (_rotate_rows(query, table), _rotate_rows(key, table), value)
