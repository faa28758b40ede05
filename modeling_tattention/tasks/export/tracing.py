"""Traces a function of a model into an ONNX graph, and describes that graph's inputs, outputs and state."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnxscript.optimizer import optimize_ir
from torch import Tensor, nn

from modeling_tattention.tasks.export.fusion import fuse
from modeling_tattention.tasks.export.matches import write_out_loop
from tattention_runtime.exported.graph import NEXT

OPSET = 23
FOLDED_SIZE = 1 << 17  # numbers: all per-channel weights. A larger tied embedding is stored once, and not transposed.
LARGEST_FILE = 1 << 30  # bytes; protobuf's limit is twice that

Tensors = dict[str, Tensor]
Axes = Mapping[str, Mapping[int, str]]  # by a tensor's name, the names of its axes of free size

MEANINGS = {
    "input_ids": "the new tokens",
    "position": "how many tokens the state has seen",
    "num_logits": "for how many of the last tokens to give logits",
    "input_values": "the new steps as they were measured, with NaN for a missing value",
    "lengths": "how many steps of each row are real; the rest is padding",
    "logits": "the scores of the next token, or of the labels for all input so far",
    "novelty": "above 1 if all input so far is unlike the training data",
}


@dataclass
class TracedGraph:
    model: ir.Model
    inputs: Tensors  # examples, as are the next two
    outputs: Tensors
    state: Tensors
    axes: Axes
    in_place: set[str] = field(default_factory=set)

    def save(self, path: Path) -> dict[str, Any]:
        """Writes the graph, and returns its entry in the description."""
        size = sum(value.const_value.nbytes for value in self.model.graph.initializers.values() if value.const_value)
        weights = {"weights_file": f"{path.name}.data"} if size > LARGEST_FILE else {}
        ir.save(self.model, path, external_data=weights.get("weights_file"))
        state = {
            name: self._entry(name, x) | {"output": NEXT + name, "in_place": name in self.in_place}
            for name, x in self.state.items()
        }
        inputs, outputs = ({name: self._entry(name, x) for name, x in xs.items()} for xs in (self.inputs, self.outputs))
        return {"file": path.name, **weights, "inputs": inputs, "outputs": outputs, "state": state}

    def _entry(self, name: str, example: Tensor) -> dict[str, Any]:
        shape = [self.axes.get(name, {}).get(axis, size) for axis, size in enumerate(example.shape)]
        entry = {"type": str(example.dtype).removeprefix("torch."), "shape": shape}
        return entry | ({"meaning": MEANINGS[name]} if name in MEANINGS else {})


class _Call(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self.function(*tensors)


@torch.no_grad()
def trace(
    model: nn.Module, step: Callable[..., tuple[Tensors, Tensors]], inputs: Tensors, axes: Callable[[Tensors], Axes]
) -> TracedGraph:
    """`step(state, **inputs)` gives the outputs and the next state. Its first call has an empty state, and its result
    is the example. `axes` takes that, and names the free axes. No free size may be 1 in the examples."""
    outputs, state = step({}, **inputs)
    state = {name: x.clone(memory_format=torch.contiguous_format) for name, x in state.items()}
    examples, free = inputs | state, axes(state)

    def function(*tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(examples, tensors, strict=True))
        before = {name: given.pop(name) for name in state}
        results, after = step(before, **given)
        # An input that is returned as it is would lose its name.
        return *results.values(), *(x.clone() if (x := after[name]) is before[name] else x for name in state)

    sizes = tuple(dict.fromkeys(free.get(name, ()), torch.export.Dim.DYNAMIC) for name in examples)
    with _silence():
        program = torch.onnx.export(
            _Call(model, function).eval(),
            (tuple(examples.values()),),
            input_names=list(examples),
            output_names=[*outputs, *(NEXT + name for name in state)],
            dynamic_shapes=(sizes,),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        optimize_ir(program.model, input_size_limit=FOLDED_SIZE, output_size_limit=FOLDED_SIZE)
    fuse(program.model)
    write_out_loop(program.model)
    _tidy(program.model, free)
    return TracedGraph(program.model, inputs, outputs, state, free)


def _tidy(model: ir.Model, axes: Axes) -> None:
    """Drops the tracer's notes, which name this machine's files, and its sizes, which take no free axis for 0 or 1."""
    for graph in model.graphs():
        graph.metadata_props.clear()
        for node in graph:
            node.metadata_props.clear()
        ends = {*graph.inputs, *graph.outputs}
        for value in (*graph.inputs, *graph.initializers.values(), *(x for node in graph for x in node.outputs)):
            value.metadata_props.clear()
            if value not in ends and not value.is_initializer():
                value.shape = value.type = None
    for value in (*model.graph.inputs, *model.graph.outputs):
        name, shape = str(value.name), value.shape or ()
        names = {} if name.startswith(NEXT) else axes.get(name, {})
        value.shape = ir.Shape([names.get(i, size if isinstance(size, int) else None) for i, size in enumerate(shape)])


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter remarks on its own workings, and on packages that no model here uses."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
