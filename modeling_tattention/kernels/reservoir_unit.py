"""One step of one unit of the reservoir, forward and backward, for sixteen series side by side.

Vectors are pointers to lanes. A unit's weights are numbers in one row: the probe, the value, and the memory's two
layers, each a matrix followed by its bias. `size` is D.
"""

import math
from typing import Any

from numba.extending import intrinsic

from modeling_tattention.kernels.functions import LEAST_EXPONENT, at_least, decay
from modeling_tattention.kernels.lanes import (
    FLOATS,
    Lanes,
    _call,
    _lowering,
    full,
    if_less,
    lanes,
    nearest,
    power_of_two,
)
from modeling_tattention.kernels.launch import part
from modeling_tattention.kernels.pointers import at
from modeling_tattention.models.reservoir.recurrence import NORM_EPS

FLOOR = 1e-20  # of ReLU. The maximum with exactly 0 would be compiled to two instructions


@intrinsic
def _root(_: Any, x: Any) -> Any:
    return lanes(x), _lowering(lambda builder, a: _call(builder, "sqrt.v16f32", FLOATS, a))


@part
def _layers(weights: Any, size: int) -> tuple[Any, Any, Any, Any]:
    square = size * (size + 1)
    return weights, at(weights, square), at(weights, 2 * square), at(weights, 6 * square)


@part
def _affine(layer: Any, x: Any, y: Any, rows: int, columns: int, added: Any, is_relu: bool) -> None:
    """Four rows at a time, so that four sums are in flight. Past the last row, that row is computed again."""
    bias = at(layer, rows * columns)
    for block in range((rows + 3) // 4):
        p = 4 * block
        q, r, s = min(p + 1, rows - 1), min(p + 2, rows - 1), min(p + 3, rows - 1)
        first, second, third, fourth = full(bias[p]), full(bias[q]), full(bias[r]), full(bias[s])
        if added is not None:
            first, second, third, fourth = first + added[p], second + added[q], third + added[r], fourth + added[s]
        for i in range(columns):
            first += layer[p * columns + i] * x[i]
            second += layer[q * columns + i] * x[i]
            third += layer[r * columns + i] * x[i]
            fourth += layer[s * columns + i] * x[i]
        if is_relu:
            first, second = at_least(first, FLOOR), at_least(second, FLOOR)
            third, fourth = at_least(third, FLOOR), at_least(fourth, FLOOR)
        y[p], y[q], y[r], y[s] = first, second, third, fourth


@part
def _affine_backward(layer: Any, d_layer: Any, x: Any, d_x: Any, d_y: Any, rows: int, columns: int) -> None:
    """Adds to `d_x`, and to `d_layer`, which has lanes for each number of the layer."""
    for row in range(rows):
        gradient = d_y[row]
        d_layer[rows * columns + row] += gradient
        for i in range(columns):
            d_layer[row * columns + i] += gradient * x[i]
            d_x[i] += layer[row * columns + i] * gradient


@part
def _dot(x: Any, y: Any, size: int) -> Lanes:
    result = x[0] * y[0]
    for i in range(1, size):
        result += x[i] * y[i]
    return result


@part
def clear(x: Any, size: int) -> None:
    for i in range(size):
        x[i] = full(0)


@part
def _gelu(x: Lanes) -> tuple[Lanes, Lanes]:
    """With its slope. The normal tail is Abramowitz and Stegun's 26.2.17, which errs by less than 7.5e-8."""
    t, density = 1 / (1 + 0.2316419 * abs(x)), decay(-0.5 * x * x) * (2 * math.pi) ** -0.5
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    below = if_less(x, 0, tail, 1 - tail)
    return x * below, below + x * density


@part
def _rough_decay(x: Lanes) -> Lanes:
    """`decay` in half the instructions. It errs by 2e-7 of exp(0), which is all that counts in a softmax."""
    power = at_least(x, LEAST_EXPONENT) * (1 / math.log(2))
    whole = nearest(power)
    r = power - whole
    series = 0.693146978 + r * (0.240222421 + r * (0.0555073375 + r * (0.00967151321 + r * 0.00132647269)))
    return (1 + r * series) * power_of_two(whole)


@part
def _held(window: Any, age: int) -> int:
    """Where the step of so many gaps ago lies. `window` is (present row, gap, mask of the ring, length of a row)."""
    row, gap, mask, width = window
    return (max(row - age * gap, 0) & mask) * width


@part
def score(
    weights: Any, queue: Any, window: Any, steps: Lanes, probe: Any, scores: Any, size: int, context: int
) -> None:
    """Over the unit's column of `queue`, for series that have had so many `steps` before."""
    z = at(queue, _held(window, 0))
    _affine(weights, z, probe, size, size, None, False)
    scores[0] = _dot(probe, z, size)
    for age in range(1, context):
        scores[age] = _dot(probe, at(queue, _held(window, age)), size) + if_less(steps, age * window[1], -math.inf, 0)


@part
def softmax(scores: Any, context: int) -> None:
    highest = scores[0]
    for age in range(1, context):
        highest = if_less(highest, scores[age], scores[age], highest)
    whole = full(0)
    for age in range(context):
        scores[age] = _rough_decay(scores[age] - highest)
        whole += scores[age]
    inverse = 1 / whole
    for age in range(context):
        scores[age] *= inverse


@part
def attend(weights: Any, queue: Any, window: Any, shares: Any, mixed: Any, a: Any, size: int, context: int) -> None:
    """a = z + attention, with the weights `shares`."""
    z = at(queue, _held(window, 0))
    for i in range(size):
        mixed[i] = shares[0] * z[i]
    for age in range(1, context):
        held = at(queue, _held(window, age))
        for i in range(size):
            mixed[i] += shares[age] * held[i]
    _affine(_layers(weights, size)[1], mixed, a, size, size, z, False)


@part
def attend_backward(
    weights: Any, d_weights: Any, queue: Any, d_queue: Any, window: Any, d_a: Any, work: Any, size: int, context: int
) -> None:
    """Adds to `d_queue`. `work` [4D + C] starts with the probe, the mixture and the shares."""
    (probe_layer, value_layer, _, _), (d_probe_layer, d_value_layer, _, _) = (
        _layers(weights, size),
        _layers(d_weights, size),
    )
    probe, mixed, shares = work, at(work, size), at(work, 2 * size)
    d_probe, d_mixed, now = at(shares, context), at(shares, context + size), _held(window, 0)
    clear(d_probe, 2 * size)
    _affine_backward(value_layer, d_value_layer, mixed, d_mixed, d_a, size, size)
    mean = _dot(d_mixed, mixed, size)
    for age in range(context):
        held, d_held = at(queue, _held(window, age)), at(d_queue, _held(window, age))
        d_score = shares[age] * (_dot(d_mixed, held, size) - mean)
        for i in range(size):
            d_held[i] += shares[age] * d_mixed[i] + d_score * probe[i]
            d_probe[i] += d_score * held[i]
    _affine_backward(probe_layer, d_probe_layer, at(queue, now), at(d_queue, now), d_probe, size, size)
    for i in range(size):
        d_queue[now + i] += d_a[i]


@part
def recall(weights: Any, a: Any, hidden: Any, summed: Any, size: int, is_relu: bool) -> None:
    """summed = a + FF(a), by way of `hidden` [4D]."""
    _, _, in_layer, out_layer = _layers(weights, size)
    _affine(in_layer, a, hidden, 4 * size, size, None, is_relu)
    for j in range(0 if is_relu else 4 * size):
        hidden[j] = _gelu(hidden[j])[0]
    _affine(out_layer, hidden, summed, size, 4 * size, a, False)


@part
def norm_factor(summed: Any, size: int) -> Lanes:
    return 1 / _root(_dot(summed, summed, size) * (1 / size) + NORM_EPS)


@part
def recall_backward(weights: Any, d_weights: Any, a: Any, d_y: Any, work: Any, size: int, is_relu: bool) -> None:
    """Turns `d_y`, the gradient of the norm's output, into that of `a`. `work` is [13D]."""
    (_, _, in_layer, out_layer), (_, _, d_in_layer, d_out_layer) = _layers(weights, size), _layers(d_weights, size)
    summed, hidden, slopes, d_hidden = work, at(work, size), at(work, 5 * size), at(work, 9 * size)
    _affine(in_layer, a, hidden, 4 * size, size, None, is_relu)
    for j in range(4 * size):
        hidden[j], slopes[j] = (hidden[j], if_less(FLOOR, hidden[j], 1, 0)) if is_relu else _gelu(hidden[j])
    _affine(out_layer, hidden, summed, size, 4 * size, a, False)
    factor = norm_factor(summed, size)
    along = _dot(d_y, summed, size) * factor * (1 / size)
    for i in range(size):
        d_y[i] = (d_y[i] - summed[i] * factor * along) * factor
    clear(d_hidden, 4 * size)
    _affine_backward(out_layer, d_out_layer, hidden, d_hidden, d_y, size, 4 * size)
    for j in range(4 * size):
        d_hidden[j] *= slopes[j]
    _affine_backward(in_layer, d_in_layer, a, d_y, d_hidden, 4 * size, size)
