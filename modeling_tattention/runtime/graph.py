"""One ONNX graph on ONNX Runtime, and a stream of tokens through it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, one_line

NEXT = "next_"  # before the name of a state, as an output
LONGEST_PIECE = 512  # tokens in one call, which bounds attention's scores
FATAL_ONLY = 4  # an error is raised as well


class Graph:
    def __init__(self, folder: Path, description: dict[str, Any], threads: int | None = None) -> None:
        import onnxruntime  # here, so that no other command waits for it

        options, wanted = onnxruntime.SessionOptions(), os.environ.get("OMP_NUM_THREADS", "")
        options.intra_op_num_threads = threads or (int(wanted) if wanted.isdecimal() else 0)
        options.log_severity_level = FATAL_ONLY
        path = folder / description["file"]
        try:
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no finer type
            raise InputError(f"{path}: ONNX Runtime cannot load it ({one_line(error)})") from error
        self.inputs, self.outputs, self.state = (description[part] for part in ("inputs", "outputs", "state"))
        self.names = [*self.outputs, *(entry["output"] for entry in self.state.values())]

    def first_state(self, batch: int = 1, past: int = 0) -> dict[str, np.ndarray]:
        sizes = {"batch": batch, "past": past}
        return {
            name: np.zeros([sizes.get(size, size) for size in entry["shape"]], entry["type"])
            for name, entry in self.state.items()
        }

    def run(
        self, state: dict[str, np.ndarray], **inputs: np.ndarray
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The outputs, and the next state."""
        results = iter(self.session.run(self.names, inputs | state))
        return {name: next(results) for name in self.outputs}, {name: next(results) for name in self.state}


class TokenStream:
    """One row of up to `capacity` tokens. Its state stays with the runtime, which writes keys and values in place.

    Any other state of a fixed size has two buffers, which take turns as input and output.
    """

    def __init__(self, graph: Graph, capacity: int) -> None:
        from onnxruntime import OrtValue

        self.graph, self.capacity = graph, capacity
        self.position, self.num_logits = np.zeros((), np.int64), np.ones((), np.int64)
        self.bindings = [graph.session.io_binding() for _ in range(2)]
        self.growing = [
            name for name, entry in graph.state.items() if "past" in entry["shape"] and not entry["in_place"]
        ]
        self.buffers = graph.first_state(past=capacity), graph.first_state()  # the runtime only borrows them
        wrap = OrtValue.ortvalue_from_numpy
        for turn, binding in enumerate(self.bindings):
            binding.bind_output("logits")
            for name in graph.inputs.keys() - {"input_ids"}:
                binding.bind_ortvalue_input(name, wrap(getattr(self, name)))
            for name in self.growing:
                binding.bind_ortvalue_input(name, wrap(self.buffers[1][name]))
                binding.bind_output(graph.state[name]["output"])
            for name in graph.state.keys() - self.growing:
                source, target = (0, 0) if graph.state[name]["in_place"] else (turn, 1 - turn)
                binding.bind_ortvalue_input(name, wrap(self.buffers[source][name]))
                binding.bind_ortvalue_output(graph.state[name]["output"], wrap(self.buffers[target][name]))

    def feed(self, ids: Sequence[int] | np.ndarray, every_token: bool = False) -> np.ndarray:
        """The logits after the last of `ids`, or [tokens, vocabulary] after each."""
        if len(ids) > LONGEST_PIECE:
            starts = range(0, len(ids), LONGEST_PIECE)
            pieces = [self.feed(ids[start : start + LONGEST_PIECE], every_token) for start in starts]
            return np.concatenate(pieces) if every_token else pieces[-1]
        if not 0 < len(ids) <= self.capacity - (position := int(self.position)):
            raise InputError(f"{len(ids)} more tokens do not fit a stream that holds {position} of {self.capacity}")
        binding, following = self.bindings
        tokens = np.array([ids], np.int64)
        self.num_logits[()] = len(ids) if every_token else 1
        binding.bind_cpu_input("input_ids", tokens)
        self.graph.session.run_with_iobinding(binding)
        outputs = binding.get_outputs() if self.growing else binding.get_outputs_as_ortvaluevector()
        logits = outputs[0].numpy().copy()
        for index, name in enumerate(self.growing, 1):
            following.bind_ortvalue_input(name, outputs[index])
            binding.bind_output(self.graph.state[name]["output"])  # or the next result would have to be of this size
        binding.bind_output("logits")
        self.position[()] = position + len(ids)
        self.bindings.reverse()
        return logits[0] if every_token else logits.ravel()
