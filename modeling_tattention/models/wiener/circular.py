"""The features of features.py for circular filters and a uniform penalty, as one eager operation.

Joining the parts, and memory for each step between, take longer than the arithmetic; in a decoding step, so does each
call. So every part is made where it belongs, [..., first | powers | real parts | imaginary parts | constant | zeros],
from cached constants, and the backward pass is written out.
"""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.dispatch import can_fuse, needs_plain_backward, plain_gradients
from .features import dft_matrix, frequency_shares, join_features, key_features, query_features


class CircularForm(NamedTuple):
    eps: float
    norm_eps: float | None  # None: rows are not RMS-normalised
    multiple: int  # zeros pad the features to a multiple of this


class _Constants(NamedTuple):
    widths: tuple[int, int, int]  # of the first columns, the powers, and the rest
    dft: Tensor  # [d, 2 · bins]; times √d if rows are normalised, since they are then only divided by their length
    padded_dft: Tensor  # with zero columns for the constant and the padding
    constant: Tensor  # a query's 1, among zeros as wide as `padded_dft`
    shares: Tensor  # m, [bins]
    eps: Tensor  # as a Python number it would be turned into a tensor at each call
    least_length: Tensor  # √(d · norm_eps)


def takes_fused_features(rows: Tensor) -> bool:
    """A fake or sharded tensor could not be mixed with the cached constants."""
    return can_fuse() and type(rows) is Tensor


def circular_features(rows: Tensor, factor: Tensor | None, first: Tensor | None, form: CircularForm) -> Tensor:
    """ψ(k) times `factor` [heads], or φ(q) if that is None, for `rows` [batch, tokens, heads, d] of 32 bits or more.

    `first` is broadcast into the first columns, and takes no gradient.
    """
    if torch.is_grad_enabled():
        return _Features.apply(rows, factor, first, form)
    return _forward(rows, factor, first, form)[0]


def _plain_features(first: Tensor | None, form: CircularForm, rows: Tensor, factor: Tensor | None = None) -> Tensor:
    size = rows.shape[-1]
    rows = rows if form.norm_eps is None else F.rms_norm(rows, (size,), eps=form.norm_eps)
    parts = query_features(rows, size) if factor is None else key_features(rows, size, form.eps, factor=factor[:, None])
    return join_features(
        parts if first is None else [first.expand(*rows.shape[:3], -1), *parts], rows.dtype, form.multiple
    )


class _Features(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, factor: Tensor | None, first: Tensor | None, form: CircularForm) -> Tensor:
        features, spectrum, lengths = _forward(rows, factor, first, form)
        ctx.form = form
        ctx.save_for_backward(rows, factor, first, spectrum.detach(), lengths)  # for queries, a view of the output
        return features

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, factor, first, spectrum, lengths = ctx.saved_tensors
        with torch.autocast(rows.device.type, enabled=False):
            if needs_plain_backward([upstream]) or not can_fuse():
                inputs = (rows,) if factor is None else (rows, factor)
                gradients = plain_gradients(partial(_plain_features, first, ctx.form), inputs, upstream)
            else:
                gradients = _backward(upstream, rows, factor, spectrum, lengths, _constants_for(rows, first, ctx.form))
        return *gradients, *[None] * (4 - len(gradients))


def _forward(
    rows: Tensor, factor: Tensor | None, first: Tensor | None, form: CircularForm
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The features; the spectrum X, [rows, 2 · bins or more]; and what the rows were divided by.

    Every matrix product has an `out`, which autocast leaves alone.
    """
    constants, lengths = _constants_for(rows, first, form), None
    *outer, size = rows.shape
    bins = constants.widths[1]
    if form.norm_eps is not None:
        lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).hypot_(constants.least_length)
        rows = rows / lengths
    rows = rows.reshape(-1, size)
    features = rows.new_empty(*outer, sum(constants.widths))
    if first is not None:
        features[..., : constants.widths[0]] = first
    _, powers, rest = features.view(-1, features.shape[-1]).split_with_sizes(constants.widths, 1)

    if factor is None:  # [|X|², X, 1]
        torch.addmm(constants.constant, rows, constants.padded_dft, out=rest)
        real, imaginary, _ = rest.split_with_sizes((bins, bins, rest.shape[1] - 2 * bins), 1)
        torch.mul(real, real, out=powers).addcmul_(imaginary, imaginary)
        return features, rest, lengths

    # [w, −2·w·X, Σ w·P] for w = factor · m · P / (P + eps)²
    spectrum = torch.mm(rows, constants.dft, out=rows.new_empty(rows.shape[0], 2 * bins))
    real, imaginary = spectrum.split_with_sizes((bins, bins), 1)
    power = (real * real).addcmul_(imaginary, imaginary)
    weights = power + constants.eps
    torch.div(power, weights.mul_(weights), out=weights)
    weights.view(-1, outer[-1], bins).mul_(torch.outer(factor, constants.shares))
    powers.copy_(weights)
    new_real, new_imaginary, constant, zeros = rest.split_with_sizes((bins, bins, 1, rest.shape[1] - 2 * bins - 1), 1)
    torch.sum(power.mul_(weights), 1, keepdim=True, out=constant)
    torch.mul(real, weights.mul_(-2), out=new_real)
    torch.mul(imaginary, weights, out=new_imaginary)
    if zeros.shape[1]:
        zeros.zero_()
    return features, spectrum, lengths


def _backward(
    upstream: Tensor,
    rows: Tensor,
    factor: Tensor | None,
    spectrum: Tensor,
    lengths: Tensor | None,
    constants: _Constants,
) -> tuple[Tensor, ...]:
    """The gradient of the rows and, for keys, that of the factor."""
    heads, bins = rows.shape[2], constants.widths[1]
    _, d_powers, d_rest = upstream.reshape(-1, upstream.shape[-1]).split_with_sizes(constants.widths, 1)
    spectrum, d_linear = (part[:, : 2 * bins].unflatten(1, (2, bins)) for part in (spectrum, d_rest))
    d_factor = []
    if factor is None:
        d_spectrum = torch.addcmul(d_linear, spectrum, d_powers[:, None], value=2)
    else:
        (real, imaginary), (d_real, d_imaginary) = spectrum.unbind(1), d_linear.unbind(1)
        d_constant = d_rest[:, 2 * bins, None]
        power = (real * real).addcmul_(imaginary, imaginary)
        d_weights = torch.addcmul(d_powers, real, d_real, value=-2).addcmul_(imaginary, d_imaginary, value=-2)
        d_weights.addcmul_(power, d_constant)
        inverse = (power + constants.eps).reciprocal_()
        gain = (power * inverse).mul_(inverse)  # g = P / (P + eps)², and dg/dP = (eps − P) / (P + eps)³
        d_factor.append((d_weights * gain).view(-1, heads, bins).sum(0) @ constants.shares)
        slope = torch.sub(constants.eps, power, out=power).mul_(inverse.pow_(3))
        d_power = d_weights.mul_(slope).addcmul_(gain, d_constant)
        d_spectrum = (spectrum * d_power[:, None]).addcmul_(d_linear, gain[:, None], value=-1)
        d_spectrum.view(-1, heads, 2 * bins).mul_(torch.outer(2 * factor, constants.shares.repeat(2)))

    d_rows = (d_spectrum.flatten(1) @ constants.dft.T).view(rows.shape)
    if lengths is not None:
        along = (d_rows * rows).sum(-1, keepdim=True).div_(lengths).div_(lengths)
        d_rows.addcmul_(rows, along, value=-1).div_(lengths)
    return d_rows, *d_factor


def _constants_for(rows: Tensor, first: Tensor | None, form: CircularForm) -> _Constants:
    return _constants(rows.shape[-1], 0 if first is None else first.shape[-1], form, rows.dtype, rows.device)


@lru_cache(maxsize=32)
def _constants(size: int, num_first: int, form: CircularForm, dtype: torch.dtype, device: torch.device) -> _Constants:
    with torch.inference_mode(False):
        like, bins = torch.empty(0, dtype=dtype, device=device), size // 2 + 1
        padding = -(num_first + 3 * bins + 1) % form.multiple
        dft = dft_matrix(size, size, like) * (1 if form.norm_eps is None else size**0.5)
        return _Constants(
            (num_first, bins, 2 * bins + 1 + padding),
            dft,
            F.pad(dft, (0, 1 + padding)),
            F.pad(like.new_ones(1), (2 * bins, padding)),
            frequency_shares(size, like),
            like.new_full((), form.eps),
            like.new_full((), (size * (form.norm_eps or 0)) ** 0.5),
        )
