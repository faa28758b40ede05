"""Stores a graph's matrices and embedding tables in 8 bits, with a scale for each output channel or row.

A product's input is rounded to 8 bits too, as it comes. Both sides are unsigned: with a signed one, processors without
VNNI saturate their sums.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import nn

ZERO = 128
RUNTIME_DOMAIN = "com.microsoft"


def quantize(graph_model: ir.Model, model: nn.Module) -> None:
    """Only the weights of `model`'s linear layers and embeddings, so that fixed transforms stay exact."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding)]
    known = {_fingerprint(layer.weight.detach().numpy()) for layer in layers}
    graph = graph_model.graph
    graph.opset_imports[RUNTIME_DOMAIN] = 1
    for number, node in enumerate(list(graph)):
        is_product = node.op_type == "MatMul"
        if not is_product and not (node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0):
            continue
        weights, operand = node.inputs[:: -1 if is_product else 1]
        if (rows := _constant(weights)) is None or _fingerprint(rows := rows.T if is_product else rows) not in known:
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


def _constant(value: Any) -> np.ndarray | None:
    if (node := value.producer()) is not None and node.op_type == "Transpose":  # a tied embedding
        return None if (matrix := _constant(node.inputs[0])) is None else matrix.T
    return value.const_value.numpy() if value.is_initializer() and len(value.const_value.shape) == 2 else None


def _fingerprint(rows: np.ndarray) -> tuple[Any, ...]:
    return rows.shape, rows[-1].tobytes()
