"""Stores a graph's matrices and embedding tables in 8 bits, with a scale for each block of a row.

ONNX Runtime rounds a product's input to 8 bits too, with a scale for each block of each token. So an outlier spoils
only its own block, and no token or beam affects another.
"""

import zlib
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from torch import nn

from modeling_tattention.tasks.export.fusion import RUNTIME_DOMAIN, constant_matrix

BLOCKS = (64, 32, 16)  # The numbers of weights that may share a scale.
ZERO = 128  # The operators' default zero point.
INT8_INPUTS = 4  # MatMulNBits' accuracy_level. At any other, it unpacks the whole matrix for each token.


def quantize(graph_model: ir.Model, model: nn.Module, block: int) -> ir.Model:
    """Returns a copy of the graph with `model`'s linear layers and embeddings rounded. Fixed transforms stay exact."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding)]
    layers = [layer for layer in layers if layer is not getattr(model, "score", None)]  # It is too small to gain.
    known = {row for layer in layers for row in _end_rows(layer.weight.detach().numpy())}
    graph = (graph_model := graph_model.clone()).graph
    stored: dict[Any, list[ir.Value]] = {}  # A tied embedding is stored once.
    for node in list(graph):
        is_product = node.op_type == "MatMul"
        if not is_product and not (node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0):
            continue
        weights, operand = node.inputs[:: -1 if is_product else 1]
        if (rows := constant_matrix(weights)) is None or _end_rows(rows := rows.T if is_product else rows) - known:
            continue
        tape, (count, width) = ir.tape.Tape(), rows.shape
        if (key := (rows.shape, zlib.crc32(np.ascontiguousarray(rows).data))) not in stored:
            stored[key] = [_constant(graph, x) for x in _rounded(rows, block)]
        (blocks, scales), form = stored[key], {"bits": 8, "block_size": block}
        if is_product:
            form |= {"N": count, "K": width, "accuracy_level": INT8_INPUTS}
            result = tape.op("MatMulNBits", [operand, blocks, scales], form, domain=RUNTIME_DOMAIN)
        else:
            table = tape.op("Flatten", [blocks])
            result = tape.op("GatherBlockQuantized", [table, operand, scales], form, domain=RUNTIME_DOMAIN)
            if width % block:
                result = tape.op("Slice", [result, *(_constant(graph, np.array([x])) for x in (0, width, -1))])
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [result])
    RemoveUnusedNodesPass()(graph_model)
    NameFixPass()(graph_model)
    return graph_model


def _rounded(rows: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bytes [rows, blocks, block], with each row padded to whole blocks, and the scales [rows, blocks]."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block))).reshape(len(rows), -1, block)
    scales = abs(blocks).max(2) / (ZERO - 1)
    return (np.rint(blocks / np.where(scales, scales, 1)[..., None]) + ZERO).astype(np.uint8, order="C"), scales


def _constant(graph: ir.Graph, array: np.ndarray) -> ir.Value:
    graph.register_initializer(value := ir.val(f"int8_{len(graph.initializers)}", const_value=ir.tensor(array)))
    return value


def _end_rows(rows: np.ndarray) -> set[bytes]:
    """Identifies a weight in the graph, where it has lost its name and may be joined to another."""
    return {rows[0].tobytes(), rows[-1].tobytes()}
