"""Joins nodes of a traced graph that neither the exporter's optimizer nor the runtime's would."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from onnxscript.rewriter import RewriteRule, rewrite

RUNTIME_DOMAIN = "com.microsoft"


def fuse(model: ir.Model) -> None:
    rewrite(model, [RewriteRule(lambda op, z: op.Div(z, op.Add(op.Abs(z), 1.0)), lambda op, z: op.Softsign(z))])
    model.graph.opset_imports[RUNTIME_DOMAIN] = 1
    steps = {"Reshape": _skip_reshapes, "GroupQueryAttention": _pack_roles, "MatMul": _join_products}
    for kind, step in steps.items():
        for node in list(model.graph):
            if node.op_type == kind and node.graph is not None:
                step(node)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


def constant_matrix(value: Any) -> np.ndarray | None:
    if (node := value.producer()) is not None and node.op_type == "Transpose":  # a tied embedding
        return None if (matrix := constant_matrix(node.inputs[0])) is None else matrix.T
    return value.const_value.numpy() if value.is_initializer() and len(value.const_value.shape) == 2 else None


def _skip_reshapes(node: Any) -> None:
    """Skips a chain of reshapes that restores its input's shape. One size may be unknown, since the others fix it."""
    result = node.outputs[0]
    while node is not None and node.op_type == "Reshape" and not result.is_graph_output():
        source = node.inputs[0]
        if source.shape is not None and result.shape is not None and len(source.shape) == len(result.shape):
            sizes = zip(source.shape, result.shape, strict=True)
            if sum(not isinstance(old, int) or old != new for old, new in sizes) <= 1:
                for user, index in result.uses():
                    user.replace_input_with(index, source)
        node = source.producer()


def _pack_roles(node: Any) -> None:
    """Passes query, key and value unsplit, since the attention operator also takes them side by side."""
    split = node.inputs[0].producer()
    is_split = split is not None and split.op_type == "Split" and split.attributes.get_int("axis") == 2
    if is_split and tuple(split.outputs) == tuple(node.inputs[:3]):
        for index, value in enumerate((split.inputs[0], None, None)):
            node.replace_input_with(index, value)


def _join_products(node: Any) -> None:
    """Turns the products of one input with several matrices into one product and a split."""
    graph, rows = node.graph, node.inputs[0]
    users = [user for user, index in rows.uses() if user.op_type == "MatMul" and index == 0 and user.graph is graph]
    users = [user for user in users if user.inputs[1].is_initializer() and len(user.inputs[1].shape) == 2]
    if len(users) < 2 or node not in users:
        return
    matrices, tape = [user.inputs[1].const_value.numpy() for user in users], ir.tape.Tape()
    parts = np.concatenate(matrices, axis=1), np.array([matrix.shape[1] for matrix in matrices], np.int64)
    joined, widths = (tape.initializer(ir.tensor(x), f"{node.name}_joined_{index}") for index, x in enumerate(parts))
    product = tape.op("MatMul", [rows, joined])
    results = tape.op_multi_out("Split", [product, widths], {"axis": -1}, num_outputs=len(users))
    for value in tape.initializers:
        graph.register_initializer(value)
    ir.convenience.replace_nodes_and_values(
        graph, node, users, tape.nodes, [user.outputs[0] for user in users], results
    )
