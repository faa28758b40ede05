"""A model's input, given as ids or as embeddings."""

from torch import Tensor, nn


def input_sizes(input_ids: Tensor | None, inputs_embeds: Tensor | None, weight: Tensor, prefix: str = "") -> Tensor:
    """Checks the input, and gives a tensor [batch, time, ...] on its device and with the dtype of its embeddings."""
    if input_ids is not None and inputs_embeds is None:
        if input_ids.ndim != 2:
            raise ValueError(f"{prefix}input_ids must be [batch, time], not {list(input_ids.shape)}")
        sizes = weight.new_empty((*input_ids.shape, 0), device=input_ids.device)
    elif input_ids is None and inputs_embeds is not None:
        sizes = inputs_embeds
    else:
        raise ValueError(f"give exactly one of {prefix}input_ids and {prefix}inputs_embeds")
    if sizes.shape[1] == 0:
        raise ValueError(f"the {prefix}input has no tokens")
    return sizes


def embed(table: nn.Module, input_ids: Tensor | None, inputs_embeds: Tensor | None, is_real: Tensor | None) -> Tensor:
    """Padding may hold anything, a wrong id or NaN included, so it is overwritten."""
    if input_ids is not None:
        inputs_embeds = table(input_ids if is_real is None else input_ids * is_real)
    assert inputs_embeds is not None
    # Not with zero, where the gradient of a norm is huge.
    return inputs_embeds if is_real is None else inputs_embeds.masked_fill(~is_real[..., None], 1.0)
