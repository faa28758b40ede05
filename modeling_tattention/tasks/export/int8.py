"""Stores a graph's matrices and embedding tables in 8 bits, with a scale for each output channel or row.

A product's input is rounded to 8 bits too, as it comes. Both sides are unsigned: with a signed one, processors without
VNNI saturate their sums.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import nn

from modeling_tattention.tasks.export.fusion import RUNTIME_DOMAIN, constant_matrix

ZERO = 128


def quantize(graph_model: ir.Model, model: nn.Module) -> None:
    """Only the weights of `model`'s linear layers and embeddings, so that fixed transforms stay exact."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding)]
    known = {row for layer in layers for row in _end_rows(layer.weight.detach().numpy())}
    graph = graph_model.graph
    for number, node in enumerate(list(graph)):
        is_product = node.op_type == "MatMul"
        if not is_product and not (node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0):
            continue
        weights, operand = node.inputs[:: -1 if is_product else 1]
        if (rows := constant_matrix(weights)) is None or _end_rows(rows := rows.T if is_product else rows) - known:
            continue
        tape, name = ir.tape.Tape(), f"int8_{number}"
        scales = np.maximum(abs(rows).max(1, keepdims=True) / (ZERO - 1), np.finfo(np.float32).tiny)
        rounded = np.rint(rows / scales)
        if is_product:
            parts = (rounded.T + ZERO).astype(np.uint8, order="C"), scales.ravel(), np.array(ZERO, np.uint8)
            stored = [tape.initializer(ir.tensor(x), f"{name}_{index}") for index, x in enumerate(parts)]
            result = tape.op("DynamicQuantizeMatMul", [operand, *stored], domain=RUNTIME_DOMAIN)
        else:
            found, scale = (
                tape.op("Gather", [tape.initializer(ir.tensor(x), f"{name}_{index}"), operand])
                for index, x in enumerate((rounded.astype(np.int8), scales))
            )
            result = tape.op("Mul", [tape.op("Cast", [found], {"to": ir.DataType.FLOAT}), scale])
        for value in tape.initializers:
            graph.register_initializer(value)
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [result])
    RemoveUnusedNodesPass()(graph_model)
    ir.passes.common.NameFixPass()(graph_model)


def _end_rows(rows: np.ndarray) -> set[bytes]:
    """By these a weight is known in the graph, where it has lost its name and may be joined to another."""
    return {rows[0].tobytes(), rows[-1].tobytes()}
